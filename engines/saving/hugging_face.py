"""Weights to and from the folders that transformers and peft write with `save_pretrained`."""

import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from engines.errors import UserError
from engines.hub import download, from_pretrained, is_hub_name, split_revision
from engines.runtime.run_log import log
from engines.saving.checkpoints import MANIFEST

_KEY = "train.init_from"
_ADAPTER_CONFIG, _MERGED = "adapter_config.json", "merged"
_PEFT_WRAPPINGS = (".base_layer", ".original_module")  # what peft puts between a layer's name and its weights'


def pretrained_kind(source: str) -> str | None:
    """ "model" or "adapter" for a `save_pretrained` folder or repository; None for anything else, ours included."""
    folder = download(source, "*.json") if is_hub_name(source) else Path(source).expanduser()
    if (folder / MANIFEST).exists():
        return None
    return (
        "adapter" if (folder / _ADAPTER_CONFIG).is_file() else "model" if (folder / "config.json").is_file() else None
    )


def is_peft(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def transformers_parts(model: nn.Module) -> dict[str, Any]:
    """The outermost transformers models within `model`, by the prefix of their weights' names."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    parts: dict[str, Any] = {}
    for name, module in model.named_modules():
        if isinstance(module, kind) and not name.startswith(tuple(parts)):
            parts[f"{name}." if name else ""] = module
    return parts


def pretrained_weights(model: nn.Module, source: str) -> dict[str, Tensor]:
    """The weights in `source`, under `model`'s names. transformers reads them, since it renames keys as it loads."""
    parts = transformers_parts(model)
    if len(parts) > 1:
        raise UserError(
            f"{_KEY}: the model has several transformers models ({', '.join(name[:-1] for name in parts)}), and "
            f"{source} can fill only one. Load each in the task's init_weights."
        )
    if not parts:
        folder = download(source, "*.safetensors") if is_hub_name(source) else Path(source).expanduser()
        if not (files := sorted(folder.glob("model*.safetensors"))):
            raise UserError(f"{_KEY}: {source} has no model.safetensors. Name the weights file itself.")
        return {name: tensor for file in files for name, tensor in load_file(file).items()}

    ((prefix, part),) = parts.items()
    options = {"config": copy.deepcopy(part.config), "output_loading_info": True, "ignore_mismatched_sizes": True}
    loaded, report = from_pretrained(type(part), source, _KEY, dtype=part.dtype, **options)
    own_names = {_unwrapped(name): prefix + name for name in part.state_dict()}
    weights = {own_names.get(name, name): tensor for name, tensor in loaded.state_dict().items()}
    # transformers has filled these with random values. Take them out, or give them their stored shape, to be reported.
    absent = {loaded.state_dict()[name].data_ptr() for name in report["missing_keys"]}
    weights = {name: tensor for name, tensor in weights.items() if tensor.data_ptr() not in absent}
    weights |= {own_names[name]: torch.empty(shape, device="meta") for name, shape, _ in report["mismatched_keys"]}
    weights |= {name: torch.empty(0) for name in report["unexpected_keys"]}
    if is_peft(model):  # the adapter keeps its fresh values, and a layer that it trains whole starts from the base's
        for name, tensor in model.state_dict().items():
            layer, _, rest = name.partition(".modules_to_save.")
            original = f"{layer}.original_module.{rest.partition('.')[2]}"
            if rest and original in weights:
                weights[name] = weights[original]
            elif not rest and _unwrapped(name.removeprefix(prefix)) not in loaded.state_dict():
                weights[name] = tensor
    return weights


def _unwrapped(name: str) -> str:
    for wrapping in _PEFT_WRAPPINGS:
        name = name.replace(wrapping, "")
    return name


def load_adapter(model: Any, source: str) -> None:
    if not is_peft(model):
        raise UserError(f"{_KEY}: {source} is a peft adapter. Have build_model return get_peft_model(base, config).")
    from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

    name, revision = split_revision(source)
    stored, wanted = load_peft_weights(name, device="cpu", revision=revision), get_peft_model_state_dict(model)
    misfits = [
        name
        for name in {*stored, *wanted}
        if name not in stored or name not in wanted or stored[name].shape != wanted[name].shape
    ]
    if misfits:
        raise UserError(
            f"{_KEY}: the adapter in {source} does not fit the model's, as in {min(misfits)}. Build the model with the "
            f"settings in its {_ADAPTER_CONFIG}."
        )
    set_peft_model_state_dict(model, stored)


def add_pretrained_files(model: Any, folder: Path, is_root: bool = True) -> None:
    """Add what `from_pretrained` needs to a folder of ours. A model within another gets a subfolder."""
    if is_peft(model):
        model.save_pretrained(folder)
        (folder / "README.md").unlink(missing_ok=True)
        if not _base_is_as_published(model, folder):
            copy.deepcopy(model).merge_and_unload().save_pretrained(folder / _MERGED)
            log.warning(
                "The adapter's base weights are not those of the model that it names, so the adapter alone would give "
                f"other results. Load the {_MERGED}/ folder beside it with from_pretrained instead."
            )
    elif "" not in transformers_parts(model):
        for name, part in model.named_children():
            add_pretrained_files(part, folder / name if is_root else folder.with_name(f"{folder.name}.{name}"), False)
    elif any(".base_layer." in name for name in model.state_dict()):  # adapters put in without a PeftModel
        model.save_pretrained(folder)
        if not _loads_back(model, folder):
            log.warning(
                "from_pretrained does not give back this model with its adapters, though Stepkeel loads the export "
                "whole. Wrap the model with peft's get_peft_model to export it for both."
            )
    elif is_root:  # our model.safetensors serves both
        model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    else:
        model.save_pretrained(folder)


def _loads_back(model: Any, folder: Path) -> bool:
    try:
        return not Path(model.name_or_path).exists() and _has_weights_of(
            from_pretrained(type(model), folder, "export"), model
        )
    except UserError:
        return False


def _has_weights_of(loaded: nn.Module, model: nn.Module) -> bool:
    again = loaded.state_dict()
    used = {name: tensor for name, tensor in model.state_dict().items() if ".original_module." not in name}
    return all(name in again and torch.equal(again[name].to(tensor), tensor) for name, tensor in used.items())


def _base_is_as_published(model: Any, folder: Path) -> bool:
    from peft import PeftModel

    base = model.get_base_model()
    name = json.loads((folder / _ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
    if not transformers_parts(base).get(""):  # the user brings the base, and there is nothing to compare it with
        return True
    try:  # a folder on this machine is published nowhere
        name = None if name and Path(name).exists() else name
        published = from_pretrained(type(base), name, "base", config=copy.deepcopy(base.config)) if name else None
    except UserError:
        published = None
    return published is not None and _has_weights_of(PeftModel.from_pretrained(published, folder), model)
