"""Counting skipped updates and unreadable samples, and stopping the run past their limits."""

import shlex
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from engines.config import TrainConfig
from engines.errors import RunFailed, UserError
from engines.feeding.feeds import Feeds
from engines.feeding.reading import unreadable_message
from engines.runtime.batches import Loaded, read_values
from engines.runtime.ranks import Ranks, shared
from engines.runtime.run_log import log
from engines.saving.run_folder import RunFolder
from engines.train.gradients import Update


class Faults:
    """Every method is collective, and the counts are the same on all ranks."""

    def __init__(
        self, config: TrainConfig, feeds: Feeds, folder: RunFolder, ranks: Ranks, saved: Mapping[str, Any]
    ) -> None:
        self._config, self._feeds, self._folder, self._ranks = config, feeds, folder, ranks
        self._unreadable: dict[str, str] = saved.get("unreadable", {})
        self._epoch: int = saved.get("epoch", 0)
        self._in_epoch: int = saved.get("in_epoch", 0)
        self._in_a_row: dict[str, int] = saved.get("in_a_row", {})  # matters when epochs are shorter than the limit

    def state_dict(self) -> dict[str, Any]:
        return {
            "unreadable": self._unreadable,
            "epoch": self._epoch,
            "in_epoch": self._in_epoch,
            "in_a_row": self._in_a_row,
        }

    def review_loading(self, step: int, loaded: Iterable[Loaded]) -> None:
        reports = self._ranks.gather([(item.failure, item.is_data_at_fault, item.skipped or {}) for item in loaded])
        for failure, is_data_at_fault, skipped in (report for rank in reports for report in rank):
            if failure:
                raise shared((UserError if is_data_at_fault else RunFailed)(failure))
            for name in sorted(skipped.keys() - self._unreadable.keys()):
                self._unreadable[name] = skipped[name]
                log.warning(f"Step {step}: cannot read {name}, so a stand-in takes its place. {skipped[name]}")
                self._ranks.on_main(
                    partial(self._folder.add_event, "skipped_sample", step, sample=name, cause=skipped[name])
                )
        if len(self._unreadable) > self._config.max_skipped_samples:
            raise shared(UserError(unreadable_message(self._unreadable)))

    def review_updates(self, updates: list[Update]) -> None:
        """Afterwards each update's `faulty` is a plain bool."""
        for update, faulty in zip(updates, read_values([update.faulty for update in updates]), strict=True):
            update.faulty = bool(faulty)
            if faulty:
                self._note_skip(update)
            else:
                self._in_a_row[update.objective] = 0

    def _note_skip(self, update: Update) -> None:
        epoch = self._feeds.timeline.last_epoch(update.step)
        self._epoch, self._in_epoch = epoch, self._in_epoch + 1 if epoch == self._epoch else 1
        in_a_row = self._in_a_row[update.objective] = self._in_a_row.get(update.objective, 0) + 1

        own = [(slot, name) for slot, name, value in update.terms if not value.isfinite()]
        culprits = [culprit for rank in self._ranks.gather(own) for culprit in rank]
        # A non-finite gradient has been summed over the ranks already, so it points at the whole batch.
        numbers = {slot.number for slot, _ in culprits}
        samples = [
            f"{stream}: {name}" if update.streams[1:] else name
            for stream in update.streams
            for slot in self._feeds.batchings[stream].slots(update.step - 1, 1, False)
            if slot.number in numbers or not numbers
            for name in self._feeds.readers[stream].sample_names(slot)
        ]
        cause = f"loss term {', '.join(sorted({name for _, name in culprits}))}" if culprits else "gradient"
        listed = ", ".join(samples[:16]) + (f" and {len(samples) - 16} more" if len(samples) > 16 else "")
        log.warning(f"Step {update.step}: skipped '{update.objective}' for a non-finite {cause}. Samples: {listed}.")
        details = {"objective": update.objective, "cause": cause, "samples": samples}
        self._ranks.on_main(partial(self._folder.add_event, "skipped_update", update.step, **details))

        if max(self._in_epoch, in_a_row) > self._config.max_skipped_updates:
            message = (
                f"Stopped at step {update.step}: more than {self._config.max_skipped_updates} updates were not finite, "
                "in one epoch or in a row (train.max_skipped_updates). The checkpoints are clean. To find the cause:\n"
                f"  stepkeel replay --run_dir {shlex.quote(str(self._folder.path))} --step {update.step}"
            )
            raise shared(RunFailed(message))
