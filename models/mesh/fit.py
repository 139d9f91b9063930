"""Fitting the body to keypoints: a robust reprojection error, held near a starting pose (after Bogo et al., 2016).

The solver is Levenberg–Marquardt with the skeleton's analytic Jacobian, so a fit takes a few steps and no autograd.
Each step turns every bone about its own axes, moves the body and changes its shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from roma import rotmat_to_rotvec, rotvec_to_rotmat
from torch import Tensor
from torch.nn import functional

from models.mesh.body import BONES, PARENTS, SHAPES, Body
from models.mesh.keypoints import BODY_JOINTS, COCO_KEYPOINTS, FACE, KEYPOINTS, SOLES
from models.mesh.rest_pose import elbow_hinges

STEPS = 6
NEAREST_ROOT = 0.3  # metres
# A keypoint's standard error in metres across the line of sight, at confidences 1 and 0.
SURE_ERROR, UNSURE_ERROR = 0.015, 0.08
OUTLIER = 3.0  # in standard errors
# How far, in radians, each bone is expected to lie from its starting pose: pelvis, hips, spine, knees, spine, ankles,
# spine, toes, neck, collars, head, shoulders, elbows, wrists and knuckles.
_PLAY = [0.2, 0.3, 0.3, 0.1, 0.4, 0.4, 0.1, 0.2, 0.2, 0.1, 0.01, 0.01, 0.15, 0.12, 0.12, 0.15]
_PLAY += [0.35, 0.35, 0.45, 0.45, 0.15, 0.15, 0.01, 0.01]
OFF_HINGE_PLAY, PAST_LIMIT_PLAY = 0.03, 0.03
HINGES, MOST_BEND = [4, 5, 18, 19], 2.7  # knees and elbows
SHAPE_PLAY = (0.2, *[0.6] * (SHAPES - 1))  # the first is mostly height, which a picture confuses with distance


@dataclass
class Placed:
    """N bodies in camera space."""

    rotations: Tensor  # (N, 24, 3, 3)
    shapes: Tensor  # (N, 10)
    translations: Tensor  # (N, 3)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Placed":
        return Placed(self.rotations[chosen], self.shapes[chosen], self.translations[chosen])

    @staticmethod
    def join(parts: Sequence["Placed"]) -> "Placed":
        nobody = Placed(torch.zeros(0, BONES, 3, 3), torch.zeros(0, SHAPES), torch.zeros(0, 3))
        return Placed(*(torch.cat([vars(part)[name] for part in (nobody, *parts)]) for name in vars(nobody)))


class Linearised(NamedTuple):
    """N people's costs around one state. The 85 unknowns are each bone's turn, the shape and a shift."""

    cost: Tensor  # (N,)
    matrix: Tensor  # (N, 85, 85): Gauss–Newton's
    gradient: Tensor  # (N, 85)
    points: Tensor  # (N, 23, 3): the keypoints in camera space
    jacobian: Tensor  # (N, 23, 3, 85): theirs


def standard_errors(confidences: Tensor) -> Tensor:
    errors = SURE_ERROR + (UNSURE_ERROR - SURE_ERROR) * (1 - confidences) ** 2
    errors[:, FACE] *= 1.5  # five points that err together
    errors[:, COCO_KEYPOINTS:] *= 2
    return errors.masked_fill(confidences <= 0, torch.inf)


def place(points: Tensor, rays: Tensor, weights: Tensor) -> Tensor:
    """The translations (N, 3) that put `points` (N, K, 3) on `rays` (N, K, 2), by matching centres and spreads."""
    weights = (weights / weights.sum(1, keepdim=True))[..., None]
    centre, ray = (weights * points).sum(1, keepdim=True), (weights * rays).sum(1, keepdim=True)
    offsets = points - centre
    sizes = [(weights * part**2).sum((1, 2)).sqrt() for part in (offsets[..., :2] - ray * offsets[..., 2:], rays - ray)]
    depths = (sizes[0] / sizes[1].clamp(min=1e-5)).clamp(min=2 * NEAREST_ROOT)
    return functional.pad(ray[:, 0], (0, 1), value=1) * depths[:, None] - centre[:, 0]


class Fitter:
    """Works on the CPU, where its small matrices are quickest."""

    def __init__(self, body: Body, play: float = 1) -> None:
        """`play` scales how far bones may stray from their start."""
        self.body = body
        ancestry = torch.eye(BONES)
        for bone in range(1, BONES):
            ancestry[bone] += ancestry[PARENTS[bone]]
        # For the Jacobian, a landmark vertex rides on the bone that weighs most on it.
        carriers = torch.cat([torch.arange(BONES), body.weights[body.landmarks].argmax(1)])[BODY_JOINTS]
        self._moves = ancestry[carriers]  # (23, 24): does turning the bone move the keypoint?
        directions = torch.cat([body.joint_directions, body.shape_directions[:, body.landmarks]], 1)[:, BODY_JOINTS]
        self._carriers, self._riding = carriers, directions - body.joint_directions[:, carriers]
        self._growth = body.joint_directions - body.joint_directions[:, [0, *PARENTS[1:]]]  # of each bone's offset

        lowest = body.template[body.landmarks[torch.tensor(BODY_JOINTS)[SOLES[0]] - BONES], 1].min()
        self.sole_height = float(lowest - body.template[:, 1].min())  # of toe and heel, when a foot is on the floor

        elbows, bends = elbow_hinges(body.rest_joints)
        self._hinges = torch.cat([torch.tensor([[1.0, 0, 0]] * 2), elbows])
        self._rest_bends = torch.cat([torch.zeros(2), bends])
        stiffness = torch.eye(3) / (play * torch.tensor(_PLAY))[:, None, None] ** 2
        stiffness[HINGES] += (torch.eye(3) - self._hinges[:, :, None] * self._hinges[:, None]) / OFF_HINGE_PLAY**2
        self._stiffness = torch.block_diag(*stiffness, torch.diag(torch.tensor(SHAPE_PLAY) ** -2), torch.zeros(3, 3))

    def _jacobian(self, state: Placed, points: Tensor) -> Tensor:
        """(N, 23, 3, 72 + 10 + 3): how the untranslated keypoints move with each bone's turn, the shape and a shift."""
        turns, joints = self.body.skeleton(state.rotations, state.shapes)
        arms = (points[:, :, None] - joints[:, None]) * self._moves[..., None]  # (N, 23, 24, 3)
        by_turn = torch.linalg.cross(turns.mT[:, None], arms[:, :, :, None]).flatten(2, 3).mT
        grown = torch.einsum("nbij,sbj->nbis", turns[:, [0, *PARENTS[1:]]], self._growth)
        by_shape = torch.einsum("kb,nbis->nkis", self._moves, grown)
        by_shape = by_shape + torch.einsum("nkij,skj->nkis", turns[:, self._carriers], self._riding)
        return torch.cat([by_turn, by_shape, torch.eye(3).expand(len(points), KEYPOINTS, 3, 3)], -1)

    def _overbend(self, rotations: Tensor) -> Tensor:
        """(N, 4): the radians by which knees and elbows are bent backwards (below 0) or too far."""
        bends = (rotmat_to_rotvec(rotations[:, HINGES]) * self._hinges).sum(-1) + self._rest_bends
        return bends - bends.clamp(0, MOST_BEND)

    def linearise(self, state: Placed, start: Placed, rays: Tensor, errors: Tensor) -> Linearised:
        points = self.body.joints(state.rotations, state.shapes)[:, BODY_JOINTS]
        seen = points + state.translations[:, None]
        depths = seen[..., 2:].clamp(min=0.05)
        projected, units = seen[..., :2] / depths, (start.translations[:, 2:] / errors)[..., None]
        misses = (projected - rays) * units
        moved = self._jacobian(state, points)
        slopes = (moved[:, :, :2] - projected[..., None] * moved[:, :, 2:]) * (units / depths)[..., None]
        excess = 1 + misses.square().sum(-1) / OUTLIER**2  # Cauchy's loss, by reweighting
        weighted = (slopes / excess[..., None, None]).flatten(1, 2).mT

        turned = rotmat_to_rotvec(start.rotations.mT @ state.rotations).flatten(1)
        strayed = functional.pad(torch.cat([turned, state.shapes - start.shapes], 1), (0, 3))
        pull = strayed @ self._stiffness
        over = self._overbend(state.rotations) / PAST_LIMIT_PLAY
        limits = torch.zeros(len(rays), len(HINGES), BONES, 3)
        limits[:, range(len(HINGES)), HINGES] = (over != 0)[..., None] * self._hinges / PAST_LIMIT_PLAY
        limits = functional.pad(limits.flatten(2), (0, SHAPES + 3))

        cost = OUTLIER**2 * excess.log().sum(1) + (strayed * pull).sum(1) + over.square().sum(1)
        matrix = weighted @ slopes.flatten(1, 2) + self._stiffness + limits.mT @ limits
        gradient = (weighted @ misses.flatten(1)[..., None] + limits.mT @ over[..., None])[..., 0] + pull
        return Linearised(cost, matrix, gradient, seen, moved)

    def __call__(self, rotations: Tensor, rays: Tensor, confidences: Tensor, shapes: Tensor | None = None) -> Placed:
        """From the lifter's `rotations` and its first two arguments. `shapes`, when given, are kept."""
        errors, count = standard_errors(confidences), len(rays)
        first_shapes = torch.zeros(count, SHAPES) if shapes is None else shapes
        points = self.body.joints(rotations, first_shapes)[:, BODY_JOINTS]
        state = start = Placed(rotations, first_shapes, place(points, rays, 1 / errors))
        held = torch.zeros(3 * BONES + SHAPES + 3)
        held[3 * BONES : -3] = 0 if shapes is None else 1e12
        damping, terms = torch.full((count, 1), 10.0), self.linearise(state, start, rays, errors)
        for _ in range(STEPS):
            step = -torch.linalg.solve(terms.matrix + torch.diag_embed(damping + held), terms.gradient)
            turns, growth, shift = step.split([3 * BONES, SHAPES, 3], 1)
            trial = Placed(
                state.rotations @ rotvec_to_rotmat(turns.view(count, BONES, 3)),
                state.shapes + growth if shapes is None else shapes,
                state.translations + shift,
            )
            trial_terms = self.linearise(trial, start, rays, errors)
            better = (trial_terms.cost < terms.cost) & (trial.translations[:, 2] > NEAREST_ROOT)
            state = Placed(*(_choose(better, vars(trial)[name], old) for name, old in vars(state).items()))
            terms = Linearised(*(_choose(better, new, old) for new, old in zip(trial_terms, terms, strict=True)))
            damping = damping * torch.where(better, 0.3, 10)[:, None]
        return state


def _choose(which: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(which.view(-1, *[1] * (first.ndim - 1)), first, second)
