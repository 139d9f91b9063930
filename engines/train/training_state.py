"""What a training checkpoint holds beyond the weights, and putting it back."""

import json
from collections.abc import Mapping
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from torch.optim import Optimizer

from engines.runtime.sharding import is_sharded, laid_out_like, read_shards
from engines.saving import checkpoints
from engines.saving.checkpoints import Checkpoint
from engines.saving.saver import SHARDS, Contents
from engines.saving.state_codec import pack, unpack
from engines.saving.weights import describing_files
from engines.train.learner import Learner

MOMENTS = "optimizer.safetensors"  # parameter-shaped state, under "<optimizer>/<parameter>/<slot>"
STATE, STATE_TENSORS = "state.json", "state.safetensors"  # everything else

# These follow the config. Any other key of a parameter group is state that a custom optimizer keeps there.
_SETTINGS = {"params", "lr", "weight_decay", "betas", "eps", "momentum", "nesterov", "fused", "foreach", "capturable"}


def capture(learner: Learner, task: Any, loop_state: Mapping[str, Any], manifest: dict[str, Any]) -> Contents:
    """Live tensors, not copies."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in learner.model.named_parameters()}
    moments: dict[str, Tensor] = {}
    optimizers = {}
    for label, optimizer in learner.optimizers.items():
        slots: dict[str, dict[str, Any]] = {}
        for parameter, values in optimizer.state.items():
            others = slots[names[parameter]] = {}
            for slot, value in values.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape and slot != "step":
                    moments[f"{label}/{names[parameter]}/{slot}"] = value
                else:
                    others[slot] = value
        groups = [{key: group[key] for key in group.keys() - _SETTINGS} for group in optimizer.param_groups]
        optimizers[label] = {
            "kind": type(optimizer).__name__,
            "slots": slots,
            "groups": [dict(sorted(g.items())) for g in groups],
        }

    scaler = learner.scaler.state_dict() if learner.scaler else None
    tensors: dict[str, Tensor] = {}
    state = pack({"optimizers": optimizers, "scaler": scaler, "task": task.state_dict(), "loop": loop_state}, tensors)
    files: dict[str, Mapping[str, Tensor]] = {
        checkpoints.WEIGHTS: learner.model.state_dict(),
        MOMENTS: {key: moment for key, moment in moments.items() if not is_sharded(moment)},
        STATE_TENSORS: tensors,
    }
    if learner.average:
        files[checkpoints.AVERAGED_WEIGHTS] = learner.average.state_dict()
    shards = {key: moment for key, moment in moments.items() if is_sharded(moment)}
    return Contents(files, shards, describing_files(task.config, task.facts) | {STATE: json.dumps(state)}, manifest)


def restore(checkpoint: Checkpoint, learner: Learner, task: Any) -> dict[str, Any]:
    """Load all but the weights, which go in before the model is prepared. Returns the loop's own state."""
    folder = checkpoint.folder
    state = unpack(checkpoint.read_json(STATE), load_file(folder / STATE_TENSORS))
    parameters = dict(learner.model.named_parameters())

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
        state["optimizers"][label]["slots"][name][slot] = moment

    names = {parameter: name for name, parameter in parameters.items()}
    for label, optimizer in learner.optimizers.items():
        saved = state["optimizers"].get(label)
        if saved and saved["kind"] == type(optimizer).__name__:  # otherwise an accepted change: it starts afresh
            _load_optimizer(optimizer, saved, names)
    if learner.scaler and state["scaler"]:
        learner.scaler.load_state_dict(state["scaler"])
    if learner.average:
        learner.average.load_state_dict(load_file(checkpoint.weights_file))
    task.load_state_dict(state["task"])
    return state["loop"]


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], names: Mapping[Any, str]) -> None:
    """By parameter name, so that the state survives an accepted change of groups."""
    current = optimizer.state_dict()
    for position, (group, numbered) in enumerate(zip(optimizer.param_groups, current["param_groups"], strict=True)):
        if len(saved["groups"]) == len(optimizer.param_groups):
            numbered.update(saved["groups"][position])
        for parameter, number in zip(group["params"], numbered["params"], strict=True):
            if names[parameter] in saved["slots"]:
                current["state"][number] = saved["slots"][names[parameter]]
    optimizer.load_state_dict(current)
