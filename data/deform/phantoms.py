"""The demo's data: drawn 2D chest sections with labels, landmarks and captions, in the Decathlon layout."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from data.formats.scans import Grid, write_volume

SIDE = 64
GRID = Grid((SIDE, SIDE), np.diag([4.0, 4.0, 1.0, 1.0]))
CLASS_NAMES = ("background", "left ventricle", "wall", "right ventricle", "spine")
TRAITS = (("thin", "thick"), ("small", "dilated"), ("clear", "spotted"))
CAPTION = "A heart with a {} wall and a {} right ventricle, in a {} chest."


def _write_case(root: Path, name: str, seed: int, ending: str) -> NDArray[np.int64]:
    """Draws one. Returns an index into each entry of TRAITS."""
    rng = np.random.default_rng(seed)
    traits = rng.integers(0, 2, len(TRAITS))
    thick, dilated, spotted = traits
    points = np.moveaxis(np.indices(GRID.shape), 0, -1)

    def ellipse(centre: Any, radii: Any) -> NDArray[np.bool_]:
        return (((points - centre) / radii) ** 2).sum(-1) < 1

    left = np.array([26, 35]) + rng.uniform(-3.5, 3.5, 2)
    radii = rng.uniform(5, 8, 2)
    outer = radii + (5 if thick else 2.5)
    right = left + np.array([outer[0] + 1, rng.uniform(-3, 3)])
    spine = np.array([32, 14]) + rng.uniform(-2, 2, 2)
    labels = np.zeros(GRID.shape, np.uint8)
    labels[ellipse(spine, rng.uniform(3, 4.5))] = 4
    labels[ellipse(right, rng.uniform([6, 7], [8, 9]) + 3.5 * dilated)] = 3
    labels[ellipse(left, outer)] = 2
    labels[ellipse(left, radii)] = 1

    chest = ellipse(np.array([32, 31]) + rng.uniform(-1.5, 1.5, 2), rng.uniform([25, 23], [29, 27]))
    tissue = 0.3 * chest
    for angle in rng.uniform(0, 2 * np.pi, 12 * spotted):
        tissue[ellipse(32 + 21 * np.array([np.cos(angle), np.sin(angle)]), 1.6) & chest] = 0.75
    image = ndimage.gaussian_filter(np.where(labels > 0, np.array([0, 0.95, 0.08, 0.7, 1])[labels], tissue), 0.7)
    image += chest * rng.normal(0, 0.01, GRID.shape)

    for kind in ("images", "labels", "landmarks"):
        (root / f"{kind}{ending}").mkdir(parents=True, exist_ok=True)
    write_volume(root / f"images{ending}/{name}.nii.gz", image.clip(0).astype(np.float32), GRID)
    write_volume(root / f"labels{ending}/{name}.nii.gz", labels, GRID)
    _write_rows(root / f"landmarks{ending}/{name}.csv", np.stack([left, right, spine]).round(3).tolist())
    return traits


def write_phantoms(root: Path, count: int) -> None:
    """A dataset of `count` cases, of which a sixth, and at least three, are held out."""
    names = [f"chest_{index:03d}" for index in range(count)]
    traits = {name: _write_case(root, name, seed, "Tr") for seed, name in enumerate(names)}
    captions = [
        (name, CAPTION.format(*(words[choice] for words, choice in zip(TRAITS, choices, strict=True))))
        for name, choices in traits.items()
    ]
    _write_rows(root / "captions.csv", [("image", "caption"), *captions])
    # Stand-ins for an encoder's vectors, so that the demo downloads nothing: one entry per word that varies.
    vectors: dict[str, Any] = {name: np.eye(2)[choices].ravel() for name, choices in traits.items()}
    np.savez(root / "captions.npz", **vectors)
    (root / "dataset.json").write_text(json.dumps({"labels": dict(enumerate(CLASS_NAMES))}))
    (root / "splits.json").write_text(json.dumps({"val": names[: max(3, count // 6)]}))


def write_samples(folder: Path, count: int = 3) -> None:
    """Phantoms outside every dataset and a `pairs.csv`: an input for registration and for augmentation."""
    names = [f"sample_{index}" for index in range(count + 1)]
    for index, name in enumerate(names):
        _write_case(folder, name, 10**6 + index, "")
    kinds = (("", "images/{}.nii.gz"), ("_labels", "labels/{}.nii.gz"), ("_points", "landmarks/{}.csv"))
    header = [role + ending for ending, _ in kinds for role in ("fixed", "moving")]
    rows = [[path.format(name) for _, path in kinds for name in (names[0], moving)] for moving in names[1:]]
    _write_rows(folder / "pairs.csv", [header, *rows])


def _write_rows(path: Path, rows: list[Any]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
