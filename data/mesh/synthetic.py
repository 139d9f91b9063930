"""Rendered scenes of mannequins with exact truth, to test and teach with. They do not look like photos.

Each limb has its own colour and the back is darker than the front, so that a small network can learn pose in minutes.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge, Interval
from PIL import Image
from scipy.spatial.transform import Rotation

from data.mesh.body_files import Bodies
from data.mesh.rasteriser import face_normals, paint
from data.mesh.scenes import Scene, pose_people
from models.mesh.body import BONES, MIRRORED_JOINTS, SHAPES
from models.mesh.camera import focal_length

SPLITS = ("synthetic_train", "synthetic_validation", "synthetic")
DEPTHS = (2.5, 4.5)  # metres
LEFT_SHOULDER, LEFT_ELBOW, LEFT_WRIST = 16, 18, 20

# Degrees about y, z and x (x is applied first) for the spine and the left side; the right side mirrors its own draw.
_SPINE = ((-15, 15), (-10, 10), (-8, 18))
JOINT_RANGES = {
    0: ((-180, 180), (-8, 8), (-10, 10)),  # any facing direction, and a slight lean
    1: ((-15, 25), (-8, 25), (-75, 25)),  # hip
    3: _SPINE,
    4: ((0, 0), (0, 0), (0, 90)),  # knee
    6: _SPINE,
    7: ((-10, 10), (-8, 8), (-15, 25)),  # ankle
    12: ((-25, 25), (-10, 10), (-15, 20)),  # neck
    13: ((-8, 8), (-5, 12), (0, 0)),  # collar
    15: ((-25, 25), (-10, 10), (-15, 15)),  # head
    LEFT_SHOULDER: ((-90, 25), (-75, 60), (0, 0)),  # swing, and lift from the horizontal
    LEFT_WRIST: ((-20, 20), (-20, 20), (-20, 20)),
}
ELBOW_BEND = (0, 120)

_TORSO, _SKIN = (235, 235, 235), (250, 200, 160)
BONE_COLOURS = np.array(
    [
        *(_TORSO, (255, 40, 40), (40, 70, 255), _TORSO, (255, 150, 0), (0, 220, 255), _TORSO, (255, 150, 0)),
        *((0, 220, 255), _TORSO, (255, 150, 0), (0, 220, 255), _SKIN, _TORSO, _TORSO, _SKIN, (255, 40, 220)),
        *((20, 200, 40), (255, 250, 0), (150, 40, 255), (255, 250, 0), (150, 40, 255), (255, 250, 0), (150, 40, 255)),
    ],
    np.float32,
)


@dataclass
class Synthetic:
    """The `task.synthetic` section."""

    train_scenes: Annotated[int, Ge(1)] = 100_000
    eval_scenes: Annotated[int, Ge(1)] = 300
    width: Annotated[int, Ge(1)] = 168
    height: Annotated[int, Ge(1)] = 112
    most_people: Annotated[int, Ge(1)] = 3
    empty_share: Annotated[float, Interval(ge=0, le=1)] = 0.05  # of scenes with nobody in them
    seed: Annotated[int, Ge(0)] = 0


class PoseSampler:
    """Upright poses whose joints move independently within human limits. Limbs may pass through each other."""

    def __init__(self, rest_joints: np.ndarray) -> None:
        upper_arm, forearm = np.diff(rest_joints[[LEFT_SHOULDER, LEFT_ELBOW, LEFT_WRIST]], axis=0)
        ranges = np.radians([JOINT_RANGES.get(bone, ((0, 0),) * 3) for bone in range(BONES)])
        # Bodies rest differently (SMPL in a T, the open body in an A with bent elbows), so measure from the rest pose.
        ranges[LEFT_SHOULDER, 1] -= np.arctan2(upper_arm[1], upper_arm[0])
        rest_bend = np.arccos(min(1, upper_arm @ forearm / np.linalg.norm(upper_arm) / np.linalg.norm(forearm)))
        self._bend = np.radians(ELBOW_BEND) - rest_bend
        hinge = np.cross(upper_arm, (0, 0, 1))
        self._hinge = hinge / np.linalg.norm(hinge)
        self._left_twin = np.minimum(np.arange(BONES), MIRRORED_JOINTS[:BONES])
        self._ranges = ranges[self._left_twin]

    def at(self, fractions: np.ndarray) -> np.ndarray:
        """Poses (P, 24, 3) in camera space, for positions (P, 24, 3) in 0..1 within each joint's ranges."""
        angles = self._ranges[..., 0] + fractions * (self._ranges[..., 1] - self._ranges[..., 0])
        angles[:, 0] = angles[:, 0] * (-1, -1, 1) + (0, 0, np.pi)  # then a half turn about x, moved to the right
        poses = Rotation.from_euler("YZX", angles.reshape(-1, 3)).as_rotvec().reshape(-1, BONES, 3)
        elbows = slice(LEFT_ELBOW, LEFT_ELBOW + 2)
        poses[:, elbows] = (self._bend[0] + fractions[:, elbows, :1] * np.diff(self._bend)) * self._hinge
        poses[:, self._left_twin != np.arange(BONES), 1:] *= -1
        return poses

    def mean(self) -> np.ndarray:
        """Every joint in the middle of its range, facing the camera."""
        return self.at(np.full((1, BONES, 3), 0.5))[0]


