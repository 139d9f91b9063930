"""Understanding a folder of images for classification: by its folders' names, or by its labels tables."""

import glob
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from data.file_lists import LeftOut
from data.image.class_folders import CONTAINERS, FOLDER_LAYOUT, count_the_rest, folder_labels, folders_in_every_class
from data.image.image_tree import ImageTree
from data.image.label_sets import LabelSets, table_labels
from data.image.label_tables import LabelTable, LayoutKeys, NoLabels
from data.split_names import split_mentioned
from engines.errors import InputError, warn

FOLDERS = "folders"  # as task.labels
_TABLES = (".csv", ".tsv", ".jsonl")
_TABLES_IF_NAMED_SO = (".txt", ".json", ".xlsx", ".xls", ".ods")  # a workbook, to be told to save it as CSV
_TABLE_NAME = re.compile(r"label|annot|metadata|truth", re.IGNORECASE)
_MOST_TABLES = 20  # more than this are each image's own notes


@dataclass(frozen=True)
class Layout:
    labels: LabelSets
    origin: str  # of the labels, in words
    left_out: LeftOut
    listed_splits: Collection[str] = ()  # those whose labels come from tables, and so are not in their paths


class NoClassFolders(InputError):
    """The folders' names give no classes, though a table may."""


def read_layout(root: Path, keys: LayoutKeys) -> Layout:
    tree = ImageTree(root)
    if not tree.keys:
        tree.count_others(left_out := LeftOut(root))
        raise InputError(f"{root} has no images that can be read. It holds: {left_out}. Check task.root.")
    if keys.labels == FOLDERS:
        return _from_folders(tree, keys, [])
    tables, errors = _read_tables(tree, _chosen_tables(root, keys.labels) if keys.labels else _table_files(tree), keys)
    try:
        if keys.labels:
            raise NoClassFolders
        by_folders = _from_folders(tree, keys, tables)
        _refuse_unless_classes(by_folders, root)
    except InputError as error:
        if tables:
            return _from_tables(tree, tables, keys)
        raise (errors[0] if errors and isinstance(error, NoClassFolders) else error) from None
    _refuse_if_a_table_disagrees(tree, [table for table in tables if table.looks_like_labels], by_folders, keys)
    if inner := folders_in_every_class({key: label for key, (label,) in by_folders.labels.get("train", {}).items()}):
        warn(
            f"Every class folder in {root} holds the same folders ({', '.join(inner[:5])}), and all their images count "
            f"for the outer one. If that is meant, pass task.labels={FOLDERS}; if not, point task.root deeper."
        )
    return by_folders


def _from_folders(tree: ImageTree, keys: LayoutKeys, tables: Sequence[LabelTable]) -> Layout:
    """A validation or test split with no class folders may have a table instead, as in Tiny ImageNet and GTSRB."""
    labels, flat = folder_labels(tree, keys.splits)
    classes, used = set(labels.get("train", {}).values()), []
    for split, place in flat.items():
        own = [t for t in tables if any(key.startswith(place) for entry in t.entries for key in entry.images)]
        with suppress(InputError):  # the caller reports a table that cannot be used
            listed = table_labels(tree, own, keys, LeftOut(tree.root)).get(split, {}) if own and classes else {}
            if listed and all(len(names) == 1 and names[0] in classes for names in listed.values()):
                labels[split] = {key: label for key, (label,) in listed.items() if key.startswith(place)}
                used += [table.path for table in own]
        if split not in labels and split != "test":  # which is often unlabelled
            raise NoClassFolders(
                f"{tree.root / place} has no images in class folders. task.root should hold {FOLDER_LAYOUT}."
            )
    tree.count_others(left_out := LeftOut(tree.root), used)
    count_the_rest(tree, labels, left_out)
    origin = " and ".join(["its folders", *dict.fromkeys(path.name for path in used)])
    sets: LabelSets = {split: {key: (label,) for key, label in found.items()} for split, found in labels.items()}
    return Layout(sets, origin, left_out, flat.keys() & labels.keys())


