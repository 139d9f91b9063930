"""Agisoft Metashape's XML: a calibration (Tools > Camera Calibration > Save), or File > Export > Export Cameras."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from pyproj import CRS
from pyproj.crs import GeocentricCRS

from data.formats.metric_frames import EARTH_RADII
from data.formats.text import read_text
from data.fusion.cameras import Camera, Floats, Lens
from data.fusion.georeference import EARTH_CENTRED, Poses, moved
from data.fusion.scene_parts import parsing
from engines.errors import InputError

_TERMS = ("width", "height", "f", "cx", "cy", "b1", "b2", "k1", "k2", "k3", "k4", "p1", "p2")
_OLDER_TERMS = ("fx", "fy", "skew")  # PhotoScan's, up to version 1.2
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FIX = "In Metashape, save the adjusted calibration in the 'Agisoft Camera Calibration' format."
_EXPORT = "In Metashape, use File > Export > Export Cameras on one aligned chunk, in the 'Agisoft XML' format."


def _root(path: Path, tag: str, fix: str) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(read_text(path).strip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not XML ({error}). {fix}") from error
    if root.tag != tag:
        raise InputError(f"{path} holds <{root.tag}>, not <{tag}>. {fix}")
    return root


def is_camera_export(path: Path) -> bool:
    return "<chunk" in read_text(path)[:2000]


def has_poses(path: Path) -> bool:
    return is_camera_export(path) and any(map(_is_aligned, _root(path, "document", _EXPORT).iter("camera")))


def _is_aligned(camera: ElementTree.Element) -> bool:
    return bool(set(camera.findtext("transform", "0").split()) - {"0"})


def sensor_lenses(path: Path) -> dict[str, Callable[[], Lens]]:
    """Of a camera export: each sensor's label -> what reads its lens."""
    document = _root(path, "document", _EXPORT)
    sensors = [sensor for sensor in document.iter("sensor") if sensor.find("calibration") is not None]
    labels = [sensor.get("label", "") for sensor in sensors]
    return {
        label if labels.count(label) == 1 else f"{label} {sensor.get('id')}": cache(
            partial(_sensor_lens, path, sensor, document)
        )
        for label, sensor in zip(labels, sensors, strict=True)
    }


def read_cameras(path: Path) -> Poses:
    """The aligned and enabled cameras. A georeferenced chunk is stored in Earth-centred coordinates."""
    document = _root(path, "document", _EXPORT)
    chunks = list(document.iter("chunk"))
    if len(chunks) != 1:
        raise InputError(f"{path} has {len(chunks)} chunks. {_EXPORT}")
    with parsing(f"{path} cannot be used", _EXPORT):
        cameras = _aligned_cameras(path, chunks[0], document)
        if not cameras:
            raise ValueError("no camera is aligned")
        return _georeferenced(cameras, (chunks[0].findtext("reference") or "").strip())


def _aligned_cameras(path: Path, chunk: ElementTree.Element, document: ElementTree.Element) -> list[Camera]:
    """Components are aligned apart. One that is neither active nor referenced has no known place, and is left out."""
    sensors = {sensor.get("id"): sensor for sensor in chunk.iterfind("sensors/sensor")}
    frames = {part.get("id"): part.find("transform") for part in chunk.iterfind("components/component")}
    active = next((parts.get("active_id") for parts in chunk.iterfind("components")), None) or next(iter(frames), None)
    main = frames.get(active) if chunk.find("transform") is None else chunk.find("transform")
    lenses, cameras = {}, []
    for element in chunk.iterfind("cameras//camera"):
        component, sensor = element.get("component_id", active), element.get("sensor_id")
        frame = main if component == active else frames.get(component)
        is_placed = _is_aligned(element) and (component == active or frame is not None)
        if is_placed and element.get("enabled") not in ("false", "0") and element.get("type") != "keyframe":
            if sensor not in lenses:
                lenses[sensor] = _sensor_lens(path, sensors[sensor], document)
            pose = _numbers(element, "transform", 4, 4)  # camera to chunk
            camera = Camera(element.attrib["label"], lenses[sensor], pose[:3, :3].T, pose[:3, 3])
            cameras.append(moved(camera, _motion(frame)))
    return cameras


def _numbers(parent: ElementTree.Element, tag: str, *shape: int) -> Floats:
    values = np.array(parent.findtext(tag, "").split(), float)
    if values.size != np.prod(shape) or not np.isfinite(values).all():
        raise ValueError(f"a <{tag}> does not hold {np.prod(shape)} numbers")
    return values.reshape(shape)


