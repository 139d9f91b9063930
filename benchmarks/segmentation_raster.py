"""Peak memory of training on a large four-band GeoTIFF and of segmenting it, through the command line (Linux).

python -m benchmarks.segmentation_raster [SIDE] [OVERRIDE ...]

The raster has 16-bit bands, and fields that differ in near infrared alone. One corner has no data, and the training
mask labels a strip of 1,024 rows. It needs 8 bytes of disk for each pixel.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio

BLOCK, FIELD = 1024, 150
PLACE = {"crs": "EPSG:32632", "transform": rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000)}


def truth(window, side):
    (top, bottom), (left, right) = window.toranges()
    rows, columns = np.ogrid[top:bottom, left:right]
    is_wet = np.random.default_rng(0).random((side // FIELD + 1,) * 2) > 0.5
    classes = is_wet[rows[:, 0] // FIELD][:, columns[0] // FIELD].view(np.uint8)
    return np.where(rows + columns > 1.75 * side, np.uint8(255), classes)


def write(root, side):
    noise = np.random.default_rng(1).integers(600, 1600, (4, BLOCK, BLOCK), np.uint16)
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "bigtiff": "if_safer", **PLACE}
    for kind in ("images", "masks"):
        (root / kind).mkdir(parents=True)
    with (
        rasterio.open(root / "images/a.tif", "w", "GTiff", side, side, 4, dtype="uint16", nodata=0, **layout) as image,
        rasterio.open(root / "masks/a.tif", "w", "GTiff", side, side, 1, dtype="uint8", nodata=255, **layout) as mask,
    ):
        for _, window in image.block_windows(1):
            classes, bands = truth(window, side), noise[:, : window.height, : window.width].copy()
            bands[3] += (classes == 0) * np.uint16(1500)
            image.write(bands * (classes != 255), window=window)
            if window.row_off < BLOCK:
                mask.write(classes, 1, window=window)


def measure(mode, *arguments):
    process = subprocess.Popen([sys.executable, "-m", "engines.main", "--mode", mode, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{mode}: failed")
    print(
        f"{mode}: {usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB at most",
        flush=True,
    )


def main(side="20000", *overrides):
    # A child's peak counts what this process held when it started the child.
    with tempfile.TemporaryDirectory() as name, rasterio.Env(GDAL_CACHEMAX=2**25):
        folder, side = Path(name), int(side)
        write(folder / "data", side)
        keys = [
            f"task.root={folder / 'data'}",
            "train.max_steps=30",
            "train.batch_size=2",
            "optimizer.lr=0.02",
            *overrides,
        ]
        measure("train", "--config", "segmentation/unet", "--run_dir", folder / "run", *keys)
        measure(
            "infer", "--run_dir", folder / "run", "--input_dir", folder / "data/images", "--output_dir", folder / "out"
        )
        with rasterio.open(folder / "out/a.tif.mask.tif") as mask:
            lies_on_it = (mask.crs, mask.transform, mask.shape) == (*PLACE.values(), (side, side))
            right = sum((mask.read(1, window=part) == truth(part, side)).sum() for _, part in mask.block_windows(1))
        print(f"On the input's grid: {lies_on_it}. Pixels right, those with no data included: {right / side**2:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
