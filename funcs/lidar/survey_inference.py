"""Classifying a survey's file: a copy with new classes and, on request, heights above ground and a terrain raster."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from data.lidar.label_maps import BUILDING, GROUND, LOW_NOISE, UNCLASSIFIED
from data.lidar.scan import Piece
from data.lidar.surveys.files import SurveyFile, open_survey, waveform_files
from data.lidar.surveys.ground_model import GroundModel
from data.lidar.surveys.profile import differences, is_too_sparse, profile_of
from data.lidar.surveys.reader import Recent, SurveyReader
from data.lidar.surveys.terrain import Terrain
from data.lidar.surveys.tiles import Tiles
from data.lidar.surveys.windows import Windows
from engines import Outputs
from engines.files import digest
from funcs.lidar.pictures import save_picture
from funcs.lidar.prediction import Labeller, Prediction, class_counts, predict_each

HEIGHT_FIELD = "HeightAboveGround"  # as PDAL names it
_PICTURED_POINTS = 1_000_000
_MOST_NOISE = 0.01  # of the points; more means that the terrain is wrong, or the file
_ON_TERRAIN = 0.12  # metres
_SPARE_BYTES = 32 << 20


class SurveyClassifier:
    """For one job with one model: what a file shares with its neighbours is worked out once."""

    def __init__(self, task: Labeller) -> None:
        self._task, self._settings = task, task.settings
        self._reader = SurveyReader(task.settings.las_in_effect, task.settings.attributes)
        self._shared_windows = Recent()

    def __call__(self, model: nn.Module, path: Path, outputs: Outputs) -> dict[str, Any]:
        task, settings, wanted = self._task, self._settings, self._settings.inference
        waveforms = waveform_files(path)
        neighbours = [other for other in map(Path, outputs.item.also_reads) if other not in waveforms]
        with open_survey(path, settings.las_in_effect, settings.bin) as file:
            tiles, terrain = self._reader.read(file, neighbours)
            if len(tiles.keys) and (trained := task.facts["surveys"]):
                for difference in differences(profile_of(tiles, settings.attributes), trained):
                    outputs.warn(f"The survey {difference}. Check the result, or train on surveys like it.")
            (labels, confidence), windows = self._predict(model, tiles, outputs)

            # Per row of `tiles`, of which only the file's own are ever written.
            is_own, codes = tiles.file_rows >= 0, file.column("classification").astype(np.uint16)
            before, found = codes[tiles.file_rows], task.label_map.to_raw(labels)
            unsettled = is_own & self._unsettled(tiles, terrain, before, found, outputs)
            relabelled = is_own & ~unsettled & ~self._stays(before)
            noise = self._low_noise(tiles, relabelled, outputs)
            codes[tiles.file_rows[relabelled]] = np.where(noise, LOW_NOISE, found)[relabelled]
            labels[noise | ~relabelled] = 0
            if wanted.pictures:
                shown = np.flatnonzero(is_own)[:: len(codes) // _PICTURED_POINTS + 1]
                panels = {"prediction": labels[shown]}
                save_picture(outputs.path("picture", ".png"), tiles.positions(shown), panels, task.label_map.names)

            fields: dict[str, NDArray[Any]] = {}
            if wanted.confidence:
                fields["confidence"] = np.zeros(len(codes), np.float32)
                fields["confidence"][tiles.file_rows[labels > 0]] = confidence[labels > 0]
            if wanted.heights or wanted.terrain_cell:
                fields |= self._ground_products(file, tiles, terrain, codes, unsettled, outputs)
            target = outputs.path("labels", file.copy_suffix)
            for source in waveforms if file.header.global_encoding.waveform_data_packets_external else ():
                outputs.path("waveforms", "", target.with_suffix(source.suffix).name)  # the copy writes it
            file.write_copy(target, codes, fields)
        return {
            "points": len(codes),
            "classes": class_counts(labels, task.label_map),
            "kept": len(codes) - int(np.count_nonzero(relabelled)),
            "unsettled": int(np.count_nonzero(unsettled)),
            "low_noise": int(np.count_nonzero(noise)),
            "tiles": windows,
            "neighbours": len(neighbours),
        }

    def _predict(self, model: nn.Module, tiles: Tiles, outputs: Outputs) -> tuple[Prediction, int]:
        """For the rows of every tile that holds a point of the file's own, and how many such tiles there are."""
        settings, count = self._settings, len(tiles.xyz)
        windows, found = Windows(tiles, settings.las, settings.attributes), Prediction.blank(count)
        is_own = tiles.file_rows >= 0
        owned = np.flatnonzero(np.logical_or.reduceat(is_own, tiles.edges[:-1])).tolist() if count else []

        def run(piece: Piece) -> Prediction:
            return predict_each(model, settings, self._task.label_map.names, [piece], settings.inference.tta)[0]

        for tile in outputs.progress(owned, unit="tile"):
            for piece, rows in windows.covering(tile):
                if is_own[rows].all():
                    found.labels[rows], found.confidence[rows] = run(piece)
                elif is_own[rows].any():
                    content = (piece.own, piece.scan.xyz, *piece.scan.attributes.values())
                    key = digest(*(values.tobytes() for values in content))
                    found.labels[rows], found.confidence[rows] = self._shared_windows.get(key, partial(run, piece))
        self._shared_windows.trim(_SPARE_BYTES)
        return found, len(owned)

    def _stays(self, before: NDArray[np.uint16]) -> NDArray[np.bool_]:
        """A model that has never seen water cannot improve on a survey's own."""
        settings, classes = self._settings, self._task.label_map.classes
        stays = np.isin(before, settings.inference.keep_classes)
        if settings.inference.keep_unlearnt and settings.las.label_field == "classification":
            learnt = [raw_id for name in self._task.facts["learnt_classes"] for raw_id in classes[name]]
            stays |= ~np.isin(before, [*UNCLASSIFIED, *learnt])
        return stays

    def _unsettled(
        self, tiles: Tiles, terrain: Terrain, before: NDArray[np.uint16], found: NDArray[np.uint16], outputs: Outputs
    ) -> NDArray[np.bool_]:
        unsettled, is_own = np.zeros(len(found), bool), tiles.file_rows >= 0
        if len(found) and is_too_sparse(tiles.density(), self._task.facts["surveys"]):
            outputs.warn(
                "Every point keeps its class: the survey is too sparse to show the shapes that the model knows."
            )
            return ~unsettled
        for span, xyz in tiles if self._settings.las.above_terrain else ():
            unsettled[span] = terrain.is_unsettled(xyz)
        # A file of nothing but roof looks like level ground, and only its own classes say otherwise.
        is_ground = is_own & (found == GROUND)
        if 2 * np.count_nonzero(is_ground & (before == BUILDING)) > np.count_nonzero(is_ground):
            unsettled |= before == BUILDING
        if count := np.count_nonzero(unsettled & is_own):
            outputs.warn(
                f"{count:,} points keep their class: they run off the edge of the data, and may be a roof or raised "
                "ground. Put the neighbouring files beside this one to settle it."
            )
        return unsettled

    def _low_noise(self, tiles: Tiles, relabelled: NDArray[np.bool_], outputs: Outputs) -> NDArray[np.bool_]:
        settings, depth = self._settings, self._settings.inference.noise_depth
        if depth is None or not settings.las.above_terrain or LOW_NOISE in settings.label_map.raw_ids:
            return np.zeros(len(relabelled), bool)
        noise = relabelled & (tiles.xyz[:, 2] < -depth)
        if noise.any() and (share := noise[relabelled].mean()) > _MOST_NOISE:
            outputs.warn(
                f"{share:.1%} of the points lie over {depth:g} m under the terrain, and were classed as low noise. "
                "Check them: the terrain may be wrong there."
            )
        return noise

    def _ground_products(
        self,
        file: SurveyFile,
        tiles: Tiles,
        terrain: Terrain,
        codes: NDArray[np.uint16],
        unsettled: NDArray[np.bool_],
        outputs: Outputs,
    ) -> dict[str, NDArray[Any]]:
        """Writes the raster, and returns the heights' field, each if it is wanted."""
        is_used = np.zeros(len(codes), bool)
        is_used[tiles.file_rows[(tiles.file_rows >= 0) & ~unsettled]] = True
        if not is_used.any():
            outputs.warn("No ground is known under this file, so it gets no heights and no terrain raster.")
            return {}
        beyond = tiles.positions(np.flatnonzero(tiles.file_rows < 0))
        beyond[:, 2] -= 0 if self._settings.las.above_terrain else terrain.at(beyond)
        beyond = beyond[np.abs(beyond[:, 2]) < _ON_TERRAIN]
        ground = GroundModel(file, terrain, is_used & (codes == GROUND), is_used, beyond, tiles.density())
        if cell := self._settings.inference.terrain_cell:
            ground.write_raster(outputs.path("terrain", ".tif"), cell)
        if not self._settings.inference.heights:
            return {}
        heights = ground.heights()
        heights[tiles.file_rows[unsettled]] = np.nan
        return {HEIGHT_FIELD: heights}
