"""Users' own data: a JSON Lines file with one image per line, described in `docs/reference/mesh.md`."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from data.formats.text import read_text
from data.mesh.annotations import AnnotatedImages, Record
from data.mesh.body_files import Bodies
from engines.errors import InputError
from models.mesh.body import BONES, SHAPES

IMAGE_KEYS = ("image", "people", "intrinsics", "all_labelled", "has_3d", "notes")
PERSON_KEYS = ("pose", "shape", "translation", "intrinsics", "gender", "kid", "notes")


def _require_object(value: Any, what: str, keys: tuple[str, ...]) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    if unknown := sorted(set(value) - set(keys)):  # a misspelt flag would otherwise silently take its default
        raise ValueError(f"{what} has the unknown key '{unknown[0]}' (the keys are {', '.join(keys)})")


def _numbers(holder: dict[str, Any], key: str, count: int) -> np.ndarray:
    try:
        return np.array(holder[key], np.float32).reshape(count)
    except (TypeError, ValueError):
        raise ValueError(f"'{key}' must be {count} numbers") from None


def _flag(holder: dict[str, Any], key: str, default: bool) -> bool:
    if holder.get(key, default) not in (True, False):
        raise ValueError(f"'{key}' must be true or false, without quotes")
    return bool(holder.get(key, default))


def _parse(line: str) -> tuple[str, Record]:
    entry = json.loads(line)
    _require_object(entry, "the line", IMAGE_KEYS)
    if not isinstance(entry["image"], str) or not isinstance(entry["people"], list):
        raise ValueError("'image' must be a path and 'people' a list")
    people = entry["people"]
    for person in people:
        _require_object(person, "a person", PERSON_KEYS)

    def column(key: str, width: int) -> np.ndarray:
        return np.array([_numbers(entry | person, key, width) for person in people]).reshape(-1, width)

    return entry["image"].replace("\\", "/"), Record(
        poses=column("pose", 3 * BONES),
        shapes=column("shape", SHAPES),
        translations=column("translation", 3),
        intrinsics=column("intrinsics", 9).reshape(-1, 3, 3),
        genders=[str(person.get("gender") or "neutral").strip().lower() for person in people],
        kids=np.array([_flag(person, "kid", False) for person in people], bool),
        all_labelled=_flag(entry, "all_labelled", True),
        has_3d=_flag(entry, "has_3d", True),
    )


def read_records(path: Path) -> dict[str, Record]:
    """Every line is checked now, so that a mistake does not surface hours into training."""
    records: dict[str, Record] = {}
    for number, line in enumerate(re.split("\r\n?|\n", read_text(path)), 1):
        if not line.strip():
            continue
        try:
            name, record = _parse(line)
            if name in records:
                raise ValueError(f"{name} is listed twice; put all its people on one line")
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number}: not JSON ({error.msg}). Write each image as one object on one line."
            ) from error
        except (KeyError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, line {number}: {cause}. Fix that line.") from error
        records[name] = record
    return records


def open_own_set(path: Path, bodies: Bodies) -> AnnotatedImages:
    return AnnotatedImages(path, path.parent, read_records(path), None, bodies, upright=True)
