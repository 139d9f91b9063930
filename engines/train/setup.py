"""Building a run's parts, new or from a checkpoint. Collective."""

import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from engines.errors import UserError
from engines.feeding.feeds import Feeds
from engines.runtime.ranks import Ranks, shared
from engines.runtime.run_log import log
from engines.runtime.seeding import derive_seed, seed_all
from engines.runtime.storage import jsonable
from engines.saving.changes import changed_data, changed_settings, refuse_to_resume
from engines.saving.checkpoints import CHECKPOINTS, Checkpoint
from engines.saving.frozen_weights import FrozenWeights
from engines.saving.saver import Saver
from engines.saving.upgrade import Stored
from engines.task import Task
from engines.train.initial_model import new_model, resumed_model
from engines.train.objectives import unpaired_streams
from engines.train.prepared import Prepared
from engines.train.state import restore
from engines.train.step import Updater
from engines.train.trial_forwards import largest_micro_batch

_FROZEN_BYTES_WORTH_SHARING = 20e6


@dataclass
class Setup:
    feeds: Feeds
    prepared: Prepared
    updater: Updater
    step: int  # finished so far
    micro_batch_size: int
    fingerprints: dict[str, str]
    loop_state: dict[str, Any]
    saver: Saver


def set_up(task: Task, ranks: Ranks, checkpoint: Checkpoint | None, accept_changes: bool = False) -> Setup:
    config = task.config

    def seeded(purpose: str, func: Any) -> Any:
        """A task may draw a split or a subset from the global generators, and gets the same one on every launch."""
        seed_all(derive_seed(config.seed, purpose), ranks.device)
        return func()

    stored = checkpoint.read(type(task), with_state=True) if checkpoint else Stored({})
    changes = changed_settings(stored.config, task) if checkpoint else []
    if checkpoint:
        refuse_to_resume(checkpoint, changes, accept_changes)
        task.facts = stored.facts
    step, loop_state = stored.manifest.get("step", 0), stored.state.get("loop", {})
    ranks.on_main(lambda: seeded("data", task.prepare_data))
    if not checkpoint:  # through JSON, so that a new run sees the very values that a resumed one will
        task.facts = ranks.on_main(lambda: json.loads(json.dumps(jsonable(seeded("data", task.derive_facts)))))

    wanted, whole_share = config.train.micro_batch_size, math.ceil(config.train.batch_size / ranks.count)
    searches = wanted == "auto" and (not checkpoint or any("batch_size" in change for change in changes))
    unless_given = checkpoint.manifest["micro_batch_size"] if checkpoint else 2 if searches else whole_share
    micro_batch_size = wanted if isinstance(wanted, int) else unless_given
    feeds = ranks.main_first(
        lambda: Feeds(seeded("data", task.streams), config, micro_batch_size, loop_state.get("streams"))
    )
    fingerprints, total_steps = ranks.on_main(feeds.fingerprints), feeds.timeline.total_steps
    if checkpoint:
        refuse_to_resume(
            checkpoint,
            changed_data(stored.manifest, fingerprints, total_steps),
            accept_changes,
        )

    build = (
        partial(resumed_model, task, checkpoint, stored.state["flipped_by_init"])
        if checkpoint
        else partial(new_model, task, feeds)
    )
    built = ranks.main_first(partial(seeded, "init", build))
    prepared = seeded("optimizers", partial(Prepared, task, built, ranks, feeds.timeline, step))
    if checkpoint:
        replanned = bool(changes) or total_steps != stored.manifest["total_steps"]
        restore(checkpoint, stored.state, prepared, replanned)
        if replanned:  # the way to go on with a run that its task has stopped
            loop_state["stop_reason"] = None
    saver = Saver(
        task.run_dir / CHECKPOINTS, config.checkpoint.keep, ranks, _frozen_weights(task, prepared, checkpoint)
    )
    updater = Updater(prepared, feeds, ranks, saver.wait_for_snapshot)
    if searches:
        micro_batch_size = largest_micro_batch(task, prepared, feeds, ranks, whole_share)
        feeds.split_into(micro_batch_size)
    if fault := unpaired_streams(task.objectives(), feeds):
        raise shared(UserError(fault))
    return Setup(feeds, prepared, updater, step, micro_batch_size, fingerprints, loop_state, saver)


def _frozen_weights(task: Task, prepared: Prepared, checkpoint: Checkpoint | None) -> FrozenWeights | None:
    if task.config.checkpoint.share_frozen:
        return FrozenWeights(task.run_dir / CHECKPOINTS, checkpoint.manifest.get("frozen") if checkpoint else None)
    sizes = [(each.numel() * each.element_size(), each.requires_grad) for each in prepared.model.parameters()]
    frozen, total = sum(size for size, is_trained in sizes if not is_trained), sum(size for size, _ in sizes)
    if frozen > max(total / 2, _FROZEN_BYTES_WORTH_SHARING):
        log.info(
            f"{frozen / total:.1%} of the weights ({frozen / 1e6:,.0f} MB) are frozen, and in every checkpoint. "
            "Set checkpoint.share_frozen=true to write them once."
        )
    return None
