"""Which cameras see a point, and which of them are the nearest."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.fusion.cameras import Camera, Floats, Projection
from data.fusion.ground import SolidGround
from data.fusion.options import PrepareOptions

_FOOTPRINT = 0.7  # the width of a point above the ground, in cells of the ground: about the spacing of the points
_SPLATS = np.array([0, 1, 2, 3, 5, 8, 12])  # footprints are rounded to these radii, as each costs a filter
_GROUND_TOLERANCE = 0.7  # of the depth tolerance


class BlockedCloud:
    """A cloud reordered into 2^k compact blocks of equal size, so that a camera skips those outside its view."""

    def __init__(self, xyz: Floats, block_points: int) -> None:
        """Reorders `xyz` in place."""
        self.xyz = xyz
        self.source_rows = np.arange(len(xyz), dtype=np.uint32)
        self.edges = [0, len(xyz)]
        while len(xyz) / (len(self.edges) - 1) > block_points:
            self.edges = sorted([*self.edges, *(self._halve(start, stop) for start, stop in pairwise(self.edges))])
        self.low, self.high = (bound.reduceat(xyz, self.edges[:-1]) for bound in (np.minimum, np.maximum))

    def _halve(self, start: int, stop: int) -> int:
        block, half = self.xyz[start:stop], (stop - start) // 2
        axis = np.ptp(block[:: len(block) // 1024 + 1], axis=0).argmax()
        order = np.argpartition(block[:, axis], half)
        block[:] = block.take(order, axis=0)
        self.source_rows[start:stop] = self.source_rows[start:stop][order]
        return start + half

    def visible(
        self, camera: Camera, options: PrepareOptions, metres_per_unit: float = 1.0, ground: SolidGround | None = None
    ) -> NDArray[np.uint32]:
        """Ascending rows of the points in the frame that nothing in the whole cloud hides.

        Points hide what lies behind them in their cell of the photo. With `ground`, only those above it do, since its
        outline is sharper than those cells, and each is as wide as the gaps between them.
        """
        cell, tolerance = options.cell_pixels, options.depth_tolerance / metres_per_unit
        if ground and ground.heights(*camera.centre[:2]) > camera.centre[2]:
            ground = None  # under a roof or a bridge
        shape = -(-camera.lens.height // cell), -(-camera.lens.width // cell)
        nearest = defaultdict[int, Floats](lambda: np.full(shape, np.inf))  # by the cells that a point covers around it
        in_frame = []
        radii = np.linalg.norm(self.high - self.low, axis=1) / 2
        for block in np.flatnonzero(camera.may_see((self.low + self.high) / 2, radii)):
            start = self.edges[block]
            points = self.xyz[start : self.edges[block + 1]]
            hit: Projection = camera.project(points)
            cells = hit.v.astype(np.int32) // cell * shape[1] + hit.u.astype(np.int32) // cell
            in_frame.append(((start + hit.rows).astype(np.uint32), cells, hit.depth))
            if not ground:
                np.minimum.at(nearest[options.splat_cells].ravel(), cells, hit.depth)
                continue
            above = (points[:, 2] > ground.heights(*points.T[:2]) + tolerance)[hit.rows]
            cells, depth = cells[above], hit.depth[above]
            widths = _FOOTPRINT * ground.cell * camera.lens.fx / cell / depth
            splats = _SPLATS[np.searchsorted(_SPLATS[1:] + _SPLATS[:-1] + 1, widths)].clip(min=options.splat_cells)
            for splat in np.unique(splats).tolist():
                np.minimum.at(nearest[splat].ravel(), cells[splats == splat], depth[splats == splat])
        limit = np.full(shape, np.inf)
        for splat, depths in nearest.items():
            np.minimum(limit, ndimage.minimum_filter(depths, 2 * splat + 1, mode="nearest"), out=limit)
        limit = limit.ravel() + tolerance
        seen = [rows[depth <= limit[cells] + options.relative_tolerance * depth] for rows, cells, depth in in_frame]
        rows = np.concatenate([np.empty(0, np.uint32), *seen])
        if ground and len(rows):
            return rows[~ground.hides(camera.centre, self.xyz[rows], _GROUND_TOLERANCE * tolerance)]
        return rows


class NearestViews:
    """Each point's nearest cameras so far, nearest first, with ties going to the lower camera number.

    A view is one integer: the bits of its float32 distance, which sort as the distance does, above the camera's number.
    """

    _EMPTY = np.iinfo(np.uint64).max
    _CHUNK = 65536

    def __init__(self, xyz: Floats, views: int) -> None:
        self._xyz = xyz
        self._keys = np.full((len(xyz), views), self._EMPTY, np.uint64)

    def _keys_of(self, number: int, camera: Camera, rows: NDArray[np.uint32]) -> NDArray[np.uint64]:
        offsets = self._xyz.take(rows, axis=0) - camera.centre
        distances = np.sqrt(np.einsum("ni,ni->n", offsets, offsets)).astype(np.float32)
        return distances.view(np.uint32).astype(np.uint64) << np.uint64(32) | np.uint64(number)

    def offer(self, number: int, camera: Camera, visible: NDArray[np.uint32]) -> None:
        for rows in np.array_split(visible, len(visible) // self._CHUNK + 1):
            keys = self._keys_of(number, camera, rows)
            nearer = keys < self._keys[rows, -1]
            updated = self._keys[rows[nearer]]
            updated[:, -1] = keys[nearer]
            self._keys[rows[nearer]] = np.sort(updated, axis=1)

    def chosen(
        self, number: int, camera: Camera, visible: NDArray[np.uint32]
    ) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
        """After every offer: the rows that kept this camera, and its slot in each."""
        kept, slots = [], []
        for rows in np.array_split(visible, len(visible) // self._CHUNK + 1):
            keys = self._keys_of(number, camera, rows)
            near = keys <= self._keys[rows, -1]
            kept.append(rows[near])
            slots.append((self._keys[rows[near]] == keys[near, None]).argmax(axis=1).astype(np.uint8))
        return np.concatenate(kept), np.concatenate(slots)

    def mask(self, rows: slice | NDArray[np.intp]) -> NDArray[np.bool_]:
        return self._keys[rows] != self._EMPTY

    def distances(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        """From each of these points to its nearest camera."""
        return (self._keys[rows, 0] >> np.uint64(32)).astype(np.uint32).view(np.float32)

    def cameras(self, rows: slice) -> NDArray[np.intp]:
        """The numbers of the cameras that these points use."""
        return np.flatnonzero(np.bincount(self._keys[rows][self.mask(rows)].astype(np.uint32)))
