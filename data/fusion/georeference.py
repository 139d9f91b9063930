"""Moving cameras from the coordinate system of their project into that of the cloud."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError

from data.fusion.cameras import Camera, Floats
from data.fusion.clouds import locate_cloud
from engines.errors import InputError

EARTH_CENTRED = CRS.from_epsg(4978)


class Poses(NamedTuple):
    """A project's cameras as it stores them, and what ties them to the Earth."""

    cameras: list[Camera]
    crs: CRS | None = None  # unset: the cameras are in the cloud's coordinates
    to_crs: Floats = np.eye(4)  # a rigid motion, from the cameras' coordinates into `crs`
    map_crs: CRS | None = None  # the projected system in which the project exports its clouds


def moved(camera: Camera, motion: Floats) -> Camera:
    """By a (4, 4) rotation and translation, with any uniform scale."""
    return _placed(camera, motion[:3, :3] @ camera.centre + motion[:3, 3], camera.rotation @ motion[:3, :3].T)


def _placed(camera: Camera, centre: Floats, axes: Floats) -> Camera:
    left, _, right = np.linalg.svd(axes)  # the nearest rotation
    return replace(camera, rotation=left @ right, centre=centre)


def utm_zone(latitude: float, longitude: float) -> CRS:
    return CRS.from_epsg((32600 if latitude >= 0 else 32700) + int((longitude + 180) // 6) % 60 + 1)


def east_north_up(latitude: float, longitude: float, altitude: float) -> Floats:
    """The (4, 4) motion from a topocentric frame at this place into `EARTH_CENTRED`."""
    phi, lam = np.radians([latitude, longitude])
    up = np.array([np.cos(phi) * np.cos(lam), np.cos(phi) * np.sin(lam), np.sin(phi)])
    east = np.array([-np.sin(lam), np.cos(lam), 0])
    origin = Transformer.from_crs(4979, EARTH_CENTRED).transform(latitude, longitude, altitude)
    return np.vstack([np.column_stack([east, np.cross(up, east), up, origin]), [0, 0, 0, 1]])


def in_cloud_frame(poses: Poses, cloud: Path) -> list[Camera]:
    """A cloud that states no system may be in the project's own frame, its map system or UTM: the nearest is taken."""
    if poses.crs is None:
        return poses.cameras
    on_earth = [moved(camera, poses.to_crs) for camera in poses.cameras]
    stated, middle = locate_cloud(cloud)
    try:
        if stated is not None and stated.is_projected:
            return _reprojected(on_earth, poses.crs, stated, cloud)
        x, y, z = on_earth[0].centre
        latitude, longitude, _ = Transformer.from_crs(poses.crs, 4979).transform(x, y, z)
        systems = filter(None, (poses.map_crs, utm_zone(latitude, longitude)))
        options = [poses.cameras, *(_reprojected(on_earth, poses.crs, system, cloud) for system in systems)]
    except ProjError as error:
        raise InputError(
            f"The poses cannot be moved from '{poses.crs.name}' into the coordinates of {cloud} ({error}). "
            "Export them as an omega-phi-kappa table in the cloud's system."
        ) from error
    return min(options, key=lambda cameras: float(np.linalg.norm(cameras[0].centre - middle)))


def _reprojected(cameras: Sequence[Camera], source: CRS, target: CRS, cloud: Path) -> list[Camera]:
    """Heights stay those of the project: a geoid is not applied, as PROJ would need to download one."""
    transformer = Transformer.from_crs(source.to_3d(), target.to_2d().to_3d(), always_xy=True)
    points = np.array([camera.centre + np.vstack([np.zeros(3), camera.rotation]) for camera in cameras])
    x, y, z = np.moveaxis(points, 2, 0)
    points = np.stack(transformer.transform(x, y, z, errcheck=True), axis=2)
    points[..., 2] /= target.axis_info[-1].unit_conversion_factor
    axes = points[:, 1:] - points[:, :1]  # each camera's own, which shows how the map turns and stretches there
    longest, _, shortest = np.linalg.svd(axes[0], compute_uv=False)
    if longest > 1.01 * shortest:
        raise InputError(
            f"{cloud} is in '{target.name}', where distances across and up differ in scale by a factor of "
            f"{longest / shortest:.2f}. Reproject it to its UTM zone, with heights in metres."
        )
    return [_placed(camera, *pose) for camera, *pose in zip(cameras, points[:, 0], axes, strict=True)]
