"""One training step: the task's hooks, and for each objective true gradients and a guarded update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from engines.config import Config
from engines.errors import RunFailed, UserError, is_out_of_memory, warn
from engines.feeding.plan import Timeline
from engines.objective import Objective, Step
from engines.runtime.batches import Loaded
from engines.runtime.ranks import Ranks, shared
from engines.runtime.seeding import derive_seed, seed_all
from engines.task import Task
from engines.train.accumulation import Accumulation, Update, Work
from engines.train.learner import Learner
from engines.train.routing import Route, micro_batches, routes
from engines.train.stepping import Stepper

_HOOKS = ("before_step", "after_step", "after_evaluation", "after_save")


def overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


class Updater:
    def __init__(
        self,
        learner: Learner,
        objectives: Sequence[Objective],
        streams: Sequence[str],
        timeline: Timeline,
        config: Config,
        ranks: Ranks,
    ) -> None:
        self._learner, self._timeline, self._config, self._ranks = learner, timeline, config, ranks
        self._routes = routes(objectives, streams, learner.optimizers)
        self._buffers = learner.buffers
        self._accumulations = [Accumulation(each, learner, self._buffers, config.seed, ranks) for each in objectives]
        self._steppers = [
            Stepper(
                [learner.optimizers[name] for name in names],
                objective.clip_norm or config.train.clip_norm,
                learner,
                ranks,
            )
            for objective, _, names in self._routes
        ]
        self.hooks = {name for name in _HOOKS if overrides(learner.task, name)}
        # Called before anything may change the optimizers' state, which a save in flight may still be copying.
        self.wait_for_snapshot: Callable[[], object] = lambda: None
        # On a GPU, looking at a value stalls the host. Fused optimizers can skip an update on the device instead.
        self.decide_on_device = (
            ranks.device.type != "cpu"
            and not learner.sharded
            and all(getattr(opt, "_step_supports_amp_scaling", False) for opt in learner.optimizers.values())
        )

    def step(
        self,
        number: int,
        loaded: Mapping[str, list[Loaded]],
        before_update: Callable[[Objective, str, Work], None] | None = None,
    ) -> list[Update]:
        """Run step `number` (the count of steps before it) on this rank's micro-batches."""
        learner = self._learner
        learner.run.step = number
        learner.rates.begin_step(number)
        self._call_hook("before_step")
        updates, notes = [], _Notes()
        for route, accumulation, stepper in zip(self._routes, self._accumulations, self._steppers, strict=True):
            if number % route.objective.every == 0:
                work = self._work(route, number, loaded, notes)
                if before_update:
                    before_update(route.objective, route.streams[0], work)
                update = Update(number + 1, route.objective.name, route.streams[0], further_streams=route.streams[1:])
                self._update(accumulation, stepper, work, update)
                updates.append(update)
        if number == 0:
            self._refuse_detached(updates)
        if self._ranks.count > 1:
            self._buffers.take_from_main()
        learner.run.step = number + 1
        learner.rates.end_step(number + 1)
        self._call_hook("after_step")
        if learner.average:
            learner.average.update(number + 1)
        return updates

    def end_evaluation(self, scores: Mapping[str, float | None]) -> None:
        self._learner.rates.end_evaluation(scores)
        self._call_hook("after_evaluation", scores)

    def _call_hook(self, name: str, *arguments: Any) -> None:
        """With the same seeds on every rank and on every launch."""
        if name in self.hooks:
            learner = self._learner
            self.wait_for_snapshot()
            seed_all(derive_seed(self._config.seed, name, learner.run.step), self._ranks.device)
            getattr(learner.task, name)(learner.model, learner.run, *arguments)
            learner.groups.require_only_grown(learner.optimizers)
            learner.rates.take_in_edits()

    def _work(self, route: Route, number: int, loaded: Mapping[str, list[Loaded]], notes: "_Notes") -> Work:
        epoch, total = number // self._timeline.steps_per_epoch, self._timeline.total_steps
        return [
            (item, Step(number, epoch, total, notes.of(place, is_padding=not item.request.share)))
            for place, item in enumerate(micro_batches(route.objective, route.streams, loaded))
            if item.request.stop > item.request.start
        ]

    def _update(self, accumulation: Accumulation, stepper: Stepper, work: Work, update: Update) -> None:
        try:
            clean_buffers = self._buffers.snapshot()
            loss = (self._watched if len(work) > 1 and update.step < 3 else Accumulation.run)(
                accumulation, work, update
            )
            self.wait_for_snapshot()
            if self.decide_on_device:
                self._buffers.restore(clean_buffers, where=stepper.on_device(loss, update))
            elif stepper.on_host(loss, update, lambda: accumulation.run(work, Update(0, "", ""))):
                self._buffers.restore(clean_buffers)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            size = max(item.request.stop - item.request.start for item, _ in work)
            raise RunFailed(
                f"Ran out of memory in step {update.step}, on micro-batches of {size}. Run the command again with a "
                "lower train.micro_batch_size and --accept_changes; train.batch_size can stay as it is."
            ) from None

    def _watched(self, accumulation: Accumulation, work: Work, update: Update) -> Tensor:
        versions = {name: parameter._version for name, parameter in self._learner.model.named_parameters()}
        loss = accumulation.run(work, update)
        for name, parameter in () if self._learner.sharded else self._learner.model.named_parameters():
            if parameter._version != versions.get(name):
                warn(
                    f"The loss changes the weights ({name}), which it does once per micro-batch, so the result depends "
                    "on train.micro_batch_size. To change them once per step, use the task's after_step."
                )
                break
        return loss

    def _refuse_detached(self, updates: list[Update]) -> None:
        """A constant zero is how a loss says that a batch has nothing to teach. Any other constant is a mistake."""
        learning = self._ranks.sum([bool(update.differentiable) for update in updates])
        served = {
            name for route, learns in zip(self._routes, learning, strict=True) if learns for name in route.optimizers
        }
        for route, update in zip(self._routes, updates, strict=True):
            if not served & set(route.optimizers) and self._ranks.sum([any(value for *_, value in update.terms)])[0]:
                message = (
                    f"The loss of objective '{update.objective}' does not require grad, so nothing would be learnt. "
                    "Look for a .detach(), .item() or torch.no_grad() on its way, or for a model that is all frozen."
                )
                raise shared(UserError(message))


class _Notes:
    """`step.shared`: one dict for each of this rank's micro-batches in a step, whatever their stream."""

    def __init__(self) -> None:
        self._real: dict[int, dict[str, Any]] = {}
        self._padding: dict[int, dict[str, Any]] = {}

    def of(self, place: int, is_padding: bool) -> dict[str, Any]:
        real = self._real.setdefault(place, {})
        if not is_padding:
            return real
        # Padding may read what a real micro-batch of another stream has left, but never writes to it.
        self._padding[place] = real | self._padding.get(place, {})
        return self._padding[place]
