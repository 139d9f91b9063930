"""From inputs to their lines, one at a time or in batches that give what one at a time would."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from engines.errors import UserError, describe, input_warnings
from engines.files import Written, file_digest, unused_path
from engines.files.written import LISTS, UNFINISHED, files_in
from engines.infer_io import InferInput, Outputs
from engines.runtime.forward import Forward
from engines.runtime.run_log import log
from engines.runtime.seeding import derive_seed, generator_states, seed_all, seed_host
from engines.runtime.storage import jsonable
from engines.task import Task

OutputsT = TypeVar("OutputsT", bound=Outputs)
Line = dict[str, Any]
# An input's `error` text. It raises instead when the error is no fault of the input.
Blame = Callable[..., str]

_CPU = torch.device("cpu")


@dataclass(slots=True)
class Read:
    loaded: Any
    warnings: list[str]
    failure: str | None = None


class ListedOutputs(Outputs):
    """Its files go on the folder's list, and replace none that is another's or has been changed."""

    def __init__(self, written: Written, item: InferInput) -> None:
        super().__init__(written.folder, item)
        self._written = written

    def _claim(self, name: str) -> None:
        written = self._written
        if written.is_unfinished(name) and (self.folder / name).exists():  # a crash left it; it may be edited since
            (aside := unused_path(self.folder / LISTS / UNFINISHED / name)).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).rename(aside)
        inside = [f"{name}/{inner}" for inner in files_in(self.folder / name)] or [name]
        written.require_free(inside, "name another output folder, ")
        for each in filter(lambda each: os.path.lexists(self.folder / each), inside):
            written.clear(each)
        written.add({name: UNFINISHED})

    def finish(self) -> dict[str, str]:
        """Once they are written. Returns their digests."""
        names = [name for name in self.files.values() if os.path.isfile(self.folder / name)]  # noqa: PTH113
        for name in set(self.files.values()) - set(names):
            names += [f"{name}/{inner}" for inner in files_in(self.folder / name)]
            self._written.add({name: ""})
        digests = {name: file_digest(self.folder / name) for name in names}
        self._written.add(digests)
        return digests


class _Miscounted(UserError):
    """A fault of `infer_batch` that going one at a time could hide."""


def takes_batches(task: Task) -> bool:
    """A subclass that overrides `infer` alone means it, whatever its base can do in batches."""
    nearest = next(owner for owner in (task, *type(task).__mro__) if {"infer", "infer_batch"} & vars(owner).keys())
    return nearest is not Task and "infer_batch" in vars(nearest)


def batches_of(items: Sequence[InferInput], size: int) -> list[list[int]]:
    """The items' indices, in order of each batch's first."""
    batches: list[list[int]] = []
    filling: list[int] = []
    for number, item in enumerate(items):
        if item.alone:
            batches.append([number])
        elif 0 < len(filling) < size:
            filling.append(number)
        else:
            batches.append(filling := [number])
    return batches


def predict(task: Task, forward: Forward, item: InferInput, loaded: Any, outputs: Outputs) -> Line:
    seed_all(derive_seed(task.config.seed, "infer", item.key), task.device)
    token = input_warnings.set(outputs.warnings)
    try:
        return _line(item, _infer(task, forward, [loaded], [outputs])[0], outputs)
    finally:
        input_warnings.reset(token)


def discard_files(outputs: Outputs) -> None:
    for name in outputs.files.values():
        with suppress(OSError):  # such as a name that is too long to exist
            if (outputs.folder / name).is_file() and (outputs.folder / name).resolve().is_relative_to(
                outputs.folder.resolve()
            ):
                (outputs.folder / name).unlink()


def failed_line(outputs: Outputs, failure: str) -> Line:
    return jsonable({"input": outputs.item.name, **outputs.item.values, "error": failure})


class Reader:
    """Gives what reading each input with its own seed would. Seeding costs as much as decoding a small image, so a
    batch is first read without, and read again if that drew random numbers.
    """

    def __init__(self, seed: int, read: Callable[[InferInput], Any], blame: Blame) -> None:
        self._seed, self._read, self.blame = seed, read, blame
        self._draws = False

    def __call__(self, items: Sequence[InferInput]) -> list[Read]:
        if len(items) > 1 and not self._draws:
            before = generator_states(_CPU)
            reads = [self._attempt(item) for item in items]
            self._draws = generator_states(_CPU) != before
            if not self._draws:
                return reads
        reads = []
        for item in items:
            seed_host(derive_seed(self._seed, "read", item.key))
            reads.append(self._attempt(item))
        return reads

    def _attempt(self, item: InferInput) -> Read:
        warnings: list[str] = []
        token = input_warnings.set(warnings)
        try:
            return Read(self._read(item), warnings)
        except Exception as error:
            return Read(None, warnings, self.blame(error))
        finally:
            input_warnings.reset(token)


class Batcher(Generic[OutputsT]):
    """Runs the infer func on inputs that have been read. `outputs_for` makes an input's `Outputs`; `discard` takes
    back what a failed attempt has written to them.
    """

    def __init__(
        self,
        task: Task,
        forward: Forward,
        reader: Reader,
        outputs_for: Callable[[InferInput], OutputsT],
        discard: Callable[[OutputsT], object],
    ) -> None:
        self._task, self._forward, self._reader = task, forward, reader
        self._outputs_for, self._discard = outputs_for, discard
        self._draws = self._has_explained = False

    def __call__(self, items: Sequence[InferInput], reads: Sequence[Read]) -> list[tuple[OutputsT, Line]]:
        sound = [number for number, read in enumerate(reads) if read.failure is None]
        results: dict[int, tuple[OutputsT, Line]] = {}
        if len(sound) > 1 and not self._draws:
            together = self._together([items[n] for n in sound], [reads[n] for n in sound])
            # Read again, since the attempt may have changed what was loaded in place.
            apart = (self._alone(items[n], self._reader([items[n]])[0]) for n in sound)
            results = dict(zip(sound, together or apart, strict=True))
        return [results.get(n) or self._alone(item, reads[n]) for n, item in enumerate(items)]

    def _start(self, item: InferInput, read: Read) -> OutputsT:
        outputs = self._outputs_for(item)
        outputs.warnings += read.warnings
        return outputs

    def _alone(self, item: InferInput, read: Read) -> tuple[OutputsT, Line]:
        outputs, failure = self._start(item, read), read.failure
        try:
            if failure is None:
                return outputs, predict(self._task, self._forward, item, read.loaded, outputs)
        except Exception as error:
            try:
                if isinstance(error, _Miscounted):
                    raise
                failure = self._reader.blame(
                    error, outputs
                )  # first, while a disk that the files have filled is still full
            finally:
                self._discard(outputs)
        return outputs, failed_line(outputs, failure)

    def _together(self, items: list[InferInput], reads: list[Read]) -> list[tuple[OutputsT, Line]] | None:
        """None when the inputs must go one at a time."""
        task, outputs = self._task, list(map(self._start, items, reads))
        unclaimed: list[str] = []
        before, token = generator_states(task.device), input_warnings.set(unclaimed)
        try:
            values = _infer(task, self._forward, [read.loaded for read in reads], outputs)
            self._draws = generator_states(task.device) != before
            if not self._draws and not unclaimed:
                return list(zip(outputs, map(_line, items, values, outputs), strict=True))
            cause = "draws from the global generators" if self._draws else "calls warn(), not outputs[i].warn()"
        except _Miscounted:
            raise
        except Exception as error:
            cause = f"failed on {len(items)} inputs together ({describe(error).splitlines()[0][:200]})"
        finally:
            input_warnings.reset(token)
        for one in outputs:
            self._discard(one)
        if not self._has_explained:
            self._has_explained = True
            log.info(f"infer_batch {cause}, so such batches are redone one input at a time. See infer.batch_size.")
        return None


def _infer(task: Task, forward: Forward, loaded: list[Any], outputs: Sequence[Outputs]) -> list[Mapping[str, Any]]:
    with torch.no_grad():
        if not takes_batches(task):
            return [forward(lambda model: task.infer(model, loaded[0], outputs[0]))]
        values = forward(lambda model: list(task.infer_batch(model, loaded, outputs)))
    if len(values) != len(loaded) or not isinstance(values[0], Mapping):
        raise _Miscounted(
            f"{type(task).__name__}.infer_batch must return a list with one dict for each of its {len(loaded)} inputs."
        )
    return values


def _line(item: InferInput, values: Mapping[str, Any], outputs: Outputs) -> Line:
    line = {"input": item.name, **item.values, **values}
    if outputs.warnings:
        line["warnings"] = list(dict.fromkeys([*outputs.warnings, *warnings_of(line)]))
    for key, value in line.items():
        kind = type(value)
        if kind is not str and kind is not int and not (kind is float and value - value == 0):  # spares most the call
            line[key] = jsonable(value)
    line["outputs"] = outputs.files
    return line


def warnings_of(line: Line) -> list[str]:
    """A task may also return its own list of them."""
    listed = line.get("warnings")
    return list(map(str, listed)) if isinstance(listed, list | tuple) else []
