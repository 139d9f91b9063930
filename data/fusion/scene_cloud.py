"""A scene's cloud files as one cloud, with what every pass over the photos needs of it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from data.fusion.batch_files import UNLABELLED
from data.fusion.clouds import Cloud, point_classes, read_cloud
from data.fusion.ground import SolidGround
from data.fusion.options import PrepareOptions
from data.fusion.visibility import BlockedCloud
from engines.errors import InputError

_BLOCK_POINTS = 8192
_MAX_TILE_POINTS = 2**19
_WANTED_TILES = 16  # enough for a validation split by tile


class SceneCloud(BlockedCloud):
    """In the `frame` of its first file. `source_rows` count through the files in their order."""

    def __init__(self, paths: Sequence[Path], options: PrepareOptions) -> None:
        self.paths, self._points_per_file = paths, options.points_per_file
        parts: list[Cloud] = []
        for path in paths:
            parts.append(read_cloud(path, options.label_field, sum(len(part.xyz) for part in parts)))
        self._starts = np.cumsum([0, *(len(part.xyz) for part in parts)])
        if not self._starts[-1]:
            raise InputError(f"{paths[0]} holds no points. Export the cloud again.")
        stated = [(part.frame, path) for part, path in zip(parts, paths, strict=True) if part.frame.system]
        self.frame, first = stated[0] if stated else (parts[0].frame, paths[0])
        for frame, path in stated:
            if frame.system != self.frame.system:
                raise InputError(
                    f"{path} and {first} are in different coordinate systems. Reproject one, or choose with "
                    "task.prepare.cloud."
                )
        self.step = 0.001 if self.frame.is_converted else min(part.step for part in parts)
        classes = [point_classes(part, path, options) for part, path in zip(parts, paths, strict=True)]
        xyz = parts[0].xyz if len(parts) == 1 else np.concatenate([part.xyz for part in parts])
        del parts
        super().__init__(self.frame.convert(xyz), min(_BLOCK_POINTS, options.points_per_file))
        self.labels = None
        if any(found is not None for found in classes):
            sized = zip(classes, np.diff(self._starts), strict=True)
            filled = [np.full(count, UNLABELLED, np.int32) if found is None else found for found, count in sized]
            self.labels = np.concatenate(filled)[self.source_rows]
        # The sample is evenly spread, since the rows are in spatial order.
        count = min(options.sample_points or len(xyz), len(xyz))
        self.stored = np.zeros(len(xyz), bool)
        self.stored[np.arange(count) * len(xyz) // count] = True

    @property
    def middle(self) -> NDArray[np.float64]:
        return np.median(self.xyz[:: len(self.xyz) // 10_000 + 1], axis=0)

    def in_files(self, rows: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """Each point's file, and its row there."""
        numbers = np.searchsorted(self._starts, self.source_rows[rows], "right") - 1
        return numbers, self.source_rows[rows] - self._starts[numbers]

    def by_file(self, values: NDArray[np.void]) -> list[NDArray[np.void]]:
        """A value for each row, as each file's values in its own order."""
        ordered = np.empty_like(values)
        ordered[self.source_rows] = values
        return np.split(ordered, self._starts[1:-1])

    @cached_property
    def tiles(self) -> list[slice]:
        """Compact parts of the cloud. A scene that fills several batch files has several tiles."""
        count, blocks, stored = 1, len(self.edges) - 1, self.stored.sum()
        while count < blocks and (
            len(self.xyz) / count > _MAX_TILE_POINTS
            or (count < _WANTED_TILES and stored / count > self._points_per_file)
        ):
            count *= 2
        return [slice(*ends) for ends in pairwise(self.edges[:: blocks // count]) if self.stored[slice(*ends)].any()]

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.xyz, leafsize=32, balanced_tree=False)

    @cached_property
    def ground(self) -> SolidGround:
        return SolidGround(self.xyz)
