"""Widening a narrow set of captured poses: mirrored, recombined, seated, bent over, with arms and legs anywhere.

Poses are (N, 24, 3) axis-angle with y up. Limbs are drawn for the left side, and mirrored for the right.
"""

import math

import torch
from roma import rotvec_composition
from torch import Tensor
from torch.nn import functional

from models.mesh.body import BONES, MIRRORED_JOINTS

LEFT_LEG, LEFT_ARM = [1, 4], [13, 16, 18]  # hip and knee; collar, shoulder and elbow
SPINE, NECK, HEAD, ARMS = [3, 6, 9], 12, 15, [13, 14, *range(16, BONES)]


def uniform(low: float, high: float, like: Tensor, skew: float = 1) -> Tensor:
    """(N,), for the N rows of `like`. A `skew` above 1 favours `low`."""
    return low + (high - low) * torch.rand(len(like), device=like.device) ** skew


def chance(share: float, like: Tensor) -> Tensor:
    """A random `share` of the rows of `like`, as a mask that broadcasts against it."""
    return (uniform(0, 1, like) < share).view(-1, *[1] * (like.ndim - 1))


def about(axis: str, degrees: Tensor) -> Tensor:
    """(N, 3) axis-angle."""
    before = "xyz".index(axis)
    return functional.pad(degrees.deg2rad()[:, None], (before, 2 - before))


def _reflect(turns: Tensor) -> Tensor:
    return torch.cat([turns[..., :1], -turns[..., 1:]], -1)


def _leg(like: Tensor, seated: Tensor) -> Tensor:
    lift = torch.where(seated, uniform(55, 125, like), uniform(-35, 130, like, 1.5))
    spread = torch.where(seated, uniform(-12, 40, like, 2), uniform(-10, 70, like, 2.5))
    bend = torch.where(seated, uniform(150, 10, like, 1.2), uniform(0, 145, like, 1.7))
    hip = rotvec_composition([about("x", -lift), about("z", spread), about("y", uniform(-20, 25, like) + 0.6 * spread)])
    return torch.stack([hip, about("x", bend)], 1)


def _arm(like: Tensor, rest_joints: Tensor) -> Tensor:
    upper, fore = functional.normalize(rest_joints[[18, 20]] - rest_joints[[16, 18]], dim=-1)
    hinge = functional.normalize(torch.linalg.cross(upper, fore), dim=0)
    # Raised from hanging, in a plane between 50° behind the side and 125° before it.
    raised, plane = uniform(5, 175, like, 1.4), uniform(-50, 125, like)
    plane = torch.where(raised > 100, plane.abs(), plane)
    hang = about("z", -(math.pi / 2 + torch.atan2(upper[1], upper[0])).rad2deg().expand(len(like)))
    twist = uniform(-75, 35, like) + 0.5 * raised * plane.deg2rad().cos().clamp(min=0)
    swing = raised.deg2rad()[:, None] * torch.stack([-plane.deg2rad().sin(), 0 * plane, plane.deg2rad().cos()], -1)
    collar = about("z", 0.25 * (raised - 60).clamp(min=0))
    elbow = (uniform(0, 150, like, 1.3).deg2rad() - (upper @ fore).acos())[:, None] * hinge
    return torch.stack([collar, rotvec_composition([-collar, swing, about("y", twist), hang]), elbow], 1)


def _set_pair(poses: Tensor, bones: list[int], left: Tensor, right: Tensor, on_left: Tensor, on_right: Tensor) -> None:
    twins = [MIRRORED_JOINTS[bone] for bone in bones]
    right = torch.where(chance(0.4, poses), left + 0.25 * (right - left), right)  # both sides often do the same
    poses[:, bones] = torch.where(on_left, left, poses[:, bones])
    poses[:, twins] = torch.where(on_right, _reflect(right), poses[:, twins])


def widen(poses: Tensor, others: Tensor, rest_joints: Tensor, share: float) -> Tensor:
    """`share` of the poses get invented parts, or the arms of `others`; half of all are mirrored."""
    poses, varied = poses.clone(), chance(share, poses)
    poses[:, ARMS] = torch.where(varied & chance(0.3, poses), others[:, ARMS], poses[:, ARMS])

    new_arms = varied & chance(0.6, poses)
    arms = (_arm(poses, rest_joints), _arm(poses, rest_joints))
    _set_pair(poses, LEFT_ARM, *arms, new_arms, new_arms & chance(0.75, poses))
    new_legs, seated = varied & chance(0.5, poses), chance(0.5, poses)
    legs = (_leg(poses, seated.flatten()), _leg(poses, seated.flatten()))
    _set_pair(poses, LEFT_LEG, *legs, new_legs, new_legs & (seated | chance(0.6, poses)))

    # Bending over turns the pelvis, and the hips take it back, so that the legs stay where they were.
    lean = about("x", uniform(-15, 75, poses, 2) * (varied & ~(new_legs & seated) & chance(0.25, poses)).flatten())
    poses[:, 0], poses[:, 1], poses[:, 2] = (
        rotvec_composition([poses[:, 0], lean]),
        *(rotvec_composition([-lean, poses[:, n]]) for n in (1, 2)),
    )
    noise = torch.randn_like(poses) * varied
    poses[:, SPINE] += 0.11 * noise[:, SPINE[:1]]
    poses[:, [NECK, HEAD]] += noise[:, [NECK]] * torch.tensor([0.15, 0.25, 0.08]).to(poses)
    poses[:, [7, 8]] += 0.2 * noise[:, [7, 8]].abs() * torch.tensor([1, 0, 0]).to(poses)  # pointed feet
    return torch.where(chance(0.5, poses), _reflect(poses[:, list(MIRRORED_JOINTS[:BONES])]), poses)
