"""An OpenDroneMap project against its hand conversion to a pose table, and with its cloud out of place.

The project is made from classified aerial LiDAR tiles: their surface, intensity and classes are
photographed by four oblique cameras through OpenSfM's Brown model. About a CPU-minute.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import laspy
import numpy as np
from PIL import Image
from pyproj import CRS, Transformer
from scipy import ndimage
from scipy.spatial.transform import Rotation

from data.formats import las
from engines import Engine

ZONE, ORIGIN = 32631, np.array([650_000.0, 5_400_000.0, 0.0])
WIDTH, HEIGHT, CELL = 900, 600, 0.4
BROWN = {"focal_x": 0.68, "focal_y": 0.68, "c_x": 0.004, "c_y": -0.006, "k1": -0.1, "k2": 0.03, "p1": 1e-3, "p2": -5e-4}
SHIFTS = [(0, 0, -47), (0, 0, -20), (0, 0, -2), (0, 0, 20), (5, 0, 0), (0, -2, 0), (-8, 11, -20), (70, 0, 0)]  # metres
TURNS = [10, 90]  # degrees
CLASS_OF_CODE = {3: 1, 4: 1, 5: 1, 6: 2}  # vegetation and buildings; the rest is ground


def rasters(paths):
    """The height, brightness and class of each cell's highest point."""
    clouds = [laspy.read(path) for path in paths]
    xyz = np.concatenate([cloud.xyz for cloud in clouds])
    codes, intensity = (np.concatenate([np.array(c[name]) for c in clouds]) for name in ("classification", "intensity"))
    xyz, order = xyz - [*xyz[:, :2].min(0), np.median(xyz[:, 2])], xyz[:, 2].argsort()
    top = np.full((xyz[:, :2].max(0) / CELL + 1).astype(int), -1)
    top[tuple((xyz[order, :2] / CELL).astype(int).T)] = order
    top = top[tuple(ndimage.distance_transform_edt(top < 0, return_indices=True)[1])]
    classes = np.array([CLASS_OF_CODE.get(code, 0) for code in range(256)], np.uint8)[codes[top]]
    brightness = np.clip(intensity[top] / np.quantile(intensity, 0.98), 0, 1)
    return ndimage.median_filter(xyz[top, 2], 3), brightness, ndimage.median_filter(classes, 3)


def pixel_rays():
    """(H·W, 3) in the camera's frame: the lens formula of OpenSfM's documentation, inverted by iteration."""
    v, u = np.mgrid[:HEIGHT, :WIDTH].reshape(2, -1)
    goal_x = ((u - (WIDTH - 1) / 2) / WIDTH - BROWN["c_x"]) / BROWN["focal_x"]
    goal_y = ((v - (HEIGHT - 1) / 2) / WIDTH - BROWN["c_y"]) / BROWN["focal_y"]
    x, y, (k1, k2, p1, p2) = goal_x, goal_y, (BROWN[name] for name in ("k1", "k2", "p1", "p2"))
    for _ in range(8):
        s = x * x + y * y
        radial = 1 + k1 * s + k2 * s * s
        x, y = (
            (goal_x - 2 * p1 * x * y - p2 * (s + 2 * x * x)) / radial,
            (goal_y - 2 * p2 * x * y - p1 * (s + 2 * y * y)) / radial,
        )
    return np.column_stack([x, y, np.ones_like(x)])


def first_cells(heights, centre, rays):
    """The cell at which each ray first passes under the surface. The model is mirrored past its edges."""
    found, active = np.zeros((2, len(rays)), int), np.arange(len(rays))
    slopes, shape = (rays[:, :2] / rays[:, 2:]).T, np.array(heights.shape)[:, None]
    for z in np.arange(heights.max(), heights.min() - CELL, -CELL / 2):
        cells = np.floor((centre[:2, None] + slopes[:, active] * (z - centre[2])) / CELL).astype(int) % (2 * shape)
        cells = np.minimum(cells, 2 * shape - 1 - cells)
        hit = heights[tuple(cells)] >= z
        found[:, active[hit]], active = cells[:, hit], active[~hit]
    return tuple(found.reshape(2, HEIGHT, WIDTH))


