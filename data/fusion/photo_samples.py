"""What one photo and its score map say about the points that it sees."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from data.formats.images import read_rgb
from data.fusion.cameras import Floats, Lens
from data.fusion.scenes import Photo
from engines.errors import InputError


def read_photo(photo: Photo) -> NDArray[np.uint8]:
    """(H, W, 3) as stored, since poses ignore EXIF rotation. It may be a resized copy of the calibrated photo."""
    pixels, lens = np.asarray(read_rgb(photo.path, upright=False)), photo.camera.lens
    height, width = pixels.shape[:2]
    if abs(width * lens.height - height * lens.width) > lens.width + lens.height:
        raise InputError(
            f"{photo.path} is stored as {width}×{height}, but its camera is calibrated for {lens.width}×{lens.height}. "
            "Use the photos that the poses were computed from, neither cropped nor rotated."
        )
    return pixels


def read_score_map(path: Path, lens: Lens) -> NDArray[Any]:
    try:
        scores = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a readable .npy array ({error}). Write it again with numpy.save.") from error
    if isinstance(scores, np.ndarray) and scores.ndim == 4 and len(scores) == 1:
        scores = scores[0]
    if not isinstance(scores, np.ndarray) or scores.ndim != 3 or scores.dtype.kind != "f" or not scores.size:
        raise InputError(f"{path} is not a classes × height × width array of floats. Save the scores, not the labels.")
    classes, height, width = scores.shape
    if not 2 <= classes <= 255 or (width - height) * (lens.width - lens.height) < 0:
        raise InputError(
            f"{path} has the shape {scores.shape}, for a photo {lens.height} high and {lens.width} wide. Save it as "
            "classes (2 to 255) × height × width, over the photo as stored, without its EXIF rotation."
        )
    return scores


def sample_scores(scores: NDArray[Any], x: Floats, y: Floats, kind: str, name: Path) -> NDArray[np.float16]:
    """(N, C) probabilities, read bilinearly at positions given as fractions of the photo's width and height."""
    classes, height, width = scores.shape
    flat = np.asarray(scores).reshape(classes, -1)
    probabilities = np.empty((len(x), classes), np.float16)
    for start in range(0, len(x), 65536):
        chunk = slice(start, start + 65536)
        sampled = sum(
            flat.take(row * width + column, axis=1) * (row_share * column_share)
            for row, row_share in _neighbours(y[chunk], height)
            for column, column_share in _neighbours(x[chunk], width)
        )
        probabilities[chunk] = _as_probabilities(np.asarray(sampled), kind, name).T
    return probabilities


def sample_mask(mask: NDArray[np.uint8], x: Floats, y: Floats, num_classes: int) -> NDArray[np.float16]:
    """`sample_scores` for a mask. Pixels that have no class take no part; the nearest one must have one."""
    shares, points = np.zeros((len(x), num_classes + 1), np.float32), np.arange(len(x))
    for row, row_share in _neighbours(y, mask.shape[0]):
        for column, column_share in _neighbours(x, mask.shape[1]):
            shares[points, mask[row, column].clip(max=num_classes)] += row_share * column_share
    return (shares[:, :-1] / shares[:, :-1].sum(axis=1, keepdims=True)).astype(np.float16)


def _neighbours(fraction: Floats, size: int) -> list[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    position = np.clip(fraction * size - 0.5, 0, size - 1)
    before = position.astype(np.intp)
    share = (position - before).astype(np.float32)
    return [(before, 1 - share), (np.minimum(before + 1, size - 1), share)]


def _as_probabilities(sampled: NDArray[Any], kind: str, name: Path) -> NDArray[Any]:
    if not np.isfinite(sampled).all():
        raise InputError(f"{name} gives scores that are NaN or infinite. Segment this photo again.")
    if kind == "logits":
        return softmax(sampled, axis=0)
    totals = sampled.sum(axis=0)
    if sampled.min() < 0 or np.abs(totals - 1).max() > 0.02:
        raise InputError(
            f"{name} does not hold probabilities: they must sum to 1 over the first axis. "
            "If they are logits, set task.prepare.score_kind=logits."
        )
    return sampled / totals
