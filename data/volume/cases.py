"""A case's labels: finding them, laying them on a grid, and turning their ids into class indices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from data.decathlon import Case, find_cases
from data.input_errors import InputError
from data.nifti import Grid, read_image, read_labels, volume_stem
from data.volume.plan import on_grid
from models.warping import resample_labels


def paired_cases(images: str | Path, labels: str | Path) -> list[Case]:
    """From two files, or from two folders with matching file names."""
    image_path, label_path = Path(images).expanduser(), Path(labels).expanduser()
    if not image_path.is_dir():
        return [Case(volume_stem(image_path), (image_path,), label_path)]
    if not label_path.is_dir():
        raise InputError(f"{image_path} is a folder, but {label_path} is not. Give two files or two folders.")
    return find_cases(image_path, label_path)


def read_truth(case: Case, grid: Grid, continuous: bool) -> NDArray[Any]:
    """Label ids (*grid.shape), or a continuous target (channels, *grid.shape), laid on `grid` through the affines."""
    if case.label is None:
        raise InputError(f"{case.images[0]} has no label file named {case.name}. Add one, or move the image away.")
    truth = read_image(case.label) if continuous else read_labels(case.label)
    if truth.grid.matches(grid):
        return truth.array
    if continuous:
        laid = on_grid(truth, grid)
    else:
        laid = resample_labels(torch.from_numpy(truth.array), grid.indices_in(truth.grid), grid.shape).numpy()
    if truth.array.any() and not laid.any():
        raise InputError(f"{case.label} lies wholly outside {case.images[0]}. Check that their affines agree.")
    return laid


def class_indices(ids: NDArray[Any], label_ids: Sequence[int], case: Case) -> NDArray[Any]:
    """Each voxel's place in `label_ids`."""
    classes = np.zeros(ids.shape, class_dtype(len(label_ids)))
    labelled = ids > 0
    found = np.searchsorted(label_ids, ids[labelled]).clip(max=len(label_ids) - 1)
    unknown = np.unique(ids[labelled][np.take(label_ids, found) != ids[labelled]])
    if unknown.size:
        raise InputError(
            f"{case.label} has the label ids {unknown[:8].tolist()}, but the model knows {list(label_ids)}. "
            "Renumber the labels to match the model's."
        )
    classes[labelled] = found
    return classes


def class_dtype(classes: int) -> type[np.integer[Any]]:
    return np.uint8 if classes <= 256 else np.int16