def _motion(frame: ElementTree.Element | None) -> Floats:
    motion = np.eye(4)
    if frame is not None and frame.find("rotation") is not None:
        motion[:3, :3] = _numbers(frame, "rotation", 3, 3)
    if frame is not None and frame.find("scale") is not None:
        motion[:3, :3] *= _numbers(frame, "scale", 1)
    if frame is not None and frame.find("translation") is not None:
        motion[:3, 3] = _numbers(frame, "translation", 3)
    return motion


def _georeferenced(cameras: list[Camera], wkt: str) -> Poses:
    """A chunk states the system of its photos' GPS tags even before it is referenced, so its place must fit too."""
    if wkt.startswith("LOCAL_CS") or not EARTH_RADII[0] < np.linalg.norm(cameras[0].centre) < EARTH_RADII[1]:
        return Poses(cameras)
    if not wkt:
        return Poses(cameras, EARTH_CENTRED)
    system = CRS.from_wkt(wkt)
    geodetic = system.geodetic_crs
    source = CRS(GeocentricCRS(datum=geodetic.datum)) if geodetic else None
    return Poses(cameras, source, map_crs=system if system.is_projected else None)


def _sensor_lens(path: Path, sensor: ElementTree.Element, document: ElementTree.Element) -> Lens:
    calibrations = sorted(sensor.iterfind("calibration"), key=lambda element: element.get("class") != "adjusted")
    if not calibrations:
        raise ValueError(f"the sensor '{sensor.get('label', sensor.get('id'))}' has no calibration")
    calibration = calibrations[0]
    size = next((found.attrib for parent in (calibration, sensor) for found in parent.iterfind("resolution")), {})
    stated = size | {"projection": calibration.get("type", sensor.get("type", "frame"))}
    return _lens(path, stated | _texts(calibration), document.get("version", "1.2") < "1.2")


def read_calibration(path: Path) -> Lens:
    """The file states no version. One with `fx` and no `p3` is taken to be from before 1.2, which added that term."""
    stated = _texts(_root(path, "calibration", _FIX))
    return _lens(path, stated, "fx" in stated and "p3" not in stated)


def _texts(calibration: ElementTree.Element) -> dict[str, str]:
    return {element.tag: (element.text or "0").strip() for element in calibration}


def _lens(path: Path, stated: dict[str, str], is_early: bool) -> Lens:
    """`is_early`: from before version 1.2, when p1 and p2 were in OpenCV's order."""
    terms = dict.fromkeys(_TERMS + _OLDER_TERMS, 0.0)
    for name, text in stated.items():
        if name == "projection" and text != "frame":
            raise InputError(f"{path} describes a {text} camera; only frame cameras are supported. Undistort first.")
        if name in terms:
            if not _NUMBER.fullmatch(text):
                raise InputError(f"{path}: <{name}> is '{text}', not a number. {_FIX}")
            terms[name] = float(text)
        elif name != "date" and _NUMBER.fullmatch(text) and float(text):
            raise InputError(
                f"{path} has the unsupported term {name} = {text}. Calibrate with only {', '.join(_TERMS[2:])}."
            )
    width, height, f = terms["width"], terms["height"], terms["f"]
    # Beside `fx`, the principal point counts from the photo's corner, and beside `f` alone from its middle.
    cx, cy = (terms["cx"], terms["cy"]) if terms["fx"] else (width / 2 + terms["cx"], height / 2 + terms["cy"])
    p1, p2 = (terms["p1"], terms["p2"]) if is_early else (terms["p2"], terms["p1"])
    with parsing(f"{path} needs a positive <width>, <height> and <f>", _FIX):
        return Lens(
            int(width), int(height), terms["fx"] or f + terms["b1"], terms["fy"] or f, cx, cy, p1=p1, p2=p2,
            k1=terms["k1"], k2=terms["k2"], k3=terms["k3"], k4=terms["k4"], skew=terms["skew"] or terms["b2"],
        )  # fmt: skip


def write_calibration(path: Path, lens: Lens) -> None:
    values = (
        lens.width, lens.height, lens.fy, lens.cx - lens.width / 2, lens.cy - lens.height / 2, lens.fx - lens.fy,
        lens.skew, lens.k1, lens.k2, lens.k3, lens.k4, lens.p2, lens.p1,
    )  # fmt: skip
    terms = "".join(f"  <{name}>{value}</{name}>\n" for name, value in zip(_TERMS, values, strict=True))
    path.write_text(f"<calibration>\n  <projection>frame</projection>\n{terms}</calibration>\n")
