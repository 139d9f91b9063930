"""The training loop."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from engines.configuration.privacy import stored_values
from engines.configuration.values import to_yaml
from engines.errors import Interrupted, RunFailed, UserError, describe
from engines.evaluate.evaluator import Evaluator
from engines.files import staging_path
from engines.runtime.batches import Loaded
from engines.runtime.private_apis import asking_once_for_lomo
from engines.runtime.ranks import Ranks, shared
from engines.runtime.run_log import log
from engines.runtime.signals import StopRequest
from engines.runtime.storage import writing
from engines.saving import checkpoints
from engines.saving.checkpoints import CHECKPOINTS
from engines.saving.mirror import Mirror
from engines.saving.run_folder import RunFolder
from engines.saving.scoreboard import HISTORY, Scoreboard, scalars, write_scores
from engines.task import Task
from engines.train.checkpointing import Checkpointing
from engines.train.faults import Faults
from engines.train.logging import Logbook
from engines.train.setup import Setup


@dataclass(frozen=True)
class TrainResult:
    state: str  # "finished", or "paused" by train.max_minutes
    step: int
    checkpoint: Path | None
    metrics: Mapping[str, float | None]  # of the last evaluation, as "set/metric"
    # By checkpoint.best_metric. Without one, the last.
    best_checkpoint: Path | None = None
    best_metrics: Mapping[str, float | None] = field(default_factory=dict)


class Training:
    """One launch of a run. Every method is collective."""

    def __init__(
        self,
        task: Task,
        setup: Setup,
        folder: RunFolder,
        mirror: Mirror | None,
        ranks: Ranks,
        stack: ExitStack,
        started: float,
    ) -> None:
        self.task, self.setup, self.folder, self.ranks = task, setup, folder, ranks
        self.config, self.timeline = task.config, setup.feeds.timeline
        self.step, self._started = setup.step, started

        stack.enter_context(closing(setup.feeds))
        self.evaluator = stack.enter_context(
            closing(
                Evaluator(task, setup.eval_sets, ranks, setup.feeds.micro_batch_size, lockstep=setup.prepared.sharded)
            )
        )
        setup.prepared.rates.require_evaluations(bool(self.evaluator.sets))
        self._was_finished = ranks.on_main(folder.state) == "finished"
        ranks.on_main(partial(folder.rewind, self.step, to_yaml(stored_values(self.config))))
        if setup.scores_other_samples:
            ranks.on_main(partial(folder.retire_evaluations, self.step))
        self.scoreboard = ranks.on_main(partial(Scoreboard, folder.path, self.config.checkpoint))
        self.faults = Faults(self.config.train, setup.feeds, folder, ranks, setup.loop_state.get("faults", {}))
        self.logbook = stack.enter_context(closing(Logbook(task, setup, folder, self.faults, ranks)))
        self.mirror = mirror  # on the main rank
        if mirror:
            stack.callback(mirror.close)
            mirror.start()
        self.checkpointing = Checkpointing(task, setup, ranks, self._copy_to_mirror)
        stack.callback(setup.saver.join)
        self.stop = StopRequest()
        self._stop_reason: str | None = setup.loop_state.get("stop_reason")  # the task's own

    def _loop(self) -> str:
        """Train to the end, or until asked to stop. Returns the state that the run is left in."""
        feeds, logbook, config = self.setup.feeds, self.logbook, self.config
        if self._evaluation_is_due():  # a crash cut it short
            self._evaluate()
        steps = feeds.steps(self.ranks, self.step, self.setup.prepared.lockstep)
        while not self._is_finished():
            started = time.perf_counter()
            loaded = next(steps)
            if self._agree_to_pause(loaded):
                return "paused"
            ready = time.perf_counter()
            updates = self.setup.updater.step(self.step, loaded)
            feeds.finish_step(loaded)
            self.step += 1
            self._agree_to_stop()
            logbook.add_step(updates, data_seconds=ready - started, compute_seconds=time.perf_counter() - ready)

            if self._evaluation_is_due():
                self._save()  # first, so that every score has its checkpoint
                self._evaluate()
            elif self.timeline.is_due(self.step, config.checkpoint.every_steps, config.checkpoint.every_epochs):
                self._save()
            elif self.step % config.log.every_steps == 0:
                logbook.write(self.step)
        return "finished"

    def run(self) -> TrainResult:
        if not self._is_finished() and self.step in self.scoreboard.scores and self._is_evaluation_step():
            self._act_on(self.scoreboard.scores[self.step])  # the checkpoint is older than that
        if self._is_finished() and not self._evaluation_is_due():
            log.info(
                f"This run is finished ({self._ending()}), so there is nothing to train. {self._how_to_continue()}"
            )
            return self._conclude("finished")
        if not self.step and self.evaluator.sets:
            with self.setup.prepared.evaluating() as forward:
                self.evaluator.check_funcs(forward)
        self._announce()
        self._copy_to_mirror()
        try:
            with self.stop, asking_once_for_lomo():
                try:
                    result = self._conclude(self._loop())
                except Interrupted:
                    self._conclude("interrupted")
                    raise
                if signal_number := max(self.ranks.gather(self.stop.signal_number)):  # during the last save
                    raise shared(Interrupted(signal_number, f"The run is {result.state} and saved."))
        except Exception as error:
            if self.ranks.is_main and not isinstance(error, Interrupted):
                with suppress(RunFailed):
                    self.folder.set_status("failed", self.step, cause=describe(error))
                    self.logbook.refresh_report()
            raise
        if result.state == "paused":
            log.info(f"Paused at step {self.step} by train.max_minutes. Run the same command again to continue.")
        else:
            log.info(f"Finished ({self._ending()}). Last checkpoint: {result.checkpoint}")
        return result

    def _agree_to_pause(self, loaded: Mapping[str, list[Loaded]]) -> bool:
        """The one exchange before each step, in which anything that a rank has noticed takes effect on all."""
        items = [item for micro_batches in loaded.values() for item in micro_batches]
        budget, interval, now = self.config.train.max_minutes, self.config.checkpoint.every_minutes, time.monotonic()
        saver = self.checkpointing.saver
        save_has_ended, signalled, out_of_time, save_is_due, unreadable = self.ranks.sum([
            saver.failure is not None or saver.published is not None,
            self.stop.signal_number,
            budget is not None and now - self._started >= 60 * budget and self.step > self.setup.step,
            interval is not None and now - self.checkpointing.saved_at >= 60 * interval,
            any(item.failure or item.skipped for item in items),
        ])  # fmt: skip
        if save_has_ended:
            self.checkpointing.finish()
        if signalled:
            signal_number = max(self.ranks.gather(self.stop.signal_number))
            raise shared(Interrupted(signal_number, f"Run the same command again to continue from step {self.step}."))
        if save_is_due:
            self._save()
        if unreadable and not out_of_time:
            try:
                self.faults.review_loading(self.step + 1, items)
            except (UserError, RunFailed):
                self._save()  # nothing is lost while the user puts it right
                self.checkpointing.finish()
                raise
        return bool(out_of_time)

    def _agree_to_stop(self) -> None:
        run = self.setup.prepared.run
        if self.setup.updater.hooks and self.ranks.sum([run.stop_reason is not None])[0]:
            self._stop_reason = next(filter(None, self.ranks.gather(run.stop_reason)))

    def _save(self) -> None:
        if self.step != self.checkpointing.saved_step:
            self.logbook.write(self.step)
            state = {"faults": self.faults.state_dict(), "streams": self.setup.feeds.resume_states}
            with self.logbook.meter.timing("saving"):
                self.checkpointing.save(self.step, state | {"stop_reason": self._stop_reason}, self._best_step())

    def _evaluation_is_due(self) -> bool:
        return bool(self.evaluator.sets) and self._is_evaluation_step() and self.step not in self.scoreboard.scores

    def _is_evaluation_step(self) -> bool:
        settings = self.config.eval
        return (
            self.step >= self.timeline.total_steps
            or self._stop_reason is not None
            or (
                self.timeline.is_due(self.step, settings.every_steps, settings.every_epochs)
                and self.step > 0
                and self.timeline.last_epoch(self.step) >= settings.first_epoch
            )
        )

    def _evaluate(self) -> None:
        folder = self.folder.path / HISTORY / self.timeline.checkpoint_name(self.step)
        with self.logbook.meter.timing("evaluation"), self.setup.prepared.evaluating() as forward:
            results = self.evaluator.run(forward, staging_path(folder), self.stop)
        self.scoreboard.add(self.step, scalars(results))
        self.logbook.add_evaluation(self.step, results, staging_path(folder), is_best=self._best_step() == self.step)
        with writing(folder):  # from here on the evaluation counts as made
            self.ranks.on_main(partial(write_scores, staging_path(folder), scalars(results)))
            self.ranks.on_main(partial(staging_path(folder).rename, folder))
        self.ranks.on_main(partial(self.logbook.refresh_report, at_once=False))
        self._copy_to_mirror()
        self._act_on(scalars(results))

    def _copy_to_mirror(self, and_wait: bool = False) -> None:
        def copy() -> None:
            if self.mirror:
                self.mirror.request(self._best_step())
            if self.mirror and and_wait:
                self.mirror.wait()

        if self.config.checkpoint.mirror:
            self.ranks.on_main(copy)

    def _act_on(self, scores: Mapping[str, float | None]) -> None:
        self.setup.updater.end_evaluation(scores)
        self._agree_to_stop()

    def _best_step(self) -> int | None:
        return next(iter(self.scoreboard.ranking()), None)

    def _is_finished(self) -> bool:
        patience = self.config.eval.patience
        return (
            self.step >= self.timeline.total_steps
            or self._stop_reason is not None
            or bool(patience and self.scoreboard.evaluations_since_gain(self.config.eval.min_improvement) >= patience)
        )

    def _conclude(self, state: str) -> TrainResult:
        self._save()
        with self.logbook.meter.timing("saving"):
            self.checkpointing.finish()
        parent = self.folder.path / CHECKPOINTS

        def tidy() -> dict[int, Path]:
            # A launch with nothing to do deletes nothing, unless its command line asks for that.
            is_asked = "checkpoint.keep" in self.config.record.overridden.keys() & self.config.record.chosen
            if self.step > self.setup.step or not self._was_finished or is_asked:
                with writing(parent):
                    checkpoints.prune(parent, self.config.checkpoint.keep, self._best_step())
            self.folder.set_status(state, self.step)
            self.logbook.refresh_report()
            return checkpoints.by_step(parent)

        folders, scores, best = self.ranks.on_main(tidy), self.scoreboard.scores, self._best_step()
        self._copy_to_mirror(and_wait=True)
        last = scores[max(scores)] if scores else {}
        return TrainResult(
            state,
            self.step,
            folders.get(self.step),
            last,
            folders.get(best or self.step),
            scores[best] if best else last,
        )

    def _announce(self) -> None:
        precision = self.setup.prepared.forward.precision
        parameters = sum(parameter.numel() for parameter in self.setup.prepared.model.parameters())
        log.info(
            f"{f'Resuming at step {self.step} of' if self.step else 'Training for'} {self.timeline.total_steps} steps "
            f"({self.timeline.steps_per_epoch} per epoch) in {self.folder.path}: {parameters:,} parameters, batch "
            f"{self.setup.feeds.batch_size} in micro-batches of {self.setup.feeds.micro_batch_size}, "
            f"{self.ranks.count} process(es) on {self.ranks.device.type}{f' in {precision}' * (precision != 'no')}."
        )
        if understood := self.ranks.on_main(self.task.describe_data):
            log.info(understood)
        if advice := self.ranks.thread_advice():
            log.info(advice)
        details: dict[str, object] = {
            "processes": self.ranks.count,
            "micro_batch_size": self.setup.feeds.micro_batch_size,
        }
        details |= {"data": understood} if understood else {}
        self.ranks.on_main(partial(self.folder.set_status, "running", self.step, **details))

    def _ending(self) -> str:
        if self.step >= self.timeline.total_steps:
            return f"{self.step} steps"
        if self._stop_reason:
            return f"stopped by the task at step {self.step}: {self._stop_reason}"
        return f"stopped early at step {self.step}: {self.scoreboard.metric} was best at step {self._best_step()}"

    def _how_to_continue(self) -> str:
        key = "train.max_steps" if self.config.train.max_steps else "train.epochs"
        key = key if self.step >= self.timeline.total_steps or self._stop_reason else "eval.patience"
        return f"Raise {key} to continue it, or pass --restart."
