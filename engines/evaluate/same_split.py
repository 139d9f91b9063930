"""Eval scores the samples that training held out, also where the run could not store their names."""

from collections.abc import Mapping

from engines.errors import UserError
from engines.feeding.data_loaders import scored_samples
from engines.feeding.feeds import Feeds
from engines.feeding.fingerprints import changed_data, subset_part
from engines.runtime.seeding import derive_seed, seed_host
from engines.saving.checkpoints import Checkpoint
from engines.task import EvalSet, Task


def require_same_split(task: Task, checkpoint: Checkpoint, sets: Mapping[str, EvalSet]) -> None:
    manifest = checkpoint.read(type(task)).manifest
    for name, stored in (manifest.get("eval_data") or {}).items():
        now = subset_part(scored_samples(sets[name])) if name in sets and name not in task.held_out.record else {}
        if now and stored.get("indices", now["indices"]) != now["indices"]:  # as random_split gives on other data
            raise UserError(
                f"The evaluation set '{name}' takes other samples of its dataset than it did in training, so some may "
                "have been trained on. Restore the data, or pass --accept_changes. Task.hold_out gives a split that "
                "outlasts new samples."
            )
    if task.held_out.redrawn & sets.keys():  # drawn again, it is the same only on the same data
        seed_host(derive_seed(task.config.seed, "data"))
        feeds = Feeds(task.streams(), task.config, num_workers=task.num_workers)
        for change in (
            changed_data(manifest["data"], feeds.fingerprints()) if "data" in manifest else ["is not recorded"]
        ):
            raise UserError(
                f"{checkpoint.folder} does not store which samples were held out, and its training data {change}. "
                "A new draw might score samples that it was trained on. Restore the data, choose other eval.sets, or "
                "pass --accept_changes."
            )
