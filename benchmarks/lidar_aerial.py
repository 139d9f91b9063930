"""How well a `lidar/las` run classifies surveys as they come: with strays, on slopes, in feet, thinned.

    python -m benchmarks.lidar_aerial RUN_DIR SURVEY ... [--variants clean slope ...] [--pdal PATH]

Each survey must be classified. Its variants go through `--mode infer` with their classes erased, and the written files
are scored on every original point but those never classified (0) or noise. With PDAL's command line (conda-forge has
it), ground is also found by SMRF (Pingel, Clarke and McBride, 2013) after PDAL's two noise filters. Its figure is the
best of several settings, chosen on the very file that is scored, which favours it.
"""

import argparse
import json
import subprocess
import tempfile
from itertools import product
from pathlib import Path

import laspy
import numpy as np
import pyproj

import engines
from data.formats.metric_frames import metric_frame

CLASSES = {"ground": [2], "vegetation": [3, 4, 5], "building": [6]}
COPIED = ("intensity", "return_number", "number_of_returns")
US_FOOT = 1200 / 3937
SMRF_SETTINGS = [
    {"threshold": t, "slope": s, "scalar": k} for t, (s, k) in product((0.1, 0.2, 0.5), [(0.15, 0), (0.3, 1.25)])
]


def with_strays(xyz, rng):
    """One in a thousand, 1 to 30 m too low, and five tight clusters of ten."""
    rows = np.append(rng.integers(len(xyz), size=len(xyz) // 1000), rng.integers(len(xyz), size=5).repeat(10))
    floor = np.array([xyz[np.abs(xyz[:, :2] - xyz[row, :2]).max(axis=1) < 3, 2].min() for row in rows])
    depths = np.append(rng.uniform(1, 30, len(rows) - 50), rng.uniform(1, 30, 5).repeat(10))
    strays = np.column_stack([xyz[rows, :2], floor - depths]) + rng.normal(0, 0.15, (len(rows), 3))
    return np.concatenate([xyz, strays]), np.append(np.arange(len(xyz)), rows)


def raised(height):
    return lambda xyz, rng: (xyz + np.outer(height(*xyz[:, :2].T), [0, 0, 1]), np.arange(len(xyz)))


def thinned(xyz, rng):
    rows = np.flatnonzero(rng.random(len(xyz)) < 0.2)
    return xyz[rows], rows


# Each gives new positions in metres, and the source row of each. Rows past the source's count are not scored.
VARIANTS = {
    "clean": raised(lambda x, y: 0 * x),
    "strays": with_strays,
    "slope": raised(lambda x, y: 0.2 * (0.8 * x + 0.6 * y)),
    "feet": raised(lambda x, y: 0 * x),
    "steep": raised(lambda x, y: 0.5 * x),
    "hills": raised(lambda x, y: 3 * np.sin(x / 15) * np.cos(y / 20)),
    "thinned": thinned,
    "bare": raised(lambda x, y: 0 * x),  # no intensity and no returns
}


def write_variant(source, name, target):
    """Returns the true classes, with 0 for the points that are not scored."""
    cloud = laspy.read(source)
    metres = metric_frame(source, cloud.header).to_metres(cloud.xyz)
    xyz, rows = VARIANTS[name](metres - metres.min(axis=0), np.random.default_rng(0))
    header = laspy.LasHeader(version="1.2", point_format=1)
    header.scales = np.full(3, 0.001)
    header.add_crs(pyproj.CRS(2263 if name == "feet" else 32631))  # as GeoTIFF keys: a code, and no unit
    variant = laspy.LasData(header)
    variant.xyz = xyz / (US_FOOT if name == "feet" else 1)
    for field in COPIED if name != "bare" else ():
        variant[field] = np.array(cloud[field])[rows].clip(max=header.point_format.dimension_by_name(field).max)
    variant.gps_time = np.arange(len(xyz))  # PDAL reorders points
    variant.write(target)
    truth = np.array(cloud.classification)[rows]
    truth[len(cloud) :] = 0
    return np.where(np.isin(truth, [7, 18]), 0, truth)


def iou(truth, found, codes):
    is_true, is_found = (np.isin(labels[truth > 0], codes) for labels in (truth, found))
    return (is_true & is_found).sum() / (is_true | is_found).sum() if is_true.any() else np.nan


def smrf_ground(pdal, path, truth):
    scores, result = [], path.with_name("smrf.las")
    for settings in SMRF_SETTINGS:
        smrf = {"type": "filters.smrf", "where": "Classification != 7", **settings}
        stages = [str(path), {"type": "filters.elm"}, {"type": "filters.outlier"}, smrf, str(result)]
        subprocess.run(
            [pdal, "pipeline", "--stdin"], input=json.dumps(stages).encode(), check=True, capture_output=True
        )
        cloud = laspy.read(result)
        scores.append(iou(truth, np.array(cloud.classification)[np.argsort(cloud.gps_time)], [2]))
    return max(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir")
    parser.add_argument("surveys", type=Path, nargs="+")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--checkpoint", default="latest", help="`best` was chosen on the validation tiles")
    parser.add_argument("--pdal")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "in"), Path(folder, "out")
        inputs.mkdir()
        cases = {
            f"{path.stem[:24]} {name}.las": (path, name) for path in arguments.surveys for name in arguments.variants
        }
        truths = {file: write_variant(*case, inputs / file) for file, case in cases.items()}
        options = {"run_dir": arguments.run_dir, "checkpoint": arguments.checkpoint, "output_dir": outputs}
        engine = engines.Engine(None, "infer", input_dir=inputs, overrides=["task.inference.pictures=false"], **options)
        lines = {line["input"]: line for line in engine.infer()}
        print(f"{'IoU':34}{''.join(f'{name:>11}' for name in (*CLASSES, 'mean', 'SMRF', 'warnings'))}")
        for file, truth in truths.items():
            found = np.array(laspy.read(outputs / lines[file]["outputs"]["labels"]).classification)
            scores = [iou(truth, found, codes) for codes in CLASSES.values()]
            has_smrf = arguments.pdal and cases[file][1] not in ("feet", "bare")
            scores += [np.nanmean(scores), smrf_ground(arguments.pdal, inputs / file, truth) if has_smrf else np.nan]
            cells = "".join(f"{score:11.3f}" for score in scores).replace("nan", "  -")
            print(f"{file.removesuffix('.las'):34}{cells}{len(lines[file].get('warnings', [])):11}", flush=True)


if __name__ == "__main__":
    main()
