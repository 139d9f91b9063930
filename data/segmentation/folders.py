"""Finding photos and their masks, and the split that each pair belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from data.file_lists import LeftOut
from data.formats.images import IMAGE_SUFFIXES
from data.segmentation.coco import CocoFile, Outlines, PhotoIndex, find_coco_files
from data.split_names import SPLITS, SplitChoice, find_splits, read_folder_splits, split_named
from engines.errors import InputError
from engines.files import walk

Place = tuple[str, ...]  # names on the way from the root


class Pair(NamedTuple):
    photo: Path
    mask: Path | Outlines


@dataclass
class Layout:
    """What was understood of a dataset's folder."""

    left_out: LeftOut
    pairs: dict[str, list[Pair]] = field(default_factory=lambda: {split: [] for split in SPLITS})
    categories: list[str] = field(default_factory=list)  # of COCO files, in the order of their ids


def read_layout(
    root: Path,
    images: str,
    masks: str,
    mask_suffix: str = "",
    choice: SplitChoice | None = None,
    annotations: str | None = None,
) -> Layout:
    """A photo lies below a folder named `images`, and its mask at the same place below `masks`, or in a COCO file.

    The split is the top folder's in `split.json`, else a folder name on the way to the photo, else `train`.
    """
    layout, files, choice = Layout(LeftOut(root)), [], choice or SplitChoice()
    for path in walk(root):
        if path.exists():
            files.append(path)
        else:
            layout.left_out.add_file(path)
    pictures = [path for path in files if path.name.lower().endswith(IMAGE_SUFFIXES)]
    placed = {} if annotations else _pair_mask_files(root, pictures, images, masks, mask_suffix)
    coco_files = [] if placed else find_coco_files(root, files, annotations)
    if coco_files:
        placed = _pair_outlines(root, pictures, coco_files, layout)
    if not placed:
        folders = sorted({part for path in pictures for part in path.relative_to(root).parts[:-1]})
        raise InputError(
            f"{root} has {len(pictures)} pictures, in folders named {', '.join(folders[:12]) or 'nothing'}, but no "
            f"pair like {images}/a.jpg and {masks}/a{mask_suffix}.png, and no COCO JSON file that lists them. Check "
            "task.images, task.masks and task.mask_suffix."
        )

    splits = _splits(root, {place for _, place in placed.values()}, choice)
    for pair, place in placed.values():
        if split := splits[place]:
            layout.pairs[split].append(pair)
        else:
            layout.left_out.add("photo(s) in no split", pair.photo)
    _list_unused(root, files, [pair for pair, _ in placed.values()], images, masks, layout)
    layout.left_out.warn()
    return layout


def is_below(path: Path, name: str) -> bool:
    """Whether a folder of the relative `path` is called `name`, in any case, or so with a split: `train_masks`."""
    return _place(path, name) != path.parts[:-1]


def _place(path: Path, name: str) -> Place:
    """The path's folders without the word `name`: `a/images` gives `a`, and `a/train_images` gives `a/train`."""
    word = re.compile(rf"^{re.escape(name)}[\s_-]*|[\s_-]*{re.escape(name)}$", re.IGNORECASE)
    rests = ((part, word.sub("", part, count=1)) for part in path.parts[:-1])
    return tuple(rest if split_named(rest) else part for part, rest in rests if rest)


def _stem(path: Path, suffix: str = "") -> str:
    stem = path.stem.lower().removesuffix(suffix.lower())
    return Path(stem).stem if stem.endswith(IMAGE_SUFFIXES) else stem  # a.jpg.png


