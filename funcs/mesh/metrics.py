"""Matching detections to true people, and the errors of the AGORA and 3DPW protocols. NumPy; metres and pixels."""

import math
from collections.abc import Mapping

import numpy as np

LEAST_IOU = 0.1
H36M_SCORED = [1, 2, 3, 4, 5, 6, 8, 10, 11, 12, 13, 14, 15, 16]


def overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(N,): intersection over union."""
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared + 1e-9)


def match_people(predicted: np.ndarray, truth: np.ndarray, leaderboard: bool = False) -> list[tuple[int, int]]:
    """Greedy (prediction, truth) pairs, from 24 joints' pixels (N, 24, 2) and (P, 24, 2), nearest first.

    The published tables count every pair of low overlap as a used-up prediction, and so can stop before all true
    pairs are seen. `leaderboard` repeats that.
    """
    if not len(predicted) or not len(truth):
        return []
    distances = np.linalg.norm(predicted[:, None] - truth, ord=2, axis=(-2, -1))
    boxes, true_boxes = (np.hstack([joints.min(1), joints.max(1) + 1]) for joints in (predicted, truth))  # both ends
    matches: dict[int, int] = {}
    low_overlaps = 0
    for flat in distances.argsort(axis=None, kind="stable").tolist():
        if leaderboard and len(matches) + low_overlaps >= len(predicted):
            break
        query, person = divmod(flat, len(truth))
        if not overlaps(boxes[query], true_boxes)[person] >= LEAST_IOU:
            low_overlaps += 1
        elif query not in matches and person not in matches.values():
            matches[query] = person
    return list(matches.items())


def mean_distance(predicted: np.ndarray, truth: np.ndarray) -> float:
    """In millimetres."""
    return 1000 * float(np.linalg.norm(predicted - truth, axis=-1).mean())


def align_similarity(points: np.ndarray, target: np.ndarray) -> np.ndarray:
    """`points` (N, 3) turned, scaled and moved onto `target` by least squares, without reflection (Umeyama, 1991)."""
    centred, centre = points - points.mean(0), target.mean(0)
    left, strengths, right = np.linalg.svd(centred.T @ (target - centre))
    signs = np.array([1, 1, np.sign(np.linalg.det(left @ right))])
    return centred @ (left * signs) @ right * (strengths @ signs) / (centred**2).sum() + centre


def on_hips(points: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """Relative to the midpoint of joints 1 and 2."""
    return points - joints[1:3].mean(0)


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def detection_scores(totals: Mapping[str, float], prefix: str = "") -> dict[str, float]:
    """`prefix` picks the matches and misses of a group of people; false positives belong to no group."""
    matches, misses, false = totals[f"{prefix}matches"], totals[f"{prefix}misses"], totals["false_positives"]
    return {
        "precision": ratio(matches, matches + false),
        "recall": ratio(matches, matches + misses),
        "f1": ratio(2 * matches, 2 * matches + misses + false),
    }
