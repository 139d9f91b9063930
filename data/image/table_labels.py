"""Classes and splits from a folder's labels tables."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from data.file_lists import LeftOut
from data.formats.text import encoding_advice
from data.image.image_tree import ImageTree, Key
from data.image.label_cells import VERBATIM, read_cells, refuse_look_alikes
from data.image.label_tables import Entry, LabelTable, LayoutKeys
from data.split_names import SPLITS, SplitChoice, find_splits, split_mentioned, split_named
from engines.errors import InputError

LabelSets = dict[str, dict[Key, tuple[str, ...]]]  # split -> image -> its classes

_REPEATS_THAT_MEAN_SEVERAL = 0.1  # share of the images; fewer look like slips in a table of one class each
_FEWEST_PLACEHOLDERS = 10  # competitions fill their test set's labels with 0 or -1


@dataclass
class _Image:
    table: LabelTable
    line: int
    labels: set[str] = field(default_factory=set)
    split: str | None = None  # as a table states it


def table_labels(tree: ImageTree, tables: Sequence[LabelTable], keys: LayoutKeys, left_out: LeftOut) -> LabelSets:
    origin = " and ".join(str(table.path) for table in tables[:3])
    folder_splits = _FolderSplits(tree, keys)
    located = [row for table in tables for row in _located(tree, table, folder_splits, keys, left_out)]
    cells = {entry.label for _, entry, _, _ in located if isinstance(entry.label, str)}
    meanings = read_cells(cells, tables[0].label_headings[0].lower(), keys.label_separator, origin)

    images: dict[Key, _Image] = {}
    repeats: dict[Key, str] = {}
    for table, entry, key, split in located:
        labels = meanings[entry.label] if isinstance(entry.label, str) else entry.label
        if labels is None:
            continue
        image = images.setdefault(key, _Image(table, entry.line, set(labels), split))
        if image.labels != set(labels) or (split and image.split and split != image.split):
            clash = f"{table.path}, line {entry.line} and {image.table.path.name}, line {image.line} give {key}"
            if split and image.split and split != image.split:
                raise InputError(f"{clash} different splits. Keep it in one, or choose a table with task.labels.")
            if image.table is not table:
                raise InputError(f"{clash} different labels. Choose a table with task.labels={table.path.name}.")
            repeats.setdefault(key, clash)
            image.labels.update(labels)
        image.split = image.split or split
    if repeats and not keys.multi_label and len(repeats) < max(2, _REPEATS_THAT_MEAN_SEVERAL * len(images)):
        clash = next(iter(repeats.values()))
        raise InputError(f"{clash} different labels. Keep one row, or pass task.multi_label=true if both hold.")
    _check_classes(images, keys, origin)

    sets: LabelSets = defaultdict(dict)
    for key in tree.keys:
        if key in images and (split := images[key].split or folder_splits.of(key)):
            sets[split][key] = tuple(sorted(images[key].labels))
        else:
            folder, slash, _ = key.partition("/")
            left_out.add(f"image(s) in {folder}/ with no label or split" if slash else "image(s) with no label", key)
    test = sets.get("test", {})
    if len(test) >= _FEWEST_PLACEHOLDERS and len(set(test.values())) == 1 < len(set(sets.get("train", test).values())):
        left_out.add("test image(s) whose labels are all the same placeholder", next(iter(test)), len(sets.pop("test")))
    return {split: sets[split] for split in SPLITS if split in sets}


class _FolderSplits:
    """Folders name splits only where one of them is for training: `valid/` may lie beside `invalid/`."""

    def __init__(self, tree: ImageTree, keys: LayoutKeys) -> None:
        self._chosen = {name: split for split, name in asdict(keys.splits).items() if name}
        folders = {key.rpartition("/")[0] for key in tree.keys}
        self._outermost = {folder: self._split_folder(folder) for folder in folders}
        names = set(self._outermost.values())
        choice = SplitChoice(**{split: name for name, split in self._chosen.items() if name in names})
        has_train = choice.train or "train" in map(split_mentioned, names)
        self._splits = (
            {name: split for split, name in find_splits(names, tree.root, choice).items()} if has_train else {}
        )
        if "train" not in self._splits.values():
            self._splits = {}

    def of(self, key: Key) -> str | None:
        """None where `task.splits` chose another folder in this one's place."""
        name = self._outermost[key.rpartition("/")[0]]
        return self._splits.get(name, None if self._splits and split_named(name) else "train")

    def _split_folder(self, folder: str) -> str:
        return next((name for name in folder.split("/") if name in self._chosen or split_mentioned(name)), "")


def _located(
    tree: ImageTree, table: LabelTable, folder_splits: _FolderSplits, keys: LayoutKeys, left_out: LeftOut
) -> list[tuple[LabelTable, Entry, Key, str | None]]:
    """The rows that name an image, each with that image and the split that the table gives it."""
    entries = table.entries
    found = [(entry, tree.find(entry.name, table.folder) if entry.name else ()) for entry in entries]
    if lost := [entry for entry, matches in found if not matches]:
        example = f"'{lost[0].name}' on line {lost[0].line}"
        advice = encoding_advice(table.path) if not all(entry.name.isascii() for entry in lost) else ""
        if 2 * (len(entries) - len(lost)) < min(len(entries), len(tree.keys)) and not keys.labels:
            raise InputError(
                f"{table.path}: {len(lost):,} of {len(entries):,} rows name no image in {tree.root}, such as {example}."
                f"{advice} Correct them, or pass task.labels={table.path.name} to go on without them."
            )
        left_out.add(f"row(s) of {table.path.name} that name no image", example + advice.rstrip("."), len(lost))
    found = [(entry, matches) for entry, matches in found if matches]
    by_value = _splits_by_value({entry.split for entry, _ in found if entry.split}, table, keys)
    chosen = {name: split for split, name in asdict(keys.splits).items()}
    by_name = chosen.get(table.path.name) or split_mentioned(table.path.stem)
    # Competitions number their training and test images alike, and label the first.
    are_numbered_alike = any(set(map(folder_splits.of, matches)) == {"train", "test"} for _, matches in found)
    rows = []
    for entry, matches in found:
        split = by_value.get(entry.split) if by_value else by_name
        if by_value and not split:
            left_out.add(f"row(s) of {table.path.name} with the split '{entry.split}'", f"line {entry.line}")
            continue
        if are_numbered_alike or (len(matches) > 1 and split):
            own = [key for key in matches if folder_splits.of(key) == (split or "train")]
            matches = own or [key for key in matches if split != "test" and folder_splits.of(key) != "test"]
        if not matches:
            left_out.add(f"row(s) of {table.path.name} whose image is not in their split", f"line {entry.line}")
            continue
        if len(matches) > 1:
            raise InputError(
                f"{table.path}, line {entry.line}: '{entry.name}' could be {matches[0]} or {matches[1]}. "
                "Give each image's path, with its ending."
            )
        rows.append((table, entry, matches[0], split))
    return rows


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


def _check_classes(images: dict[Key, _Image], keys: LayoutKeys, origin: str) -> None:
    counts = Counter(label for image in images.values() for label in image.labels)
    if not counts:
        raise InputError(f"{origin} gives no image a label. Fill the column in, or choose one with task.label_column.")
    if keys.label_separator != VERBATIM:
        refuse_look_alikes(counts, origin)
    if len(counts) > max(20, 0.9 * sum(counts.values())):
        raise InputError(
            f"{origin} gives nearly every image a label of its own, such as '{next(iter(counts))[:60]}'. Captions and "
            "measurements are not classes: choose a column of classes with task.label_column."
        )
