"""The tables of nuScenes-lidarseg (Caesar et al., 2020; Fong et al., 2022), read without the devkit."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data.lidar.scan_files import ScanFiles
from engines.errors import InputError

LAYOUT = "samples/LIDAR_TOP/, lidarseg/ and the tables in v1.0-trainval/ or v1.0-mini/"
TEST_VERSION = "v1.0-test"

# The official validation scenes. Every other scene of a labelled version is for training.
_VAL_SCENES = (
    3, 12, 13, 14, 15, 16, 17, 18, 35, 36, 38, 39, 92, 93, 94, 95, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 106,
    107, 108, 109, 110, 221, 268, 269, 270, 271, 272, 273, 274, 275, 276, 277, 278, 329, 330, 331, 332, 344, 345, 346,
    519, 520, 521, 522, 523, 524, 552, 553, 554, 555, 556, 557, 558, 559, 560, 561, 562, 563, 564, 565, 625, 626, 627,
    629, 630, 632, 633, 634, 635, 636, 637, 638, 770, 771, 775, 777, 778, 780, 781, 782, 783, 784, 794, 795, 796, 797,
    798, 799, 800, 802, 904, 905, 906, 907, 908, 909, 910, 911, 912, 913, 914, 915, 916, 917, 919, 920, 921, 922, 923,
    924, 925, 926, 927, 928, 929, 930, 931, 962, 963, 966, 967, 968, 969, 971, 972, 1059, 1060, 1061, 1062, 1063,
    1064, 1065, 1066, 1067, 1068, 1069, 1070, 1071, 1072, 1073,
)  # fmt: skip
_MINI_VAL_SCENES = (103, 916)


def list_scans(root: Path, version: str) -> dict[str, list[ScanFiles]]:
    """Each split's key frames, named by their sample_data token: "train" and "val", or "test" for the test version."""
    folder = root / version
    if not folder.is_dir():
        present = ", ".join(sorted(path.name for path in root.glob("v1.0-*") if path.is_dir())) or "none"
        raise InputError(
            f"task.root: {root.absolute()} has no {version} folder (versions present: {present}). Point it at a folder "
            f"holding {LAYOUT}, or set task.nuscenes_version."
        )
    try:
        return _join_tables(root, folder)
    except KeyError as error:
        raise InputError(f"{folder}: the tables have no entry {error}. Unpack all of them from one release.") from error


def _join_tables(root: Path, folder: Path) -> dict[str, list[ScanFiles]]:
    # sample_data.json is over a gigabyte of mostly camera and radar rows, which are dropped as they are parsed.
    frames = _table(folder / "sample_data.json", lambda row: row["filename"].startswith("samples/LIDAR_TOP/"))
    frames.sort(key=lambda row: row["filename"])
    if folder.name == TEST_VERSION:
        return {"test": [ScanFiles(row["token"], (root / row["filename"],)) for row in frames]}

    labels = {row["sample_data_token"]: row["filename"] for row in _table(folder / "lidarseg.json")}
    scene_names = {row["token"]: row["name"] for row in _table(folder / "scene.json")}
    scenes = {row["token"]: scene_names[row["scene_token"]] for row in _table(folder / "sample.json")}
    held_out = {f"scene-{number:04d}" for number in (_MINI_VAL_SCENES if "mini" in folder.name else _VAL_SCENES)}
    splits: dict[str, list[ScanFiles]] = {"train": [], "val": []}
    for row in frames:
        files = ScanFiles(row["token"], (root / row["filename"],), root / labels[row["token"]])
        splits["val" if scenes[row["sample_token"]] in held_out else "train"].append(files)
    return splits


def _table(path: Path, keep: Callable[[dict[str, Any]], bool] = bool) -> list[dict[str, Any]]:
    if not path.is_file():
        archive = "nuScenes-lidarseg" if path.stem == "lidarseg" else "nuScenes metadata"
        raise InputError(f"{path} is missing. Unpack the {archive} archive into {path.parent.parent}.")
    try:
        rows = json.loads(path.read_bytes(), object_hook=lambda row: row if keep(row) else None)
    except ValueError as error:
        raise InputError(f"{path} is truncated or not JSON ({error}). Unpack it again.") from error
    return [row for row in rows if row]
