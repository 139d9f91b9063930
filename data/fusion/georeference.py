"""Moving cameras from the coordinate system of their project into that of the cloud."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError

from data.fusion.cameras import Camera, Floats
from data.fusion.clouds import WorkFrame
from engines.errors import InputError

EARTH_CENTRED = CRS.from_epsg(4978)


class Poses(NamedTuple):
    """A project's cameras as it stores them, and what ties them to the Earth."""

    cameras: list[Camera]
    crs: CRS | None = None  # unset: the cameras are in the cloud's coordinates
    to_crs: Floats = np.eye(4)  # a rigid motion, from the cameras' coordinates into `crs`
    map_crs: CRS | None = None  # the projected system in which the project exports its clouds
    own_cloud: Path | None = None  # one that the poses' file names
    to_own_cloud: Floats = np.eye(4)  # from the cameras' coordinates into that cloud's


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


def in_cloud_frame(poses: Poses, cloud: Path, frame: WorkFrame, middle: Floats) -> list[Camera]:
    """Where the files leave a choice of frames, the one that puts the cameras nearest to the cloud's `middle`.

    A cloud that states no system may be in the project's own frame, its map system or UTM. The poses of a cloud in
    degrees may be in degrees too, or in its UTM zone.
    """
    if poses.own_cloud and poses.own_cloud.resolve() == cloud.resolve():
        return [moved(camera, poses.to_own_cloud) for camera in poses.cameras]
    if poses.crs is None:
        converted = [_converted(poses.cameras, frame)] if frame.is_converted else []
        return _nearest([poses.cameras] * (not converted or frame.metric.is_reprojected) + converted, middle)
    on_earth, stated = [moved(camera, poses.to_crs) for camera in poses.cameras], frame.metric.crs
    try:
        if stated is not None and stated.is_projected:
            return _reprojected(on_earth, poses.crs, stated, cloud, frame.metres_per_unit)
        x, y, z = on_earth[0].centre
        latitude, longitude, _ = Transformer.from_crs(poses.crs, 4979).transform(x, y, z)
        options = [
            _reprojected(on_earth, poses.crs, system, cloud, system.axis_info[0].unit_conversion_factor)
            for system in filter(None, (poses.map_crs, utm_zone(latitude, longitude)))
        ]
    except ProjError as error:
        raise InputError(
            f"The poses cannot be moved from '{poses.crs.name}' into the coordinates of {cloud} ({error}). "
            "Export them as an omega-phi-kappa table in the cloud's system."
        ) from error
    return _nearest([poses.cameras, *options], middle)


def _nearest(options: Sequence[list[Camera]], middle: Floats) -> list[Camera]:
    return min(filter(None, options), key=lambda cameras: float(np.linalg.norm(cameras[0].centre - middle)))


def _converted(cameras: Sequence[Camera], frame: WorkFrame) -> list[Camera]:
    """From the cloud file's coordinates, whose axes the rotations refer to. Empty if they cannot be in those."""
    points = np.array([camera.centre + np.vstack([np.zeros(3), np.eye(3) / 1000]) for camera in cameras])
    points = frame.convert(points.reshape(-1, 3)).reshape(points.shape)
    if not np.isfinite(points).all():
        return []
    axes = points[:, 1:] - points[:, :1]
    axes /= np.linalg.norm(axes, axis=2, keepdims=True)
    return [
        _placed(camera, centre, camera.rotation @ turned)
        for camera, centre, turned in zip(cameras, points[:, 0], axes, strict=True)
    ]


def _reprojected(cameras: Sequence[Camera], source: CRS, target: CRS, cloud: Path, unit: float) -> list[Camera]:
    """In a `unit` of so many metres. Heights stay the project's: PROJ would need to download a geoid."""
    transformer = Transformer.from_crs(source.to_3d(), target.to_2d().to_3d(), always_xy=True)
    points = np.array([camera.centre + np.vstack([np.zeros(3), camera.rotation]) for camera in cameras])
    x, y, z = np.moveaxis(points, 2, 0)
    points = np.stack(transformer.transform(x, y, z, errcheck=True), axis=2)
    points *= np.array([*[target.axis_info[0].unit_conversion_factor] * 2, 1]) / unit
    axes = points[:, 1:] - points[:, :1]  # each camera's own, which shows how the map turns and stretches there
    longest, _, shortest = np.linalg.svd(axes[0], compute_uv=False)
    if longest > 1.01 * shortest:
        raise InputError(
            f"{cloud} is in '{target.name}', where distances across and up differ in scale by a factor of "
            f"{longest / shortest:.2f}. Reproject it to its UTM zone."
        )
    return [_placed(camera, *pose) for camera, *pose in zip(cameras, points[:, 0], axes, strict=True)]
