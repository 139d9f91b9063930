"""A scan as each kind of network takes it: cubic voxels, cylindrical cells, or a range image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Ge, Gt, Interval, Len, MultipleOf
from numpy.typing import NDArray
from torch import Tensor

from data.lidar.local_geometry import local_geometry
from data.lidar.scan import NO_RING, Scan

Pooling = Literal["first", "mean", "mean_and_spread"]  # the last doubles the channels

GEOMETRIC_FEATURES = ("x", "y", "z", "radius")
_MAX_CELL = 65_000  # either side of the origin; what a sparse grid's keys can hold
_STRIDE = 16  # voxels in a cell of the U-Net's coarsest level


@dataclass
class RangeImage:
    rows: Annotated[int, Ge(16), MultipleOf(16)] = 64
    columns: Annotated[int, Ge(16), MultipleOf(16)] = 512
    top: float = 3.0  # the sensor's field of view, in degrees
    bottom: float = -25.0

    def __post_init__(self) -> None:
        if not self.top > self.bottom:
            raise ValueError("task.range_image.top must be above task.range_image.bottom.")


@dataclass
class CylinderGrid:
    # Radius, azimuth and height.
    bins: Annotated[list[Annotated[int, Interval(ge=2, le=_MAX_CELL)]], Len(3, 3)] = field(
        default_factory=lambda: [480, 360, 32]
    )
    radius: Annotated[float, Gt(0)] = 50.0
    bottom: float = -4.0
    top: float = 2.0
    published: bool = True  # OpenPCSeg's network, with azimuth in degrees. Off: radians, and see `Cylinder3D`

    def __post_init__(self) -> None:
        if not self.top > self.bottom:
            raise ValueError("task.cylinder.top must be above task.cylinder.bottom.")

    @property
    def dense_shape(self) -> tuple[int, int, int] | None:
        return None if self.published else (self.bins[0], self.bins[1], self.bins[2])


@dataclass(frozen=True)
class Batch:
    """One scan, or several joined by `collate`."""

    inputs: dict[str, Any]  # the network's keyword arguments
    targets: Tensor  # the train id of each cell (M,), or pixel (B, H, W)
    point_cells: Tensor  # (N,) each point's index in the flattened targets
    point_labels: Tensor  # (N,)

    def points_per_cell(self) -> Tensor:
        counts = torch.zeros_like(self.targets).flatten()  # not bincount, which reads its size back from the device
        return counts.index_add_(0, self.point_cells, torch.ones_like(self.point_cells)).view_as(self.targets)


def collate(samples: Sequence[Batch]) -> Batch:
    starts = np.cumsum([0, *(sample.targets.numel() for sample in samples[:-1])]).tolist()
    point_cells = torch.cat([sample.point_cells + start for sample, start in zip(samples, starts, strict=True)])
    inputs = {name: torch.cat([sample.inputs[name] for sample in samples]) for name in samples[0].inputs}
    if "coords" in inputs:
        sites = torch.tensor([len(sample.inputs["coords"]) for sample in samples])
        inputs["coords"][:, 0] = torch.repeat_interleave(sites)
        if "voxels" in inputs:
            points = torch.tensor([len(sample.targets) for sample in samples])
            inputs["voxels"] += torch.repeat_interleave(sites.cumsum(0) - sites, points)
    if "point_cells" in inputs:
        inputs["point_cells"] = point_cells
    targets, point_labels = torch.cat([v.targets for v in samples]), torch.cat([v.point_labels for v in samples])
    return Batch(inputs, targets, point_cells, point_labels)


def _batch(scan: Scan, targets: NDArray[Any], cells: NDArray[Any], **inputs: NDArray[Any]) -> Batch:
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    return Batch(tensors, torch.from_numpy(targets), torch.from_numpy(cells), torch.from_numpy(scan.labels))


def _columns(scan: Scan, names: Sequence[str]) -> list[NDArray[np.float32]]:
    named = {"x": scan.xyz[:, 0], "y": scan.xyz[:, 1], "z": scan.xyz[:, 2], **scan.attributes}
    return [scan.radius if name == "radius" else named[name] for name in names]


def _occupied(cells: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The distinct (N, 3) cells as sorted coords (M, 4) of batch 0, the first point of each, and each point's cell."""
    keys = (cells[:, 0] << 40) + (cells[:, 1] << 20) + cells[:, 2]
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.pad(cells[first], ((0, 0), (1, 0))), first, inverse


def _pool(scan: Scan, features: Sequence[str], voxels: NDArray[np.int64], pooling: Pooling) -> list[NDArray[Any]]:
    points, columns = np.bincount(voxels), _columns(scan, features)
    means = [np.bincount(voxels, column) / points for column in columns]
    if pooling == "mean":
        return means
    squares = [(column - mean[voxels]) ** 2 for column, mean in zip(columns, means, strict=True)]
    # The root of the standard deviation, because millimetres of roughness tell asphalt from grass.
    return means + [(np.bincount(voxels, square) / points) ** 0.25 for square in squares]


