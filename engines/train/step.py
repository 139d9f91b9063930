"""One training step: the task's hooks, and for each objective true gradients and a guarded update."""

from collections.abc import Callable, Mapping
from typing import Any

from engines.errors import RunFailed, UserError, is_out_of_memory, warn
from engines.feeding.feeds import Feeds
from engines.objective import Objective, Step
from engines.runtime.batches import Loaded
from engines.runtime.private_apis import can_skip_on_device, write_count
from engines.runtime.ranks import Ranks, shared
from engines.runtime.seeding import derive_seed, seed_all
from engines.task import overrides
from engines.train.gradients import Gradients, Update, Work
from engines.train.objectives import Route, micro_batches, routes
from engines.train.optimizer_step import OptimizerStep
from engines.train.prepared import Prepared

_HOOKS = ("before_step", "after_step", "after_evaluation", "after_save")


class Updater:
    """`wait_for_snapshot` returns once a save in flight has copied the optimizers' state, which may then change."""

    def __init__(self, prepared: Prepared, feeds: Feeds, ranks: Ranks, wait_for_snapshot: Callable[[], None]) -> None:
        self._prepared, self._feeds, self._timeline, self._ranks = prepared, feeds, feeds.timeline, ranks
        self._config, self._wait_for_snapshot = prepared.task.config, wait_for_snapshot
        self._routes = routes(prepared.task.objectives(), list(feeds.readers), prepared.optimizers)
        self._gradients = [Gradients(route.objective, prepared, ranks) for route in self._routes]
        self._optimizer_steps = [
            OptimizerStep(names, objective.clip_norm or self._config.train.clip_norm, prepared, ranks)
            for objective, _, names in self._routes
        ]
        self.hooks = {name for name in _HOOKS if overrides(prepared.task, name)}
        # On a GPU, looking at a value stalls the host. Fused optimizers can skip an update on the device instead.
        self.decide_on_device = (
            ranks.device.type != "cpu"
            and not prepared.sharded
            and all(map(can_skip_on_device, prepared.optimizers.values()))
        )

    def step(
        self,
        number: int,
        loaded: Mapping[str, list[Loaded]],
        before_update: Callable[[Objective, str, Work], None] | None = None,
    ) -> list[Update]:
        """Run step `number` (the count of steps before it) on this rank's micro-batches."""
        prepared = self._prepared
        prepared.run.step = number
        prepared.rates.begin_step(number)
        self._call_hook("before_step")
        updates, notes = [], _Notes()
        for route, gradients, optimizer_step in zip(self._routes, self._gradients, self._optimizer_steps, strict=True):
            if number % route.objective.every:
                continue
            work, update = (
                self._work(route, number, loaded, notes),
                Update(number + 1, route.objective.name, route.streams),
            )
            if before_update:
                before_update(route.objective, route.streams[0], work)
            write_counts = self._write_counts() if number < 2 and len(work) > 1 and not prepared.sharded else None
            try:
                clean_buffers = prepared.buffers.snapshot()
                with prepared.fast_kernels():
                    loss = gradients.accumulate(work, update)
                if write_counts:
                    self._point_out_changed_weights(write_counts)
                self._wait_for_snapshot()
                skipped = optimizer_step(loss, update, self.decide_on_device, gradients, work)
                prepared.buffers.restore(clean_buffers, where=skipped)
            except Exception as error:
                if is_out_of_memory(error):
                    raise _out_of_memory(work, update.step) from None
                raise
            updates.append(update)
        if number == 0:
            self._refuse_detached(updates)
        if self._ranks.count > 1:
            prepared.buffers.take_from_main()
        prepared.run.step = number + 1
        prepared.rates.end_step(number + 1)
        self._call_hook("after_step")
        if prepared.average:
            prepared.average.update(number + 1)
        return updates

    def end_evaluation(self, scores: Mapping[str, float | None]) -> None:
        self._prepared.rates.end_evaluation(scores)
        self._call_hook("after_evaluation", scores)

    def _call_hook(self, name: str, *arguments: Any) -> None:
        """With the same seeds on every rank and on every launch."""
        if name in self.hooks:
            prepared = self._prepared
            self._wait_for_snapshot()
            seed_all(derive_seed(self._config.seed, name, prepared.run.step), self._ranks.device)
            with prepared.modes.following_thaws(), self._feeds.unchanged_by(name, prepared.task, prepared.model):
                getattr(prepared.task, name)(prepared.model, prepared.run, *arguments)
            prepared.groups.require_only_grown(prepared.optimizers)
            prepared.rates.take_in_edits()

    def _work(self, route: Route, number: int, loaded: Mapping[str, list[Loaded]], notes: "_Notes") -> Work:
        epoch, total = self._timeline.epochs_done(number), self._timeline.total_steps
        return [
            (item, Step(number, epoch, total, notes.of(place, is_padding=not item.request.share)))
            for place, item in enumerate(micro_batches(route.objective, route.streams, loaded))
            if item.request.stop > item.request.start
        ]

    def _write_counts(self) -> dict[str, int]:
        return {name: write_count(parameter) for name, parameter in self._prepared.model.named_parameters()}

    def _point_out_changed_weights(self, before: Mapping[str, int]) -> None:
        if changed := [name for name, count in self._write_counts().items() if count != before.get(name)]:
            warn(
                f"The loss changes the weights ({changed[0]}), which it does once per micro-batch, so the result "
                "depends on train.micro_batch_size. To change them once per step, use the task's after_step."
            )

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


def _out_of_memory(work: Work, step: int) -> RunFailed:
    size = max(item.request.stop - item.request.start for item, _ in work)
    return RunFailed(
        f"Ran out of memory in step {step}, on micro-batches of {size}. Run the command again with a lower "
        "train.micro_batch_size and --accept_changes; train.batch_size can stay as it is."
    )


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
