"""A DICOM SEG or RTSTRUCT as one map of ids. Both hold each structure on its own, slice by slice."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from data.formats.scans.dicom import DicomSeries
from data.formats.scans.dicom_files import (
    Header,
    LabelHeader,
    image_header,
    parsing,
    per_frame,
    read_tags,
    stored_pixels,
    structures,
)
from data.formats.scans.grid import LPS_TO_RAS, Grid, Reorientation, Volume, checked_grid
from engines.errors import InputError, warn

Masks = dict[int, dict[int, NDArray[np.intp]]]  # by structure, then by slice: the flat indices of its pixels

_MOST_PIXELS = 2**32  # a byte each while they are read
_ON_SLICE = 0.25  # of a voxel: positions are rounded text
_SLIGHT = 0.1  # of the smaller structure: neighbours' outlines cross by less, and a nested one sticks out by less


def read_dicom_labels(header: LabelHeader, ndim: int | None, scan: Grid | None, wanted: Collection[str]) -> Volume:
    """On the grid of `scan`; or a SEG on its own, if its frames are not the slices of a DICOM series."""
    series = DicomSeries(scan.series, ndim) if scan and scan.series else None
    if series:
        _require_drawn_on(header, series)
    names, tags = _chosen(header, wanted), read_tags(header.path)
    if header.modality == "SEG":
        ids, grid = _read_seg(tags, header, names, scan, series)
    elif scan is None:
        raise InputError(f"{header.path} is an RTSTRUCT, whose contours need a scan. Pass its grid as `scan`.")
    else:
        ids, grid = _read_contours(tags, header, names, scan, series)
    shape = checked_grid(header.path, grid.shape, grid.affine, ndim).shape
    return Volume(ids.astype(np.int32).reshape(shape), replace(grid, shape=shape, notes=()), names, str(header.path))


def filled(polygons: list[NDArray[np.float64]], size: tuple[int, int]) -> NDArray[np.bool_]:
    """(rows, columns): the pixels whose centre is inside an odd number of (N, 2) polygons. Inner ones are holes."""
    starts, ends = np.concatenate(polygons), np.concatenate([np.roll(polygon, -1, 0) for polygon in polygons])
    heights = np.arange(size[1])
    edge, row = np.nonzero((starts[:, 1, None] <= heights) != (ends[:, 1, None] <= heights))
    (x, y), (dx, dy) = starts[edge].T, (ends - starts)[edge].T
    crossings = np.zeros((size[1], size[0] + 1), np.uint8)
    np.bitwise_xor.at(crossings, (row, np.ceil(x + (row - y) * dx / dy).clip(0, size[0]).astype(int)), 1)
    return np.bitwise_xor.accumulate(crossings, 1)[:, :-1] > 0


def _require_drawn_on(header: LabelHeader, series: DicomSeries) -> None:
    first, spaces = series.headers[0], header.frames_of_reference
    own_spaces = {one.frame_of_reference for one in series.headers} - {""}
    if spaces and own_spaces and not spaces & own_spaces and first.series_uid not in header.drawn_on:
        raise InputError(
            f"{header.path} was drawn on another series than {series.grid.series}, in another frame of reference. "
            "Give it the scan that it belongs to."
        )


def _chosen(header: LabelHeader, wanted: Collection[str]) -> dict[int, str]:
    names = {number: name for number, name in header.names.items() if not wanted or name.casefold() in wanted}
    others = [name for number, name in header.names.items() if number not in names]
    if others and not names:
        raise InputError(f"{header.path} has {others}, and none of the classes {list(wanted)}. Make the names agree.")
    if others and (absent := sorted({*wanted} - {*map(str.casefold, names.values())})):
        warn(f"{header.path} lacks {absent}. If one of {others} is meant, rename it.")
    return names


def _read_seg(
    tags: Any, header: LabelHeader, names: dict[int, str], scan: Grid | None, series: DicomSeries | None
) -> tuple[NDArray[Any], Grid]:
    with parsing(header.path):
        frames = image_header(tags, header.path)
        stated = float(per_frame(tags, "PixelMeasuresSequence", "SpacingBetweenSlices", frames.thickness)[0])
        numbers = per_frame(tags, "SegmentIdentificationSequence", "ReferencedSegmentNumber", 0).astype(int).tolist()
        half = int(tags.get("MaximumFractionalValue") or 1) / 2
    if len(frames.frames) != len(numbers) or (frames.unsupported and tags.get("SegmentationType") != "LABELMAP"):
        raise InputError(
            f"{header.path} {frames.unsupported or 'has frames in several orientations'}. Export it again."
        )
    if len(numbers) * math.prod(frames.size) > _MOST_PIXELS:
        raise InputError(f"{header.path} has over {_MOST_PIXELS:,} pixels, the limit for a SEG. Export fewer segments.")
    levels = _levels_in(series, frames) if series else None
    if series and levels is not None:
        grid, count = series.grid, len(series.positions)
    else:
        grid, levels = _own_grid(frames, abs(stated), scan)
        count, series = grid.shape[2], None
    masks: Masks = {number: {} for number in names}
    for level, number, pixels in zip(levels.tolist(), numbers, stored_pixels(tags, header.path), strict=True):
        if number in names:
            masks[number][level] = np.flatnonzero(pixels > half)
        elif not number:  # a label map
            for label in names.keys() & np.unique(pixels).tolist():
                masks[label][level] = np.flatnonzero(pixels == label)
    ids = _merged(masks, (count, *frames.size[::-1]), header)
    return series.labels_on_grid(ids) if series else ids.T, grid


def _levels_in(series: DicomSeries, frames: Header) -> NDArray[np.intp] | None:
    """Which slice each frame is, if all are one."""
    if not frames.stacks_with(series.headers[0]):
        return None
    normal = np.cross(*frames.steps)
    levels = np.abs((frames.positions @ normal)[:, None] - series.positions @ normal).argmin(1)
    apart = np.linalg.norm(frames.positions - series.positions[levels], axis=1)
    return levels if apart.max() < _ON_SLICE * np.linalg.norm(frames.steps, axis=1).min() else None


def _own_grid(frames: Header, stated: float, scan: Grid | None) -> tuple[Grid, NDArray[np.intp]]:
    """And each frame's slice in it. Empty slices are not stored, so the gaps between frames are multiples of a step."""
    normal = np.cross(*frames.steps)
    normal /= np.linalg.norm(normal)
    heights = frames.positions @ normal
    first, last = frames.positions[[heights.argmin(), heights.argmax()]]
    gaps = np.diff(np.unique(heights.round(2)))
    # Some writers state a spacing of 1 whatever the scan's is.
    coarse = float(np.abs(normal @ (LPS_TO_RAS @ scan.affine)[:3, :3]).max()) if scan else 0
    for step in filter(None, (max(stated, coarse), stated, gaps.min() if gaps.size else 1)):
        levels = np.rint((heights - heights.min()) / step).astype(int)
        across = (last - first) / levels.max() if levels.max() else normal * step
        axes = np.column_stack([*frames.steps, across])
        apart = np.linalg.solve(axes, (frames.positions - first - np.outer(levels, across)).T)
        if np.abs(apart).max() < _ON_SLICE and abs(across @ normal / step - 1) < 0.05:
            affine = LPS_TO_RAS @ nibabel.affines.from_matvec(axes, first)
            return checked_grid(frames.path, (*frames.size, levels.max() + 1), affine, 3), levels
    raise InputError(f"{frames.path} has unevenly spaced frames. Give it with the DICOM series that it was drawn on.")


