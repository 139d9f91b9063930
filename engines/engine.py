"""The Engine: train, evaluate and infer with one Task, on any number of processes."""

import re
import time
from collections.abc import MutableMapping, Sequence
from contextlib import ExitStack, closing
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from engines.config import Config
from engines.configuration.launch import ConfigSource, Launch
from engines.configuration.presets import DEFAULT_PRESET
from engines.configuration.task_lookup import import_task_class
from engines.errors import UserError
from engines.evaluate.evaluator import Evaluator, Results, chosen_sets
from engines.evaluate.same_split import require_same_split
from engines.infer.folder_job import FolderInference, Line
from engines.infer.inputs import default_output_dir
from engines.infer.predictor import Predictor, bind_task, forward_size, run_dir_of
from engines.infer.source_code import code_digest
from engines.report.tables import console_tables, headline
from engines.report.trackers import check_trackers
from engines.runtime.ranks import Ranks, shared
from engines.runtime.run_log import log
from engines.runtime.seeding import use_deterministic_kernels
from engines.runtime.signals import StopRequest
from engines.runtime.storage import locked
from engines.saving.changes import config_to_resume, config_to_use, launch_of
from engines.saving.checkpoints import CHECKPOINTS, Checkpoint, by_step
from engines.saving.locating import (
    ATTEMPTS,
    find_checkpoint,
    pruned_too_fast,
    read_checkpoint,
    require_utf8,
)
from engines.saving.mirror import Mirror
from engines.saving.run_folder import RunFolder, is_run
from engines.task import Task
from engines.train.loop import Training, TrainResult
from engines.train.setup import set_up

Mode = Literal["train", "eval", "infer"]


