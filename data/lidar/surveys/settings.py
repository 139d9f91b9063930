"""The `task.las` section: how surveys are read and cut up."""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Gt, Interval


@dataclass
class SurveySettings:
    metres_per_unit: Annotated[float, Gt(0)] | None = None  # unset: what the file's coordinate system states, else 1
    above_terrain: bool = True  # z is the height above estimated terrain, not above the window's lowest points
    leave_out: list[int] = field(default_factory=lambda: [7, 18])  # the network never sees these classes: noise
    leave_out_withheld: bool = True  # nor the points flagged as withheld
    label_field: str = "classification"
    output_field: str = "classification"
    tile: Annotated[float, Interval(ge=1, le=1000)] = 50.0  # metres
    overlap: Annotated[float, Ge(0)] = 8.0  # metres of context on each side
    training_window: Annotated[float, Ge(1)] | None = 24.0  # metres a side, placed anywhere; null: a tile and overlap
    max_window_points: Annotated[int, Ge(100)] = 300_000  # a denser tile is quartered until it fits
    max_points: int = 200_000_000  # per file
    val_fraction: Annotated[float, Interval(gt=0, lt=1)] = 0.2  # without a val/ folder: each file's eastern part
    cache_dir: str | None = None  # unset: <run_dir>/cache

    def __post_init__(self) -> None:
        if self.overlap > self.tile or (self.training_window or 0) > 2 * self.tile:
            raise ValueError("task.las.overlap must be at most task.las.tile, and training_window at most twice that.")