def _pair_mask_files(
    root: Path, pictures: Sequence[Path], images: str, masks: str, suffix: str
) -> dict[Path, tuple[Pair, Place]]:
    names = [path.relative_to(root) for path in pictures]
    # Sorted so that a PNG wins over another file of the same stem, which may be a lossy preview.
    mask_names = sorted((name for name in names if is_below(name, masks)), key=lambda p: p.suffix.lower() == ".png")
    mask_of = {(_place(name, masks), _stem(name, suffix)): name for name in mask_names}
    photo_names = (name for name in names if is_below(name, images) or not is_below(name, masks))
    key_of = {name: (_place(name, images), _stem(name)) for name in photo_names}
    claimed = {key for name, key in key_of.items() if is_below(name, images)}
    return {
        root / name: (Pair(root / name, root / mask_of[key]), key[0])
        for name, key in key_of.items()
        if mask_of.get(key, name) != name and (is_below(name, images) or key not in claimed)  # or train/, train_masks/
    }


def _pair_outlines(
    root: Path, pictures: Sequence[Path], coco_files: Sequence[CocoFile], layout: Layout
) -> dict[Path, tuple[Pair, Place]]:
    index = PhotoIndex(pictures)
    placed: dict[Path, tuple[Pair, Place]] = {}
    for file in coco_files:
        layout.categories += [name for name in file.categories if name not in layout.categories]
        for outlines in file.photos:
            photo = index.find(outlines.name, file.path)
            if photo is None:
                layout.left_out.add(f"missing photo(s) listed in {file.path.name}", outlines.name)
                continue
            if photo in placed:
                raise InputError(
                    f"{photo} is listed twice: as {placed[photo][0].mask} and as {outlines}. Choose the files with a "
                    "pattern such as 'task.annotations=annotations/instances_*.json'."
                )
            layout.left_out.add("object(s) with a box but no outline", photo, len(outlines.boxes))
            by_file = (*file.path.relative_to(root).parts[:-1], file.split_word or file.path.stem)
            by_folder = photo.relative_to(root).parts[:-1]
            placed[photo] = Pair(photo, outlines), by_file if any(map(split_named, by_file)) else by_folder
    return dict(sorted(placed.items()))


def _splits(root: Path, places: Iterable[Place], choice: SplitChoice) -> dict[Place, str | None]:
    """None for a place that `split.json` does not list, or whose split `choice` gives to another name."""
    if (root / "split.json").is_file():
        listed = read_folder_splits(root / "split.json")
        return {place: listed.get(place[0]) if place else None for place in places}
    places, children = list(places), defaultdict(set)
    for place in places:
        for depth, name in enumerate(place):
            children[place[:depth]].add(name)
    chosen = {split: name for split, name in asdict(choice).items() if name}
    known = sorted(set().union(*children.values()))
    for split, name in chosen.items():
        if name not in known:
            raise InputError(f"task.splits.{split}: {root} has no '{name}'. Choose from: {', '.join(known[:20])}.")
    meaning: dict[Place, str | None] = {}
    for parent, names in sorted(children.items()):
        if any(parent[: depth + 1] in meaning for depth in range(len(parent))):
            continue
        here = SplitChoice(**{split: name for split, name in chosen.items() if name in names})
        found = find_splits(names, root.joinpath(*parent), here)
        # `valid`, once `val` is chosen, must not slip into training.
        meaning |= {(*parent, name): None for name in names if split_named(name) or ("train" in chosen and found)}
        meaning |= {(*parent, name): split for split, name in found.items()}
    return {
        place: next((meaning[place[:end]] for end in range(len(place) + 1) if place[:end] in meaning), "train")
        for place in places
    }


def _list_unused(
    root: Path, files: Sequence[Path], pairs: Sequence[Pair], images: str, masks: str, layout: Layout
) -> None:
    used = {part if isinstance(part, Path) else part.source for pair in pairs for part in pair}
    photo_folders = {pair.photo.parent for pair in pairs}
    for path in (path for path in files if path not in used and path != root / "split.json"):
        is_mask = is_below(path.relative_to(root), masks)
        is_photo = path.parent in photo_folders or is_below(path.relative_to(root), images)
        if path.name.lower().endswith(IMAGE_SUFFIXES):
            cause = "mask(s) with no photo" if is_mask else "photo(s) with no mask" if is_photo else "other picture(s)"
            layout.left_out.add(cause, path)
        elif is_mask or is_photo:
            layout.left_out.add_file(path)
