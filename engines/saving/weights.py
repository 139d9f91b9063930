"""Weights on their own: writing a weights-only checkpoint, and loading weights into a model."""

import json
import pickle
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from engines.config import Config
from engines.configuration.privacy import Redaction, stored_values
from engines.configuration.values import to_yaml
from engines.errors import UserError
from engines.files import staging_path
from engines.held_out import without_names
from engines.runtime.run_log import log
from engines.runtime.storage import jsonable, writing
from engines.saving import checkpoints
from engines.saving.checkpoints import Checkpoint
from engines.saving.locating import read_checkpoint
from engines.saving.state_codec import pack, unpack

_PACKED = "json"  # the key, among the extra state's tensors, of the bytes that give its structure
_last_config: dict[str, str] = {}


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves the file private, whatever the umask


def describing_files(values: Mapping[str, Any], facts: Any, held_out: Mapping[str, Any] | None) -> dict[str, str]:
    if _last_config.get("values") != repr(values):  # dumping YAML takes longer than the rest of a small model's save
        _last_config.update(values=repr(values), text=to_yaml(values))
    files = {checkpoints.CONFIG: _last_config["text"], checkpoints.FACTS: json.dumps(jsonable(facts), indent=1)}
    return files | ({checkpoints.HELD_OUT: json.dumps(held_out)} if held_out != {} else {})


def model_files(state: Mapping[str, Any], averaged: Mapping[str, Any] | None = None) -> dict[str, Mapping[str, Tensor]]:
    """A model's state dict by file. The weights' files hold nothing but tensors, so that any reader can open them."""
    states = {checkpoints.WEIGHTS: state} | ({checkpoints.AVERAGED_WEIGHTS: averaged} if averaged else {})
    files: dict[str, Mapping[str, Tensor]] = {
        file: {name: value for name, value in values.items() if isinstance(value, Tensor)}
        for file, values in states.items()
    }
    if extra := {name: value for name, value in state.items() if not isinstance(value, Tensor)}:
        tensors: dict[str, Tensor] = {}
        packed = bytearray(json.dumps(pack(extra, tensors, "model")).encode())
        files[checkpoints.EXTRA_STATE] = tensors | {_PACKED: torch.frombuffer(packed, dtype=torch.uint8)}
    return files


def read_model_state(checkpoint: Checkpoint, averaged: bool = True) -> dict[str, Any]:
    """The whole state dict: with the averaged weights if there are any, and with those that the run shares."""
    folder, frozen = checkpoint.folder, checkpoint.manifest.get("frozen")
    state: dict[str, Any] = load_file(folder / ".." / Path(frozen["file"]).name) if frozen else {}
    state |= load_file(checkpoint.weights_file if averaged else folder / checkpoints.WEIGHTS)
    if checkpoints.EXTRA_STATE in checkpoint.manifest["files"]:
        tensors = load_file(folder / checkpoints.EXTRA_STATE)
        state |= unpack(json.loads(tensors[_PACKED].numpy().tobytes()), tensors)
    return state


def save_weights(
    folder: str | Path,
    config: Config,
    facts: Mapping[str, Any],
    state_dict: Mapping[str, Tensor],
    card: str = "",
    add_files: Callable[[Path], None] | None = None,
    held_out: Mapping[str, Any] | None = MappingProxyType({}),
) -> None:
    """Write a new folder that eval, infer, `load` and `train.init_from` accept as a checkpoint.

    It is for sharing, so it holds no local path and no text from the environment.
    """
    redact = Redaction(stored_values(config))
    folder = Path(folder).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Choose a new folder, or remove it first.")
    staging = staging_path(folder)
    with writing(folder):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        if add_files:
            add_files(staging)
            for path in staging.rglob("*config.json"):  # which name the folder that a model was loaded from
                path.write_text(json.dumps(redact.facts(json.loads(path.read_bytes())), indent=2), encoding="utf-8")
        for file, tensors in model_files(state_dict).items():
            # Cloned, because safetensors refuses tensors that share memory, such as tied weights.
            write_tensors(
                {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}, staging / file
            )
        for name, text in describing_files(
            redact.config(), redact.facts(jsonable(facts)), None if held_out is None else without_names(held_out)
        ).items():
            (staging / name).write_text(text, encoding="utf-8")
        checkpoints.publish(staging, folder, {})
        if card:  # outside the manifest, so that editing it does not count as damage
            (folder / "README.md").write_text(redact(card), encoding="utf-8")


def read_weights(source: str) -> dict[str, Tensor]:
    """From a checkpoint or run folder, a `.safetensors` file, or a torch file of plain tensors."""
    path = Path(source).expanduser()
    if checkpoints.is_from_save_state(path):
        files = [file for pattern in ("model*.safetensors", "pytorch_model*.bin") for file in path.glob(pattern)]
        if len(files) != 1:
            raise UserError(f"train.init_from: {path} holds {len(files)} whole models. Name the weights file itself.")
        (path,) = files
    if not path.is_file():
        return read_checkpoint(source, None, read_model_state)
    try:
        weights = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        raise UserError(
            f"train.init_from: {path} is damaged, or holds more than plain tensors ({type(error).__name__}). "
            "Save a state dict with safetensors or torch.save."
        ) from error
    for wrapper in ("state_dict", "model"):
        if isinstance(weights, Mapping) and isinstance(weights.get(wrapper), Mapping):
            weights = weights[wrapper]
    if not isinstance(weights, Mapping):
        raise UserError(f"train.init_from: {path} holds a {type(weights).__name__}. Save a state dict instead.")
    for wrapper in ("module.", "_orig_mod.", "module."):  # DDP's and torch.compile's, in either order
        if checkpoints.is_from_save_state(path.parent) and all(name.startswith(wrapper) for name in weights):
            weights = {name.removeprefix(wrapper): tensor for name, tensor in weights.items()}
    return dict(weights)


def load_into(model: nn.Module, weights: Mapping[str, Tensor], origin: object, advice: str | None) -> None:
    """Keys that do not fit are an error that ends with `advice`, or only reported when that is None."""
    wanted = model.state_dict(keep_vars=True)
    # Most writers store tied weights under one of their names only.
    tied = {id(value): weights[name] for name, value in wanted.items() if name in weights and isinstance(value, Tensor)}
    weights = {name: tied[id(value)] for name, value in wanted.items() if id(value) in tied} | dict(weights)
    shared = [name for name in wanted if name in weights]
    fitting = {
        name: weights[name]
        for name in shared
        if name.endswith("_extra_state")
        or is_lazy(wanted[name])
        or getattr(weights[name], "shape", None) == wanted[name].shape
    }
    misfits = {
        "missing": [name for name in wanted if name not in weights],
        "unexpected": [name for name in weights if name not in wanted],
        "of another shape": [name for name in shared if name not in fitting],
    }
    report = "".join(
        f"\n  {len(names)} {kind}: {', '.join(names[:8])}{', ...' if len(names) > 8 else ''}"
        for kind, names in misfits.items()
        if names
    )
    if report and (advice is not None or not fitting):
        raise UserError(f"The weights in {origin} do not fit the model:{report}\n{advice or 'None of them fits.'}")
    if report:
        log.warning(f"Took {len(fitting)} tensors from {origin}; the others are{report}")
    model.load_state_dict(fitting, strict=not report)
