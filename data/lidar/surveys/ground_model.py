"""The surface through a classified survey's ground points: heights above it, and a terrain raster."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data.lidar.surveys.files import SurveyFile
from data.lidar.surveys.neighbours import by_block
from data.lidar.surveys.surface import Floats, one_per_cell
from data.lidar.surveys.terrain import Correction, Terrain
from data.lidar.surveys.tiles import cell_keys
from engines.errors import InputError
from engines.files import staged

NO_DATA = -9999.0
MAX_RASTER_CELLS = 10**10  # of the bounding box; only the blocks near points are written
_BLOCK = 256  # pixels
_LEVELS = 3


class GroundModel:
    """The estimated terrain, moved onto the points that were classed as ground.

    `is_ground` and `is_used` are (N,) in the file's order, and some point is used. `beyond` are ground points of the
    neighbouring files, as (x, y, height above the estimate).
    """

    def __init__(
        self,
        file: SurveyFile,
        terrain: Terrain,
        is_ground: NDArray[np.bool_],
        is_used: NDArray[np.bool_],
        beyond: Floats,
        density: float,
    ) -> None:
        self.file, self._terrain = file, terrain
        self._detail = max(0.5, round(4 / density**0.5) / 2)  # metres
        self._square = max(5.0, 4 * self._detail)
        samples, corners, squares = [one_per_cell(beyond, self._detail, quantile=0.5)], [], []
        for span, chunk in file.chunks():
            metres = file.metres(chunk)
            ground = metres[is_ground[span]]
            ground[:, 2] -= terrain.at(ground)
            samples.append(one_per_cell(ground, self._detail, quantile=0.5))
            if len(xy := metres[is_used[span], :2]):
                corners += [xy.min(axis=0), xy.max(axis=0)]
                squares.append(xy[np.unique(cell_keys(xy, self._square), return_index=True)[1]])
        self._correction = Correction(np.concatenate(samples), _LEVELS)
        self._bounds = np.array([np.min(corners, axis=0), np.max(corners, axis=0)])
        self._surveyed = np.concatenate(squares)  # a point in each square that has any

    def at(self, xy: Floats) -> Floats:
        heights = self._terrain.at(xy)
        for _, rows in by_block(xy, _BLOCK * self._detail):
            heights[rows] += self._correction.at(xy[rows], self._detail)
        return heights

    def heights(self) -> NDArray[np.float32]:
        """(N,) in the file's vertical unit."""
        heights = np.empty(self.file.header.point_count, np.float32)
        for span, chunk in self.file.chunks():
            metres = self.file.metres(chunk)
            heights[span] = (metres[:, 2] - self.at(metres)) / self.file.frame.units[2]
        return heights

    def write_raster(self, target: Path, cell_metres: float) -> None:
        """A GeoTIFF in the file's coordinate system, or in its UTM zone, aligned to whole multiples of its cell."""
        import rasterio

        units, system = self.file.frame.units, self.file.frame.crs
        cell = cell_metres / units[0]
        (west, south), (east, north) = np.floor(self._bounds / cell_metres).astype(int).tolist()
        width, height = east - west + 1, north - south + 1
        if width * height > MAX_RASTER_CELLS:
            raise InputError(
                f"{self.file.path}: the terrain raster would be {width:,} by {height:,} cells. Raise "
                "task.inference.terrain_cell, or remove points that lie far from the rest."
            )
        options = {
            "driver": "GTiff", "width": width, "height": height, "count": 1, "dtype": "float32", "nodata": NO_DATA,
            "crs": system.to_wkt() if system else None, "compress": "deflate", "predictor": 3, "bigtiff": "if_safer",
            "tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "sparse_ok": True,
            "transform": rasterio.Affine(cell, 0, west * cell, 0, -cell, (north + 1) * cell),
        }  # fmt: skip
        corner = np.array([west, north + 1]) * cell_metres
        step = np.array([cell_metres, -cell_metres])
        surveyed = np.unique(cell_keys(self._surveyed, self._square))
        with staged(target) as partial, rasterio.open(partial, "w", **options) as raster:
            for column, row in self._blocks(corner, step, (width, height)):
                shape = (min(_BLOCK, height - row), min(_BLOCK, width - column))
                xy = corner + (np.indices(shape).reshape(2, -1)[::-1].T + np.array([column, row]) + 0.5) * step
                keys = cell_keys(xy, self._square)
                inside = surveyed[np.searchsorted(surveyed, keys).clip(max=len(surveyed) - 1)] == keys
                values = np.full(len(xy), NO_DATA, np.float32)
                values[inside] = self.at(xy[inside]) / units[2]
                raster.write(values.reshape(shape), 1, window=((row, row + shape[0]), (column, column + shape[1])))

    def _blocks(self, corner: NDArray[np.float64], step: NDArray[np.float64], size: tuple[int, int]) -> list[list[int]]:
        """The first column and row of each block that a surveyed square may touch."""
        own = np.unique(((self._surveyed - corner) / step // _BLOCK).astype(np.int64), axis=0)
        reach = int(self._square / (_BLOCK * step[0])) + 1
        around = np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach
        starts = np.unique((own[:, None] + around).reshape(-1, 2), axis=0) * _BLOCK
        return starts[((starts >= 0) & (starts < size)).all(axis=1)].tolist()
