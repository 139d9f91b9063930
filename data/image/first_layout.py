"""How a run without the fact `class_names` read its folder, so that it keeps the data that it began with."""

import unicodedata
from pathlib import Path

from data.file_lists import LeftOut
from data.formats.images import COMMON_SUFFIXES
from data.image.class_folders import FOLDER_LAYOUT, Labels, by_subfolder, count_the_rest
from data.image.image_tree import ImageTree, Key
from data.image.layouts import Layout, as_sets
from engines.errors import InputError

FIRST_SPLIT_NAMES = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test",
}  # fmt: skip


def read_first_layout(root: Path) -> Layout:
    tree, left_out = ImageTree(root, COMMON_SUFFIXES), LeftOut(root)
    folders = by_subfolder(tree.keys, "")
    places = {FIRST_SPLIT_NAMES[name.lower()]: f"{name}/" for name in folders if name.lower() in FIRST_SPLIT_NAMES}
    if not any(by_subfolder(tree.keys, place) for place in places.values()):
        places = {"train": ""}
    labels: Labels = {split: found for split, place in places.items() if (found := _labelled(tree, place))}
    if not labels:
        raise InputError(f"{root} has no images in class folders. task.root should hold {FOLDER_LAYOUT}.")
    tree.count_others(left_out)
    count_the_rest(tree, labels, left_out)
    return Layout(as_sets(labels), "its folders", left_out)


def _labelled(tree: ImageTree, place: str) -> dict[Key, str]:
    """A folder that can be reached twice is read where it is met first, even if that is through a link."""
    classes = {key: name for name, keys in by_subfolder(tree.keys, place).items() for key in keys}
    routes: dict[Path, str] = {}
    for parent in dict.fromkeys(key.rpartition("/")[0] for key in classes):
        routes.setdefault((tree.root / parent).resolve(), parent)
    read = set(routes.values())
    return {key: unicodedata.normalize("NFC", name) for key, name in classes.items() if key.rpartition("/")[0] in read}
