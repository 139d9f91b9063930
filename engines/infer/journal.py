"""What an inference job has finished, so that a rerun can reuse it while nothing that decides it has changed."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from engines.config import Config
from engines.configuration.config_files import to_values
from engines.files import digest, file_digest, walk
from engines.infer_io import InferInput
from engines.runtime.storage import json_line, read_json_lines, write_text, writing

JOURNALS = ".progress"  # one file per rank, with a record per finished input

Record = dict[str, Any]  # key, stamp, and unless the stamp is empty: files (name -> size) and line

encode = json.JSONEncoder(ensure_ascii=False).encode  # for values that are JSON already


class Stamper:
    """An input's stamp identifies the models, the settings and the input's content."""

    def __init__(self, config: Config, identities: Sequence[str], output_dir: Path) -> None:
        values = to_values(config)
        relevant = [list(identities), *(values.get(key) for key in ("task_class", "task", "seed", "precision"))]
        self._setting = digest(json.dumps(relevant, sort_keys=True))
        self._output_dir = output_dir.resolve()

    def __call__(self, item: InferInput) -> str:
        contents = " ".join([self._setting, *map(self._digest, (item.path, *item.also_reads))])
        values = json_line(item.values) if item.values else ""
        return digest(contents, values)

    def _digest(self, path: Path) -> str:
        try:
            return file_digest(path)
        except OSError:
            if not path.is_dir():
                return "unreadable"  # which reading it will report, if it is needed
        real = path.resolve()
        files = (file for file in walk(real) if not file.is_relative_to(self._output_dir))
        return digest(*(f"{file.relative_to(real).as_posix()}\0{self._digest(file)}\0" for file in files))


def file_sizes(folder: Path, names: Iterable[str]) -> dict[str, int | None]:
    return {name: (folder / name).stat().st_size if os.path.isfile(folder / name) else None for name in names}  # noqa: PTH113  (never raises)


def is_reusable(record: Record | None, stamp: str, output_dir: Path) -> bool:
    return (
        record is not None and record["stamp"] == stamp and record["files"] == file_sizes(output_dir, record["files"])
    )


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