class SyntheticScenes:
    """Scenes are drawn on demand; each is a function of (seed, split, index)."""

    def __init__(self, settings: Synthetic, split: str, bodies: Bodies) -> None:
        self.settings, self.split, self.bodies = settings, split, bodies
        body = bodies["neutral"]
        self._faces = body.faces.numpy()
        self._poses = PoseSampler(body.rest_joints.numpy())
        bones = body.weights.numpy()[self._faces].sum(1).argmax(1)
        on_back = face_normals(body.template.numpy(), self._faces)[:, 2] < 0
        is_limb = np.array(MIRRORED_JOINTS)[bones] != bones
        is_limb &= ~np.isin(bones, (13, 14))  # the collars belong to the torso
        self._colours = BONE_COLOURS[bones] * np.where(on_back, np.where(is_limb, 0.75, 0.15), 1)[:, None]

    def __len__(self) -> int:
        return self.settings.train_scenes if self.split == SPLITS[0] else self.settings.eval_scenes

    def sample_name(self, index: int) -> str:
        return f"{self.split}_{index:05d}"

    def fingerprint(self) -> str:
        return f"{self.split}:{self.settings.seed}:{len(self)}"

    def __getitem__(self, index: int) -> Scene:
        if not 0 <= index < len(self):
            raise IndexError(index)
        settings = self.settings
        rng = np.random.default_rng([settings.seed, SPLITS.index(self.split), index])
        count = 0 if rng.random() < settings.empty_share else int(rng.integers(settings.most_people)) + 1
        focal = focal_length(max(settings.width, settings.height))
        intrinsics = np.array([[focal, 0, settings.width / 2], [0, focal, settings.height / 2], [0, 0, 1]], np.float32)

        # Each person has a vertical lane of the image, so that people overlap but nobody is wholly hidden.
        lanes = (np.arange(count) + rng.uniform(0.2, 0.8, count)) / max(count, 1) - 0.5
        depths = rng.uniform(*DEPTHS, count)
        translations = np.stack([lanes * settings.width / focal * depths, rng.uniform(-0.2, 0.2, count), depths], 1)
        poses = self._poses.at(rng.random((count, BONES, 3))) if count else np.zeros((0, BONES, 3))
        people = pose_people(self.bodies, poses, rng.normal(size=(count, SHAPES)).clip(-2, 2), translations, intrinsics)

        backdrop = rng.uniform(70, 150, (3, 4, 1)) + rng.uniform(-20, 20, (3, 4, 3))
        size = (settings.width, settings.height)
        image = np.asarray(Image.fromarray(backdrop.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR))
        colours = self._colours * rng.uniform(0.85, 1, (count, 1, 3))
        light = (rng.uniform(-0.5, 0.5), rng.uniform(-0.6, 0), -0.85)
        image = paint(image, people.vertices.numpy(), intrinsics, self._faces, colours, light, ambient=0.7, flat=True)
        return Scene(self.sample_name(index), image, people)


def looks_rendered(image: np.ndarray) -> bool:
    """Whether (H, W, 3) could be one of these scenes: a grey, bilinear backdrop, and otherwise the limbs' colours."""
    step = max(1, max(image.shape[:2]) // 64)
    pixels = image[::step, ::step].reshape(-1, 3).astype(np.float32)
    corners = (Image.fromarray(corner.reshape(3, 4)) for corner in np.eye(12, dtype=np.float32))
    spreads = (np.asarray(corner.resize(image.shape[1::-1], Image.Resampling.BILINEAR)) for corner in corners)
    basis = np.stack([spread[::step, ::step].ravel() for spread in spreads], 1)
    is_grey, misses = ((pixels > 45) & (pixels < 175)).all(1) & (np.ptp(pixels, axis=1) < 45), np.ones(len(pixels))
    for _ in range(15):  # least absolute error, by reweighting
        weighted = basis.T * (is_grey / misses.clip(1))
        misses = np.abs(basis @ np.linalg.lstsq(weighted @ basis, weighted @ pixels)[0] - pixels).max(1)
    is_backdrop = is_grey & (misses < 4)
    hues = BONE_COLOURS / np.linalg.norm(BONE_COLOURS, axis=1, keepdims=True)
    is_limb = (pixels @ hues.T).max(1) > 0.996 * np.linalg.norm(pixels, axis=1)  # each person's colours are tinted
    # Resizing blends the colours along the edges, so some are unexplained.
    return bool(is_backdrop.mean() > 0.6 and (~is_backdrop & ~is_limb).mean() < 0.5 * (~is_backdrop).mean() + 0.005)
