"""What an inference job has finished, so that a rerun can reuse it while nothing that decides it has changed."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from engines.config import Config
from engines.configuration.privacy import stored_values
from engines.files import digest, file_digest, walk
from engines.files.written import JOURNALS
from engines.infer_io import InferInput, files_of
from engines.runtime.storage import json_line, read_json_lines, write_text, writing

_FIELDS = {field.name for field in fields(InferInput)}
_EMPTY = digest()

Record = dict[str, Any]  # key, stamp, and unless the stamp is empty: files (name -> digest) and line

encode = json.JSONEncoder(ensure_ascii=False).encode  # for values that are JSON already


class Stamper:
    """An input's stamp identifies the models, the code, the settings, and each of its files with its role."""

    def __init__(self, config: Config, identities: Sequence[str], output_dir: Path) -> None:
        values = stored_values(config)
        relevant = [list(identities), *(values.get(key) for key in ("task_class", "task", "seed"))]
        relevant.append([private.check for private in config.record.private.values() if private.check])
        self._setting = digest(json.dumps(relevant, sort_keys=True))
        self._output_dir = output_dir.resolve()
        self._last: dict[Path, str] = {}  # the pages of a file, or the rows of a table, may be many inputs

    def __call__(self, item: InferInput) -> str:
        files = files_of(item)
        self._last = {path: self._last.get(path) or self._digest(path) for path in files.values()}
        contents = [f" {role}={self._last[path]}" for role, path in files.items()]
        extra = {name: value for name, value in vars(item).items() if name not in _FIELDS}  # a subclass's own
        return digest(self._setting, *contents, json_line(item.values) if item.values else "", repr(extra))

    def _digest(self, path: Path) -> str:
        try:
            return file_digest(path)
        except OSError:
            if not path.is_dir():
                return "unreadable"  # which reading it will report, if it is needed
        real = path.resolve()
        files = (file for file in walk(real) if not file.is_relative_to(self._output_dir))
        return digest(*(f"{file.relative_to(real).as_posix()}\0{self._digest(file)}\0" for file in files))


def is_reusable(record: Record | None, stamp: str, output_dir: Path) -> bool:
    """An output that the user has corrected still counts. One that is gone, or emptied by a power cut, does not."""
    if record is None or record["stamp"] != stamp:
        return False
    sizes = {
        name: (output_dir / name).stat().st_size if (output_dir / name).is_file() else None for name in record["files"]
    }
    return all(size or (size == 0 and record["files"][name] == _EMPTY) for name, size in sizes.items())


def read_records(output_dir: Path) -> dict[str, Record]:
    """Later records replace earlier ones, so what was carried over is read before the ranks' journals."""
    folder = output_dir / JOURNALS
    paths = [folder / "carried.jsonl", *sorted(folder.glob("rank_*.jsonl"))]
    records = {record["key"]: record for path in paths for record in read_json_lines(path)}
    return {key: record for key, record in records.items() if record["stamp"]}


def carry_over(output_dir: Path) -> dict[str, Record]:
    """Fold the last launch's journals into one, and return its records by input key."""
    folder = output_dir / JOURNALS
    with writing(output_dir):
        folder.mkdir(exist_ok=True)
        records = read_records(output_dir)
        write_text(folder / "carried.jsonl", "".join(f"{encode(record)}\n" for record in records.values()))
        for path in folder.glob("rank_*.jsonl"):
            path.unlink()
    return records


def note(output_dir: Path, rank: int, records: Sequence[Record]) -> None:
    if records:
        with writing(output_dir), (output_dir / JOURNALS / f"rank_{rank}.jsonl").open("ab") as file:
            file.write("".join(f"{encode(record)}\n" for record in records).encode("utf-8", "backslashreplace"))
