"""Weights on their own: writing a weights-only checkpoint, and loading weights into a model."""

import json
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from engines.config import Config
from engines.configuration.config_files import to_yaml
from engines.errors import UserError
from engines.runtime.run_log import log
from engines.runtime.storage import jsonable, staging_for, writing
from engines.saving import checkpoints
from engines.saving.locating import find_checkpoint


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves the file private, whatever the umask


def describing_files(config: Config, facts: Mapping[str, Any]) -> dict[str, str]:
    return {checkpoints.CONFIG: to_yaml(config), checkpoints.FACTS: json.dumps(jsonable(facts), indent=1)}


def save_weights(
    folder: str | Path, config: Config, facts: Mapping[str, Any], state_dict: Mapping[str, Tensor], card: str = ""
) -> None:
    """Write a new folder that eval, infer, `load` and `train.init_from` accept as a checkpoint."""
    folder = Path(folder).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Choose a new folder, or remove it first.")
    staging = staging_for(folder)
    with writing(folder):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        # Cloned, because safetensors refuses tensors that share memory, such as tied weights.
        separate = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state_dict.items()}
        write_tensors(separate, staging / checkpoints.WEIGHTS)
        for name, text in describing_files(config, facts).items():
            (staging / name).write_text(text, encoding="utf-8")
        checkpoints.publish(staging, folder, {})
        if card:  # outside the manifest, so that editing it does not count as damage
            (folder / "README.md").write_text(card, encoding="utf-8")


def read_weights(source: str) -> dict[str, Tensor]:
    """From a checkpoint or run folder, a `.safetensors` file, or a torch file of plain tensors."""
    path = Path(source).expanduser()
    if not path.is_file():
        return load_file(find_checkpoint(source, None).weights_file)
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
    return dict(weights)


def load_into(model: nn.Module, weights: Mapping[str, Tensor], origin: object, advice: str | None) -> None:
    """Keys that do not fit are an error that ends with `advice`, or only reported when that is None."""
    wanted = model.state_dict()
    shared = [name for name in wanted if name in weights]
    fitting = {name: weights[name] for name in shared if getattr(weights[name], "shape", None) == wanted[name].shape}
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
