"""What a keypoint model would report of a posed body: seen from a random camera, with its usual mistakes."""

from dataclasses import dataclass

import torch
from roma import rotmat_to_rotvec, rotvec_composition, rotvec_to_rotmat
from torch import Tensor
from torch.nn import functional

from funcs.mesh.lifter.pose_augmentation import about, chance, uniform
from models.mesh.body import SHAPES, Body
from models.mesh.keypoints import BODY_JOINTS, COCO_KEYPOINTS, FACE, HIPS, KEYPOINTS, LIMBS, MIRRORED
from models.mesh.rotations import six_to_matrix

_LEGS = [13, 14, 15, 16, 17, 18, 19, 20]
_EXTREMITIES, _THEIR_JOINTS = list(range(COCO_KEYPOINTS, KEYPOINTS)), [15, 16, 15, 16, 9, 10]


@dataclass
class Views:
    rays: Tensor  # the lifter's three arguments
    confidences: Tensor
    depths: Tensor
    rotations: Tensor  # (N, 24, 3, 3): the truth, the root's in camera space


def _face_camera(poses: Tensor, tumbling: float) -> Tensor:
    """Mostly from a level camera a little above; `tumbling` of the people lie, dive or stand on their hands."""
    spread = torch.randn(2, len(poses), device=poses.device)
    camera = (about("z", 5 * spread[0]), about("x", 188 + 13 * spread[1]), about("y", uniform(0, 360, poses)))
    roots = rotvec_composition([*camera, poses[:, 0]])
    anyhow = rotmat_to_rotvec(six_to_matrix(torch.randn(len(poses), 6, device=poses.device)))
    roots = torch.where(chance(tumbling, roots), anyhow, roots)
    return rotvec_to_rotmat(torch.cat([roots[:, None], poses[:, 1:]], 1))


def _confidences(points: Tensor) -> Tensor:
    """(N, 23). Some pictures are hard all over; some are cut off below; some models have only COCO's points."""
    hardness = uniform(0, 1, points, 2)[:, None]
    draws = torch.rand(2, *points.shape[:2], device=points.device)
    confidences = 1 - draws[0] ** (4 - 3.3 * hardness) * (0.5 + 0.5 * hardness)
    confidences[:, _EXTREMITIES] *= confidences[:, _THEIR_JOINTS] * chance(0.8, confidences)
    heights = points[..., 1] - points[:, 5:7, 1].amax(1, keepdim=True)  # metres below the shoulders
    cut_off = chance(0.25, confidences) & (heights > uniform(0.1, 1.3, points)[:, None])
    return confidences * ~cut_off * (draws[1] > 0.2 * hardness)


def _depth_guesses(points: Tensor, centres: Tensor, confidences: Tensor) -> Tensor:
    """(N, 12): tilted, too flat or too deep, and worse along each limb; now and then a limb points the wrong way."""
    relative = points[:, LIMBS] - points[:, HIPS].mean(1, keepdim=True)
    depths = (relative * functional.normalize(centres, dim=-1)[:, None]).sum(-1)
    steps = depths.view(-1, 2, 3, 2).diff(dim=2, prepend=torch.zeros_like(depths[:, :4]).view(-1, 2, 1, 2))
    steps = steps * torch.where(torch.rand_like(steps) < 0.04, -0.5, 1)
    doubt = (0.04 + 0.1 * (1 - confidences[:, LIMBS])).view_as(steps) * uniform(0.5, 1.5, points).view(-1, 1, 1, 1)
    depths = (steps + doubt * torch.randn_like(steps)).cumsum(2).flatten(1) * uniform(0.7, 1.25, points)[:, None]
    depths = depths + (0.13 * torch.randn_like(relative[:, :1, :2]) * relative[..., :2]).sum(-1)
    return (depths - depths[:, 6:8].mean(1, keepdim=True)) * chance(0.7, depths)


def random_views(poses: Tensor, body: Body, tumbling: float) -> Views:
    """`poses` are (N, 24, 3) axis-angle, with y up."""
    rotations, count = _face_camera(poses, tumbling), len(poses)
    points = body.joints(rotations, torch.randn(count, SHAPES, device=poses.device))[:, BODY_JOINTS]
    distances = uniform(0.7, 2.5, poses).exp()
    centres = functional.pad(0.2 * torch.randn(count, 2, device=poses.device), (0, 1), value=1) * distances[:, None]
    confidences = _confidences(points)
    depths = _depth_guesses(points, centres, confidences)

    # Metres across the line of sight. The face's points err together, and so do a foot's or a hand's.
    errors = (0.012 + 0.11 * (1 - confidences[..., None]) ** 2) * torch.randn_like(points[..., :2])
    errors = errors * torch.where(torch.rand_like(errors[..., :1]) < 0.03, 4, 1)
    errors[:, FACE] = 0.25 * errors[:, FACE] + 0.7 * errors[:, :1]
    errors[:, _EXTREMITIES] = 0.4 * errors[:, _EXTREMITIES] + errors[:, _THEIR_JOINTS]
    points = points + centres[:, None] + functional.pad(errors, (0, 1))
    rays = points[..., :2] / points[..., 2:].clamp(min=0.3)
    rays[:, _LEGS] = torch.where(chance(0.02, rays), rays[:, MIRRORED][:, _LEGS], rays[:, _LEGS])
    return Views(rays, confidences, depths, rotations)