def _from_tables(tree: ImageTree, tables: Sequence[LabelTable], keys: LayoutKeys) -> Layout:
    tree.count_others(left_out := LeftOut(tree.root), used=[table.path for table in tables])
    labels = table_labels(tree, tables, keys, left_out)
    headings = tables[0].label_headings
    columns = f"{len(headings)} columns" if len(headings) > 1 else f"'{headings[0]}'" if headings[0] else "the rows"
    names = dict.fromkeys(table.path.name for table in tables)
    return Layout(labels, f"{columns} in {', '.join(names)}", left_out, labels.keys())


def _refuse_unless_classes(layout: Layout, root: Path) -> None:
    classes = sorted({label for (label,) in layout.labels.get("train", {}).values()})
    if not CONTAINERS.isdisjoint(map(str.lower, classes)) or (len(classes) == 1 and len(layout.labels) == 1):
        rest = f" Left out: {layout.left_out}." if layout.left_out else ""
        raise NoClassFolders(
            f"{root} has no labels table, and its folders ({', '.join(classes[:5])}) do not look like classes.{rest} "
            f"Point task.root at the class folders, add a labels.csv, or pass task.labels={FOLDERS} if they are."
        )


def _refuse_if_a_table_disagrees(
    tree: ImageTree, tables: Sequence[LabelTable], by_folders: Layout, keys: LayoutKeys
) -> None:
    """Folders such as `part_1/` and `part_2/` look just like classes."""
    listed = table_labels(tree, tables, keys, LeftOut(tree.root)) if tables else {}
    folders = {key: labels for found in by_folders.labels.values() for key, labels in found.items()}
    pairs = {
        (folders[key], labels): key for found in listed.values() for key, labels in found.items() if key in folders
    }
    for side in (0, 1):  # a table may spell the same classes otherwise, as numbers for instance
        if len({pair[side] for pair in pairs}) < len(pairs):
            name = tables[0].path.relative_to(tree.root) if len(tables) == 1 else f"'*{tables[0].path.suffix}'"
            raise InputError(
                f"The folders in {tree.root} and {tables[0].path.name} sort the images into different classes. "
                f"Choose with task.labels={name} or task.labels={FOLDERS}."
            )


def _table_files(tree: ImageTree) -> list[Path]:
    def may_be_one(path: Path) -> bool:
        ending, is_named_so = path.suffix.lower(), _is_named_as_labels(path)
        is_table = ending in _TABLES or (ending in _TABLES_IF_NAMED_SO and is_named_so)
        return is_table and "submission" not in path.stem.lower() and not path.name.startswith("~$")

    found = list(filter(may_be_one, tree.others))
    return found if len(found) <= _MOST_TABLES else [path for path in found if _TABLE_NAME.match(path.stem)]


def _chosen_tables(root: Path, pattern: str) -> list[Path]:
    path = root / Path(pattern).expanduser()
    found = [path] if path.is_file() else [root / name for name in sorted(glob.glob(pattern, root_dir=root))]  # noqa: PTH207
    if not found:
        raise InputError(f"task.labels: there is no {path}. Give a table's path, from task.root, or '{FOLDERS}'.")
    return found


def _read_tables(tree: ImageTree, paths: Sequence[Path], keys: LayoutKeys) -> tuple[list[LabelTable], list[InputError]]:
    """The tables that label images, and why the others do not, the likeliest first."""
    tables, errors = [], []
    for path in sorted(paths, key=lambda path: not _TABLE_NAME.search(path.stem)):
        try:
            if (table := LabelTable(path, tree, keys)).entries:
                tables.append(table)
        except InputError as error:
            if not isinstance(error, NoLabels) and path.suffix.lower() in _TABLES and _is_named_as_labels(path):
                raise  # a damaged table may hold labels that the others lack
            errors.append(error)
    # Beside a plain table of labels, a list of sizes or authors is not a second one.
    return [table for table in tables if table.looks_like_labels] or tables, errors


def _is_named_as_labels(path: Path) -> bool:
    return bool(_TABLE_NAME.search(path.stem) or split_mentioned(path.stem))
