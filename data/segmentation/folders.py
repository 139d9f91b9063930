"""Finding photos and their masks, and the split that each pair belongs to."""

import logging
import random
from pathlib import Path
from typing import NamedTuple

from data.file_lists import find_files
from data.image_files import IMAGE_SUFFIXES
from data.input_errors import InputError
from data.split_names import read_folder_splits, split_named

logger = logging.getLogger("stepkeel.segmentation")

_HELD_OUT_SHARE = 0.1


class Pair(NamedTuple):
    photo: Path
    mask: Path


def find_pairs(root: Path, images: str, masks: str, mask_suffix: str = "") -> dict[str, list[Pair]]:
    """Split -> pairs. A photo lies below a folder named `images`, and its mask at the same place below `masks`.

    The split is the top folder's in `split.json`, else a folder name on the way to the photo, else `train`.
    Without a `val` split, a tenth of the training pairs is held out.
    """
    files = [path.relative_to(root) for path in find_files(root, IMAGE_SUFFIXES)]
    photos = [path for path in files if images in path.parts[:-1]]
    # Sorted so that a PNG wins over another file of the same stem, which may be a lossy preview.
    mask_files = sorted((path for path in files if masks in path.parts[:-1]), key=lambda p: p.suffix.lower() == ".png")
    mask_of = {_key(path, masks, mask_suffix): path for path in mask_files}
    listed = read_folder_splits(root / "split.json") if (root / "split.json").is_file() else {}

    pairs: dict[str, list[Pair]] = {"train": [], "val": [], "test": []}
    unmasked = []
    for photo in photos:
        named = filter(None, map(split_named, photo.parts[:-1]))
        split = listed.get(photo.parts[0]) if listed else next(named, "train")
        if split and (mask := mask_of.get(_key(photo, images))):
            pairs[split].append(Pair(root / photo, root / mask))
        elif split in ("train", "val"):
            unmasked.append(photo)
    if not any(pairs.values()):
        raise InputError(
            f"{root} has {len(photos)} photos under {images}/ and {len(mask_files)} masks under {masks}/, and no pair "
            f"like {images}/a.jpg and {masks}/a{mask_suffix}.png. Check task.images, task.masks and task.mask_suffix."
        )
    if unmasked:
        logger.warning(f"{len(unmasked)} photos have no mask and are left out, such as {root / unmasked[0]}.")
    if len(train := pairs["train"]) > 1 and not pairs["val"]:
        held = set(random.Random(0).sample(train, max(1, round(_HELD_OUT_SHARE * len(train)))))
        pairs["train"], pairs["val"] = [pair for pair in train if pair not in held], sorted(held)
        logger.warning(f"{root} has no val split, so {len(held)} of {len(train)} training photos are held out.")
    return pairs


def _key(path: Path, folder: str, suffix: str = "") -> tuple[str, ...]:
    stem = path.stem.lower().removesuffix(suffix.lower())
    stem = Path(stem).stem if stem.endswith(IMAGE_SUFFIXES) else stem  # a.jpg.png
    return (*(part for part in path.parts[:-1] if part != folder), stem)
