"""How scenes become batch files: the `task.prepare` section of a config."""

from dataclasses import dataclass, field
from typing import Literal

# The options that change what a model is shown.
VISIBILITY_KEYS = ("cell_pixels", "splat_cells", "depth_tolerance", "relative_tolerance", "normal_neighbours")


@dataclass
class PrepareOptions:
    # A scene's parts, relative to its folder or absolute. Unset: found by their usual names.
    images: str | None = None
    scores: str | None = None
    cameras: str | None = None  # a COLMAP model's folder, or an omega-phi-kappa table
    calibration: str | None = None  # Metashape XML, for an omega-phi-kappa table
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

    def __post_init__(self) -> None:
        minimums = {
            "views": 1, "cell_pixels": 1, "splat_cells": 0, "depth_tolerance": 0, "relative_tolerance": 0,
            "normal_neighbours": 3, "points_per_file": 16, "sample_points": 1,
        }  # fmt: skip
        for key, minimum in minimums.items():
            value = getattr(self, key)
            if value is not None and not value >= minimum:
                raise ValueError(f"task.prepare.{key} is {value}; set it to {minimum} or more.")
        if self.views > 255:
            raise ValueError(f"task.prepare.views is {self.views}; set it to 255 or less.")
        ids = [raw for group in self.label_ids for raw in group]
        if len(set(ids)) != len(ids):
            raise ValueError("task.prepare.label_ids gives an id to two classes; list each id once.")
