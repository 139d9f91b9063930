"""Classes and splits from the names of folders."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from data.file_lists import LeftOut, without_second_routes
from data.image.image_tree import ImageTree, Key
from data.split_names import SplitChoice, find_splits, split_named
from engines.errors import InputError

Labels = dict[str, dict[Key, str]]  # split -> image -> class

FOLDER_LAYOUT = "train/<class>/ and val/<class>/ folders of images, just <class>/ folders, or images and a labels table"
ROOT = "."  # as task.splits.train: the folders in task.root are the classes
CONTAINERS = frozenset({"images", "imgs", "img", "jpegimages", "data", "dataset"})  # folders that name no class
_NO_CLASS = re.compile(
    r"(seg_)?(infer(ence)?|pred(ict(ions?)?)?|unlabell?ed|samples?|examples?|extra|new|holdout)([_ -]\w+)?", re.I
)


def folder_labels(tree: ImageTree, choice: SplitChoice) -> tuple[Labels, dict[str, str]]:
    """The labels, and the folder of each split that has no class folders. Images may lie at any depth in a class."""
    top = "" if choice != SplitChoice() and _holds(tree, "", choice) else _unwrapped(tree.keys, "")
    folders = by_subfolder(tree.keys, top)
    places = {split: top + name for split, name in _split_folders(tree, top, folders, choice).items()}
    if not places and choice == SplitChoice():
        _refuse_datasets_as_classes(tree, top, folders)
    if not places and (labels := _splits_inside_classes(tree, top, folders, choice)):
        return labels, {}
    if "train" not in places and (not places or choice.train == ROOT):
        places = {"train": top} | places
    labels, flat = {}, {}
    for split, place in places.items():
        others = tuple(other for other in places.values() if other != place and other.startswith(place))
        keys = [key for key in tree.keys if key.startswith(place) and not key.startswith(others)]
        classes = set(labels.get("train", {}).values())
        found = _labelled(tree, keys, _unwrapped(keys, place, classes))
        names = set(found.values())
        is_lone_stranger = len(names) == 1 and classes.isdisjoint(names)  # `test/unknown/`, `val/images/`
        if not found or (is_lone_stranger and (split == "test" or (classes and names.pop().lower() in CONTAINERS))):
            flat[split] = place
        else:
            labels[split] = found
    return labels, flat


def folders_in_every_class(train: Mapping[Key, str]) -> list[str]:
    """The subfolders, if all classes have the same: `colour/` and `grey/` may each hold the real classes."""
    inner: dict[str, set[str]] = defaultdict(set)
    for parent, label in {key.rpartition("/")[0]: label for key, label in train.items()}.items():
        names = [_class_name(name) for name in parent.split("/")]
        inner[label].add(next(iter(names[names.index(label) + 1 :]), ""))
    first, *rest = list(inner.values()) or [set[str]()]
    return sorted(first) if rest and len(first) > 1 and "" not in first and rest.count(first) == len(rest) else []


def _holds(tree: ImageTree, place: str, choice: SplitChoice) -> bool:
    return all((tree.root / place / name).is_dir() for name in (choice.train, choice.val, choice.test) if name)


def _split_folders(tree: ImageTree, top: str, folders: dict[str, list[Key]], choice: SplitChoice) -> dict[str, str]:
    """Split -> its folder's name and a slash; nothing where the folders are classes. A class can be called `train`."""
    origin = tree.root / top
    if choice.train == ROOT:
        chosen = {split: name for split, name in (("val", choice.val), ("test", choice.test)) if name}
        found = find_splits(set(chosen.values()) & set(folders), origin, SplitChoice(None, choice.val, choice.test))
        return {split: f"{name}/" for split, name in found.items()}

    def has_classes(name: str) -> bool:
        return _has_classes(folders[name], f"{top}{name}/")

    is_chosen, named = choice != SplitChoice(), [name for name in folders if split_named(name)]
    if is_chosen and not _holds(tree, top, choice) and _each_has_splits(top, folders):
        return {}
    if not is_chosen and named and len(folders) > 2 * len(named) + 1 and not any(map(has_classes, named)):
        return {}
    splits = find_splits(folders, origin, choice)
    others = [name for name in folders if name not in splits.values() and not _NO_CLASS.fullmatch(name)]
    if is_chosen or not others or ("train" in splits and len(splits) > 1):
        return {split: f"{name}/" for split, name in splits.items()}
    for split, name in splits.items():
        if has_classes(name):
            raise InputError(
                f"{origin / name} could be the {split} split, or one class beside {', '.join(others[:5])}. Pass "
                f"task.splits.{split}={name} if it is the split, or task.splits.train={ROOT} if these are the classes."
            )
    return {}


