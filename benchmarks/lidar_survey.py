"""Peak memory and time of `--mode infer` on large LAS files, with the `lidar/las` preset's network.

    python -m benchmarks.lidar_survey [--millions 1 10]

The surveys are synthetic, at 25 points per square metre: rolling ground, flat roofs and tree crowns. The weights are
random, which changes neither figure. Each size runs in a fresh process, and an empty file gives the start-up time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import laspy
import numpy as np

DENSITY = 25
CHUNK = 250_000


def write_survey(path, count):
    rng, side = np.random.default_rng(0), np.sqrt(count / DENSITY)
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.offsets, header.scales = [515_000, 6_618_000, 0], [0.01] * 3
    with laspy.open(path, "w", header=header) as writer:
        for start in range(0, count, CHUNK):
            x, y = rng.uniform(0, side, (2, min(CHUNK, count - start)))
            roof, crown = (x % 40 < 15) & (y % 40 < 15), np.hypot(x % 20 - 10, y % 40 - 28) < 4
            above = 8 * roof + crown * rng.uniform(5, 9, len(x)) + rng.normal(0, 0.03, len(x))
            points = laspy.ScaleAwarePointRecord.zeros(len(x), header=header)
            points.x, points.y, points.z = x + 515_000, y + 6_618_000, 3 * np.sin(x / 50) * np.cos(y / 70) + above
            points.intensity = rng.integers(0, 4096, len(x))
            writer.write_points(points)


def save_random_weights(folder):
    from engines import load_config, save_weights
    from funcs.lidar.task import LidarTask

    config = load_config("lidar/las")
    task = LidarTask(config.task)
    save_weights(
        folder,
        config,
        {"class_names": task.label_map.names, "surveys": [], "learnt_classes": []},
        task.build_model().state_dict(),
    )


def measure(work, count, weights):
    """(CPU seconds, peak resident bytes)."""
    inputs, outputs = work / f"in{count}", work / f"out{count}"
    if not inputs.exists():
        inputs.mkdir()
        write_survey(inputs / "survey.las", count)
    command = ["--mode", "infer", "--checkpoint", weights, "--input_dir", inputs, "--output_dir", outputs]
    with (work / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", "engines.main", *command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((work / "log").read_text())
    with laspy.open(outputs / "survey.las.labels.las") as reader:
        labelled = sum(np.count_nonzero(chunk.classification) for chunk in reader.chunk_iterator(CHUNK))
    if labelled != count:
        sys.exit(f"Only {labelled} of {count} points were labelled.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work, weights = Path(folder), Path(folder, "weights")
        # A child's peak memory counts its parent's, so this process never loads torch.
        code = f"from benchmarks.lidar_survey import *; save_random_weights(Path({str(weights)!r}))"
        subprocess.run([sys.executable, "-c", code], check=True)
        start_up, _ = measure(work, 0, weights)
        print("millions  peak GB  CPU seconds  of which start-up", flush=True)
        for millions in arguments.millions:
            seconds, peak = measure(work, int(millions * 1e6), weights)
            print(f"{millions:8g} {peak / 1e9:8.2f} {seconds:12.1f} {start_up:18.1f}", flush=True)


if __name__ == "__main__":
    main()
