"""Recomputed activations and compilation, both done in place."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from engines.errors import UserError, did_you_mean
from engines.runtime.private_apis import compile_torchs_own
from engines.runtime.sharding import unit_classes
from engines.train.module_state import buffers_kept


def compile_in_place(model: nn.Module, options: Mapping[str, Any], is_root: bool = True) -> None:
    """The model and each of its parts, since a loss may call either. Parameter names stay as they are."""
    has_forward = type(model).forward is not nn.Module.forward  # a ModuleDict, for one, has none
    if has_forward and not type(model).forward.__module__.startswith("torch.nn."):
        model.compile(**options)
    elif has_forward and any(True for _ in model.parameters()):
        compile_torchs_own(model, **options)
    if is_root or not has_forward:
        for part in model.children():
            compile_in_place(part, options, is_root=False)


def checkpoint_activations(model: nn.Module, patterns: Sequence[str]) -> None:
    if patterns and not unit_classes(model, patterns):
        raise UserError(
            "train.activation_checkpointing: auto finds no block of a transformers model. Name the modules instead."
        )
    for pattern in unit_classes(model, patterns):
        depth = pattern.count(".")
        chosen = [
            module
            for name, module in model.named_modules()
            if type(module).__name__ == pattern or (name and fnmatchcase(name, pattern) and name.count(".") == depth)
        ]
        if not chosen:
            known = {label for name, module in model.named_modules() for label in (name, type(module).__name__)}
            raise UserError(
                f"train.activation_checkpointing: '{pattern}' matches no module. {did_you_mean(pattern, known - {''})}"
            )
        for module in chosen:
            contexts = partial(_recomputation_contexts, module)
            module.forward = partial(checkpoint, module.forward, use_reentrant=False, context_fn=contexts)


def _recomputation_contexts(module: nn.Module) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Recomputing would otherwise update batch-norm statistics a second time."""
    return nullcontext(), buffers_kept(module)
