"""Training augmentation: LaserMix (Kong et al., 2023), PolarMix (Xiao et al., 2022), then geometry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from annotated_types import Ge, Gt, Interval, Len, MinLen

from data.lidar.scan import Scan, join
from data.lidar.surveys.augment import SurveyAugmentation, augment_survey


@dataclass
class Augmentation:
    lasermix: Annotated[float, Ge(0)] = 0.5  # probabilities; the remaining scans are not mixed
    polarmix: Annotated[float, Ge(0)] = 0.5
    lasermix_bands: Annotated[list[Annotated[int, Ge(2)]], MinLen(1)] = field(default_factory=lambda: [3, 4, 5, 6])
    lasermix_span: Annotated[list[float], Len(2, 2)] = field(default_factory=lambda: [0.0, -20.0])  # degrees
    paste_classes: list[str] | None = None  # what PolarMix pastes; unset: the dataset's vehicles and people
    sector_degrees: Annotated[float, Interval(gt=0, le=360)] = 360  # a random sector this wide makes a cheaper step
    yaw_degrees: float = 360
    scale: Annotated[list[Annotated[float, Gt(0)]], Len(2, 2)] = field(default_factory=lambda: [0.9, 1.1])
    flip: bool = True
    shift: Annotated[float, Ge(0)] = 0.1  # standard deviation, in metres
    survey: SurveyAugmentation = field(default_factory=SurveyAugmentation)

    def __post_init__(self) -> None:
        if self.lasermix + self.polarmix > 1:
            raise ValueError("task.augment.lasermix and polarmix are probabilities: make them add up to at most 1.")
        if self.lasermix_span[0] <= self.lasermix_span[1]:
            raise ValueError("task.augment.lasermix_span must be [top, bottom] in degrees, such as [0, -20].")
        if self.scale[0] > self.scale[1]:
            raise ValueError("task.augment.scale must be [smallest, largest], such as [0.9, 1.1].")


def laser_mix(a: Scan, b: Scan, bands: int, top: float, bottom: float) -> Scan:
    """Bands of inclination alternate between the scans, `a` first. The outer two reach past `top` and `bottom`."""
    edges = np.linspace(top, bottom, bands + 1)[1:-1]
    from_a, from_b = (np.digitize(scan.inclination, edges) % 2 == turn for turn, scan in enumerate((a, b)))
    return join([a.select(from_a), b.select(from_b)])


def polar_mix(a: Scan, b: Scan, paste_ids: Sequence[int], rng: np.random.Generator) -> Scan:
    """Half the time, swap in one half of `b`; always paste three turned copies of its objects."""
    parts = [a]
    if rng.random() < 0.5:
        start = rng.uniform(0, 2 * np.pi)
        parts = [a.select(~_in_sector(a, start, np.pi)), b.select(_in_sector(b, start, np.pi))]
    objects = b.select(np.isin(b.labels, paste_ids))
    yaws = (0, rng.uniform(0, 2 * np.pi / 3), rng.uniform(2 * np.pi / 3, 4 * np.pi / 3))
    return join([*parts, *(objects.moved(yaw) for yaw in yaws)])


def _in_sector(scan: Scan, start: float, width: float) -> np.ndarray:
    middle = start + width / 2
    return scan.xyz[:, :2] @ np.array([np.cos(middle), np.sin(middle)], np.float32) > scan.radius * np.cos(width / 2)


def augment(
    scan: Scan, partner: Callable[[], Scan], settings: Augmentation, paste_ids: Sequence[int], rng: np.random.Generator
) -> Scan:
    """`partner` reads another scan, and is called only when one is needed."""
    choice = rng.random()
    if choice < settings.lasermix:
        scan = laser_mix(scan, partner(), int(rng.choice(settings.lasermix_bands)), *settings.lasermix_span)
    elif choice < settings.lasermix + settings.polarmix:
        scan = polar_mix(scan, partner(), paste_ids, rng)
    if settings.sector_degrees < 360:
        scan = scan.select(_in_sector(scan, rng.uniform(0, 2 * np.pi), np.radians(settings.sector_degrees)))
    scan = augment_survey(scan, settings.survey, rng)
    flips = [*rng.choice([-1, 1], 2), 1] if settings.flip else [1, 1, 1]
    return scan.moved(
        yaw=np.radians(settings.yaw_degrees) * rng.uniform(-0.5, 0.5),
        scale=rng.uniform(settings.scale[0], settings.scale[1]) * np.array(flips),
        shift=rng.normal(0, settings.shift, 3),
    )
