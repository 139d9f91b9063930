"""The `task.augment` section; 0 switches a step off.

The defaults are mild, because real subjects bring their own contrast and background. `volume/template_gpu` has all of
UNet Studio's steps, for a single template.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval, Len

Share = Annotated[float, Interval(ge=0, le=1)]
Factor = Annotated[float, Interval(ge=0, le=4)]


@dataclass
class AugmentSettings:
    # Probabilities per sample.
    simulate_modality: Share = 0.0
    gamma: Share = 0.3
    sharpen: Share = 0.0
    low_resolution: Share = 0.1  # per axis
    occlusion: Share = 0.0
    truncation: Share = 0.0
    noise: Share = 0.15
    ambient: Share = 0.0
    diffuse: Share = 0.0
    specular: Share = 0.0
    bias_field: Share = 0.0
    skip_warp: Share = 0.6  # the sample then keeps its sharpness, which interpolation would soften
    distortion: Share = 0.25
    zero_background: Share = 0.0
    stamping: Share = 0.0
    texture: Share = 0.0
    # Strengths: the upper ends of uniform draws.
    noise_level: Share = 0.1
    ambient_level: Annotated[float, Interval(ge=0, le=10)] = 2.0
    diffuse_level: Share = 1.0
    specular_level: Share = 0.5
    bias_field_level: Share = 0.5
    background_level: Share = 0.5
    texture_frequency: Share = 0.05  # per voxel
    gain: Share = 0.15  # a factor on each channel, between 1 / (1 + gain) and 1 + gain
    lens: Share = 0.0
    perspective: Share = 0.0
    shift: Share = 0.1  # of each side
    rotation: Annotated[float, Interval(ge=0, le=3.1416)] = 0.4  # radians about each axis
    scale: Factor = 0.25  # like gain
    aspect: Factor = 0.1  # likewise, per axis
    mirror_axes: list[Literal["x", "y", "z"]] = field(default_factory=list)  # each is flipped half the time
    # Pairs of ids that trade places when x flips.
    left_right_labels: list[Annotated[list[int], Len(2, 2)]] = field(default_factory=list)
    allow_unpaired_sides: bool = False  # flip x although classes named left and right keep their ids

    def __post_init__(self) -> None:
        ids = [label for pair in self.left_right_labels for label in set(pair)]
        if len(set(ids)) < len(ids):
            raise ValueError("task.augment.left_right_labels takes pairs of distinct ids, such as [[2, 41], [3, 42]].")

    @classmethod
    def none(cls) -> "AugmentSettings":
        """Every step off."""
        steps = [name for name, value in vars(cls()).items() if isinstance(value, float)]
        off: dict[str, Any] = {name: 0.0 for name in steps if not name.endswith(("_level", "_frequency"))}
        return cls(**off)
