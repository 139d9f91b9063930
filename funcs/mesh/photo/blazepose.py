"""BlazePose (Bazarevsky et al., 2020), which wants an upright crop centred on the hips and says where that would be."""

from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from torch import nn

from data.mesh.tflite_files import read_tflite
from engines import UserError
from funcs.mesh.photo.crop_search import search
from funcs.mesh.photo.crop_voting import Look, judged, merged
from funcs.mesh.photo.crops import Picture, apply, inverse, to_image
from funcs.mesh.photo.fetch import FULL, HEAVY, default_folder
from models.mesh.keypoints import KEYPOINTS, LIMBS, MIRRORED, SURE_SCORE, Keypoints, Silhouette
from models.mesh.tflite_graph import Graph

FILES = {"blazepose_full": FULL, "blazepose_heavy": HEAVY}
SIZE, CELLS, LANDMARKS = 256, 64, 39
_RESULT_SHAPES = [(1, 5 * LANDMARKS), (1, 1), (1, SIZE, SIZE, 1), (1, CELLS, CELLS, LANDMARKS), (1, 3 * LANDMARKS)]
_POINTS, _MASK, _HEATMAPS, _WORLD = 0, 2, 3, 4  # among its results
_OURS, _CROP = [0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28, 31, 32, 29, 30, 19, 20], [33, 34]
_VISIBILITY = 3  # the column of a landmark's log odds of being in frame and not hidden
PEAK_REACH = 5.0  # cells, from the regressed point
FOLLOW_MARGIN = 0.15  # of a person's size, around where they are expected


def _refined(points: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each regressed point (23, 2), moved to the centre of the heatmap peak near it, and that peak's height."""
    heat, cells = expit(logits), np.arange(CELLS, dtype=np.float32)
    across, down = np.exp(-0.5 * ((cells - points.T[..., None] * (CELLS / SIZE)) / PEAK_REACH) ** 2)
    rows, columns = np.divmod((heat * down[:, :, None] * across[:, None]).reshape(KEYPOINTS, -1).argmax(1), CELLS)
    peaks = heat[np.arange(KEYPOINTS), rows, columns]
    near = heat * (np.abs(cells - rows[:, None]) <= 3)[:, :, None] * (np.abs(cells - columns[:, None]) <= 3)[:, None]
    centres = np.stack([near.sum(1) @ cells, near.sum(2) @ cells], 1) / (near.sum((1, 2))[:, None] + 1e-9)
    return points + (peaks[:, None] / 0.1).clip(0, 1) * (centres * (SIZE / CELLS) - points), peaks


class BlazePose(nn.Module):
    def __init__(self, name: str, folder: str | None) -> None:
        super().__init__()
        path = (Path(folder).expanduser() if folder else default_folder()) / FILES[name]
        if not path.is_file():
            raise UserError(
                f"The keypoint model {path} is missing. Download it with `stepkeel mesh fetch"
                f"{f' {folder}' if folder else ''}`, or set task.keypoints.folder to a folder that holds it."
            )
        try:
            self.graph = Graph(**read_tflite(path))
            if [self.graph.shapes[result] for result in self.graph.results] != _RESULT_SHAPES:
                raise ValueError("its results have other shapes")
        except ValueError as error:
            raise UserError(f"{path} is not BlazePose: {error}. Run `stepkeel mesh fetch --overwrite`.") from error

    def _read(self, picture: Picture, box: np.ndarray, affine: np.ndarray, outline: bool) -> list[np.ndarray]:
        """In the crop: refined pixels and their peaks, all landmarks (39, 5), their metres (39, 3), and the mask."""
        with torch.autocast("cpu", enabled=False):
            image = picture.cut(affine, SIZE, box).to(next(self.buffers()).device)
        results = self.graph(image, [_POINTS, _HEATMAPS, _WORLD, *[_MASK] * outline])
        points, heatmaps, world, *mask = (result[0].float().cpu().numpy() for result in results)
        points = points.reshape(LANDMARKS, -1)
        return [*_refined(points[_OURS, :2], heatmaps[_OURS]), points, world.reshape(LANDMARKS, 3), *mask]

    def look(self, picture: Picture, box: np.ndarray, crop: np.ndarray, mirrored: bool, outline: bool) -> Look:
        affine, order = to_image(crop, SIZE, mirrored), MIRRORED if mirrored else slice(None)
        pixels, peaks, points, world, *mask = self._read(picture, box, affine, outline)
        look = Look(
            pixels=apply(affine, pixels)[order],
            peaks=peaks[order],
            depths=world[_OURS, 2][order][LIMBS],
            crop=apply(affine, points[_CROP, :2]),
            silhouette=Silhouette(mask[0][0], inverse(affine)) if outline else None,
            visibilities=expit(points[_OURS, _VISIBILITY])[order],
        )
        return judged(look, crop, box, picture)

    def find(self, picture: Picture, boxes: np.ndarray, looks: int) -> list[Keypoints | None]:
        """For each box, most likely first, its person, or None if that is another box's. `looks` is for them all."""
        return search(self.look, picture, boxes, looks)

    def follow(self, picture: Picture, expected: Keypoints, mirrored: bool, outline: bool) -> Keypoints:
        """The person near `expected`, in one look, or in two if they have moved out of its crop."""
        assert expected.crop is not None
        box = expected.box + FOLLOW_MARGIN * expected.size * np.array([-1, -1, 1, 1])
        looks = [self.look(picture, box, expected.crop, mirrored, outline)]
        if looks[0].drift > 0.25 and expected.score >= SURE_SCORE:
            looks.append(self.look(picture, box, looks[0].crop, not mirrored, outline))
        return merged(looks, box, picture)
