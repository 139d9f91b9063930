"""The folder layout of SemanticKITTI (Behley et al., 2019) and ScribbleKITTI (Unal, Dai and Van Gool, 2022)."""

from collections.abc import Sequence
from pathlib import Path

from data.file_lists import LeftOut, find_files
from data.lidar.scan_files import ScanFiles
from engines.errors import InputError

LAYOUT = "sequences/NN/velodyne/*.bin and sequences/NN/labels/*.label"
SEQUENCES = {"train": [0, 1, 2, 3, 4, 5, 6, 7, 9, 10], "val": [8], "test": list(range(11, 22))}


def list_scans(
    root: Path, sequences: Sequence[int], label_folder: str | None, allow_missing: bool, left_out: LeftOut
) -> list[ScanFiles]:
    """Named `NN/NNNNNN`. `root` may be the `sequences` folder, or up to two levels above it as the archives unpack."""
    folder = next((path for path in (root / "sequences", root / "dataset/sequences") if path.is_dir()), root)
    scans = {f"{n:02d}": find_files(folder / f"{n:02d}" / "velodyne", [".bin"], left_out) for n in sequences}
    missing = [sequence for sequence, paths in scans.items() if not paths]
    if len(missing) == len(scans):
        raise InputError(
            f"task.root: {root.absolute()} has no scans of sequence {', '.join(missing)}. Point it at a folder holding "
            f"{LAYOUT}, or choose other sequences with task.sequences."
        )
    if missing and not allow_missing:
        raise InputError(
            f"task.root: {folder.absolute()} has no scans of sequence {', '.join(missing)}. Add them, or set "
            "task.allow_missing_sequences=true to use those present."
        )
    if missing:
        left_out.add("missing sequence(s)", missing[0], len(missing))
    return [
        ScanFiles(
            f"{sequence}/{path.stem}",
            (path,),
            folder / sequence / label_folder / f"{path.stem}.label" if label_folder else None,
        )
        for sequence, paths in scans.items()
        for path in paths
    ]
