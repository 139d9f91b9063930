"""Straight edges in the background. Those of walls, doors and posts meet in a vanishing point, which is up or down."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.ndimage import minimum_filter

from funcs.mesh.video.optical_flow import directions, people_boxes
from models.mesh.keypoints import Keypoints

EDGE_SIDE = 720  # pixels, to which a frame is shrunk
SHORTEST, MOST_EDGES = 0.03, 400  # of the long side; in one shot
SLANT = np.radians(1.2)  # the standard error of an upright edge's direction


def find_edges(image: Image.Image, people: Sequence[Keypoints], intrinsics: np.ndarray) -> np.ndarray:
    """(N, 2, 3): the directions in camera space of the ends of a grey picture's segments (von Gioi et al., 2012)."""
    import cv2

    shrink = -(-max(image.size) // EDGE_SIDE)
    grey = np.asarray(image.reduce(shrink))
    found = cv2.createLineSegmentDetector().detect(grey)[0]
    ends = np.zeros((0, 2, 2)) if found is None else (found.reshape(-1, 2, 2) + 0.5) * shrink
    boxes, middles = people_boxes(people), ends.mean(1)[:, None]
    on_someone = ((middles > boxes[:, :2]) & (middles < boxes[:, 2:])).all(2).any(1)
    sides = np.abs(ends[:, 0] - ends[:, 1])
    # The picture's own rim, and that of black bars, is upright whatever the camera does.
    x, y = (middles[:, 0] / shrink).astype(int).T
    is_dark = minimum_filter(grey, 9, mode="constant")[y.clip(0, len(grey) - 1), x.clip(0, grey.shape[1] - 1)] < 4
    is_border = is_dark & (sides.min(1) < 0.02 * sides.max(1))
    is_long = np.linalg.norm(sides, axis=1) > SHORTEST * max(image.size)
    return directions(ends[is_long & ~on_someone & ~is_border], intrinsics)


def upright_length(edges: Sequence[np.ndarray], ups: np.ndarray) -> np.ndarray:
    """(C,): for each candidate up (C, 3), the radians of edge that point to it in an average one of the frames."""
    ends = np.concatenate([np.zeros((0, 2, 3)), *edges])
    ends = ends[:: (stride := max(1, -(-len(ends) // MOST_EDGES)))]
    normals, middles = np.cross(ends[:, 0], ends[:, 1]), ends.mean(1)
    lengths = np.linalg.norm(normals, axis=1)
    slants = ups @ normals.T / lengths / np.sqrt((1 - (ups @ middles.T) ** 2).clip(1e-3))
    return np.exp(-0.5 * (slants / SLANT) ** 2) @ lengths * stride / max(1, len(edges))
