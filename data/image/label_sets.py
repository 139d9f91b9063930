"""Each image's classes, split and group, from the rows of a folder's labels tables."""

import ast
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from data.file_lists import LeftOut
from data.formats.text import encoding_advice, require_certain_encoding
from data.image.image_tree import ImageTree, Key
from data.image.label_tables import GROUP_COLUMNS, MISSING, Entry, LabelTable, LayoutKeys, NoLabels
from data.split_names import SPLITS, SplitChoice, find_splits, split_mentioned, split_named
from engines.errors import InputError

LabelSets = dict[str, dict[Key, tuple[str, ...]]]  # split -> image -> its classes

VERBATIM = "none"  # as task.label_separator
_SPELT = {"comma": ",", "space": " "}  # awkward to type on a command line
_REPEATS_THAT_MEAN_SEVERAL = 0.1  # share of the images; fewer look like slips in a table of one class each
_FEWEST_PLACEHOLDERS = 10  # competitions fill their test set's labels with 0 or -1


@dataclass
class _Image:
    table: LabelTable
    line: int
    labels: set[str]
    split: str | None  # as a table states it


def table_labels(tree: ImageTree, tables: Sequence[LabelTable], keys: LayoutKeys, left_out: LeftOut) -> LabelSets:
    origin = " and ".join(str(table.path) for table in tables[:3])
    folder_splits = _folder_splits(tree, keys.splits)
    for table in tables:
        _count_lost_rows(tree, table, keys, left_out)
        if not all(str(label).isascii() for label in set(table.labels.values())):
            require_certain_encoding(table.path)
    located = [(table, *row) for table in tables for row in _located(table, folder_splits, keys, left_out)]
    cells = {cell for table, entry, _, _ in located if isinstance(cell := table.labels[entry.line], str)}
    meanings = _read_cells(cells, tables[0].label_headings[0].lower(), keys.label_separator, origin)

    images: dict[Key, _Image] = {}
    repeats: dict[Key, str] = {}
    for table, entry, key, split in located:
        labels = meanings[cell] if isinstance(cell := table.labels[entry.line], str) else cell
        if labels is None:
            continue
        image = images.setdefault(key, _Image(table, entry.line, set(labels), split))
        is_in_two_splits = split and image.split and split != image.split
        if image.labels != set(labels) or is_in_two_splits:
            clash = f"{table.path}, line {entry.line} and {image.table.path.name}, line {image.line} give {key}"
            if is_in_two_splits:
                raise InputError(f"{clash} different splits. Keep it in one, or choose a table with task.labels.")
            if image.table is not table:
                raise InputError(f"{clash} different labels. Choose a table with task.labels={table.path.name}.")
            repeats.setdefault(key, clash)
            image.labels.update(labels)
        image.split = image.split or split
    if repeats and not keys.multi_label and len(repeats) < max(2, _REPEATS_THAT_MEAN_SEVERAL * len(images)):
        clash = next(iter(repeats.values()))
        raise InputError(f"{clash} different labels. Keep one row, or pass task.multi_label=true if both hold.")
    _check_classes(Counter(label for image in images.values() for label in image.labels), keys, origin)

    sets: LabelSets = defaultdict(dict)
    for key in tree.keys:
        if key in images and (split := images[key].split or folder_splits[key]):
            sets[split][key] = tuple(sorted(images[key].labels))
        else:
            folder, slash, _ = key.partition("/")
            left_out.add(f"image(s) in {folder}/ with no label or split" if slash else "image(s) with no label", key)
    test = sets.get("test", {})
    if len(test) >= _FEWEST_PLACEHOLDERS and len(set(test.values())) == 1 < len(set(sets.get("train", test).values())):
        left_out.add("test image(s) whose labels are all the same placeholder", next(iter(test)), len(sets.pop("test")))
    return {split: sets[split] for split in SPLITS if split in sets}


