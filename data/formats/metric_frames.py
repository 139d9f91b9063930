"""A cloud's coordinates as metres with z up, whichever system its file is in."""

import re
from dataclasses import dataclass
from pathlib import Path

import laspy
import numpy as np
from numpy.typing import NDArray
from pyproj import CRS, Transformer
from pyproj.crs import GeographicCRS, ProjectedCRS
from pyproj.crs.coordinate_operation import UTMConversion
from pyproj.enums import TransformDirection

from data.formats.crs import looks_like_degrees, read_crs, stated_units, stated_wkt, states_degrees
from engines.errors import InputError, warn

Floats = NDArray[np.float64]

EARTH_RADII = (6.34e6, 6.40e6)  # metres, from the poles to above the highest ground
_HIGHEST = 50_000  # no ground lies higher, in metres or in feet
_WIDEST = 1e6  # metres; across this, UTM's scale changes by 1%


@dataclass(frozen=True, eq=False)
class MetricFrame:
    """Degrees, earth-centred and Mercator coordinates are projected to their UTM zone. Others are only scaled."""

    units: Floats  # (3,) metres in a unit of `crs`
    crs: CRS | None = None  # the UTM zone if reprojected, else the file's own system
    is_stated: bool = True  # false: the file names no unit, and is taken as metres
    projection: Transformer | None = None

    @classmethod
    def of_unit(cls, metres: float, crs: CRS | None = None) -> "MetricFrame":
        return cls(np.full(3, float(metres)), crs)

    @property
    def is_reprojected(self) -> bool:
        return self.projection is not None

    def to_metres(self, xyz: Floats) -> Floats:
        """(N, 3)."""
        return self._projected(xyz, TransformDirection.FORWARD) * self.units

    def from_metres(self, xyz: Floats) -> Floats:
        return self._projected(xyz / self.units, TransformDirection.INVERSE)

    def bounds(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """In metres, of a box in the file's coordinates."""
        places = self.to_metres(np.stack(np.meshgrid(*np.linspace(low, high, 5).T), axis=-1).reshape(-1, 3))
        return places.min(axis=0), places.max(axis=0)

    def _projected(self, xyz: Floats, direction: TransformDirection) -> Floats:
        if self.projection is None:
            return xyz
        return np.column_stack(self.projection.transform(xyz[:, 0], xyz[:, 1], xyz[:, 2], direction=direction))


def metric_frame(path: Path, header: laspy.LasHeader) -> MetricFrame:
    """From the header alone. Heights with no unit of their own take the horizontal one, and metres beside degrees."""
    system, (across, up), corners = read_crs(header), stated_units(header), np.array([header.mins, header.maxs])
    if system is None and stated_wkt(header):
        warn(f"{path.name} states a coordinate system that PROJ cannot read. Set it anew, as `pdal translate` can.")
    if system is None and header.point_count:
        if states_degrees(header):
            system = CRS(4326)
        elif across is None and (system := _unstated_system(corners, header.scales)):
            warn(f"{path.name} states no coordinate system. Its coordinates were taken as WGS 84, {system.type_name}.")
    if system is not None and system.is_geographic and (np.abs(corners[:, :2]) > (400, 100)).any():
        warn(f"{path.name} says that it is in degrees, but its x and y are too large for that.")
        system = None
    if system is not None and _distorts(system) and header.point_count:
        return _in_utm(path, system, corners, up or (across if system.is_projected else None) or 1.0)
    return MetricFrame(np.array([across or 1.0, across or 1.0, up or across or 1.0]), system, across is not None)


def _unstated_system(corners: Floats, scales: Floats) -> CRS | None:
    radii = np.linalg.norm(corners, axis=1)
    if (radii > EARTH_RADII[0]).all() and (radii < EARTH_RADII[1]).all() and (np.abs(corners[:, 2]) > _HIGHEST).all():
        return CRS(4978)
    return CRS(4326) if looks_like_degrees(corners[0], corners[1], scales) else None


def _distorts(system: CRS) -> bool:
    """Mercator's metres grow with the latitude, to twice the true ones at 60°."""
    flat = system.to_2d()
    operation = ((flat.source_crs if flat.is_bound else None) or flat).coordinate_operation
    is_mercator = operation is not None and re.search("^Mercator|Pseudo.Mercator", operation.method_name)
    return bool(system.is_geographic or system.is_geocentric or is_mercator)


def _in_utm(path: Path, system: CRS, corners: Floats, metres_up: float) -> MetricFrame:
    """On the file's own datum, so that nothing is shifted and PROJ needs no grid."""
    assert system.geodetic_crs is not None
    globe = GeographicCRS(system.geodetic_crs.name, system.geodetic_crs.datum)
    source = system if system.is_geocentric else system.to_2d()
    x, y, z = corners.T
    longitude, latitude, _ = Transformer.from_crs(source, globe, always_xy=True).transform(x, y, z)
    geod = globe.get_geod()
    assert geod is not None
    if not geod.inv(longitude[0], latitude[0], longitude[1], latitude[1])[2] < _WIDEST:
        raise InputError(
            f"By its header, {path} is in '{system.name}' and spans over {_WIDEST / 1000:,.0f} km, too far to project "
            "as one piece. Split it, or remove stray points."
        )
    zone, side = int((longitude[0] + 180) // 6) % 60 + 1, "N" if latitude[0] >= 0 else "S"
    utm = CRS(ProjectedCRS(UTMConversion(str(zone), side), f"UTM zone {zone}{side}", geodetic_crs=globe))
    if system.is_geocentric:
        return MetricFrame(np.ones(3), utm, projection=Transformer.from_crs(source, utm.to_3d(), always_xy=True))
    return MetricFrame(np.array([1, 1, metres_up]), utm, projection=Transformer.from_crs(source, utm, always_xy=True))
