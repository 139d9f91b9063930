"""Labelling a folder of scans and surveys: one label per input point, in input order."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from data.lidar import waymo
from data.lidar.label_maps import LabelMap
from data.lidar.scan import Piece, join
from data.lidar.scan_files import read_scan
from data.lidar.survey import Windows, read_survey
from engines import Outputs, UserError
from funcs.lidar.pictures import save_picture
from funcs.lidar.prediction import predict
from funcs.lidar.settings import SENSOR_CENTRED_MODELS, LidarSettings

if TYPE_CHECKING:
    from funcs.lidar.task import LidarTask

# By dataset: how its scans' names end, and how the names of their label files do.
_FILE_ENDINGS = {"nuscenes": (".pcd.bin", "_lidarseg.bin"), "waymo": (".npy", ".labels.npy")}
_KITTI_ENDINGS = (".bin", ".label")
_PICTURED_POINTS = 1_000_000


class LoadedScan(NamedTuple):
    path: Path
    piece: Piece


def is_label_file(path: Path) -> bool:
    return path.name.lower().endswith(tuple(labels for _, labels in _FILE_ENDINGS.values()))


def encode_labels(train_ids: NDArray[np.uint8], dataset: str, label_map: LabelMap) -> NDArray[Any]:
    """As the dataset's benchmark takes predictions: nuScenes wants its 16 challenge ids, the others raw ids."""
    if dataset == "nuscenes":
        return train_ids
    return label_map.to_raw(train_ids).astype(np.uint8 if dataset == "waymo" else "<u4")


def load_scan(path: Path, settings: LidarSettings) -> LoadedScan:
    """A Waymo file is read together with its frame's other return, as in training."""
    paths = waymo.both_returns(path) if path.suffix.lower() == ".npy" else (path,)
    scans = [read_scan(file, settings.bin) for file in paths]
    missing = set(settings.attributes) - set(scans[0].attributes)
    if missing:
        raise UserError(f"{path} has no {', '.join(sorted(missing))}, which this model was trained on (task.features).")
    own = np.repeat([file == path for file in paths], [len(scan) for scan in scans])
    return LoadedScan(path, Piece(join(scans), own))


def label_scan(task: "LidarTask", model: nn.Module, loaded: LoadedScan, outputs: Outputs) -> dict[str, Any]:
    settings, name, (scan, own) = task.settings, loaded.path.name, loaded.piece
    labels = predict(model, settings, task.label_map.names, loaded.piece, settings.tta)
    encoded = encode_labels(labels, settings.dataset, task.label_map)
    scan_ending, label_ending = _FILE_ENDINGS.get(settings.dataset, _KITTI_ENDINGS)
    # Only the dataset's own kind of scan gets the conventional name, so that no two inputs share one.
    conventional = name.removesuffix(scan_ending) + label_ending if name.endswith(scan_ending) else None
    path = outputs.path("labels", label_ending.removeprefix(".labels"), conventional)
    if path.suffix == ".npy":
        np.save(path, encoded)
    else:
        encoded.tofile(path)
    if settings.pictures:
        shown = scan.usable()[own]
        picture = outputs.path("picture", ".png")
        save_picture(picture, scan.xyz[own][shown], {"prediction": labels[shown]}, task.label_map.names)
    return {**_summary(labels, task.label_map), "unusable_points": int(np.count_nonzero(~scan.usable()[own]))}


def label_survey(task: "LidarTask", model: nn.Module, path: Path, outputs: Outputs) -> dict[str, Any]:
    settings = task.settings
    if settings.model.name in SENSOR_CENTRED_MODELS:
        raise UserError(f"{path}: {settings.model.name} needs a spinning sensor's scans. Use minkunet or spvcnn.")
    survey = read_survey(path, settings.las, settings.attributes)
    windows = Windows(survey, settings.las, settings.attributes)
    labels = np.zeros(len(survey.xyz), np.uint8)
    for tile in range(len(survey.keys)):
        for piece, rows in windows.covering(tile):
            labels[survey.file_rows[rows]] = predict(model, settings, task.label_map.names, piece, settings.tta)
    _write_survey(path, outputs.path("labels", path.suffix.lower()), settings, task.label_map.to_raw(labels))
    if settings.pictures:
        shown = np.arange(0, len(labels), len(labels) // _PICTURED_POINTS + 1)
        panels = {"prediction": labels[survey.file_rows[shown]]}
        xyz = survey.positions(shown, settings.las.tile)
        save_picture(outputs.path("picture", ".png"), xyz, panels, task.label_map.names)
    return {**_summary(labels, task.label_map), "tiles": len(survey.keys)}


def _write_survey(source: Path, target: Path, settings: LidarSettings, raw_ids: NDArray[np.uint16]) -> None:
    """What the output field held before is kept beside it, as `original_<field>`."""
    from data import las  # laspy is needed for surveys only

    field, point_format = settings.las.output_field, las.read_header(source).point_format
    names, backup = list(point_format.dimension_names), f"original_{field}"[:32]
    fields: dict[str, NDArray[Any]] = {field: raw_ids}
    if field in names:
        largest = 255 if field == "classification" else point_format.dimension_by_name(field).max
        if raw_ids.max(initial=0) > largest:
            raise UserError(f"{source}: '{field}' holds ids up to {largest}. Set task.las.output_field to a new name.")
        if backup not in names and len(raw_ids):
            fields[backup] = np.concatenate([np.array(chunk[field]) for chunk in las.read_chunks(source)])
    las.copy_with_fields(source, target, fields)


def _summary(labels: NDArray[np.uint8], label_map: LabelMap) -> dict[str, Any]:
    counts = np.bincount(labels, minlength=len(label_map.names) + 1)[1:].tolist()
    return {"points": len(labels), "classes": {n: c for n, c in zip(label_map.names, counts, strict=True) if c}}
