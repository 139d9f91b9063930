"""Pinhole cameras with Brown's distortion.

The camera frame has x right, y down and z forward. The first pixel's centre is (0.5, 0.5).
"""

import math
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def _first_positive_root(polynomial: Polynomial) -> float:
    """Infinite when there is none."""
    roots = np.roots(polynomial.coef[::-1])
    return float(min((root.real for root in roots if root.real > 0 and abs(root.imag) < 1e-9), default=math.inf))


@dataclass(frozen=True)
class Lens:
    """Intrinsics in pixels. `p1` and `p2` follow OpenCV and COLMAP; Metashape swaps them."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    k1: float = 0.0
    k2: float = 0.0
    p1: float = 0.0
    p2: float = 0.0
    k3: float = 0.0
    k4: float = 0.0
    skew: float = 0.0
    # OpenCV's rational model divides the radial factor by 1 + d1 s + d2 s² + d3 s³. It calls these k4 to k6.
    d1: float = 0.0
    d2: float = 0.0
    d3: float = 0.0

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))) or min(self.width, self.height, self.fx, self.fy) <= 0:
            raise ValueError("a camera needs finite values, and a positive size and focal length")

    def to_pixels(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """(u, v) of the rays (x, y, 1)."""
        s = x * x + y * y
        radial = 1 + s * (self.k1 + s * (self.k2 + s * (self.k3 + s * self.k4)))
        if self.d1 or self.d2 or self.d3:
            radial = radial / (1 + s * (self.d1 + s * (self.d2 + s * self.d3)))
        bent_x = x * radial + 2 * self.p1 * x * y + self.p2 * (s + 2 * x * x)
        bent_y = y * radial + 2 * self.p2 * x * y + self.p1 * (s + 2 * y * y)
        return self.fx * bent_x + self.skew * bent_y + self.cx, self.fy * bent_y + self.cy

    @cached_property
    def max_radius(self) -> float:
        """No ray (x, y, 1) further than this from the axis is in the photo.

        The distortion polynomial turns back at some radius, and would fold points far outside the view into the frame.
        """
        above = Polynomial([0, 1, 0, self.k1, 0, self.k2, 0, self.k3, 0, self.k4])
        below = Polynomial([1, 0, self.d1, 0, self.d2, 0, self.d3])  # a ray at r lands at above(r) / below(r)
        turn = min(map(_first_positive_root, (above.deriv() * below - above * below.deriv(), below)))
        corner_y = max(abs(self.cy), abs(self.height - self.cy)) / self.fy
        corner_x = (max(abs(self.cx), abs(self.width - self.cx)) + abs(self.skew) * corner_y) / self.fx
        tangential = 3 * math.hypot(self.p1, self.p2)  # times r², the most that those terms move a point
        corner = Polynomial([1.001 * math.hypot(corner_x, corner_y), 0, tangential])
        return min(turn, _first_positive_root(above - corner * below))


class Projection(NamedTuple):
    """The points that fall inside a photo, hidden or not."""

    rows: NDArray[np.intp]
    u: Floats
    v: Floats
    depth: Floats  # along the optical axis


@dataclass(frozen=True, eq=False)
class Camera:
    name: str  # of its photo, with or without folder and ending
    lens: Lens
    rotation: Floats  # (3, 3), world to camera
    centre: Floats  # (3,), in the world

    def __post_init__(self) -> None:
        if not np.isfinite([*self.rotation, self.centre]).all():
            raise ValueError(f"the pose of {self.name} is not finite")

    def to_camera_frame(self, xyz: Floats) -> Floats:
        """(N, 3) world points as (3, N)."""
        return self.rotation @ (xyz - self.centre).T

    def pixels(self, xyz: Floats) -> tuple[Floats, Floats]:
        """(u, v) of points that are known to be in view."""
        x, y, depth = self.to_camera_frame(xyz)
        return self.lens.to_pixels(x / depth, y / depth)

    def project(self, xyz: Floats) -> Projection:
        x, y, depth = self.to_camera_frame(xyz)
        rows = np.flatnonzero(np.sqrt(x * x + y * y) / self.lens.max_radius < depth)
        depth = depth[rows]
        u, v = self.lens.to_pixels(x[rows] / depth, y[rows] / depth)
        inside = (u >= 0) & (u < self.lens.width) & (v >= 0) & (v < self.lens.height)
        return Projection(rows[inside], u[inside], v[inside], depth[inside])

    def may_see(self, centres: Floats, radii: Floats) -> NDArray[np.bool_]:
        """False for the spheres that lie wholly outside the viewing cone."""
        x, y, depth = self.to_camera_frame(centres)
        half_angle = math.atan(self.lens.max_radius)
        return np.hypot(x, y) * math.cos(half_angle) - depth * math.sin(half_angle) <= radii
