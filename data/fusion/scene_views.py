"""From a scene to each point's views, one photo and one tile at a time.

Three passes: find what each photo sees; sample the photos for the points that keep them; gather tiles. The first two
leave a file per photo in a work folder, so memory does not grow with the photos and an interrupted run goes on.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from tqdm import tqdm

from data.fusion.agreement import PROBE_POINTS, PROBE_VIEWS, Agreement, measure_agreement, sightings
from data.fusion.batch_files import CUE_NAMES, UNLABELLED
from data.fusion.cameras import Camera, Floats
from data.fusion.clouds import point_classes, read_cloud
from data.fusion.cues import geometry_cues, image_cues, surface_normals
from data.fusion.ground import SolidGround, looks_down
from data.fusion.options import PrepareOptions
from data.fusion.photo_samples import read_photo, read_score_map, sample_mask, sample_scores
from data.fusion.scenes import Photo, Scene, no_coverage
from data.fusion.score_masks import ScoreMasks, has_mask
from data.fusion.visibility import BlockedCloud, NearestViews
from engines.errors import InputError
from engines.files import staged

Segmenter = Callable[[Path], NDArray[Any]]  # a photo's (C, h, w) probabilities
Progress = Callable[[Iterable[int], str], Iterable[int]]  # goes through the numbers of a named stage

_BLOCK_POINTS = 8192
_MAX_TILE_POINTS = 2**19
_LABEL_MAP_SIDE = 512
_WANTED_TILES = 16  # enough for a validation split by tile


class SceneViews:
    def __init__(
        self,
        scene: Scene,
        options: PrepareOptions,
        work: Path,
        segmenter: Segmenter | None = None,
        num_classes: int = 0,
        progress: Progress | None = None,
    ) -> None:
        """Runs the two passes over the photos. `work` must be empty, or left by a run with the same arguments.

        `num_classes` is needed only for masks that do not show the last class.
        """
        self.scene, self.options, self._work, self._segmenter = scene, options, work, segmenter
        self._progress = progress
        self._masks = ScoreMasks(scene.photos, options.masks, num_classes) if has_mask(scene.photos[0]) else None
        cloud = read_cloud(scene.cloud, options.label_field)
        self._step, self._metres_per_unit = cloud.step, cloud.metres_per_unit
        self.cloud = BlockedCloud(cloud.xyz, min(_BLOCK_POINTS, options.points_per_file))
        classes = point_classes(cloud, scene.cloud, options)
        self.labels = None if classes is None else classes[self.cloud.source_rows]
        self._stored = self._sample_rows()
        self._nearest = NearestViews(self.cloud.xyz, options.views)

        self.points_seen = []  # by each photo
        for number in self.progress(range(len(scene.photos)), "visibility"):
            visible = self.visible(number)
            self.points_seen.append(len(visible))
            self._nearest.offer(number, scene.photos[number].camera, visible[self._stored[visible]])
        self.used_photos = sorted({int(n) for tile in self.tiles for n in self._nearest.cameras(tile)})
        if not self.used_photos:
            raise no_coverage(scene, self.cloud.low.min(0), self.cloud.high.max(0))
        counts = {self._samples(n)["scores"].shape[1]: n for n in self.progress(self.used_photos, "sampling")}
        if len(counts) > 1:
            found = " and ".join(f"{scene.photos[n].scores} has {count}" for count, n in counts.items())
            raise InputError(f"The score maps differ in their number of classes: {found}. Use one network for all.")
        (self.num_classes,) = counts

    def progress(self, numbers: Iterable[int], stage: str) -> Iterable[int]:
        if self._progress:
            return self._progress(numbers, stage)
        return tqdm(numbers, f"{self.scene.folder.resolve().name}: {stage}", delay=2, mininterval=1)

    def visible(self, number: int) -> NDArray[np.uint32]:
        """Ascending rows of the points that a photo sees, and has an answer for."""
        return self._kept_on_disk(f"visible_{number}", partial(self._find_visible, self.scene.photos[number]))

    def _find_visible(self, photo: Photo) -> NDArray[np.uint32]:
        rows = self.cloud.visible(photo.camera, self.options, self._metres_per_unit, self._ground)
        if self._masks and len(rows):
            mask, (x, y) = self._masks.read(photo), self._in_photo(photo.camera, rows)
            return rows[mask[(y * mask.shape[0]).astype(np.intp), (x * mask.shape[1]).astype(np.intp)] != UNLABELLED]
        return rows

    def _in_photo(self, camera: Camera, rows: NDArray[np.uint32]) -> tuple[Floats, Floats]:
        """As fractions of the photo's width and height."""
        u, v = camera.pixels(self.cloud.xyz[rows])
        return np.clip(u / camera.lens.width, 0, 1 - 1e-9), np.clip(v / camera.lens.height, 0, 1 - 1e-9)

    @cached_property
    def _ground(self) -> SolidGround | None:
        is_aerial = looks_down([photo.camera for photo in self.scene.photos])
        return SolidGround(self.cloud.xyz) if self.options.occlusion == "surface" and is_aerial else None

    @cached_property
    def tiles(self) -> list[slice]:
        """Compact parts of the cloud. A scene that fills several files has several tiles."""
        count, blocks, stored = 1, len(self.cloud.edges) - 1, self._stored.sum()
        while count < blocks and (
            len(self._stored) / count > _MAX_TILE_POINTS
            or (count < _WANTED_TILES and stored / count > self.options.points_per_file)
        ):
            count *= 2
        return [
            slice(*ends) for ends in pairwise(self.cloud.edges[:: blocks // count]) if self._stored[slice(*ends)].any()
        ]

    def tile(self, index: int) -> dict[str, Any]:
        """The contents of a batch file, for all of a tile's points."""
        tile = self.tiles[index]
        rows = tile.start + np.flatnonzero(self._stored[tile])
        xyz, mask = self.cloud.xyz[rows], self._nearest.mask(rows)
        normals = np.zeros_like(xyz)
        normals[mask[:, 0]] = surface_normals(self._tree, xyz[mask[:, 0]], self.options.normal_neighbours)
        cues = np.zeros((*mask.shape, len(CUE_NAMES)), np.float32)
        scores = np.zeros((*mask.shape, self.num_classes), np.float16)
        position = np.cumsum(self._stored[tile]) - 1
        for number in self._nearest.cameras(tile):
            samples = self._samples(int(number))
            samples = np.array(
                samples[bisect_left(samples["row"], tile.start) : bisect_left(samples["row"], tile.stop)]
            )
            points, slots = position[samples["row"] - tile.start], samples["slot"]
            centre = self.scene.photos[number].camera.centre
            cues[points, slots, :2] = geometry_cues(xyz[points], normals[points], centre, self._metres_per_unit)
            cues[points, slots, 2:] = samples["cues"]
            scores[points, slots] = samples["scores"]

        origin, step = xyz[0].copy(), self._step  # a point of the cloud, so that a LAS file's grid is kept exactly
        while np.abs(xyz - origin).max() / step >= 2**31 - 1:
            step *= 10
        arrays = {
            "visibility": cues,
            "logits": scores,
            "mask": mask,
            "coords_int": np.rint((xyz - origin) / step).astype(np.int32),
            "coords_scale": np.array(step),
            "coords_offset": origin,
            "point_index": self.cloud.source_rows[rows].astype(np.int64),
        }
        if self.labels is not None:
            arrays["target"] = self.labels[rows].astype(np.int64)
        return {key: torch.from_numpy(array) for key, array in arrays.items()} | {
            "tile_name": f"{self.scene.folder.resolve().name}.{index:04}",
            "source_path": str(self.scene.cloud.resolve()),
            "feature_names": list(CUE_NAMES),
            "score_kind": "probs",
        }

    def report(self) -> dict[str, Any]:
        """Coverage of the stored points, and the photos that were left out, by cause."""
        histogram = sum(
            np.bincount(self._nearest.mask(tile).sum(axis=1)[self._stored[tile]], minlength=self.options.views + 1)
            for tile in self.tiles
        )
        counts, offset = np.asarray(histogram), self.options.height_offset
        blind = [photo.camera.name for photo, seen in zip(self.scene.photos, self.points_seen, strict=True) if not seen]
        return {
            "points": int(counts.sum()),
            "unseen_points": int(counts[0]),
            "coverage": float(1 - counts[0] / counts.sum()),
            "mean_views": float(counts @ np.arange(len(counts)) / counts.sum()),
            "points_by_view_count": counts.tolist(),
            "photos_used": len(self.used_photos),
            "classes": self.num_classes,
            "labelled": self.labels is not None,
            "class_agreement": self.agreement.classes,
            "texture_agreement": self.agreement.texture,
            "suggested_height_offset": self.agreement.suggested_offset(offset),
            "warnings": [*self.scene.warnings, *self.agreement.warnings(self.scene.cloud.name, offset)],
            "unmatched": self.scene.unmatched | ({"photos_seeing_no_point": blind} if blind else {}),
        }

    @cached_property
    def agreement(self) -> Agreement:
        paths = [self._work / f"sightings_{number}.npy" for number in self.used_photos]
        found = [np.load(path) for path in paths if path.exists()]
        return measure_agreement(np.concatenate(found), self._probes[1]) if found else Agreement()

    @cached_property
    def _probes(self) -> tuple[NDArray[np.intp], float]:
        """The rows of an even sample of the points that have several views, and how far they typically are."""
        rows = np.concatenate([t.start + np.flatnonzero(self._nearest.mask(t).sum(axis=1) > 1) for t in self.tiles])
        rows = rows[:: len(rows) // PROBE_POINTS + 1]
        return rows, float(np.median(self._nearest.distances(rows))) if len(rows) else 0.0

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.cloud.xyz, leafsize=32, balanced_tree=False)

    def _sample_rows(self) -> NDArray[np.bool_]:
        """Evenly spread, since the rows are in spatial order."""
        total = len(self.cloud.xyz)
        count = min(self.options.sample_points or total, total)
        stored = np.zeros(total, bool)
        stored[np.arange(count) * total // count] = True
        return stored

    def _kept_on_disk(self, name: str, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        path = self._work / f"{name}.npy"
        if not path.exists():
            values = compute()
            with staged(path) as unfinished:
                np.save(unfinished, values)
        return np.asarray(np.load(path, mmap_mode="r"))

    def _samples(self, number: int) -> NDArray[np.void]:
        return self._kept_on_disk(f"samples_{number}", partial(self._sample_photo, number))

    def _sample_photo(self, number: int) -> NDArray[np.void]:
        photo, visible = self.scene.photos[number], self.visible(number)
        rows, slots = self._nearest.chosen(number, photo.camera, visible[self._stored[visible]])
        pixels, (x, y) = read_photo(photo), self._in_photo(photo.camera, rows)
        scores, labels = self._scores(photo, x, y)
        probes, distance = self._probes
        probed = np.isin(rows, probes) & (slots < PROBE_VIEWS)
        if probed.any():
            found = sightings(photo.camera, pixels, labels, self.cloud.xyz[rows[probed]], distance)
            found["point"], found["slot"] = np.searchsorted(probes, rows[probed]), slots[probed]
            self._kept_on_disk(f"sightings_{number}", lambda: found)
        layout = [("row", "u4"), ("slot", "u1"), ("cues", "f4", (4,)), ("scores", "f2", scores.shape[1:])]
        samples = np.empty(len(rows), layout)
        samples["row"], samples["slot"], samples["scores"] = rows, slots, scores
        samples["cues"] = image_cues(
            pixels, (y * pixels.shape[0]).astype(np.intp), (x * pixels.shape[1]).astype(np.intp)
        )
        return samples

    def _scores(self, photo: Photo, x: Floats, y: Floats) -> tuple[NDArray[np.float16], NDArray[Any]]:
        """(N, C) probabilities at these positions, and a small map of the whole photo's classes."""
        if self._masks:
            mask = self._masks.read(photo)
            return sample_mask(mask, x, y, self._masks.num_classes), mask
        if photo.scores:
            scores, kind = read_score_map(photo.scores, photo.camera.lens), self.options.score_kind
        else:
            assert self._segmenter is not None, "a scene without score maps needs a segmenter"
            scores, kind = self._segmenter(photo.path), "probs"
        stride = max(scores.shape[1:]) // _LABEL_MAP_SIDE + 1
        small = scores[:, min(stride, scores.shape[1]) // 2 :: stride, min(stride, scores.shape[2]) // 2 :: stride]
        return sample_scores(scores, x, y, kind, photo.scores or photo.path), small.astype(np.float32).argmax(0)
