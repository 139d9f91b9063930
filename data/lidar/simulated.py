"""Simulated scans of a street: a spinning sensor ray-cast against boxes and spheres. For the demo and for tests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import Ge
from numpy.typing import NDArray

from data.lidar.label_maps import SIMULATED
from data.lidar.scan import Case, Scan
from data.lidar.scan_files import rings_from_order

_GROUND = -1.73  # metres below the sensor
_REACH = 40.0
_SPLITS = ("train", "val", "samples")
_IDS = {name: train_id for train_id, name in enumerate(SIMULATED.names, start=1)}
# Mean intensity. An object's own differs from it by more than most of the gaps, so shape has to be learnt.
_REFLECTANCE = {
    "car": 0.2, "person": 0.25, "road": 0.18, "sidewalk": 0.3, "building": 0.3, "vegetation": 0.38, "trunk": 0.3,
    "terrain": 0.42, "pole": 0.3,
}  # fmt: skip

Shape = tuple[str, NDArray[np.float64], NDArray[np.float64]]  # class, centre, half sizes; vegetation is round


@dataclass
class Simulation:
    train_scans: Annotated[int, Ge(1)] = 200
    val_scans: Annotated[int, Ge(1)] = 15
    rings: Annotated[int, Ge(1)] = 32
    columns: Annotated[int, Ge(1)] = 512


def _street(rng: np.random.Generator) -> Iterator[Shape]:
    """The street runs along x."""

    def standing(name: str, x: float, y: float, length: float, width: float, height: float, lift: float = 0) -> Shape:
        return name, np.array([x, y, _GROUND + lift + height / 2]), np.array([length, width, height]) / 2

    yield standing("road", 0, 0, 200, 200, 1, lift=-1)
    for side in (-1, 1):
        kerb, walk, verge = rng.uniform(3.8, 6), rng.uniform(2, 3.5), rng.uniform(3, 6)
        yield standing("sidewalk", 0, side * (kerb + walk / 2), 200, walk, 0.15)
        yield standing("terrain", 0, side * (kerb + walk + 50), 200, 100, 0.08)
        for x in np.arange(-36, 37, 18) + rng.uniform(-4, 4, 5):
            front = kerb + walk + verge + rng.uniform(0, 3)
            yield standing("building", x, side * (front + 4), rng.uniform(8, 16), 8, rng.uniform(4, 10))
        for x in rng.choice(np.arange(-24, 25, 6), 3, replace=False) + rng.uniform(-0.7, 0.7, 3):
            length = rng.uniform(3.8, 4.6)
            yield standing("car", x, side * (kerb - 1.1), length, 1.8, 0.7, lift=0.2)
            yield standing("car", x - 0.2, side * (kerb - 1.1), length / 2, 1.6, 0.6, lift=0.9)
        for x in rng.uniform(-25, 25, 3):
            y, crown = side * (kerb + walk + rng.uniform(0.8, verge - 1)), rng.uniform(2.4, 4)
            yield standing("trunk", x, y, 0.4, 0.4, 2.2)
            yield standing("vegetation", x, y, crown, crown, crown, lift=rng.uniform(1.4, 2))
        for x in rng.uniform(-25, 25, 2):
            yield standing("vegetation", x, side * (kerb + walk + rng.uniform(1, verge)), 2.5, 1.8, 2, lift=-0.6)
        for x in rng.uniform(-20, 20, 2):
            yield standing("pole", x, side * (kerb + 0.3), 0.16, 0.16, 5)
        for x in rng.uniform(-15, 15, 2):
            yield standing("person", x, side * (kerb + rng.uniform(0.8, walk - 0.3)), 0.4, 0.5, rng.uniform(1.6, 2))


def _distances(rays: NDArray[np.float64], shape: Shape, rng: np.random.Generator) -> NDArray[np.float64]:
    """How far along each of the (3, N) unit rays the shape is; infinite for a miss."""
    name, centre, half = shape
    if name == "vegetation":
        along, middle = rays / half[:, None], centre / half
        square, towards = (along**2).sum(axis=0), middle @ along
        depth = towards**2 - square * (middle @ middle - 1)
        entry = (towards - np.sqrt(np.abs(depth))) / square
        return np.where(
            (depth > 0) & (entry > 0), entry + rng.exponential(0.2, len(entry)), np.inf
        )  # leaves are porous
    low, high = (centre - half)[:, None] / rays, (centre + half)[:, None] / rays
    entry, leave = np.minimum(low, high).max(axis=0), np.maximum(low, high).min(axis=0)
    return np.where((entry <= leave) & (entry > 0), entry, np.inf)


def simulate(settings: Simulation, split: str, index: int) -> Scan:
    """The same scan for the same arguments, with its points in KITTI's order."""
    rng = np.random.default_rng([_SPLITS.index(split), index])
    turn = (np.arange(settings.columns) + 0.5) * 2 * np.pi / settings.columns
    tilt, turn = (
        grid.ravel() for grid in np.meshgrid(np.radians(np.linspace(3, -24, settings.rings)), turn, indexing="ij")
    )

    def rays(heading: float) -> NDArray[np.float64]:
        return np.stack([np.cos(tilt) * np.cos(turn + heading), np.cos(tilt) * np.sin(turn + heading), np.sin(tilt)])

    shapes, in_street = list(_street(rng)), rays(rng.normal(0, 0.1)) + 1e-12  # no ray is parallel to a face
    distances = np.stack([_distances(in_street, shape, rng) for shape in shapes])
    seen = np.flatnonzero(distances.min(axis=0) < _REACH)
    hit = distances[:, seen].argmin(axis=0)
    xyz = rays(0).T[seen] * (distances[hit, seen] + rng.normal(0, 0.015, len(seen)))[:, None]
    reflectance = rng.normal([_REFLECTANCE[name] for name, _, _ in shapes], 0.05)
    labels = np.array([_IDS[name] for name, _, _ in shapes])[hit]
    scan = Scan.of(xyz, labels, intensity=rng.normal(reflectance[hit], 0.05).clip(0, 1))
    return replace(scan, rings=rings_from_order(scan))


@dataclass(frozen=True)
class SimulatedScans:
    settings: Simulation
    split: str

    def __len__(self) -> int:
        return self.settings.train_scans if self.split == "train" else self.settings.val_scans

    def __getitem__(self, index: int) -> Case:
        return Case.whole(self.sample_name(index), self.draw(index, None))

    def draw(self, index: int, rng: np.random.Generator | None) -> Scan:
        return simulate(self.settings, self.split, index)

    def sample_name(self, index: int) -> str:
        return f"simulated {self.split} scan {index}"

    def files(self) -> list[Path]:
        return []

    def fingerprint(self) -> str:
        return f"simulated {self.split} {len(self)} {self.settings.rings}x{self.settings.columns}"