def write_project(folder, heights, brightness, classes):
    """Also the hand conversion, as `by_hand/poses.csv` and `by_hand/lens.xml`."""
    for name in ("images", "scores", "opensfm", "odm_georeferencing", "by_hand"):
        (folder / name).mkdir(parents=True)
    rng, rays, shots, rows = np.random.default_rng(0), pixel_rays(), {}, ["filename,x,y,z,omega,phi,kappa"]
    for index, kappa in enumerate((5, 95, 185, 275)):
        to_world = Rotation.from_euler("xz", [25, kappa], degrees=True)  # of a camera that looks along its -z
        rotation = np.diag([1, -1, -1]) @ to_world.as_matrix().T
        centre = np.append(CELL * np.array(heights.shape) / 2 + rng.uniform(-15, 15, 2), 0) - 85 * rotation[2]
        cells = first_cells(heights, centre, rays @ rotation)
        grey = ndimage.gaussian_filter(brightness[cells], 1) * rng.uniform(0.7, 1) + rng.normal(0, 0.02, cells[0].shape)
        Image.fromarray(np.uint8(255 * grey.clip(0, 1))).convert("RGB").save(folder / f"images/DJI_{index}.JPG")
        doubt = ndimage.zoom(rng.normal(0, 0.3, (3, HEIGHT // 30, WIDTH // 30)), (1, 30, 30), order=1)
        mask = (np.eye(3)[classes[cells]].transpose(2, 0, 1) + doubt).argmax(0)
        Image.fromarray(mask.astype(np.uint8)).save(folder / f"scores/DJI_{index}.png")
        pose = {"rotation": [*Rotation.from_matrix(rotation).as_rotvec()], "translation": [*(-rotation @ centre)]}
        shots[f"DJI_{index}.JPG"] = {"camera": "v2 dji", **pose}
        values = (*(centre + ORIGIN), *to_world.as_euler("XYZ", degrees=True))
        rows.append(",".join([f"DJI_{index}", *(f"{value:.3f}" for value in values)]))
    latitude, longitude = Transformer.from_crs(ZONE, 4326).transform(*ORIGIN[:2])
    lens = {"projection_type": "brown", "width": WIDTH, "height": HEIGHT, "k3": 0, **BROWN}
    place = {"latitude": latitude, "longitude": longitude, "altitude": 0}
    reconstruction = [{"cameras": {"v2 dji": lens}, "shots": shots, "reference_lla": place}]
    (folder / "opensfm/reconstruction.json").write_text(json.dumps(reconstruction))
    (folder / "by_hand/poses.csv").write_text("\n".join(rows))
    terms = {"width": WIDTH, "height": HEIGHT, "f": BROWN["focal_x"] * WIDTH, "k1": BROWN["k1"], "k2": BROWN["k2"]}
    terms |= {"cx": BROWN["c_x"] * WIDTH, "cy": BROWN["c_y"] * WIDTH, "p1": BROWN["p2"], "p2": BROWN["p1"]}
    elements = "".join(f"<{name}>{value}</{name}>" for name, value in terms.items())
    (folder / "by_hand/lens.xml").write_text(f"<calibration>{elements}</calibration>")


def fuse(folder, xyz, *overrides):
    """The line of `predictions.jsonl`, and the labels unless the scene is refused."""
    las.write_points(folder / "odm_georeferencing/odm_georeferenced_model.laz", xyz, {}, crs=CRS(ZONE))
    output = Path(tempfile.mkdtemp(dir=folder.parent))
    (line,) = Engine("fusion/mean", "infer", run_dir=output, output_dir=output, overrides=overrides).infer(folder)
    return line, None if "error" in line else np.array(laspy.read(output / line["outputs"]["cloud"]).pred_class)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", nargs="+", type=Path, help="adjacent LAS or LAZ tiles, in metres, with ASPRS classes")
    parser.add_argument("--keep", type=Path, help="a new folder in which the project and the outputs stay")
    args = parser.parse_args()
    logging.getLogger("stepkeel").setLevel(logging.ERROR)
    heights, brightness, classes = rasters(args.tiles)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)) / "project"
        write_project(folder, heights, brightness, classes)
        xyz = np.column_stack([CELL * (np.argwhere(np.isfinite(heights)) + 0.5), heights.ravel()]) + ORIGIN
        line, labels = fuse(folder, xyz)
        by_hand = fuse(folder, xyz, "task.prepare.cameras=by_hand/poses.csv")[1]
        right = (labels == classes.ravel())[labels != 255].mean()
        print(f"{len(labels):,} points, {line['coverage']:.1%} seen, {right:.1%} of those right")
        print(f"In place, it is moved by {line['applied_offset']}")
        print(f"The same label from the hand conversion: {(labels == by_hand).mean():.2%}")
        wrong = {f"Shifted by {shift} m": xyz + shift for shift in SHIFTS}
        for angle in TURNS:
            turn = Rotation.from_euler("z", angle, degrees=True)
            wrong[f"Turned by {angle}°"] = turn.apply(xyz - xyz.mean(0)) + xyz.mean(0)
        for name, cloud in wrong.items():
            as_it_lies, (line, aligned) = fuse(folder, cloud, "task.prepare.align=false")[1], fuse(folder, cloud)
            outcome = "refused" if aligned is None else f"{(aligned != labels).mean():.1%} at {line['applied_offset']}"
            print(f"{name}: {(as_it_lies != labels).mean():.1%} of labels change as it lies; aligned, {outcome}")


if __name__ == "__main__":
    main()
