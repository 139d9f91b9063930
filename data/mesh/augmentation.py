"""Resizing and augmentation. Image, cameras and people change together, so 3D joints keep landing on their pixels."""

from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
import torch
from annotated_types import Gt, Interval, Len
from PIL import Image, ImageEnhance
from scipy.spatial.transform import Rotation
from torch.nn import functional

from data.mesh.scenes import People, Scene
from models.mesh.body import BONES, MIRRORED_JOINTS


@dataclass
class Augmentation:
    """The `task.augment` section."""

    enabled: bool = True
    rotation: Annotated[float, Interval(ge=0, le=180)] = 15  # degrees, either way
    zoom: Annotated[list[Annotated[float, Gt(0)]], Len(2, 2)] = field(default_factory=lambda: [0.8, 1.8])
    flip: Annotated[float, Interval(ge=0, le=1)] = 0.5  # probability
    colour: Annotated[float, Interval(ge=0, le=1)] = 0.2  # brightness, contrast and saturation change by this share
    occlusion: Annotated[float, Interval(ge=0, le=1)] = 0.6  # probability per person of a rectangle of noise

    def __post_init__(self) -> None:
        if self.zoom != sorted(self.zoom):
            raise ValueError(f"task.augment.zoom is {self.zoom}; give the lesser first, as in [0.8, 1.8].")


def resize_image(image: np.ndarray, long_side: int) -> np.ndarray:
    """Bilinear without antialiasing, as the released weights expect. The short side rounds down."""
    size = [max(1, side * long_side // max(image.shape[:2])) for side in image.shape[:2]]
    if size == list(image.shape[:2]):
        return image
    channels_first = torch.tensor(image).permute(2, 0, 1)[None]
    return functional.interpolate(channels_first, size, mode="bilinear")[0].permute(1, 2, 0).contiguous().numpy()


def resize(scene: Scene, long_side: int) -> Scene:
    image = resize_image(scene.image, long_side)
    stretch = torch.tensor([image.shape[1] / scene.image.shape[1], image.shape[0] / scene.image.shape[0], 1])
    people = replace(scene.people, intrinsics=stretch[:, None] * scene.people.intrinsics)
    return replace(scene, image=image, people=people)


def _moved(people: People, turn: np.ndarray, warp: np.ndarray, flip: bool) -> People:
    """The people as seen by a camera that is mirrored in x (if `flip`) and then rolled by `turn`."""
    if not len(people):
        return people
    poses, joints = people.poses.clone(), people.joints
    if flip:
        poses = poses[:, list(MIRRORED_JOINTS[:BONES])] * torch.tensor([1, -1, -1])
        joints = joints[:, list(MIRRORED_JOINTS)]
    poses[:, 0] = torch.tensor((Rotation.from_matrix(turn) * Rotation.from_rotvec(poses[:, 0].numpy())).as_rotvec())
    motion = torch.tensor(turn * (-1 if flip else 1, 1, 1), dtype=torch.float32)
    moved_joints = joints @ motion.T
    return replace(
        people,
        poses=poses,
        translations=people.translations + moved_joints[:, 0] - joints[:, 0],  # a body turns about joint 0
        intrinsics=torch.tensor(warp, dtype=torch.float32) @ people.intrinsics @ motion.T,
        joints=moved_joints,
        vertices=people.vertices @ motion.T,
    )


def warp_scene(scene: Scene, long_side: int, degrees: float, zoom: float, flip: bool) -> Scene:
    """Mirror, roll and zoom about the image's centre, resampling once onto a canvas of the resized image's size."""
    height, width = scene.image.shape[:2]
    canvas = np.array([max(1, side * long_side // max(height, width)) for side in (width, height)])
    turn = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    warp = np.eye(3)  # old pixels -> new pixels
    warp[:2, :2] = zoom * long_side / max(height, width) * turn[:2, :2] * (-1 if flip else 1, 1)
    warp[:2, 2] = canvas / 2 - warp[:2, :2] @ (width / 2, height / 2)
    inverse = np.linalg.inv(warp)[:2].ravel().tolist()
    image = Image.fromarray(scene.image).transform(
        (int(canvas[0]), int(canvas[1])), Image.Transform.AFFINE, inverse, Image.Resampling.BILINEAR
    )
    labelled = scene.labelled[:, list(MIRRORED_JOINTS)] if flip and scene.labelled is not None else scene.labelled
    return replace(scene, image=np.asarray(image), people=_moved(scene.people, turn, warp, flip), labelled=labelled)


def _occlude(image: np.ndarray, joint_pixels: np.ndarray, rng: np.random.Generator) -> None:
    """Cover up to 30% of a person's box with noise."""
    low, high = (np.clip(edge, 0, image.shape[1::-1]) for edge in (joint_pixels.min(0), joint_pixels.max(0)))
    area, aspect = rng.uniform(0, 0.3) * np.prod(high - low), rng.uniform(0.5, 2)
    sides = np.minimum(np.sqrt([area * aspect, area / aspect]), high - low)
    corner = low + rng.random(2) * (high - low - sides)
    (left, top), (right, bottom) = corner.astype(int), (corner + sides).astype(int)
    patch = image[top:bottom, left:right]
    patch[:] = rng.integers(0, 256, patch.shape, np.uint8)


def augment(scene: Scene, long_side: int, settings: Augmentation, rng: np.random.Generator) -> Scene:
    degrees, zoom = rng.uniform(-settings.rotation, settings.rotation), rng.uniform(settings.zoom[0], settings.zoom[1])
    scene = warp_scene(scene, long_side, degrees, zoom, flip=rng.random() < settings.flip)
    picture = Image.fromarray(scene.image)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        picture = enhancer(picture).enhance(1 + rng.uniform(-settings.colour, settings.colour))
    image = np.array(picture)
    for joint_pixels in scene.people.joint_pixels().numpy():
        if rng.random() < settings.occlusion:
            _occlude(image, joint_pixels, rng)
    return replace(scene, image=image)
