"""Moving bodies as one binary glTF 2.0 file: a skinned mesh and a skeleton for each, a camera, and one animation."""

import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from data.mesh.rasteriser import vertex_normals
from models.mesh.body import BONE_NAMES, BONES, PARENTS

_COMPONENTS = {"uint8": 5121, "uint16": 5123, "float32": 5126}
_TYPES = {(): "SCALAR", (3,): "VEC3", (4,): "VEC4", (4, 4): "MAT4"}
_VERTICES, _INDICES = 34962, 34963
INFLUENCES = 4  # bones in one set of a vertex's weights


@dataclass
class Actor:
    """One person over T frames, in metres with y up."""

    name: str
    colour: Sequence[float]  # red, green and blue in 0..1
    rest_vertices: np.ndarray  # (V, 3)
    rest_joints: np.ndarray  # (24, 3)
    times: np.ndarray  # (T,) seconds, rising
    rotations: np.ndarray  # (T, 24, 3, 3)
    roots: np.ndarray  # (T, 3): the root joint's positions
    spans: Sequence[tuple[float, float]]  # from when, and until before when, they are shown


@dataclass
class Camera:
    times: np.ndarray  # (F,)
    poses: np.ndarray  # (F, 3, 4): from camera space, whose y is down and z forward, to the actors'
    focal: float  # in pixels
    size: tuple[int, int]  # the footage's width and height


class _Document:
    def __init__(self) -> None:
        kinds = ("accessors", "bufferViews", "nodes", "meshes", "materials", "skins", "cameras")
        self.lists: dict[str, list[Any]] = {kind: [] for kind in kinds}
        self.animation: dict[str, Any] = {"name": "motion", "channels": [], "samplers": []}
        self.contents = bytearray()

    def add(self, kind: str, **entry: Any) -> int:
        self.lists[kind].append(entry)
        return len(self.lists[kind]) - 1

    def array(self, values: np.ndarray, dtype: str = "float32", target: int | None = None) -> int:
        values = np.ascontiguousarray(values, dtype)
        place = {"buffer": 0, "byteOffset": len(self.contents), "byteLength": values.nbytes}
        view = self.add("bufferViews", **place, **({"target": target} if target else {}))
        self.contents += values.tobytes() + bytes(-values.nbytes % 4)
        flat = values.reshape(len(values), -1)
        layout = {"componentType": _COMPONENTS[dtype], "type": _TYPES[values.shape[1:]], "count": len(values)}
        return self.add("accessors", bufferView=view, **layout, min=flat.min(0).tolist(), max=flat.max(0).tolist())

    def animate(self, node: int, path: str, times: int, values: np.ndarray, interpolation: str = "LINEAR") -> None:
        samplers = self.animation["samplers"]
        self.animation["channels"].append({"sampler": len(samplers), "target": {"node": node, "path": path}})
        samplers.append({"input": times, "output": self.array(values), "interpolation": interpolation})


