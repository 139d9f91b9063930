"""A run's folder, as its training process keeps it. Main process only."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from engines.errors import UserError
from engines.files import remove
from engines.runtime.run_log import log, logging_to
from engines.runtime.storage import (
    append_json_line,
    json_line,
    locked,
    read_json_lines,
    unused_path,
    write_text,
    writing,
)
from engines.saving.checkpoints import CHECKPOINTS, CONFIG, Checkpoint, by_step, newest_sound
from engines.saving.scoreboard import HISTORY

METRICS_LOG, EVENTS, STATUS = "metrics.jsonl", "logs/events.jsonl", "status.json"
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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_line: dict[str, Any] = {}
        self._last_line_offset = 0

    def open(self, stack: ExitStack, restart: bool) -> Checkpoint | None:
        """Hold the folder until `stack` closes, and return the checkpoint to resume."""
        if self.path.is_file():
            raise UserError(f"--run_dir: {self.path} is a file. Name a folder.")
        was_used = (self.path / EVENTS).exists() or (self.path / CHECKPOINTS).exists()
        if (self.path / CONFIG).exists() and not was_used:
            raise UserError(
                f"--run_dir: {self.path} has a {CONFIG} that no run wrote, and would lose it. Name another folder."
            )
        if restart and was_used:
            self._move_aside()
        stack.enter_context(locked(self.path, "training in"))
        with writing(self.path):
            for name in ("logs", CHECKPOINTS):
                (self.path / name).mkdir(exist_ok=True)
            stack.enter_context(logging_to(self.path / "logs" / "train.log"))
            for parent in (CHECKPOINTS, HISTORY):
                for leftover in (self.path / parent).glob(".*partial*"):
                    shutil.rmtree(leftover)
            checkpoint = newest_sound(self.path / CHECKPOINTS)
        saved = [event["step"] for event in read_json_lines(self.path / EVENTS) if event["event"] in _SAVED_STATES]
        if checkpoint is None and any(saved):
            raise UserError(
                f"{self.path} had a checkpoint at step {max(saved)}, but has none now. Restore one to {CHECKPOINTS}/, "
                "or pass --restart to move this run aside and train from the start."
            )
        return checkpoint

    def _move_aside(self) -> None:
        real = self.path.resolve()
        aside = unused_path(real.with_name(f"{real.name}.{time.strftime('%Y%m%d-%H%M%S')}"))
        with ExitStack() as held, writing(self.path.parent):
            held.enter_context(locked(self.path, "training in"))
            try:
                real.rename(aside)
            except PermissionError:
                # Windows renames no folder with an open file in it: neither our lock, nor that of a run starting now.
                held.close()
                real.rename(aside)
            real.mkdir()
        log.info(f"Moved the old run to {aside}.")

    def rewind(self, step: int, config_text: str) -> None:
        """Forget what was logged after `step`: those steps are about to run again."""
        with writing(self.path):
            write_text(self.path / CONFIG, config_text)
            for evaluated, folder in by_step(self.path / HISTORY).items():
                if evaluated > step:
                    remove(folder)
            last_logged = self._cut_metrics(step)
            events = read_json_lines(self.path / EVENTS)
            kept = [event for event in events if event["step"] <= step or not event["event"].startswith("skipped")]
            if self._state() == "running":
                kept.append({"event": "killed", "step": last_logged, "time": None})
                if not step:
                    log.warning("The last launch ended before its first checkpoint, so training starts from step 0.")
            write_text(self.path / EVENTS, "".join(map(json_line, kept)))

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
        with writing(self.path):
            append_json_line(self.path / EVENTS, {"event": event, "step": step, "time": round(time.time()), **details})

    def set_status(self, state: str, step: int, **details: Any) -> None:
        self.add_event(state, step, **details)
        with writing(self.path):
            write_text(self.path / STATUS, json_line({"state": state, "step": step}))

    def _state(self) -> str | None:
        try:
            return json.loads((self.path / STATUS).read_bytes())["state"]
        except (FileNotFoundError, ValueError):
            return None
