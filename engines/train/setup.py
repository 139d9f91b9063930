"""Building a run's parts, new or from a checkpoint. Collective."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from engines.errors import UserError
from engines.evaluate.evaluator import chosen_sets
from engines.feeding.data_loaders import ListedSet, scored_samples
from engines.feeding.feeds import Feeds
from engines.feeding.fingerprints import Fingerprint, changed_data, fingerprint
from engines.files import content_digests
from engines.held_out import HeldOut
from engines.runtime.devices import precision_on
from engines.runtime.ranks import Ranks, shared
from engines.runtime.reads import recording_reads
from engines.runtime.run_log import log
from engines.runtime.seeding import derive_seed, seed_all
from engines.runtime.storage import jsonable
from engines.saving.changes import changed_length, changed_settings, refuse_to_resume
from engines.saving.checkpoints import CHECKPOINTS, MANIFEST, Checkpoint
from engines.saving.frozen_weights import FrozenWeights
from engines.saving.locating import find_checkpoint
from engines.saving.saver import Saver
from engines.saving.upgrade import Stored
from engines.task import EvalSet, Task, overrides
from engines.train.idle_keys import noting_reads, refuse_idle_keys
from engines.train.initial_model import new_model, resumed_model
from engines.train.objectives import unpaired_streams
from engines.train.prepared import Prepared
from engines.train.state import restore
from engines.train.step import Updater
from engines.train.trial_forwards import largest_micro_batch

T = TypeVar("T")
_FROZEN_BYTES_WORTH_SHARING = 20e6


@dataclass
class Setup:
    feeds: Feeds
    eval_sets: Mapping[str, EvalSet]
    prepared: Prepared
    updater: Updater
    saver: Saver
    step: int  # finished so far
    inputs: dict[str, Any]  # for each manifest
    loop_state: dict[str, Any]
    scores_other_samples: bool  # than the evaluations so far did, by an accepted change


def set_up(task: Task, ranks: Ranks, checkpoint: Checkpoint | None, accept_changes: bool = False) -> Setup:
    config = task.config
    stored = checkpoint.read(type(task), with_state=True) if checkpoint else Stored({})
    step, loop_state = stored.manifest.get("step", 0), stored.state.get("loop", {})
    changes = changed_settings(stored.config, task) if checkpoint else []
    if checkpoint:
        refuse_to_resume(checkpoint, changes, accept_changes)
    read: set[str] = set()
    drawn_earlier = task.held_out.record  # by a task object that has served another run, and may have kept its split
    with noting_reads(config, read):
        _prepare_data(task, ranks, stored)

    places = loop_state.get("streams", {})
    feeds = _feeds(
        task, ranks, {name: place | {"checksum": None} for name, place in places.items()} if accept_changes else places
    )
    eval_sets = chosen_sets(task, ranks, in_training=True)
    task.held_out.record = drawn_earlier | task.held_out.record
    inputs = ranks.on_main(partial(_inputs, task, feeds, eval_sets, stored.manifest))
    inputs["precision"] = precision = _precision(task, ranks, stored)
    total_steps, rescored = feeds.timeline.total_steps, any(change.startswith("eval.") for change in changes)
    if checkpoint:
        other_data, other_sets = _changed_inputs(stored.manifest, inputs, is_finished=step >= total_steps)
        refuse_to_resume(
            checkpoint, other_data + other_sets or changed_length(stored.manifest, total_steps), accept_changes
        )
        rescored |= bool(other_sets)

    wanted, whole_share = config.train.micro_batch_size, math.ceil(feeds.batch_size / ranks.count)
    searches = wanted == "auto" and (not checkpoint or any("batch_size" in change for change in changes))
    unless_given = stored.manifest["micro_batch_size"] if checkpoint else 2 if searches else whole_share
    feeds.split_into(wanted if isinstance(wanted, int) else unless_given)

    with noting_reads(config, read):
        flipped = stored.state.get("flipped_by_init", {})
        build = partial(resumed_model, task, checkpoint, flipped) if checkpoint else partial(new_model, task, feeds)
        built = ranks.main_first(partial(_seeded, task, "init", build))
        prepared = _seeded(task, "optimizers", partial(Prepared, task, built, ranks, feeds.timeline, step, precision))
    new_keys = [key for key in config.record.chosen if not checkpoint or any(each.startswith(key) for each in changes)]
    refuse_idle_keys(task, new_keys, set().union(*ranks.gather(read)), has_eval_sets=bool(eval_sets))
    if checkpoint:
        replanned = bool(changes) or total_steps != stored.manifest["total_steps"]
        restore(checkpoint, stored.state, prepared, replanned, accept_changes)
        if replanned:  # the way to go on with a run that its task has stopped
            loop_state["stop_reason"] = None

    frozen = _frozen_weights(task, prepared, checkpoint)
    saver = Saver(task.run_dir / CHECKPOINTS, config.checkpoint.keep, ranks, frozen)
    updater = Updater(prepared, feeds, ranks, saver.wait_for_snapshot)
    if searches:
        feeds.split_into(largest_micro_batch(task, prepared, feeds, ranks, whole_share))
    if fault := unpaired_streams(task.objectives(), feeds):
        raise shared(UserError(fault))
    return Setup(feeds, eval_sets, prepared, updater, saver, step, inputs, loop_state, rescored)


def _seeded(task: Task, purpose: str, func: Callable[[], T]) -> T:
    """A task may draw a split or a subset from the global generators, and gets the same one on every launch."""
    seed_all(derive_seed(task.config.seed, purpose), task.device)
    return func()


def _prepare_data(task: Task, ranks: Ranks, stored: Stored) -> None:
    task.facts, task.held_out = stored.facts, HeldOut(stored.held_out)
    ranks.on_main(lambda: _seeded(task, "data", task.prepare_data))
    if not stored.config:  # through JSON, so that a new run sees the very values that a resumed one will
        task.facts = ranks.on_main(lambda: json.loads(json.dumps(jsonable(_seeded(task, "data", task.derive_facts)))))
    if overrides(task, "fill_caches"):
        ranks.everywhere(partial(_seeded, task, "data", partial(task.fill_caches, ranks.index, ranks.count)))


def _feeds(task: Task, ranks: Ranks, resume_states: Mapping[str, Any]) -> Feeds:
    config = task.config

    def make() -> tuple[Feeds, set[str]]:
        with recording_reads(config.train) as read:
            streams = _seeded(task, "data", task.streams)
        return Feeds(streams, config, resume_states=resume_states, num_workers=task.num_workers), read

    feeds, read = ranks.main_first(make)
    if feeds.batch_size != config.train.batch_size and (
        config.optimizer.lr_per_sample or ("train.batch_size" in config.record.chosen and "batch_size" not in read)
    ):
        message = (
            f"train.batch_size is {config.train.batch_size}, but the DataLoader's batches of {feeds.batch_size} are "
            "the global ones. Leave the key out, or make the loader with batch_size=self.config.train.batch_size."
        )
        raise shared(UserError(message))
    # A generator that took its seed from the system shows only beside another, made in the same way.
    last = ranks.main_first(make)[0] if any(each.has_generator for each in feeds.epochs.values()) else feeds
    for name, epochs in feeds.epochs.items():
        if len({*ranks.gather(epochs.order), *ranks.gather(last.epochs[name].order)}) > 1:
            epochs.refuse_unseeded()
    return last


def _precision(task: Task, ranks: Ranks, stored: Stored) -> str:
    """What auto chose at the run's start holds on any later machine."""
    if task.config.precision == "auto" == stored.config.get("precision"):
        return stored.manifest["precision"]
    return ranks.on_main(partial(precision_on, ranks.device, task.config.precision))


