"""The model that a launch starts with: a new run's, or a checkpoint's."""

from typing import NamedTuple

from torch import nn

from engines.feeding.feeds import Feeds
from engines.runtime.run_log import log
from engines.saving.checkpoints import Checkpoint
from engines.saving.hugging_face import load_adapter, pretrained_kind, pretrained_weights
from engines.saving.weights import load_into, read_model_state, read_weights
from engines.task import Task
from engines.train.modes import noting_frozen_norms
from engines.train.module_state import HeldModules, Switches, flipped_since, read_switches, set_switches
from engines.train.trial_forwards import materialise


class Built(NamedTuple):
    model: nn.Module
    held_modules: HeldModules
    flipped_by_init: Switches  # kept in checkpoints, since a resumed run does not call `init_weights`


def new_model(task: Task, feeds: Feeds) -> Built:
    source, is_strict = task.config.train.init_from, task.config.train.init_strict
    with noting_frozen_norms() as frozen_norms:
        model = task.build_model()
        held_modules = HeldModules(task, model)
        materialise(task, model, feeds)
        built, kind = read_switches(model), pretrained_kind(source) if source else None
        if not (source and is_strict) or kind == "adapter":
            task.init_weights(model)
    if source:
        if kind == "adapter":
            load_adapter(model, source)
        else:
            advice = "Set train.init_strict=false to take the tensors that fit." if is_strict else None
            load_into(model, pretrained_weights(model, source) if kind else read_weights(source), source, advice)
        log.info(f"Starting from the weights in {source}.")
    norms = {name: True for name, module in model.named_modules() if module in frozen_norms}
    return Built(model, held_modules, flipped_since(built, model) | {"frozen_norms": norms})


def resumed_model(task: Task, checkpoint: Checkpoint, flipped: Switches) -> Built:
    with noting_frozen_norms() as frozen_norms:
        model = task.build_model()
    held_modules, advice = HeldModules(task, model), "Pass --restart or a new --run_dir to train the changed model."
    load_into(model, read_model_state(checkpoint, averaged=False), checkpoint.folder, advice)
    set_switches(model, flipped)
    norms = {name: True for name, module in model.named_modules() if module in frozen_norms}
    return Built(model, held_modules, {"frozen_norms": norms} | flipped)
