"""Tiny datasets in each supported layout, written with NumPy and laspy alone."""

import json

import laspy
import numpy as np

from data.lidar.surveys.files import open_survey
from data.lidar.surveys.reader import SurveyReader

POINTS = 200


def read_survey(path, settings, attributes):
    with open_survey(path, settings) as file:
        return SurveyReader(settings, attributes).read(file)[0]


def _save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array) if path.suffix == ".npy" else array.tofile(path)


def _cloud(seed):
    """Positions, intensity, and whether each point is high."""
    rng = np.random.default_rng(seed)
    xyz = rng.uniform([-9, -9, -2], [9, 9, 1], (POINTS, 3))
    return xyz, rng.random(POINTS), xyz[:, 2] > -0.5


def write_kitti(root, sequences=(0, 8, 11)):
    for sequence in sequences:
        for frame in range(2):
            folder, (xyz, intensity, high) = root / f"sequences/{sequence:02d}", _cloud([sequence, frame])
            _save(folder / f"velodyne/{frame:06d}.bin", np.column_stack([xyz, intensity]).astype("<f4"))
            labels = np.where(high, 252 + (7 << 16), 40).astype("<u4")  # a moving car with an instance id, or road
            if sequence < 11:
                _save(folder / f"labels/{frame:06d}.label", labels)
            if sequence < 8:
                _save(
                    folder / f"scribbles/{frame:06d}.label", np.where(np.arange(POINTS) < 20, labels, 0).astype("<u4")
                )
    return root


def write_nuscenes(root, version="v1.0-mini", scenes=(61, 553, 103)):
    tables = {"scene": [], "sample": [], "sample_data": [], "lidarseg": []}
    for number in scenes:
        token, (xyz, intensity, high) = f"token{number}", _cloud(number)
        scan, labels = f"samples/LIDAR_TOP/{number}.pcd.bin", f"lidarseg/{version}/{token}_lidarseg.bin"
        _save(root / scan, np.column_stack([xyz, 255 * intensity, np.arange(POINTS) % 32]).astype("<f4"))
        tables["scene"].append({"token": f"scene{number}", "name": f"scene-{number:04d}"})
        tables["sample"].append({"token": f"sample{number}", "scene_token": f"scene{number}"})
        for other, name in [("", scan), ("sweep", "sweeps/LIDAR_TOP/a.pcd.bin"), ("camera", "samples/CAM_BACK/a.jpg")]:
            tables["sample_data"].append({"token": token + other, "sample_token": f"sample{number}", "filename": name})
        if "test" not in version:
            _save(root / labels, np.where(high, 17, 24).astype("u1"))
            tables["lidarseg"].append({"token": token, "sample_data_token": token, "filename": labels})
    (root / version).mkdir()
    for name, rows in tables.items():
        (root / version / f"{name}.json").write_text(json.dumps(rows))
    return root


def write_waymo(root):
    for split in ("train", "val_with_label"):
        for frame in range(2):
            xyz, intensity, high = _cloud([len(split), frame])
            rows = np.column_stack([np.linalg.norm(xyz, axis=1), 9 * intensity, intensity, xyz, np.where(high, 1, 18)])
            _save(root / split / f"first/part/segment_{frame}.npy", rows[:150])
            _save(root / split / f"second/part/segment_{frame}.npy", rows[150:])
    return root


def write_survey(path, count=3000, origin=(515_000, 6_618_000, 900), feet=False, extent=70):
    """Ground with roofs, and ten points of vendor code 208. `gps_time` numbers the points."""
    rng = np.random.default_rng(0)
    xyz = rng.integers(0, [extent * 100, extent * 60, 20], (count, 3)) / 100
    roof = (xyz[:, 0] % 20 < 8) & (xyz[:, 1] % 20 < 8)
    xyz[roof, 2] += 6
    unit = 0.3048 if feet else 1
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.offsets, header.scales = np.array(origin) / unit, np.full(3, 0.01 / unit)
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(f'LOCAL_CS["grid",UNIT["unit",{unit}]]'))
    cloud = laspy.LasData(header)
    cloud.xyz = (xyz + origin) / unit
    cloud.classification = np.where(np.arange(count) < 10, 208, np.where(roof, 6, 2))
    cloud.intensity, cloud.gps_time = rng.integers(0, 60_000, count), np.arange(count)
    path.parent.mkdir(parents=True, exist_ok=True)
    cloud.write(path)
    return path
