"""Checkpoint folders: publishing, verifying, finding and pruning them. `docs/run_folder.md` gives the format."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from engines.config import FORMAT_VERSION
from engines.configuration.presets import read_yaml
from engines.errors import UserError
from engines.files import digest, file_digest, remove, unused_path
from engines.files.written import files_in
from engines.runtime.run_log import log
from engines.runtime.storage import sync
from engines.saving.state_codec import unpack
from engines.saving.upgrade import Stored, upgrade

CHECKPOINTS = "ckpts"  # their folder in a run's
MANIFEST, CONFIG, FACTS = "manifest.json", "config.yaml", "facts.json"
WEIGHTS, AVERAGED_WEIGHTS = "model.safetensors", "ema.safetensors"
EXTRA_STATE = "extra_state.safetensors"  # what modules' get_extra_state gave, where that is no tensor
STATE, STATE_TENSORS = "state.json", "state.safetensors"  # what only a resume needs, but for the moments
HELD_OUT = "held_out.json"
FILES_FOR_USE = (CONFIG, FACTS, HELD_OUT, WEIGHTS, AVERAGED_WEIGHTS, EXTRA_STATE)  # all that eval and infer read
_NAME = re.compile(r"epoch_\d+_step_(\d+)")


class Damaged(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {cause}.")


@dataclass(frozen=True)
class Checkpoint:
    """A folder that has passed `verify`."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def weights_file(self) -> Path:
        """The weights to use: the averaged ones when present."""
        return self.folder / (AVERAGED_WEIGHTS if AVERAGED_WEIGHTS in self.manifest["files"] else WEIGHTS)

    @property
    def identity(self) -> str:
        entries = [self.manifest["files"].get(name) for name in (self.weights_file.name, FACTS, EXTRA_STATE)]
        return "+".join(entry["sha256"] for entry in [*entries, self.manifest.get("frozen")] if entry)

    @property
    def run_dir(self) -> Path | None:
        parent = self.folder.absolute().parent
        return parent.parent if parent.name == CHECKPOINTS else None

    def read(self, task_class: type, with_state: bool = False) -> Stored:
        """In today's format, whichever release wrote it."""
        stored = Stored(read_yaml(self.folder / CONFIG), self.manifest, json.loads((self.folder / FACTS).read_bytes()))
        if HELD_OUT in self.manifest["files"]:
            stored.held_out = json.loads((self.folder / HELD_OUT).read_bytes())
        if with_state:
            stored.state = unpack(
                json.loads((self.folder / STATE).read_bytes()), load_file(self.folder / STATE_TENSORS)
            )
        return upgrade(stored, task_class)


def by_step(parent: Path) -> dict[int, Path]:
    """The `epoch_E_step_S` folders in `parent`, oldest first."""
    folders = parent.iterdir() if parent.is_dir() else []
    return dict(sorted((int(match[1]), path) for path in folders if (match := _NAME.fullmatch(path.name))))


@cache
def _versions() -> dict[str, str]:
    found = {
        name: next(iter(metadata.distributions(name=name)), None)
        for name in ("stepkeel", "torch", "accelerate", "transformers", "numpy")
    }
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _checksum(manifest: Mapping[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return digest(json.dumps(content, sort_keys=True))


def publish(staging: Path, folder: Path, fields: Mapping[str, Any]) -> None:
    """Add the manifest to a staged checkpoint, sync it all, and give it its real name."""
    files = {}
    for path in sorted(staging.rglob("*")):
        sync(path)
        if path.is_file():
            files[path.relative_to(staging).as_posix()] = {"bytes": path.stat().st_size, "sha256": file_digest(path)}
    manifest = {"format_version": FORMAT_VERSION, **fields, "versions": _versions(), "files": files}
    (staging / MANIFEST).write_text(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1))
    sync(staging / MANIFEST)
    sync(staging)
    staging.rename(folder)
    sync(folder.parent)


def verify(folder: Path, only: Collection[str] | None = None, with_frozen: bool = True) -> Checkpoint:
    """Check every file, or `only` those, against the manifest.

    Other failures to read (permissions, a lost mount) say nothing about the checkpoint, and are not damage.
    """
    try:
        manifest = _read_manifest(folder)
        files = {name: entry for name, entry in manifest["files"].items() if only is None or name in only}
        if with_frozen and "frozen" in manifest:
            files[f"../{Path(manifest['frozen']['file']).name}"] = manifest["frozen"]
        for name, expected in files.items():
            path = folder / name
            if not path.is_file():
                raise Damaged(folder, f"{name} is missing")
            if (size := path.stat().st_size) != expected["bytes"]:
                raise Damaged(folder, f"{name} has {size} bytes instead of {expected['bytes']}")
            if file_digest(path) != expected["sha256"]:
                raise Damaged(folder, f"{name} does not match its hash")
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {folder}: {error}.") from error
    return Checkpoint(folder, manifest)


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if is_from_save_state(folder):
            raise UserError(
                f"{folder} is from Accelerate's save_state. Start a run from its weights with train.init_from={folder}."
            ) from None
        raise Damaged(folder, f"{MANIFEST} is missing") from None
    except ValueError:
        raise Damaged(folder, f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("checksum") != _checksum(manifest):
        raise Damaged(folder, f"{MANIFEST} does not match its checksum")
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has the newer checkpoint format {manifest['format_version']}. Upgrade Stepkeel.")
    return manifest


def _set_aside(folder: Path, damage: Damaged) -> None:
    aside = unused_path(folder.with_name(f"{folder.name}.damaged"))
    folder.rename(aside)
    log.warning(f"{damage} It is set aside as {aside.name}.")


def newest_sound(parent: Path) -> Checkpoint | None:
    """The checkpoint to resume, after setting aside any damaged newer ones. None when there never was one."""
    damaged: dict[Path, Damaged] = {}
    for folder in reversed(by_step(parent).values()):
        try:
            checkpoint = verify(folder)
        except Damaged as damage:
            damaged[folder] = damage
            continue
        for newer, cause in damaged.items():
            _set_aside(newer, cause)
        return checkpoint
    if damaged:  # left in place, so that the next launch stops here too
        raise UserError(
            "There is no sound checkpoint to resume from.\n  " + "\n  ".join(map(str, damaged.values())) + "\n"
            "Restore one from a backup, or pass --restart to move this run aside and train from the start."
        )
    return None


def prune(parent: Path, keep: int, protected_step: int | None) -> None:
    """A checkpoint's manifest is the list of what we wrote there."""
    for step, folder in list(by_step(parent).items())[:-keep]:
        if step == protected_step:
            continue
        if folder.is_symlink():  # the user has moved it elsewhere, where it stays
            folder.unlink()
            continue
        try:
            ours = {MANIFEST, *verify(folder, with_frozen=False).manifest["files"]}
        except Damaged as damage:  # evidence of a failing disk, so never deleted
            _set_aside(folder, damage)
            continue
        if others := [name for name in files_in(folder) if name not in ours]:
            kept = folder.rename(unused_path(folder.with_name(f"{folder.name}.kept")))
            for name in ours:
                (kept / name).unlink()
            log.info(f"Pruned {folder.name}. What Stepkeel did not write there, such as {others[0]}, is in {kept}.")
        else:
            remove(folder)


def is_from_save_state(folder: Path) -> bool:
    """Whether `Accelerator.save_state` wrote it."""
    return not (folder / MANIFEST).exists() and any(folder.glob("random_states_*.pkl"))
