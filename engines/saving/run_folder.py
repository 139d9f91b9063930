"""A run's folder, as its training process keeps it. Main process only."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from engines.configuration.presets import read_yaml
from engines.configuration.values import map_text
from engines.errors import UserError
from engines.files import Written, file_digest, remove, unused_path
from engines.files.written import JOURNALS, LISTS, LOG, files_in
from engines.runtime.run_log import log, logging_to, without_secrets
from engines.runtime.storage import (
    append_json_line,
    json_line,
    locked,
    publish_text,
    read_json_lines,
    write_text,
    writing,
)
from engines.saving.checkpoints import CHECKPOINTS, CONFIG, Checkpoint, by_step, is_from_save_state, newest_sound
from engines.saving.scoreboard import HISTORY, METRICS

METRICS_LOG, EVENTS, STATUS = "metrics.jsonl", "logs/events.jsonl", "status.json"
REPORT, TRACKER_RUNS, _TEXT_LOG = "report.html", "logs/tracker_runs.json", "logs/train.log"
LOGS = (METRICS_LOG, EVENTS, STATUS, TRACKER_RUNS, _TEXT_LOG)
# What --restart moves whole, beside the files that are on a list.
_RUNS_OWN = (f"{CHECKPOINTS}/epoch_*_step_*", f"{CHECKPOINTS}/frozen_*", f"{HISTORY}/*_step_*")
_SAVED_STATES = ("running", "finished", "paused", "interrupted")  # recorded at a step that has a checkpoint


def _lines_backwards(file: BinaryIO, block: int = 1 << 16) -> Iterator[tuple[int, bytes]]:
    """Each line's offset and its text without the line break, the last line first."""
    start, pending = file.seek(0, os.SEEK_END), b""
    while start or pending:
        before, found, line = pending.rpartition(b"\n")
        if found or not start:
            yield start + len(before + found), line
            pending = before
        else:
            size = min(block, start)
            start = file.seek(start - size)
            pending = file.read(size) + pending


def is_run(folder: Path) -> bool:
    """Whether training has been launched here. Its list may be missing, as after `cp -r run/* copy/`."""
    with suppress(UserError):
        return (folder / EVENTS).is_file() and {"task_class", "train", "checkpoint"} <= read_yaml(
            folder / CONFIG
        ).keys()
    return False


def written_in(run_dir: Path, writer: str = "files", overwrite: bool = False) -> Written:
    """The run folder's list."""
    written = Written(run_dir, writer, overwrite)
    if not (run_dir / LISTS).is_dir() and is_run(run_dir):
        written.adopt()
        found = {name: file_digest(run_dir / name) for name in (CONFIG, REPORT) if (run_dir / name).is_file()}
        written.add(found | dict.fromkeys(LOGS, LOG))
    return written


