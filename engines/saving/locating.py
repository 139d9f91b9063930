"""From `latest`, `best`, a path or a Hub name to a verified checkpoint."""

import json
import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from engines.config import CheckpointConfig
from engines.errors import UserError
from engines.files import cache_folder, digest, remove
from engines.hub import download, is_hub_name
from engines.runtime.run_log import log
from engines.saving.changes import stored_config
from engines.saving.checkpoints import (
    CHECKPOINTS,
    CONFIG,
    FILES_FOR_USE,
    MANIFEST,
    Checkpoint,
    Damaged,
    by_step,
    verify,
)
from engines.saving.remote import Remote, is_address
from engines.saving.scoreboard import HISTORY, SCORES, Scoreboard

T = TypeVar("T")

ATTEMPTS = 10  # at reading a checkpoint of a live run before it is pruned


def find_checkpoint(choice: str | Path | None, run_dir: Path | None) -> Checkpoint:
    """With no choice: the run's best checkpoint, or else its latest."""
    if run_dir is not None and choice in (None, "best", "latest"):
        require_utf8(run_dir)
        return _in_run(run_dir, choice)
    if is_address(choice):
        return _at_address(str(choice))
    path = Path(str(choice)).expanduser()
    require_utf8(path)
    if path.is_file() and (path.parent / MANIFEST).is_file():
        raise UserError(f"{path} is one file of a checkpoint. Name its folder, {path.parent}.")
    if (path / CHECKPOINTS).is_dir():
        return _in_run(path, None)
    if path.is_dir():
        return verify(path, FILES_FOR_USE)
    if is_hub_name(str(choice)):
        return verify(download(str(choice), MANIFEST, *FILES_FOR_USE), FILES_FOR_USE)
    raise UserError(f"There is no checkpoint folder at {path.absolute()}. Name a checkpoint folder or a run folder.")


def require_utf8(path: Path) -> None:
    """Data may have any name, but safetensors and TensorBoard open no other path."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{path} has a name that is not UTF-8, where checkpoints and logs cannot be opened. Rename it, or choose "
            "another --run_dir or name."
        ) from None


def read_checkpoint(choice: str | Path | None, run_dir: Path | None, read: Callable[[Checkpoint], T]) -> T:
    """`read` what `find_checkpoint` gives, and choose again if a live run prunes that meanwhile."""
    for _ in range(ATTEMPTS):
        found = find_checkpoint(choice, run_dir)
        try:
            return read(found)
        except Exception:
            if found.folder.exists():
                raise
    raise pruned_too_fast(found.folder.parent.parent)


def pruned_too_fast(run_dir: Path) -> UserError:
    return UserError(
        f"The run in {run_dir} removes its checkpoints before they can be read. Raise its checkpoint.keep, or wait "
        "until it ends."
    )


def _at_address(address: str) -> Checkpoint:
    """A mirror's best checkpoint, or else its latest; or the one checkpoint or export at the address. It is cached."""
    remote = Remote(address, "--checkpoint")
    with remote.reaching(), tempfile.TemporaryDirectory() as scratch:
        names = remote.names()
        stored = remote.checkpoints(names)
        scores = [f"{HISTORY}/{Path(name).name}/{SCORES}" for name in stored.values()]
        for name in {CONFIG, *scores}.intersection(names):
            remote.fetch(name, Path(scratch, name))
        ranked = _scoreboard(Path(scratch), stored).ranking()
        for name in (
            [""] if MANIFEST in names else [stored[step] for step in dict.fromkeys([*ranked, *reversed(stored)])]
        ):
            version = digest(json.dumps(remote.read_json(f"{name}/{MANIFEST}".lstrip("/"))))[:16]
            folder = cache_folder() / "checkpoints" / version / Path(name or remote.address).name
            if not folder.exists():
                remote.fetch_checkpoint(name, folder, FILES_FOR_USE)
            try:
                return verify(folder, FILES_FOR_USE)
            except Damaged as damage:
                remove(folder.parent)
                log.warning(f"{damage} It came from {remote.address}/{name}.")
    raise UserError(f"There is no sound checkpoint at {address}. Name a run's checkpoint.mirror, or a folder in it.")


def _in_run(run_dir: Path, choice: str | Path | None) -> Checkpoint:
    for _ in range(ATTEMPTS):
        if found := _first_sound(run_dir, choice):
            return found
    raise pruned_too_fast(run_dir)


def _first_sound(run_dir: Path, choice: str | Path | None) -> Checkpoint | None:
    """None if a live run has pruned the checkpoint meanwhile, and so has a newer one."""
    folders = by_step(run_dir / CHECKPOINTS)
    if not folders:
        raise UserError(f"There is no checkpoint in {run_dir}. Train first, or pass --run_dir or --checkpoint.")
    steps = list(reversed(folders))
    if choice != "latest":
        ranked = _scoreboard(run_dir, folders).ranking()
        if choice == "best" and not ranked:
            raise UserError(
                f"{run_dir} has no best checkpoint, which takes checkpoint.best_metric and an evaluation. "
                "Use --checkpoint latest."
            )
        steps = ranked + [step for step in steps if step not in ranked]
    for step in steps:
        try:
            return verify(folders[step], FILES_FOR_USE)
        except UserError as error:
            if not os.path.lexists(folders[step]):
                return None
            if not isinstance(error, Damaged):
                raise
            log.warning(f"{error} Trying the next one.")
    raise UserError(f"Every checkpoint in {run_dir} is damaged. Restore one from a backup.")


def _scoreboard(run_dir: Path, steps: Collection[int]) -> Scoreboard:
    saved = stored_config(run_dir)["checkpoint"] if (run_dir / CONFIG).is_file() else {}
    config = CheckpointConfig(best_metric=saved.get("best_metric"), best_mode=saved.get("best_mode"))
    return Scoreboard(run_dir, config, steps)
