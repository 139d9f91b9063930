"""Every smoke preset on a pretend GPU, and the proof that such a check can fail."""

import shutil

import nibabel
import numpy as np
import pytest
import torch
import transformers
from scipy.ndimage import gaussian_filter

from data.mesh.coco import CocoKeypoints
from engines.configuration.presets import BUILT_IN_FOLDER, presets_in
from engines.runtime.storage import read_json_lines
from funcs.mesh.photo import fetch
from tests.devices import programs
from tests.devices.check import USUAL_MODES
from tests.devices.planted import check_planted
from tests.devices.pretend import IS_AVAILABLE, REQUIREMENT
from tests.support.processes import assert_same_weights, called_apart

pytestmark = pytest.mark.skipif(not IS_AVAILABLE, reason=REQUIREMENT)

SMOKE = [name for name in presets_in(BUILT_IN_FOLDER) if name.endswith("/smoke")]
MOST_WAITS = {"mesh": 5, "lidar": 15}  # in a training step; any other recipe has 2


def assert_sound(preset, modes, *overrides):
    for mode, found in called_apart(programs.findings, preset, modes, overrides).items():
        assert found.operations and not found.faults, f"{mode}: {found}"
        assert found.waits.total() <= MOST_WAITS.get(preset.split("/")[0], 2), f"{mode}: {found}"


@pytest.mark.parametrize("preset", SMOKE)
def test_smoke_preset_trains_resumes_evaluates_and_infers(preset):
    assert_sound(preset, USUAL_MODES)


@pytest.mark.parametrize("network", ["spvcnn", "cylinder3d", "rpvnet", "cenet"])
def test_other_lidar_networks(network):
    assert_sound("lidar/smoke", ["bf16-deterministic"], f"task.model.name={network}")


@pytest.mark.parametrize("preset", ["image/smoke", "segmentation/smoke"])
def test_dinov2_fine_tunes_deterministically(preset, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 7, "image_size": 70}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path)
    assert_sound(preset, ["deterministic"], f"task.backbone={tmp_path}")


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_meshes_from_a_photo(kind, shared_data, tmp_path):
    if not fetch.is_genuine(fetch.default_folder() / fetch.FULL):
        pytest.skip("run `stepkeel mesh fetch`")
    photos = CocoKeypoints(shared_data / "people/coco/person_keypoints.json")
    (tmp_path / "inputs").mkdir()
    shutil.copy(photos.folder / photos.sample_name(30), tmp_path / "inputs")
    faults, (line,) = called_apart(programs.inference_faults, "mesh/photo", kind, tmp_path)
    assert not faults and len(line["people"]) == 1


def test_registration_with_no_network(tmp_path):
    (tmp_path / "inputs").mkdir()
    head = gaussian_filter(np.pad(np.random.default_rng(0).random((16, 18, 20), np.float32) + 1, 6), 1)
    for name, shift in {"fixed": 0, "moving": 2}.items():
        nibabel.Nifti1Image(np.roll(head, shift, 0), np.diag([4.0, 4, 4, 1])).to_filename(
            tmp_path / f"inputs/{name}.nii"
        )
    (tmp_path / "inputs/pairs.csv").write_text("fixed,moving\nfixed.nii,moving.nii\n")
    for kind in ("cuda", "mps"):
        faults, lines = called_apart(programs.inference_faults, "deform/pair", kind, tmp_path)
        assert not faults and len(lines) == 1


FAULTS = {
    ("host tensor", "cuda"): "mul mixes tensors on the host and on the device",
    ("numpy", "cuda"): "numpy() of a tensor on the device",
    ("host generator", "cuda"): "from a generator of the host",
    ("grid_sample", "deterministic"): "CUDA has no deterministic grid_sampler_2d_backward",
    ("bicubic", "deterministic"): "CUDA has no deterministic upsample_bicubic2d_backward",
    ("half into float", "bf16"): "must have the same scalar type",
    ("binary_cross_entropy", "fp16"): "unsafe to autocast",
    ("float64", "mps"): "MPS has no float64",
    ("grid_sample", "mps"): "MPS has no grid_sampler_2d_backward",
    ("adaptive_avg_pool3d", "mps"): "MPS has no _adaptive_avg_pool3d",
}
WAITS = {"item": "reads a value", "mask": "indexes by a mask", "small tensor": "blocking copy to the device"}
HARMLESS = [("nothing", "cuda"), ("nothing", "mps"), ("grid_sample", "cuda"), ("float64", "cuda")]


def test_planted_faults_are_caught_and_only_where_they_are_faults(tmp_path):
    found = called_apart(check_planted, [*FAULTS, *((fault, "cuda") for fault in WAITS), *HARMLESS], tmp_path)
    for case, message in FAULTS.items():
        assert any(message in fault for fault in found[case].faults), f"{case}: {found[case]}"
    for fault, why in WAITS.items():
        waits = found[fault, "cuda"].waits
        assert any(place.startswith("tests/devices/planted.py:") and why in place for place in waits), waits
    for case in HARMLESS:
        assert not found[case].faults and not found[case].waits, f"{case}: {found[case]}"


@pytest.mark.parametrize("shape", [(2, 3, 4, 5, 6), (1, 4, 6, 5)])
def test_instance_norm_is_group_norm_without_its_copies(shape):
    (ours, our_form), (theirs, their_form) = called_apart(programs.norm_on_cuda, shape)
    for mine, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, expected, atol=1e-4)
    assert our_form == (True, torch.bfloat16) and their_form == (False, torch.float32)


def test_fp16_skips_and_rescales_on_the_device_as_on_the_host(tmp_path):
    device, host = runs = tmp_path / "device", tmp_path / "host"
    waits = [called_apart(programs.fp16_run, run, run == device, env={"TOY_FAULT": "nan_loss:10"}) for run in runs]
    assert waits[0] == 0 < waits[1]
    assert_same_weights(device, host, atol=1e-3)
    scales = [[line["loss_scale"] for line in read_json_lines(run / "metrics.jsonl")] for run in runs]
    assert scales[0] == scales[1] and scales[0][0] > scales[0][8] == scales[0][9] > 1
    for run in runs:
        events = read_json_lines(run / "logs/events.jsonl")
        assert [event["step"] for event in events if event["event"] == "skipped_update"] == [10]


def test_a_mac_computes_on_its_cpu_when_asked_to_be_deterministic(tmp_path):
    assert called_apart(programs.devices_on_a_mac, tmp_path) == ["mps", "cpu", "mps"]
