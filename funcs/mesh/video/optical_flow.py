"""How the camera turns and the feet move, from the pixels themselves (Lucas and Kanade, 1981; Shi and Tomasi, 1994).

Keypoints jitter by centimetres on a person who stands still, where optical flow errs by a millimetre.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from models.mesh.keypoints import FEET, KEYPOINTS, Keypoints, to_rays

BACKGROUND_SIDE = 480  # pixels, to which a frame is shrunk for its background
MOST_CORNERS, FEWEST_CORNERS = 150, 12
MOST_CHANGE = 14  # grey levels: a patch that differs by more is not the same patch
MOST_SHIFT, LEAST_KEPT = 0.04, 0.6  # of the long side, and of the corners; past either, a new key frame is taken
MARGIN, FOOT_PATCH = 0.15, 0.05  # of a person's size


def directions(pixels: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """(..., 2) -> (..., 3): unit vectors in camera space."""
    rays = to_rays(pixels, intrinsics)
    rays = np.concatenate([rays, np.ones_like(rays[..., :1])], -1)
    return rays / np.linalg.norm(rays, axis=-1, keepdims=True)


def people_boxes(people: Sequence[Keypoints]) -> np.ndarray:
    """(N, 4), with room for heads and clothes."""
    return np.reshape([seen.box + MARGIN * seen.size * np.array([-1, -1, 1, 1]) for seen in people], (-1, 4))


def _follow(source: np.ndarray, target: np.ndarray, pixels: np.ndarray, guess: np.ndarray, patch: int) -> np.ndarray:
    """Where `pixels` (N, 2) of one grey picture are in another; NaN for those that are lost."""
    import cv2

    start, guess = (np.array(points - 0.5, np.float32) for points in (pixels, guess))  # OpenCV's centres are whole
    found, tracked, changes = cv2.calcOpticalFlowPyrLK(
        source, target, start, guess, winSize=(patch, patch), maxLevel=3, flags=cv2.OPTFLOW_USE_INITIAL_FLOW
    )
    return np.where(((tracked > 0) & (changes < MOST_CHANGE)).reshape(-1, 1), found + 0.5, np.nan)


def earlier_feet(previous: np.ndarray, grey: np.ndarray, seen: Keypoints) -> np.ndarray:
    """(23, 2): where the patches around the feet's keypoints were in the `previous` frame; NaN for the rest."""
    earlier, feet = np.full((KEYPOINTS, 2), np.nan), np.ravel(FEET)
    if len(feet := feet[seen.confidences[feet] > 0]):
        pixels = seen.pixels[feet]
        earlier[feet] = _follow(grey, previous, pixels, pixels, int(np.clip(FOOT_PATCH * seen.size, 9, 41)))
    return earlier


class CameraTracker:
    """The camera's rotation, from corners in the background. It is taken neither to travel nor to zoom.

    Corners are followed from a key frame and not from the last one, so that a still camera does not drift.
    """

    def __init__(self, intrinsics: np.ndarray) -> None:
        self.intrinsics = intrinsics
        self.rotations: list[np.ndarray] = []  # from each frame's camera space to the first's
        self.breaks: list[int] = []  # the frames in which the background was lost, as at a cut
        self._key: tuple[np.ndarray, np.ndarray] = (np.zeros((0, 0), np.uint8), np.eye(3))
        self._corners: np.ndarray = np.zeros((0, 2))  # in the key frame
        self._places: np.ndarray = self._corners  # in the last
        self._wanted = 0.0

    def update(self, image: Image.Image, people: Sequence[Keypoints]) -> None:
        import cv2

        shrink = -(-max(image.size) // BACKGROUND_SIDE)
        grey = np.asarray(image.reduce(shrink))
        free = np.ones(grey.shape, np.uint8)
        for left, top, right, bottom in (people_boxes(people) / shrink).clip(0, 1e4).astype(int):
            free[top:bottom, left:right] = 0

        rotation = self.rotations[-1] if self.rotations else np.eye(3)
        if len(self._corners) >= FEWEST_CORNERS:
            self._follow_corners(grey, free)
            if len(self._corners) >= FEWEST_CORNERS // 2:
                before, now = (directions(shrink * pixels, self.intrinsics) for pixels in (self._corners, self._places))
                rotation = self._key[1] @ Rotation.align_vectors(before, now)[0].as_matrix()
            else:
                self.breaks.append(len(self.rotations))
        self.rotations.append(rotation)

        shifts = np.linalg.norm(self._places - self._corners, axis=1)
        if len(shifts) < max(FEWEST_CORNERS, self._wanted) or np.median(shifts) > MOST_SHIFT * max(grey.shape):
            corners = cv2.goodFeaturesToTrack(grey, MOST_CORNERS, 0.01, max(grey.shape) / 40, mask=free)
            self._corners = self._places = np.reshape([] if corners is None else corners, (-1, 2)) + 0.5
            self._key, self._wanted = (grey, rotation), LEAST_KEPT * len(self._corners)

    def _follow_corners(self, grey: np.ndarray, free: np.ndarray) -> None:
        """Keeps those that are found outside every person, and that move as most do."""
        import cv2

        places = _follow(self._key[0], grey, self._corners, self._places, 15)
        kept = np.flatnonzero(((places >= 0) & (places < grey.shape[::-1])).all(1))
        kept = kept[free[places[kept, 1].astype(int), places[kept, 0].astype(int)] > 0]
        if len(kept) >= FEWEST_CORNERS // 2:
            # A homography fits a turning camera whatever its true focal length.
            kept = kept[cv2.findHomography(self._corners[kept], places[kept], cv2.RANSAC, 0.7)[1].ravel() > 0]
        self._corners, self._places = self._corners[kept], places[kept]
