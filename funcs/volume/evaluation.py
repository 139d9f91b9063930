"""Scores per case, on each scan's own grid."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from data.formats.scans import Volume
from data.volume.datasets import LabelledScan
from data.volume.plan import Plan
from data.volume.resampling import bounding_box
from engines import EvalFunc, Metrics, Table, Totals
from funcs.confusion import mean_of_defined
from funcs.overlap import dice_scores, hd95_scores
from funcs.volume.case_sets import FIT_SET
from funcs.volume.pictures import image_picture, label_picture
from funcs.volume.prediction import Segmentation

_PICTURES = 6  # per set


class Predicts(Protocol):
    """What scoring needs of a task."""

    @property
    def plan(self) -> Plan: ...

    def segment(self, model: Any, scan: Volume, *, keep_mask: bool) -> Segmentation: ...

    def regress(self, model: Any, scan: Volume) -> NDArray[np.float32]: ...


class _CaseScores(EvalFunc[Predicts]):
    def save_picture(self, case: LabelledScan, index: int, picture: Image.Image) -> None:
        picture.save(self.picture_path(f"{index}_{case.name.replace('/', '_')}"))

    def scored_on(self) -> dict[str, str]:
        is_fit = self.set_name.endswith(FIT_SET)
        return {"scored_on": "the training templates: this is fit, not accuracy" if is_fit else "held-out scans"}


class LabelScores(_CaseScores):
    """Dice and HD95. A class or region is averaged over the cases where it is defined, and the headline over those."""

    def score(self, model: Any, batch: list[LabelledScan], indices: Sequence[int]) -> Totals:
        plan = self.task.plan
        cases = []
        for index, case in zip(indices, batch, strict=True):
            truth, classes = case.truth, self.task.segment(model, case.scan, keep_mask=False).classes
            if plan.ignore_id is not None:
                truth, classes = (ids * (case.truth != plan.outputs) for ids in (truth, classes))
            scores = [_scores(truth, classes, members, case.scan) for members in plan.structures.values()]
            cases.append((case.name, *map(list, zip(*scores, strict=True))))
            if index < _PICTURES:
                self.save_picture(case, index, label_picture(case.scan, {"truth": truth, "prediction": classes}))
        return {"cases": cases}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        plan = self.task.plan
        names = list(plan.structures)
        ids = ["+".join(map(str, region)) for region in plan.regions] or plan.label_ids[1:]
        dice, hd95 = (np.array([case[column] for case in totals["cases"]]).T for column in (1, 2))
        class_dice, class_hd95 = (np.array([mean_of_defined(row) for row in scores]) for scores in (dice, hd95))
        one_sided = (np.isnan(hd95) & ~np.isnan(dice)).sum(1)  # in the truth or the prediction only: no distance
        per_class = zip(names, ids, *(c.tolist() for c in (class_dice, class_hd95, one_sided)), strict=True)
        per_case = [(case, *row) for case, *scores in totals["cases"] for row in zip(names, *scores, strict=True)]
        return {
            "dice": mean_of_defined(class_dice),
            "hd95_mm": mean_of_defined(class_hd95),
            **self.scored_on(),
            "per_class": Table(["class", "id", "dice", "hd95_mm", "cases_without_hd95"], list(per_class)),
            "per_case": Table(["case", "class", "dice", "hd95_mm"], per_case),
        }


class ImageScores(_CaseScores):
    """Errors in the target's units, over the whole scan. PSNR takes each target's own range as the peak."""

    COLUMNS = ("mae", "rmse", "psnr_db")

    def score(self, model: Any, batch: list[LabelledScan], indices: Sequence[int]) -> Totals:
        cases = []
        for index, case in zip(indices, batch, strict=True):
            values = self.task.regress(model, case.scan)
            error = np.abs(values - case.truth)
            rmse, peak = float(np.sqrt(np.square(error).mean(dtype=np.float64))), float(np.ptp(case.truth))
            psnr = 20 * float(np.log10(peak / rmse)) if peak and rmse else float("nan")
            cases.append((case.name, float(error.mean(dtype=np.float64)), rmse, psnr))
            if index < _PICTURES:
                self.save_picture(case, index, image_picture(case.scan, {"truth": case.truth, "prediction": values}))
        return {"cases": cases}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        scores = np.array([row for _, *row in totals["cases"]]).T
        means = {name: mean_of_defined(column) for name, column in zip(self.COLUMNS, scores, strict=True)}
        return {**means, **self.scored_on(), "per_case": Table(["case", *self.COLUMNS], totals["cases"])}


def _scores(truth: NDArray[Any], classes: NDArray[Any], members: list[int], scan: Volume) -> tuple[float, float]:
    """Dice and HD95 of one structure, within the box around it."""
    masks = [reduce(np.logical_or, (ids == index for index in members)) for ids in (truth, classes)]
    box = bounding_box(masks[0] | masks[1])
    first, second = (np.ascontiguousarray(mask[box]) for mask in masks)
    return dice_scores(first, second, [1]).item(), hd95_scores(first, second, [1], scan.grid.spacing).item()