def voxel_batch(
    scan: Scan, size: float, features: Sequence[str], pooling: Pooling = "first", image: RangeImage | None = None
) -> Batch:
    """A voxel takes its first point's label, and that point's features or a summary of all its points'.

    With `image`, RPVNet's range inputs come too.
    """
    cells = np.rint(scan.xyz / size).clip(-_MAX_CELL, _MAX_CELL).astype(np.int64)
    coords, first, inverse = _occupied(cells - cells.min(axis=0, initial=_MAX_CELL))
    values = _columns(scan.select(first), features) if pooling == "first" else _pool(scan, features, inverse, pooling)
    inputs: dict[str, NDArray[Any]] = {"features": np.stack(values, axis=1, dtype=np.float32), "coords": coords}
    if image is not None:
        rows, columns = _project(scan, image)
        if (scan.rings != NO_RING).all() and scan.rings.max(initial=0) < image.rows:
            rows = scan.rings  # read from the file, before mixing and augmentation changed the order
        attributes = [name for name in features if name not in GEOMETRIC_FEATURES]
        channels: list[NDArray[Any]] = [1 / np.maximum(scan.range, 0.1), *_columns(scan, [*attributes, "x", "y", "z"])]
        nearest = _nearest_points(rows * image.columns + columns, scan.range, image)
        inputs |= {"image": _fill(channels, nearest)[None], "pixels": np.stack([rows, columns], axis=1)[first]}
    return _batch(scan, scan.labels[first], inverse, **inputs)


def point_batch(scan: Scan, size: float, features: Sequence[str]) -> Batch:
    """Every point is a target, with `features` and then its `local_geometry`; `voxels` (N,) gives its row of `coords`.

    Heights are counted from a fixed level, so that no point decides where the others fall within the network's stride.
    """
    cells = np.rint(scan.xyz / size).clip(-_MAX_CELL, _MAX_CELL).astype(np.int64)
    coords, _, voxels = _occupied(cells - cells.min(axis=0, initial=_MAX_CELL) // _STRIDE * _STRIDE)
    values = np.stack([*_columns(scan, features), *local_geometry(scan.xyz, size, coords, voxels)], 1, dtype=np.float32)
    return _batch(scan, scan.labels, np.arange(len(scan)), features=values, coords=coords, voxels=voxels)


def cylinder_batch(scan: Scan, grid: CylinderGrid, attributes: Sequence[str]) -> Batch:
    """Points outside the grid join its outermost cells. A cell takes the commonest label of its labelled points."""
    azimuth, half_turn = (scan.azimuth / np.pi * 180, 180) if grid.published else (scan.azimuth, np.pi)
    polar = np.stack([scan.radius, azimuth, scan.xyz[:, 2]], axis=1)
    low, high = np.array([0, -half_turn, grid.bottom]), np.array([grid.radius, half_turn, grid.top])
    size = (high - low) / (np.array(grid.bins) - 1)
    cells = ((polar.clip(low, high) - low) / size).astype(np.int64)
    coords, _, inverse = _occupied(cells)

    classes = scan.labels.max(initial=0) + 1
    votes = np.bincount(inverse * classes + scan.labels, scan.labels > 0, len(coords) * classes)
    majority = votes.reshape(len(coords), classes).argmax(axis=1)
    features = np.column_stack([(cells + 0.5) * size + low, polar, *_columns(scan, ["x", "y", *attributes])])
    sample = _batch(scan, majority, inverse, features=features.astype(np.float32), coords=coords)
    return replace(sample, inputs={**sample.inputs, "point_cells": sample.point_cells})


def range_batch(scan: Scan, image: RangeImage, attributes: Sequence[str]) -> Batch:
    """Each pixel shows its nearest point. Channels: x/50, y/50, z/3, the attributes, range/80, and a mask."""
    rows, columns = _project(scan, image)
    pixels = rows * image.columns + columns
    nearest = _nearest_points(pixels, scan.range, image)
    x, y, z, *others = _columns(scan, ["x", "y", "z", *attributes])
    channels: list[NDArray[Any]] = [x / 50, y / 50, z / 3, *others, scan.range / 80, np.ones_like(x)]
    return _batch(scan, _fill([scan.labels], nearest), pixels, image=_fill(channels, nearest)[None])


def _project(scan: Scan, image: RangeImage) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    rows = image.rows * (image.top - scan.inclination) / (image.top - image.bottom)
    columns = image.columns * (1 - scan.azimuth / np.pi) / 2
    return rows.clip(0, image.rows - 1).astype(np.int64), columns.clip(0, image.columns - 1).astype(np.int64)


def _nearest_points(pixels: NDArray[np.int64], ranges: NDArray[np.float32], image: RangeImage) -> NDArray[np.int64]:
    """(H, W) index of each pixel's nearest point, or N where it has none."""
    # Non-negative floats order as their bits do, so one minimum finds the range and, below it, the index.
    nearest = np.full(image.rows * image.columns, (0x7FFFFFFF << 32) + len(pixels))
    np.minimum.at(nearest, pixels, (ranges.view(np.int32).astype(np.int64) << 32) + np.arange(len(pixels)))
    return (nearest & 0xFFFFFFFF).reshape(image.rows, image.columns)


def _fill(channels: Sequence[NDArray[Any]], nearest: NDArray[np.int64]) -> NDArray[Any]:
    """(C, H, W), with 0 in empty pixels."""
    return np.pad(np.stack(channels), ((0, 0), (0, 1)))[:, nearest]