def table_groups(
    tree: ImageTree, tables: Sequence[LabelTable], labelling: Collection[Path], keys: LayoutKeys
) -> tuple[str, dict[Key, str]]:
    """The best heading of groups in `tables`, and the group of each image that has one under it."""
    columns = {}
    for table in tables:
        with suppress(NoLabels):  # it names no image
            columns[table] = table.group_columns(gives_labels=table.path in labelling)
    offered = {name for found in columns.values() for name in found}
    for name in offered if keys.group_column else filter(offered.__contains__, GROUP_COLUMNS):
        folder_splits = _folder_splits(tree, keys.splits)
        groups: dict[Key, str] = {}
        for table in (table for table in columns if name in columns[table]):
            heading, column = columns[table][name]
            for entry, key, _ in _located(table, folder_splits, keys, LeftOut(tree.root)):
                # Better to join two groups than to part one: `p1` is `P1`, and pandas writes 7 as 7.0.
                group = unicodedata.normalize("NFKC", entry.cells[column]).casefold().removesuffix(".0")
                if not MISSING.fullmatch(entry.cells[column]) and groups.setdefault(key, group) != group:
                    raise InputError(
                        f"{table.path}, line {entry.line} gives {key} a second {heading}. Keep one, or choose "
                        "another column with task.group_column, or none."
                    )
        if keys.group_column or len(set(groups.values())) > 1:
            return heading, groups
    return "", {}


def _folder_splits(tree: ImageTree, choice: SplitChoice) -> dict[Key, str | None]:
    """Each image's split by its path, or None where `choice` has another folder in its one's place.

    Folders name splits only where one of them is for training: `valid/` may lie beside `invalid/`.
    """
    chosen = {name: split for split, name in asdict(choice).items() if name}
    outermost = {
        folder: next((name for name in folder.split("/") if name in chosen or split_mentioned(name)), "")
        for folder in {key.rpartition("/")[0] for key in tree.keys}
    }
    names = set(outermost.values())
    choice = SplitChoice(**{split: name for name, split in chosen.items() if name in names})
    found = find_splits(names, tree.root, choice) if choice.train or "train" in map(split_mentioned, names) else {}
    splits = {name: None if "train" in found and split_named(name) else "train" for name in names}
    splits |= {name: split for split, name in found.items() if "train" in found}
    return {key: splits[outermost[key.rpartition("/")[0]]] for key in tree.keys}


def _count_lost_rows(tree: ImageTree, table: LabelTable, keys: LayoutKeys, left_out: LeftOut) -> None:
    if lost := [entry for entry in table.entries if not entry.images]:
        example = f"'{lost[0].name}' on line {lost[0].line}"
        advice = encoding_advice(table.path) if not all(entry.name.isascii() for entry in lost) else ""
        if 2 * len(table.labels) < min(len(table.entries), len(tree.keys)) and not keys.labels:
            raise InputError(
                f"{table.path}: {len(lost):,} of {len(table.entries):,} rows name no image in {tree.root}, such as "
                f"{example}.{advice} Correct them, or pass task.labels={table.path.name} to go on without them."
            )
        left_out.add(f"row(s) of {table.path.name} that name no image", example + advice.rstrip("."), len(lost))


def _located(
    table: LabelTable, folder_splits: dict[Key, str | None], keys: LayoutKeys, left_out: LeftOut
) -> Iterator[tuple[Entry, Key, str | None]]:
    """The rows that name an image, each with that image and the split that the table gives it."""
    found = [entry for entry in table.entries if entry.images]
    by_value = _splits_by_value({entry.split for entry in found if entry.split}, table, keys)
    chosen = {name: split for split, name in asdict(keys.splits).items()}
    by_name = chosen.get(table.path.name) or split_mentioned(table.path.stem)
    # Competitions number their training and test images alike, and label the first.
    are_numbered_alike = any({folder_splits[key] for key in entry.images} == {"train", "test"} for entry in found)
    for entry in found:
        matches, split = entry.images, by_value.get(entry.split) if by_value else by_name
        if are_numbered_alike or (len(matches) > 1 and split):
            own = [key for key in matches if folder_splits[key] == (split or "train")]
            matches = own or [key for key in matches if "test" not in (split, folder_splits[key])]
        if by_value and not split:
            left_out.add(f"row(s) of {table.path.name} with the split '{entry.split}'", f"line {entry.line}")
        elif not matches:
            left_out.add(f"row(s) of {table.path.name} whose image is not in their split", f"line {entry.line}")
        elif len(matches) > 1:
            raise InputError(
                f"{table.path}, line {entry.line}: '{entry.name}' could be {matches[0]} or {matches[1]}. "
                "Give each image's path, with its ending."
            )
        else:
            yield entry, matches[0], split


