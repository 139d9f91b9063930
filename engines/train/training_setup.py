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
from engines.task import Task
from engines.train import training_state
from engines.train.initial_model import new_model, resumed_model
from engines.train.learner import Learner
from engines.train.rehearsal import largest_micro_batch
from engines.train.routing import unpaired_streams
from engines.train.updates import Updater

_FROZEN_BYTES_WORTH_SHARING = 20e6


@dataclass
class Setup:
    feeds: Feeds
    learner: Learner
    updater: Updater
    step: int  # finished so far
    micro_batch_size: int
    fingerprints: dict[str, str]
    loop_state: dict[str, Any]
    frozen: FrozenWeights | None = None


def set_up(task: Task, ranks: Ranks, checkpoint: Checkpoint | None, accept_changes: bool = False) -> Setup:
    config = task.config

    def seeded(purpose: str, func: Any) -> Any:
        """A task may draw a split or a subset from the global generators, and gets the same one on every launch."""
        seed_all(derive_seed(config.seed, purpose), ranks.device)
        return func()

    changes = changed_settings(checkpoint, task) if checkpoint else []
    if checkpoint:
        refuse_to_resume(checkpoint, changes, accept_changes)
        task.facts = checkpoint.read(type(task)).facts
    ranks.on_main(lambda: seeded("data", task.prepare_data))
    if not checkpoint:  # through JSON, so that a new run sees the very values that a resumed one will
        task.facts = ranks.on_main(lambda: json.loads(json.dumps(jsonable(seeded("data", task.derive_facts)))))

    wanted, whole_share = config.train.micro_batch_size, math.ceil(config.train.batch_size / ranks.count)
    searches = wanted == "auto" and (not checkpoint or any("batch_size" in change for change in changes))
    unless_given = checkpoint.manifest["micro_batch_size"] if checkpoint else 2 if searches else whole_share
    micro_batch_size = wanted if isinstance(wanted, int) else unless_given
    feeds = ranks.main_first(lambda: Feeds(seeded("data", task.streams), config, micro_batch_size))
    fingerprints, total_steps = ranks.on_main(feeds.fingerprints), feeds.timeline.total_steps
    if checkpoint:
        refuse_to_resume(
            checkpoint,
            changed_data(checkpoint.read(type(task)).manifest, fingerprints, total_steps),
            accept_changes,
        )

    build = partial(resumed_model, task, checkpoint) if checkpoint else partial(new_model, task, feeds)
    model, held_modules, flipped_by_init = ranks.main_first(partial(seeded, "init", build))
    learner = seeded("optimizers", partial(Learner, task, model, config, ranks, feeds.timeline, held_modules))
    learner.flipped_by_init = flipped_by_init
    step, loop_state = 0, {}
    if checkpoint:
        replanned = bool(changes) or total_steps != checkpoint.manifest["total_steps"]
        step, loop_state = checkpoint.manifest["step"], training_state.restore(checkpoint, learner, task, replanned)
        if replanned:  # the way to go on with a run that its task has stopped
            loop_state.pop("stop_reason", None)
    learner.run.step, feeds.resume_states = step, loop_state.get("streams", {})
    objectives = task.objectives()
    updater = Updater(learner, objectives, list(feeds.readers), feeds.timeline, config, ranks)
    if searches:
        micro_batch_size = largest_micro_batch(task, learner, feeds, ranks, whole_share)
        feeds.split_into(micro_batch_size)
    if fault := unpaired_streams(objectives, feeds):
        raise shared(UserError(fault))
    frozen = _frozen_weights(task, learner, checkpoint)
    return Setup(feeds, learner, updater, step, micro_batch_size, fingerprints, loop_state, frozen)


def _frozen_weights(task: Task, learner: Learner, checkpoint: Checkpoint | None) -> FrozenWeights | None:
    if task.config.checkpoint.share_frozen:
        return FrozenWeights(task.run_dir / CHECKPOINTS, checkpoint.manifest.get("frozen") if checkpoint else None)
    sizes = [(each.numel() * each.element_size(), each.requires_grad) for each in learner.model.parameters()]
    frozen, total = sum(size for size, is_trained in sizes if not is_trained), sum(size for size, _ in sizes)
    if frozen > max(total / 2, _FROZEN_BYTES_WORTH_SHARING):
        log.info(
            f"{frozen / total:.1%} of the weights ({frozen / 1e6:,.0f} MB) are frozen, and in every checkpoint. "
            "Set checkpoint.share_frozen=true to write them once."
        )
    return None
