"""Readying a model for training: its mode, recomputed activations and compilation."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from engines.errors import UserError, did_you_mean
from engines.runtime.private_apis import compile_torchs_own
from engines.runtime.run_log import log

_DEPENDS_ON_MODE = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


def enter_training_mode(model: nn.Module) -> bool:
    """Whether that changed anything. Parts in eval mode under a training root are taken to be so on purpose."""
    # A peft wrapper is born in training mode, whatever the mode of the model that it stands for.
    root = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model  # type: ignore[operator]
    before = {module: module.training for module in model.modules()}
    model.train()  # in any case, since a module may override it, as to keep its batch norms frozen
    if before[model] and before[root]:
        for module in (module for module, training in before.items() if not training):
            module.training = False
    return before != {module: module.training for module in model.modules()}


def point_out_idle_dropout(model: nn.Module) -> None:
    """`from_pretrained` leaves a part in eval mode without anyone having asked, which looks just like intent."""
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    named: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, pretrained) and not module.training and not name.startswith(tuple(named)):
            named.append(f"{name}.")
            is_trained = any(parameter.requires_grad for parameter in module.parameters())
            if is_trained and any(isinstance(part, _DEPENDS_ON_MODE) for part in module.modules()):
                log.warning(
                    f"The model's part '{name}' is trained in eval mode, as from_pretrained leaves it, so its dropout "
                    "and batch statistics are off. Unless you mean that, end build_model with `return model.train()`."
                )


def compile_in_place(model: nn.Module, is_root: bool = True) -> None:
    """The model and each of its parts, since a loss may call either. Parameter names stay as they are."""
    has_forward = type(model).forward is not nn.Module.forward  # a ModuleDict, for one, has none
    if has_forward and not type(model).forward.__module__.startswith("torch.nn."):
        model.compile()
    elif has_forward and any(True for _ in model.parameters()):
        compile_torchs_own(model)
    if is_root or not has_forward:
        for part in model.children():
            compile_in_place(part, is_root=False)


def checkpoint_activations(model: nn.Module, patterns: Sequence[str]) -> None:
    for pattern in patterns:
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
    @contextmanager
    def buffers_kept() -> Iterator[None]:
        """Recomputing would otherwise update batch-norm statistics a second time."""
        saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
        try:
            yield
        finally:
            for buffer, values in saved:
                buffer.data.copy_(values)  # through .data, or autograd would object to the changed version

    return nullcontext(), buffers_kept()
