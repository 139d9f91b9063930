"""Opening the splits of whichever dataset the settings name."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from data.file_lists import require_folder
from data.lidar import nuscenes, semantickitti, survey_dataset, waymo
from data.lidar.label_maps import LabelMap
from data.lidar.scan_files import ScanDataset, ScanFiles, check_sizes
from data.lidar.simulated import SimulatedScans
from data.lidar.training_views import ScanSource
from engines import UserError
from funcs.lidar.settings import LidarSettings

_LAYOUTS = {"nuscenes": nuscenes.LAYOUT, "waymo": waymo.LAYOUT, "las": survey_dataset.LAYOUT}


class Splits:
    """With `check_files`, a missing, truncated or mismatched file is reported on opening, not hours into a run."""

    def __init__(self, settings: LidarSettings, label_map: LabelMap, run_dir: Path, check_files: bool) -> None:
        self.settings = settings
        self.label_map = label_map
        self.run_dir = run_dir
        self.check_files = check_files
        self._nuscenes_scans = cache(nuscenes.list_scans)  # parsing the tables is slow

    def open(self, *splits: str) -> ScanSource:
        settings = self.settings
        if settings.dataset == "simulated":
            return SimulatedScans(settings.simulation, splits[0])
        root = require_folder(settings.root, "task.root", _LAYOUTS.get(settings.dataset, semantickitti.LAYOUT))
        if settings.dataset == "las":
            folder = Path(settings.las.cache_dir or self.run_dir / "cache").expanduser()
            return survey_dataset.SurveyDataset(root, splits, settings.las, settings.attributes, self.label_map, folder)
        files = [scan for split in splits for scan in self._list_scans(root, split)]
        if not files:
            raise UserError(f"task.root: {root.absolute()} has no {splits[0]} scans. Unpack the whole dataset there.")
        for scan in files if self.check_files else ():
            check_sizes(scan, settings.bin)
        return ScanDataset(root, files, settings.bin, None if "test" in splits else self.label_map)

    def _list_scans(self, root: Path, split: str) -> Sequence[ScanFiles]:
        settings = self.settings
        if settings.dataset == "nuscenes":
            version = nuscenes.TEST_VERSION if split == "test" else settings.nuscenes_version
            return self._nuscenes_scans(root, version).get(split, [])
        if settings.dataset == "waymo":
            frame_list = settings.frame_lists.get(split)
            return waymo.list_scans(root, split, root / Path(frame_list).expanduser() if frame_list else None)
        folders = {"train": "scribbles" if settings.dataset == "scribblekitti" else "labels", "val": "labels"}
        sequences = settings.sequences.get(split, semantickitti.SEQUENCES[split])
        return semantickitti.list_scans(root, sequences, folders.get(split), settings.allow_missing_sequences)
