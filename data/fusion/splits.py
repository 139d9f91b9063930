"""Which batch files train, validate and test."""

import logging
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from data.file_lists import LeftOut, find_files, require_folder
from data.fusion.batch_files import BatchFile
from data.split_names import SPLITS, find_splits, split_named
from engines.errors import InputError
from engines.files import is_stray

logger = logging.getLogger("stepkeel.fusion")

_HELD_OUT_SHARE = 0.05
_SPLIT_SEED = 42  # not the run's seed, so that runs are compared on the same files


def split_files(
    root: Path | None, split_roots: Mapping[str, str], left_out: LeftOut | None = None
) -> dict[str, list[Path]]:
    """Each split's files. Without validation files, some training files take their place."""
    holding = (
        [path.name for path in root.iterdir() if not is_stray(path.name) and find_files(path, (".pt",))] if root else []
    )
    names = find_splits((name for name in holding if split_named(name) not in split_roots), root)
    files: dict[str, list[Path]] = {}
    for split in SPLITS:
        if split in split_roots:
            folder = require_folder(split_roots[split], f"task.split_roots.{split}", ".pt batch files")
            files[split] = find_files(folder, (".pt",), left_out)
            if not files[split]:
                raise InputError(f"task.split_roots.{split}: {folder} holds no .pt batch files. Correct the path.")
        else:
            files[split] = find_files(root / names[split], (".pt",), left_out) if root and split in names else []
    in_use = {path.resolve().parent for paths in files.values() for path in paths}
    for path in find_files(root, (".pt",)) if root else ():
        if left_out is not None and path.resolve().parent not in in_use:
            left_out.add("batch file(s) in no split", path)
    if files["train"] and not files["val"]:
        if root:
            _refuse_misnamed_validation(root, in_use)
        files["train"], files["val"] = hold_out(files["train"])
    return files


def _refuse_misnamed_validation(root: Path, in_use: set[Path]) -> None:
    for folder in sorted(root.iterdir()):
        if (
            folder.name not in SPLITS
            and not is_stray(folder.name)
            and folder.resolve() not in in_use
            and any(folder.glob("*.pt"))
        ):
            raise InputError(
                f"{root} has no batch files in val/, but has some in {folder.name}/. If those are for validation, "
                f"rename the folder or set task.split_roots.val={folder}; otherwise move it away."
            )


def hold_out(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """(training, validation): 5% of the tiles, so that neighbouring points stay on one side; failing that, of files."""
    if len(paths) < 2:
        raise InputError(
            f"{paths[0]} is the only training file, and there is none for validation. Add files to val/, or prepare "
            "with a smaller task.prepare.points_per_file."
        )
    groups = _tile_groups(paths)
    by_tile = groups.max() > 0
    if not by_tile:
        groups = np.arange(len(paths), dtype=np.int32)
    count = int(groups.max()) + 1
    chosen = np.random.RandomState(_SPLIT_SEED).permutation(count)[: max(1, round(_HELD_OUT_SHARE * count))]
    held = np.isin(groups, chosen)
    logger.warning(
        f"There are no validation files, so {held.sum()} of {len(paths)} training files are held out"
        + (", by tile." if by_tile else ". They share a tile with the rest, so their scores may be optimistic.")
    )
    return list(compress(paths, ~held)), list(compress(paths, held))


def _tile_groups(paths: Sequence[Path]) -> NDArray[np.int32]:
    """A group number for each file; files that share a tile share a group."""
    first_file: dict[str, int] = {}
    links = [
        (index, first_file.setdefault(tile, index))
        for index, path in enumerate(paths)
        for tile in set(BatchFile(path, lazy=True).names("tile_name"))
    ]
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape=(len(paths), len(paths)))
    return connected_components(graph, directed=False)[1]