class RunFolder:
    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self._overwrite = path, overwrite
        self._last_line: dict[str, Any] = {}
        self._last_line_offset = 0

    def hold(self, stack: ExitStack, restart: bool) -> None:
        """Until `stack` closes. Refuses a folder in which a run would replace someone's files."""
        if self.path.is_file():
            raise UserError(f"--run_dir: {self.path} is a file. Name a folder.")
        for state in (path for depth in range(4) for path in self.path.glob("*/" * depth + "random_states_0.pkl")):
            if is_from_save_state(state.parent):
                raise UserError(
                    f"--run_dir: {self.path} holds folders from Accelerate's save_state, which cannot be resumed "
                    f"exactly. Name a new --run_dir, and start from their weights with train.init_from={state.parent}."
                )
        stack.enter_context(locked(self.path, "training in"))
        with writing(self.path):
            if restart:
                self._move_aside()
            written = written_in(self.path, "results", self._overwrite)
            unlisted = [name for name in (CONFIG, REPORT, *LOGS) if not written.names(name)]
            written.require_free(unlisted, "name another --run_dir, ")
            for name in unlisted:
                written.clear(name)
            written.add(dict.fromkeys(LOGS, LOG))
            for name in ("logs", CHECKPOINTS):
                (self.path / name).mkdir(exist_ok=True)
            stack.enter_context(logging_to(self.path / _TEXT_LOG))
            for parent in (CHECKPOINTS, HISTORY):
                for leftover in (self.path / parent).glob(".*partial*"):
                    remove(leftover)

    def checkpoint_to_resume(self) -> Checkpoint | None:
        with writing(self.path):
            checkpoint = newest_sound(self.path / CHECKPOINTS)
        saved = [event["step"] for event in read_json_lines(self.path / EVENTS) if event["event"] in _SAVED_STATES]
        if checkpoint is None and any(saved):
            raise UserError(
                f"{self.path} had a checkpoint at step {max(saved)}, but has none now. Restore one to {CHECKPOINTS}/, "
                "or pass --restart to move this run aside and train from the start."
            )
        return checkpoint

    def _move_aside(self) -> None:
        """The run's own files. Whatever else is here, such as the user's data, stays."""
        real, written = self.path.resolve(), written_in(self.path)
        paths = [path for pattern in _RUNS_OWN for path in real.glob(pattern)]
        for folder in (real, real / "eval", *real.glob("infer/*")):
            paths += [folder / name for name in (*Written(folder).names(), JOURNALS, LISTS)]
        if written.is_adopted:  # results that are on no list
            markers = (
                marker for pattern in (f"eval/*/{METRICS}", f"infer/*/{JOURNALS}") for marker in real.glob(pattern)
            )
            paths = [*(marker.parent for marker in markers), *paths]
        if is_run(real):
            name = str(read_yaml(real / CONFIG).get("name")).replace("/", "-")
            paths += [path for folder in {name, "run"} for path in (real / "logs" / folder).glob("events.out.*")]
        # The newest checkpoint goes last, so that a crash halfway leaves nothing older to resume.
        steps = {folder: step for step, folder in by_step(real / CHECKPOINTS).items()}
        if not (steps or written.names(CONFIG)):
            return
        aside = unused_path(real.with_name(f"{real.name}.{time.strftime('%Y%m%d-%H%M%S')}"))
        for path in filter(os.path.lexists, sorted(paths, key=lambda path: (path not in steps, steps.get(path, 0)))):
            (target := aside / path.relative_to(real)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
            with suppress(OSError):
                os.removedirs(path.parent)  # the lock keeps the run folder itself
        log.info(f"Moved the old run to {aside}.")

    def rewind(self, step: int, config_text: str) -> None:
        """Forget what was logged after `step`: those steps are about to run again."""
        with writing(self.path):
            publish_text(Written(self.path, "results"), CONFIG, config_text)
            for evaluated, folder in by_step(self.path / HISTORY).items():
                if evaluated > step:
                    _discard_evaluation(folder)
            last_logged = self._cut_metrics(step)
            events = read_json_lines(self.path / EVENTS)
            kept = [event for event in events if event["step"] <= step or not event["event"].startswith("skipped")]
            if self.state() == "running":
                kept.append({"event": "killed", "step": last_logged, "time": None})
                if not step:
                    log.warning("The last launch ended before its first checkpoint, so training starts from step 0.")
            write_text(self.path / EVENTS, "".join(map(json_line, kept)))

    def retire_evaluations(self, step: int) -> None:
        """They scored other samples than the coming ones will, so `best` may not compare with them."""
        aside = unused_path(self.path / HISTORY / f"until_step_{step}")
        with writing(self.path):
            for folder in by_step(self.path / HISTORY).values():
                aside.mkdir(exist_ok=True)
                folder.rename(aside / folder.name)

    def _cut_metrics(self, step: int) -> int:
        """Drop the lines after `step`, reading no further back than that. Returns the last step that was logged."""
        last_logged, end = None, 0
        with (self.path / METRICS_LOG).open("a+b") as file:
            for offset, text in _lines_backwards(file):
                with suppress(ValueError):  # cut short by a crash
                    line = json.loads(text)
                    last_logged = last_logged or line["step"]
                    if line["step"] <= step:
                        self._last_line, self._last_line_offset, end = line, offset, offset + len(text)
                        break
            file.truncate(end)
            file.write(b"\n" if end else b"")
        return last_logged or step

    def add_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        """One line per step: more values for the last step rewrite its line, and its seconds add up."""
        with writing(self.path), (self.path / METRICS_LOG).open("ab") as file:
            if self._last_line.get("step") == step:
                file.truncate(self._last_line_offset)
            else:
                self._last_line, self._last_line_offset = {"step": step}, file.tell()
            spent = {key: self._last_line.get(key, 0) + values[key] for key in values if key.startswith("seconds/")}
            self._last_line |= {**values, **spent}
            file.write(json_line(self._last_line).encode(errors="backslashreplace"))

    def add_event(self, event: str, step: int, **details: Any) -> None:
        details = map_text(details, without_secrets)
        with writing(self.path):
            append_json_line(self.path / EVENTS, {"event": event, "step": step, "time": round(time.time()), **details})

    def set_status(self, state: str, step: int, **details: Any) -> None:
        self.add_event(state, step, **details)
        with writing(self.path):
            write_text(self.path / STATUS, json_line({"state": state, "step": step}))

    def state(self) -> str | None:
        try:
            return json.loads((self.path / STATUS).read_bytes())["state"]
        except (FileNotFoundError, ValueError):
            return None


def _discard_evaluation(folder: Path) -> None:
    written = Written(folder)
    if all(name.startswith(".") or written.is_free(name) for name in files_in(folder)):
        remove(folder)
    else:
        aside = folder.rename(unused_path(folder.with_name(f"{folder.name}.kept")))
        log.info(f"The evaluation in {folder.name} will be made again. The earlier one is kept as {aside}.")
