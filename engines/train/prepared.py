"""The model, optimizers and averages of a training run, as `Accelerator.prepare` gives them back."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from engines.config import Config
from engines.errors import UserError
from engines.feeding.plan import Timeline
from engines.hooks import Run
from engines.optimizers import freeze, grows_with_model, sparse_weights, start_momentum
from engines.runtime.devices import fast_kernels
from engines.runtime.forward import Forward
from engines.runtime.private_apis import hide_from_ddp
from engines.runtime.ranks import Ranks
from engines.runtime.run_log import log
from engines.runtime.sharding import reshard, shard, shard_units
from engines.task import Task
from engines.train.ema import OptimizerAverage, WeightAverage
from engines.train.initial_model import Built
from engines.train.model_setup import checkpoint_activations, compile_in_place
from engines.train.modes import Modes
from engines.train.module_state import Buffers, read_switches
from engines.train.optimizer_state import GroupHistory
from engines.train.parameters import Parameters
from engines.train.schedules import Rates


class Prepared:
    """`wrapped` and `accelerated` are what a step calls. The task sees the `model` and `optimizers` inside them."""

    def __init__(self, task: Task, built: Built, ranks: Ranks, timeline: Timeline, step: int, precision: str) -> None:
        config, (model, self.held_modules, self.flipped_by_init) = task.config, built
        train, device = config.train, ranks.device
        freeze(model, config.optimizer.frozen)
        self.sharded = train.sharded and ranks.count > 1
        synchronised = train.sync_batch_norm and ranks.count > 1
        if synchronised and device.type == "cpu":
            log.warning("train.sync_batch_norm needs GPUs; on CPUs each micro-batch is normalised by itself.")
            synchronised = False
        if synchronised:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.modes = Modes(model, self.flipped_by_init["frozen_norms"])
        # Whether each forward is a collective, so that all ranks must run the same number of them.
        self.lockstep = self.sharded or synchronised
        checkpoint_activations(model, train.activation_checkpointing)
        if train.compile:
            compile_in_place(model, train.compile_options)

        self.task, self.model, self._accelerator = task, model, ranks.accelerator
        self.forward = Forward(model, precision, device)
        self._prepare(config, ranks)
        self.parameters = Parameters(model, self.optimizers, ranks)
        if self.sharded and self.parameters.outside:
            raise UserError("With train.sharded, every parameter that an optimizer holds must be part of the model.")
        self.run = Run(
            step, timeline.steps_per_epoch, timeline.total_steps, self.optimizers, ranks.is_main, timeline.epoch_ends
        )
        self.rates = Rates(task, self.run, timeline)
        self.scaler = torch.amp.GradScaler(device.type) if precision == "fp16" else None
        self.average = self._start_average(config)
        # What a resumed run starts from again; checkpoints hold how it has changed since.
        self.switches, self.groups = read_switches(model), GroupHistory(self.optimizers)
        self.buffers = Buffers(nn.ModuleList([model, *self.held_modules.on(device)]))

    def _prepare(self, config: Config, ranks: Ranks) -> None:
        units = shard_units(self.model, config.train.shard_modules)  # a misspelt name is refused on one process too
        self.wrapped: Any = self.forward
        if self.sharded:
            if sparse := [name for name, weight in sparse_weights(self.model).items() if weight.requires_grad]:
                raise UserError(
                    f"train.sharded: '{sparse[0]}' has sparse gradients, which FSDP2 cannot exchange. Build it with "
                    "sparse=False, or train unsharded."
                )
            shard(self.forward, units, ranks, config.train.reshard_after_forward)
        else:
            self.forward.to(ranks.device)
        self.optimizers = _checked(self.task.optimizers(self.model))
        if not self.sharded:
            if ranks.count > 1:
                # DDP waits for a gradient on every rank. This empty parameter has one whatever the loss leaves unused.
                self.forward.anchor = nn.Parameter(torch.zeros(0, device=ranks.device))
                # It fails on a sparse weight that a step leaves unused, so `Parameters` exchanges those.
                hide_from_ddp(self.forward, [f"model.{name}" for name in sparse_weights(self.model)])
            self.wrapped = ranks.prepare(self.forward)
        self.accelerated = {name: ranks.prepare_optimizer(each) for name, each in self.optimizers.items()}
        for optimizer in self.optimizers.values():
            start_momentum(optimizer)

    def _start_average(self, config: Config) -> WeightAverage | OptimizerAverage | None:
        averaging: list[Any] = [
            each for each in self.optimizers.values() if hasattr(each, "train") and hasattr(each, "eval")
        ]
        if not averaging:
            return WeightAverage(self.model, config.train.ema_decay) if config.train.ema_decay else None
        if config.train.ema_decay:
            raise UserError(f"{type(averaging[0]).__name__} keeps its own average. Set train.ema_decay=null.")
        if config.schedule.name != "constant":
            log.warning(f"{type(averaging[0]).__name__} is meant to run with no schedule: set schedule.name=constant.")
        for optimizer in averaging:
            optimizer.train()
        return OptimizerAverage(self.model, averaging)

    def backward(self, loss: Tensor) -> None:
        if loss.requires_grad:
            self._accelerator.backward(self.scaler.scale(loss) if self.scaler else loss)

    def anchor(self) -> Tensor:
        """A zero to add to a loss, so that its backward takes part in the ranks' exchange of gradients."""
        if self.sharded:
            return (
                next(parameter for parameter in self.model.parameters() if parameter.requires_grad).flatten()[:0].sum()
            )
        return self.forward.get_parameter("anchor").sum()

    def finish_gradients(self) -> None:
        """Collective. After the last backward of an update: exchange what DDP did not, and take in what has thawed."""
        if self.parameters.refresh():
            self.rates.take_in_edits()
            for optimizer in self.optimizers.values():
                start_momentum(optimizer)
        if not self.sharded:
            self.parameters.exchange_unwrapped()
        if thawed := self.parameters.newly_trained():
            self._take_in(thawed)

    def _take_in(self, thawed: list[Tensor]) -> None:
        if isinstance(self.average, WeightAverage):
            self.average.follow_parameters(thawed)
        homeless = set(thawed) - set(self.parameters.held())
        growing = next((name for name, each in self.optimizers.items() if grows_with_model(each)), None)
        if homeless and growing:
            if not self.rates.follows_config(growing):
                raise UserError(
                    "Parameters were unfrozen, but a torch scheduler cannot take a new group. In optimizers(), give "
                    "the optimizer every parameter from the start, frozen ones too: they rest until they thaw."
                )
            for group in self.task.parameter_groups(self.model):
                members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
                if joining := [parameter for parameter in members if parameter in homeless]:
                    self.optimizers[growing].add_param_group(group | {"params": joining})
                    homeless -= set(joining)
            self.rates.take_in_edits()
            start_momentum(self.optimizers[growing])
        if homeless:
            name = next(name for parameter, name in self.parameters.names().items() if parameter in homeless)
            raise UserError(
                f"{len(homeless)} unfrozen parameter(s), such as {name}, are in no optimizer and would not change. "
                "Give them to one in optimizers(), or with add_param_group."
            )

    def fast_kernels(self) -> AbstractContextManager[None]:
        train, is_cuda = self.task.config.train, self.task.device.type == "cuda"
        return fast_kernels(train.tf32, train.cudnn_benchmark) if is_cuda else nullcontext()

    def accumulating(self) -> AbstractContextManager[Any]:
        """Hold back DDP's gradient exchange. FSDP2 keeps exchanging, or it would have to hold whole gradients."""
        return self.wrapped.no_sync() if hasattr(self.wrapped, "no_sync") else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[Forward]:
        """The model in eval mode, with averaged weights if there are any, and outside DDP."""
        modes = {module: module.training for module in self.model.modules()}
        with self.average.applied() if self.average else nullcontext(), self.held_modules.ignoring_new():
            self.model.eval()
            try:
                yield self.forward
            finally:
                reshard(self.forward)
                self.model.train(modes[self.model])  # a module may override it, to undo what eval() did
                for module, training in modes.items():
                    module.training = training


def _checked(optimizers: Any) -> dict[str, Optimizer]:
    if (
        not isinstance(optimizers, Mapping)
        or not optimizers
        or not all(hasattr(each, "param_groups") for each in optimizers.values())
    ):
        raise UserError(
            "optimizers() must return a dict of optimizers by name, such as {'main': optimizer}. Return schedulers "
            "from schedulers()."
        )
    return dict(optimizers)
