"""The `task.las` section: how surveys are read and cut up."""

from dataclasses import dataclass, field


@dataclass
class SurveySettings:
    tile: float = 40.0  # metres
    overlap: float = 4.0  # metres of context on each side
    max_window_points: int = 300_000  # a denser tile is quartered until it fits
    max_points: int = 200_000_000  # per file
    metres_per_unit: float | None = None  # unset: what the file's coordinate system states, else 1
    label_field: str = "classification"
    output_field: str = "classification"
    val_fraction: float = 0.2  # without a val/ folder, the eastern part of each file is held out
    cache_dir: str | None = None  # unset: <run_dir>/cache
    above_terrain: bool = False  # z is the height above estimated terrain, not above the window's lowest points
    training_window: float | None = None  # metres a side, placed anywhere in the file; unset: a tile and its overlap
    leave_out: list[int] = field(default_factory=list)  # classes that the network never sees, and outputs keep
    leave_out_withheld: bool = False  # the same for points flagged as withheld

    def __post_init__(self) -> None:
        if not (1 <= self.tile <= 1000 and 0 <= self.overlap <= self.tile):
            raise ValueError("task.las.tile must be 1 to 1000 metres, and task.las.overlap between 0 and the tile.")
        if self.max_window_points < 100 or not 0 < self.val_fraction < 1:
            raise ValueError("task.las.max_window_points must be 100 or more, and task.las.val_fraction in (0, 1).")
        if self.metres_per_unit is not None and not self.metres_per_unit > 0:
            raise ValueError("task.las.metres_per_unit must be above 0, such as 0.3048 for feet.")
        if self.training_window is not None and not 1 <= self.training_window <= 2 * self.tile:
            raise ValueError("task.las.training_window must be from 1 metre to twice task.las.tile.")
