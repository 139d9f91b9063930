"""What an image's values mean: which are its background, and which are a scanner's padding."""

import numpy as np
from numpy.typing import NDArray

AIR = -1024  # Hounsfield units
_SAMPLED_VOXELS = 2**16
_NEAR = 0.1  # of the range of intensities


def without_padding(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """A CT's corners beyond its round field of view are far below air, at -2048 or -3024. They become air."""
    if (lowest := values.min()) > AIR - 400 or not (others := values[values > lowest]).size:
        return values
    return np.maximum(values, AIR) if abs(np.percentile(_thinned(others), 5) - AIR) < 100 else values


def background_of(values: NDArray[np.float32]) -> float:
    """The usual value around the subject: of the darkest on the faces, or of the brightest, as on a glass slide."""
    values = without_padding(values)
    low, high = np.percentile(_thinned(values), [1, 99])
    faces = np.concatenate([np.moveaxis(values, axis, 0)[[0, -1]].ravel() for axis in range(values.ndim)])
    bright, dark = faces >= high - _NEAR * (high - low), faces <= low + _NEAR * (high - low)
    around = faces[bright if bright.mean() > 0.5 else dark]
    return float(np.median(around) if around.size else low)


def _thinned(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return values[(slice(None, None, max(int((values.size / _SAMPLED_VOXELS) ** (1 / values.ndim)), 1)),) * values.ndim]
