"""Limbs that were not seen, in their likeliest pose: legs stand and arms hang.

A regressor answers with the mean of every pose that fits, which is a crouch that nobody holds.
"""

import numpy as np
import roma
import torch
from torch import Tensor
from torch.nn import functional

from models.mesh.body import Body
from models.mesh.keypoints import FEET

HIPS, KNEES, ANKLES, COLLARS, SHOULDERS, ELBOWS, WRISTS = ([bone, bone + 1] for bone in (1, 4, 7, 13, 16, 18, 20))
STANDING_KNEE, RELAXED_ELBOW, ARM_SPREAD = 0.05, 0.35, 0.2  # radians
UPRIGHT, LYING = 1.1, 1.5  # radians of the pelvis from the vertical; between them, legs swing into line with it
SEATED = (0.7, 1.1)  # radians of a thigh from the vertical, over which its shin comes to hang


def unseen_bones(confidences: np.ndarray) -> np.ndarray:
    """(N, 23) -> (N, 4, 2) bool: each side's thigh, shin, upper arm and forearm.

    A leg beside one that is seen to its foot is merely behind it, and the lifter's guess is then the better.
    """
    unseen = confidences <= 0
    shins = np.repeat(np.all(unseen[:, FEET], (1, 2))[:, None], 2, 1)
    forearms = unseen[:, 9:11] & unseen[:, 21:23]
    return np.stack([shins & unseen[:, 13:15], shins, forearms & unseen[:, 7:9], forearms], 1)


def elbow_hinges(rest_joints: Tensor) -> tuple[Tensor, Tensor]:
    """The axes (2, 3) about which the elbows bend, and the radians (2,) by which they do at rest."""
    upper, fore = (
        functional.normalize(rest_joints[end] - rest_joints[start], dim=-1)
        for start, end in ((SHOULDERS, ELBOWS), (ELBOWS, WRISTS))
    )
    bends = (upper * fore).sum(-1).clamp(max=1).acos()
    # SMPL's arms are too straight to show their plane, and bend forwards.
    towards = torch.where(bends[:, None] > 0.4, fore, torch.tensor([0.0, 0, 1]))
    return functional.normalize(torch.linalg.cross(upper, towards), dim=-1), bends


def _swing(start: Tensor, end: Tensor) -> Tensor:
    """The least rotations that turn directions `start` to `end`."""
    across = torch.linalg.cross(start, end)
    angles = torch.atan2(across.norm(dim=-1), (start * end).sum(-1))
    return roma.rotvec_to_rotmat(functional.normalize(across, dim=-1) * angles[..., None])


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp(0, 1)


def rested(body: Body, rotations: Tensor, shares: Tensor, down: Tensor) -> Tensor:
    """`rotations` (N, 24, 3, 3), with the bones of `unseen_bones` moved `shares` (N, 4, 2) of the way to rest.

    `down` (N, 3) is gravity in camera space.
    """
    rotations, rest, own_down = rotations.clone(), body.rest_joints, torch.tensor([0.0, -1, 0])

    def move(bones: list[int], part: int, target: Tensor) -> None:
        turns = roma.rotmat_to_rotvec(rotations[:, bones].mT @ target) * shares[:, part, :, None]
        rotations[:, bones] = rotations[:, bones] @ roma.rotvec_to_rotmat(turns)

    gravity = (rotations[:, 0].mT @ down[..., None])[..., 0]  # for the pelvis
    lying = _ramp((gravity @ own_down).clamp(-1, 1).acos(), UPRIGHT, LYING)[:, None]
    gravity = functional.normalize(gravity.lerp(own_down, lying), dim=-1)[:, None]
    together = _swing((rest[ANKLES] - rest[HIPS]) * torch.tensor([1.0, 1, 0]), own_down.expand(2, 3))
    move(HIPS, 0, _swing(own_down.expand_as(gravity), gravity) @ together)
    _, y, z = (rotations[:, HIPS].mT @ gravity[..., None])[..., 0].unbind(-1)
    lifts = torch.atan2(-z, -y).clamp(0, 2)
    move(
        KNEES,
        1,
        roma.rotvec_to_rotmat(functional.pad((lifts * _ramp(lifts, *SEATED))[..., None] + STANDING_KNEE, (0, 2))),
    )
    move(ANKLES, 1, torch.eye(3))

    hinges, bends = elbow_hinges(rest)
    move(COLLARS, 2, torch.eye(3))
    move(
        SHOULDERS, 2, _swing(rest[ELBOWS] - rest[SHOULDERS], torch.tensor([[ARM_SPREAD, -1, 0], [-ARM_SPREAD, -1, 0]]))
    )
    move(ELBOWS, 3, roma.rotvec_to_rotmat(hinges * (RELAXED_ELBOW - bends)[:, None]))
    move(WRISTS, 3, torch.eye(3))
    return rotations
