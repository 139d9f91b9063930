"""Opening the splits of whichever dataset the settings name."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from data.file_lists import LeftOut, describe_dataset, require_folder
from data.lidar import nuscenes, semantickitti, waymo
from data.lidar.label_maps import LabelMap
from data.lidar.scan_files import ScanDataset, ScanFiles, check_sizes
from data.lidar.simulated import SimulatedScans
from data.lidar.surveys import dataset as surveys
from data.lidar.training_set import ScanSource
from engines import UserError
from engines.files import content_digests
from funcs.lidar.settings import LidarSettings

_LAYOUTS = {"nuscenes": nuscenes.LAYOUT, "waymo": waymo.LAYOUT, "las": surveys.LAYOUT}


class Splits:
    """With `check_files`, a missing, truncated or mismatched file is reported on opening, not hours into a run."""

    def __init__(self, settings: LidarSettings, label_map: LabelMap, run_dir: Path, check_files: bool) -> None:
        self.settings = settings
        self.label_map = label_map
        self.run_dir = run_dir
        self.check_files = check_files
        self._training_splits = ("train", "val") if settings.train_on_val else ("train",)
        self._nuscenes_scans = cache(nuscenes.list_scans)  # parsing the tables is slow
        self._opened: dict[tuple[str, ...], tuple[ScanSource, LeftOut | None]] = {}

    @property
    def training(self) -> ScanSource:
        return self.open(*self._training_splits)

    def open(self, *splits: str) -> ScanSource:
        if splits not in self._opened:
            said = {str(left_out) for _, left_out in self._opened.values()}
            _, left_out = self._opened[splits] = self._read(splits)
            if left_out and str(left_out) not in said:
                left_out.warn()
        return self._opened[splits][0]

    def refuse_shared_files(self) -> None:
        """A scan or survey on both sides would flatter the score, under whatever name."""
        if self.settings.train_on_val:
            return
        train, val = (_whole_clouds(self.open(split)) for split in ("train", "val"))
        trained = dict(zip(content_digests(train), train, strict=True))
        for path, content in zip(val, content_digests(val), strict=True):
            if content in trained and path.is_file() and path.stat().st_size:
                raise UserError(
                    f"{path} is for validation, and the same as {trained[content]}, which is for training. Remove one "
                    "of them or change task.sequences. To train on both splits on purpose, set task.train_on_val=true."
                )

    def describe(self) -> str:
        """The training split, and the validation split if it has been opened."""
        source, settings = self.training, self.settings
        sizes = {" and ".join(splits): len(opened) for splits, (opened, _) in self._opened.items()}
        left_out = self._opened[self._training_splits][1]
        if isinstance(source, surveys.SurveyDataset):
            return describe_dataset(settings.root, sizes, "tiles", source.class_points, left_out)
        return describe_dataset(settings.root or settings.dataset, sizes, "scans", self.label_map.names, left_out)

    def _read(self, splits: Sequence[str]) -> tuple[ScanSource, LeftOut | None]:
        settings = self.settings
        if settings.dataset == "simulated":
            return SimulatedScans(settings.simulation, splits[0]), None
        root = require_folder(settings.root, "task.root", _LAYOUTS.get(settings.dataset, semantickitti.LAYOUT))
        if settings.dataset == "las":
            folder = Path(settings.las.cache_dir or self.run_dir / "cache").expanduser()
            tiles = surveys.SurveyDataset(
                root, splits, settings.las_in_effect, settings.attributes, self.label_map, folder, settings.splits
            )
            return tiles, tiles.left_out
        left_out = LeftOut(root)
        files = [scan for split in splits for scan in self._list_scans(root, split, left_out)]
        if not files:
            raise UserError(f"task.root: {root.absolute()} has no {splits[0]} scans. Unpack the whole dataset there.")
        for scan in files if self.check_files else ():
            check_sizes(scan, settings.bin)
        label_map = None if "test" in splits else self.label_map
        return ScanDataset(root, files, settings.bin, label_map, settings.model.name == "rpvnet"), left_out

    def _list_scans(self, root: Path, split: str, left_out: LeftOut) -> Sequence[ScanFiles]:
        settings = self.settings
        if settings.dataset == "nuscenes":
            version = nuscenes.TEST_VERSION if split == "test" else settings.nuscenes_version
            return self._nuscenes_scans(root, version).get(split, [])
        if settings.dataset == "waymo":
            frame_list = settings.frame_lists.get(split)
            return waymo.list_scans(root, split, root / Path(frame_list).expanduser() if frame_list else None, left_out)
        folders = {"train": "scribbles" if settings.dataset == "scribblekitti" else "labels", "val": "labels"}
        sequences = settings.sequences.get(split, semantickitti.SEQUENCES[split])
        return semantickitti.list_scans(root, sequences, folders.get(split), settings.allow_missing_sequences, left_out)


def _whole_clouds(source: ScanSource) -> list[Path]:
    if isinstance(source, ScanDataset):
        return [files.scans[0] for files in source.scans]
    return source.paths if isinstance(source, surveys.SurveyDataset) and source.holds_whole_files else []
