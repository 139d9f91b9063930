"""The recipe's bird's-eye pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from funcs.cloud_pictures import birds_eye
from funcs.palette import class_colours


def save_picture(path: Path, xyz: NDArray[Any], panels: Mapping[str, NDArray[Any]], classes: Sequence[str]) -> None:
    """`panels` hold train ids; ignored points are grey."""
    indices = {title: labels.astype(np.int16) - 1 for title, labels in panels.items()}
    birds_eye(xyz, indices, classes, class_colours(len(classes))).save(path)
