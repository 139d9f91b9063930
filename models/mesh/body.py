"""A body posed by linear blend skinning, on the skeleton of SMPL (Loper et al., SIGGRAPH Asia 2015).

At rest, y is up, the body faces +z and its left is +x; a half turn about x stands it upright before a camera.
"""

import torch
from torch import Tensor, nn

from models.devices import constant

PARENTS = (-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21)
BONES = len(PARENTS)
BONE_NAMES = (
    *("pelvis", "left_hip", "right_hip", "spine1", "left_knee", "right_knee", "spine2", "left_ankle", "right_ankle"),
    *("spine3", "left_foot", "right_foot", "neck", "left_collar", "right_collar", "head", "left_shoulder"),
    *("right_shoulder", "left_elbow", "right_elbow", "left_wrist", "right_wrist", "left_hand", "right_hand"),
)
SHAPES = 10
# The 45 joints are the bones' 24, then vertices: nose, right and left eye, right and left ear; big toe, small toe and
# heel (left, then right); fingertips from the thumb (left, then right).
JOINTS = 45
MIRRORED_JOINTS = (
    *(0, 2, 1, 3, 5, 4, 6, 8, 7, 9, 11, 10, 12, 14, 13, 15, 17, 16, 19, 18, 21, 20, 23, 22),
    *(24, 26, 25, 28, 27, 32, 33, 34, 29, 30, 31, 40, 41, 42, 43, 44, 35, 36, 37, 38, 39),
)
# Bones at one depth of the tree are adjacent, so the chain takes 8 batched steps and not 23.
_GENERATIONS = ((0, 1), (1, 4), (4, 7), (7, 10), (10, 15), (15, 18), (18, 20), (20, 22), (22, 24))


class Body(nn.Module):
    """Its arrays stay out of `state_dict`, because SMPL's licence forbids passing them on."""

    template: Tensor  # (V, 3), metres
    shape_directions: Tensor  # (10, V, 3)
    rest_joints: Tensor  # (24, 3)
    joint_directions: Tensor  # (10, 24, 3)
    weights: Tensor  # (V, 24)
    faces: Tensor  # (F, 3), anticlockwise from outside
    landmarks: Tensor  # (21,) vertex indices
    pose_directions: Tensor | None  # (207, V, 3)

    def __init__(self, pose_directions: Tensor | None = None, **arrays: Tensor) -> None:
        super().__init__()
        for name, array in {**arrays, "pose_directions": pose_directions}.items():
            self.register_buffer(name, array, persistent=False)

    def forward(self, rotations: Tensor, shapes: Tensor) -> tuple[Tensor, Tensor]:
        """Rotations (N, 24, 3, 3) and shapes (N, 10) -> vertices (N, V, 3) and joints (N, 45, 3), untranslated."""
        vertices, joints = self._skin(rotations, shapes, slice(None))
        return vertices, torch.cat([joints, vertices[:, self.landmarks]], 1)

    def joints(self, rotations: Tensor, shapes: Tensor) -> Tensor:
        """The same 45 joints, skinning only the 21 vertices among them."""
        landmarks, joints = self._skin(rotations, shapes, self.landmarks)
        return torch.cat([joints, landmarks], 1)

    def shaped_joints(self, shapes: Tensor) -> Tensor:
        """(N, 24, 3) at rest."""
        return self.rest_joints + torch.tensordot(shapes, self.joint_directions, 1)

    def skeleton(self, rotations: Tensor, shapes: Tensor) -> tuple[Tensor, Tensor]:
        """Each bone's whole rotation (N, 24, 3, 3) and posed joint (N, 24, 3)."""
        rest = self.shaped_joints(shapes)
        offsets = torch.cat([rest[:, :1], rest[:, 1:] - rest[:, constant(PARENTS[1:], rest.device)]], 1)
        local = torch.cat([rotations, offsets[..., None]], -1)  # (N, 24, 3, 4)
        parts = local.split([stop - start for start, stop in _GENERATIONS], 1)
        chain = [parts[0]]
        for (first_parent, _), (start, stop), part in zip(_GENERATIONS, _GENERATIONS[1:], parts[1:], strict=False):
            parents = constant([parent - first_parent for parent in PARENTS[start:stop]], rest.device)
            turn, origin = chain[-1].index_select(1, parents).split([3, 1], -1)
            chain.append(turn @ part + nn.functional.pad(origin, (3, 0)))
        whole = torch.cat(chain, 1)
        return whole[..., :3], whole[..., 3]

    def _skin(self, rotations: Tensor, shapes: Tensor, vertices: Tensor | slice) -> tuple[Tensor, Tensor]:
        turns, joints = self.skeleton(rotations, shapes)
        rest = self.template[vertices] + torch.tensordot(shapes, self.shape_directions[:, vertices], 1)
        if self.pose_directions is not None:
            bends = (rotations[:, 1:] - torch.eye(3, device=rotations.device)).flatten(1)
            rest = rest + torch.tensordot(bends, self.pose_directions[:, vertices], 1)
        shifts = joints - (turns * self.shaped_joints(shapes)[:, :, None]).sum(-1)
        # Vertices run along the last axis, where elementwise arithmetic is fastest.
        blended = torch.cat([turns, shifts[..., None]], -1).permute(0, 2, 3, 1) @ self.weights[vertices].T
        posed = (blended[:, :, :3] * rest.mT.contiguous()[:, None]).sum(2) + blended[:, :, 3]
        return posed.mT, joints
