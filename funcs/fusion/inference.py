"""Labelling clouds, from scene folders or from batch files. Each cloud is one input."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.file_lists import find_files
from data.fusion.batch_files import UNLABELLED, BatchFile, Views
from data.fusion.cameras import Floats
from data.fusion.clouds import Cloud, is_cloud, read_cloud
from data.fusion.labelled_clouds import LabelledCloud, place_on_source, unseen_predictions
from data.fusion.options import PrepareOptions
from data.fusion.scene_parts import LAYOUT
from data.fusion.scene_views import aligned_views
from data.fusion.scenes import find_scenes, open_scene
from engines import InferInput, Outputs, Task, UserError, warn
from engines.errors import InputError
from funcs.cloud_pictures import birds_eye
from funcs.fusion.pictures import alignment_picture
from funcs.fusion.prepare import left_out
from funcs.fusion.segmenter import TrainedSegmenter
from funcs.fusion.settings import FusionSettings
from funcs.fusion.view_fusion import decide, known_class_names, selection
from funcs.palette import class_colours

_REPORTED = (
    "mean_views", "photos_used", "unmatched", "class_agreement", "texture_agreement", "applied_offset",
    "suggested_height_offset",
)  # fmt: skip


def find_inputs(folder: Path, settings: FusionSettings) -> list[InferInput]:
    inputs = [_scene_input(folder, scene, settings.prepare) for scene in find_scenes(folder, settings.prepare)]
    inputs = inputs or [with_source(item, settings.inference.source) for item in _batch_inputs(folder)]
    if not inputs:
        raise UserError(f"{folder} holds neither scenes nor .pt batch files. {LAYOUT}")
    return inputs


def _name(root: Path, folder: Path) -> str:
    return root.resolve().name if folder == root else folder.relative_to(root).as_posix()


def _scene_input(root: Path, folder: Path, options: PrepareOptions) -> InferInput:
    try:
        files = open_scene(folder, options).files()
    except InputError:
        files = []  # opening it again gives its line the error
    return InferInput(_name(root, folder), folder, tuple(files), alone=True)


def _batch_inputs(root: Path) -> list[InferInput]:
    """One input for each cloud that a folder's files come from."""
    inputs, folders = [], defaultdict[Path, dict[str, list[Path]]](lambda: defaultdict(list))
    for path in find_files(root, (".pt",)):
        try:
            for source in set(BatchFile(path, lazy=True).names("source_path")):
                folders[path.parent][source].append(path)
        except InputError:
            inputs.append(InferInput(_name(root, path), path))
    for folder, clouds in folders.items():
        stems = [PureWindowsPath(source).stem or "cloud" for source in sorted(clouds)]  # reads both kinds of slash
        for index, (source, stem) in enumerate(zip(sorted(clouds), stems, strict=True)):
            tag = stem if stems.count(stem) == 1 else f"{stem}_{index}"
            files = tuple(clouds[source])
            inputs.append(InferInput(_name(root, folder), files[0], files, {"source_path": source}, tag))
    return inputs


def with_source(item: InferInput, given: str | None) -> InferInput:
    """Batch files' labels are written into a copy of their cloud, so that decides the result, even while it is gone."""
    files = {str(index): path for index, path in enumerate(_batch_files(item))}
    with suppress(InputError):  # labelling it gives its line the error
        if source := _source_cloud(_source_path(item), given):
            files["source"] = source
    return replace(item, also_reads=files)


def _batch_files(item: InferInput) -> list[Path]:
    paths = item.also_reads.values() if isinstance(item.also_reads, Mapping) else item.also_reads
    return [path for path in paths if path.suffix.lower() == ".pt"] or [item.path]


def _source_path(item: InferInput) -> str:
    """Empty for a file that is given by itself and has points of several clouds."""
    if "source_path" in item.values:
        return item.values["source_path"]
    sources = set(BatchFile(item.path, lazy=True).names("source_path"))
    return sources.pop() if len(sources) == 1 else ""


def _source_cloud(source_path: str, given: str | None) -> Path | None:
    if not given:
        return Path(source_path) if is_cloud(Path(source_path)) else None
    place, name = Path(given).expanduser(), PureWindowsPath(source_path).name
    found = [place] if place.is_file() else [path for path in find_files(place, (name.lower(),)) if path.name == name]
    if len(found) != 1:
        raise InputError(
            f"task.inference.source: {place} holds {len(found)} files named '{name}'. Name the cloud itself."
        )
    return found[0]


