"""How scenes become batch files: the `task.prepare` section of a config."""

import math
from dataclasses import dataclass, field
from typing import Literal

# The options that change what a model is shown.
VISIBILITY_KEYS = (
    "cell_pixels", "splat_cells", "depth_tolerance", "relative_tolerance", "normal_neighbours", "occlusion",
)  # fmt: skip


@dataclass
class MaskOptions:
    """How PNG masks in place of score maps are read. With neither list, their values are the classes."""

    label_ids: list[list[int]] = field(default_factory=list)  # each class's stored ids; the rest give no class
    colours: list[list[int]] = field(default_factory=list)  # each class's RGB
    ignore_labels: list[int] = field(default_factory=lambda: [255])
    ignore_colours: list[list[int]] = field(default_factory=list)
    upright: bool | None = None  # whether they follow the photos' EXIF rotation; unset: told from their shape

    def __post_init__(self) -> None:
        if self.colours and self.label_ids:
            raise ValueError("task.prepare.masks has both colours and label_ids; keep the one that fits the masks.")
        if any(len(rgb) != 3 or not 0 <= min(rgb) <= max(rgb) <= 255 for rgb in self.colours + self.ignore_colours):
            raise ValueError("task.prepare.masks: write each colour as [red, green, blue], from 0 to 255.")


@dataclass
class PrepareOptions:
    # A scene's parts, relative to its folder or absolute. Unset: found by their usual names.
    images: str | None = None
    scores: str | None = None
    cameras: str | None = None  # a COLMAP model's folder, reconstruction.json, cameras.xml or a pose table
    calibration: str | None = None  # for a pose table: Metashape XML, a folder of those, or cameras.json
    cloud: str | None = None

    segmenter: str | None = None  # a segmentation run or checkpoint that scores the photos, in place of score maps
    score_kind: Literal["probs", "logits"] = "probs"  # what the score maps hold
    label_field: str = "ground_truth"
    label_ids: list[list[int]] = field(default_factory=list)  # each class's raw ids; unset: the ids are the classes

    views: int = 8  # the nearest visible cameras kept for a point
    cell_pixels: int = 4  # side of a depth buffer cell
    splat_cells: int = 0  # how far a point hides what lies behind it, for sparse clouds
    depth_tolerance: float = 0.5  # metres, or the cloud's units when it states none
    relative_tolerance: float = 0.01  # of the depth
    normal_neighbours: int = 16

    points_per_file: int = 8192
    sample_points: int | None = None  # store an even sample of each cloud; all its points still occlude

    occlusion: Literal["points", "surface"] = "points"  # `surface` closes the walls and gaps of an aerial cloud
    height_offset: float = 0.0  # added to the cloud's heights, in its units, when it is projected into the photos
    masks: MaskOptions = field(default_factory=MaskOptions)

    def __post_init__(self) -> None:
        minimums = {
            "views": 1, "cell_pixels": 1, "splat_cells": 0, "depth_tolerance": 0, "relative_tolerance": 0,
            "normal_neighbours": 3, "points_per_file": 16, "sample_points": 1,
        }  # fmt: skip
        for key, minimum in minimums.items():
            value = getattr(self, key)
            if value is not None and not value >= minimum:
                raise ValueError(f"task.prepare.{key} is {value}; set it to {minimum} or more.")
        if not math.isfinite(self.height_offset):
            raise ValueError(f"task.prepare.height_offset is {self.height_offset}; set it to a number.")
        if self.views > 255:
            raise ValueError(f"task.prepare.views is {self.views}; set it to 255 or less.")
        ids = [raw for group in self.label_ids for raw in group]
        if len(set(ids)) != len(ids):
            raise ValueError("task.prepare.label_ids gives an id to two classes; list each id once.")
