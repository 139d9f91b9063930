"""How scenes become batch files: the `task.prepare` section of a config."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Interval, Len

# The options that change what a model is shown.
VISIBILITY_KEYS = (
    "cell_pixels", "splat_cells", "depth_tolerance", "relative_tolerance", "normal_neighbours", "occlusion",
)  # fmt: skip

Positive = Annotated[int, Ge(1)]
Byte = Annotated[int, Interval(ge=0, le=255)]
Colour = Annotated[list[Byte], Len(3, 3)]


@dataclass
class MaskOptions:
    """How PNG masks in place of score maps are read. With neither list, their values are the classes."""

    label_ids: list[list[int]] = field(default_factory=list)  # each class's stored ids; the rest give no class
    colours: list[Colour] = field(default_factory=list)  # each class's RGB
    ignore_labels: list[int] = field(default_factory=lambda: [255])
    ignore_colours: list[Colour] = field(default_factory=list)
    upright: bool | None = None  # whether they follow the photos' EXIF rotation; unset: told from their shape

    def __post_init__(self) -> None:
        if self.colours and self.label_ids:
            raise ValueError("task.prepare.masks has both colours and label_ids; keep the one that fits the masks.")


@dataclass
class PrepareOptions:
    # A scene's parts, relative to its folder or absolute. Unset: found by their usual names.
    images: str | None = None
    scores: str | None = None
    cameras: str | None = None  # a COLMAP model's folder, reconstruction.json, transforms.json, cameras.xml or a table
    calibration: str | None = None  # for a pose table: Metashape XML, a folder of those, or cameras.json
    cloud: str | None = None  # a file, or a folder of tiles

    segmenter: str | None = None  # a segmentation run or checkpoint that scores the photos, in place of score maps
    score_kind: Literal["probs", "logits"] = "probs"  # what the score maps hold
    masks: MaskOptions = field(default_factory=MaskOptions)
    label_field: str = "ground_truth"
    label_ids: list[list[int]] = field(default_factory=list)  # each class's raw ids; unset: the ids are the classes
    align: bool = True  # project the cloud where the views agree best, and refuse a scene where they agree nowhere
    height_offset: Annotated[float, Interval(ge=-1e7, le=1e7)] = 0.0  # added to the cloud's heights for projecting it

    views: Annotated[int, Interval(ge=1, le=255)] = 8  # the nearest visible cameras kept for a point
    occlusion: Literal["surface", "points"] = "surface"  # `surface` closes the walls and gaps of an aerial cloud
    cell_pixels: Positive = 4  # side of a depth buffer cell
    splat_cells: Annotated[int, Ge(0)] = 0  # how far a point hides what lies behind it, for sparse clouds
    depth_tolerance: Annotated[float, Ge(0)] = 0.5  # metres, or the cloud's units when it states none
    relative_tolerance: Annotated[float, Ge(0)] = 0.01  # of the depth
    normal_neighbours: Annotated[int, Ge(3)] = 16

    points_per_file: Annotated[int, Ge(16)] = 8192
    sample_points: Positive | None = None  # store an even sample of each cloud; all its points still occlude

    def __post_init__(self) -> None:
        if self.scores and self.segmenter:
            raise ValueError("task.prepare.segmenter takes the place of task.prepare.scores; set one of them to null.")
        ids = [raw for group in self.label_ids for raw in group]
        if len(set(ids)) != len(ids):
            raise ValueError("task.prepare.label_ids gives an id to two classes; list each id once.")
