"""From one person's 2D keypoints to the body's pose, with a residual MLP (after Martinez et al., ICCV 2017)."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Ge
from torch import Tensor, nn
from torch.nn import functional

from models.mesh.body import BONES
from models.mesh.keypoints import FACE, HIPS, KEYPOINTS, LIMBS, SHOULDERS
from models.mesh.rotations import matrix_to_six, six_to_matrix

FACE_ZOOM = 4  # the face's points lie close together, yet say where the head and often the body turn


@dataclass
class LifterSizes:
    width: Annotated[int, Ge(1)] = 512
    blocks: Annotated[int, Ge(1)] = 2


def _mean(points: Tensor, weights: Tensor) -> Tensor:
    return (points * weights[..., None]).sum(1) / (weights.sum(1, keepdim=True) + 1e-6)


def _look_at(rays: Tensor) -> Tensor:
    """(N, 3) -> (N, 3, 3): the rotation to a level camera that looks along each ray."""
    forward = functional.normalize(rays, dim=-1)
    right = functional.normalize(torch.stack([forward[:, 2], torch.zeros_like(rays[:, 0]), -forward[:, 0]], -1), dim=-1)
    return torch.stack([right, torch.linalg.cross(forward, right), forward], 1)


def _down(points: Tensor, weights: Tensor) -> Tensor:
    """(N, 2): the unit direction from head to hips in the picture, as far as they are seen; else the picture's own."""
    face, shoulders, hips = (_mean(points[:, part], weights[:, part]) for part in (FACE, SHOULDERS, HIPS))
    seen = [weights[:, part].amax(1, keepdim=True) for part in (FACE, SHOULDERS, HIPS)]
    down = seen[1] * (seen[2] * (hips - shoulders) + 0.3 * seen[0] * (shoulders - face))
    return functional.normalize(down + functional.pad(torch.full_like(seen[0], 0.05), (1, 0)), dim=-1)


class Lifter(nn.Module):
    """The network sees every person centred, upright and of one size, and is told by how much they were turned."""

    def __init__(self, sizes: LifterSizes) -> None:
        super().__init__()
        width, depths = sizes.width, LIMBS.stop - LIMBS.start
        self.entry = nn.Linear(3 * KEYPOINTS + 2 * FACE.stop + depths + 3, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            for _ in range(sizes.blocks)
        )
        self.norm, self.exit = nn.LayerNorm(width), nn.Linear(width, 6 * BONES)
        with torch.no_grad():
            self.exit.weight.mul_(0.1)
            self.exit.bias.copy_(matrix_to_six(torch.eye(3)).repeat(BONES))

    def forward(self, rays: Tensor, confidences: Tensor, depths: Tensor) -> Tensor:
        """Rotations (N, 24, 3, 3), the root's in camera space.

        `rays` (N, 23, 2) are x/z and y/z, and `confidences` (N, 23) are 0 where a point is missing. `depths` (N, 12)
        are a rough guess of the limb joints' metres beyond the hips, or all 0 when there is none.
        """
        with torch.autocast(rays.device.type, enabled=False):
            rays = functional.pad(rays, (0, 1), value=1)
            view = _look_at(functional.pad(_mean(rays[..., :2], confidences), (0, 1), value=1))
            turned = rays @ view.mT
            points = turned[..., :2] / turned[..., 2:].clamp(min=0.1)
            points = points / (_mean(points.square(), confidences).sum(-1).sqrt()[:, None, None] + 1e-6)
            sine, cosine = (down := _down(points, confidences)).unbind(-1)
            zero = torch.zeros_like(sine)
            roll = torch.stack([cosine, -sine, zero, sine, cosine, zero, zero, zero, zero + 1], -1).view(-1, 3, 3)
            present = (confidences > 0)[..., None]
            points = (points @ roll[:, :2, :2].mT).clamp(-6, 6) * present
            face = (points[:, FACE] - _mean(points[:, FACE], confidences[:, FACE])[:, None]) * present[:, FACE]
        has_depths = (depths != 0).any(1, keepdim=True)
        parts = [points.flatten(1), confidences, FACE_ZOOM * face.flatten(1), 3 * depths, has_depths, down]
        features = self.entry(torch.cat(parts, 1))
        for block in self.blocks:
            features = features + block(features)
        six = self.exit(self.norm(features)).float()
        with torch.autocast(rays.device.type, enabled=False):
            rotations = six_to_matrix(six.unflatten(1, (BONES, 6)))
            return torch.cat([((roll @ view).mT @ rotations[:, 0])[:, None], rotations[:, 1:]], 1)
