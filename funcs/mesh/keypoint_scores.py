"""Either route's projected bodies against 2D keypoints in COCO's format: PCK, OKS average precision, and ghosts."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

from data.mesh.coco import LabelledPhoto
from engines import EvalFunc, Metrics, Table, Totals
from funcs.mesh.detections import Detections
from funcs.mesh.inference import Photo
from funcs.mesh.metrics import ratio
from funcs.mesh.pictures import draw_overlay
from models.mesh.keypoints import BODY_JOINTS, COCO_KEYPOINTS, LIMBS, NAMES

TOLERANCE = 0.1  # of the long side of the labelled box
FEWEST_KEYPOINTS = 8
_LIMB_JOINTS = LIMBS.stop - LIMBS.start


class PeopleFinder(Protocol):
    settings: Any  # with `scoring.pictures`
    faces: np.ndarray

    def find_people(self, model: Any, images: Sequence[Image.Image]) -> Sequence[tuple[Photo, Detections]]: ...


def correct_joints(pixels: np.ndarray, people: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Which limb joints (P, 12) of the labelled `people` are right, and which are labelled.

    Predictions (N, 17, 2) are matched one to one, by least mean distance. Every joint of a missed person is wrong.
    """
    truth = np.array([person["keypoints"] for person in people]).reshape(-1, COCO_KEYPOINTS, 3)[:, LIMBS]
    labelled, reach = truth[..., 2] > 0, TOLERANCE * np.array([max(*person["bbox"][2:], 1) for person in people])
    distances = np.linalg.norm(pixels[:, None, LIMBS] - truth[..., :2], axis=-1) / reach[:, None]
    costs = (distances.clip(max=10) * labelled).sum(-1) / labelled.sum(1).clip(1)
    (found, matched), right = linear_sum_assignment(costs), np.zeros_like(labelled)
    right[matched] = distances[found, matched] <= 1
    return right & labelled, labelled


def average_precisions(photos: Sequence[Mapping[str, list[dict[str, Any]]]]) -> dict[str, float]:
    """By COCO's own code. Each photo has the annotations `truth` and `found`."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def collected(side: str) -> Any:
        entries = [entry | {"image_id": number} for number, photo in enumerate(photos) for entry in photo[side]]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in range(len(photos))],
            "categories": [{"id": 1}],
            "annotations": [entry | {"id": number, "category_id": 1} for number, entry in enumerate(entries, 1)],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(collected("truth"), collected("found"), "keypoints")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    places = {"oks_ap": 0, "oks_ap50": 1, "oks_ap75": 2, "oks_ar": 5}
    return {name: float(scorer.stats[place]) if scorer.stats[place] >= 0 else np.nan for name, place in places.items()}


class KeypointScores(EvalFunc[PeopleFinder]):
    def score(self, model: Any, batch: Sequence[LabelledPhoto], indices: Sequence[int]) -> Totals:
        totals: dict[str, Any] = {name: np.zeros(_LIMB_JOINTS, int) for name in ("right", "labelled")}
        totals |= {"people": 0, "empty_photos": 0, "ghosts": 0, "photos": []}
        results = self.task.find_people(model, [sample.image for sample in batch])
        for index, sample, (photo, found) in zip(indices, batch, results, strict=True):
            pixels = found.people.joint_pixels()[:, BODY_JOINTS[:COCO_KEYPOINTS]].numpy() * photo.stretch
            counted = [one for one in sample.people if one["num_keypoints"] >= FEWEST_KEYPOINTS and not one["iscrowd"]]
            right, labelled = correct_joints(pixels, counted)
            totals["right"] += right.sum(0)
            totals["labelled"] += labelled.sum(0)
            totals["people"] += len(counted)
            totals["empty_photos"] += not sample.people
            totals["ghosts"] += 0 if sample.people else len(pixels)
            entries = [
                {"keypoints": np.c_[points, np.ones(len(points))].ravel().tolist(), "score": score}
                | {"area": float(np.ptp(points, axis=0).prod())}
                for points, score in zip(pixels, found.confidences.tolist(), strict=True)
            ]
            totals["photos"].append({"truth": sample.people, "found": entries})
            if index < self.task.settings.scoring.pictures:
                path = self.picture_path(f"{index:05d}_{Path(sample.name).stem}")
                draw_overlay(photo.image, found, self.task.faces).save(path, compress_level=1)
        return totals

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        right, labelled = totals["right"].tolist(), totals["labelled"].tolist()
        rows = [
            [name, ratio(part, whole), whole] for name, part, whole in zip(NAMES[LIMBS], right, labelled, strict=True)
        ]
        return {
            "pck": ratio(sum(right), sum(labelled)),
            **average_precisions(totals["photos"]),
            **{name: int(totals[name]) for name in ("people", "ghosts", "empty_photos")},
            "by_joint": Table(["joint", "pck", "labelled"], rows),
        }
