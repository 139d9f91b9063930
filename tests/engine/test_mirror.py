"""`checkpoint.mirror`, against a real S3 server, with real kills and outages."""

import json
import os
import shutil
import signal
from functools import partial

import pytest

from engines.runtime.storage import read_json_lines
from engines.saving import mirror
from engines.saving.remote import Remote
from tests.support import toy
from tests.support.processes import Job, assert_same_weights, last_checkpoint, saved_steps, wait_until
from tests.support.s3 import s3_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with s3_server(tmp_path_factory.mktemp("s3")) as started:
            yield started


def hurry(kill_at=None, patience=30):
    """With `kill_at`, the machine dies halfway through the upload of that file."""
    mirror.BEAT_SECONDS, mirror.PATIENCE_SECONDS = 0.4, patience
    write = Remote.write

    def dying(self, name, content, **options):
        if name.endswith(kill_at):
            if not isinstance(content, bytes):
                write(self, name, content.read(100))
            os.killpg(0, signal.SIGKILL)
        write(self, name, content, **options)

    if kill_at:
        Remote.write = dying


class Bucket:
    def __init__(self, server, tmp_path):
        self.door, self.store, environment = server
        self.environment = environment | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        self.address, self.door.is_open = f"s3://runs/{tmp_path.name}", True

    def train(self, run_dir, *overrides, ranks=1, sleep=0, **faults):
        words = toy.train(run_dir, f"checkpoint.mirror={self.address}", "checkpoint.keep=2", *overrides)
        return Job(
            *words, ranks=ranks, env=self.environment | {"TOY_SLEEP": str(sleep)}, before=partial(hurry, **faults)
        )

    @property
    def steps(self):
        return sorted(
            int(name.split("/")[-2].rpartition("_")[2])
            for name in self.store.find(self.address)
            if name.endswith("manifest.json")
        )


@pytest.fixture
def bucket(server, tmp_path):
    return Bucket(server, tmp_path)


def test_a_run_that_loses_its_disk_in_uploads_ends_on_the_same_bits(bucket, reference, tmp_path):
    bucket.train(tmp_path / "first", "train.max_minutes=0").expect()
    assert bucket.steps == [1]
    for number, kill_at in enumerate(["optimizer.safetensors", "step_12/manifest.json"]):
        bucket.train(tmp_path / str(number), kill_at=kill_at, sleep=0.02).expect(-signal.SIGKILL)
        assert bucket.steps and 12 not in bucket.steps and (number or bucket.steps == [1])
    assert "Resuming at step" in bucket.train(tmp_path / "last").expect().output
    assert_same_weights(tmp_path / "last", reference())
    lines, expected = (read_json_lines(folder / "metrics.jsonl") for folder in (tmp_path / "last", reference()))
    assert [(line["loss"], line.get("val/loss")) for line in lines] == [
        (line["loss"], line.get("val/loss")) for line in expected
    ]
    assert bucket.steps == saved_steps(tmp_path / "last") == [6, 10, 12]

    shutil.rmtree(tmp_path / "last")
    job = Job(*toy.use("eval", tmp_path / "use", "--checkpoint", bucket.address), env=bucket.environment).expect()
    best = json.loads((reference() / "eval_history/epoch_1_step_6/val/metrics.json").read_text())
    assert json.loads((tmp_path / "use/eval/val/metrics.json").read_text()) == best, job.output


def test_an_outage_stops_nothing_and_prunes_nothing(bucket, reference, tmp_path):
    bucket.train(tmp_path, "train.max_minutes=0").expect()
    bucket.door.is_open = False
    assert "lacks its latest state" in bucket.train(tmp_path, patience=1).expect(1).output
    assert_same_weights(tmp_path, reference())
    assert "cannot read s3://" in bucket.train(tmp_path / "empty").expect(2).output and bucket.steps == [1]
    job = bucket.train(tmp_path)
    wait_until(lambda: "goes on from this disk" in job.output)
    bucket.door.is_open = True
    job.expect()
    assert bucket.steps == saved_steps(tmp_path)


def test_a_stop_waits_for_the_upload_and_no_second_run_may_write(bucket, reference, tmp_path):
    job = bucket.train(tmp_path / "first", "train.epochs=400", ranks=2, sleep=0.2)
    wait_until(lambda: bucket.steps)
    assert "being written by another launch" in bucket.train(tmp_path / "second", "train.epochs=400").expect(2).output
    job.signal(signal.SIGTERM)
    job.expect(128 + signal.SIGTERM)
    name = last_checkpoint(tmp_path / "first").name
    assert (
        bucket.store.cat(f"{bucket.address}/ckpts/{name}/manifest.json")
        == (tmp_path / "first/ckpts" / name / "manifest.json").read_bytes()
    )

    steps, other = bucket.steps, shutil.copytree(reference(), tmp_path / "other")
    assert "belongs to another run" in bucket.train(other).expect(2).output
    assert "--restart would put aside" in bucket.train(tmp_path / "first", "--restart").expect(2).output
    assert "optimizer.lr: 0.02 -> 0.5" in bucket.train(tmp_path / "third", "optimizer.lr=0.5").expect(2).output
    assert bucket.steps == steps


def test_a_folder_serves_as_a_mirror_too_with_shared_frozen_weights(command, tmp_path):
    words = f"checkpoint.mirror={tmp_path}/mirror", "checkpoint.share_frozen=true", "optimizer.frozen=[body]"
    command(*toy.train(tmp_path / "whole", *words[1:]))
    command(*toy.train(tmp_path / "first", *words, "train.max_minutes=0"))
    assert "Resuming at step 1" in command(*toy.train(tmp_path / "second", *words))
    assert_same_weights(tmp_path / "second", tmp_path / "whole")
    assert "holds files that are no run's" in command(
        *toy.train(tmp_path / "third", f"checkpoint.mirror={tmp_path}/whole"), code=2
    )


def test_an_address_is_no_run_folder(command):
    assert "checkpoint.mirror" in command(*toy.train("s3://runs/mine"), code=2)
