"""Rebuild the default body, `data/mesh/anny_body.npz`, from NAVER's Anny (Apache-2.0; MakeHuman's assets, CC0).

    pip install anny==0.6.2
    stepkeel mesh bake_body data/mesh/anny_body.npz --overwrite

Anny's first load takes about two minutes and caches 0.8 GB (set ANNY_CACHE_DIR to choose where).
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engines import Parser, UserError
from engines.files import replacing
from models.mesh.body import SHAPES

# Anny's bones that form SMPL's tree, in SMPL's order. A name that ends in a dot is a pair: left, then right.
_TREE = (
    *("root", "upperleg01.", "spine04", "lowerleg01.", "spine02", "foot.", "spine01", "toe3-1.", "neck01"),
    *("clavicle.", "head", "upperarm01.", "lowerarm01.", "wrist.", "finger3-1."),
)
KEPT_BONES = [name + side for name in _TREE for side in (("L", "R") if name.endswith(".") else ("",))]
PHENOTYPE_RANGES = {"age": (0.4, 1.0), "height": (0.3, 0.7)}  # no small children or giants; the others span 0..1
PHENOTYPES = 400
TO_Y_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])  # Anny has z up and faces -y


def fold_weights(weights: np.ndarray, names: list[str], parents: list[int]) -> np.ndarray:
    """(V, all bones) -> (V, 24): a dropped bone's weight goes to its nearest kept ancestor."""
    folded = np.zeros((len(weights), len(KEPT_BONES)))
    for bone in range(len(names)):
        ancestor = bone
        while names[ancestor] not in KEPT_BONES:
            ancestor = parents[ancestor]
        folded[:, KEPT_BONES.index(names[ancestor])] += weights[:, bone]
    return folded


def find_landmarks(vertices: np.ndarray, weights: dict[str, np.ndarray], joints: dict[str, np.ndarray]) -> list[int]:
    """The 21 vertices that complete the 45 joints, found on the left side and mirrored."""

    def farthest(bones: list[str], direction: Any) -> int:
        weight = sum(weights[bone] for bone in bones)
        return int(np.where(weight >= 0.5 * np.max(weight), vertices @ np.asarray(direction), -np.inf).argmax())

    def nearest(point: np.ndarray) -> int:
        return int(np.linalg.norm(vertices - point, axis=1).argmin())

    def mirror(indices: list[int]) -> list[int]:
        return [nearest(vertices[index] * (-1, 1, 1)) for index in indices]

    eye, ear = nearest(joints["eye.L"] + (0, 0, 0.012)), farthest(["head"], (1, 0, 0))
    foot_bones = ["foot.L", *(name for name in weights if name.startswith("toe") and name.endswith("L"))]
    foot = [farthest(foot_bones, direction) for direction in ((-0.5, 0, 1), (1, 0, 0.7), (0, -1, -1))]
    tips = [farthest([f"finger{n}-3.L"], joints[f"finger{n}-3.L"] - joints[f"finger{n}-2.L"]) for n in range(1, 6)]
    face = [farthest(["head"], (0, 0, 1)), *mirror([eye]), eye, *mirror([ear]), ear]
    return [*face, *foot, *mirror(foot), *tips, *mirror(tips)]


def bake(model: Any) -> tuple[dict[str, np.ndarray], float]:
    """The body file's arrays, and the mean distance in metres between Anny's vertices and their 10-number fit."""
    rng = np.random.default_rng(0)
    phenotypes = [rng.uniform(*PHENOTYPE_RANGES.get(name, (0, 1)), PHENOTYPES) for name in model.phenotype_labels]
    with torch.no_grad():
        rest = model(phenotype_kwargs=torch.tensor(np.stack(phenotypes, 1), dtype=model.dtype))
    names = list(model.bone_labels)
    roots = rest["rest_bone_heads"][:, :1]
    vertices, joints = ((rest[key] - roots).numpy() @ TO_Y_UP.T for key in ("rest_vertices", "rest_bone_heads"))
    template, mean_joints = vertices.mean(0), joints.mean(0)

    # Shapes are the principal components of the vertices, at unit variance; the joints follow by regression.
    scores = np.linalg.svd((vertices - template).reshape(PHENOTYPES, -1), full_matrices=False)[0][:, :SHAPES]
    scores = scores * np.sign(scores[0]) * np.sqrt(PHENOTYPES)
    shape_directions = np.tensordot(scores.T, vertices - template, 1) / PHENOTYPES
    joint_directions = np.tensordot(scores.T, joints - mean_joints, 1) / PHENOTYPES
    residual = np.linalg.norm(template + np.tensordot(scores, shape_directions, 1) - vertices, axis=-1).mean()

    weights = np.zeros((len(template), len(names)))
    rows = np.arange(len(template))[:, None]
    np.add.at(weights, (rows, model.vertex_bone_indices.numpy()), model.vertex_bone_weights.numpy())
    kept = [names.index(name) for name in KEPT_BONES]
    floats = {
        "template": template,
        "shape_directions": shape_directions,
        "rest_joints": mean_joints[kept],
        "joint_directions": joint_directions[:, kept],
        "weights": fold_weights(weights, names, list(model.bone_parents)),
    }
    by_name = (dict(zip(names, values, strict=True)) for values in (weights.T, mean_joints))
    integers = {"faces": model.faces.numpy(), "landmarks": np.array(find_landmarks(template, *by_name))}
    arrays = {name: array.astype(np.float32) for name, array in floats.items()}
    return arrays | {name: array.astype(np.int16) for name, array in integers.items()}, float(residual)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser("stepkeel mesh bake_body", __doc__)
    parser.add_argument("output", type=Path, help="the .npz file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    options = parser.parse(arguments)
    try:
        import anny
    except ModuleNotFoundError:
        raise UserError("Baking needs the package 'anny'. Install it with: pip install anny==0.6.2") from None
    with replacing(options.output, options.overwrite) as path, path.open("wb") as file:
        model = anny.Anny(topology="notoes_collapse10pc", skinning_method="lbs", phenotype_blendshapes="original")
        arrays, residual = bake(model)
        np.savez_compressed(file, allow_pickle=False, **arrays)
    print(f"Wrote {options.output}: {len(arrays['template'])} vertices, within {1000 * residual:.1f} mm of Anny's.")
