"""A `lidar/las` run on stepped ground, and on surveys that have been cut into files.

    python -m benchmarks.lidar_landforms RUN_DIR [SURVEY ...]

The land and the hall are synthetic. The hall and each SURVEY are classified as one file and as sixteen, cut off the
network's own grid, and the two results are compared.
"""

import argparse
import tempfile
import time
from pathlib import Path

import laspy
import numpy as np
import pyproj
import rasterio

import engines
from data.formats import las

ORIGIN = np.array([412_345, 5_432_109, 200])


def flight(along, tread, rise, degrees):
    """Heights of a flight of steps whose faces slope by `degrees`."""
    face = rise / np.tan(np.radians(degrees))
    return rise * (along // tread + (1 - (tread - along % tread) / face).clip(min=0))


LANDS = {
    "quarry, 8 m faces at 70°": lambda x, y: flight(np.hypot(x - 60, y - 60).clip(max=54), 18, 8, 70),
    "terraces, 2.5 m at 70°": lambda x, y: flight(x, 15, 2.5, 70),
    "terraces, 3 m walls, askew": lambda x, y: flight(0.8 * x + 0.6 * y, 11, 3, 90),
    "terraced hill, 3 m at 55°": lambda x, y: flight((72 - np.hypot(x - 60, y - 60)).clip(min=0), 14, 3, 55),
}


def write_land(path, height, side, density):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, side, (2, density * side**2))
    z = height(x, y)
    xyz = np.c_[x, y, z + rng.normal(0, 0.03, len(x))] + ORIGIN
    path.parent.mkdir(exist_ok=True)
    las.write_points(path, xyz, {"intensity": rng.integers(800, 1200, len(x))}, crs=pyproj.CRS(32632))
    return z


def classify(run_dir, source):
    """Each input's output files, and the CPU seconds."""
    start, folder = time.process_time(), source.with_name(f"{source.name} classified")
    overrides = ["task.inference.pictures=false", "task.inference.terrain_cell=1"]
    lines = engines.Engine(
        None, "infer", run_dir=run_dir, input_dir=source, output_dir=folder, overrides=overrides
    ).infer()
    files = {line["input"]: {kind: folder / name for kind, name in line["outputs"].items()} for line in lines}
    return files, time.process_time() - start


def classes(files):
    return np.array(laspy.read(files["labels"]).classification)


def compare_cut(run_dir, source, work, is_roof=None):
    cloud = laspy.read(source)
    pieces = ((cloud.xyz[:, :2] - cloud.header.mins[:2]) / np.ptp(cloud.xyz[:, :2], axis=0) * 4).astype(int).clip(
        0, 3
    ) @ [4, 1]
    for name in ("one", "cut"):
        (work / name).mkdir(parents=True)
    cloud.write(work / "one/a.las")
    for number in np.unique(pieces):
        laspy.LasData(cloud.header.copy(), cloud.points[pieces == number].copy()).write(work / f"cut/{number}.las")
    (one, one_time), (cut, cut_time) = (classify(run_dir, work / name) for name in ("one", "cut"))
    whole, errors = classes(one["a.las"]), []
    joined = np.zeros_like(whole)
    with rasterio.open(one["a.las"]["terrain"]) as terrain:
        for name, files in cut.items():
            joined[pieces == int(Path(name).stem)] = classes(files)
            with rasterio.open(files["terrain"]) as part:
                window = terrain.window(*part.bounds).round_offsets().round_lengths()
                errors.append(abs(part.read(1, masked=True) - terrain.read(1, window=window, masked=True)).compressed())
    errors = np.concatenate(errors)
    roofs = "" if is_roof is None else f" {np.mean(joined[is_roof] == 6):.1%} of the roof is building."
    print(
        f"{source.name} in 16 files: {np.mean(whole != joined):.2%} of classes change, and the terrain by "
        f"{np.quantile(errors, 0.99):.3f} at the 99th percentile and {errors.max():.2f} at most, in "
        f"{cut_time / one_time:.2f} times the CPU time.{roofs}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("surveys", type=Path, nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for number, height in enumerate(LANDS.values()):
            write_land(work / f"lands/{number}.las", height, 120, 8)
        for name, files in zip(LANDS, classify(arguments.run_dir, work / "lands")[0].values(), strict=True):
            print(f"{name}: {np.mean(classes(files) == 2):.1%} ground")
        hall = write_land(work / "hall.las", lambda x, y: 8.0 * ((abs(x - 100) < 60) & (abs(y - 100) < 40)), 200, 4)
        compare_cut(arguments.run_dir, work / "hall.las", work / "hall", hall > 0)
        for number, path in enumerate(arguments.surveys):
            compare_cut(arguments.run_dir, path, work / str(number))


if __name__ == "__main__":
    main()