def _read_contours(
    tags: Any, header: LabelHeader, names: dict[int, str], scan: Grid, series: DicomSeries | None
) -> tuple[NDArray[Any], Grid]:
    with parsing(header.path):
        closed = structures(tags)
        contours = {n: [np.array(c.ContourData, np.float64).reshape(-1, 3) for c in closed[n][1]] for n in names}
    if series:
        first, positions = series.headers[0], series.positions
        steps, size, across = first.steps, first.size, (LPS_TO_RAS @ series.grid.affine)[:3, 2]
    else:
        whole = replace(scan, shape=(*scan.shape, 1)[:3])
        turn = _across_contours(whole, [points for outlines in contours.values() for points in outlines])
        *axes, across, origin = (LPS_TO_RAS @ turn.grid.affine)[:3].T
        steps, size = np.array(axes), (turn.grid.shape[0], turn.grid.shape[1])
        positions = origin + np.outer(np.arange(turn.grid.shape[2]), across)
    to_voxels = np.linalg.inv(np.column_stack([*steps, across]))
    origins = positions @ to_voxels.T
    masks: Masks = {}
    for number, outlines in contours.items():
        polygons: dict[int, list[NDArray[np.float64]]] = {}
        for level, polygon in _on_slices([points @ to_voxels.T for points in outlines], origins, header):
            polygons.setdefault(level, []).append(polygon)
        masks[number] = {level: np.flatnonzero(filled(found, size)) for level, found in polygons.items()}
        if len(polygons) > 2 and (step := np.diff(sorted(polygons)).min()) > 1:
            raise InputError(
                f"{header.path} outlines '{names[number]}' on only one slice in {step}. Interpolate its contours, or "
                "give the scan that it was drawn on."
            )
    ids = _merged(masks, (len(positions), *size[::-1]), header)
    if contours and not ids.any():
        raise InputError(f"{header.path} lies wholly outside its scan. Give it the scan that it was drawn on.")
    if series:
        return series.labels_on_grid(ids), series.grid
    return turn.undo(ids.T), whole


