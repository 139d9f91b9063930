"""What a training checkpoint holds beyond the weights, and putting it back."""

import json
from collections.abc import Mapping
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from engines.configuration.privacy import stored_values
from engines.runtime.sharding import is_sharded, laid_out_like, read_shards
from engines.saving import checkpoints
from engines.saving.checkpoints import STATE, STATE_TENSORS, Checkpoint
from engines.saving.saver import SHARDS, Contents
from engines.saving.state_codec import pack
from engines.saving.weights import describing_files, model_files, read_model_state
from engines.task import overrides
from engines.train.ema import WeightAverage
from engines.train.module_state import flipped_since, set_switches
from engines.train.optimizer_state import describe_optimizer, load_optimizer, regrow
from engines.train.prepared import Prepared

MOMENTS = "optimizer.safetensors"  # parameter-shaped state, under "<optimizer>/<parameter>/<slot>"


def capture(prepared: Prepared, loop_state: Mapping[str, Any], manifest: dict[str, Any]) -> Contents:
    """Live tensors, not copies."""
    task, names, average = prepared.task, prepared.parameters.names(), prepared.average
    prepared.groups.require_only_grown(prepared.optimizers)
    moments: dict[str, Tensor] = {}
    state = {
        "optimizers": {
            label: describe_optimizer(label, optimizer, names, moments)
            | {"changes": prepared.groups.changes(label, optimizer, names)}
            for label, optimizer in prepared.optimizers.items()
        },
        "scaler": prepared.scaler.state_dict() if prepared.scaler else None,
        "task": task.state_dict(),
        "loop": loop_state,
        "rates": prepared.rates.state_dict(),
        "outside": [(parameter, parameter.requires_grad) for parameter in prepared.parameters.outside],
        "held": prepared.held_modules.state_dict(),
        "flipped_by_init": prepared.flipped_by_init,
        "flipped": flipped_since(prepared.switches, prepared.model),
        "averaged": average.followed if isinstance(average, WeightAverage) else [],
    }
    tensors: dict[str, Tensor] = {}
    text_files = describing_files(stored_values(task.config), task.facts, task.held_out.record) | {
        STATE: json.dumps(pack(state, tensors))
    }
    live = prepared.model.state_dict(keep_vars=True)
    files = model_files(live, average.state_dict() if average else None) | {STATE_TENSORS: tensors}
    files[MOMENTS] = {key: moment for key, moment in moments.items() if not is_sharded(moment)}
    shards = {key: moment for key, moment in moments.items() if is_sharded(moment)}
    frozen = [
        name for name, tensor in files[checkpoints.WEIGHTS].items() if tensor in names and not tensor.requires_grad
    ]
    # A task that holds its optimizers could reach their state from inside its loss.
    is_out_of_reach = not (overrides(task, "optimizers") or overrides(task, "schedulers"))
    return Contents(files, shards, text_files, manifest, frozen, [MOMENTS] if is_out_of_reach else [])


def restore(
    checkpoint: Checkpoint,
    state: Mapping[str, Any],
    prepared: Prepared,
    replanned: bool = False,
    accepted: bool = False,
) -> None:
    """Load all but the weights, which go in before the model is prepared.

    A `replanned` run has another length or other settings than the checkpoint's.
    """
    set_switches(prepared.model, state["flipped"])
    for parameter, (saved, is_trained) in zip(prepared.parameters.outside, state["outside"], strict=False):
        parameter.requires_grad_(is_trained).detach().copy_(saved)
    # A fresh scheduler knows the new length, but not what the task has written over the old one's rates.
    rescheduled = (
        replanned and not state["rates"]["overruled"] and prepared.rates.run_through(checkpoint.manifest["step"])
    )
    _restore_optimizers(checkpoint, state["optimizers"], prepared, rescheduled)
    prepared.rates.load_state_dict(state["rates"], with_schedulers=not rescheduled)
    if prepared.scaler and state["scaler"]:
        prepared.scaler.load_state_dict(state["scaler"])
    if isinstance(prepared.average, WeightAverage):
        prepared.average.follow(set(state["averaged"]))
        prepared.average.load_state_dict(read_model_state(checkpoint))
    prepared.task.load_state_dict(state["task"])
    prepared.held_modules.load_state_dict(state["held"], accepted)


def _restore_optimizers(checkpoint: Checkpoint, stored: dict[str, Any], prepared: Prepared, rescheduled: bool) -> None:
    folder, names = checkpoint.folder, prepared.parameters.names()
    parameters = {name: parameter for parameter, name in names.items()}

    def parameter_of(key: str) -> Tensor | None:
        return parameters.get(key.rsplit("/", 2)[1])

    moments = {
        key: laid_out_like(parameter, moment)
        for key, moment in load_file(folder / MOMENTS).items()
        if (parameter := parameter_of(key)) is not None
    }
    if (folder / SHARDS).is_dir():
        moments |= read_shards(folder / SHARDS, parameter_of)
    for key, moment in moments.items():
        label, name, slot = key.rsplit("/", 2)
        stored[label]["slots"][name][slot] = moment

    for label, optimizer in prepared.optimizers.items():
        saved = stored.get(label)
        if saved and saved["kind"] == type(optimizer).__name__:  # otherwise an accepted change: it starts afresh
            regrow(optimizer, saved["changes"], parameters)
            load_optimizer(optimizer, saved, names, rescheduled and not prepared.rates.follows_config(label))
