"""The typed config. `docs/config.md` describes each key; a Task owns the `task:` section."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from engines.errors import UserError

_USUAL_MODES = {
    "min": r"(loss|err|error|[nr]*mse|rmsle|mae|mape|smape|l1|l2|nll|ce|bce|kld?|entropy|perplexity|ppl|bpc|bpd|bpb|wer"
    r"|cer|eer|ece|brier|fid|kid|lpips|dist|distance|chamfer|hausdorff|hd|assd|tre|epe|absrel|\w*mpjpe|nmje|nmve|[mp]ve"
    r"|jitter)\d*",
    "max": r"(acc|accuracy|top|[mb]?iou|jaccard|dice|dsc|nsd|m?f1|fscore|precision|recall|sensitivity|specificity"
    r"|m?ap|ar|auc|auroc|auprc|pck|oks|pq|psnr|ssim|ncc|bleu|rougel?|meteor|r2|mcc|kappa|pearsonr?|spearmanr?"
    r"|correlation|ndcg|mrr|reward|hits)\d*",
}


def _require_at_least(minimum: float, section: str, settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        if value is not None and not minimum <= value < math.inf:
            raise UserError(f"{section}.{key} is {value}; set it to {minimum} or more.")


def _require_fraction(key: str, *values: float | None) -> None:
    for value in values:
        if value is not None and not 0 <= value < 1:
            raise UserError(f"{key} has the value {value}; set it to at least 0 and below 1.")


@dataclass
class TrainConfig:
    epochs: int = 1
    max_steps: int | None = None  # wins over epochs
    steps_per_epoch: int | None = None  # unset: one pass over the first stream
    batch_size: int = 32  # global, per update
    # Per forward. "auto": the largest that fits. Unset: batch_size over the process count. Both as at the run's start.
    micro_batch_size: int | str | None = None
    num_workers: int = 0
    prefetch: int = 2  # micro-batches queued per worker
    clip_norm: float | None = None
    ema_decay: float | None = None
    init_from: str | None = None  # weights for a new run; ignored when resuming
    init_strict: bool = True
    compile: bool = False
    activation_checkpointing: list[str] = field(default_factory=list)  # module class names or name patterns
    sync_batch_norm: bool = False
    sharded: bool = False
    shard_modules: list[str] = field(default_factory=list)  # class names that become FSDP2 units
    max_minutes: float | None = None  # wall-clock budget of one launch
    max_skipped_updates: int = 5  # non-finite updates tolerated per epoch
    max_skipped_samples: int = 0  # distinct unreadable samples tolerated per run

    def __post_init__(self) -> None:
        _require_at_least(1, "train", self, "epochs", "max_steps", "steps_per_epoch", "batch_size")
        _require_at_least(1, "train", self, "prefetch")
        size = self.micro_batch_size
        if size not in (None, "auto") and not (str(size).isdecimal() and int(str(size))):
            raise UserError(f"train.micro_batch_size is {size}; set it to 1 or more, or to auto.")
        self.micro_batch_size = size if size is None or size == "auto" else int(size)
        _require_at_least(0, "train", self, "num_workers", "max_minutes", "max_skipped_updates", "max_skipped_samples")
        _require_at_least(1e-12, "train", self, "clip_norm")
        _require_fraction("train.ema_decay", self.ema_decay)


@dataclass
class OptimizerConfig:
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float = 1e-3
    lr_per_sample: bool = False  # multiply every rate by train.batch_size
    lr_by_name: dict[str, float] = field(default_factory=dict)  # parameter name prefix or pattern; first match wins
    frozen: list[str] = field(default_factory=list)  # parameter name prefixes or patterns
    weight_decay: float = 0.01
    decay_norms_and_biases: bool = True
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    momentum: float = 0.9
    nesterov: bool = True

    def __post_init__(self) -> None:
        _require_at_least(0, "optimizer", self, "lr", "weight_decay", "eps")
        _require_fraction("optimizer.momentum", self.momentum)
        _require_fraction("optimizer.betas", *self.betas)
        if len(self.betas) != 2:
            raise UserError(f"optimizer.betas is {self.betas}; give two numbers, such as [0.9, 0.999].")
        if any(not rate >= 0 for rate in self.lr_by_name.values()):
            raise UserError(f"optimizer.lr_by_name is {self.lr_by_name}; set each rate to 0 or more.")


@dataclass
class ScheduleConfig:
    name: Literal["cosine", "linear", "polynomial", "multistep", "one_cycle", "constant"] = "cosine"
    warmup_steps: int = 0
    warmup_epochs: float = 0
    warmup_fraction: float = 0  # of the whole run
    min_factor: float = 0  # the factor is min_factor + (1 - min_factor) * schedule
    power: float = 0.9  # polynomial
    milestones: list[int] = field(default_factory=list)  # multistep, in epochs
    gamma: float = 0.1  # multistep
    start_divisor: float = 25  # one_cycle starts at peak / start_divisor ...
    end_divisor: float = 100  # ... and ends at start / end_divisor; the warm-up is its rise (30% when there is none)

    def __post_init__(self) -> None:
        _require_at_least(0, "schedule", self, "warmup_steps", "warmup_epochs", "power", "gamma")
        _require_at_least(1, "schedule", self, "start_divisor", "end_divisor")
        _require_fraction("schedule.warmup_fraction", self.warmup_fraction)
        _require_fraction("schedule.min_factor", self.min_factor)
        if sum(map(bool, (self.warmup_steps, self.warmup_epochs, self.warmup_fraction))) > 1:
            raise UserError(
                "Only one of schedule.warmup_steps, schedule.warmup_epochs and schedule.warmup_fraction can be used "
                f"(they are {self.warmup_steps}, {self.warmup_epochs}, {self.warmup_fraction}); set the others to 0."
            )


@dataclass
class CheckpointConfig:
    every_steps: int | None = None
    every_epochs: int | None = 1
    every_minutes: float | None = None
    keep: int = 3  # the newest; the best is kept as well
    share_frozen: bool = False  # write frozen weights once for the run, not in every checkpoint
    best_metric: str | None = None  # "set/metric", or "metric" of the first evaluation set
    best_mode: Literal["max", "min"] | None = None  # unset: by the metric's name

    def __post_init__(self) -> None:
        _require_at_least(1, "checkpoint", self, "every_steps", "every_epochs", "keep")
        _require_at_least(0, "checkpoint", self, "every_minutes")

    @property
    def usual_mode(self) -> Literal["max", "min"] | None:
        """What the name of `best_metric` suggests: min for `dice_loss`, max for `dice`, None for `quality`."""
        name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", (self.best_metric or "").rpartition("/")[2]).lower()
        words = re.findall(r"[a-z0-9]+", name)
        if {"neg", "negative", "minus"} & set(words):
            return None
        modes = [mode for word in words for mode, pattern in _USUAL_MODES.items() if re.fullmatch(pattern, word)]
        return "min" if "min" in modes else "max" if modes else None

    @property
    def mode(self) -> Literal["max", "min"]:
        return self.best_mode or self.usual_mode or "max"


@dataclass
class EvalConfig:
    every_steps: int | None = None
    every_epochs: int | None = 1
    first_epoch: int = 0  # 0-based
    sets: list[str] | None = None  # unset: all of the task's
    batch_size: int | None = None  # per forward; unset: the training micro-batch
    max_samples: int | None = None
    num_workers: int | None = None  # unset: train.num_workers
    distributed: bool = True
    patience: int | None = None  # stop after this many evaluations without a new best

    def __post_init__(self) -> None:
        _require_at_least(1, "eval", self, "every_steps", "every_epochs", "batch_size", "max_samples", "patience")
        _require_at_least(0, "eval", self, "first_epoch", "num_workers")


@dataclass
class InferConfig:
    distributed: bool = True
    num_workers: int | None = None  # unset: train.num_workers for batches on an accelerator, else 0
    batch_size: int | None = None  # per `Task.infer_batch`; unset: the larger of training's and evaluation's forward

    def __post_init__(self) -> None:
        _require_at_least(0, "infer", self, "num_workers")
        _require_at_least(1, "infer", self, "batch_size")


@dataclass
class LogConfig:
    every_steps: int = 20
    trackers: list[str] = field(default_factory=lambda: ["tensorboard"])
    histograms: bool = False

    def __post_init__(self) -> None:
        _require_at_least(1, "log", self, "every_steps")


@dataclass
class Origin:
    """Kept by the engine, to tell a later change of the preset from one that the user has made."""

    preset: str | None = None  # the built-in one that the config is, or is based on
    edited: list[str] = field(default_factory=list)  # keys that the user's files set on top of it


@dataclass
class Config:
    task_class: str | None = None  # dotted path; unset when a Task object is passed from Python
    name: str = "run"  # the default run folder is outputs/<name>; a preset or file gives its own name
    seed: int = 0
    deterministic: bool = False
    precision: Literal["no", "bf16", "fp16"] | None = None  # unset: the launcher's --mixed_precision
    task: Any = None  # an instance of the Task's `Settings`
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    infer: InferConfig = field(default_factory=InferConfig)
    log: LogConfig = field(default_factory=LogConfig)
    # Keys that were set on the command line. Eval and infer keep them when given the original config again.
    overridden: list[str] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)

    def __post_init__(self) -> None:
        if self.eval.patience and not self.checkpoint.best_metric:
            raise UserError("eval.patience needs a metric to watch: set checkpoint.best_metric.")
