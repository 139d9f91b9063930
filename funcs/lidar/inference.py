"""Labelling scans: one label per input point, in input order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from data.lidar import waymo
from data.lidar.label_maps import LabelMap
from data.lidar.scan import Piece, join
from data.lidar.scan_files import SCAN_SUFFIXES, read_cloud_as_scan, read_scan
from engines import Outputs, UserError
from funcs.lidar.pictures import save_picture
from funcs.lidar.prediction import Labeller, Prediction, class_counts, predict_each
from funcs.lidar.settings import LidarSettings

# By dataset: how its scans' names end, and how the names of their label files do.
_FILE_ENDINGS = {"nuscenes": (".pcd.bin", "_lidarseg.bin"), "waymo": (".npy", ".labels.npy")}
_KITTI_ENDINGS = (".bin", ".label")


class LoadedScan(NamedTuple):
    path: Path
    piece: Piece


def is_label_file(path: Path) -> bool:
    return path.name.lower().endswith((".confidence.npy", *(labels for _, labels in _FILE_ENDINGS.values())))


def encode_labels(train_ids: NDArray[np.uint8], dataset: str, label_map: LabelMap) -> NDArray[Any]:
    """As the dataset's benchmark takes predictions: nuScenes wants its 16 challenge ids, the others raw ids."""
    if dataset == "nuscenes":
        return train_ids
    return label_map.to_raw(train_ids).astype(np.uint8 if dataset == "waymo" else "<u4")


def load_scan(path: Path, settings: LidarSettings) -> LoadedScan:
    """A Waymo file is read together with its frame's other return, as in training."""
    paths = waymo.both_returns(path) if path.suffix.lower() == ".npy" else (path,)
    find_rings = settings.model.name == "rpvnet"
    if path.suffix.lower() in SCAN_SUFFIXES:
        scans = [read_scan(file, settings.bin, find_rings=find_rings) for file in paths]
    else:
        scans = [read_cloud_as_scan(path, settings.bin, find_rings, settings.dataset == "waymo")]
    missing = set(settings.attributes) - set(scans[0].attributes)
    if missing:
        raise UserError(f"{path} has no {', '.join(sorted(missing))}, which this model was trained on (task.features).")
    own = np.repeat([file == path for file in paths], [len(scan) for scan in scans])
    return LoadedScan(path, Piece(join(scans), own))


def label_scans(
    task: Labeller, model: nn.Module, loaded: Sequence[LoadedScan], outputs: Sequence[Outputs]
) -> list[dict[str, Any]]:
    settings, pieces = task.settings, [scan.piece for scan in loaded]
    found = predict_each(model, settings, task.label_map.names, pieces, settings.inference.tta)
    return [_write_outputs(task, *parts) for parts in zip(loaded, found, outputs, strict=True)]


def _write_outputs(task: Labeller, loaded: LoadedScan, found: Prediction, outputs: Outputs) -> dict[str, Any]:
    (scan, own), labels = loaded.piece, found.labels
    write = _write_labels if loaded.path.suffix.lower() in SCAN_SUFFIXES else _write_cloud
    write(task, loaded, found, outputs)
    shown = scan.usable()[own]
    if task.settings.inference.pictures:
        xyz, panels, names = scan.xyz[own][shown], {"prediction": labels[shown]}, task.label_map.names
        outputs.write("picture", ".png", lambda picture: save_picture(picture, xyz, panels, names))
    counts = class_counts(labels, task.label_map)
    return {"points": len(labels), "classes": counts, "unusable_points": int(np.count_nonzero(~shown))}


def _write_cloud(task: Labeller, loaded: LoadedScan, found: Prediction, outputs: Outputs) -> None:
    from data.lidar.surveys.files import open_survey  # needs the `lidar` extra

    placed = np.isfinite(loaded.piece.scan.xyz).all(axis=1)  # LAS cannot hold the others
    fields = {"confidence": found.confidence[placed].astype(np.float32)} if task.settings.inference.confidence else {}
    with open_survey(loaded.path, replace(task.settings.las, metres_per_unit=1)) as file:
        file.write_copy(outputs.path("labels", file.copy_suffix), task.label_map.to_raw(found.labels[placed]), fields)


def _write_labels(task: Labeller, loaded: LoadedScan, found: Prediction, outputs: Outputs) -> None:
    settings, name = task.settings, loaded.path.name
    encoded = encode_labels(found.labels, settings.dataset, task.label_map)
    scan_ending, label_ending = _FILE_ENDINGS.get(settings.dataset, _KITTI_ENDINGS)
    # Only the dataset's own kind of scan gets the conventional name, so that no two inputs share one.
    conventional = name.removesuffix(scan_ending) + label_ending if name.endswith(scan_ending) else None
    path = outputs.path("labels", label_ending.removeprefix(".labels"), conventional)
    if path.suffix == ".npy":
        np.save(path, encoded)
    else:
        encoded.tofile(path)
    if settings.inference.confidence:
        np.save(outputs.path("confidence", ".npy"), found.confidence.astype(np.float32))
