"""The `task.augment` section. The defaults are UNet Studio's; 0 switches a step off."""

from dataclasses import dataclass, field, fields
from typing import Literal

_UPPER_LIMITS = {"rotation": 3.1416, "ambient_level": 10.0, "scale": 4.0, "aspect": 4.0}


@dataclass
class AugmentSettings:
    # Probabilities per sample.
    simulate_modality: float = 1.0
    gamma: float = 0.0
    sharpen: float = 0.0
    low_resolution: float = 0.5  # per axis
    occlusion: float = 0.0
    truncation: float = 0.25
    noise: float = 0.5
    ambient: float = 0.5
    diffuse: float = 0.5
    specular: float = 0.5
    bias_field: float = 0.0
    skip_warp: float = 0.0  # the sample then keeps its sharpness, which interpolation would soften
    distortion: float = 0.25
    zero_background: float = 0.25
    stamping: float = 0.5
    texture: float = 0.5
    # Strengths: the upper ends of uniform draws.
    noise_level: float = 0.2
    ambient_level: float = 2.0
    diffuse_level: float = 1.0
    specular_level: float = 0.5
    bias_field_level: float = 0.5
    background_level: float = 0.5
    texture_frequency: float = 0.05  # per voxel
    gain: float = 0.0  # a factor on each channel, between 1 / (1 + gain) and 1 + gain
    lens: float = 0.1
    perspective: float = 0.05
    shift: float = 0.2  # of each side
    rotation: float = 0.2  # radians about each axis
    scale: float = 0.25  # a factor, like gain
    aspect: float = 0.25  # likewise, per axis
    mirror_axes: list[Literal["x", "y", "z"]] = field(default_factory=list)  # each is flipped half the time
    left_right_labels: list[list[int]] = field(default_factory=list)  # pairs of ids that trade places when x flips
    allow_unpaired_sides: bool = False  # flip x although classes named left and right keep their ids

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, limit = getattr(self, entry.name), _UPPER_LIMITS.get(entry.name, 1.0)
            if not isinstance(value, list) and not 0 <= value <= limit:
                raise ValueError(f"task.augment.{entry.name} is {value}; set it between 0 and {limit:g}.")
        ids = [label for pair in self.left_right_labels for label in set(pair)]
        if any(len(pair) != 2 for pair in self.left_right_labels) or len(set(ids)) < len(ids):
            raise ValueError("task.augment.left_right_labels takes pairs of distinct ids, such as [[2, 41], [3, 42]].")

    @classmethod
    def none(cls) -> "AugmentSettings":
        """Every step off."""
        default = cls()
        strengths = [entry.name for entry in fields(cls) if isinstance(getattr(default, entry.name), float)]
        for name in strengths:
            if not name.endswith(("_level", "_frequency")):
                setattr(default, name, 0.0)
        return default