def _across_contours(grid: Grid, contours: list[NDArray[np.float64]]) -> Reorientation:
    """The turn that makes the axis across the contours the last."""
    to_voxels = np.linalg.inv(LPS_TO_RAS @ grid.affine)[:3, :3]
    axis = int(sum((np.ptp(points @ to_voxels.T, axis=0) for points in contours), np.zeros(3)).argmin())
    return Reorientation(grid, "".join(np.roll(nibabel.aff2axcodes(grid.affine), 2 - axis)))


def _on_slices(
    outlines: list[NDArray[np.float64]], origins: NDArray[np.float64], header: LabelHeader
) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """Each outline's slice, and its points in that slice's pixels. Those beyond the scan's ends are left out."""
    for points in outlines:
        height = points[:, 2].mean()
        level = int(np.abs(origins[:, 2] - height).argmin())
        if np.abs(points[:, 2] - origins[level, 2]).max() < _ON_SLICE:
            yield level, points[:, :2] - origins[level, :2]
        elif origins[0, 2] < height < origins[-1, 2]:
            raise InputError(
                f"{header.path} has contours that do not lie on its scan's slices. Give it the scan that it was drawn "
                "on, before any resampling."
            )


def _merged(masks: Masks, shape: tuple[int, ...], header: LabelHeader) -> NDArray[Any]:
    """The smaller structure keeps what two share: a tumour in an organ, an organ in the body."""
    sizes = {number: sum(map(len, slices.values())) for number, slices in masks.items()}
    ids, kept = np.zeros((shape[0], math.prod(shape[1:])), np.min_scalar_type(max(masks, default=0))), dict(sizes)
    for number in sorted(masks, key=lambda number: -sizes[number]):
        taken = Counter[int]()
        for level, pixels in masks[number].items():
            taken.update(dict(zip(*np.array(np.unique(ids[level, pixels], return_counts=True)).tolist(), strict=True)))
            ids[level, pixels] = number
        for other in sorted(taken.keys() - {0}):
            kept[other] -= taken[other]
            shared = sum(np.isin(pixels, masks[other].get(level, [])).sum() for level, pixels in masks[number].items())
            pair = f"{header.path}: '{header.names[number]}' overlaps '{header.names[other]}'"
            if _SLIGHT < shared / sizes[number] < 1 - _SLIGHT or kept[other] < _SLIGHT * sizes[other]:
                raise InputError(f"{pair}, but a voxel has only one label. Subtract one from the other, or drop one.")
            warn(f"{pair}, and keeps the {shared:,} voxel(s) that they share.")
    return ids.reshape(shape)
