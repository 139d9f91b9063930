"""Photos with 2D keypoints, in COCO's JSON format."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data.file_lists import require_folder
from data.formats.images import read_rgb
from data.formats.text import read_json
from engines.errors import InputError
from engines.files import file_digest
from models.mesh.keypoints import COCO_KEYPOINTS, LIMBS, NAMES, plain_name

MAX_BYTES = 500_000_000  # twice COCO's own training file


@dataclass
class LabelledPhoto:
    name: str
    image: Image.Image
    people: list[dict[str, Any]]  # COCO's annotations, with its 17 keypoints in its order


def find_keypoint_files(root: str | None, names: Sequence[str]) -> dict[str, Path]:
    """`root` is one file, or a folder. Without `names`, COCO's other kinds of file are passed over by their names."""
    if root and (path := Path(root).expanduser()).is_file():
        return {path.stem: path}
    folder = require_folder(root, "task.root", "photos and their keypoints in COCO's JSON format")
    files = {path.stem: path for home in (folder / "annotations", folder) for path in sorted(home.glob("[!.]*.json"))}
    wanted = (
        [name.removesuffix(".json") for name in names] or [name for name in files if "keypoint" in name] or [*files]
    )
    if missing := [name for name in wanted or ["*"] if name not in files]:
        raise InputError(f"task.root: there is no {missing[0]}.json in {folder} or its annotations/. Name the file.")
    return {name: files[name] for name in wanted}


def _person(annotation: dict[str, Any], names: list[str]) -> dict[str, Any]:
    given = np.array(annotation.get("keypoints") or np.zeros(3 * len(names)), float).reshape(len(names), 3)
    by_name = dict(zip(names, given, strict=True))
    keypoints = np.array([by_name.get(name, np.zeros(3)) for name in NAMES[:COCO_KEYPOINTS]])
    left, top, width, height = map(float, annotation["bbox"])
    return {
        "keypoints": keypoints.ravel().tolist(),
        "num_keypoints": int((keypoints[:, 2] > 0).sum()),
        "bbox": [left, top, width, height],
        "area": float(annotation.get("area") or 0.53 * width * height),  # a person's usual share of their box
        "iscrowd": int(annotation.get("iscrowd") or 0),
    }


class CocoKeypoints:
    """The photos lie beside the file or in `images/`, or in COCO's own layout: `../val2017` for `*_val2017.json`."""

    def __init__(self, path: Path) -> None:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(f"{path} has {size / 1e6:,.0f} MB; the limit is {MAX_BYTES / 1e6:.0f} MB. Split it.")
        self.path, contents = path, read_json(path)
        self.people: dict[Any, list[dict[str, Any]]] = defaultdict(list)
        try:
            self.images = sorted(contents["images"], key=lambda image: image["file_name"])
            names = {kind["id"]: list(map(plain_name, kind.get("keypoints", ()))) for kind in contents["categories"]}
            names = {kind: listed for kind, listed in names.items() if set(listed) & set(NAMES[LIMBS])}
            if not names or not self.images:
                raise ValueError("it lists no images, or no category with keypoints such as left_shoulder")
            for annotation in contents["annotations"]:
                if annotation["category_id"] in names:
                    self.people[annotation["image_id"]].append(_person(annotation, names[annotation["category_id"]]))
            if strays := set(self.people) - {image["id"] for image in self.images}:
                raise ValueError(f"an annotation has the image_id {strays.pop()!r}, which no image has")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is not in COCO's keypoint format: {cause}. Export it in that format.") from error
        split, beside = re.split("[_-]", path.stem)[-1], (path.parent, path.parent.parent)
        folders = [home / below for home in beside for below in ("images", "", split, f"images/{split}")]
        first = self.sample_name(0)
        if not (holding := [folder for folder in folders if (folder / first).is_file()]):
            raise InputError(f"{path} lists {first}, which is not beside it or in images/ or {split}/. Put it there.")
        self.folder = holding[0]

    def __len__(self) -> int:
        return len(self.images)

    def sample_name(self, index: int) -> str:
        return str(self.images[index]["file_name"]).replace("\\", "/")

    def fingerprint(self) -> str:
        return file_digest(self.path)[:16]

    def files(self) -> list[Path]:
        return [self.folder / self.sample_name(index) for index in range(len(self))]

    def __getitem__(self, index: int) -> LabelledPhoto:
        entry, path = self.images[index], self.folder / self.sample_name(index)
        # Labelling tools differ on whether they apply the EXIF orientation; the listed size tells.
        for upright in (True, False):
            image = read_rgb(path, upright)
            if image.size == (entry.get("width") or image.width, entry.get("height") or image.height):
                return LabelledPhoto(self.sample_name(index), image, self.people.get(entry["id"], []))
        raise InputError(
            f"{path} is {image.width}×{image.height}, but {self.path.name} labels it at {entry.get('width')}×"
            f"{entry.get('height')}. Use the photos that were labelled."
        )
