"""Whether a registration can be trusted, judged without labels: a quality figure, and the reasons for doubt."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from funcs.deform.metrics import field_scores
from funcs.deform.registration import Registration
from funcs.deform.settings import InferenceSettings
from funcs.deform.stages.agreement import TYPICAL_SIDE, Agreement, Judge
from funcs.deform.stages.levels import angle_between, bounding_box
from funcs.deform.stages.pose import SIDE, defies_headers, find_pose

# A field can make unrelated images agree a little, and an affine map cannot.
LEAST_QUALITY, LEAST_AFFINE_QUALITY = 0.25, 0.12
LEAST_POSE_QUALITY, CLOSE_RIVAL = 0.27, 0.9
LEAST_OVERLAP = 0.3
MOST_TURN_UNALIGNED = 15  # degrees
MOST_STRETCH = 1.6
MOST_FOLDING = 0.01
MOST_OPPOSED = 0.15
THINNEST_MASK = 4  # voxels

FAILED = "The registration has probably failed:"


class Diagnosis(NamedTuple):
    quality: float
    overlap: float
    warnings: list[str]
    refusal: str | None  # why the result is known to be wrong


def diagnose(result: Registration, wanted: InferenceSettings, searches: bool = True) -> Diagnosis:
    """`searches` allows a search for the pose, a second or two, where the stages had none."""
    pair, field = result.pair, result.stages["final"].field
    judge = Judge(pair, TYPICAL_SIDE)
    agreement = judge(pair, field)
    warnings, refusal = [], None
    if causes := list(_signs_of_failure(result, agreement)):
        warnings.append(f"{FAILED} {'; '.join(causes)}. Check that both images show the same part, or give masks.")
    if not wanted.finds_pose and searches and _needed_a_pose(result):
        refusal = (
            "The images start too far apart for these stages. Begin task.inference.stages with rigid and affine, or "
            "use --config deform/pair."
        )
    masks = [scan.mask for scan in (pair.fixed, pair.moving) if scan.mask is not None]
    if result.pose is not None and any(np.ptp(bounding_box(mask), axis=0).min() < THINNEST_MASK for mask in masks):
        warnings.append(
            f"A mask is under {THINNEST_MASK} voxels thick, so the pose across it is a guess. If the images already "
            "lie alike, leave rigid and affine out of task.inference.stages."
        )
    needs_one_contrast = wanted.uses_network or ("refine" in wanted.stages and wanted.refine.steps)
    if needs_one_contrast and agreement.opposed() > MOST_OPPOSED and _two_contrasts(judge(pair)):
        refusal = (
            "The images seem to differ in contrast, and the network and refinement then invent motion. Use --config "
            "deform/pair."
        )
    if result.pose is not None and defies_headers(pair):
        turn = angle_between(np.eye(3), pair.linear)
        warnings.append(
            f"The moving image was turned by {turn:.0f}°, as that fits far better than the headers' orientation. "
            "A header that is so wrong may have left and right swapped too, which no registration notices."
        )
    return Diagnosis(agreement.quality, agreement.overlap, warnings, refusal)


def _two_contrasts(before_the_field: Agreement) -> bool:
    """Unrelated images are opposed in half their windows too, but their edges do not agree."""
    return before_the_field.opposed() > MOST_OPPOSED and before_the_field.quality > LEAST_QUALITY


def _signs_of_failure(result: Registration, agreement: Agreement) -> Iterator[str]:
    field, pose = result.stages["final"].field, result.pose
    if agreement.quality < (LEAST_QUALITY if field.any() else LEAST_AFFINE_QUALITY):
        yield f"few edges agree (quality {agreement.quality:.2f})"
    if agreement.overlap < LEAST_OVERLAP:
        yield f"only {agreement.overlap:.0%} of the smaller image is covered by the other"
    if pose is not None and not pose.is_convincing:
        if (pose.rival or 0) > CLOSE_RIVAL:
            yield "a quite different pose fits about as well"
        elif pose.agreement.quality < LEAST_POSE_QUALITY:
            yield "no pose makes the images' shapes agree"
    stretches = np.linalg.svd(result.pair.linear, compute_uv=False)
    if max(stretches[0], 1) / min(stretches[-1], 1) > MOST_STRETCH:
        yield f"the affine stage scales by {stretches[-1]:.2f} to {stretches[0]:.2f}"
    if (folding := field_scores(field)["folding"]) > MOST_FOLDING:
        yield f"{folding:.1%} of the field folds"


def _needed_a_pose(result: Registration) -> bool:
    pair, pose = result.pair, find_pose(result.pair)
    if not pose.is_convincing:
        return False
    reached = Judge(pose.pair, SIDE)(pair, result.stages["final"].field)
    return (
        pose.agreement.quality > 1.1 * reached.quality
        or angle_between(np.eye(3), pose.pair.linear) > MOST_TURN_UNALIGNED
    )