def _skin_attributes(document: _Document, weights: np.ndarray) -> dict[str, int]:
    """Every weight is kept, heaviest first, so that a viewer that reads only the first set errs least."""
    sets = -(-int((weights > 0).sum(1).max()) // INFLUENCES)
    bones = np.argsort(-weights, axis=1, kind="stable")[:, : sets * INFLUENCES]
    shares = np.take_along_axis(weights, bones, 1).astype(np.float64)
    shares, bones, attributes = shares / shares.sum(1, keepdims=True), bones * (shares > 0), {}
    for number in range(sets):
        columns = slice(number * INFLUENCES, (number + 1) * INFLUENCES)
        attributes[f"JOINTS_{number}"] = document.array(bones[:, columns], "uint8", _VERTICES)
        attributes[f"WEIGHTS_{number}"] = document.array(shares[:, columns], target=_VERTICES)
    return attributes


def _quaternions(matrices: np.ndarray) -> np.ndarray:
    """(T, ..., 3, 3) -> (T, ..., 4). q and -q are one rotation, but a player that blends across the change spins."""
    quaternions = Rotation.from_matrix(matrices.reshape(-1, 3, 3)).as_quat().reshape(*matrices.shape[:-2], 4)
    quaternions[1:] *= np.where((quaternions[1:] * quaternions[:-1]).sum(-1, keepdims=True) < 0, -1, 1).cumprod(0)
    return quaternions


def _add_camera(document: _Document, camera: Camera) -> int:
    (width, height), times, places = camera.size, document.array(camera.times), camera.poses[..., 3]
    lens = {
        "yfov": 2 * math.atan(height / 2 / camera.focal),
        "aspectRatio": width / height,
        "znear": 0.05,
        "zfar": 1000,
    }
    turns = _quaternions(camera.poses[..., :3] * (1, -1, -1))  # glTF's cameras have y up, and look along -z
    first = {"rotation": turns[0].tolist(), "translation": places[0].tolist()}
    number = document.add("cameras", name="camera", type="perspective", perspective=lens)
    node = document.add("nodes", name="camera", camera=number, **first)
    document.animate(node, "rotation", times, turns)
    document.animate(node, "translation", times, places, "STEP")  # it moves only at a cut
    return node


def _add_skeleton(document: _Document, actor: Actor) -> int:
    """Returns the root's node; the other bones follow it in order."""
    root, times = len(document.lists["nodes"]), document.array(actor.times)
    quaternions = _quaternions(actor.rotations)
    for bone, parent in enumerate(PARENTS):
        offset = actor.rest_joints[bone] - (actor.rest_joints[parent] if bone else 0)
        children = [root + child for child in range(BONES) if PARENTS[child] == bone]
        family = {"children": children} if children else {}
        node = document.add("nodes", name=f"{actor.name}_{BONE_NAMES[bone]}", translation=offset.tolist(), **family)
        document.animate(node, "rotation", times, quaternions[:, bone])
    document.animate(root, "translation", times, actor.roots)

    # Core glTF cannot hide a node, so a person who is away is scaled to nothing.
    sizes = {0.0: 0} | {time: size for span in actor.spans for time, size in zip(span, (1, 0), strict=True)}
    sizes.pop(np.inf, None)
    if not all(sizes.values()):
        scales = np.outer(list(sizes.values()), np.ones(3))
        document.animate(root, "scale", document.array(np.array(list(sizes))), scales, "STEP")
    return root


def write_animation(
    path: Path, actors: Sequence[Actor], camera: Camera, faces: np.ndarray, weights: np.ndarray
) -> None:
    """`weights` (V, 24) are the body's. Pose correctives, which SMPL has, are left out."""
    document, shown = _Document(), []
    skin, indices = _skin_attributes(document, weights), document.array(faces.ravel(), "uint16", _INDICES)
    for actor in actors:
        root = _add_skeleton(document, actor)
        unbind = np.tile(np.eye(4), (BONES, 1, 1))
        unbind[:, 3, :3] = -actor.rest_joints  # matrices are stored by columns
        surface = {"POSITION": actor.rest_vertices, "NORMAL": vertex_normals(actor.rest_vertices, faces)}
        attributes = {name: document.array(values, target=_VERTICES) for name, values in surface.items()} | skin
        finish = {"baseColorFactor": [*actor.colour, 1], "metallicFactor": 0, "roughnessFactor": 0.7}
        material = document.add("materials", name=actor.name, pbrMetallicRoughness=finish)
        primitive = {"attributes": attributes, "indices": indices, "material": material}
        joints = list(range(root, root + BONES))
        parts = {
            "mesh": document.add("meshes", name=actor.name, primitives=[primitive]),
            "skin": document.add("skins", name=actor.name, joints=joints, inverseBindMatrices=document.array(unbind)),
        }
        rig = document.add("nodes", name=f"{actor.name}_rig", children=[root])
        shown += [rig, document.add("nodes", name=actor.name, **parts)]
    shown.append(_add_camera(document, camera))

    whole = {"asset": {"version": "2.0", "generator": "Stepkeel"}, "scene": 0, "scenes": [{"nodes": shown}]}
    whole |= {**document.lists, "animations": [document.animation], "buffers": [{"byteLength": len(document.contents)}]}
    text = json.dumps(whole, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)
    chunks = b"".join(
        struct.pack("<I4s", len(part), kind) + part for kind, part in ((b"JSON", text), (b"BIN\0", document.contents))
    )
    path.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)
