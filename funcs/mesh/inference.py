"""One photo's outputs: a line of people, an overlay, their parameters and their meshes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data.image_files import read_rgb
from data.mesh.augmentation import resize_image
from data.mesh.scenes import People
from engines import Outputs
from funcs.mesh.detections import Detections
from funcs.mesh.pictures import draw_overlay
from funcs.mesh.settings import Inference
from models.mesh.camera import ASSUMED_FOV, focal_length


@dataclass
class Photo:
    image: np.ndarray  # resized for the network
    width: int  # of the original, once turned upright
    height: int


def read_photo(path: Path, input_size: int) -> Photo:
    original = read_rgb(path)
    return Photo(resize_image(np.asarray(original), input_size), original.width, original.height)


def refocus(people: People, factor: float) -> People:
    """For a camera whose focal length is `factor` times the assumed one. Each root joint keeps its pixel."""
    shift = torch.zeros_like(people.translations)
    shift[:, 2] = (factor - 1) * people.joints[:, 0, 2]
    return replace(
        people,
        intrinsics=people.intrinsics * torch.tensor([factor, factor, 1]),
        translations=people.translations + shift,
        joints=people.joints + shift[:, None],
        vertices=people.vertices + shift[:, None],
    )


def write_meshes(path: Path, vertices: np.ndarray, faces: np.ndarray) -> None:
    """One object a person. Viewers expect y up and a camera that looks along -z, so y and z are negated."""
    import trimesh

    scene = trimesh.Scene()
    for index, points in enumerate(vertices):
        mesh = trimesh.Trimesh(points * (1, -1, -1), faces, process=False, metadata={"name": f"person_{index}"})
        scene.add_geometry(mesh, node_name=f"person_{index}", geom_name=f"person_{index}")
    scene.export(path, include_normals=False if path.suffix == ".obj" else None)


def write_results(
    photo: Photo, found: Detections, faces: np.ndarray, settings: Inference, outputs: Outputs
) -> dict[str, Any]:
    long_side = max(photo.width, photo.height)
    focal = settings.focal_length or focal_length(long_side, settings.fov or ASSUMED_FOV)
    found = replace(found, people=refocus(found.people, focal / focal_length(long_side)))
    people = found.people

    # The short side was rounded down, so the two axes differ slightly in scale.
    stretch = np.array([photo.width / photo.image.shape[1], photo.height / photo.image.shape[0]], np.float32)
    fx, fy = stretch * focal * max(photo.image.shape[:2]) / long_side
    boxes = found.boxes * np.tile(stretch, 2)
    np.savez(
        outputs.path("people", ".npz"),
        confidences=found.confidences,
        boxes=boxes,
        poses=people.poses.flatten(1).numpy(),
        shapes=people.shapes.numpy(),
        translations=people.translations.numpy(),
        intrinsics=np.array([[fx, 0, photo.width / 2], [0, fy, photo.height / 2], [0, 0, 1]], np.float32),
        joints_3d=people.joints.numpy(),
        joints_2d=people.joint_pixels().numpy() * stretch,
    )
    if settings.overlay:
        draw_overlay(photo.image, found, faces).save(outputs.path("overlay", ".png"), compress_level=1)
    if settings.mesh_format != "none" and len(people):
        write_meshes(outputs.path("meshes", f".{settings.mesh_format}"), people.vertices.numpy(), faces)
    return {
        "people": [
            {"confidence": round(confidence, 4), "box": [round(edge, 1) for edge in box]}
            for confidence, box in zip(found.confidences.tolist(), boxes.tolist(), strict=True)
        ]
    }
