"""The random warp of one sample: lens, local distortion, perspective and affine, as one map from output to source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor

from data.volume.augment_settings import AugmentSettings
from models.warping import transform_coordinates

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Warp:
    """Acts on millimetres from the grid's centre, so that rotations are rigid whatever the spacing."""

    centre: Vector  # voxels
    spacing: Vector
    lens: float  # per square millimetre
    foci: list[tuple[Vector, float, float]]  # position, radius, strength
    perspective: Vector
    linear: NDArray[np.float64]
    shift: Vector
    flat_axes: Sequence[int] = ()  # nothing moves along these

    @classmethod
    def draw(
        cls,
        shape: Sequence[int],
        spacing: Vector,
        settings: AugmentSettings,
        rng: np.random.Generator,
        flat_axes: Sequence[int] = (),
    ) -> "Warp":
        extent = np.multiply(shape, spacing)
        if settings.skip_warp and rng.random() < settings.skip_warp:
            settings = AugmentSettings.none()
        foci = [
            (rng.uniform(-0.2, 0.2, 3) * extent, rng.uniform(0.1, 0.5) * extent[2], rng.uniform(0.05, 0.1))
            for _ in range(rng.integers(1, 4) if rng.random() < settings.distortion else 0)
        ]
        scale = random_factor(settings.scale, 1, rng) * random_factor(settings.aspect, 3, rng)
        is_free = np.array([axis not in flat_axes for axis in range(3)])
        may_turn = np.array([is_free[np.arange(3) != about].all() for about in (2, 1, 0)])  # in the order of the angles
        scale[~is_free] = 1
        return cls(
            centre=(np.array(shape) - 1) / 2,
            spacing=spacing,
            lens=rng.uniform(0, settings.lens) / (extent.max() / 2) ** 2,
            foci=foci,
            perspective=rng.uniform(-1, 1, 3) * settings.perspective / extent,
            linear=Rotation.from_euler("zyx", rng.uniform(-1, 1, 3) * settings.rotation * may_turn).as_matrix() * scale,
            shift=rng.uniform(-1, 1, 3) * settings.shift * extent * is_free,
            flat_axes=flat_axes,
        )

    @classmethod
    def draw_stamp(cls, shape: Sequence[int], spacing: Vector, rng: np.random.Generator) -> "Warp":
        """Any rotation, and a shift of up to half the grid."""
        linear = Rotation.from_quat(rng.normal(size=4)).as_matrix() * random_factor(0.25, 1, rng)
        shift = rng.uniform(-0.5, 0.5, 3) * shape * spacing
        return cls((np.array(shape) - 1) / 2, spacing, 0.0, [], np.zeros(3), linear, shift)

    def source_coordinates(self, corner: Sequence[int], shape: Sequence[int]) -> Tensor:
        """(3, *shape) source voxels for the output window that starts at `corner`."""
        # Three broadcastable axes: sums over them cost one pass, not three.
        axes = [(axis - self.centre[i]) * self.spacing[i] for i, axis in enumerate(window_axes(corner, shape))]
        points = torch.stack(torch.broadcast_tensors(*axes))
        if self.lens:
            points *= 1 - self.lens * squared_distance(axes, np.zeros(3))
        for focus, radius, strength in self.foci:
            # ρm·sin(πr/ρ)/r; the clamp keeps it defined at the focus and makes it 0 beyond the radius.
            phase = squared_distance(axes, focus).sqrt_().mul_(np.pi / radius).clamp_(1e-6, np.pi)
            pull = phase.sin().div_(phase).mul_(np.pi * strength)
            for point, axis, position in zip(points, axes, focus, strict=True):
                point.addcmul_(pull, position - axis)
        if self.perspective.any():
            points /= 1 + torch.tensordot(torch.from_numpy(self.perspective).float(), points, dims=1)
        matrix = np.eye(4)
        matrix[:3] = np.column_stack([self.linear, self.shift]) / self.spacing[:, None]
        matrix[:3, 3] += self.centre
        points = transform_coordinates(matrix, points)
        for axis in self.flat_axes:
            points[axis] = window_axes(corner, shape)[axis]
        return points

    def output_near(self, source: Vector) -> Vector:
        """The output voxel that shows a source voxel, leaving aside all but the affine part."""
        return (
            np.linalg.solve(self.linear, (source - self.centre) * self.spacing - self.shift) / self.spacing
            + self.centre
        )


def window_axes(corner: Sequence[int], shape: Sequence[int], step: int = 1) -> list[Tensor]:
    """A window's indices along each axis, shaped (Z, 1, 1), (1, Y, 1) and (1, 1, X)."""
    return [
        (start + step * torch.arange(side, dtype=torch.float32)).view([-1 if i == axis else 1 for i in range(3)])
        for axis, (start, side) in enumerate(zip(corner, shape, strict=True))
    ]


def squared_distance(axes: Sequence[Tensor], point: Vector) -> Tensor:
    z, y, x = ((axis - position).square() for axis, position in zip(axes, point, strict=True))
    return z + y + x


def random_factor(spread: float, count: int, rng: np.random.Generator) -> Vector:
    return rng.uniform(1 / (1 + spread), 1 + spread, count)
