"""Using a trained model from Python."""

import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from engines.config import Config
from engines.configuration.launch import ConfigSource, load_config, own_settings
from engines.configuration.presets import find_presets
from engines.configuration.privacy import naming_hidden_paths
from engines.configuration.task_lookup import import_task_class
from engines.configuration.values import plain
from engines.errors import UserError
from engines.files import Written, digest
from engines.held_out import HeldOut
from engines.infer.batching import Batcher, ListedOutputs, Reader, batches_of, discard_files, takes_batches
from engines.infer.inputs import list_inputs, warn_of
from engines.infer_io import InferInput, Outputs
from engines.runtime.batches import tensors_digest
from engines.runtime.devices import default_device
from engines.runtime.forward import Forward
from engines.runtime.loaders import worker_count
from engines.runtime.seeding import derive_seed, generators_kept, seed_host
from engines.runtime.storage import jsonable
from engines.saving.changes import config_to_use, launch_of
from engines.saving.checkpoints import MANIFEST, Checkpoint
from engines.saving.locating import read_checkpoint
from engines.saving.weights import load_into, read_model_state
from engines.task import Task, overrides


def bind_task(config: Config, task: Task | None, run_dir: Path, device: torch.device) -> Task:
    task = task or import_task_class(config.task_class)(config.task)
    task.bound_settings = own_settings(task), plain(config.task)
    task.settings, task.config, task.run_dir, task.device = config.task, config, run_dir, device
    task.num_workers = worker_count(task)
    return task


def run_dir_of(checkpoint: Checkpoint, config: Config) -> Path:
    return checkpoint.run_dir or Path("outputs", config.name)


def forward_size(config: Config, checkpoint: Checkpoint | None, processes: int = 1) -> int:
    """The samples per forward in training, which are known to fit."""
    sizes = (config.train.micro_batch_size, checkpoint.manifest.get("micro_batch_size") if checkpoint else None)
    return next((size for size in sizes if isinstance(size, int)), math.ceil(config.train.batch_size / processes))


class Predictor:
    """A task with its trained model, in eval mode on the task's device."""

    def __init__(self, task: Task, checkpoint: Checkpoint | None) -> None:
        self.task, self.config = task, task.config
        known_to_fit = max(forward_size(self.config, checkpoint), self.config.eval.batch_size or 1)
        self.batch_size = self.config.infer.batch_size or known_to_fit
        if checkpoint:
            # Before the model is built, which takes long enough for a live run to prune this checkpoint.
            stored, weights = checkpoint.read(type(task)), read_model_state(checkpoint)
            task.facts, task.held_out = stored.facts, HeldOut(stored.held_out)
            seed_host(derive_seed(task.config.seed, "init"))
            with naming_hidden_paths(self.config):
                self.model = task.build_model()
            advice = "Use the settings it was trained with: leave out --config and any override that shapes the model."
            load_into(self.model, weights, checkpoint.folder, advice)
        else:
            self.model = _pretrained_model(task)
        # A digest of the weights and facts.
        self.identity = checkpoint.identity if checkpoint else _identity(self.model, task.facts)
        self.forward = Forward(self.model, task.config.precision, task.device).to(task.device).eval()

    def predict(self, path: Any, output_dir: str | Path | None = None, overwrite: bool = False) -> Any:
        """The prediction line for one file, or for an image or array if the task has `convert_input`.

        For a list, the list of lines. For a folder, those of the inputs that the task finds in it, such as the pairs of
        a `pairs.csv`. Output files are kept only when `output_dir` is given. A bad input raises, and so does a file
        in the way that is not ours or has been changed, unless you `overwrite`.
        """
        given = list(path) if isinstance(path, list | tuple | Iterator) else [path]
        is_folder = [isinstance(value, str | os.PathLike) and Path(value).expanduser().is_dir() for value in given]
        items: list[InferInput] = []
        for number, value in enumerate(given):
            items += self._found_in(Path(value).expanduser()) if is_folder[number] else [_as_input(number, value)]
        with generators_kept(self.task.device), ExitStack() as stack:
            outputs_for: Callable[[InferInput], Outputs]
            if output_dir:
                _require_own_names(items)
                written = Written(Path(output_dir).expanduser(), "results", overwrite)
                outputs_for = partial(ListedOutputs, written)
            else:
                scratch = cache(lambda: Path(stack.enter_context(tempfile.TemporaryDirectory())))
                outputs_for = partial(_Discarded, scratch)
            reader = Reader(self.config.seed, self._read, _raise)
            batcher = Batcher(self.task, self.forward, reader, outputs_for, discard_files)
            lines = {}
            for numbers in batches_of(items, self.batch_size if takes_batches(self.task) else 1):
                batch = [items[number] for number in numbers]
                for number, (outputs, line) in zip(numbers, batcher(batch, reader(batch)), strict=True):
                    if isinstance(outputs, ListedOutputs):
                        outputs.finish()
                    lines[number] = line if output_dir else line | {"outputs": {}}
        is_one = not isinstance(path, list | tuple | Iterator) and not is_folder[0]
        return lines[0] if is_one else [lines[number] for number in range(len(items))]

    def _found_in(self, folder: Path) -> list[InferInput]:
        items, passed_over = list_inputs(self.task, folder, None)
        warn_of(passed_over, folder)
        return items

    def _read(self, item: InferInput) -> Any:
        return self.task.convert_input(item.value) if isinstance(item, _InMemory) else self.task.read_input(item)