class Engine:
    """The keyword arguments are the command line's flags; `docs/command_line.md` describes them.

    `config` is a preset name, a YAML file, a mapping or a Config. Without one, the run folder's or checkpoint's own is
    used, or else the default preset. A `task` object stands in for the config's `task_class`. With `single_process`,
    the engine works alone on the calling rank, for a job inside another job's `prepare_data`.
    """

    def __init__(
        self,
        config: ConfigSource | None = None,
        mode: Mode = "train",
        *,
        task: Task | None = None,
        overrides: Sequence[str] = (),
        run_dir: str | Path | None = None,
        checkpoint: str | Path | None = None,
        input_dir: str | Path | None = None,
        output_dir: str | Path | None = None,
        restart: bool = False,
        accept_changes: bool = False,
        overwrite: bool = False,
        single_process: bool = False,
    ) -> None:
        if mode not in ("train", "eval", "infer"):
            raise UserError(f"The mode is {mode!r}; choose train, eval or infer.")
        if mode == "train" and checkpoint not in (None, "latest"):
            raise UserError(
                "Training always resumes the run's latest checkpoint. To branch from another, pass a new --run_dir "
                f"and train.init_from={checkpoint}."
            )
        for flag, value in {"run_dir": run_dir, "input_dir": input_dir, "output_dir": output_dir}.items():
            if re.match(r"\w[\w+.-]+::?/", str(value)):
                raise UserError(
                    f"--{flag} is the address {value}, but must be a local folder. To keep a run in a bucket, set "
                    "checkpoint.mirror to the address."
                )
        self._overwrite, self._started = overwrite, time.monotonic()
        self.mode, self._launch, self._overrides = mode, launch_of(config, overrides, task), overrides
        self._choice, self._restart, self._accept_changes = checkpoint, restart, accept_changes
        self._input_dir, self._output_dir, self._single_process = _path(input_dir), _path(output_dir), single_process
        self._checkpoint: Checkpoint | None = None
        self.config, self.run_dir = (self._configure_training if mode == "train" else self._configure_use)(
            _path(run_dir)
        )

    @property
    def eval_func_maps(self) -> MutableMapping[str, Any]:
        return (self._launch.task or import_task_class(self.config.task_class)).eval_func_maps

    def train(self) -> TrainResult:
        """Start the run, or resume it from its newest sound checkpoint. The loop is `Training._loop`."""
        ranks, task = self._start_training()
        folder = RunFolder(self.run_dir, self._overwrite)
        with ExitStack() as stack:
            address = self.config.checkpoint.mirror
            if address and self._restart:
                ranks.on_main(lambda: Mirror(address, self.run_dir).require_empty())
            ranks.on_main(partial(folder.hold, stack, self._restart))
            mirror = ranks.everywhere(lambda: Mirror(address, self.run_dir) if address and ranks.is_main else None)
            if ranks.on_main(lambda: mirror and mirror.restore()):  # its stored config lies under this launch's
                self.config = config_to_resume(self._launch, self.run_dir)
                task = bind_task(self.config, task, self.run_dir, ranks.device)
            checkpoint = ranks.on_main(folder.checkpoint_to_resume)
            self._restart, self._checkpoint = False, None
            setup = set_up(task, ranks, checkpoint, self._accept_changes)
            self.model = setup.prepared.model
            return Training(task, setup, folder, mirror, ranks, stack, self._started).run()

    def dry_run(self) -> str:
        """Rehearse two steps, an evaluation batch, a save and a reload, and report the run's sizes and costs."""
        from engines.train.dry_run import dry_run

        ranks, task = self._start_training()
        report = dry_run(task, ranks)
        log.info(report)
        return report

    def eval(self) -> Results:
        """Score each evaluation set, and return what its `metrics.json` holds."""
        ranks, task = self.start()
        predictor = self._load(ranks, task)
        output_dir = self._output_dir or self.run_dir / "eval"
        batch_size = forward_size(self.config, self._checkpoint, ranks.count)
        with ExitStack() as stack:
            if not (sets := chosen_sets(task, ranks, in_training=False)):
                raise UserError("There is no evaluation set. Check eval.sets and the task's data settings.")
            if self._checkpoint and not self._accept_changes:
                ranks.on_main(partial(require_same_split, task, self._checkpoint, sets))
            evaluator = stack.enter_context(closing(Evaluator(task, sets, ranks, batch_size)))
            ranks.on_main(partial(stack.enter_context, locked(output_dir, "evaluating into")))
            results = evaluator.run(predictor.forward, output_dir, stack.enter_context(StopRequest()))
        for name, metrics in results.items():
            log.info(
                "\n".join([*console_tables(metrics), f"{name}: {headline(metrics)}", f"Written to {output_dir / name}"])
            )
        return results

    def infer(self, input_dir: str | Path | None = None) -> list[Line]:
        """Process a tree or a file, and return the lines of `predictions.jsonl`. A failed input's has an `error`."""
        source = _path(input_dir) or self._input_dir
        if source is None or not source.exists():
            problem = f"there is no {source.absolute()}" if source else "none was given"
            raise UserError(f"Inference needs --input_dir, a folder of inputs or one file, but {problem}.")
        ranks, task = self.start()
        predictor = self._load(ranks, task)
        output_dir = self._output_dir or ranks.on_main(
            partial(default_output_dir, self.run_dir, source, self._overwrite)
        )
        identities = [predictor.identity, predictor.forward.precision, code_digest(task)]
        identities += ranks.main_first(task.prepare_inference)
        return FolderInference(task, predictor.forward, identities, ranks, output_dir, predictor.batch_size).run(source)

    def _configure_training(self, run_dir: Path | None) -> tuple[Config, Path]:
        launch, folder = self._launch, run_dir or self._default_run_dir()
        resumes = not self._restart and by_step(folder / CHECKPOINTS)
        if is_run(folder) and (resumes or (run_dir and launch.source is None)):
            return config_to_resume(launch, folder), folder
        if launch.source is None and not launch.task:
            launch = Launch(DEFAULT_PRESET, self._overrides)
        return launch.config(), folder

    def _configure_use(self, run_dir: Path | None) -> tuple[Config, Path]:
        launch, folder = self._launch, run_dir or self._default_run_dir()
        if launch.source is not None or (launch.task and not self._choice and not (folder / CHECKPOINTS).is_dir()):
            config = launch.config()
            if not bind_task(config, copy(launch.task), folder, torch.device("cpu")).needs_checkpoint():
                if self._choice:
                    raise UserError(f"These settings use no checkpoint. Leave out --checkpoint {self._choice}.")
                return config, folder
        self._checkpoint, config = read_checkpoint(
            self._choice, folder, lambda found: (found, config_to_use(launch, found, self.mode, self._accept_changes))
        )
        is_named = self._choice not in (None, "best", "latest")
        return config, run_dir or (run_dir_of(self._checkpoint, config) if is_named else folder)

    def _default_run_dir(self) -> Path:
        launch = self._launch
        is_bare = launch.source is None and not launch.task
        return Path("outputs", (Launch(DEFAULT_PRESET, self._overrides) if is_bare else launch).name)

    def start(self, **accelerator_options: Any) -> tuple[Ranks, Task]:
        """Join the other processes and create the task. Each mode begins with this, and so do the commands."""
        config = self.config
        if config.deterministic:
            use_deterministic_kernels()
        ranks = Ranks(self._single_process, **accelerator_options)
        self.accelerator = ranks.accelerator
        self.task = bind_task(config, self._launch.task, self.run_dir, ranks.device)
        self.task.overwrite = self._overwrite
        return ranks, self.task

    def _start_training(self) -> tuple[Ranks, Task]:
        config = self.config
        require_utf8(self.run_dir / "logs" / config.name)
        check_trackers(config.log.trackers)
        return self.start(
            log_with=config.log.trackers or None,
            project_dir=self.run_dir / "logs",
        )

    def _load(self, ranks: Ranks, task: Task) -> Predictor:
        if self._checkpoint or task.needs_checkpoint():
            predictor = self._load_checkpoint(ranks, task)
        else:
            predictor = ranks.main_first(partial(Predictor, task, None))
        self.model = predictor.model
        return predictor

    def _load_checkpoint(self, ranks: Ranks, task: Task) -> Predictor:
        """The main rank's choice holds, since a live run publishes and prunes while the ranks are starting."""

        def choose() -> Checkpoint:
            earlier = self._checkpoint
            return earlier if earlier and earlier.folder.exists() else find_checkpoint(self._choice, self.run_dir)

        for _ in range(ATTEMPTS):
            self._checkpoint = found = ranks.on_main(choose)
            try:
                predictor = ranks.main_first(partial(Predictor, task, found))
            except Exception:
                if ranks.on_main(found.folder.exists):
                    raise
            else:
                log.info(f"Using {found.weights_file}")
                return predictor
        raise shared(pruned_too_fast(self.run_dir))


def _path(value: str | Path | None) -> Path | None:
    return None if value is None else Path(value).expanduser()
