"""The FSDP settings of `accelerate launch` and `accelerate config`. Each becomes a key, holds anyway, or is refused."""

import os
from typing import Any

from engines.configuration.values import assign, value_at
from engines.errors import UserError

# Setting -> the values that can be had, the first of them being advised. "none" is one that was left out.
_POSSIBLE = {
    "offload_params": ("false",),
    "sharding_strategy": ("full_shard", "1"),
    "reshard_after_forward": ("true", "false"),
    "auto_wrap_policy": ("transformer_based_wrap", "no_wrap"),
    "backward_prefetch": ("backward_pre",),
    "forward_prefetch": ("false",),
    "use_orig_params": ("true",),
    "state_dict_type": ("sharded_state_dict", "full_state_dict"),  # a checkpoint has both: optimizer, and weights
    "activation_checkpointing_offload": ("false",),
    "ignored_modules": ("none",),
}


def _setting(name: str) -> str:
    return os.environ.get(f"FSDP_{name.upper()}", "none").lower()


def apply_fsdp_flags(values: dict[str, Any]) -> None:
    """In place, on a config's values. What the config itself says of units and recomputation is kept."""
    if os.environ.get("FSDP_VERSION") != "2":  # refused when the ranks start
        return
    for name, possible in _POSSIBLE.items():
        if _setting(name) not in (*possible, "none"):
            fix = "Leave it out" if possible == ("none",) else f"Set it to {possible[0]}"
            raise UserError(f"The launcher's fsdp_{name} is {_setting(name)}, which is not supported. {fix}.")
    if _setting("reshard_after_forward") == "false":
        assign(values, "train.reshard_after_forward", False)

    own, policy = value_at(values, "train.shard_modules", []), _setting("auto_wrap_policy")
    named = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split() if policy != "no_wrap" else []
    if named and own and set(named) != set(own):
        raise UserError(
            f"train.shard_modules is {own}, but the launcher's fsdp_transformer_layer_cls_to_wrap is {named}. "
            "Make them agree."
        )
    units = own or named or ["auto"] * (policy == "transformer_based_wrap")
    assign(values, "train.shard_modules", units)
    if _setting("activation_checkpointing") == "true" and not value_at(values, "train.activation_checkpointing", []):
        if not units:
            raise UserError(
                "The launcher's fsdp_activation_checkpointing recomputes the sharded units, and there are none. Name "
                "their classes in train.shard_modules."
            )
        assign(values, "train.activation_checkpointing", list(units))
