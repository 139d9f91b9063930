"""COLMAP's sparse models, in text and binary. Units are the reconstruction's own."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from data.formats.text import read_text
from data.fusion.cameras import Camera, Floats, Lens
from data.fusion.scene_parts import parsing
from engines.errors import InputError

_MODELS_BY_ID = (
    "SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "OPENCV_FISHEYE", "FULL_OPENCV", "FOV",
    "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "THIN_PRISM_FISHEYE", "RAD_TAN_THIN_PRISM_FISHEYE",
)  # fmt: skip
_PARAMETERS = {
    "SIMPLE_PINHOLE": ("f", "cx", "cy"),
    "PINHOLE": ("fx", "fy", "cx", "cy"),
    "SIMPLE_RADIAL": ("f", "cx", "cy", "k1"),
    "RADIAL": ("f", "cx", "cy", "k1", "k2"),
    "OPENCV": ("fx", "fy", "cx", "cy", "k1", "k2", "p1", "p2"),
    "FULL_OPENCV": ("fx", "fy", "cx", "cy", "k1", "k2", "p1", "p2", "k3", "d1", "d2", "d3"),
}
_KEYPOINT_BYTES = 24
_FIX = "Export the model from COLMAP again."


def model_file(folder: Path, name: str) -> Path | None:
    """`cameras`, `images` or `points3D`. As in COLMAP, binary wins over text."""
    return next((path for path in (folder / f"{name}.bin", folder / f"{name}.txt") if path.is_file()), None)


def is_model(folder: Path) -> bool:
    return bool(model_file(folder, "cameras") and model_file(folder, "images"))


def read_cameras(folder: Path) -> Iterator[Camera]:
    lens_file, image_file = model_file(folder, "cameras"), model_file(folder, "images")
    if lens_file is None or image_file is None:
        raise InputError(f"{folder} is not a COLMAP model: it needs `cameras` and `images`, as .bin or .txt files.")
    with parsing(f"{lens_file} is truncated or damaged", _FIX):
        lenses = dict(_binary_lenses(lens_file) if lens_file.suffix == ".bin" else _text_lenses(lens_file))
    with parsing(f"{image_file} is truncated or damaged", _FIX):
        records = _binary_images(image_file) if image_file.suffix == ".bin" else _text_images(image_file)
        for name, lens_id, pose in records:
            if lens_id not in lenses:
                raise ValueError(f"{name} uses camera {lens_id}, which {lens_file.name} lacks")
            rotation = Rotation.from_quat(pose[:4], scalar_first=True).as_matrix()
            yield Camera(name, lenses[lens_id], rotation, -rotation.T @ pose[4:])


def read_points(path: Path) -> tuple[Floats, NDArray[np.uint8]]:
    """The positions and colours of `points3D.bin` or `points3D.txt`, in the file's order."""
    rows = []
    with parsing(f"{path} is truncated or damaged", _FIX):
        if path.suffix == ".bin":
            with path.open("rb") as file:
                for _ in range(*_unpack(file, "<Q")):
                    *row, _error, track_length = _unpack(file, "<q3d3BdQ")
                    file.seek(8 * track_length, 1)
                    rows.append(row)
        else:
            rows = [line.split(maxsplit=7)[:7] for line in _text_lines(path) if line]
        table = np.array(rows, np.float64).reshape(len(rows), 7)
    return table[:, 1:4].copy(), table[:, 4:].astype(np.uint8)


def _parameter_names(path: Path, model: str) -> Sequence[str]:
    if model not in _PARAMETERS:
        raise InputError(
            f"{path} uses the camera model {model}; the supported ones are {', '.join(_PARAMETERS)}. "
            "Run `colmap image_undistorter`, and use the photos and model that it writes."
        )
    return _PARAMETERS[model]


def _lens(width: int, height: int, names: Sequence[str], values: Sequence[float]) -> Lens:
    if len(values) != len(names):
        raise ValueError(f"a camera has {len(values)} parameters in place of {', '.join(names)}")
    terms = dict(zip(names, values, strict=True))
    if "f" in terms:
        terms["fx"] = terms["fy"] = terms.pop("f")
    return Lens(width, height, **terms)


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _text_lines(path: Path) -> Iterator[str]:
    return (line for line in map(str.strip, read_text(path).splitlines()) if not line.startswith("#"))


def _binary_lenses(path: Path) -> Iterator[tuple[int, Lens]]:
    with path.open("rb") as file:
        for _ in range(*_unpack(file, "<Q")):
            lens_id, model, width, height = _unpack(file, "<IIQQ")
            names = _parameter_names(path, _MODELS_BY_ID[model] if model < len(_MODELS_BY_ID) else f"number {model}")
            yield lens_id, _lens(width, height, names, _unpack(file, f"<{len(names)}d"))


def _text_lenses(path: Path) -> Iterator[tuple[int, Lens]]:
    for line in filter(None, _text_lines(path)):
        lens_id, model, width, height, *values = line.split()
        yield int(lens_id), _lens(int(width), int(height), _parameter_names(path, model), list(map(float, values)))


def _binary_images(path: Path) -> Iterator[tuple[str, int, Floats]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        for _ in range(*_unpack(file, "<Q")):
            _image_id, *pose, lens_id = _unpack(file, "<I7dI")
            name = b"".join(iter(lambda: _unpack(file, "c")[0], b"\0")).decode(errors="replace")
            (count,) = _unpack(file, "<Q")
            if count * _KEYPOINT_BYTES > size - file.tell():
                raise ValueError(f"it ends within the keypoints of {name}")
            file.seek(count * _KEYPOINT_BYTES, 1)
            yield name, lens_id, np.array(pose)


def _text_images(path: Path) -> Iterator[tuple[str, int, Floats]]:
    lines = _text_lines(path)
    for line in filter(None, lines):
        _image_id, *pose, lens_id, name = line.split(maxsplit=9)
        if len(pose) != 7:
            raise ValueError(f"'{line[:60]}' is not: id, four rotation and three translation terms, camera, name")
        try:  # the keypoints' line follows, and may be empty
            np.array(next(lines, "").split(), np.float64).reshape(-1, 3)
        except ValueError:
            raise ValueError(f"the line after that of {name} must hold its keypoints, or be empty") from None
        yield name, int(lens_id), np.array(pose, np.float64)
