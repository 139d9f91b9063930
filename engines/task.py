"""The Task: everything the engine needs to know about one problem. `docs/tasks.md` walks through an example."""

import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, default_collate
from typing_extensions import TypeVar

from engines.config import Config
from engines.errors import UserError
from engines.eval_func import EvalFuncLike
from engines.files import Written, walk
from engines.held_out import Draw, HeldOut, draw_share
from engines.hooks import Run, Scheduled
from engines.infer_io import InferInput, Outputs
from engines.objective import Losses, Objective, Step
from engines.optimizers import default_optimizer, parameter_groups
from engines.streams import Collate, Stream

FuncT = TypeVar("FuncT", bound=EvalFuncLike)
SettingsT = TypeVar("SettingsT", default=Any)


@dataclass(frozen=True)
class EvalSet:
    dataset: Any  # with __len__ and __getitem__
    collate: Collate = default_collate
    kind: str | None = None  # the key in `eval_func_maps`, when the set's own name is not one
    in_training: bool = True  # off for a test set, which then waits for eval mode (or for `eval.sets` to name it)


@dataclass
class NoSettings:
    pass


class Task(Generic[SettingsT]):
    """Subclass this. `build_model`, `streams` and `loss` are enough to train; the rest have defaults.

    Write `class Mine(Task[MySettings])`, and a type checker knows `self.settings`.

    The constructor must be cheap and read no data. The engine then sets `config`, `run_dir` and `device`, and on a new
    run calls `prepare_data`, `derive_facts`, `streams`, `eval_sets`, `build_model` and `init_weights`. When resuming,
    evaluating or inferring, `facts` come from the checkpoint, and eval and infer never ask for the streams. Methods
    that read data run on the main process first, so they may download and cache.
    """

    # The dataclass of the `task:` section. Declare ranges on its fields, as in `Annotated[int, Ge(1)]`. A ValueError
    # from its __post_init__ is reported as the user's mistake.
    Settings: ClassVar[type] = NoSettings
    # Evaluation set name or kind -> eval func. A subclass's entries add to those of its bases.
    eval_func_maps: ClassVar[MutableMapping[str, EvalFuncLike]] = {}
    # Keys or sections of `task:` that may change on resume, because they do not alter training.
    harmless_keys: ClassVar[Sequence[str]] = ("root",)
    # Further keys or sections that eval and infer may change: they say what to score or write, and leave the model and
    # its preprocessing as they were trained.
    inference_keys: ClassVar[Sequence[str]] = ("inference",)
    # Lower-case endings of the files that inference reads.
    input_suffixes: ClassVar[Sequence[str]] = ()

    settings: SettingsT
    config: Config
    run_dir: Path
    device: torch.device
    num_workers = 0  # train.num_workers, or what stands for it on this device
    bound_settings: tuple[Any, Any] | None = None  # the engine's note of the settings before and after its launch
    overwrite = False  # --overwrite

    def __init__(self, settings: SettingsT | None = None) -> None:
        self.settings = self.Settings() if settings is None else settings
        self.was_given_settings = settings is not None
        self.facts: dict[str, Any] = {}
        self.held_out = HeldOut({})

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A view, so that a func registered on a base later on reaches this class too.
        own, *inherited = (vars(ancestor).get("eval_func_maps", {}) for ancestor in cls.__mro__)
        cls.eval_func_maps = ChainMap(dict(own), *(getattr(entries, "maps", [entries])[0] for entries in inherited))

    # Data

    def prepare_data(self) -> None:
        """Write what training needs under `run_dir` (demo data, caches). Main process only, at each training launch."""

    def derive_facts(self) -> dict[str, Any]:
        """JSON values learnt from the training data that the model or inference needs: class names, normalisation.

        Runs once per run; the result is `self.facts` on every rank, and is stored in each checkpoint.
        """
        return {}

    def hold_out(
        self,
        names: Sequence[str],
        draw: Draw | float,
        *,
        groups: Sequence[Any] | None = None,
        files: Sequence[Path] | None = None,
        split: str = "val",
    ) -> tuple[list[int], list[int]]:
        """Call this to split samples: it gives the indices to train on, and those held out.

        The split is drawn once, and stored by name in each checkpoint, so a sample that is added later moves no other.
        Samples with the same entry in `groups` (a patient), or with identical `files`, stay on one side. `draw` is the
        share to hold out, or a function that chooses among indices, of which there is one for each such group.
        """
        choose = draw if callable(draw) else partial(draw_share, list(map(str, names)), draw)
        return self.held_out.split(split, names, choose, groups, files)

    def replacing(self, name: str, shared: bool = False) -> AbstractContextManager[Path]:
        """Call this to write the folder `name` under `run_dir`, in place of what an earlier launch wrote there.

        It is refused if that holds a changed file or, unless it is `shared` with the user, anyone else's.
        """
        return _new_folder(Written(self.run_dir, overwrite=self.overwrite).replacing(name, shared))

    def fill_caches(self, rank: int, ranks: int) -> None:
        """Compute this rank's share of what the datasets will read, such as frozen features, on `self.device`.

        Runs on every rank at each training launch, once `facts` are known. All wait for each other afterwards.
        """

    def streams(self) -> Mapping[str, Stream | DataLoader[Any]]:
        raise UserError(f"{type(self).__name__} cannot train: give it a streams() method.")

    def describe_data(self) -> str:
        """What was understood of the data: splits, classes, counts, and what was left out. Logged before training."""
        return ""

    def eval_sets(self) -> Mapping[str, EvalSet | DataLoader[Any]]:
        return {}

    # Model

    def build_model(self) -> nn.Module:
        """The network, from `settings` and `facts` alone: no training data and no download."""
        raise UserError(f"{type(self).__name__} has no model: give it a build_model() method.")

    def init_weights(self, model: Any) -> None:
        """Load pretrained parts. Called for a new run, unless `train.init_from` supplies every weight, and for eval and
        infer when there is no checkpoint to use.
        """

    def parameter_groups(self, model: Any) -> list[dict[str, Any]]:
        return parameter_groups(model, self.config)

    def optimizers(self, model: Any) -> Mapping[str, Optimizer]:
        """The config's schedule scales each group's initial rate, unless `schedulers` has one for that optimizer."""
        return {"main": default_optimizer(self.parameter_groups(model), model, self.config, self.device)}

    def schedulers(self, run: Run) -> Sequence[LRScheduler | Scheduled]:
        """torch schedulers for any of `run.optimizers`. The engine steps and checkpoints them."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        """State to checkpoint: tensors, arrays and JSON values, in dicts and lists. The main process's is kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, on every rank."""

    # Training

    def objectives(self) -> Sequence[Objective]:
        """The updates of a step, in order."""
        has_counts = type(self).counts is not Task.counts
        return [Objective("train", self.loss, self.counts if has_counts else None)]

    def loss(self, model: Any, batch: Any, step: Step) -> Losses:
        """The default objective's loss; see `Objective`."""
        raise UserError(f"{type(self).__name__} has no loss: give it a loss() or an objectives() method.")

    def counts(self, batch: Any) -> Mapping[str, float]:
        """The default objective's item counts; see `Objective`."""
        return {}

    # Hooks. The first three run on every rank, with the same seeds, and may change the model, its `requires_grad`
    # flags and modes, and the optimizers; checkpoints keep all that. Anything else belongs in `state_dict`.

    def before_step(self, model: Any, run: Run) -> None:
        """Before the step's first forward: the place to thaw or freeze."""

    def after_step(self, model: Any, run: Run) -> None:
        """After the step's last update, and before the weights are averaged: the place to move a teacher."""

    def after_evaluation(self, model: Any, run: Run, scores: Mapping[str, float | None]) -> None:
        """`scores` are keyed "set/metric". The step's checkpoint is older than this call, so a resume repeats it."""

    def after_save(self, checkpoint: Path) -> None:
        """On the main rank, once the folder is whole and before it can be pruned: the place to copy it elsewhere."""

    # Evaluation

    @classmethod
    def eval_func(cls, name: str) -> Callable[[FuncT], FuncT]:
        """Decorator that adds an eval func to the `eval_func_maps` of this class and its subclasses."""

        def register(func: FuncT) -> FuncT:
            cls.eval_func_maps[name] = func
            return func

        return register

    # Inference

    def prepare_inference(self) -> Sequence[str]:
        """Load what every input needs (an ensemble, a text encoder), so that a mistake in it is one error, not one
        per input. Return digests of whatever decides the results besides the checkpoint and settings, such as another
        model's `Predictor.identity`: earlier outputs are reused only while those are unchanged.
        """
        return ()

    def infer_inputs(self, folder: Path) -> Sequence[InferInput]:
        """What to process in `folder`: by default every file in the tree that ends in one of `input_suffixes`.

        Any file that no input reads is counted as passed over.
        """
        suffixes, start = self._suffixes(), len(str(folder / "_")) - 1
        names = ((str(path)[start:].replace(os.sep, "/"), path) for path in walk(folder))  # relative_to is slow
        return [InferInput(name, path) for name, path in names if name.lower().endswith(suffixes)]

    def file_inputs(self, path: Path) -> Sequence[InferInput]:
        """What to process when `--input_dir` names one file. Override it for a list, or a file with siblings."""
        return [InferInput(path.name, path)] if path.name.lower().endswith(self._suffixes()) else []

    def _suffixes(self) -> tuple[str, ...]:
        if not self.input_suffixes:
            raise UserError(f"{type(self).__name__} cannot infer: give it input_suffixes and an infer() method.")
        return tuple(self.input_suffixes)

    def read_input(self, item: InferInput) -> Any:
        """Read one input, possibly ahead of time in a loader worker. The result goes to `infer` as it is."""
        return item.path

    def convert_input(self, value: Any) -> Any:
        """What `read_input` would give, for an image, array or other object that is passed to `Predictor.predict`."""
        raise UserError(
            f"{type(self).__name__} predicts on files, and was given a {type(value).__name__}. Pass a path, or give "
            "the task a convert_input() method."
        )

    def infer(self, model: Any, loaded: Any, outputs: Outputs) -> Mapping[str, Any]:
        """Process one input: write files at `outputs.path(...)` and return JSON values for its line.

        Runs in eval mode, under `no_grad` and autocast, with the generators seeded from the input's name. An exception
        here or in `read_input` becomes the line's `error`, and an `engines.warn` one of its `warnings`.
        """
        if type(self).infer_batch is Task.infer_batch:
            raise UserError(f"{type(self).__name__} cannot infer: give it an infer() method.")
        return self.infer_batch(model, [loaded], [outputs])[0]

    def infer_batch(self, model: Any, loaded: Sequence[Any], outputs: Sequence[Outputs]) -> Sequence[Mapping[str, Any]]:
        """Override this instead of `infer` when inputs can share a forward: the values of up to `infer.batch_size`.

        A batch that fails, or draws from the global generators, is redone one input at a time.
        """
        return [self.infer(model, *pair) for pair in zip(loaded, outputs, strict=True)]

    def needs_checkpoint(self) -> bool:
        """False when these settings use no weights trained here. Eval and infer then call `pretrained_facts`,
        `build_model` and `init_weights`, and earlier outputs are reused only for the same facts and weights.
        """
        return True

    def pretrained_facts(self) -> dict[str, Any]:
        """The `facts` when there is no checkpoint, and so no training data: a pretrained model's classes, say."""
        return {}

    def describe(self) -> str:
        """A sentence or two on the model, loss and data, with credit, for the model card's methods paragraph."""
        return ""


@contextmanager
def _new_folder(staging: AbstractContextManager[Path]) -> Iterator[Path]:
    with staging as folder:
        folder.mkdir()
        yield folder


def overrides(task: Task, method: str) -> bool:
    """Whether the task, by its class or as an object, has its own form of this method."""
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)
