"""OpenSfM's `reconstruction.json`, which OpenDroneMap writes too, and its `cameras.json`.

Lens terms are in units of the photo's long side, from the photo's middle. A pose takes the world to the camera.
"""

from pathlib import Path
from typing import Any

import numpy as np
from pyproj import CRS, Transformer
from scipy.spatial.transform import Rotation

from data.formats.text import read_json
from data.fusion.cameras import Camera, Floats, Lens
from data.fusion.georeference import EARTH_CENTRED, Poses, east_north_up, utm_zone
from data.fusion.scene_parts import parsing
from engines.errors import InputError

_MODELS = ("perspective", "simple_radial", "radial", "brown")
_FIX = "Use the project's opensfm/reconstruction.json."


def parse_reconstruction(path: Path, stated: Any) -> Poses:
    """Partial reconstructions share a frame only if they are georeferenced; otherwise the first is read."""
    with parsing(f"{path} is not as OpenSfM writes it", _FIX):
        reference = stated[0].get("reference_lla") or {}
        place = [float(reference.get(key, 0)) for key in ("latitude", "longitude", "altitude")]
        cameras: dict[str, Camera] = {}
        for part in stated if any(place) else stated[:1]:
            used = {shot["camera"] for shot in part["shots"].values()}
            lenses = {name: _lens(path, part["cameras"][name]) for name in used}
            for name, shot in part["shots"].items():
                rotation = Rotation.from_rotvec(shot["rotation"]).as_matrix()
                centre = -rotation.T @ np.array(shot["translation"], float)
                cameras.setdefault(name, Camera(name, lenses[shot["camera"]], rotation, centre))
        if not cameras or not (abs(place[0]) <= 90 and abs(place[1]) <= 180):
            raise ValueError("it has no shots, or its reference_lla is not on the globe")
    poses = list(cameras.values())
    return Poses(poses, *_frame(path, *place)) if any(place) else Poses(poses)


def _frame(path: Path, latitude: float, longitude: float, altitude: float) -> tuple[CRS, Floats]:
    """OpenSfM's axes point to true east and north. OpenDroneMap turns them to UTM's, which are up to 3° off, puts the
    origin on a whole metre, and keeps the first file as `reconstruction.topocentric.json`. Its early versions left
    the axes alone, and wrote `geocoords_transformation.txt`.
    """
    origins = {}
    for offset in (0, -0.5, 0.5):  # the zone is that of the first photo, so a site on a border may use the next one
        zone = utm_zone(latitude, longitude + offset)
        origins[zone] = np.array(Transformer.from_crs(4326, zone).transform(latitude, longitude))
    whole = [zone for zone, origin in origins.items() if np.abs(origin - np.rint(origin)).max() < 1e-3]
    folder = path.resolve().parent
    is_early = (folder / "geocoords_transformation.txt").exists() and not any(folder.glob("*.topocentric.json"))
    if "topocentric" in path.name or is_early or not (whole or "opensfm" in (folder.name, path.parent.name)):
        return EARTH_CENTRED, east_north_up(latitude, longitude, altitude)
    zone, shift = next(iter(whole or origins)), np.eye(4)
    shift[:3, 3] = *origins[zone], altitude
    return zone, shift


def read_lenses(path: Path) -> dict[str, Lens]:
    """`cameras.json` or `camera_models.json`."""
    with parsing(f"{path} is not as OpenSfM writes it", _FIX):
        return {name: _lens(path, terms) for name, terms in read_json(path).items()}


def _lens(path: Path, terms: dict[str, Any]) -> Lens:
    if (model := terms.get("projection_type", "perspective")) not in _MODELS:
        raise InputError(
            f"{path} has a {model} camera; the supported ones are {', '.join(_MODELS)}. Use the undistorted photos "
            "and reconstruction: task.prepare.images=opensfm/undistorted/images, and task.prepare.cameras likewise."
        )
    width, height = int(terms["width"]), int(terms["height"])
    side = max(width, height)
    fx, fy = (side * terms[key if key in terms else "focal"] for key in ("focal_x", "focal_y"))
    cx, cy = width / 2 + side * terms.get("c_x", 0), height / 2 + side * terms.get("c_y", 0)
    return Lens(width, height, fx, fy, cx, cy, **{key: terms.get(key, 0.0) for key in ("k1", "k2", "k3", "p1", "p2")})
