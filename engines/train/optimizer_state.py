"""Optimizers in a checkpoint. State goes by parameter name, so that it survives an accepted change of groups."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# These follow the config, unless the run itself changes them. Any other key of a parameter group is state that a
# custom optimizer keeps there.
_SETTINGS = {"lr", "weight_decay", "betas", "eps", "momentum", "nesterov"}
_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "betas", "momentum", "max_momentum", "base_momentum"}
_NOT_STORED = {"params", "fused", "foreach", "capturable"}


class GroupHistory:
    """The optimizers' groups as the task built them, for telling what the run has changed."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._built = {
            label: [
                (len(group["params"]), copy.deepcopy({key: group[key] for key in group.keys() & _SETTINGS}))
                for group in optimizer.param_groups
            ]
            for label, optimizer in optimizers.items()
        }

    def changes(self, label: str, optimizer: Optimizer, names: Mapping[Tensor, str]) -> list[dict[str, Any]]:
        """For each group: whether it is new, the parameters that have joined it, and its changed settings."""
        built, changes = self._built[label], []
        for place, group in enumerate(optimizer.param_groups):
            size, settings = built[place] if place < len(built) else (0, {})
            changed = [key for key in sorted(group.keys() & _SETTINGS) if group[key] != settings.get(key)]
            joined = [names[parameter] for parameter in group["params"][size:]]
            changes.append({"new": place >= len(built), "joined": joined, "settings": {k: group[k] for k in changed}})
        return changes


def describe_optimizer(
    label: str, optimizer: Optimizer, names: Mapping[Tensor, str], moments: dict[str, Tensor]
) -> dict[str, Any]:
    """All but the parameter-shaped state, which is added to `moments` as "<label>/<parameter>/<slot>"."""
    slots: dict[str, dict[str, Any]] = {}
    for parameter, values in optimizer.state.items():
        others = slots[names[parameter]] = {}
        for slot, value in values.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and slot != "step" and not value.is_sparse:
                moments[f"{label}/{names[parameter]}/{slot}"] = value
            else:
                others[slot] = value
    groups = [
        {key: group[key] for key in sorted(group.keys() - _SETTINGS - _NOT_STORED)} for group in optimizer.param_groups
    ]
    return {"kind": type(optimizer).__name__, "slots": slots, "groups": groups}


def regrow(optimizer: Optimizer, changes: list[dict[str, Any]], parameters: Mapping[str, Tensor]) -> None:
    """Add again the groups and parameters that joined during the run."""
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for place, change in enumerate(changes):
        joining = [parameters[name] for name in change["joined"] if name in parameters and parameters[name] not in held]
        if joining and change["new"]:
            optimizer.add_param_group({"params": joining, **change["settings"]})
        elif joining and place < len(optimizer.param_groups):
            optimizer.param_groups[place]["params"] += joining


def load_optimizer(
    optimizer: Optimizer, saved: Mapping[str, Any], names: Mapping[Tensor, str], rescheduled: bool
) -> None:
    """When `rescheduled`, the groups keep what a fresh scheduler has written into them."""
    current, live = optimizer.state_dict(), list(optimizer.param_groups)
    for place, (group, numbered) in enumerate(zip(live, current["param_groups"], strict=True)):
        if len(saved["groups"]) == len(live):
            stored = saved["groups"][place] | (saved["changes"][place]["settings"] if "changes" in saved else {})
            numbered.update({key: value for key, value in stored.items() if not (rescheduled and key in _SCHEDULED)})
        for parameter, number in zip(group["params"], numbered["params"], strict=True):
            if names[parameter] in saved["slots"]:
                current["state"][number] = saved["slots"][names[parameter]]
    optimizer.load_state_dict(current)
    # Loading replaces the groups' dicts, but LBFGS and a task may have kept hold of the ones that they built.
    for group, loaded in zip(live, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups[:] = live
