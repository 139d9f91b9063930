"""A fitted body's build, from the person's silhouette. Keypoints give the lengths of bones, and nothing of girth."""

import numpy as np
import torch
from scipy.ndimage import map_coordinates
from torch import Tensor

from models.mesh.body import SHAPES, Body
from models.mesh.fit import Placed
from models.mesh.keypoints import Silhouette

_FLESHY = [0, 1, 2, 3, 4, 5, 6, 9, 13, 14, 16, 17, 18, 19]  # not the head, hands or feet
_PROBES = np.linspace(-0.04, 0.1, 15)  # metres from the body's outline, outwards
CLOTHES = 0.005  # metres
OUTLINE_ERROR, JOINT_PLAY, SHAPE_PLAY = 0.02, 0.03, 1.5  # metres, metres and standard deviations
MOST_SHAPE = 3.0


def _crossings(silhouette: Silhouette, pixels: np.ndarray) -> np.ndarray:
    """(N,): where rows of probes (N, 15, 2) leave the silhouette, in metres; NaN unless they do so once."""
    places = pixels @ silhouette.to_mask[:, :2].T + silhouette.to_mask[:, 2] - 0.5
    values = map_coordinates(silhouette.mask, places[..., ::-1].transpose(2, 0, 1), order=1, cval=np.nan)
    inside = values > 0
    clean = inside[:, 0] & (np.diff(inside, axis=1).sum(1) == 1) & np.isfinite(values).all(1)
    return np.where(clean, _PROBES[0] + (inside.sum(1) - 0.5) * (_PROBES[1] - _PROBES[0]), np.nan)


def fit_girth(
    body: Body, person: Placed, intrinsics: np.ndarray, silhouette: Silhouette, normals: np.ndarray
) -> Tensor:
    """The shape (10,) that brings one person's outline to the silhouette's, while their joints stay in place.

    `normals` (V, 3) are those of the body at rest.
    """
    vertices = (body(person.rotations, person.shapes)[0][0] + person.translations).numpy()
    bones = body.weights.argmax(1).numpy()
    turns = body.skeleton(person.rotations, person.shapes)[0][0].numpy()[bones]
    outwards = np.einsum("vij,vj->vi", turns, normals)
    facing = np.einsum("vi,vi->v", outwards, vertices) / np.linalg.norm(vertices, axis=1)
    rim = np.flatnonzero((np.abs(facing) < 0.25) & np.isin(bones, _FLESHY))

    probes = (vertices[rim, None] + _PROBES[:, None] * outwards[rim, None]) @ intrinsics.T
    gaps = _crossings(silhouette, probes[..., :2] / probes[..., 2:].clip(0.05)) - CLOTHES
    rim, gaps = rim[np.isfinite(gaps)], gaps[np.isfinite(gaps)]
    # Where another limb lies just outside, the silhouette's edge is that limb's.
    flat = vertices[:, :2] / vertices[:, 2:].clip(0.05)
    beyond = vertices[rim] + 0.05 * outwards[rim]
    room = np.linalg.norm(flat - (beyond[:, :2] / beyond[:, 2:].clip(0.05))[:, None], axis=-1).min(1) * beyond[:, 2]
    rim, gaps = rim[room > 0.03], gaps[room > 0.03]

    joint_moves = body.joint_directions.numpy()
    swelling = np.einsum("svi,vi->vs", body.shape_directions.numpy()[:, rim] - joint_moves[:, bones[rim]], normals[rim])
    joint_moves, start = joint_moves.reshape(SHAPES, -1), person.shapes[0].numpy()
    held = joint_moves @ joint_moves.T / JOINT_PLAY**2 + np.eye(SHAPES) / SHAPE_PLAY**2
    change = np.zeros(SHAPES)
    for _ in range(3):
        trust = 1 / (OUTLINE_ERROR**2 + (gaps - swelling @ change) ** 2)
        change = np.linalg.solve(
            swelling.T * trust @ swelling + held, swelling.T * trust @ gaps - start / SHAPE_PLAY**2
        )
    return torch.tensor((start + change).clip(-MOST_SHAPE, MOST_SHAPE), dtype=torch.float32)
