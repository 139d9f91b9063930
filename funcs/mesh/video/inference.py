"""One video's outputs: a row for each person in each frame, an overlay video, a skinned animation and BVH files."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation, Slerp

from data.mesh.bvh import write_bvh
from data.mesh.gltf import Actor, Camera, write_animation
from data.mesh.rasteriser import paint
from data.mesh.video import Clip, Frame, VideoWriter
from engines import Outputs
from funcs.mesh.detections import posed
from funcs.mesh.inference import camera_matrix, people_arrays
from funcs.mesh.pictures import UNSURE_COLOUR, body_colours
from funcs.mesh.settings import Inference
from funcs.mesh.video.motion import Motion
from funcs.mesh.video.watching import Footage, Watcher, watch
from funcs.mesh.video.world import fit_motions
from models.mesh.body import Body
from models.mesh.camera import project
from models.mesh.fit import Placed
from models.mesh.keypoints import KEYPOINTS, SURE_SCORE, joint_confidences

OVERLAY_SIDE = 960
ROWS_AT_ONCE = 256  # whose vertices are held


def _columns(
    footage: Footage, people: Sequence[Motion], body: Body, intrinsics: np.ndarray, size: tuple[int, int]
) -> dict[str, np.ndarray]:
    """The arrays of `people.npz`, by frame and then by id."""

    def joined(name: str, *shape: int) -> np.ndarray:
        return np.concatenate([np.zeros((0, *shape), np.float32), *map(attrgetter(name), people)], dtype=np.float32)

    bodies, parts = Placed.join([person.bodies for person in people]), []
    rows, cameras = joined("rows").astype(int), joined("seen.cameras", 3, 4)
    for start in range(0, max(1, len(rows)), ROWS_AT_ONCE):
        some = posed(body, bodies[start : start + ROWS_AT_ONCE], intrinsics)
        corners = torch.cat(project(some.vertices, some.intrinsics).aminmax(dim=1), 1).numpy()
        boxes = corners.clip(0, np.array(size * 2, np.float32))
        parts.append({"boxes": boxes, **people_arrays(some, np.ones(2, np.float32))})
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    columns |= {
        "joints_world": columns["joints_3d"] @ cameras[..., :3].mT + cameras[:, None, :, 3],
        "camera_to_world": np.concatenate([cameras, np.tile(np.eye(4, dtype=np.float32)[3:], (len(rows), 1, 1))], 1),
        "contacts": joined("contacts", 2) > 0,
        "confidences": joined("confidences"),
        "joint_confidences": joint_confidences(joined("seen.confidences", KEYPOINTS)),
        "unsure": joined("scores") < SURE_SCORE,
        "frames": footage.numbers[rows],
        "times": footage.times[rows],
        "track_ids": np.repeat(np.arange(len(people)), [len(person.rows) for person in people] or 0),
    }
    order = np.argsort(rows, kind="stable")
    return {name: column[order] for name, column in columns.items()}


def _actors(footage: Footage, people: Sequence[Motion], body: Body) -> Iterator[Actor]:
    """In the world."""
    for number, (person, colour) in enumerate(zip(people, body_colours(len(people)), strict=True)):
        shape, times, cameras = person.bodies.shapes[:1], person.seen.times, person.seen.cameras
        vertices = (body.template + torch.tensordot(shape, body.shape_directions, 1))[0].numpy()
        joints, rotations = body.shaped_joints(shape)[0].numpy(), person.bodies.rotations.double().numpy()
        rotations[:, 0] = cameras[..., :3] @ rotations[:, 0]
        roots = (
            np.einsum("tij,tj->ti", cameras[..., :3], person.bodies.translations.numpy() + joints[0]) + cameras[..., 3]
        )
        shown = (times[0] if person.rows[0] else 0.0, np.append(footage.times, np.inf)[person.rows[-1] + 1])
        linear = ((colour[0] / 255) ** 2.2).tolist()
        yield Actor(f"person_{number}", linear, vertices, joints, times, rotations, roots, [shown])


def _write_bvh(path: Path, actor: Actor, frame_time: float) -> None:
    """BVH has one frame time, so uneven frames are resampled."""
    rotations, roots, span = actor.rotations, actor.roots, actor.times[-1] - actor.times[0]
    if len(actor.times) > 1:
        times = np.linspace(actor.times[0], actor.times[-1], max(2, round(span / frame_time) + 1))
        bones = (Slerp(actor.times, Rotation.from_matrix(bone))(times) for bone in rotations.swapaxes(0, 1))
        rotations = np.stack([bone.as_matrix() for bone in bones], 1)
        roots = np.stack([np.interp(times, actor.times, axis) for axis in roots.T], 1)
        frame_time = times[1] - times[0]
    write_bvh(path, actor.rest_joints, rotations, roots, frame_time)


def _overlay(frame: Frame, row: int, motions: Sequence[Motion], body: Body, intrinsics: np.ndarray) -> np.ndarray:
    present = {n: row - one.rows[0] for n, one in enumerate(motions) if one.rows[0] <= row <= one.rows[-1]}
    if not present:
        return np.asarray(frame.image)
    people = posed(body, Placed.join([motions[n].bodies[at : at + 1] for n, at in present.items()]), intrinsics)
    colours = body_colours(max(present) + 1)[list(present)]
    colours[[motions[n].scores[at] < SURE_SCORE for n, at in present.items()]] = UNSURE_COLOUR
    image = Image.fromarray(
        paint(np.asarray(frame.image), people.vertices.numpy(), intrinsics, body.faces.numpy(), colours)
    )
    for number, pixels in zip(present, people.joint_pixels().clamp(-99, 2 * OVERLAY_SIDE).numpy(), strict=True):
        style: dict[str, Any] = {"font_size": 16, "anchor": "mm", "stroke_width": 2, "stroke_fill": "black"}
        ImageDraw.Draw(image).text(pixels[9].tolist(), str(number), "white", **style)
    return np.asarray(image)


def _summary(number: int, person: Motion, footage: Footage) -> dict[str, Any]:
    first, last = person.rows[[0, -1]]
    return {
        "track_id": number,
        "confidence": round(float(person.confidences.mean()), 4),
        "unsure": bool(np.median(person.scores) < SURE_SCORE),
        "frames": footage.numbers[[first, last]].tolist(),
        "times": footage.times[[first, last]].round(4).tolist(),
    }


def infer_video(video: Clip, watcher: Watcher, body: Body, settings: Inference, outputs: Outputs) -> dict[str, Any]:
    """`body` is on the CPU. The file is decoded twice, since the overlay shows motion that later frames smooth."""
    focal = settings.focal(*video.size)[0]

    def frames(long_side: int, unit: str) -> tuple[Iterable[Frame], np.ndarray]:
        intrinsics = camera_matrix(focal, video.size, video.shrunk_size(long_side))
        return outputs.progress(video.frames(long_side), video.expected_frames, unit), intrinsics

    seen, intrinsics = frames(watcher.long_side, "frame")
    with torch.no_grad():
        footage = watch(seen, watcher, intrinsics, settings.video.patience)
    if video.damage:
        outputs.warn(f"The video {video.damage}. The results cover the {len(footage.times)} frames that were read.")

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        people, cameras = fit_motions(footage, watcher, body, settings)
        intrinsics = camera_matrix(focal, video.size)
        columns = _columns(footage, people, body, intrinsics, video.size)
        np.savez(outputs.path("people", ".npz"), allow_pickle=False, intrinsics=intrinsics, **columns)
        if settings.mesh_format != "none" and (actors := list(_actors(footage, people, body))):
            camera = Camera(footage.times, cameras, focal, video.size)
            write_animation(outputs.path("animation", ".glb"), actors, camera, body.faces.numpy(), body.weights.numpy())
            for number, actor in enumerate(actors):
                _write_bvh(outputs.path(f"bvh_{number}", ".bvh"), actor, footage.frame_time)
        if settings.overlay:
            shown, intrinsics = frames(OVERLAY_SIDE, "overlay frame")
            with VideoWriter(outputs.path("overlay", ".mp4"), 1 / footage.frame_time) as writer:
                for row, frame in enumerate(shown):
                    writer.write(_overlay(frame, row, people, body, intrinsics), frame.time)
    return {"frames": len(footage.times), "people": [_summary(*entry, footage) for entry in enumerate(people)]}
