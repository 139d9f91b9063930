"""Coarse copies of scans, small enough to keep in a record. Axes are (z, y, x), as in the plan."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch.nn import functional

from data.formats.scans import Grid, Reorientation
from data.volume.intensity import otsu_threshold
from data.volume.plan import TENSOR_AXES
from data.volume.resampling import bounding_box

_SIDE = 36  # cells, if the scan is a cube
_SAMPLES = 3  # voxels along each side of a cell that its mean is taken over, at least
_AIR_BELOW = -850  # Hounsfield units


@dataclass(frozen=True)
class Thumbnail:
    values: NDArray[np.float32]  # (channels, Z, Y, X)
    axes: NDArray[np.float64]  # (3, 3): each column is one cell along an array axis, in (z, y, x) millimetres

    @classmethod
    def of(cls, array: NDArray[Any], grid: Grid) -> "Thumbnail":
        """From (channels, *grid.shape)."""
        turn = Reorientation(grid, TENSOR_AXES)
        shape = np.array(turn.grid.shape)
        extent = shape * turn.grid.spacing
        cell = np.exp(np.log(extent[shape >= min(2, shape.max())]).mean()) / _SIDE
        cells = np.clip(np.rint(extent / cell), 1, shape).astype(int)
        z, y, x = np.maximum(shape // cells // _SAMPLES, 1)
        sparse = torch.from_numpy(np.array(turn.view(array)[:, ::z, ::y, ::x], np.float32, order="C"))
        axes = turn.grid.affine[2::-1, :3] * [[1], [-1], [-1]] * (shape / cells)
        return cls(functional.adaptive_avg_pool3d(sparse, cells.tolist()).numpy(), axes)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Thumbnail":
        levels = np.frombuffer(base64.urlsafe_b64decode(stored["levels"]), np.uint8).reshape(stored["shape"])
        low, high = np.array(stored["ranges"], np.float32)[..., None, None, None]
        return cls(low + levels * ((high - low) / 255), np.array(stored["axes"]))

    def to_json(self) -> dict[str, Any]:
        """In 8 bits between `ranges`."""
        levels = np.rint(255 * self.unit()).astype(np.uint8)
        text = base64.urlsafe_b64encode(levels.tobytes()).decode()
        return {"shape": list(levels.shape), "axes": self.axes.tolist(), "ranges": self.ranges.tolist(), "levels": text}

    @property
    def spacing(self) -> NDArray[np.float64]:
        return np.linalg.norm(self.axes, axis=0)

    @property
    def directions(self) -> NDArray[np.float64]:
        return self.axes / self.spacing

    @property
    def extent(self) -> NDArray[np.float64]:
        return self.values.shape[1:] * self.spacing

    @cached_property
    def ranges(self) -> NDArray[Any]:
        """(2, channels): the 0.5th and 99.5th percentiles, or the extremes where those are equal."""
        least, low, high, most = np.percentile(self.values, [0, 0.5, 99.5, 100], (1, 2, 3))
        return np.where(low < high, [low, high], [least, most])

    @property
    def shows_air(self) -> list[bool]:
        """For each channel, whether it reaches as far below 0 as air does in Hounsfield units, and not much above."""
        return [bool(low < _AIR_BELOW and high < 4000) for low, high in self.ranges.T]

    def unit(self) -> NDArray[np.float32]:
        low, high = self.ranges.astype(np.float32)[..., None, None, None]
        return (self.values.clip(low, high) - low) / np.where(low < high, high - low, 1)

    def subject_size(self) -> NDArray[np.float64]:
        """Millimetres of the box around what is not empty space."""
        image = self.unit()[0]
        box = bounding_box(image > otsu_threshold(image) / 2)
        return np.array([side.stop - side.start for side in box]) * self.spacing

    def on_cells(self, cell: float) -> NDArray[np.float32]:
        """`unit()` on cubic cells of this many millimetres."""
        shape = np.maximum(np.rint(self.extent / cell), 1).astype(int)
        sigma = np.sqrt(np.maximum((cell / self.spacing) ** 2 - 1, 0)) / 2.5
        smooth = torch.from_numpy(ndimage.gaussian_filter(self.unit(), [0, *sigma]))
        return functional.interpolate(smooth[None], shape.tolist(), mode="trilinear")[0].numpy()
