"""Building a run's parts, new or from a checkpoint. Collective."""

import json
import math
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from torch import nn

from engines.feeding.feeds import Feeds
from engines.runtime.ranks import Ranks
from engines.runtime.run_log import log
from engines.runtime.seeding import derive_seed, seed_all
from engines.runtime.storage import jsonable
from engines.saving.checkpoints import FACTS, WEIGHTS, Checkpoint
from engines.saving.resume_check import changed_data, changed_settings, refuse_unless_accepted
from engines.saving.weights import load_into, read_weights
from engines.task import Task
from engines.train import training_state
from engines.train.learner import Learner
from engines.train.updates import Updater


@dataclass
class Setup:
    feeds: Feeds
    learner: Learner
    updater: Updater
    step: int  # finished so far
    micro_batch_size: int
    fingerprints: dict[str, str]
    loop_state: dict[str, Any]


def set_up(task: Task, ranks: Ranks, checkpoint: Checkpoint | None, accept_changes: bool = False) -> Setup:
    config = task.config

    def seeded(purpose: str, func: Any) -> Any:
        """A task may draw a split or a subset from the global generators, and gets the same one on every launch."""
        seed_all(derive_seed(config.seed, purpose), ranks.device)
        return func()

    if checkpoint:
        refuse_unless_accepted(checkpoint, changed_settings(checkpoint, task), accept_changes)
        task.facts = checkpoint.read_json(FACTS)
    ranks.on_main(lambda: seeded("data", task.prepare_data))
    if not checkpoint:  # through JSON, so that a new run sees the very values that a resumed one will
        task.facts = ranks.on_main(lambda: json.loads(json.dumps(jsonable(seeded("data", task.derive_facts)))))

    micro_batch_size = config.train.micro_batch_size or (
        checkpoint.manifest["micro_batch_size"] if checkpoint else math.ceil(config.train.batch_size / ranks.count)
    )
    feeds = ranks.main_first(lambda: Feeds(seeded("data", task.streams), config, micro_batch_size))
    fingerprints = ranks.on_main(feeds.fingerprints)
    if checkpoint:
        refuse_unless_accepted(
            checkpoint, changed_data(checkpoint, fingerprints, feeds.timeline.total_steps), accept_changes
        )

    model = ranks.main_first(lambda: seeded("init", lambda: _initial_model(task, checkpoint)))
    learner = Learner(task, model, config, ranks)
    loop_state = training_state.restore(checkpoint, learner, task) if checkpoint else {}
    feeds.resume_states = loop_state.get("streams", {})
    updater = Updater(learner, task.objectives(), list(feeds.readers), feeds.timeline, config, ranks)
    step = checkpoint.manifest["step"] if checkpoint else 0
    return Setup(feeds, learner, updater, step, micro_batch_size, fingerprints, loop_state)


def _initial_model(task: Task, checkpoint: Checkpoint | None) -> nn.Module:
    model, train = task.build_model(), task.config.train
    if checkpoint:
        advice = "Pass --restart or a new --run_dir to train the changed model."
        load_into(model, load_file(checkpoint.folder / WEIGHTS), checkpoint.folder, advice)
        return model
    if not (train.init_from and train.init_strict):
        task.init_weights(model)
    if train.init_from:
        advice = "Set train.init_strict=false to take the tensors that fit."
        load_into(model, read_weights(train.init_from), train.init_from, advice if train.init_strict else None)
        log.info(f"Starting from the weights in {train.init_from}.")
    return model
