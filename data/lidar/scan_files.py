"""The scan and label files of spinning sensors. All are little-endian."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from annotated_types import Ge, Gt
from numpy.typing import NDArray

from data.file_lists import fingerprint_files
from data.formats.clouds import POINT_SUFFIXES, read_points
from data.lidar.label_maps import LabelMap
from data.lidar.scan import NO_RING, Case, Scan, join
from engines.errors import InputError

SCAN_SUFFIXES = (".bin", ".npy")
MAX_SCAN_POINTS = 5_000_000  # a scan goes through the network whole
_USUAL_RANGE = 200.0  # metres; half of any spinning sensor's points lie nearer
_NUSCENES_RINGS = 32


@dataclass
class BinLayout:
    """A `.bin` scan is float32 rows that start with x, y, z and intensity. The default is KITTI's."""

    columns: Annotated[int, Ge(4)] = 4
    intensity_scale: Annotated[float, Gt(0)] = 1.0  # the stored value of full intensity


_NUSCENES_LAYOUT = BinLayout(5, 255.0)


class ScanFiles(NamedTuple):
    name: str
    scans: tuple[Path, ...]  # joined in order; Waymo has a file for each return
    labels: Path | None = None  # unset: unlabelled, or labelled inside the scan's own files


def _is_nuscenes(path: Path) -> bool:
    return path.name.lower().endswith(".pcd.bin")


