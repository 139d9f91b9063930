"""Using a trained model from Python."""

import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from engines.config import Config
from engines.configuration.config_files import ConfigSource
from engines.configuration.task_lookup import import_task_class
from engines.errors import UserError
from engines.infer_io import InferInput, Outputs
from engines.runtime.forward import Forward
from engines.runtime.seeding import derive_seed, seed_host
from engines.saving.checkpoints import CONFIG, FACTS, Checkpoint
from engines.saving.locating import config_from, find_checkpoint
from engines.saving.weights import load_into
from engines.task import Task
from engines.use.inference import predict, read_input


def bind_task(config: Config, task: Task | None, run_dir: Path, device: torch.device) -> Task:
    task = task or import_task_class(config.task_class)(config.task)
    task.settings, task.config, task.run_dir, task.device = config.task, config, run_dir, device
    return task


def run_dir_of(checkpoint: Checkpoint, config: Config) -> Path:
    parent = checkpoint.folder.absolute().parent
    return parent.parent if parent.name == "ckpts" else Path("outputs", config.name)


class Predictor:
    """A task with its trained model, in eval mode on the task's device."""

    def __init__(self, task: Task, checkpoint: Checkpoint | None) -> None:
        self.task, self.config = task, task.config
        self.identity = checkpoint.identity if checkpoint else ""  # a digest of the weights and facts
        task.facts = checkpoint.read_json(FACTS) if checkpoint else {}
        seed_host(derive_seed(task.config.seed, "init"))
        self.model = task.build_model()
        if checkpoint:
            advice = "Use the settings it was trained with: leave out --config and any override that shapes the model."
            load_into(self.model, load_file(checkpoint.weights_file), checkpoint.folder, advice)
        self.forward = Forward(self.model, task.config.precision, task.device).to(task.device).eval()

    def predict(self, path: str | Path | InferInput, output_dir: str | Path | None = None) -> Any:
        """The prediction line for one file. Its output files are kept only when `output_dir` is given.

        For a folder, the list of lines of the inputs that the task finds in it, such as the pairs of a `pairs.csv`.
        """
        if not isinstance(path, InferInput):
            path = Path(path).expanduser()
            if path.is_dir():
                items = sorted(self.task.infer_inputs(path), key=lambda item: (item.name, item.tag))
                return [self.predict(item, output_dir) for item in items]
            if not path.exists():
                raise UserError(f"There is no file {path.absolute()} to predict on.")
            path = InferInput(path.name, path)
        with nullcontext(output_dir) if output_dir else tempfile.TemporaryDirectory() as folder:
            line = predict(self.task, self.forward, path, read_input(self.task, path), Outputs(Path(folder), path))
        return line if output_dir else line | {"outputs": {}}


def load(
    checkpoint: str | Path,
    overrides: Sequence[str] = (),
    *,
    config: ConfigSource | None = None,
    task: Task | None = None,
    device: str | torch.device | None = None,
) -> Predictor:
    """Load a checkpoint folder, a run folder (its best checkpoint, else its latest) or a Hub repository.

    A task that is not built in or registered needs its `config` or the `task` itself.
    """
    found = find_checkpoint(checkpoint, None)
    settings = config_from(found.folder / CONFIG, config, overrides, task)
    chosen = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return Predictor(bind_task(settings, task, run_dir_of(found, settings), torch.device(chosen)), found)
