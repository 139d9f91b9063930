"""Distributed, resumable inference over a folder tree."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from engines.configuration.config_files import to_values
from engines.errors import Interrupted, UserError, describe
from engines.infer_io import InferInput, Outputs
from engines.runtime.batches import Loaded
from engines.runtime.forward import Forward
from engines.runtime.loaders import Loader
from engines.runtime.progress import Progress
from engines.runtime.ranks import Ranks, shared
from engines.runtime.run_log import log
from engines.runtime.seeding import derive_seed, seed_all, seed_host
from engines.runtime.signals import StopRequest
from engines.runtime.storage import (
    append_json_line,
    file_digest,
    json_line,
    jsonable,
    locked,
    read_json_lines,
    write_text,
    writing,
)
from engines.task import Task

PREDICTIONS = "predictions.jsonl"
_JOURNALS = ".progress"  # one file per rank, with a record per finished input

Line = dict[str, Any]


def read_input(task: Task, item: InferInput) -> Any:
    seed_host(derive_seed(task.config.seed, "read", item.key))
    return task.read_input(item)


def predict(task: Task, forward: Forward, item: InferInput, loaded: Any, outputs: Outputs) -> Line:
    seed_all(derive_seed(task.config.seed, "infer", item.key), task.device)
    with torch.no_grad():
        values = forward(lambda model: task.infer(model, loaded, outputs))
    return jsonable({"input": item.name, **item.values, **values, "outputs": outputs.files})


@dataclass
class _Job:
    item: InferInput
    earlier: dict[str, Any] | None  # its journal record
    stamp: str = ""  # identifies the checkpoint, the settings and the input's content

    def is_done(self, output_dir: Path) -> bool:
        return (
            self.earlier is not None
            and self.earlier["stamp"] == self.stamp
            and self.earlier["files"] == _file_states(output_dir, self.earlier["files"])
        )


def _file_states(folder: Path, names: Any) -> dict[str, int | None]:
    return {name: (folder / name).stat().st_size if (folder / name).is_file() else None for name in names}


def _load(task: Task, setting: str, output_dir: Path, job: _Job | None) -> Loaded:
    """Runs in the loader's workers."""
    if job is None:
        return Loaded(None)
    try:
        item = job.item
        contents = [file_digest(path) if path.is_file() else None for path in (item.path, *item.also_reads)]
        job = replace(
            job,
            stamp=hashlib.sha256(json_line([setting, contents, item.values]).encode("utf-8", "replace")).hexdigest(),
        )
        return Loaded(job, None if job.is_done(output_dir) else read_input(task, item))
    except ModuleNotFoundError:
        raise  # no fault of this input
    except Exception as error:
        return Loaded(replace(job, stamp=""), failure=describe(error))


