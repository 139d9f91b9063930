"""The synthetic benchmark's scenes: ray-cast villages, photographed from the air and scanned from above.

Metres, z up, the ground at z = 0. Roofs may be as grey as roads and crowns as green as grass, so that colour alone
does not decide. Published figures depend on every number here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from data.fusion.cameras import Camera, Floats, Lens

GRASS, ROAD, BUILDING, TREE, POLE = range(5)
SKY = 255
HALF_SIDE = 20.0
LENS = Lens(width=96, height=72, fx=84.0, fy=84.0, cx=48.0, cy=36.0)

_GREEN, _GREY, _BARK, _SKY_BLUE = (0.28, 0.44, 0.2), (0.44, 0.44, 0.45), (0.33, 0.25, 0.17), (0.65, 0.76, 0.92)
_ROOFS = (_GREY, (0.55, 0.32, 0.25), (0.33, 0.35, 0.38), (0.6, 0.57, 0.5))
_GRAIN = np.array([0.16, 0.07, 0.06, 0.34, 0.04])  # strength of each class's texture


@dataclass(frozen=True)
class Solid:
    """A unit box, sphere or upright cylinder, stretched by `half_size`, turned about z and moved to `centre`."""

    shape: str
    label: int
    colour: Floats
    centre: Floats
    half_size: Floats
    yaw: float = 0.0

    def intersect(self, origins: Floats, rays: Floats) -> tuple[NDArray[np.intp], Floats, Floats]:
        """For (3, N) origins and unit rays: which hit, how far away, and the (3, hits) normals."""
        offsets = origins - self.centre[:, None]
        miss_squared = np.einsum("in,in->n", offsets, offsets) - np.einsum("in,in->n", offsets, rays) ** 2
        near = np.flatnonzero(miss_squared < self.half_size @ self.half_size)
        to_unit = Rotation.from_euler("z", -self.yaw).as_matrix() / self.half_size[:, None]
        start, step = to_unit @ offsets[:, near], to_unit @ rays[:, near]
        round_axes = {"box": 0, "cylinder": 2, "sphere": 3}[self.shape]
        with np.errstate(invalid="ignore", divide="ignore"):
            spans = [np.sort([(-1 - start[i]) / step[i], (1 - start[i]) / step[i]], 0) for i in range(round_axes, 3)]
            if round_axes:
                p, d = start[:round_axes], step[:round_axes]
                a, b, c = (d * d).sum(0), (p * d).sum(0), (p * p).sum(0) - 1
                spans.append((-b + np.array([[-1], [1]]) * np.sqrt(b * b - a * c)) / a)
        enter, leave = np.max(spans, 0)[0], np.min(spans, 0)[1]
        hit = (enter > 0) & (enter < leave)
        point = start[:, hit] + enter[hit] * step[:, hit]
        on_flat_face = (np.abs(point) > 1 - 1e-6) & (np.arange(3) >= round_axes)[:, None]
        normals = to_unit.T @ np.where(
            on_flat_face.any(0), point * on_flat_face, point * (np.arange(3) < round_axes)[:, None]
        )
        return near[hit], enter[hit], normals / np.linalg.norm(normals, axis=0)


class Hits(NamedTuple):
    xyz: Floats  # (N, 3)
    labels: NDArray[np.uint8]
    colours: Floats  # (N, 3), lit, in 0..1


class Village:
    def __init__(self, rng: np.random.Generator) -> None:
        self.grass, self.asphalt = _vary(rng, _GREEN), _vary(rng, _GREY)
        self.sun = _direction(rng.uniform(0, 2 * np.pi), rng.uniform(0.3, 1.0))
        self.grain = rng.normal(size=(32, 32, 32))
        headings = rng.uniform(0, np.pi) + np.array([0, rng.uniform(1.0, 2.1)])
        self.road_normals = np.column_stack([np.cos(headings), np.sin(headings)])
        self.road_offsets, self.road_half_widths = rng.uniform(-10, 10, 2), rng.uniform(1.5, 2.8, 2)
        self.solids: list[Solid] = []
        self._taken: list[tuple[Floats, float]] = []
        for _ in range(4):
            half = rng.uniform([2, 2, 1.5], [4.5, 3.5, 4])
            colour = _vary(rng, _ROOFS[rng.integers(len(_ROOFS))])
            if (spot := self._free_spot(rng, float(np.hypot(*half[:2])))) is not None:
                self.solids.append(
                    Solid("box", BUILDING, colour, np.append(spot, half[2]), half, rng.uniform(0, np.pi))
                )
        for _ in range(10):
            radius, trunk = rng.uniform(1.2, 2.6), rng.uniform(1.0, 3.0)
            if (spot := self._free_spot(rng, 0.8 * radius)) is not None:
                crown = np.append(spot, trunk + radius), radius * np.array([1, 1, 1.15])
                self.solids.append(Solid("sphere", TREE, 0.9 * _vary(rng, _GREEN), *crown))
                self._add_post(TREE, _vary(rng, _BARK), spot, 0.22, trunk)
        for _ in range(8):
            if (spot := self._free_spot(rng, 0.6)) is not None:
                self._add_post(POLE, 1.3 * _vary(rng, _GREY), spot, rng.uniform(0.2, 0.35), rng.uniform(5, 9))

    def _add_post(self, label: int, colour: Floats, spot: Floats, radius: float, height: float) -> None:
        half = np.array([radius, radius, height / 2])
        self.solids.append(Solid("cylinder", label, colour, np.append(spot, half[2]), half))

    def _road_clearance(self, xy: Floats) -> Floats:
        return (np.abs(xy @ self.road_normals.T - self.road_offsets) - self.road_half_widths).min(-1)

    def _free_spot(self, rng: np.random.Generator, radius: float) -> Floats | None:
        for spot in rng.uniform(radius - HALF_SIDE, HALF_SIDE - radius, (50, 2)):
            crowded = any(np.linalg.norm(spot - other) < radius + reach for other, reach in self._taken)
            if not crowded and self._road_clearance(spot) > radius:
                self._taken.append((spot, radius))
                return spot
        return None

    def cast(self, origins: Floats, rays: Floats) -> Hits:
        """What (N, 3) rays meet first."""
        rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
        sky = rays[:, 2] > -1e-3
        distance = np.where(sky, 1e4, -origins[:, 2] / np.minimum(rays[:, 2], -1e-3))
        on_road = self._road_clearance((origins + distance[:, None] * rays)[:, :2]) < 0
        labels = np.where(sky, SKY, np.where(on_road, ROAD, GRASS)).astype(np.uint8)
        colours = np.where(on_road[:, None], self.asphalt, self.grass)
        sunlight = np.full(len(rays), self.sun[2])
        by_axis = np.ascontiguousarray(origins.T), np.ascontiguousarray(rays.T)
        for solid in self.solids:
            rows, reach, normals = solid.intersect(*by_axis)
            first = reach < distance[rows]
            rows = rows[first]
            distance[rows], labels[rows], colours[rows] = reach[first], solid.label, solid.colour
            sunlight[rows] = self.sun @ normals[:, first]
        xyz = origins + distance[:, None] * rays
        fine, coarse = (ndimage.map_coordinates(self.grain, xyz.T * k, order=1, mode="grid-wrap") for k in (1.6, 0.25))
        texture = 1 + _GRAIN[np.minimum(labels, POLE)] * fine + 0.1 * coarse
        colours *= (texture * (0.55 + 0.6 * np.maximum(sunlight, 0)))[:, None]
        colours[labels == SKY] = _SKY_BLUE
        return Hits(xyz, labels, colours.clip(0, 1))

    def photograph(self, camera: Camera) -> tuple[Floats, NDArray[np.uint8]]:
        """The (H, W, 3) picture and (H, W) mask through a lens without distortion."""
        lens = camera.lens
        v, u = np.mgrid[: lens.height, : lens.width].reshape(2, -1) + 0.5
        rays = np.column_stack([(u - lens.cx) / lens.fx, (v - lens.cy) / lens.fy, np.ones_like(u)]) @ camera.rotation
        hits = self.cast(np.broadcast_to(camera.centre, rays.shape), rays)
        return hits.colours.reshape(lens.height, lens.width, 3), hits.labels.reshape(lens.height, lens.width)

    def scan(self, rng: np.random.Generator, num_points: int) -> Hits:
        """Laser shots from up to 55° off the vertical, so that walls and poles get points too."""
        targets = np.column_stack([rng.uniform(-HALF_SIDE, HALF_SIDE, (num_points, 2)), np.zeros(num_points)])
        upwards = _direction(rng.uniform(0, 2 * np.pi, num_points), rng.uniform(0, np.radians(55), num_points))
        return self.cast(targets + 60 * upwards, -upwards)


def _vary(rng: np.random.Generator, colour: tuple[float, float, float]) -> Floats:
    return np.array(colour) * rng.uniform(0.8, 1.2) + rng.normal(0, 0.025, 3)


def _direction(azimuth: float | Floats, tilt: float | Floats) -> Floats:
    return np.stack([np.sin(tilt) * np.cos(azimuth), np.sin(tilt) * np.sin(azimuth), np.cos(tilt)], -1)


def look_at(name: str, lens: Lens, centre: Floats, target: Floats) -> Camera:
    forward = (target - centre) / np.linalg.norm(target - centre)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right)
    return Camera(name, lens, np.stack([right, np.cross(forward, right), forward]), centre)


def fly_around(rng: np.random.Generator, num_photos: int) -> list[Camera]:
    cameras = []
    for index in range(num_photos):
        azimuth, radius = 2 * np.pi * (index + rng.random()) / num_photos, rng.uniform(12, 28)
        centre = np.array([radius * np.cos(azimuth), radius * np.sin(azimuth), rng.uniform(16, 32)])
        target = np.append(0.25 * centre[:2] + rng.uniform(-5, 5, 2), 0)
        cameras.append(look_at(f"photo_{index:02}", LENS, centre, target))
    return cameras


def mismeasure(rng: np.random.Generator, camera: Camera) -> Camera:
    """The pose as a survey would report it: off by about 0.15° and 5 cm per axis."""
    wobble = Rotation.from_rotvec(rng.normal(0, 0.15, 3), degrees=True).as_matrix()
    return Camera(camera.name, camera.lens, wobble @ camera.rotation, camera.centre + rng.normal(0, 0.05, 3))


def degrade(rng: np.random.Generator, picture: Floats) -> Floats:
    """Blur, exposure and sensor noise, each of a strength drawn for this picture."""
    blur, exposure, noise = rng.uniform(0, 1.5), np.exp(rng.uniform(-0.8, 0.6)), rng.uniform(0, 0.07)
    blurred = ndimage.gaussian_filter(picture, (blur, blur, 0))
    return (exposure * blurred + rng.normal(0, noise, picture.shape)).clip(0, 1)
