"""A trained segmentation run as the source of a scene's scores."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engines import UserError, load
from funcs.segmentation.inference import score_map
from funcs.segmentation.task import SegmentTask


class TrainedSegmenter:
    def __init__(self, run_or_checkpoint: str | Path) -> None:
        predictor = load(Path(run_or_checkpoint).expanduser())
        if not isinstance(predictor.task, SegmentTask):
            raise UserError(f"task.prepare.segmenter: {run_or_checkpoint} is not a segmentation run. Point it at one.")
        self._model, self._task = predictor.model, predictor.task
        self.identity = predictor.identity
        self.class_names: list[str] = predictor.task.facts["class_names"]

    def __call__(self, photo: Path) -> NDArray[np.float16]:
        return score_map(self._task, self._model, photo)
