"""Training augmentation: LaserMix (Kong et al., 2023), PolarMix (Xiao et al., 2022), then geometry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from data.lidar.scan import Scan, join
from data.lidar.survey_augment import SurveyAugmentation, augment_survey


@dataclass
class Augmentation:
    lasermix: float = 0.5  # the two probabilities add up to at most 1; the remaining scans are not mixed
    polarmix: float = 0.5
    lasermix_bands: list[int] = field(default_factory=lambda: [3, 4, 5, 6])
    lasermix_span: list[float] = field(default_factory=lambda: [0.0, -20.0])  # top and bottom inclination, degrees
    paste_classes: list[str] | None = None  # what PolarMix pastes; unset: the dataset's vehicles and people
    sector_degrees: float = 360  # keep only a random sector this wide, for a cheaper step
    yaw_degrees: float = 360
    scale: list[float] = field(default_factory=lambda: [0.9, 1.1])
    flip: bool = True
    shift: float = 0.1  # standard deviation, in metres
    survey: SurveyAugmentation = field(default_factory=SurveyAugmentation)

    def __post_init__(self) -> None:
        if min(self.lasermix, self.polarmix) < 0 or self.lasermix + self.polarmix > 1:
            raise ValueError("task.augment.lasermix and polarmix are probabilities: make them add up to at most 1.")
        if min(self.lasermix_bands, default=0) < 2:
            raise ValueError("task.augment.lasermix_bands must list counts of 2 or more, such as [3, 4, 5, 6].")
        if len(self.lasermix_span) != 2 or self.lasermix_span[0] <= self.lasermix_span[1]:
            raise ValueError("task.augment.lasermix_span must be [top, bottom] in degrees, such as [0, -20].")
        if len(self.scale) != 2 or not 0 < self.scale[0] <= self.scale[1]:
            raise ValueError("task.augment.scale must be [smallest, largest], both above 0, such as [0.9, 1.1].")
        if not 0 < self.sector_degrees <= 360 or self.shift < 0:
            raise ValueError("task.augment.sector_degrees must be in (0, 360], and task.augment.shift 0 or more.")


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
