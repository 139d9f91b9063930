"""What a training checkpoint holds beyond the weights, and putting it back."""

import json
from collections.abc import Mapping
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from engines.runtime.sharding import is_sharded, laid_out_like, read_shards
from engines.saving import checkpoints
from engines.saving.checkpoints import STATE, STATE_TENSORS, Checkpoint
from engines.saving.saver import SHARDS, Contents
from engines.saving.state_codec import pack
from engines.saving.weights import describing_files, model_files, read_model_state
from engines.train.averaging import WeightAverage
from engines.train.learner import Learner
from engines.train.optimizer_state import describe_optimizer, load_optimizer, regrow
from engines.train.switches import flipped_since, set_switches
from engines.train.updates import overrides

MOMENTS = "optimizer.safetensors"  # parameter-shaped state, under "<optimizer>/<parameter>/<slot>"


def capture(learner: Learner, task: Any, loop_state: Mapping[str, Any], manifest: dict[str, Any]) -> Contents:
    """Live tensors, not copies."""
    names, average = learner.parameters.names(), learner.average
    learner.groups.require_only_grown(learner.optimizers)
    moments: dict[str, Tensor] = {}
    state = {
        "optimizers": {
            label: describe_optimizer(label, optimizer, names, moments)
            | {"changes": learner.groups.changes(label, optimizer, names)}
            for label, optimizer in learner.optimizers.items()
        },
        "scaler": learner.scaler.state_dict() if learner.scaler else None,
        "task": task.state_dict(),
        "loop": loop_state,
        "rates": learner.rates.state_dict(),
        "outside": [(parameter, parameter.requires_grad) for parameter in learner.parameters.outside],
        "held": learner.held_modules.state_dict(),
        "flipped_by_init": learner.flipped_by_init,
        "flipped": flipped_since(learner.switches, learner.model),
        "averaged": average.followed if isinstance(average, WeightAverage) else [],
    }
    tensors: dict[str, Tensor] = {}
    text_files = describing_files(task.config, task.facts) | {STATE: json.dumps(pack(state, tensors))}
    live = learner.model.state_dict(keep_vars=True)
    files = model_files(live, average.state_dict() if average else None) | {STATE_TENSORS: tensors}
    files[MOMENTS] = {key: moment for key, moment in moments.items() if not is_sharded(moment)}
    shards = {key: moment for key, moment in moments.items() if is_sharded(moment)}
    frozen = [
        name for name, tensor in files[checkpoints.WEIGHTS].items() if tensor in names and not tensor.requires_grad
    ]
    # A task that holds its optimizers could reach their state from inside its loss.
    is_out_of_reach = not (overrides(task, "optimizers") or overrides(task, "schedulers"))
    return Contents(files, shards, text_files, manifest, frozen, [MOMENTS] if is_out_of_reach else [])


def restore(checkpoint: Checkpoint, learner: Learner, task: Any, replanned: bool = False) -> dict[str, Any]:
    """Load all but the weights, which go in before the model is prepared. Returns the loop's own state.

    A `replanned` run has another length or other settings than the checkpoint's.
    """
    state = checkpoint.read(type(task), with_state=True).state
    set_switches(learner.model, state["flipped"])
    for parameter, (saved, is_trained) in zip(learner.parameters.outside, state["outside"], strict=False):
        parameter.requires_grad_(is_trained).detach().copy_(saved)
    # A fresh scheduler knows the new length, but not what the task has written over the old one's rates.
    rescheduled = (
        replanned and not state["rates"]["overruled"] and learner.rates.run_through(checkpoint.manifest["step"])
    )
    _restore_optimizers(checkpoint, state["optimizers"], learner, rescheduled)
    learner.rates.load_state_dict(state["rates"], with_schedulers=not rescheduled)
    if learner.scaler and state["scaler"]:
        learner.scaler.load_state_dict(state["scaler"])
    if isinstance(learner.average, WeightAverage):
        learner.average.follow(set(state["averaged"]))
        learner.average.load_state_dict(read_model_state(checkpoint))
    task.load_state_dict(state["task"])
    learner.held_modules.load_state_dict(state["held"])
    return state["loop"]


def _restore_optimizers(checkpoint: Checkpoint, stored: dict[str, Any], learner: Learner, rescheduled: bool) -> None:
    folder, names = checkpoint.folder, learner.parameters.names()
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

    for label, optimizer in learner.optimizers.items():
        saved = stored.get(label)
        if saved and saved["kind"] == type(optimizer).__name__:  # otherwise an accepted change: it starts afresh
            regrow(optimizer, saved["changes"], parameters)
            load_optimizer(optimizer, saved, names, rescheduled and not learner.rates.follows_config(label))