def _inputs(task: Task, feeds: Feeds, eval_sets: Mapping[str, EvalSet], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest's record of what the run is made from."""
    workers = task.num_workers if task.config.eval.num_workers is None else task.config.eval.num_workers

    def scored(each: EvalSet) -> Fingerprint:
        loader = each if isinstance(each, ListedSet) else ListedSet(None)
        return fingerprint(scored_samples(each), bool(workers or loader.num_workers), loader.start_worker)

    is_under_way = 0 < manifest.get("step", 0) < feeds.timeline.total_steps  # its source may have trained on since
    start = None if is_under_way else _identity(task.config.train.init_from)
    return {
        "batch_size": feeds.batch_size,
        "data": feeds.fingerprints(),
        "eval_data": {name: scored(each) for name, each in eval_sets.items()},
        "started_from": start or manifest.get("started_from"),
    }


def _identity(source: str | None) -> str | None:
    """Of the weights in a local `train.init_from`."""
    path = Path(source or "").expanduser()
    if not (source and path.exists()):
        return None
    is_ours = (path / CHECKPOINTS).is_dir() or (path / MANIFEST).is_file()
    return find_checkpoint(path, None).identity if is_ours else content_digests([path])[0]


def _changed_inputs(
    manifest: Mapping[str, Any], inputs: Mapping[str, Any], is_finished: bool
) -> tuple[list[str], list[str]]:
    """In what is trained on, and in what is scored."""
    trained = [f"training data {change}" for change in changed_data(manifest["data"], inputs["data"])]
    if is_finished and manifest.get("started_from") not in (None, inputs["started_from"]):
        trained.append("train.init_from holds other weights")
    scored = changed_data(manifest["eval_data"], inputs["eval_data"]) if manifest["eval_data"] is not None else []
    return trained, [f"evaluation set {change}" for change in scored]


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
