"""The Waymo Open Dataset (Sun et al., 2020), as OpenPCSeg's converter writes it: one N×7 array per frame and return."""

from pathlib import Path, PureWindowsPath

from data.file_lists import LeftOut, find_files
from data.formats.text import read_text
from data.lidar.scan_files import ScanFiles
from engines.errors import InputError

LAYOUT = "train/ and val_with_label/, each with first/ and second/ folders of .npy frames"
FOLDERS = {"train": "train", "val": "val_with_label"}
_RETURNS = ("first", "second")


def list_scans(root: Path, split: str, frame_list: Path | None, left_out: LeftOut) -> list[ScanFiles]:
    """Every frame of the split, or those that `frame_list` names, one a line."""
    first, second = (root / FOLDERS[split] / name for name in _RETURNS)
    paths = find_files(first, [".npy"], left_out)
    if not paths:
        raise InputError(f"task.root: {first.absolute()} has no .npy frames. Point it at a folder holding {LAYOUT}.")
    if frame_list is not None:
        paths = _listed(paths, frame_list, first)
    frames = [ScanFiles(path.stem, (path, second / path.relative_to(first))) for path in paths]
    for frame in frames:
        if not frame.scans[1].is_file():
            raise InputError(f"{frame.scans[1]}, the second return of {frame.scans[0]}, is missing. Convert it again.")
    return frames


def _listed(paths: list[Path], frame_list: Path, folder: Path) -> list[Path]:
    """Only the file name on each line counts, because the converter lists absolute paths of the machine it ran on."""
    by_name = {path.stem: path for path in paths}
    listed = []
    for number, line in enumerate(read_text(frame_list).splitlines(), start=1):
        name = PureWindowsPath(line.strip().strip('"')).name.removesuffix(".npy")
        if name and not line.lstrip().startswith("#"):
            if name not in by_name:
                raise InputError(
                    f"{frame_list}, line {number}: {folder} has no frame '{name}'. Fix or remove the line."
                )
            listed.append(by_name[name])
    if not listed:
        raise InputError(f"task.frame_lists: {frame_list} names no frames. List one .npy file a line.")
    return list(dict.fromkeys(listed))


def both_returns(path: Path) -> tuple[Path, ...]:
    """A frame's files in order, from either of them; `path` alone when it has no partner."""
    for parent in path.parents:
        if parent.name in _RETURNS:
            returns = tuple(parent.with_name(name) / path.relative_to(parent) for name in _RETURNS)
            if all(file.is_file() for file in returns):
                return returns
    return (path,)
