"""A survey's density and the spread of its attributes, to tell when a model meets data unlike its own."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from data.lidar.scan import BRIGHTNESS_FIELDS
from data.lidar.surveys.tiles import Tiles

Profile = dict[str, Any]  # JSON values

_QUANTILES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
_SAMPLED_POINTS = 200_000
_DENSITY_FACTOR = 4
_SCATTERED = 0.05  # points a square metre, at which a house is a point or two
_BRIGHTNESS_GAP = 0.12  # mean difference of the inner quantiles, in which a file's mean is 0.46 and the top is 1


def profile_of(tiles: Tiles, attributes: Sequence[str]) -> Profile:
    """There are points."""
    sample = tiles.attributes[:: len(tiles.xyz) // _SAMPLED_POINTS + 1]
    quantiles = np.quantile(np.nan_to_num(sample), _QUANTILES, axis=0).T.round(4).tolist()
    return {"density": round(tiles.density(), 3), "quantiles": dict(zip(attributes, quantiles, strict=True))}


def is_too_sparse(density: float, trained: Sequence[Profile]) -> bool:
    known = min((other["density"] for other in trained), default=0)
    return density < min(_SCATTERED, known / _DENSITY_FACTOR)


def differences(profile: Profile, trained: Sequence[Profile]) -> Iterator[str]:
    """Each way in which `profile` is far from all of `trained`, in words that follow "The survey"."""
    density, known = profile["density"], [other["density"] for other in trained]
    if not min(known) / _DENSITY_FACTOR <= density <= max(known) * _DENSITY_FACTOR:
        span = " to ".join(dict.fromkeys(f"{value:.3g}" for value in (min(known), max(known))))
        yield f"has {density:.3g} points a square metre, and the training data had {span}"
    for name, found in profile["quantiles"].items():
        others = np.array([other["quantiles"][name] for other in trained if name in other["quantiles"]])
        if not len(others):
            continue
        if found[0] == found[-1] and (others[:, 0] < others[:, -1]).all():
            yield f"has one value of '{name}' throughout, which the training data did not"
        elif name in BRIGHTNESS_FIELDS and np.abs(others - found)[:, 1:-1].mean(axis=1).min() > _BRIGHTNESS_GAP:
            yield f"has its '{name}' spread very differently from the training data's"