def _refuse_datasets_as_classes(tree: ImageTree, top: str, folders: dict[str, list[Key]]) -> None:
    """A download often has the dataset beside a folder of examples, or in two sizes."""
    for name, keys in folders.items():
        place = _unwrapped(keys, f"{top}{name}/")
        for inner, inside in by_subfolder(keys, place).items():
            if split_named(inner) == "train" and _has_classes(inside, f"{place}{inner}/"):
                fix = f"task.splits.train={inner if _each_has_splits(top, folders) else ROOT}"
                raise InputError(
                    f"{tree.root / place} holds {inner}/ and class folders, like a dataset of its own. Point task.root "
                    f"at it, or pass {fix} if the classes are {', '.join(list(folders)[:5])}."
                )


def _has_classes(keys: Sequence[Key], place: str) -> bool:
    return len(by_subfolder(keys, _unwrapped(keys, place))) > 1


def _each_has_splits(top: str, folders: dict[str, list[Key]]) -> bool:
    inner = (by_subfolder(keys, f"{top}{name}/") for name, keys in folders.items())
    return len(folders) > 1 and all("train" in map(split_named, names) for names in inner)


def _splits_inside_classes(tree: ImageTree, top: str, folders: dict[str, list[Key]], choice: SplitChoice) -> Labels:
    """For `cat/train/`, `cat/val/`, `dog/train/`..."""
    if choice.train == ROOT or not _each_has_splits(top, folders):
        return {}
    labels: Labels = defaultdict(dict)
    classes = _labelled(tree, [key for keys in folders.values() for key in keys], top)
    for name, keys in folders.items():
        inner = by_subfolder(keys, f"{top}{name}/")
        for split, folder in find_splits(inner, tree.root / top / name, choice).items():
            labels[split] |= {key: classes[key] for key in inner[folder] if key in classes}
    return dict(labels)


def by_subfolder(keys: Sequence[Key], place: str) -> dict[str, list[Key]]:
    """`place` is empty or ends in a slash."""
    folders = defaultdict(list)
    for key in keys:
        name, slash, _ = key[len(place) :].partition("/")
        if slash and key.startswith(place):
            folders[name].append(key)
    return dict(folders)


def _unwrapped(keys: Sequence[Key], place: str, classes: Collection[str] = ()) -> str:
    """Past the lone folders that unpacking an archive adds, as in `seg_train/seg_train/<class>/`."""
    while len(folders := by_subfolder(keys, place)) == 1:
        ((name, inside),) = folders.items()
        is_wrapper = 2 * len(inside) > len(keys) and by_subfolder(inside, f"{place}{name}/")
        if not is_wrapper or _class_name(name) in classes or (not place and split_named(name)):
            break
        place = f"{place}{name}/"
    return place


def _labelled(tree: ImageTree, keys: Sequence[Key], place: str) -> dict[Key, str]:
    """The class of each image in a subfolder of `place`, less those that a link repeats."""
    folders = by_subfolder(keys, place)
    one_of_each = {key.rpartition("/")[0]: key for inside in folders.values() for key in inside}
    kept = set(without_second_routes(tree.root / place, [tree.root / key for key in one_of_each.values()]))
    read = {parent for parent, key in one_of_each.items() if tree.root / key in kept}
    labels: dict[Key, str] = {}
    for name, inside in folders.items():
        labels |= dict.fromkeys((key for key in inside if key.rpartition("/")[0] in read), _class_name(name))
    return labels


def _class_name(folder: str) -> str:
    """macOS stores accents decomposed. Bytes that are not UTF-8, as from a Windows zip, are spelt out: `caf\\xe9`."""
    return unicodedata.normalize("NFC", os.fsencode(folder).decode("utf-8", "backslashreplace"))


def count_the_rest(tree: ImageTree, labels: Labels, left_out: LeftOut) -> None:
    used = {key for found in labels.values() for key in found}
    rest = [key for key in tree.keys if key not in used]
    read = {(tree.root / folder).resolve() for folder in {key.rpartition("/")[0] for key in used}} if rest else set()
    for key in rest:
        if "/" not in key:
            left_out.add("image(s) in no class folder", key)
        elif (tree.root / key).parent.resolve() in read:
            left_out.add("image(s) met a second time through a link", key)
        else:
            left_out.add(f"image(s) in {key.partition('/')[0]}/ with no class or split", key)
