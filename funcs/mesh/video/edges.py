"""Straight edges in the background. Those of walls, doors and posts meet in a vanishing point, which is up or down."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from funcs.mesh.video.optical_flow import directions, people_boxes
from models.mesh.keypoints import Keypoints

EDGE_SIDE = 720  # pixels, to which a frame is shrunk
SHORTEST, MOST_EDGES = 0.03, 400  # of the long side; in one shot
SLANT = np.radians(1.2)  # the standard error of an upright edge's direction


def find_edges(image: Image.Image, people: Sequence[Keypoints], intrinsics: np.ndarray) -> np.ndarray:
    """(N, 2, 3): the directions in camera space of the ends of a grey picture's segments (von Gioi et al., 2012)."""
    import cv2

    shrink = -(-max(image.size) // EDGE_SIDE)
    found = cv2.createLineSegmentDetector().detect(np.asarray(image.reduce(shrink)))[0]
    ends = np.zeros((0, 2, 2)) if found is None else (found.reshape(-1, 2, 2) + 0.5) * shrink
    boxes, middles = people_boxes(people), ends.mean(1)[:, None]
    on_someone = ((middles > boxes[:, :2]) & (middles < boxes[:, 2:])).all(2).any(1)
    # The borders of a letterboxed or rotated picture are upright whatever the camera does.
    is_border = np.abs(ends[:, 0] - ends[:, 1]).min(1) < 0.02 * shrink
    is_long = np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1) > SHORTEST * max(image.size)
    return directions(ends[is_long & ~on_someone & ~is_border], intrinsics)


def upright_length(edges: Sequence[np.ndarray], ups: np.ndarray) -> np.ndarray:
    """(C,): for each candidate up (C, 3), the radians of edge that point to it in an average one of the frames."""
    ends = np.concatenate([np.zeros((0, 2, 3)), *edges])
    ends = ends[:: (stride := max(1, -(-len(ends) // MOST_EDGES)))]
    normals, middles = np.cross(ends[:, 0], ends[:, 1]), ends.mean(1)
    lengths = np.linalg.norm(normals, axis=1)
    slants = ups @ normals.T / lengths / np.sqrt((1 - (ups @ middles.T) ** 2).clip(1e-3))
    return np.exp(-0.5 * (slants / SLANT) ** 2) @ lengths * stride / max(1, len(edges))
