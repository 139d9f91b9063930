"""Which batch files train, validate and test."""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from data.file_lists import LeftOut, find_files, require_folder
from data.fusion.batch_files import BatchFile, tensor_checksums
from data.split_names import SPLITS, find_splits, split_named
from engines.errors import InputError
from engines.files import is_stray

logger = logging.getLogger("stepkeel.fusion")

_HELD_OUT_SHARE = 0.05
_SPLIT_SEED = 42  # not the run's seed, so that runs are compared on the same files

HoldOut = Callable[..., tuple[list[int], list[int]]]  # `Task.hold_out`


def split_files(
    root: Path | None, split_roots: Mapping[str, str], hold_out: HoldOut, left_out: LeftOut | None = None
) -> dict[str, list[Path]]:
    """Each split's files. Without validation files, some training files take their place."""
    holding = (
        [path.name for path in root.iterdir() if not is_stray(path.name) and find_files(path, (".pt",))] if root else []
    )
    names = find_splits((name for name in holding if split_named(name) not in split_roots), root)
    folders = {split: root / name for split, name in names.items() if root}
    folders |= {
        split: require_folder(name, f"task.split_roots.{split}", ".pt batch files")
        for split, name in split_roots.items()
    }
    files = {split: find_files(folders[split], (".pt",), left_out) if split in folders else [] for split in SPLITS}
    if empty := [split for split in split_roots if not files[split]]:
        raise InputError(
            f"task.split_roots.{empty[0]}: {folders[empty[0]]} holds no .pt batch files. Correct the path."
        )
    in_use = {path.resolve().parent for paths in files.values() for path in paths}
    for path in find_files(root, (".pt",)) if root else ():
        if left_out is not None and path.resolve().parent not in in_use:
            left_out.add("batch file(s) in no split", path)
    if files["train"] and not files["val"]:
        if root:
            _refuse_misnamed_validation(root, in_use)
        files["train"], files["val"] = _held_out(folders["train"], files["train"], hold_out)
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


def _held_out(folder: Path, paths: Sequence[Path], hold_out: HoldOut) -> tuple[list[Path], list[Path]]:
    """(training, validation): 5% of the tiles, so that neighbouring points stay on one side; failing that, of files."""
    tiles = [set(BatchFile(path, lazy=True).names("tile_name")) for path in paths]
    by_tile = len(set(_groups(tiles))) > 1
    ties: list[set[Hashable]] = [{*names} if by_tile else set() for names in tiles]
    tile_groups = _groups(ties)

    def draw(candidates: list[int]) -> list[int]:
        groups = sorted({tile_groups[index] for index in candidates})
        if len(groups) < 2:
            raise InputError(
                f"{paths[0]} is the only training file, or the others are copies of it, and there is none for "
                "validation. Add files to val/, or prepare with a smaller task.prepare.points_per_file."
            )
        order = np.random.RandomState(_SPLIT_SEED).permutation(groups)
        chosen = set(order[: max(1, round(_HELD_OUT_SHARE * len(groups)))])
        return [index for index in candidates if tile_groups[index] in chosen]

    # A scene that is there twice gives the same tensors under other names.
    copies = _groups(tied | {tuple(tensor_checksums(path)) or path} for tied, path in zip(ties, paths, strict=True))
    train, held = hold_out([path.relative_to(folder).as_posix() for path in paths], draw, groups=copies, files=paths)
    logger.warning(
        f"There are no validation files, so {len(held)} of {len(paths)} training files are held out"
        + (", by tile." if by_tile else ". They share a tile with the rest, so their scores may be optimistic.")
    )
    return [paths[index] for index in train], [paths[index] for index in held]


def _groups(labels: Iterable[Iterable[Hashable]]) -> list[int]:
    """For each file, the first that it is tied to by a chain of shared labels."""
    tied, first_with = DisjointSet(), dict[Hashable, int]()
    for index, own in enumerate(labels):
        tied.add(index)
        for label in own:
            tied.merge(index, first_with.setdefault(label, index))
    firsts: dict[int, int] = {}
    return [firsts.setdefault(tied[index], index) for index in range(len(tied))]
