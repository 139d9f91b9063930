"""The coordinate reference system of a LAS file, from its WKT or its GeoTIFF keys."""

import io
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import laspy
import numpy as np
import pyproj
from laspy.vlrs.known import WktCoordinateSystemVlr
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin, TiffTags
from pyproj.crs import CompoundCRS
from pyproj.exceptions import CRSError

# GeoTIFF's keys, and three of their values.
_MODEL_TYPE, _GEOGRAPHIC_CRS, _PROJECTED_CRS = 1024, 2048, 3072
_LINEAR_UNIT, _VERTICAL_CRS, _VERTICAL_UNIT = 3076, 4096, 4099
_PROJECTED, _GEOGRAPHIC, _USER_DEFINED = 1, 2, 32767
_KEYS_TAG, _DOUBLES_TAG, _TEXT_TAG = 34735, 34736, 34737  # also the ids of their LAS records


def _records(header: laspy.LasHeader) -> list[Any]:
    return [*header.vlrs, *(header.evlrs or [])]


def stated_wkt(header: laspy.LasHeader) -> str:
    strings = (record.string for record in _records(header) if isinstance(record, WktCoordinateSystemVlr))
    return next((string for string in strings if "[" in string), "")


def geotiff_keys(header: laspy.LasHeader) -> dict[int, int]:
    return {key.id: key.value_offset for record in _records(header) for key in getattr(record, "geo_keys", [])}


def read_crs(header: laspy.LasHeader) -> pyproj.CRS | None:
    """None if the file has neither WKT that PROJ reads nor GeoTIFF keys that define a system."""
    with suppress(CRSError):
        return pyproj.CRS.from_wkt(stated_wkt(header))
    keys = geotiff_keys(header)
    # A projection without a code of its own still names the geographic system that it starts from.
    projected = keys.get(_MODEL_TYPE) == _PROJECTED or (_PROJECTED_CRS in keys and keys.get(_MODEL_TYPE) != _GEOGRAPHIC)
    across = _from_code(keys.get(_PROJECTED_CRS if projected else _GEOGRAPHIC_CRS), keys.get(_LINEAR_UNIT))
    if keys.get(_PROJECTED_CRS) == _USER_DEFINED:
        across = _from_parameters(header)
    up = _from_code(keys.get(_VERTICAL_CRS), keys.get(_VERTICAL_UNIT))
    if across is None or len(across.axis_info) != 2:
        return across
    unit = _linear_units().get(keys.get(_VERTICAL_UNIT, 0))
    if (up is None or not up.is_vertical) and unit is not None and not _measures_in(across, unit):
        # Heights with a unit of their own, and no datum.
        up = pyproj.CRS(f'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["{unit.name}",{unit.conv_factor}]]')
    if up is not None and up.is_vertical:
        return pyproj.CRS(CompoundCRS(f"{across.name} + {up.name}", [across, up]))  # whose `to_2d` works
    return across


def _from_code(code: int | None, unit_code: int | None) -> pyproj.CRS | None:
    """A unit key overrules the code's own unit: heights in feet are often filed under a datum's code for metres."""
    try:
        system = pyproj.CRS.from_epsg(code or 0)
    except CRSError:
        return None
    unit = _linear_units().get(unit_code or 0)
    if unit is None or system.is_geographic or _measures_in(system, unit):
        return system
    description = {key: value for key, value in system.to_json_dict().items() if key != "id"}
    if "coordinate_system" not in description:  # a compound system, whose parts have their own
        return system
    for axis in description["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.conv_factor}
    return pyproj.CRS.from_json_dict(description)


def _measures_in(system: pyproj.CRS, unit: Any) -> bool:
    return bool(np.isclose(system.axis_info[0].unit_conversion_factor, unit.conv_factor, 1e-9))


def _from_parameters(header: laspy.LasHeader) -> pyproj.CRS | None:
    """GDAL reads a projection that is spelt out in keys, from a one-pixel GeoTIFF that carries them."""
    import rasterio

    tags, image = TiffImagePlugin.ImageFileDirectory_v2(), io.BytesIO()
    records = {r.record_id: r.record_data_bytes() for r in _records(header) if r.user_id == "LASF_Projection"}
    keys = np.frombuffer(records[_KEYS_TAG], "<u2").reshape(-1, 4)[1:]
    keys = keys[keys[:, 0] > 0]  # some programs end the list with an empty key, for which GDAL rejects them all
    tags.tagtype[_KEYS_TAG], tags[_KEYS_TAG] = TiffTags.SHORT, (1, 1, 0, len(keys), *keys.ravel().tolist())
    if doubles := records.get(_DOUBLES_TAG):
        tags.tagtype[_DOUBLES_TAG], tags[_DOUBLES_TAG] = TiffTags.DOUBLE, tuple(np.frombuffer(doubles, "<f8").tolist())
    if text := records.get(_TEXT_TAG):
        tags[_TEXT_TAG] = text.replace(b"\0", b"|").decode("ascii", "replace")
    Image.new("L", (1, 1)).save(image, "TIFF", tiffinfo=tags)
    with warnings.catch_warnings(action="ignore"), rasterio.MemoryFile(image.getvalue()) as file, file.open() as raster:
        return pyproj.CRS.from_wkt(raster.crs.to_wkt()) if raster.crs and raster.crs.is_projected else None


@cache
def _linear_units() -> dict[int, Any]:
    return {int(unit.code): unit for unit in pyproj.database.get_units_map("EPSG", "linear", True).values()}


def stated_units(header: laspy.LasHeader) -> tuple[float | None, float | None]:
    """Metres in a unit across and up, where the file says."""
    system, keys = read_crs(header), geotiff_keys(header)
    across, up = (
        getattr(_linear_units().get(keys.get(key, 0)), "conv_factor", None) for key in (_LINEAR_UNIT, _VERTICAL_UNIT)
    )
    lengths = {axis.direction == "up": axis.unit_conversion_factor for axis in (system.axis_info if system else [])}
    return (across if system and system.is_geographic else lengths.get(False, across)), lengths.get(True, up)


def states_degrees(header: laspy.LasHeader) -> bool:
    return geotiff_keys(header).get(_MODEL_TYPE) == _GEOGRAPHIC


def looks_like_degrees(low: NDArray[np.float64], high: NDArray[np.float64], scales: NDArray[np.float64]) -> bool:
    """Within the globe's bounds, under two units wide, and either far taller than wide or far finer across than up."""
    extent = high - low
    on_globe = (np.abs([low[:2], high[:2]]) <= (360, 90)).all() and 0 < extent[:2].max() < 2
    return bool(on_globe and (extent[2] > 50 * extent[:2].max() or scales[2] >= 1000 * scales[0]))
