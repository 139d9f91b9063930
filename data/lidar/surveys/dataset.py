"""Labelled surveys as a dataset of tiles, cached on disk so that memory does not grow with the dataset."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data.file_lists import LeftOut, find_files, fingerprint_files, without_second_routes
from data.formats.clouds import POINT_SUFFIXES
from data.lidar.label_maps import LabelMap
from data.lidar.scan import Case, Piece, Scan
from data.lidar.surveys.profile import Profile, profile_of
from data.lidar.surveys.settings import SurveySettings
from data.lidar.surveys.tiles import Tiles
from data.lidar.surveys.windows import Windows
from data.split_names import SplitChoice, find_splits
from engines.errors import InputError
from engines.files import content_digests, digest, staged

LAYOUT = "classified .las or .laz files, loose or in train/ and val/"
_LAS_SUFFIXES = (".las", ".laz")
SURVEY_SUFFIXES = (*_LAS_SUFFIXES, *POINT_SUFFIXES)
_CACHE_FORMAT = 4


def list_surveys(
    root: Path, splits: Sequence[str], val_fraction: float, choice: SplitChoice, left_out: LeftOut
) -> tuple[list[Path], tuple[float, float]]:
    """The files of "train", "val" or both, and the part of each (quantiles of x) that belongs to them."""
    found = find_splits([path.name for path in root.iterdir() if path.is_dir()], root, choice)
    files = find_files(root, SURVEY_SUFFIXES, left_out, each_folder_once=False)
    # Beside LAS files, a PLY file is more often a preview than more data.
    surveys = [path for path in files if path.suffix.lower() in _LAS_SUFFIXES] or files

    def split_of(path: Path) -> str | None:
        top = path.relative_to(root).parts[0]
        return next((split for split, name in found.items() if name == top), None if "train" in found else "train")

    for path in sorted(set(files) - set(surveys)):
        left_out.add_file(path)
    for path in (path for path in surveys if split_of(path) not in ("train", "val")):
        left_out.add("survey(s) outside the training and validation folders", path)
    part = (0.0, 1.0)
    if "val" not in found:
        part = (0 if "train" in splits else 1 - val_fraction, 1 if "val" in splits else 1 - val_fraction)
    paths = []
    for split in splits if "val" in found else ["train"]:
        folder = root / found.get(split, "")
        if not (members := [path for path in surveys if split_of(path) == split]):
            raise InputError(f"task.root: {folder.absolute()} has no surveys. Point it at a folder holding {LAYOUT}.")
        paths += without_second_routes(folder, members, left_out)
    return paths, part


class SurveyDataset:
    """`class_points` counts each class's points, and `profiles` describe the files that have any."""

    def __init__(
        self,
        root: Path,
        splits: Sequence[str],
        settings: SurveySettings,
        attributes: Sequence[str],
        label_map: LabelMap,
        cache: Path,
        choice: SplitChoice,
    ) -> None:
        self.root = root
        self.settings = settings
        self.attributes = attributes
        self.label_map = label_map
        self.left_out = LeftOut(root)
        self.paths, part = list_surveys(root, splits, settings.val_fraction, choice, self.left_out)
        self.holds_whole_files = part == (0, 1)
        self.folders = list(self._cached(part, cache))
        self.tiles: list[tuple[int, int]] = []  # (file, tile)
        self.profiles: list[Profile] = []
        points = np.zeros(len(label_map.names) + 1, np.int64)
        for file, (path, folder) in enumerate(zip(self.paths, self.folders, strict=True)):
            summary = json.loads((folder / "summary.json").read_bytes())
            ids, counts = np.array(summary["labels"], np.int64)
            label_map.check(ids, path)
            np.add.at(points, label_map.to_train(ids, path), counts)
            self.left_out.add("noise or withheld point(s)", path, summary["left_out"])
            self.profiles += [summary["profile"]] if len(ids) else []
            self.tiles += [(file, tile) for tile in range(len(Tiles.open(folder, settings.tile).keys))]
        self.class_points = dict(zip(label_map.names, points[1:].tolist(), strict=True))
        if not points[1:].any():
            raise InputError(
                f"task.root: no {splits[0]} point in {root.absolute()} has any of the classes {label_map.classes} in "
                f"'{settings.label_field}'. Use classified surveys, or set task.classes or task.las.label_field."
            )

    def _cached(self, part: tuple[float, float], cache: Path) -> Iterator[Path]:
        """Each file's folder of tiles. A file is levelled together with its neighbours in the same split."""
        # These need the `lidar` extra, which driving scans do not.
        from data.lidar.surveys.files import open_survey
        from data.lidar.surveys.neighbours import Neighbours
        from data.lidar.surveys.reader import SurveyReader

        settings = self.settings
        neighbours, reader = Neighbours(self.paths, settings), SurveyReader(settings, self.attributes)
        reading = (settings.tile, settings.metres_per_unit, settings.label_field, list(self.attributes), part)
        points = (settings.above_terrain, list(settings.leave_out), settings.leave_out_withheld)
        contents = dict(zip(self.paths, content_digests(self.paths), strict=True))
        for path in self.paths:
            others = neighbours.of(path)
            identity = (_CACHE_FORMAT, [contents[file] for file in (path, *others)], reading, points)
            if not (folder := cache / digest(repr(identity))[:20]).is_dir():
                with open_survey(path, settings) as file, staged(folder, first_wins=True) as partial:
                    tiles = reader.read(file, others, labelled=True)[0]
                    tiles = tiles.select(tiles.file_rows >= 0) if others else tiles
                    left_out = file.header.point_count - len(tiles.xyz) if part[0] == 0 else 0  # once for two parts
                    self._write(tiles.from_corner(file.box[0], part), left_out, partial)
            yield folder

    def _write(self, tiles: Tiles, left_out: int, folder: Path) -> None:
        folder.mkdir(parents=True)
        tiles.save(folder)
        summary = {
            "labels": np.array(np.unique(tiles.labels, return_counts=True)).tolist(),
            "left_out": left_out,
            "profile": profile_of(tiles, self.attributes) if len(tiles.xyz) else None,
        }
        (folder / "summary.json").write_text(json.dumps(summary))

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
        return Windows(Tiles.open(self.folders[file], self.settings.tile), self.settings, self.attributes)

    def _mapped(self, scan: Scan, file: int) -> Scan:
        return replace(scan, labels=self.label_map.to_train(scan.labels, self.paths[file]))

    def sample_name(self, index: int) -> str:
        file, tile = self.tiles[index]
        return f"{self.paths[file].relative_to(self.root).as_posix()} tile {tile}"

    def files(self) -> list[Path]:
        return self.paths

    def fingerprint(self) -> str:
        return fingerprint_files(self.root, self.paths)
