"""Time and peak memory of preparing 5 million points against 50 photos, and how the time scales.

Rolling ground of 200 m × 200 m under a grid of 3-megapixel photos with 11 classes. Each size runs in a fresh process;
the time leaves out its imports. About three CPU-minutes, and 4 GB of temporary files.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from data.formats import las
from data.fusion.cameras import Camera, Lens
from data.fusion.metashape import write_calibration
from data.fusion.omega_phi_kappa import write_poses
from data.fusion.options import PrepareOptions
from data.fusion.synthetic_files import ORIGIN

LENS = Lens(2000, 1500, 1600, 1600, 1000, 750, k1=-0.05, k2=0.01)


def write_scene(folder, points, photos):
    rng = np.random.default_rng(0)
    for name in ("images", "scores"):
        (folder / name).mkdir(parents=True)
    x, y = rng.uniform(0, 200, (2, points))
    xyz = np.column_stack([x, y, 3 * np.sin(x / 9) * np.cos(y / 7)]) + ORIGIN
    las.write_points(folder / "cloud.las", xyz, {"ground_truth": rng.integers(11, size=points, dtype=np.uint8)})
    texture = Image.fromarray(rng.integers(256, size=(375, 500, 3), dtype=np.uint8))
    texture.resize((LENS.width, LENS.height)).save(folder / "photo.jpg")
    np.save(folder / "scores.npy", rng.dirichlet(np.ones(11), (375, 500)).transpose(2, 0, 1).astype(np.float16, "C"))
    cameras = []
    for index in range(photos):
        centre = ORIGIN + np.array([200 * (index + 0.5) / photos, 200 * (index * 0.618 % 1), 90])
        cameras.append(Camera(f"{index:03}", LENS, np.diag([1.0, -1, -1]), centre))
        (folder / "images" / f"{index:03}.jpg").hardlink_to(folder / "photo.jpg")
        (folder / "scores" / f"{index:03}.npy").hardlink_to(folder / "scores.npy")
    write_poses(folder / "poses.txt", cameras)
    write_calibration(folder / "lens.xml", LENS)


def prepare(folder):
    from funcs.fusion.prepare import prepare_scenes

    start = time.process_time()
    options = PrepareOptions(align=False)  # the photos are noise: their agreement is measured, and would be refused
    (report,) = prepare_scenes(folder / "scene", folder / "batches", options)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts kibibytes
    return time.process_time() - start, peak_bytes, report["mean_views"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=5_000_000)
    parser.add_argument("--photos", type=int, default=50)
    args = parser.parse_args()
    sizes = [(args.points, args.photos), (args.points // 5, args.photos), (args.points // 5, args.photos // 5)]
    seconds, spawn = [], multiprocessing.get_context("spawn")
    for points, photos in sizes:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
            write_scene(Path(folder, "scene"), points, photos)
            took, peak, views = process.submit(prepare, Path(folder)).result()
        seconds.append(took)
        print(f"{points:>10,} points {photos:3} photos: {took:5.1f} CPU-s, {peak / 1e9:.2f} GB, {views:.1f} views each")
    print(f"5× the points: {seconds[0] / seconds[1]:.1f}× the time; 5× the photos: {seconds[1] / seconds[2]:.1f}×")


if __name__ == "__main__":
    main()
