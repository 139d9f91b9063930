"""Understanding a folder of images for classification: by its folders' names, or by its labels tables."""

import glob
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from data.file_lists import LeftOut
from data.formats.workbooks import WORKBOOK_SUFFIXES
from data.image.class_folders import CONTAINERS, FOLDER_LAYOUT, count_the_rest, folder_labels, folders_in_every_class
from data.image.image_tree import ImageTree, Key
from data.image.label_sets import LabelSets, table_groups, table_labels
from data.image.label_tables import NO_GROUPS, LabelTable, LayoutKeys, NoLabels
from data.split_names import split_mentioned
from engines.errors import InputError, warn

FOLDERS = "folders"  # as task.labels
_TABLES = (".csv", ".tsv", ".jsonl", *WORKBOOK_SUFFIXES)
_TABLES_IF_NAMED_SO = (".txt", ".json", ".parquet", ".numbers")  # the last two cannot be read, and must not be missed
_TABLE_NAME = re.compile(r"label|annot|metadata|truth", re.IGNORECASE)
_PART = re.compile(r"(.*[ _-])?(batch|part|chunk|shard|set|images?|imgs?|photos?|folder)[ _-]?\d+", re.IGNORECASE)
_MOST_TABLES = 20  # more than this are each image's own notes


@dataclass(frozen=True)
class Layout:
    labels: LabelSets
    origin: str  # of the labels, in words
    left_out: LeftOut
    listed_splits: Collection[str] = ()  # those whose labels come from tables, and so are not in their paths
    groups: Mapping[Key, str] = field(default_factory=dict)  # images that share one belong on one side of a split


class NoClassFolders(InputError):
    """The folders' names give no classes, though a table may."""


def read_layout(root: Path, keys: LayoutKeys) -> Layout:
    tree = ImageTree(root)
    if not tree.keys:
        tree.count_others(left_out := LeftOut(root))
        raise InputError(f"{root} has no images that can be read. It holds: {left_out}. Check task.root.")
    paths = [] if keys.labels == FOLDERS else _chosen_tables(root, keys.labels) if keys.labels else _table_files(tree)
    grouping = [] if keys.group_column == NO_GROUPS else _table_files(tree)
    tables, errors = _read_tables(tree, list(dict.fromkeys([*paths, *grouping])), keys)
    layout = _labelled(tree, keys, {path: tables.get(path) for path in paths}, errors)
    if keys.group_column == NO_GROUPS:
        return layout
    heading, groups = table_groups(tree, list(tables.values()), set(paths) - errors.keys(), keys)
    if keys.group_column and not groups:
        unread = "".join(f" {error}" for path, error in errors.items() if path not in tables)
        raise InputError(
            f"task.group_column: no table of the images in {root} has values under '{keys.group_column}'. Give a "
            f"column's heading, or {NO_GROUPS}.{unread}"
        )
    return replace(layout, groups=groups, origin=f"{layout.origin}, grouped by '{heading}'") if groups else layout


def _labelled(
    tree: ImageTree, keys: LayoutKeys, tables: Mapping[Path, LabelTable | None], errors: Mapping[Path, InputError]
) -> Layout:
    """By the folders if they look like classes and no table says otherwise; else by the tables."""
    if keys.labels == FOLDERS:
        return _from_folders(tree, keys, [])
    failures = {path: error for path, error in errors.items() if path in tables}
    usable = [table for path, table in tables.items() if table and path not in failures]
    # Beside a plain table of labels, a list of sizes or authors is not a second one.
    usable = [table for table in usable if table.looks_like_labels] or usable
    try:
        if keys.labels:
            raise NoClassFolders
        layout = _from_folders(tree, keys, usable)
        _refuse_unless_classes(layout, tree.root)
    except InputError as error:
        if not usable:
            raise (next(iter(failures.values()), error) if isinstance(error, NoClassFolders) else error) from None
        for path, failure in failures.items():  # a damaged table may hold labels that the others lack
            is_meant = keys.labels or (path.suffix.lower() in _TABLES and _is_named_as_labels(path))
            if is_meant and not isinstance(failure, NoLabels):
                raise failure from None
        return _from_tables(tree, usable, keys)

    folders = {key: label for found in layout.labels.values() for key, (label,) in found.items()}
    classes = set(folders.values())
    if all(map(_PART.fullmatch, classes)) and any(
        t.looks_like_labels and t.may_label(folders, classes) for t in usable
    ):
        return _from_tables(tree, usable, keys)
    if rivals := _disagreeing_tables(tree, keys, folders, tables, failures):
        name = rivals[0].path.relative_to(tree.root) if len(rivals) == 1 else f"'*{rivals[0].path.suffix}'"
        raise InputError(
            f"The folders in {tree.root} and {rivals[0].path.name} sort the images into different classes. "
            f"Choose with task.labels={name} or task.labels={FOLDERS}."
        )
    if inner := folders_in_every_class({key: folders[key] for key in layout.labels.get("train", {})}):
        warn(
            f"Every class folder in {tree.root} holds the same folders ({', '.join(inner[:5])}), and all their images "
            f"count for the outer one. If that is meant, pass task.labels={FOLDERS}; if not, point task.root deeper."
        )
    return layout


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


def _disagreeing_tables(
    tree: ImageTree,
    keys: LayoutKeys,
    folders: Mapping[Key, str],
    tables: Mapping[Path, LabelTable | None],
    failures: Mapping[Path, InputError],
) -> list[LabelTable]:
    """Folders such as `monday/` and `tuesday/` look just like classes, so a table that cannot be checked is refused."""
    classes = set(folders.values())
    rivals = {path: table for path, table in tables.items() if table is None or table.may_label(folders, classes)}
    usable = [table for path, table in rivals.items() if table and path not in failures]
    plain = [table for table in usable if table.looks_like_labels]
    try:
        if not plain and (failed := [error for path, error in failures.items() if path in rivals]):
            raise failed[0]
        listed = table_labels(tree, plain or usable, keys, LeftOut(tree.root)) if usable else {}
    except InputError as error:
        shown = ", ".join(sorted(classes)[:5])
        raise InputError(f"{error} Or pass task.labels={FOLDERS} if the classes are the folders: {shown}.") from None
    pairs = {(folders[key], labels) for found in listed.values() for key, labels in found.items() if key in folders}
    # A table may spell the same classes otherwise, as numbers for instance.
    return [] if all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True)) else plain or usable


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


def _read_tables(
    tree: ImageTree, paths: Sequence[Path], keys: LayoutKeys
) -> tuple[dict[Path, LabelTable], dict[Path, InputError]]:
    """Those that can be read, and the cause for each that labels no image. The likeliest to hold labels come first."""
    tables, errors = {}, {}
    for path in sorted(paths, key=lambda path: not _TABLE_NAME.search(path.stem)):
        try:
            tables[path] = LabelTable(path, tree, keys)
            _ = tables[path].labels
        except InputError as error:
            errors[path] = error
    return tables, errors


def _is_named_as_labels(path: Path) -> bool:
    return bool(_TABLE_NAME.search(path.stem) or split_mentioned(path.stem))
