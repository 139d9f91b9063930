"""Distributed, resumable inference over a folder tree."""

import errno
import os
import pickle
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from engines.errors import Interrupted, RunFailed, causes, describe, is_out_of_memory
from engines.files import Written
from engines.infer import journal
from engines.infer.batching import (
    Batcher,
    Line,
    ListedOutputs,
    Read,
    Reader,
    batches_of,
    discard_files,
    failed_line,
    takes_batches,
    warnings_of,
)
from engines.infer.inputs import PassedOver, count_by_ending, find_inputs, holds_other_results, record_source, warn_of
from engines.infer_io import InferInput, Outputs
from engines.runtime.batches import Loaded
from engines.runtime.forward import Forward
from engines.runtime.loaders import Loader
from engines.runtime.progress import Progress
from engines.runtime.ranks import Ranks, shared
from engines.runtime.run_log import log
from engines.runtime.signals import StopRequest
from engines.runtime.storage import locked, publish_text, writing
from engines.task import Task

T = TypeVar("T")

PREDICTIONS = "predictions.jsonl"
_ADVICE = "Run the same command again to continue."
_ELSEWHERE = "name another --output_dir, "
_MOST_MESSAGES = 10  # of failures, and of warnings; the lines have them all
_FULL_DISK = 1 << 16  # free bytes


class _Job(NamedTuple):
    item: InferInput
    earlier: journal.Record | None


def _blame(output_dir: Path, error: Exception, outputs: Outputs | None = None) -> str:
    """An input's `error`. One that every other input would meet too ends the job instead."""
    if isinstance(error, ModuleNotFoundError | Interrupted | RunFailed):
        raise error
    if is_out_of_memory(error):
        return (
            f"Ran out of memory ({describe(error).splitlines()[0].rstrip(': ')}). The input may be sound: free some "
            "memory, lower infer.batch_size or infer.num_workers, or make the input smaller, and run again."
        )
    with writing(output_dir):
        for cause in (cause for cause in causes(error) if isinstance(cause, OSError)):
            is_output = isinstance(cause.filename, str) and Path(cause.filename).is_relative_to(output_dir)
            if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or (
                is_output and cause.errno in (errno.EROFS, errno.EACCES, errno.EIO)
            ):
                raise cause
        # Many writers report a full disk, a quota or a size limit in words of their own. Writing more tells.
        for name in outputs.files.values() if outputs else ():
            if os.path.isfile(output_dir / name):  # noqa: PTH113  (never raises)
                with (output_dir / name).open("ab") as file:
                    file.write(bytes(_FULL_DISK))
        usage = shutil.disk_usage(output_dir)
        if usage.total and usage.free < _FULL_DISK:
            raise OSError(errno.ENOSPC, "No space left on device")
    return describe(error)


def _load(stamper: journal.Stamper, reader: Reader, output_dir: Path, packed: bool, jobs: Sequence[_Job]) -> Loaded:
    """Runs in the loader's workers. The batch is each job's stamp, and what was read of it unless it can be reused."""
    stamps, reads = [], {}
    for number, job in enumerate(jobs):
        try:
            stamps.append(stamper(job.item))
        except Exception as error:
            stamps.append("")
            reads[number] = Read(None, [], reader.blame(error))
    due = [n for n, job in enumerate(jobs) if stamps[n] and not journal.is_reusable(job.earlier, stamps[n], output_dir)]
    reads |= zip(due, reader([jobs[number].item for number in due]), strict=True)
    # Tensors otherwise cross in shared memory, and a few batches of them would use up the open files.
    return Loaded(None, (stamps, pickle.dumps(reads) if packed else reads))


class _JobOutputs(ListedOutputs):
    def __init__(self, written: Written, writer: ThreadPoolExecutor, stop: StopRequest, item: InferInput) -> None:
        super().__init__(written, item)
        self._writer, self._stop = writer, stop
        self.writes: list[Future[object]] = []

    def write(self, kind: str, suffix: str, func: Callable[[Path], object]) -> None:
        self.writes.append(self._writer.submit(func, self.path(kind, suffix)))

    def progress(self, parts: Iterable[T], total: int | None = None, unit: str = "part") -> Iterator[T]:
        total = len(parts) if total is None and isinstance(parts, Sized) else total
        with Progress(self.item.name, unit, total) as progress:
            for part in parts:
                if self._stop.signal_number:
                    raise Interrupted(self._stop.signal_number, _ADVICE)
                yield part
                progress.advance()

    def discard(self) -> None:
        wait(self.writes)
        discard_files(self)


