"""Optimizers in a checkpoint. State goes by parameter name, so that it survives an accepted change of groups."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from engines.errors import UserError

# These follow the config, unless the run itself changes them. Any other key of a parameter group is state that a
# custom optimizer keeps there.
_SETTINGS = {"lr", "weight_decay", "betas", "eps", "momentum", "nesterov"}
_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "betas", "momentum", "max_momentum", "base_momentum"}
_NOT_STORED = {"params", "fused", "foreach", "capturable"}


class GroupHistory:
    """The optimizers' groups as the task built them, for telling what the run has changed."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._members = {label: _members(optimizer) for label, optimizer in optimizers.items()}
        self._built = {
            label: [
                (len(group["params"]), copy.deepcopy({key: group[key] for key in group.keys() & _SETTINGS}))
                for group in optimizer.param_groups
            ]
            for label, optimizer in optimizers.items()
        }

    def require_only_grown(self, optimizers: Mapping[str, Optimizer]) -> None:
        """A resumed run builds the optimizers as at the start, and can then only add to them."""
        now = {label: _members(optimizer) for label, optimizer in optimizers.items()}
        if now == self._members:
            return
        for label in now.keys() | self._members.keys():
            old, new = self._members.get(label, [[]]), now.get(label, [])
            if (
                len(new) < len(old)
                or label not in self._members
                or any(b[: len(a)] != a for a, b in zip(old, new, strict=False))
            ):
                raise UserError(
                    f"The optimizer '{label}' was added, replaced or lost parameters during the run, which a resumed "
                    "run could not repeat. Build every optimizer in optimizers(); then use add_param_group, "
                    "requires_grad_(False), a rate of 0 or optimizer.state.clear()."
                )
        self._members = now

    def changes(self, label: str, optimizer: Optimizer, names: Mapping[Tensor, str]) -> list[dict[str, Any]]:
        """For each group: whether it is new, the parameters that have joined it, and its changed settings."""
        built, changes = self._built[label], []
        for place, group in enumerate(optimizer.param_groups):
            size, settings = built[place] if place < len(built) else (0, {})
            changed = [key for key in sorted(group.keys() & _SETTINGS) if group[key] != settings.get(key)]
            joined = [names[parameter] for parameter in group["params"][size:]]
            changes.append({"new": place >= len(built), "joined": joined, "settings": {k: group[k] for k in changed}})
        return changes


def _members(optimizer: Optimizer) -> list[list[int]]:
    return [[id(optimizer)], *(list(map(id, group["params"])) for group in optimizer.param_groups)]


def describe_optimizer(
    label: str, optimizer: Optimizer, names: Mapping[Tensor, str], moments: dict[str, Tensor]
) -> dict[str, Any]:
    """All but the parameter-shaped state, which is added to `moments` as "<label>/<parameter>/<slot>"."""
    slots: dict[str, dict[str, Any]] = {}
    general = {key: values for key, values in optimizer.state.items() if not isinstance(key, Tensor)}
    for parameter, values in optimizer.state.items():
        if not isinstance(parameter, Tensor):
            continue
        others = slots[names[parameter]] = {}
        for slot, value in values.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and slot != "step" and not value.is_sparse:
                moments[f"{label}/{names[parameter]}/{slot}"] = value
            else:
                others[slot] = value
    groups = [
        {key: group[key] for key in sorted(group.keys() - _SETTINGS - _NOT_STORED)} for group in optimizer.param_groups
    ]
    has_more = type(optimizer).state_dict is not Optimizer.state_dict
    more = (
        {key: value for key, value in optimizer.state_dict().items() if key not in ("state", "param_groups")}
        if has_more
        else {}
    )
    return {"kind": type(optimizer).__name__, "slots": slots, "groups": groups, "general": general, "more": more}


def regrow(optimizer: Optimizer, changes: list[dict[str, Any]], parameters: Mapping[str, Tensor]) -> None:
    """Add again the groups and parameters that joined during the run."""
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for place, change in enumerate(changes):
        joining = [parameters[name] for name in change["joined"] if name in parameters and parameters[name] not in held]
        if joining and change["new"]:
            is_named = "param_names" in optimizer.param_groups[0]  # the stored names replace these
            optimizer.add_param_group(
                {"params": [("", each) for each in joining] if is_named else joining, **change["settings"]}
            )
        elif joining and place < len(optimizer.param_groups):
            optimizer.param_groups[place]["params"] += joining


def load_optimizer(
    optimizer: Optimizer, saved: Mapping[str, Any], names: Mapping[Tensor, str], rescheduled: bool
) -> None:
    """When `rescheduled`, the groups keep what a fresh scheduler has written into them."""
    current, live = optimizer.state_dict(), list(optimizer.param_groups)
    for place, (group, numbered) in enumerate(zip(live, current["param_groups"], strict=True)):
        if len(saved["groups"]) == len(live):
            stored = saved["groups"][place] | saved["changes"][place]["settings"]
            numbered.update({key: value for key, value in stored.items() if not (rescheduled and key in _SCHEDULED)})
        for parameter, number in zip(group["params"], numbered["params"], strict=True):
            if names[parameter] in saved["slots"]:
                current["state"][number] = saved["slots"][names[parameter]]
    current["state"] |= saved["general"]
    optimizer.load_state_dict(current | saved["more"])
    # Loading replaces the groups' dicts, but LBFGS and a task may have kept hold of the ones that they built.
    for group, loaded in zip(live, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups[:] = live
