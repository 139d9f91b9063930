"""What differs from one survey to the next: density, errors in the terrain, noise, brightness and missing fields."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval
from numpy.typing import NDArray

from data.lidar.scan import BRIGHTNESS_FIELDS, Scan, join

Fraction = Annotated[float, Interval(ge=0, le=1)]


@dataclass
class SurveyAugmentation:
    """Each is drawn anew for each window, up to the value given."""

    thinning: Annotated[float, Interval(gt=0, le=1)] = 0.03  # half the windows keep a share of points, down to this
    relief: Fraction = 0.08  # metres of smooth error in the heights; more in thinned windows
    tilt: Fraction = 0.25  # slope given to what stands on the ground, as levelling a hillside gives it to roofs
    stretch: Fraction = 0.5  # share by which what stands on the ground is made taller or lower
    jitter: Fraction = 0.05  # standard deviation, in metres
    strays: Fraction = 0.005  # share of unlabelled points added above and below
    brightness: Fraction = 0.25  # standard deviation of the log of a gain, which also drifts across the window
    blank: Fraction = 0.15  # probability that an attribute has one value throughout, and again that all do


NO_AUGMENTATION = SurveyAugmentation(1, 0, 0, 0, 0, 0, 0, 0)


def augment_survey(scan: Scan, settings: SurveyAugmentation, rng: np.random.Generator) -> Scan:
    if settings == NO_AUGMENTATION or not len(scan):
        return scan
    share = settings.thinning ** max(rng.uniform(-1, 1), 0)
    scan = scan.select(rng.permutation(len(scan))[: max(round(share * len(scan)), 1)]) if share < 1 else scan

    xyz = scan.xyz + rng.normal(0, settings.jitter * rng.random(), scan.xyz.shape)
    xyz[:, 2] += _waves(xyz, rng) * settings.relief * rng.random() / share**0.5
    # Nothing below a metre moves, and nothing sinks to less than half its height above that.
    raised = np.maximum(xyz[:, 2] - 1, 0)
    lift = raised * settings.stretch * rng.uniform(-1, 1) + xyz[:, :2] @ rng.uniform(-settings.tilt, settings.tilt, 2)
    xyz[:, 2] += np.clip(lift, -raised / 2, raised)

    all_blank, attributes = rng.random() < settings.blank, dict(scan.attributes)
    for name, values in scan.attributes.items():
        if all_blank or rng.random() < settings.blank:
            # A file's mean brightness is scaled to tanh(0.5), and so is a constant other than 0.
            attributes[name] = np.full_like(values, rng.choice([0, np.tanh(0.5)]) if name in BRIGHTNESS_FIELDS else 0)
        elif name in BRIGHTNESS_FIELDS:
            gain = np.exp(settings.brightness * (rng.normal() + 2 * _waves(xyz, rng)))
            attributes[name] = (values * gain).astype(np.float32)
    scan = replace(scan, xyz=xyz.astype(np.float32), attributes=attributes)

    strays = scan.select(rng.integers(len(scan), size=int(settings.strays * rng.random() ** 2 * len(scan))))
    strays.xyz[:, 2] += rng.normal(0, 10, len(strays))
    return join([scan, replace(strays, labels=np.zeros_like(strays.labels))])


def _waves(xyz: NDArray[Any], rng: np.random.Generator) -> NDArray[np.float64]:
    """(N,) within ±1, changing over some metres."""
    return np.sin(xyz[:, :2] @ rng.normal(0, 0.4, (2, 3)) + rng.uniform(0, 2 * np.pi, 3)).mean(axis=1)