def _is_waymo(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _count_rows(path: Path, row_bytes: int, row: str) -> int:
    if not path.is_file():
        raise InputError(f"{path} is missing. Unpack all of the dataset's archives, scans and labels, into one folder.")
    rows, remainder = divmod(path.stat().st_size, row_bytes)
    if remainder:
        raise InputError(
            f"{path} is truncated or in another format: its {path.stat().st_size:,} bytes are not a whole number of "
            f"{row}. Copy it again."
        )
    return rows


def _count_points(path: Path, layout: BinLayout) -> int:
    columns = (_NUSCENES_LAYOUT if _is_nuscenes(path) else layout).columns
    return _within_limit(path, _count_rows(path, 4 * columns, f"points of {columns} float32 values"))


def _within_limit(path: Path, points: int) -> int:
    if points > MAX_SCAN_POINTS:
        raise InputError(
            f"{path} has {points:,} points, and a scan may have {MAX_SCAN_POINTS:,}. Save it as LAS, which is tiled."
        )
    return points


def _label_dtype(path: Path) -> np.dtype[Any]:
    return np.dtype("<u4" if path.suffix.lower() == ".label" else "u1")


def check_sizes(files: ScanFiles, layout: BinLayout) -> None:
    """What can be told without reading: a missing or truncated file, or labels that belong to another scan."""
    if _is_waymo(files.scans[0]):
        return
    points = _count_points(files.scans[0], layout)
    if files.labels is not None:
        dtype = _label_dtype(files.labels)
        labels = _count_rows(files.labels, dtype.itemsize, f"{dtype.name} labels")
        if labels != points:
            raise InputError(
                f"{files.labels} has {labels:,} labels, but {files.scans[0]} has {points:,} points. One of them is "
                "truncated or belongs to another scan: copy both again."
            )


def read_scan(path: Path, layout: BinLayout, label_map: LabelMap | None = None, find_rings: bool = True) -> Scan:
    """The name gives the format: `.pcd.bin` is nuScenes, another `.bin` follows `layout`, `.npy` is converted Waymo.

    Only Waymo's files hold labels, which are read if there is a `label_map`. Finding the rings of a file that does not
    state them takes as long as reading it.
    """
    if _is_waymo(path):
        return _read_waymo(path, label_map)
    count = _count_points(path, layout)
    if _is_nuscenes(path):
        rows = np.fromfile(path, "<f4").reshape(count, _NUSCENES_LAYOUT.columns)
        known = (rows[:, 4] >= 0) & (rows[:, 4] < _NUSCENES_RINGS)
        rings = np.where(known, _NUSCENES_RINGS - 1 - rows[:, 4], NO_RING)  # nuScenes counts from the bottom
        return Scan.of(rows[:, :3], rings=rings, intensity=rows[:, 3] / _NUSCENES_LAYOUT.intensity_scale)
    rows = np.fromfile(path, "<f4").reshape(count, layout.columns)
    # The format has no header. A wrong column count shows as intensities far outside their range.
    return _scaled(path, Scan.of(rows[:, :3], intensity=rows[:, 3]), layout, find_rings)


def read_cloud_as_scan(path: Path, layout: BinLayout, find_rings: bool, is_waymo: bool) -> Scan:
    """A scan that was saved as PCD, PLY, E57 or LAS. Its intensity is taken as that of the dataset's own files is."""
    if path.suffix.lower() in POINT_SUFFIXES:
        xyz, fields = read_points(path, MAX_SCAN_POINTS)
    else:
        from data.formats import las  # needs the `lidar` extra

        _within_limit(path, las.read_header(path).point_count)
        chunks = list(las.read_chunks(path))
        xyz = np.concatenate([np.empty((0, 3)), *map(las.coordinates, chunks)])
        fields = {"intensity": np.concatenate([[], *(chunk["intensity"] for chunk in chunks)])}
    named = {name.lower().removeprefix("scalar_"): values for name, values in fields.items()}
    scan = Scan.of(xyz, **{name: named[name] for name in ("intensity", "elongation") if name in named})
    placed = xyz[np.isfinite(xyz).all(axis=1)]
    if len(placed) and (distance := np.median(np.linalg.norm(placed, axis=1))) > _USUAL_RANGE:
        raise InputError(
            f"{path} lies {distance:,.0f} units from the origin, and this model labels scans with their sensor there. "
            "Move it to the sensor's frame, or use a model that was trained on surveys, such as lidar/las."
        )
    if is_waymo:
        return replace(scan, attributes={name: np.tanh(values) for name, values in scan.attributes.items()})
    return _scaled(path, scan, layout, find_rings) if "intensity" in named else scan


def _scaled(path: Path, scan: Scan, layout: BinLayout, find_rings: bool) -> Scan:
    intensity = scan.attributes["intensity"] / np.float32(layout.intensity_scale)
    if np.count_nonzero(np.abs(intensity - 0.5) > 1) > 0.05 * len(scan):
        keys = "task.bin.columns and " * (path.suffix.lower() == ".bin") + "task.bin.intensity_scale"
        raise InputError(
            f"{path} was read with intensities up to {scan.attributes['intensity'].max():.4g}, where 0.."
            f"{layout.intensity_scale:g} is expected. Set {keys} to match it."
        )
    scan = replace(scan, attributes=scan.attributes | {"intensity": intensity})
    return replace(scan, rings=rings_from_order(scan)) if find_rings else scan


def rings_from_order(scan: Scan) -> NDArray[np.int64]:
    """KITTI stores one laser after another from the top, each starting straight ahead and turning left.

    Any other order gives NO_RING.
    """
    turned = scan.azimuth
    turned[turned < 0] += 2 * np.pi
    steps = np.diff(turned, prepend=turned[:1])
    rings = np.cumsum((steps < -np.pi).astype(np.int64))
    in_order = len(scan) and 7 <= rings[-1] < 128 and np.mean(steps >= 0) > 0.9 and not (steps > np.pi).any()
    return rings if in_order else np.full(len(scan), NO_RING)


def _read_waymo(path: Path, label_map: LabelMap | None) -> Scan:
    try:
        rows = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} is missing, truncated or not a NumPy array ({error}). Convert it again.") from error
    if rows.ndim != 2 or rows.shape[1] not in ((7,) if label_map else (6, 7)):
        raise InputError(
            f"{path} has shape {rows.shape}. Save it as N×7: range, intensity, elongation, x, y, z and label."
        )
    _within_limit(path, len(rows))
    labels = label_map.to_train(np.nan_to_num(rows[:, 6], nan=-1).astype(np.int64), path) if label_map else 0
    return Scan.of(rows[:, 3:6], labels, intensity=np.tanh(rows[:, 1]), elongation=np.tanh(rows[:, 2]))


@dataclass(frozen=True)
class ScanDataset:
    """Scans on disk. Without a `label_map` (a test split), every label is 0."""

    root: Path
    scans: Sequence[ScanFiles]
    layout: BinLayout
    label_map: LabelMap | None
    find_rings: bool = True

    def __len__(self) -> int:
        return len(self.scans)

    def __getitem__(self, index: int) -> Case:
        return Case.whole(self.sample_name(index), self.draw(index, None))

    def draw(self, index: int, rng: np.random.Generator | None) -> Scan:
        files = self.scans[index]
        check_sizes(files, self.layout)
        scans = [read_scan(path, self.layout, self.label_map, self.find_rings) for path in files.scans]
        scan = join(scans) if len(scans) > 1 else scans[0]
        if files.labels is None or self.label_map is None:
            return scan
        raw = np.fromfile(files.labels, _label_dtype(files.labels)).astype(np.uint16)  # the high half is an instance
        return replace(scan, labels=self.label_map.to_train(raw, files.labels))

    def sample_name(self, index: int) -> str:
        return self.scans[index].name

    def files(self) -> list[Path]:
        return [path for files in self.scans for path in (*files.scans, files.labels) if path]

    def fingerprint(self) -> str:
        return fingerprint_files(self.root, self.files())
