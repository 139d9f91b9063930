"""From scenes to what the network and its losses take."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from data.mesh.augmentation import Augmentation, augment, resize
from data.mesh.rasteriser import rasterise
from data.mesh.scenes import People, Scene
from models.mesh.boxes import from_corners
from models.mesh.camera import NEAREST_DEPTH, project

FEWEST_JOINTS_IN_FRAME = 4
BOX_MARGIN = 1.2


@dataclass(frozen=True)
class Framing:
    """How the network wants its images, in pixels."""

    long_side: int
    pad_multiple: int
    cell: int  # of the scale map


@dataclass
class Sample:
    scene: Scene  # at the network's size, without the people who are out of frame
    in_frame: Tensor  # (P, 45) bool: the joints that are in frame, and whose pixels are known
    boxes: Tensor  # (P, 4): cx, cy, w, h over input_size
    scale_map: Tensor  # (rows, columns, 2); empty in evaluation


@dataclass
class Batch:
    """B images, and their P people in one list, image by image."""

    names: list[str]
    images: Tensor  # (B, 3, H, W) uint8, padded right and below with black
    image_sizes: Tensor  # (B, 2): height and width before padding
    all_labelled: Tensor  # (B,) bool
    scale_map: Tensor  # (B, H / 28, W / 28, 2): is there a person, and their box diagonal over input_size
    people_per_image: list[int]
    people: People
    owners: Tensor  # (P,): each person's image
    has_3d: Tensor  # (P,) bool
    in_frame: Tensor  # (P, 45) bool: the joints that are in frame, and whose pixels are known
    boxes: Tensor  # (P, 4)


def person_boxes(joint_pixels: Tensor, height: int, width: int) -> Tensor:
    """The joints' bounds, enlarged and clipped to the image: (cx, cy, w, h) in pixels."""
    low, high = joint_pixels.aminmax(dim=1)
    margin = (BOX_MARGIN - 1) / 2 * (high - low)
    corners = torch.cat([low - margin, high + margin], 1).clamp(min=0)
    return from_corners(corners.minimum(torch.tensor([width, height] * 2)))


def true_scale_map(people: People, boxes: Tensor, faces: np.ndarray, height: int, width: int, cell: int) -> Tensor:
    """Marks the cells that hold a vertex or whose centre a face covers. The person of least depth/focal wins a cell."""
    rows, columns = -(-height // cell), -(-width // cell)
    scale_map = np.zeros((rows, columns, 2), np.float32)
    pixels, depths = project(people.vertices, people.intrinsics).numpy(), people.vertices[..., 2].numpy()
    scales = boxes[:, 2:].norm(dim=1).clamp(max=1).tolist()
    for person in (people.joints[:, 0, 2] / people.intrinsics[:, 0, 0]).argsort(descending=True).tolist():
        x, y = pixels[person].T
        seen = (x >= 0) & (x < width) & (y >= 0) & (y < height) & (depths[person] > NEAREST_DEPTH)
        touched = np.zeros((rows, columns), bool)
        touched[(y[seen] / cell).astype(int), (x[seen] / cell).astype(int)] = True
        if max(np.ptp(x), np.ptp(y)) > 6 * cell:  # only on a large figure can a whole cell fall between vertices
            touched |= rasterise(pixels[person, None] / cell, depths[person, None], faces, rows, columns) >= 0
        scale_map[touched] = (1, scales[person])
    return torch.from_numpy(scale_map)


class Samples(Dataset[Sample]):
    """A dataset of scenes, made ready for the network. It is for training when `augmentation` is given."""

    def __init__(
        self, scenes: Any, framing: Framing, faces: np.ndarray, augmentation: Augmentation | None = None
    ) -> None:
        self.scenes, self.framing, self.faces, self.augmentation = scenes, framing, faces, augmentation

    def __len__(self) -> int:
        return len(self.scenes)

    def sample_name(self, index: int) -> str:
        return str(self.scenes.sample_name(index))

    def fingerprint(self) -> str:
        return str(self.scenes.fingerprint())

    def files(self) -> list[Path]:
        """None for rendered scenes."""
        return list(self.scenes.files()) if hasattr(self.scenes, "files") else []

    def __getitem__(self, index: int) -> Sample:
        scene, long_side = self.scenes[index], self.framing.long_side
        if self.augmentation and self.augmentation.enabled:
            scene = augment(scene, long_side, self.augmentation, np.random.default_rng(np.random.randint(2**31)))
        else:
            scene = resize(scene, long_side)
        height, width = scene.image.shape[:2]
        in_frame = scene.people.joints_in_frame(height, width)
        kept = in_frame.sum(1) >= FEWEST_JOINTS_IN_FRAME
        if scene.labelled is not None:
            in_frame &= scene.labelled
        people = scene.people if kept.all() else scene.people[kept]
        boxes = person_boxes(people.joint_pixels(), height, width) / long_side
        scale_map = torch.zeros(0, 0, 2)
        if self.augmentation:
            scale_map = true_scale_map(people, boxes, self.faces, height, width, self.framing.cell)
            people = replace(people, vertices=torch.empty(len(people), 0, 3))  # only evaluation reads them
        return Sample(replace(scene, people=people, labelled=None), in_frame[kept], boxes, scale_map)


class Concatenation(ConcatDataset[Sample]):
    """Several `Samples` as one, with their fingerprints and sample names."""

    datasets: list[Any]

    def sample_name(self, index: int) -> str:
        part = bisect_right(self.cumulative_sizes, index)
        return str(self.datasets[part].sample_name(index - [0, *self.cumulative_sizes][part]))

    def fingerprint(self) -> str:
        return " ".join(part.fingerprint() for part in self.datasets)

    def files(self) -> list[Path]:
        return [path for part in self.datasets for path in part.files()]


def pad_images(images: Sequence[np.ndarray], multiple: int) -> tuple[Tensor, Tensor]:
    """The network's `images` and `image_sizes`, from (H, W, 3) arrays."""
    sizes = np.array([image.shape[:2] for image in images])
    padded = np.zeros((len(images), 3, *(-(-sizes.max(0) // multiple) * multiple)), np.uint8)
    for slot, image in zip(padded, images, strict=True):
        slot[:, : image.shape[0], : image.shape[1]] = image.transpose(2, 0, 1)
    return torch.from_numpy(padded), torch.from_numpy(sizes)


def collate(samples: list[Sample], framing: Framing) -> Batch:
    scenes = [sample.scene for sample in samples]
    images, image_sizes = pad_images([scene.image for scene in scenes], framing.pad_multiple)
    scale_map = torch.zeros(len(samples), *(-(-side // framing.cell) for side in images.shape[2:]), 2)
    for slot, sample in zip(scale_map, samples, strict=True):
        slot[: sample.scale_map.shape[0], : sample.scale_map.shape[1]] = sample.scale_map
    counts = [len(scene.people) for scene in scenes]
    owners = torch.repeat_interleave(torch.tensor(counts))
    return Batch(
        names=[scene.name for scene in scenes],
        images=images,
        image_sizes=image_sizes,
        all_labelled=torch.tensor([scene.all_labelled for scene in scenes]),
        scale_map=scale_map,
        people_per_image=counts,
        people=People.join([scene.people for scene in scenes]),
        owners=owners,
        has_3d=torch.tensor([scene.has_3d for scene in scenes])[owners],
        in_frame=torch.cat([sample.in_frame for sample in samples]),
        boxes=torch.cat([sample.boxes for sample in samples]),
    )
