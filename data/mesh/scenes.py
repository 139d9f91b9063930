"""An image with its true people: what every dataset yields."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from roma import rotvec_to_rotmat
from torch import Tensor

from data.mesh.body_files import Bodies
from models.mesh.body import BONES, JOINTS
from models.mesh.camera import NEAREST_DEPTH, project


@dataclass
class People:
    """P people in camera space: metres, with x right, y down and z forward."""

    poses: Tensor  # (P, 24, 3) axis-angle, root first
    shapes: Tensor  # (P, 10)
    translations: Tensor  # (P, 3)
    intrinsics: Tensor  # (P, 3, 3): the 2D sets fit a camera to each person
    kids: Tensor  # (P,) bool
    joints: Tensor  # (P, 45, 3), translation included
    vertices: Tensor  # (P, V, 3), translation included

    def __len__(self) -> int:
        return len(self.poses)

    def __getitem__(self, chosen: Tensor | slice) -> "People":
        return People(**{name: values[chosen] for name, values in vars(self).items()})

    @staticmethod
    def join(parts: Sequence["People"]) -> "People":
        return People(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})

    def joint_pixels(self) -> Tensor:
        return project(self.joints, self.intrinsics)

    def largest(self) -> int:
        """The index of whoever takes up most of the picture."""
        return int(self.joint_pixels().std(1).norm(dim=1).argmax())

    def joints_in_frame(self, height: int, width: int) -> Tensor:
        """(P, 45) bool."""
        pixels = self.joint_pixels()
        inside = ((pixels >= 0) & (pixels < pixels.new_tensor([width, height]))).all(-1)
        return inside & (self.joints[..., 2] > NEAREST_DEPTH)


@dataclass
class Scene:
    name: str
    image: np.ndarray  # (H, W, 3) uint8 RGB
    people: People
    all_labelled: bool = True  # off: the image may hold people beyond these
    has_3d: bool = True  # off: the meshes were fitted to 2D points, so only their projections are trusted
    labelled: Tensor | None = None  # (P, 45) bool: the joints whose pixels are known, if not all are


def pose_people(
    bodies: Bodies,
    poses: np.ndarray,
    shapes: np.ndarray,
    translations: np.ndarray,
    intrinsics: np.ndarray,
    genders: Sequence[str] | None = None,
    kids: np.ndarray | None = None,
) -> People:
    """Skin each person with the body of their gender. `intrinsics` are per person or shared."""
    count = len(poses)
    pose, shape, translation, camera = (
        torch.tensor(array, dtype=torch.float32)
        for array in (poses.reshape(count, BONES, 3), shapes, translations, np.broadcast_to(intrinsics, (count, 3, 3)))
    )
    genders = ["neutral"] * count if genders is None else genders
    rotations = rotvec_to_rotmat(pose)
    vertices, joints = torch.empty(count, len(bodies["neutral"].template), 3), torch.empty(count, JOINTS, 3)
    for gender in set(genders):
        chosen = [index for index in range(count) if genders[index] == gender]
        vertices[chosen], joints[chosen] = bodies[gender](rotations[chosen], shape[chosen])
    is_kid = torch.zeros(count, dtype=torch.bool) if kids is None else torch.tensor(kids, dtype=torch.bool)
    shift = translation[:, None]
    return People(pose, shape, translation, camera, is_kid, joints + shift, vertices + shift)