def _splits_by_value(values: set[str], table: LabelTable, keys: LayoutKeys) -> dict[str, str]:
    """Nothing for a column that names no split, as `dataset` may hold where each image came from."""
    chosen = {name: split for split, name in asdict(keys.splits).items() if name in values}
    named = {value: split for value in values if (split := split_named(value)) and split not in chosen.values()}
    if values and not chosen and not named and table.split_heading in ("split", "partition"):
        raise InputError(
            f"{table.path} has the splits {', '.join(sorted(values)[:10])}. Say which is which with task.splits.train, "
            "task.splits.val and task.splits.test."
        )
    return named | chosen


def _read_cells(
    cells: Collection[str], heading: str, separator: str | None, origin: str
) -> dict[str, tuple[str, ...] | None]:
    """Each distinct cell's labels. None says that the image was not labelled, and () that no class applies."""
    texts = {cell: " ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells}
    if separator == VERBATIM:
        return {cell: (text,) if text else None for cell, text in texts.items()}
    lists = {text: _list_items(text) for text in texts.values() if text.startswith("[") and text.endswith("]")}
    plain = {text for text in texts.values() if text not in lists and not MISSING.fullmatch(text)}
    mark = _SPELT.get(separator, separator) if separator else _separator(plain, heading, origin)
    lists |= {text: text.split(mark) if mark else [text] for text in plain}
    labels = {text: tuple(filter(None, map(str.strip, parts))) for text, parts in lists.items()}
    return {cell: labels.get(text) for cell, text in texts.items()}


def _list_items(text: str) -> list[str]:
    """Of `["cat", "dog"]`, as JSON and pandas write a list."""
    try:
        return [str(item) for item in ast.literal_eval(text)]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text[1:-1].split(",")


def _separator(texts: set[str], heading: str, origin: str) -> str | None:
    """Commas and spaces also stand inside single names, such as `tench, Tinca tinca` and `big cat`."""
    for mark in "|;, " if heading == "tags" else "|;":
        if any(mark in text for text in texts):
            return mark
    for key, mark in _SPELT.items():
        joined = {text: [part.strip() for part in text.split(mark)] for text in sorted(texts) if mark in text}
        uses = Counter([*texts, *(part for parts in joined.values() for part in parts)])
        for text, parts in joined.items():
            recurs = mark == "," and any(uses[part] > 1 for part in parts)
            if recurs or texts.issuperset(parts) or "".join(parts).isdecimal():
                raise InputError(
                    f"{origin} has the label '{text}', which could be one class or several. Pass "
                    f"task.label_separator={VERBATIM} if it is one, or task.label_separator={key} if it is several."
                )
    return None


def _check_classes(counts: Counter[str], keys: LayoutKeys, origin: str) -> None:
    if not counts:
        raise InputError(f"{origin} gives no image a label. Fill the column in, or choose one with task.label_column.")
    # `dog`, `Dog` and `dog.` are typing slips far more often than three classes. Single letters are classes.
    seen: dict[str, str] = {}
    for name in sorted(counts) if keys.label_separator != VERBATIM else ():
        visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
        folded = re.sub(r"(?<=\d)\.0+$", "", visible).rstrip(".")
        if (twin := seen.setdefault(folded.casefold() if len(folded) > 1 else folded, name)) != name:
            raise InputError(
                f"{origin} has the labels {twin!r} and {name!r}. Spell them alike, or pass "
                f"task.label_separator={VERBATIM} to take every label exactly as it is written."
            )
    if len(counts) > max(20, 0.9 * sum(counts.values())):
        raise InputError(
            f"{origin} gives nearly every image a label of its own, such as '{next(iter(counts))[:60]}'. Captions and "
            "measurements are not classes: choose a column of classes with task.label_column."
        )
