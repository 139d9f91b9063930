"""From the ids in a dataset's files to train ids 1..K (0 is ignored), and back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.errors import InputError, warn

MAX_RAW_ID = 2**16 - 1
UNCLASSIFIED, GROUND, BUILDING, LOW_NOISE = (0, 1), 2, 6, 7  # ASPRS codes


@dataclass(frozen=True)
class LabelMap:
    """`classes` maps a name to its raw ids, in train order. The first raw id is the one written to files."""

    classes: dict[str, list[int]]
    ignore: list[int]
    ignore_unknown: bool = False

    @property
    def names(self) -> list[str]:
        return list(self.classes)

    @property
    def raw_ids(self) -> set[int]:
        """Those that belong to a class."""
        return {raw_id for ids in self.classes.values() for raw_id in ids}

    def check(self, raw: NDArray[Any], path: Path) -> None:
        """Refuse ids that the map does not list, or say that they are left out."""
        unknown = sorted(set(np.unique(raw).tolist()) - {*self.ignore, *self.raw_ids})
        if not unknown:
            return
        found = f"{path} has label ids that the label map does not list: {', '.join(map(str, unknown[:10]))}"
        if not self.ignore_unknown:
            raise InputError(f"{found}. Add them to task.classes or task.ignore, or set task.ignore_unknown=true.")
        warn(f"{found}. Their points are ignored; add them to task.classes to train on them.")

    def to_train(self, raw: NDArray[Any], path: Path) -> NDArray[np.int64]:
        table = np.full(MAX_RAW_ID + 2, -1)  # the last entry stands for every id out of range
        for train_id, ids in enumerate(self.classes.values(), start=1):
            table[ids] = train_id
        table[self.ignore] = 0
        train_ids = table[raw.astype(np.int64).clip(-1, MAX_RAW_ID + 1)]
        if not self.ignore_unknown:
            self.check(raw[train_ids < 0], path)
        return train_ids.clip(min=0)

    def to_raw(self, train_ids: NDArray[Any]) -> NDArray[np.uint16]:
        return np.array([0, *(ids[0] for ids in self.classes.values())], np.uint16)[train_ids]


SEMANTICKITTI = LabelMap(
    {
        "car": [10, 252], "bicycle": [11], "motorcycle": [15], "truck": [18, 258],
        "other-vehicle": [20, 13, 16, 256, 257, 259], "person": [30, 254], "bicyclist": [31, 253],
        "motorcyclist": [32, 255], "road": [40, 60], "parking": [44], "sidewalk": [48], "other-ground": [49],
        "building": [50], "fence": [51], "vegetation": [70], "trunk": [71], "terrain": [72], "pole": [80],
        "traffic-sign": [81],
    },
    ignore=[0, 1, 52, 99],
)  # fmt: skip

NUSCENES = LabelMap(
    {
        "barrier": [9], "bicycle": [14], "bus": [15, 16], "car": [17], "construction_vehicle": [18],
        "motorcycle": [21], "pedestrian": [2, 3, 4, 6], "traffic_cone": [12], "trailer": [22], "truck": [23],
        "driveable_surface": [24], "other_flat": [25], "sidewalk": [26], "terrain": [27], "manmade": [28],
        "vegetation": [30],
    },
    ignore=[0, 1, 5, 7, 8, 10, 11, 13, 19, 20, 29, 31],
)  # fmt: skip

_WAYMO_NAMES = (
    "car", "truck", "bus", "other-vehicle", "motorcyclist", "bicyclist", "pedestrian", "sign", "traffic-light", "pole",
    "construction-cone", "bicycle", "motorcycle", "building", "vegetation", "tree-trunk", "curb", "road", "lane-marker",
    "other-ground", "walkable", "sidewalk",
)  # fmt: skip
WAYMO = LabelMap({name: [raw_id] for raw_id, name in enumerate(_WAYMO_NAMES, start=1)}, ignore=[0])

# Ignored: never classified, noise, and the standard codes that few surveys use (rail, road, wires, overlap ...).
ASPRS = LabelMap(
    {"unclassified": [1], "ground": [2], "vegetation": [5, 3, 4], "building": [6], "water": [9], "bridge": [17]},
    ignore=[0, 7, 8, *range(10, 17), *range(18, 23)],
)

_SIMULATED_NAMES = ("car", "person", "road", "sidewalk", "building", "vegetation", "trunk", "terrain", "pole")
SIMULATED = LabelMap({name: SEMANTICKITTI.classes[name] for name in _SIMULATED_NAMES}, ignore=[0])
