"""The model, optimizers and averages of a training run, prepared for its devices."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from engines.config import Config
from engines.errors import UserError, did_you_mean
from engines.optimizers import freeze, start_momentum
from engines.runtime.forward import Forward
from engines.runtime.ranks import Ranks
from engines.runtime.run_log import log
from engines.runtime.sharding import reshard, shard_on_cpu, shard_units
from engines.task import Task
from engines.train.averaging import WeightAverage


class Learner:
    def __init__(self, task: Task, model: nn.Module, config: Config, ranks: Ranks) -> None:
        train, device = config.train, ranks.device
        freeze(model, config.optimizer.frozen)
        self.sharded = train.sharded and ranks.count > 1
        synchronised = train.sync_batch_norm and ranks.count > 1
        if synchronised and device.type == "cpu":
            log.warning("train.sync_batch_norm needs GPUs; on CPUs each micro-batch is normalised by itself.")
            synchronised = False
        if synchronised:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        # Whether each forward is a collective, so that all ranks must run the same number of them.
        self.lockstep = self.sharded or synchronised
        _checkpoint_activations(model, train.activation_checkpointing)
        if train.compile:
            model.compile()  # in place, so parameter names stay as they are

        self.model = model
        self.forward = Forward(model, config.precision, device)
        shard_units(model, train.shard_modules)
        if self.sharded and device.type == "cpu":
            shard_on_cpu(self.forward, train.shard_modules, ranks.count)
        elif not self.sharded:
            self.forward.to(device)
        self.optimizers: Mapping[str, Optimizer] = dict(task.optimizers(model))
        if self.sharded and device.type == "cpu":
            self.wrapped: Any = self.forward
        else:
            # Accelerate's optimizer wrappers add only accumulation and scaling, which the engine does itself, at
            # 200 µs a step; the prepared optimizers are stepped directly.
            self.wrapped, *_ = ranks.prepare(self.forward, *self.optimizers.values())
        for optimizer in self.optimizers.values():
            start_momentum(optimizer)
        self._initial_rates = [float(group["lr"]) for group in self._groups()]
        self.scaler = torch.amp.GradScaler(device.type) if config.precision == "fp16" else None
        self.average = WeightAverage(model, train.ema_decay) if train.ema_decay else None

    @property
    def learning_rate(self) -> float:
        return float(self._groups()[0]["lr"])

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]

    def scale_rates(self, factor: float) -> None:
        for group, initial in zip(self._groups(), self._initial_rates, strict=True):
            group["lr"] = initial * factor

    def accumulating(self) -> AbstractContextManager[Any]:
        """Hold back DDP's gradient exchange. FSDP2 keeps exchanging, or it would have to hold whole gradients."""
        return self.wrapped.no_sync() if hasattr(self.wrapped, "no_sync") else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[Forward]:
        """The model in eval mode, with averaged weights if there are any, and outside DDP."""
        modes = {module: module.training for module in self.model.modules()}
        with self.average.applied() if self.average else nullcontext():
            self.model.eval()
            try:
                yield self.forward
            finally:
                reshard(self.forward)
                for module, training in modes.items():
                    module.training = training


def _checkpoint_activations(model: nn.Module, patterns: Sequence[str]) -> None:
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
