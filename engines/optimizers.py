"""The default parameter groups and optimizer."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from engines.config import Config
from engines.errors import UserError, did_you_mean


def name_matches(name: str, pattern: str) -> bool:
    """`encoder` matches `encoder.fc.weight` but not `encoder2.weight`; `*` is a wildcard."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _require_matches(key: str, patterns: Iterable[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(name_matches(name, pattern) for name in names):
            prefixes = {".".join(name.split(".")[: pattern.count(".") + 1]) for name in names}
            raise UserError(f"{key}: '{pattern}' matches no parameter. {did_you_mean(pattern, prefixes)}")


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    _require_matches("optimizer.frozen", patterns, [name for name, _ in model.named_parameters()])
    for name, parameter in model.named_parameters():
        if any(name_matches(name, pattern) for pattern in patterns):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            "The model has no parameter to train. Check optimizer.frozen, and requires_grad in build_model."
        )


def parameter_groups(model: nn.Module, config: Config) -> list[dict[str, Any]]:
    """Trainable parameters, grouped by learning rate and weight decay. The group at `optimizer.lr` comes first."""
    settings = config.optimizer
    _require_matches("optimizer.lr_by_name", settings.lr_by_name, [name for name, _ in model.named_parameters()])
    scale = config.train.batch_size if settings.lr_per_sample else 1
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            lr = next((lr for pattern, lr in settings.lr_by_name.items() if name_matches(name, pattern)), settings.lr)
            decays = settings.decay_norms_and_biases or parameter.ndim > 1
            groups.setdefault((lr, (decays and settings.weight_decay) or 0.0), []).append(parameter)
    ordered = sorted(groups, key=lambda rates: rates[0] != settings.lr)
    return [{"params": groups[lr, decay], "lr": lr * scale, "weight_decay": decay} for lr, decay in ordered]


def sparse_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{name}.weight".lstrip("."): module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }


def default_optimizer(
    groups: list[dict[str, Any]], model: nn.Module, config: Config, device: torch.device
) -> Optimizer:
    """The config's optimizer. Parameters that thaw during the run join it."""
    sparse = [name for name, weight in sparse_weights(model).items() if weight.requires_grad]
    if sparse and (config.optimizer.name != "sgd" or config.optimizer.weight_decay):
        raise UserError(
            f"The embedding '{sparse[0]}' has sparse gradients, which Adam and weight decay cannot take. "
            "Set optimizer.name=sgd and optimizer.weight_decay=0, or give it a torch.optim.SparseAdam in optimizers()."
        )
    optimizer = build_optimizer(groups, config, device, may_fuse=not sparse)
    optimizer._grows_with_model = True  # type: ignore[attr-defined]
    return optimizer


def grows_with_model(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "_grows_with_model")


def build_optimizer(groups: Iterable[Any], config: Config, device: torch.device, may_fuse: bool = True) -> Optimizer:
    settings = config.optimizer
    common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    # Fused kernels are the fastest, and on a GPU they can skip an update without the host having to look. SGD's does
    # not take sharded tensors.
    may_fuse = may_fuse and not (config.train.sharded and settings.name == "sgd")
    common["fused"] = (may_fuse and device.type in ("cpu", "cuda")) or None
    if settings.name == "sgd":
        return SGD(groups, momentum=settings.momentum, nesterov=settings.nesterov and settings.momentum > 0, **common)
    kind = AdamW if settings.name == "adamw" else Adam
    return kind(groups, betas=(settings.betas[0], settings.betas[1]), eps=settings.eps, **common)


def start_momentum(optimizer: Optimizer) -> None:
    """Fused SGD allocates its momentum uninitialised on the first step, which is wrong if that step is skipped or
    leaves some parameters unused. Starting from zeros gives the same updates."""
    for group in optimizer.param_groups:
        if isinstance(optimizer, SGD) and group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