class CloudLabeller:
    def __init__(
        self, task: Task, model: Any, outputs: Outputs, options: PrepareOptions, segmenter: TrainedSegmenter | None
    ) -> None:
        self.settings: FusionSettings = task.settings
        self.device, self.model, self.outputs = task.device, model, outputs
        self.options, self.segmenter = options, segmenter
        self.class_names = known_class_names(task.settings, task.facts)

    def label(self, item: InferInput) -> dict[str, Any]:
        if item.path.is_dir():
            return self._label_scene(item.path)
        labelled, notes = self._from_batch_files(_batch_files(item), _source_path(item))
        self._write(labelled, "cloud")
        return notes | self._summarise(labelled.cloud.frame.convert(labelled.cloud.xyz), labelled.predictions)

    def _write(self, labelled: LabelledCloud, kind: str) -> None:
        export, count = self.settings.inference, len(self.class_names)
        codes = export.class_codes or list(range(count))
        if len(codes) != count:
            raise UserError(f"task.inference.class_codes has {len(codes)} codes; give one for each of {count} classes.")
        labelled.write(self.outputs.path(kind, f".{export.format}"), codes if export.overwrite_classification else None)

    def _summarise(self, xyz: Floats, predictions: NDArray[np.void]) -> dict[str, Any]:
        """Draws the picture, and returns the counts."""
        labels, names = predictions["pred_class"], self.class_names
        picture = birds_eye(xyz, {self.settings.rule: labels}, names, class_colours(len(names)))
        picture.save(self.outputs.path("picture", ".png"))
        counts = np.bincount(labels, minlength=UNLABELLED + 1)
        return {
            "points": len(labels),
            "unseen_points": int(counts[UNLABELLED]),
            "coverage": float(1 - counts[UNLABELLED] / len(labels)),
            "class_counts": dict(zip(names, counts.tolist(), strict=False)),
        }

    def _predict(self, file: BatchFile) -> NDArray[np.void]:
        self.class_names = self.class_names or file.class_names()
        views = file.views(selection(self.settings, self.class_names), with_target=False)
        views = Views(*(tensor.to(self.device) for tensor in vars(views).values()))
        decision, _ = decide(self.settings.rule, self.model, views)
        predictions = unseen_predictions(file.num_points)
        predictions["pred_class"] = decision.label.cpu().numpy()
        predictions["confidence"] = decision.confidence.float().cpu().numpy()
        predictions["n_views"] = views.mask.sum(1).clamp(max=255).cpu().numpy()
        return predictions

    def _label_scene(self, folder: Path) -> dict[str, Any]:
        settings, segmenter = self.settings, self.segmenter
        options = replace(self.options, sample_points=None, views=settings.max_views, label_field="")
        scene = open_scene(folder, options)
        self.class_names = self.class_names or (segmenter.class_names if segmenter else [])
        alignment = self.outputs.path("alignment", ".png")
        # Beside the outputs, since the system's temporary folder may be too small.
        with tempfile.TemporaryDirectory(prefix=".work", dir=alignment.parent) as work:
            views = aligned_views(scene, options, Path(work), segmenter, len(self.class_names), self._progress)
            predictions = unseen_predictions(len(views.cloud.xyz))
            for index in views.progress(range(len(views.cloud.tiles)), "fusing"):
                predictions[views.cloud.tiles[index]] = self._predict(BatchFile(folder, views.tile(index)))
            alignment_picture(views).save(alignment, compress_level=1)
            report, counts = views.report(), self._summarise(views.cloud.xyz, predictions)
            by_file = views.cloud.by_file(predictions)
            del views
        for text in (*report["warnings"], *left_out(report)):
            warn(text)
        for path, own in zip(scene.clouds, by_file, strict=True):
            labelled = LabelledCloud(read_cloud(path, "classification"), own, path)
            self._write(labelled, "cloud" if len(by_file) == 1 else f"{path.stem}.cloud")
        return {key: report[key] for key in _REPORTED} | counts

    def _progress(self, numbers: Iterable[int], stage: str) -> Iterable[int]:
        numbers = list(numbers)
        return self.outputs.progress(numbers, len(numbers), "tile" if stage == "fusing" else "photo")

    def _from_batch_files(self, paths: Sequence[Path], source_path: str) -> tuple[LabelledCloud, dict[str, Any]]:
        points, predictions, rows, step = [], [], [], 0.0
        for file in map(BatchFile, paths):
            sources = np.broadcast_to(file.names("source_path"), file.num_points)
            ours = sources == source_path if source_path or len(paths) > 1 else slice(None)
            points.append(file.coordinates()[ours])
            predictions.append(self._predict(file)[ours])
            if (index := file.point_index()) is not None:
                rows.append(index[ours])
            step = max([step, *file.scales().unique().tolist()])
        xyz, predicted = np.concatenate(points), np.concatenate(predictions)
        if not len(xyz):
            raise InputError(f"{paths[0]} holds no points. Remove it.")
        all_rows = np.concatenate(rows) if len(rows) == len(paths) else None
        if (source := _source_cloud(source_path, self.settings.inference.source)) and source.is_file():
            return place_on_source(source, xyz, predicted, all_rows, step), {"source_found": True}
        warn(
            f"The cloud '{source_path}' was not found, so its other attributes and its coordinate system are not "
            "written. To keep them, set task.inference.source."
        )
        order = slice(None) if all_rows is None else all_rows.argsort(kind="stable")
        return LabelledCloud(Cloud(xyz[order]), predicted[order]), {"source_found": False}