class _Finished(NamedTuple):
    """An input that is through the model, and whose files may still be on their way to the disk."""

    stamp: str
    outputs: _JobOutputs
    line: Line


class FolderInference:
    def __init__(
        self,
        task: Task,
        forward: Forward,
        identities: Sequence[str],
        ranks: Ranks,
        output_dir: Path,
        batch_size: int = 1,
    ) -> None:
        self._task, self._forward, self._ranks, self._output_dir = task, forward, ranks, output_dir
        self._batch_size = batch_size if takes_batches(task) else 1
        self._stamper = journal.Stamper(task.config, identities, output_dir)
        self._reader = Reader(task.config.seed, task.read_input, partial(_blame, output_dir))
        self._passed_over: PassedOver = {}

    def run(self, input_dir: Path) -> list[Line]:
        ranks = self._ranks
        with ExitStack() as stack:
            jobs = ranks.on_main(partial(self._plan, input_dir, stack))
            with StopRequest() as stop:
                lines, reused = ranks.everywhere(partial(self._work, jobs, stop))
                if signal_number := max(ranks.gather(stop.signal_number)):
                    raise shared(Interrupted(signal_number, _ADVICE))
            by_key = {key: line for part in ranks.gather(lines) for key, line in part.items()}
            ordered = [by_key[job.item.key] for job in jobs]
            ranks.on_main(partial(self._publish, ordered))
        self._summarise(ordered, int(ranks.sum([reused])[0]))
        return ordered

    def _plan(self, source: Path, stack: ExitStack) -> list[_Job]:
        output_dir = self._output_dir
        items, self._passed_over = find_inputs(self._task, source, output_dir)
        warn_of(self._passed_over, source)
        stack.enter_context(locked(output_dir, "writing predictions to"))
        with writing(output_dir):
            written, records = self._written(), journal.carry_over(output_dir)
            written.require_free([PREDICTIONS], _ELSEWHERE)
            jobs = [_Job(item, records.get(item.key)) for item in items]
            jobs = (
                [_Job(job.item, job.earlier and job.earlier | {"stamp": None}) for job in jobs]
                if self._task.overwrite
                else jobs
            )
            self._keep_corrections(jobs, written)
            if (output_dir / PREDICTIONS).exists() and holds_other_results(output_dir, source):
                log.warning(f"Replacing {output_dir / PREDICTIONS}, which came from another --input_dir.")
            record_source(output_dir, source)
            written.add({PREDICTIONS: ""})
            written.clear(PREDICTIONS)
        return jobs

    def _written(self) -> Written:
        return Written(self._output_dir, f"results.{self._ranks.index}", self._task.overwrite)

    def _keep_corrections(self, jobs: Sequence[_Job], written: Written) -> None:
        """An output that has been changed stays if its input needs no redoing. Otherwise the job is refused."""
        kept: list[str] = []
        in_the_way: list[str] = []
        for item, earlier in jobs:
            if earlier and (changed := [name for name in earlier["files"] if not written.is_free(name)]):
                (kept if journal.is_reusable(earlier, self._stamper(item), self._output_dir) else in_the_way).extend(
                    changed
                )
        written.require_free(in_the_way, _ELSEWHERE)
        if kept:
            log.info(f"Keeping {len(kept):,} output(s) that were changed after they were written, such as {kept[0]}.")

    def _work(self, jobs: Sequence[_Job], stop: StopRequest) -> tuple[dict[str, Line], int]:
        ranks, config, size = self._ranks, self._task.config.infer, self._batch_size
        # An input has the same neighbours on any process count, and after an interruption.
        batches = [[jobs[number] for number in batch] for batch in batches_of([job.item for job in jobs], size)]
        idle: list[Sequence[_Job]] = [] if config.distributed else [[]] * (ranks.count - 1)
        dealt = [entry for batch in batches for entry in (batch, *idle)]
        dealt += [[]] * (-len(dealt) % ranks.count)
        own = dealt[ranks.index :: ranks.count]
        workers = config.num_workers
        if workers is None:  # on a CPU they would only take cores from the model
            workers = self._task.num_workers if size > 1 and ranks.device.type != "cpu" else 0
        read = partial(_load, self._stamper, self._reader, self._output_dir, size > 1 and workers > 0)
        lines: dict[str, Line] = {}
        behind: list[_Finished] = []
        reused = 0
        with (
            closing(Loader.prepared(ranks, read, [[batch] for batch in dealt], workers, 2)) as loader,
            Progress("infer", "input", sum(map(len, own)), shown=ranks.is_main) as progress,
            ThreadPoolExecutor(1, "output-writer") as writer,
            suppress(Interrupted),
        ):
            outputs_for = partial(_JobOutputs, written := self._written(), writer, stop)
            batcher = Batcher(self._task, self._forward, self._reader, outputs_for, _JobOutputs.discard)
            for batch, loaded in zip(own, loader, strict=True):
                if stop.signal_number:
                    break
                stamps, reads = loaded.batch
                reads = pickle.loads(reads) if isinstance(reads, bytes) else reads
                kept = [job for number, job in enumerate(batch) if number not in reads]
                lines |= {job.item.key: job.earlier["line"] for job in kept if job.earlier}
                reused += len(kept)
                self._forget([batch[number] for number in reads], written)
                results = batcher([batch[number].item for number in reads], list(reads.values()))
                lines |= self._settle(behind)
                behind = [_Finished(stamps[number], *result) for number, result in zip(reads, results, strict=True)]
                if not any(finished.outputs.writes for finished in behind):
                    lines |= self._settle(behind)
                    behind = []
                progress.advance(len(batch))
        return lines | self._settle(behind), reused

    def _forget(self, jobs: Sequence[_Job], written: Written) -> None:
        """Their files are about to change, so a crash from here on must not bring their records back."""
        records = [job.earlier for job in jobs if job.earlier]
        journal.note(self._output_dir, self._ranks.index, [{"key": record["key"], "stamp": ""} for record in records])
        written.remove(name for record in records for name in record["files"])

    def _settle(self, batch: Sequence[_Finished]) -> dict[str, Line]:
        """Wait for the files, and only then record the inputs as done."""
        lines, records = {}, []
        for stamp, outputs, line in batch:
            key = outputs.item.key
            try:
                for write in outputs.writes if "outputs" in line else ():
                    write.result()
            except Exception as error:
                try:
                    line = failed_line(outputs, self._reader.blame(error, outputs))
                finally:
                    outputs.discard()
            if "outputs" in line:
                with writing(self._output_dir):
                    files = outputs.finish()
                records.append({"key": key, "stamp": stamp, "files": files, "line": line})
            lines[key] = line
        journal.note(self._output_dir, self._ranks.index, records)
        return lines

    def _publish(self, lines: list[Line]) -> None:
        with writing(self._output_dir):
            publish_text(self._written(), PREDICTIONS, "".join(f"{journal.encode(line)}\n" for line in lines))

    def _summarise(self, lines: Sequence[Line], reused: int) -> None:
        failed = [line for line in lines if "error" in line]
        warned = [line for line in lines if "warnings" in line and warnings_of(line)]
        inputs_by_warning = defaultdict(list)
        for line in warned:
            for text in warnings_of(line):
                inputs_by_warning[text].append(line["input"])
        for text, names in list(inputs_by_warning.items())[:_MOST_MESSAGES]:
            log.warning(f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {text}")
        for line in failed[:_MOST_MESSAGES]:
            log.warning(f"{line['input']}: {line['error']}")
        parts = [f"{len(lines)} input{'s' * (len(lines) > 1)} ({reused} reused, {len(failed)} failed)"]
        if warned:
            parts.append(f"{len(warned)} with warnings")
        if unread := sum(map(len, self._passed_over.values())):
            parts.append(f"{unread} file{'s' * (unread > 1)} passed over ({count_by_ending(self._passed_over)})")
        log.info(f"{', '.join(parts)}: {self._output_dir / PREDICTIONS}")
