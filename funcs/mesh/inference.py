"""One photo's outputs: a line of people, an overlay, their parameters and their meshes."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from roma import rotvec_to_rotmat

from data.formats.images import as_rgb
from data.mesh.augmentation import resize_image
from data.mesh.exif import exif_focal_share
from data.mesh.rasteriser import vertex_normals
from data.mesh.scenes import People
from engines import Outputs
from funcs.mesh.detections import Detections, posed
from funcs.mesh.pictures import draw_overlay
from funcs.mesh.settings import Inference
from models.mesh.body import Body
from models.mesh.camera import focal_length
from models.mesh.fit import Placed
from models.mesh.keypoints import KEYPOINTS, SURE_SCORE, joint_confidences
from models.mesh.stature import with_height


@dataclass
class Photo:
    image: np.ndarray  # resized for the network
    width: int  # of the original, once turned upright
    height: int
    focal_share: float | None = None  # the focal length that EXIF records, over the diagonal

    @property
    def stretch(self) -> np.ndarray:
        """(2,): from the pixels of `image` to the original's."""
        return np.array([self.width / self.image.shape[1], self.height / self.image.shape[0]], np.float32)


def as_photo(original: Image.Image, input_size: int) -> Photo:
    pixels = np.asarray(as_rgb(original))
    return Photo(resize_image(pixels, input_size), original.width, original.height, exif_focal_share(original))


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


@torch.autocast("cpu", enabled=False)
def _with_known_height(people: People, body: Body, metres: float) -> People:
    main = people.largest()
    one = people[main : main + 1]
    placed = with_height(body, Placed(rotvec_to_rotmat(one.poses), one.shapes, one.translations), metres)
    return People.join([people[:main], posed(body, placed, one.intrinsics[0].numpy()), people[main + 1 :]])


def write_meshes(path: Path, vertices: np.ndarray, faces: np.ndarray) -> None:
    """One object a person. Viewers expect y up and a camera that looks along -z, so y and z are negated."""
    import trimesh

    scene = trimesh.Scene()
    for index, points in enumerate(vertices):
        shown, name = points * (1, -1, -1), {"name": f"person_{index}"}
        mesh = trimesh.Trimesh(shown, faces, vertex_normals=vertex_normals(shown, faces), process=False, metadata=name)
        scene.add_geometry(mesh, node_name=f"person_{index}", geom_name=f"person_{index}")
    scene.export(path, include_normals=True)


def camera_matrix(focal: float, size: tuple[int, int], shown: tuple[int, int] | None = None) -> np.ndarray:
    """(3, 3) for a picture of `size`, width first, or for its copy resized to `shown`."""
    stretch = np.array([*np.divide(shown or size, size), 1])[:, None]
    return (stretch * [[focal, 0, size[0] / 2], [0, focal, size[1] / 2], [0, 0, 1]]).astype(np.float32)


def people_arrays(people: People, stretch: np.ndarray) -> dict[str, np.ndarray]:
    """`stretch` (2,) takes their pixels to the original picture's."""
    return {
        "poses": people.poses.flatten(1).numpy(),
        "shapes": people.shapes.numpy(),
        "translations": people.translations.numpy(),
        "joints_3d": people.joints.numpy(),
        "joints_2d": people.joint_pixels().numpy() * stretch,
    }


def write_results(photo: Photo, found: Detections, body: Body, settings: Inference, outputs: Outputs) -> dict[str, Any]:
    """For SAT-HMR, whose people stand before the assumed camera. `body` is on the CPU."""
    long_side, focal = max(photo.width, photo.height), settings.focal(photo.width, photo.height, photo.focal_share)[0]
    found = replace(found, people=refocus(found.people, focal / focal_length(long_side)))
    if settings.height and len(found.people):
        found = replace(found, people=_with_known_height(found.people, body, settings.height))
    # The short side was rounded down, so the two axes differ slightly in scale.
    intrinsics = camera_matrix(focal, (photo.width, photo.height))
    intrinsics[[0, 1], [0, 1]] = photo.stretch * focal * max(photo.image.shape[:2]) / long_side
    return write_photo(photo, found, intrinsics, body.faces.numpy(), settings, outputs)


def write_photo(
    photo: Photo, found: Detections, intrinsics: np.ndarray, faces: np.ndarray, settings: Inference, outputs: Outputs
) -> dict[str, Any]:
    """`intrinsics` are those of the original photo."""
    boxes = (found.boxes * np.tile(photo.stretch, 2)).astype(np.float32)
    arrays = {"confidences": found.confidences, "boxes": boxes, **people_arrays(found.people, photo.stretch)}
    listed: list[dict[str, Any]] = [
        {"confidence": round(confidence, 4), "box": [round(edge, 1) for edge in box]}
        for confidence, box in zip(found.confidences.tolist(), boxes.tolist(), strict=True)
    ]
    line: dict[str, Any] = {"people": listed}
    if found.keypoints is not None:
        arrays["bodiless_boxes"] = found.bodiless_boxes * np.tile(photo.stretch, 2)
        line["bodiless_boxes"] = arrays["bodiless_boxes"].astype(float).round(1).tolist()
        confidences = np.array([seen.confidences for seen in found.keypoints]).reshape(-1, KEYPOINTS)
        arrays["joint_confidences"] = joint_confidences(confidences)
        arrays["unsure"] = np.array([seen.score < SURE_SCORE for seen in found.keypoints], bool)
        for person, unsure in zip(listed, arrays["unsure"].tolist(), strict=True):
            person["unsure"] = unsure
    outputs.write("people", ".npz", lambda path: np.savez(path, allow_pickle=False, intrinsics=intrinsics, **arrays))
    if settings.overlay:
        overlay = partial(draw_overlay, photo.image, found, faces)
        outputs.write("overlay", ".png", lambda path: overlay().save(path, compress_level=1))
    if settings.mesh_format != "none" and listed:
        vertices = found.people.vertices.numpy()
        outputs.write("meshes", f".{settings.mesh_format}", partial(write_meshes, vertices=vertices, faces=faces))
    return line
