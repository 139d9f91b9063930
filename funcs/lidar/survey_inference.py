"""Classifying a survey: a copy with new classes and, on request, heights above ground and a terrain raster."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from data.formats import las
from data.lidar.label_maps import GROUND, LOW_NOISE
from data.lidar.surveys.files import SurveyFile, open_survey
from data.lidar.surveys.ground_model import GroundModel
from data.lidar.surveys.profile import differences, profile_of
from data.lidar.surveys.tiles import Tiles, Windows, cut_tiles
from engines import Outputs, UserError
from funcs.lidar.pictures import save_picture
from funcs.lidar.prediction import Labeller, class_counts, predict
from funcs.lidar.settings import SENSOR_CENTRED_MODELS, LidarSettings

HEIGHT_FIELD = "HeightAboveGround"  # as PDAL names it
_PICTURED_POINTS = 1_000_000
_MOST_NOISE = 0.01  # of the points; more means that the terrain is wrong, or the file


def classify_survey(task: Labeller, model: nn.Module, path: Path, outputs: Outputs) -> dict[str, Any]:
    settings, wanted = task.settings, task.settings.inference
    if settings.model.name in SENSOR_CENTRED_MODELS:
        raise UserError(f"{path}: {settings.model.name} needs a spinning sensor's scans. Use minkunet or spvcnn.")
    with open_survey(path, settings.las_in_effect) as file:
        survey = cut_tiles(file, settings.las_in_effect, settings.attributes)
        if len(survey.keys) and (trained := task.facts["surveys"]):
            for difference in differences(profile_of(survey, settings.attributes), trained):
                outputs.warn(f"The survey {difference}. Check the result, or train on surveys like it.")
        labels = _predict_tiles(task, model, survey, outputs)

        noise = _low_noise(settings, survey, outputs)
        codes = _column(file, "classification").astype(np.uint16)
        relabelled = ~np.isin(codes[survey.file_rows], wanted.keep_classes)
        codes[survey.file_rows[relabelled]] = np.where(noise, LOW_NOISE, task.label_map.to_raw(labels))[relabelled]
        labels[noise | ~relabelled] = 0
        if wanted.pictures:
            shown = np.arange(0, len(labels), len(labels) // _PICTURED_POINTS + 1)
            xyz, panels = survey.positions(shown, settings.las.tile), {"prediction": labels[shown]}
            save_picture(outputs.path("picture", ".png"), xyz, panels, task.label_map.names)

        fields = _class_fields(file, settings.las.output_field, codes)
        if wanted.heights or wanted.terrain_cell:
            fields |= _ground_products(file, survey, codes, settings, outputs)
        suffix = path.suffix.lower() if path == file.las_path else ".laz"
        las.copy_with_fields(file.las_path, outputs.path("labels", suffix), fields)
    return {
        "points": len(codes),
        "classes": class_counts(labels, task.label_map),
        "kept": len(codes) - int(np.count_nonzero(relabelled)),
        "low_noise": int(np.count_nonzero(noise & relabelled)),
        "tiles": len(survey.keys),
    }


def _predict_tiles(task: Labeller, model: nn.Module, survey: Tiles, outputs: Outputs) -> NDArray[np.uint8]:
    """Train ids, by the survey's rows."""
    settings, class_names = task.settings, task.label_map.names
    windows, labels = Windows(survey, settings.las, settings.attributes), np.zeros(len(survey.xyz), np.uint8)
    for tile in outputs.progress(range(len(survey.keys)), unit="tile"):
        for piece, rows in windows.covering(tile):
            labels[rows] = predict(model, settings, class_names, piece, settings.inference.tta)
    return labels


def _low_noise(settings: LidarSettings, survey: Tiles, outputs: Outputs) -> NDArray[np.bool_]:
    depth = settings.inference.noise_depth
    if depth is None or not settings.las.above_terrain or LOW_NOISE in settings.label_map.raw_ids:
        return np.zeros(len(survey.xyz), bool)
    noise = survey.xyz[:, 2] < -depth
    if np.count_nonzero(noise) > _MOST_NOISE * len(noise):
        outputs.warn(
            f"{noise.mean():.1%} of the points lie over {depth:g} m under the terrain, and were classed as low noise. "
            "Check them: the terrain may be wrong there."
        )
    return noise


def _column(file: SurveyFile, name: str) -> NDArray[Any]:
    return np.concatenate([np.array(chunk[name]) for _, chunk in file.chunks()] or [np.zeros(0)])


def _class_fields(file: SurveyFile, field: str, codes: NDArray[np.uint16]) -> dict[str, NDArray[Any]]:
    """What the output field held before is kept beside it, as `original_<field>`."""
    point_format, backup = file.header.point_format, f"original_{field}"[:32]
    fields: dict[str, NDArray[Any]] = {field: codes}
    if field in point_format.dimension_names:
        largest = 255 if field == "classification" else point_format.dimension_by_name(field).max
        if codes.max(initial=0) > largest:
            raise UserError(
                f"{file.path}: '{field}' holds ids up to {largest}. Set task.las.output_field to a new name."
            )
        if file.has(field) and not file.has(backup) and len(codes):
            fields[backup] = _column(file, field)
    return fields


def _ground_products(
    file: SurveyFile, survey: Tiles, codes: NDArray[np.uint16], settings: LidarSettings, outputs: Outputs
) -> dict[str, NDArray[Any]]:
    """Writes the raster, and returns the heights' field, each if it is wanted."""
    is_used = np.zeros(len(codes), bool)
    is_used[survey.file_rows] = True
    is_ground = is_used & (codes == GROUND)
    if not is_ground.any():
        outputs.warn("The survey has no ground points, so it gets no heights and no terrain raster.")
        return {}
    ground = GroundModel(file, is_ground, is_used, survey.density())
    if cell := settings.inference.terrain_cell:
        ground.write_raster(outputs.path("terrain", ".tif"), cell)
    return {HEIGHT_FIELD: ground.heights()} if settings.inference.heights else {}
