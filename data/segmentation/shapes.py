"""Synthetic pictures of discs and boxes in random colours, with masks, for trying segmentation with no data."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_WIDTH, _HEIGHT = 80, 64


def write_shapes(folder: Path, count: int, seed: int) -> None:
    """`images/` and `masks/`, with the classes background, disc and box. Colour says nothing about the class."""
    rng = np.random.default_rng(seed)
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        photo = Image.new("RGB", (_WIDTH, _HEIGHT), tuple(rng.integers(0, 90, 3)))
        mask = Image.new("L", photo.size)
        for label in rng.integers(1, 3, 4).tolist():
            centre, radius = rng.integers(0, photo.size), rng.integers(6, 13)
            box, colour = [*(centre - radius), *(centre + radius)], tuple(rng.integers(90, 256, 3))
            for draw, fill in ((ImageDraw.Draw(photo), colour), (ImageDraw.Draw(mask), label)):
                (draw.ellipse if label == 1 else draw.rectangle)(box, fill)
        noisy = np.asarray(photo) + rng.normal(0, 8, (_HEIGHT, _WIDTH, 3))
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(folder / "images" / f"{index:04}.png")
        mask.save(folder / "masks" / f"{index:04}.png")
