"""Classification data from a `datasets` dataset."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from data.file_lists import LeftOut
from data.image.label_tables import GROUP_COLUMNS, NO_GROUPS
from data.image.labelled import Label, LabelledImages, Reader
from data.image.sources import Source, labels_digest
from data.split_names import SplitChoice, find_splits
from engines.errors import InputError
from engines.files import digest, file_digest

_FINGERPRINTED_IMAGES = 256


def hub_source(
    name: str,
    subset: str | None,
    image_column: str,
    label_column: str,
    choice: SplitChoice,
    group_column: str | None = None,
    by_labels_alone: bool = False,
    revision: str | None = None,
) -> Source:
    """A Hub name, a folder that `load_dataset` reads, or one written by `save_to_disk`.

    A split's digest covers its labels and, unless `by_labels_alone`, an even spread of its images.
    """
    import datasets

    try:
        saved = any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json"))
        loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, subset, revision=revision)
    except Exception as error:  # the library and its HTTP client share no narrower base class
        raise InputError(f"task.dataset: cannot load '{name}' ({error}). Check the name or path.") from error
    parts = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
    roles = find_splits(parts, f"'{name}'", choice)
    splits, left_out, origin = {}, LeftOut(Path(name)), name
    for part in parts.keys() - roles.values():
        left_out.add(f"row(s) of the split '{part}', which task.splits does not name", "row 0", len(parts[part]))
    for role, part in roles.items():
        rows = parts[part]
        if role == "test" and label_column not in rows.column_names:
            left_out.add(f"row(s) of '{part}' with no label", "row 0", len(rows))
            continue
        others = [column for column in rows.column_names if column not in (image_column, label_column)]
        grouped_by = None if role != "train" or group_column == NO_GROUPS else group_column or _group_heading(others)
        for key, column in (("image", image_column), ("label", label_column), ("group", grouped_by)):
            if column and column not in rows.column_names:
                raise InputError(
                    f"task.{key}_column: '{name}' has no column '{column}'. Choose from {rows.column_names}."
                )
        if not (labels := _labels(rows, label_column, part, left_out)):
            continue
        reader, keys, listed = _Rows(rows, image_column), list(labels), list(labels.values())
        contents = [] if by_labels_alone else reader.contents(keys[:: -(-len(keys) // _FINGERPRINTED_IMAGES)])
        cells = enumerate(_column(rows, grouped_by)) if grouped_by else ()
        groups = {row: str(cell) for row, cell in cells if cell not in (None, "")}
        splits[role] = LabelledImages(keys, listed, reader, labels_digest([*listed, *contents]), groups)
        origin += f", grouped by '{grouped_by}'" if groups else ""
    left_out.warn()
    return Source(splits, origin, left_out)


def _group_heading(columns: Sequence[str]) -> str | None:
    plain = {re.sub(r"[\W_]", "", column.lower()): column for column in columns}
    return next((plain[name] for name in GROUP_COLUMNS if name in plain), None)


def _column(rows: Any, column: str) -> list[Any]:
    return rows.select_columns(column).with_format("arrow")[:][column].to_pylist()


def _labels(rows: Any, column: str, part: str, left_out: LeftOut) -> dict[int, Label]:
    feature = rows.features[column]
    names = getattr(getattr(feature, "feature", feature), "names", None)
    labels: dict[int, Label] = {}
    for row, value in enumerate(_column(rows, column)):
        if isinstance(value, list):
            labels[row] = tuple(sorted({names[item] if names else str(item) for item in value}))
        elif value is None or (names and value < 0):
            left_out.add(f"row(s) of '{part}' with no label", f"row {row}")
        else:
            labels[row] = names[value] if names else str(value)
    return labels


class _Rows(Reader):
    def __init__(self, rows: Any, column: str) -> None:
        import datasets

        self._column, images = column, rows.select_columns(column)
        self._decoded, self._stored = (images.cast_column(column, datasets.Image(decode=on)) for on in (True, False))

    def read(self, key: int) -> Image.Image:
        return self._decoded[key][self._column]  # `datasets` has applied the EXIF orientation

    def contents(self, keys: Sequence[int]) -> list[str]:
        return list(map(self._content, keys))

    def _content(self, row: int) -> str:
        stored = self._stored[row][self._column]
        if stored["bytes"] is not None:
            return digest(stored["bytes"])
        is_file = os.path.isfile(stored["path"])  # noqa: PTH113  (never raises; it may lie in an archive)
        return file_digest(stored["path"]) if is_file else digest(self.read(row).tobytes())
