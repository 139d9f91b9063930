"""What an inference job reads, what it passes over, and where its results go by default."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from operator import attrgetter
from pathlib import Path

from engines.errors import UserError
from engines.files import walk
from engines.files.written import JOURNALS, LISTS
from engines.infer_io import InferInput, files_of
from engines.runtime.run_log import log
from engines.runtime.storage import writing
from engines.task import Task

_SOURCE = "source"  # in the journals' folder: the absolute path of the input that they describe
_MOST_ENDINGS = 8

PassedOver = dict[str, list[Path]]  # ending -> files, the commonest first


def list_inputs(task: Task, source: Path, output_dir: Path | None) -> tuple[list[InferInput], PassedOver]:
    """The inputs in a folder or file, in the order of their lines, and the files that none of them reads."""
    is_folder = source.is_dir()
    items = sorted((task.infer_inputs if is_folder else task.file_inputs)(source), key=attrgetter("name", "tag"))
    unread = _unread(source, items) if is_folder else []
    if output_dir and (own := output_dir.resolve()).is_relative_to(source.resolve()):
        items = [item for item in items if not Path(os.path.realpath(item.path)).is_relative_to(own)]
        unread = [path for path in unread if not Path(os.path.realpath(path)).is_relative_to(own)]
    return items, _by_ending(unread)


def find_inputs(task: Task, source: Path, output_dir: Path) -> tuple[list[InferInput], PassedOver]:
    """`list_inputs`, refusing what cannot make a job."""
    if output_dir.resolve() == source.resolve():
        raise UserError(
            "--output_dir is the input folder, where outputs would later be read as inputs. Choose another."
        )
    items, passed_over = list_inputs(task, source, output_dir)
    if not items:
        others = f", only {count_by_ending(passed_over)}" if passed_over else ""
        raise UserError(f"{source} holds nothing to process{others}. This task reads: {', '.join(task.input_suffixes)}")
    key, times = Counter(item.key for item in items).most_common(1)[0]
    if times > 1:
        raise UserError(f"The input '{key}' is listed {times} times. List it once.")
    return items, passed_over


def warn_of(passed_over: PassedOver, source: Path) -> None:
    if passed_over:
        log.warning(f"Passing over files that no input reads: {count_by_ending(passed_over, source)}.")


def _unread(folder: Path, items: Sequence[InferInput]) -> list[Path]:
    used = {str(path) for item in items for path in (*files_of(item).values(), item.listed_in) if path}
    found = {str(path): path for path in walk(folder)}
    unread = [path for name, path in found.items() if name not in used]
    # Folders, and files that the task spells another way.
    others = {os.path.realpath(name) for name in used - found.keys()} if unread else set()
    if others:
        real = {parent: os.path.realpath(parent) for parent in {parent for path in unread for parent in path.parents}}
        unread = [path for path in unread if others.isdisjoint([os.path.realpath(path), *map(real.get, path.parents)])]
    return unread


def _by_ending(paths: Sequence[Path]) -> PassedOver:
    groups = defaultdict(list)
    for path in paths:
        ending = "".join(path.suffixes[-2:]) if path.suffix.lower() == ".gz" else path.suffix
        groups[ending.lower() or "without an ending" if os.path.exists(path) else "dead link"].append(path)  # noqa: PTH110  (never raises)
    return dict(sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])))


def count_by_ending(passed_over: PassedOver, examples_below: Path | None = None) -> str:
    parts = [
        f"{len(paths):,} {ending}" + (f" ({paths[0].relative_to(examples_below)})" if examples_below else "")
        for ending, paths in passed_over.items()
    ]
    rest = sum(map(len, list(passed_over.values())[_MOST_ENDINGS:]))
    return ", ".join(parts[:_MOST_ENDINGS]) + (f", {rest:,} others" if rest else "")


def default_output_dir(run_dir: Path, source: Path, overwrite: bool = False) -> Path:
    """`infer/<name>`, unless that holds another input's results, or results with no list:
    then `infer/<parent>_<name>`, or that numbered."""
    free = None
    for name in _names_for(source.resolve()):
        folder = run_dir / "infer" / name
        if not (folder / JOURNALS).is_dir():
            if free:  # the second gap: one alone may be a folder that the user has deleted
                break
            free = folder
        elif not holds_other_results(folder, source) and (overwrite or (folder / LISTS).is_dir()):
            return folder
    assert free is not None
    return free


def _names_for(source: Path) -> Iterator[str]:
    longer = os.fsdecode(os.fsencode(f"{source.parent.name}_{source.name}")[-240:])
    yield from (source.name or "root", longer)
    yield from (f"{longer}_{number}" for number in count(2))


def holds_other_results(output_dir: Path, source: Path) -> bool:
    try:
        return (output_dir / JOURNALS / _SOURCE).read_bytes() != os.fsencode(source.resolve())
    except (FileNotFoundError, NotADirectoryError):
        return False


def record_source(output_dir: Path, source: Path) -> None:
    with writing(output_dir):
        (output_dir / JOURNALS / _SOURCE).write_bytes(os.fsencode(source.resolve()))
