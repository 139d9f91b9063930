"""A synthetic village as a scene folder, laid out as a GridNet-HD zone is."""

from pathlib import Path

import numpy as np
from PIL import Image

from data.formats import las
from data.fusion import synthetic
from data.fusion.cameras import Camera
from data.fusion.metashape import write_calibration
from data.fusion.omega_phi_kappa import write_poses

ORIGIN = np.array([2_540_000.0, 5_180_000.0, 430.0])  # as far from zero as real surveys are


def write_village(folder: Path, seed: list[int], photos: int, points: int, degraded: bool) -> None:
    """Photos and masks; with `points`, also a labelled cloud and slightly wrong poses.

    The same seed gives the same village, flight and cloud, whether or not the photos are degraded.
    """
    layout, flaws, survey = np.random.default_rng(seed).spawn(3)
    village, cameras = synthetic.Village(layout), synthetic.fly_around(layout, photos)
    for name in ("images", "masks", *(("pose", "lidar") if points else ())):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for camera in cameras:
        picture, mask = village.photograph(camera)
        pixels = np.rint(255 * (synthetic.degrade(flaws, picture) if degraded else picture)).astype(np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{camera.name}.png", compress_level=1)
        Image.fromarray(mask).save(folder / "masks" / f"{camera.name}.png")
    if points:
        measured = [synthetic.mismeasure(survey, camera) for camera in cameras]
        poses = [Camera(camera.name, camera.lens, camera.rotation, camera.centre + ORIGIN) for camera in measured]
        write_poses(folder / "pose" / "cameras_pose.txt", poses)
        write_calibration(folder / "pose" / "camera_calibration.xml", synthetic.LENS)
        scan = village.scan(survey, points)
        las.write_points(folder / "lidar" / f"{folder.name}.laz", scan.xyz + ORIGIN, {"ground_truth": scan.labels})
