"""The 23 points that a keypoint model finds and the body is fitted to: COCO's 17, then toes, heels and knuckles."""

import re
from dataclasses import dataclass, field

import numpy as np

_PAIRS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle", "toe", "heel", "hand")
NAMES = ("nose", *(f"{side}_{part}" for part in _PAIRS for side in ("left", "right")))
KEYPOINTS = len(NAMES)
COCO_KEYPOINTS = 17
BODY_JOINTS = [24, 26, 25, 28, 27, 16, 17, 18, 19, 20, 21, 1, 2, 4, 5, 7, 8, 29, 32, 31, 34, 22, 23]  # of the body's 45
MIRRORED = [0, *(index + 1 if index % 2 else index - 1 for index in range(1, KEYPOINTS))]
FACE, SHOULDERS, HIPS, LIMBS = slice(0, 5), slice(5, 7), slice(11, 13), slice(5, 17)
KNEES, FEET = [13, 14], [[15, 17, 19], [16, 18, 20]]  # each side's ankle, toe and heel
SOLES = [foot[1:] for foot in FEET]
# For each of the body's 45 joints, the keypoints whose confidence it takes.
_EVIDENCE = [
    *([11, 12], [11], [12], [11, 12], [13], [14], [5, 6, 11, 12], [15], [16], [5, 6], [17], [18], [5, 6], [5], [6]),
    *([0, 3, 4], [5], [6], [7], [8], [9], [10], [21], [22], [0], [2], [1], [4], [3], [17], [17], [19], [18], [18]),
    *([20], *[[21]] * 5, *[[22]] * 5),
]
SURE_SCORE = 0.5  # a person below this score is reported as unsure
SEEN_ANKLE, SEEN_KNEE = 0.42, 0.7  # the evidence that one ankle needs; and that a knee needs, if neither has it
SAME_PERSON = 0.07  # of their size


def joint_confidences(confidences: np.ndarray) -> np.ndarray:
    """The keypoints' (N, 23) as the body's joints' (N, 45)."""
    return np.stack([confidences[:, sources].mean(1) for sources in _EVIDENCE], 1).astype(np.float32)


def to_rays(pixels: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """(..., 2): x/z and y/z."""
    return (pixels - intrinsics[:2, 2]) / intrinsics.diagonal()[:2]


def hidden_legs(confidences: np.ndarray, visibilities: np.ndarray) -> np.ndarray:
    """(..., 23) bool. A keypoint model folds legs that it cannot see into the person's box, with fair confidence."""
    evidence, hidden = np.sqrt(confidences * visibilities), np.zeros(confidences.shape, bool)
    no_feet = evidence[..., [foot[0] for foot in FEET]].max(-1, keepdims=True) < SEEN_ANKLE
    hidden[..., np.ravel(FEET)], hidden[..., KNEES] = no_feet, no_feet & (evidence[..., KNEES] < SEEN_KNEE)
    return hidden


def plain_name(name: str) -> str:
    """`L_Shoulder`, `leftShoulder`, `lshoulder` and `Left shoulder` are all `left_shoulder`."""
    letters = re.sub("[^a-z]", "", name.lower())
    if named := re.fullmatch(rf"(l|r)(?:eft|ight)?({'|'.join(_PAIRS)})", letters):
        return f"{'left' if named[1] == 'l' else 'right'}_{named[2]}"
    return letters


@dataclass
class Silhouette:
    mask: np.ndarray  # (H, W): above 0 inside the person
    to_mask: np.ndarray  # (2, 3): from the image's pixels to the mask's


@dataclass
class Keypoints:
    """One person as a keypoint model sees them."""

    pixels: np.ndarray  # (23, 2)
    confidences: np.ndarray  # (23,) in 0..1; 0 for a point that the model lacks or that is out of frame
    score: float  # in 0..1: how well the model saw the whole person
    depths: np.ndarray | None = None  # (12,): the model's guess of the limb joints' metres beyond the hips
    silhouette: Silhouette | None = None
    crop: np.ndarray | None = None  # (2, 2): the model's own two points that frame the person, for a second look
    visibilities: np.ndarray = field(default_factory=lambda: np.ones(KEYPOINTS))  # its belief that each is not hidden

    @property
    def depths_or_flat(self) -> np.ndarray:
        return np.zeros(LIMBS.stop - LIMBS.start) if self.depths is None else self.depths

    @property
    def is_upright(self) -> bool:
        """Whether the torso is within 45° of the picture's vertical."""
        across, down = self.pixels[HIPS].mean(0) - self.pixels[SHOULDERS].mean(0)
        return bool(down > abs(across))

    @property
    def box(self) -> np.ndarray:
        """Left, top, right and bottom of the points that are in frame."""
        seen = self.pixels[self.confidences > 0] if self.confidences.any() else self.pixels
        return np.concatenate([seen.min(0), seen.max(0)])

    @property
    def size(self) -> float:
        """In pixels; about the person's height when they stand."""
        return max(1.0, 3.2 * float(np.sqrt(self.pixels[:COCO_KEYPOINTS].var(0).sum())))


def are_one_person(seen: Keypoints, pixels: np.ndarray) -> bool:
    """Whether other keypoints (23, 2) lie on `seen`'s head and torso, by either labelling of left and right."""
    core = [0, 3, 4, 5, 6, 7, 8, 11, 12]
    weights = seen.confidences[core] + 0.01
    gaps = (np.linalg.norm(seen.pixels - other, axis=1)[core] for other in (pixels, pixels[MIRRORED]))
    return min(np.average(gap, weights=weights) for gap in gaps) < SAME_PERSON * seen.size
