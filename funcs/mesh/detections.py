"""The network's raw output as posed people, for evaluation and inference."""

from dataclasses import dataclass, field

import numpy as np
import torch
from roma import rotmat_to_rotvec

from data.mesh.scenes import People
from models.mesh.body import Body
from models.mesh.boxes import to_corners
from models.mesh.camera import centred_intrinsics, focal_length
from models.mesh.fit import Placed
from models.mesh.keypoints import Keypoints
from models.mesh.network import Prediction
from models.mesh.rotations import six_to_matrix


@dataclass
class Detections:
    """One image's result on the CPU, most confident first. Pixels are those of the resized image."""

    people: People
    confidences: np.ndarray  # (N,)
    boxes: np.ndarray  # (N, 4): left, top, right, bottom
    scale_map: np.ndarray | None = None  # (rows, columns, 2)
    token_centres: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))  # (T, 2)
    token_levels: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # (T,)
    keypoints: list[Keypoints] | None = None  # what each body was fitted to; SAT-HMR has none
    bodiless_boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # likely people, too unclear to fit


def posed(body: Body, placed: Placed, intrinsics: np.ndarray) -> People:
    """Skinned in float32 on the device of `body` and `placed`, and returned on the CPU."""
    with torch.autocast(placed.shapes.device.type, enabled=False):
        vertices, joints = body(placed.rotations, placed.shapes)
        return People(
            poses=rotmat_to_rotvec(placed.rotations).cpu(),
            shapes=placed.shapes.cpu(),
            translations=placed.translations.cpu(),
            intrinsics=torch.tensor(intrinsics, dtype=torch.float32).expand(len(joints), 3, 3),
            kids=torch.zeros(len(joints), dtype=torch.bool),
            joints=(joints + placed.translations[:, None]).cpu(),
            vertices=(vertices + placed.translations[:, None]).cpu(),
        )


def detect(
    prediction: Prediction, image: int, image_size: tuple[int, int], input_size: int, body: Body, threshold: float
) -> Detections:
    """The queries of one image above `threshold`. Only they are skinned."""
    logits, order = prediction.logits[-1, image].sort(descending=True, stable=True)
    confidences = logits.sigmoid()
    kept = order[confidences > threshold]
    shapes, translations = prediction.shapes[-1, image, kept], prediction.translations[-1, image, kept]
    with torch.autocast(shapes.device.type, enabled=False):
        placed = Placed(six_to_matrix(prediction.poses[-1, image, kept]), shapes, translations)
    encoding, present = prediction.encoding, prediction.encoding.present[image]
    corners = to_corners(prediction.boxes[-1, image, kept]).cpu().numpy() * input_size
    return Detections(
        people=posed(body, placed, centred_intrinsics(torch.tensor(image_size), focal_length(input_size)).numpy()),
        confidences=confidences[: len(kept)].cpu().numpy(),
        boxes=corners.clip(0, np.array(image_size[::-1] * 2, np.float32)),
        scale_map=None if encoding.map_logits is None else encoding.map_logits[image].sigmoid().cpu().numpy(),
        token_centres=encoding.centres[image, present].cpu().numpy() * input_size,
        token_levels=encoding.levels[image, present].cpu().numpy(),
    )