@dataclass(frozen=True)
class _InMemory(InferInput):
    value: Any = None


class _Discarded(Outputs):
    """Touches the disk only for a task that insists on a path."""

    def __init__(self, scratch: Callable[[], Path], item: InferInput) -> None:
        super().__init__(item.path, item)
        self._scratch = scratch

    @property
    def folder(self) -> Path:
        return self._scratch()

    def write(self, kind: str, suffix: str, func: Callable[[Path], object]) -> None:
        pass


def _raise(error: Exception, *_: object) -> NoReturn:
    raise error


def _as_input(number: int, value: Any) -> InferInput:
    if isinstance(value, InferInput):
        return value
    if not isinstance(value, str | os.PathLike):
        return _InMemory(str(number), Path(str(number)), value=value)
    path = Path(value).expanduser()
    if not path.exists():
        raise UserError(f"There is no file {path.absolute()} to predict on.")
    return InferInput(path.name, path)


def _require_own_names(items: Sequence[InferInput]) -> None:
    for key, times in Counter(item.key for item in items).most_common(1):
        if times > 1:
            raise UserError(
                f"{times} inputs are named '{key}', and their output files would replace each other. Pass the folder "
                "that holds them all, or give each its own output_dir."
            )


def _pretrained_model(task: Task) -> nn.Module:
    seed_host(derive_seed(task.config.seed, "data"))
    task.facts = json.loads(json.dumps(jsonable(task.pretrained_facts())))

    def build(seed: int) -> tuple[nn.Module, bool]:
        seed_host(seed)
        before, model = torch.get_rng_state(), task.build_model()
        has_drawn = not torch.equal(before, torch.get_rng_state())
        task.init_weights(model)
        return model, has_drawn

    model, has_drawn = build(derive_seed(task.config.seed, "init"))
    if has_drawn and not overrides(task, "init_weights") and _identity(model, {}) != _identity(build(0)[0], {}):
        raise UserError(
            f"{type(task).__name__} uses no checkpoint, and its model has random weights, so its results would mean "
            "nothing. Load the pretrained ones in init_weights(), or have needs_checkpoint() return True."
        )
    return model


def _identity(model: nn.Module, facts: Mapping[str, Any]) -> str:
    tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    return digest(json.dumps(facts, sort_keys=True), tensors_digest(tensors))


@generators_kept(torch.device("cpu"))
def load(
    checkpoint: str | Path,
    overrides: Sequence[str] = (),
    *,
    config: ConfigSource | None = None,
    task: Task | None = None,
    device: str | torch.device | None = None,
    accept_changes: bool = False,
) -> Predictor:
    """Load a checkpoint folder, a run folder (its best checkpoint, else its latest), a Hub repository, or a preset or
    config file: its pretrained models if it needs no checkpoint, else its default run folder.

    A task that is not built in or registered needs its `config` or the `task` itself.
    """
    place = torch.device(device) if device else default_device()
    path = Path(checkpoint).expanduser()
    is_config = path.suffix in (".yaml", ".yml") and path.is_file() and not (path.parent / MANIFEST).exists()
    if is_config or (not path.exists() and str(checkpoint) in find_presets()):
        config, settings = config or checkpoint, load_config(checkpoint, overrides, task)
        checkpoint = Path("outputs", settings.name)
        bound = bind_task(settings, task, checkpoint, place)
        if not bound.needs_checkpoint():
            return Predictor(bound, None)

    def predictor_of(found: Checkpoint) -> Predictor:
        stored = config_to_use(launch_of(config, overrides, task), found, "infer", accept_changes)
        return Predictor(bind_task(stored, task, run_dir_of(found, stored), place), found)

    return read_checkpoint(checkpoint, None, predictor_of)
