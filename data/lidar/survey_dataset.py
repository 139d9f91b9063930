"""Labelled LAS/LAZ files as a dataset of tiles, cached on disk so that memory does not grow with the dataset."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from data.file_lists import find_files, fingerprint_files
from data.input_errors import InputError
from data.lidar.label_maps import LabelMap
from data.lidar.scan import Case, Piece, Scan
from data.lidar.survey import Survey, SurveySettings, Windows, read_survey

LAYOUT = "classified .las or .laz files, loose or in train/ and val/"
SURVEY_SUFFIXES = (".las", ".laz")
_CACHE_FORMAT = 1


def list_surveys(root: Path, splits: Sequence[str], val_fraction: float) -> tuple[list[Path], tuple[float, float]]:
    """The files of "train", "val" or both, and the part of each (quantiles of x) that belongs to them."""
    if (root / "val").is_dir():
        folders, part = [root / split for split in splits], (0.0, 1.0)
    else:
        folders = [root / "train" if (root / "train").is_dir() else root]
        part = (0 if "train" in splits else 1 - val_fraction, 1 if "val" in splits else 1 - val_fraction)
    found = {folder: find_files(folder, SURVEY_SUFFIXES) for folder in folders}
    for folder, paths in found.items():
        if not paths:
            raise InputError(f"task.root: {folder.absolute()} has no surveys. Point it at a folder holding {LAYOUT}.")
    return [path for paths in found.values() for path in paths], part


class SurveyDataset:
    def __init__(
        self,
        root: Path,
        splits: Sequence[str],
        settings: SurveySettings,
        attributes: Sequence[str],
        label_map: LabelMap,
        cache: Path,
    ) -> None:
        self.root = root
        self.settings = settings
        self.attributes = attributes
        self.label_map = label_map
        self.paths, part = list_surveys(root, splits, settings.val_fraction)
        self.folders = [self._cached(path, part, cache) for path in self.paths]
        self.tiles: list[tuple[int, int]] = []  # (file, tile)
        for file, folder in enumerate(self.folders):
            label_map.check(np.load(folder / "label_ids.npy"), self.paths[file])
            self.tiles += [(file, tile) for tile in range(len(Survey.open(folder).keys))]

    def _cached(self, path: Path, part: tuple[float, float], cache: Path) -> Path:
        settings, status = self.settings, path.stat()
        reading = (settings.tile, settings.metres_per_unit, settings.label_field, list(self.attributes), part)
        identity = (_CACHE_FORMAT, str(path.resolve()), status.st_size, status.st_mtime_ns, reading)
        folder = cache / hashlib.sha256(repr(identity).encode()).hexdigest()[:20]
        if folder.is_dir():
            return folder
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "writing.lock"):  # runs may share a cache
            if not folder.is_dir():
                survey = read_survey(path, settings, self.attributes, labelled=True, part=part)
                partial = cache / "partial"
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                survey.save(partial)
                np.save(partial / "label_ids.npy", np.unique(survey.labels))
                partial.rename(folder)
        return folder

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> Case:
        file, tile = self.tiles[index]
        pieces = [Piece(self._mapped(scan, file), own) for (scan, own), _ in self._windows(file).covering(tile)]
        return Case(self.sample_name(index), pieces)

    def draw(self, index: int, rng: np.random.Generator) -> Scan:
        file, tile = self.tiles[index]
        return self._mapped(self._windows(file).random(tile, rng), file)

    def _windows(self, file: int) -> Windows:
        return Windows(Survey.open(self.folders[file]), self.settings, self.attributes)

    def _mapped(self, scan: Scan, file: int) -> Scan:
        return replace(scan, labels=self.label_map.to_train(scan.labels, self.paths[file]))

    def sample_name(self, index: int) -> str:
        file, tile = self.tiles[index]
        return f"{self.paths[file].relative_to(self.root).as_posix()} tile {tile}"

    def fingerprint(self) -> str:
        return fingerprint_files(self.root, self.paths)