class FolderInference:
    def __init__(self, task: Task, forward: Forward, identities: Sequence[str], ranks: Ranks, output_dir: Path) -> None:
        self._task, self._forward, self._ranks, self._output_dir = task, forward, ranks, output_dir
        values = to_values(task.config)
        relevant = [list(identities), *(values.get(key) for key in ("task_class", "task", "seed", "precision"))]
        self._setting = json.dumps(relevant, sort_keys=True)
        self._journal = output_dir / _JOURNALS / f"rank_{ranks.index}.jsonl"

    def run(self, input_dir: Path) -> list[Line]:
        ranks = self._ranks
        with ExitStack() as stack:
            jobs = ranks.on_main(partial(self._plan, input_dir, stack))
            with StopRequest() as stop:
                lines, reused = ranks.everywhere(partial(self._work, jobs, stop))
                if signal_number := max(ranks.gather(stop.signal_number)):
                    raise shared(Interrupted(signal_number, "Run the same command again to continue."))
            by_key = {key: line for part in ranks.gather(lines) for key, line in part.items()}
            ordered = [by_key[job.item.key] for job in jobs]
            ranks.on_main(partial(self._publish, ordered))
        failed = [line for line in ordered if "error" in line]
        for line in failed[:10]:
            log.warning(f"{line['input']}: {line['error']}")
        log.info(
            f"{len(ordered)} inputs ({ranks.sum([reused])[0]:.0f} reused, {len(failed)} failed): "
            f"{self._output_dir / PREDICTIONS}"
        )
        return ordered

    def _plan(self, input_dir: Path, stack: ExitStack) -> list[_Job]:
        own, inputs = self._output_dir.resolve(), input_dir.resolve()
        if own == inputs:
            raise UserError(
                "--output_dir is the input folder, where outputs would later be read as inputs. Choose another."
            )
        items = sorted(self._task.infer_inputs(input_dir), key=lambda item: (item.name, item.tag))
        if own.is_relative_to(inputs):
            items = [item for item in items if not item.path.resolve().is_relative_to(own)]
        if not items:
            raise UserError(
                f"{input_dir} holds nothing to process. This task reads: {', '.join(self._task.input_suffixes)}"
            )
        key, count = Counter(item.key for item in items).most_common(1)[0]
        if count > 1:
            raise UserError(f"The input '{key}' is listed {count} times. List it once.")
        stack.enter_context(locked(self._output_dir, "writing predictions to"))
        with writing(self._output_dir):
            self._journal.parent.mkdir(exist_ok=True)
            # Later records replace earlier ones, so what is carried over must be read before the ranks' journals.
            carried = self._journal.with_name("carried.jsonl")
            journals = sorted(self._journal.parent.glob("rank_*.jsonl"))
            records = {record["key"]: record for path in [carried, *journals] for record in read_json_lines(path)}
            write_text(carried, "".join(json_line(record) for record in records.values() if record["stamp"]))
            for path in [*journals, self._output_dir / PREDICTIONS]:
                path.unlink(missing_ok=True)
        return [_Job(item, records[item.key] if records.get(item.key, {}).get("stamp") else None) for item in items]

    def _work(self, jobs: Sequence[_Job], stop: StopRequest) -> tuple[dict[str, Line], int]:
        ranks, config = self._ranks, self._task.config
        idle = [] if config.infer.distributed else [None] * (ranks.count - 1)
        dealt = [entry for job in jobs for entry in (job, *idle)]
        requests = [[job] for job in dealt + [None] * (-len(dealt) % ranks.count)]
        read: Callable[[Any], Loaded] = partial(_load, self._task, self._setting, self._output_dir)
        lines, reused = {}, 0
        with (
            closing(Loader.prepared(ranks, read, requests, config.infer.num_workers, prefetch=2)) as loader,
            Progress("infer", "input", len(requests) // ranks.count, shown=ranks.is_main) as progress,
        ):
            for loaded in loader:
                if stop.signal_number:
                    break
                if job := loaded.request:
                    done = job.is_done(self._output_dir)
                    lines[job.item.key] = job.earlier["line"] if done else self._process(job, loaded)
                    reused += done
                progress.advance()
        return lines, reused

    def _process(self, job: _Job, loaded: Loaded) -> Line:
        item, outputs, failure = job.item, Outputs(self._output_dir, job.item), loaded.failure
        if job.earlier:  # its files are about to change, so a crash from here on must not bring the record back
            self._note({"key": item.key, "stamp": ""})
            self._remove(job.earlier["files"])
        if failure is None:
            try:
                line = predict(self._task, self._forward, item, loaded.batch, outputs)
            except ModuleNotFoundError:
                raise
            except Exception as error:
                failure = describe(error)
            else:
                files = _file_states(self._output_dir, outputs.files.values())
                self._note({"key": item.key, "stamp": job.stamp, "files": files, "line": line})
                return line
        self._remove(outputs.files.values())
        return jsonable({"input": item.name, **item.values, "error": failure})

    def _remove(self, names: Any) -> None:
        for path in (self._output_dir / name for name in names):
            if path.is_file() and path.resolve().is_relative_to(self._output_dir.resolve()):
                path.unlink()

    def _note(self, record: dict[str, Any]) -> None:
        with writing(self._output_dir):
            append_json_line(self._journal, record)

    def _publish(self, lines: list[Line]) -> None:
        with writing(self._output_dir):
            write_text(self._output_dir / PREDICTIONS, "".join(map(json_line, lines)))
