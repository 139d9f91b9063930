"""From a scene to each point's views, one photo and one tile at a time.

Three passes: find what each photo sees; sample the photos for the points that keep them; gather tiles. The first two
leave a file per photo in a work folder, so memory does not grow with the photos and an interrupted run goes on.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from data.fusion.agreement import PROBE_POINTS, PROBE_VIEWS, Agreement, measure_agreement, sightings
from data.fusion.batch_files import CUE_NAMES, UNLABELLED
from data.fusion.cameras import Camera, Floats
from data.fusion.cues import geometry_cues, image_cues, surface_normals
from data.fusion.ground import looks_down
from data.fusion.options import PrepareOptions
from data.fusion.photo_samples import read_photo, read_score_map, sample_mask, sample_scores
from data.fusion.scene_cloud import SceneCloud
from data.fusion.scenes import Photo, Scene, no_coverage
from data.fusion.score_masks import ScoreMasks, has_mask
from data.fusion.visibility import NearestViews
from engines.errors import InputError
from engines.files import staged

Segmenter = Callable[[Path], NDArray[Any]]  # a photo's (C, h, w) probabilities
Progress = Callable[[Iterable[int], str], Iterable[int]]  # goes through the numbers of a named stage

_LABEL_MAP_SIDE = 512
_MOST_MOVES = 3


def aligned_views(
    scene: Scene,
    options: PrepareOptions,
    work: Path,
    segmenter: Segmenter | None = None,
    num_classes: int = 0,
    progress: Progress | None = None,
) -> "SceneViews":
    """The views with the cloud where they agree. Each move of the cloud is checked by going through the photos again.

    `work` must be empty, or left by a run with the same arguments. `num_classes` is needed only for masks that do not
    show the last class.
    """
    cloud, offset = SceneCloud(scene.clouds, options), np.array([0, 0, options.height_offset], float)
    masks = ScoreMasks(scene.photos, options.masks, num_classes) if has_mask(scene.photos[0]) else None
    for move in range(_MOST_MOVES + 1):
        (work / f"pass_{move}").mkdir(exist_ok=True)
        views = SceneViews(scene, cloud, offset, options, work / f"pass_{move}", masks, segmenter, progress)
        agreement, cause = views.agreement, views.misfit
        if offset[:2].any() and not agreement.stands_out:  # a move sideways must end where no other place comes near
            cause = "its relief is not where they show it, and no shift mends that"
            break
        if not (options.align and cause):
            return views
        if agreement.better_offset is None or agreement.turn is not None:
            break
        offset = (offset + agreement.better_offset).round(6)
        del views  # before the next are made
    raise InputError(
        f"The photos do not fit {scene.cloud_name}: {cause}. "
        f"{''.join(f'{text} ' for text in scene.warnings)}Check that the poses, the lenses and the 2D scores belong to "
        "these photos, and that the cloud is in the poses' system. With task.prepare.align=false it is projected as it "
        "lies, and the alignment picture shows how."
    )


def _in_words(offset: Floats) -> str:
    return ", ".join(f"{value:+.3g} in {axis}" for axis, value in zip("xyz", offset, strict=True) if value)


class SceneViews:
    def __init__(
        self,
        scene: Scene,
        cloud: SceneCloud,
        offset: Floats,
        options: PrepareOptions,
        work: Path,
        masks: ScoreMasks | None,
        segmenter: Segmenter | None,
        progress: Progress | None,
    ) -> None:
        """Runs the two passes over the photos, as if `offset` were added to the cloud."""
        self.scene, self.cloud, self.offset, self.options, self._work = scene, cloud, offset, options, work
        self._masks, self._segmenter, self._progress = masks, segmenter, progress
        self.photos = [  # the cameras move, so that the cloud is written as it came
            photo._replace(camera=replace(photo.camera, centre=photo.camera.centre - offset))
            for photo in scene.placed_photos(cloud.frame, cloud.middle)
        ]
        self._is_aerial = looks_down([photo.camera for photo in self.photos])
        self._nearest = NearestViews(cloud.xyz, options.views)

        self.points_seen = []  # by each photo
        for number in self.progress(range(len(self.photos)), "visibility"):
            visible = self.visible(number)
            self.points_seen.append(len(visible))
            self._nearest.offer(number, self.photos[number].camera, visible[self.cloud.stored[visible]])
        self.used_photos = sorted({int(n) for tile in self.cloud.tiles for n in self._nearest.cameras(tile)})
        if not self.used_photos:
            raise no_coverage(scene, self.photos, self.cloud.low.min(0), self.cloud.high.max(0))
        counts = {self._samples(n)["scores"].shape[1]: n for n in self.progress(self.used_photos, "sampling")}
        if len(counts) > 1:
            found = " and ".join(f"{self.photos[n].scores} has {count}" for count, n in counts.items())
            raise InputError(f"The score maps differ in their number of classes: {found}. Use one network for all.")
        (self.num_classes,) = counts

    def progress(self, numbers: Iterable[int], stage: str) -> Iterable[int]:
        if self._progress:
            return self._progress(numbers, stage)
        return tqdm(numbers, f"{self.scene.folder.resolve().name}: {stage}", delay=2, mininterval=1)

    def visible(self, number: int) -> NDArray[np.uint32]:
        """Ascending rows of the points that a photo sees, and has an answer for."""
        return self._kept_on_disk(f"visible_{number}", partial(self._find_visible, self.photos[number]))

    def _find_visible(self, photo: Photo) -> NDArray[np.uint32]:
        ground = self.cloud.ground if self.options.occlusion == "surface" and self._is_aerial else None
        rows = self.cloud.visible(photo.camera, self.options, self.cloud.frame.metres_per_unit, ground)
        if self._masks and len(rows):
            mask, (x, y) = self._masks.read(photo), self._in_photo(photo.camera, rows)
            return rows[mask[(y * mask.shape[0]).astype(np.intp), (x * mask.shape[1]).astype(np.intp)] != UNLABELLED]
        return rows

    def _in_photo(self, camera: Camera, rows: NDArray[np.uint32]) -> tuple[Floats, Floats]:
        """As fractions of the photo's width and height."""
        u, v = camera.pixels(self.cloud.xyz[rows])
        return np.clip(u / camera.lens.width, 0, 1 - 1e-9), np.clip(v / camera.lens.height, 0, 1 - 1e-9)

    def tile(self, index: int) -> dict[str, Any]:
        """The contents of a batch file, for all of a tile's points."""
        tile = self.cloud.tiles[index]
        rows = tile.start + np.flatnonzero(self.cloud.stored[tile])
        xyz, mask = self.cloud.xyz[rows], self._nearest.mask(rows)
        normals = np.zeros_like(xyz)
        normals[mask[:, 0]] = surface_normals(self.cloud.tree, xyz[mask[:, 0]], self.options.normal_neighbours)
        cues = np.zeros((*mask.shape, len(CUE_NAMES)), np.float32)
        scores = np.zeros((*mask.shape, self.num_classes), np.float16)
        position = np.cumsum(self.cloud.stored[tile]) - 1
        for number in self._nearest.cameras(tile):
            samples = self._samples(int(number))
            samples = np.array(
                samples[bisect_left(samples["row"], tile.start) : bisect_left(samples["row"], tile.stop)]
            )
            points, slots = position[samples["row"] - tile.start], samples["slot"]
            centre = self.photos[number].camera.centre
            cues[points, slots, :2] = geometry_cues(
                xyz[points], normals[points], centre, self.cloud.frame.metres_per_unit
            )
            cues[points, slots, 2:] = samples["cues"]
            scores[points, slots] = samples["scores"]

        origin, step = xyz[0].copy(), self.cloud.step  # a point of the cloud, so that a LAS file's grid is kept exactly
        while np.abs(xyz - origin).max() / step >= 2**31 - 1:
            step *= 10
        files, rows_in_file = self.cloud.in_files(rows)
        sources = [str(path.resolve()) for path in self.cloud.paths]
        arrays = {
            "visibility": cues,
            "logits": scores,
            "mask": mask,
            "coords_int": np.rint((xyz - origin) / step).astype(np.int32),
            "coords_scale": np.array(step),
            "coords_offset": origin,
            "point_index": rows_in_file,
        }
        if self.cloud.labels is not None:
            arrays["target"] = self.cloud.labels[rows].astype(np.int64)
        return {key: torch.from_numpy(array) for key, array in arrays.items()} | {
            "tile_name": f"{self.scene.folder.resolve().name}.{index:04}",
            "source_path": sources[0] if len(sources) == 1 else [sources[number] for number in files],
            "feature_names": list(CUE_NAMES),
            "score_kind": "probs",
        }

    def report(self) -> dict[str, Any]:
        """Coverage of the stored points, and the photos that were left out, by cause."""
        histogram = sum(
            np.bincount(self._nearest.mask(tile).sum(axis=1)[self.cloud.stored[tile]], minlength=self.options.views + 1)
            for tile in self.cloud.tiles
        )
        counts, better = np.asarray(histogram), self.agreement.better_offset
        blind = [photo.camera.name for photo, seen in zip(self.photos, self.points_seen, strict=True) if not seen]
        return {
            "points": int(counts.sum()),
            "unseen_points": int(counts[0]),
            "coverage": float(1 - counts[0] / counts.sum()),
            "mean_views": float(counts @ np.arange(len(counts)) / counts.sum()),
            "points_by_view_count": counts.tolist(),
            "photos_used": len(self.used_photos),
            "classes": self.num_classes,
            "labelled": self.cloud.labels is not None,
            "class_agreement": self.agreement.classes,
            "texture_agreement": self.agreement.texture,
            "applied_offset": self.offset.round(3).tolist(),
            "suggested_height_offset": None if better is None else float(f"{self.offset[2] + better[2]:.3g}"),
            "warnings": [*self.scene.warnings, *self._alignment_notes()],
            "unmatched": self.scene.unmatched | ({"photos_seeing_no_point": blind} if blind else {}),
        }

    @property
    def misfit(self) -> str | None:
        """Why the cloud does not belong at this offset."""
        agreement = self.agreement
        if agreement.turn is not None:
            return f"they agree better with it turned by about {agreement.turn:.2g}° around z"
        if agreement.better_offset is not None:
            return f"they agree better with it moved by {_in_words(agreement.better_offset)}"
        if agreement.is_poor:
            return f"they hardly agree on a point's class ({agreement.classes}, where 1 is always) or on its look"
        return None

    def _alignment_notes(self) -> list[str]:
        name, moved = self.scene.cloud_name, self.offset - (0, 0, self.options.height_offset)
        if self.misfit:
            return [f"The photos do not fit {name}: {self.misfit}. Its labels are wrong. Set task.prepare.align=true."]
        done = f"The photos fit {name} moved by {_in_words(moved)}. It was projected so, and is written unmoved."
        return [done] if moved.any() else []

    @cached_property
    def agreement(self) -> Agreement:
        paths = [self._work / f"sightings_{number}.npy" for number in self.used_photos]
        found = [np.load(path) for path in paths if path.exists()]
        if not found:
            return Agreement()
        (rows, distance), xyz = self._probes, self.cloud.xyz
        return measure_agreement(np.concatenate(found), xyz[rows], distance, xyz if self._is_aerial else None)

    @cached_property
    def _probes(self) -> tuple[NDArray[np.intp], float]:
        """The rows of an even sample of the points that have several views, and how far they typically are."""
        rows = np.concatenate(
            [t.start + np.flatnonzero(self._nearest.mask(t).sum(axis=1) > 1) for t in self.cloud.tiles]
        )
        rows = rows[:: len(rows) // PROBE_POINTS + 1]
        return rows, float(np.median(self._nearest.distances(rows))) if len(rows) else 0.0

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
        photo, visible = self.photos[number], self.visible(number)
        rows, slots = self._nearest.chosen(number, photo.camera, visible[self.cloud.stored[visible]])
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
