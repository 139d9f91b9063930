"""The typed config. `docs/config.md` describes each key; a Task owns the `task:` section."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Interval, Len

from engines.errors import UserError

FORMAT_VERSION = 2  # of checkpoints and stored configs

_USUAL_MODES = {
    "min": r"(loss|err|error|[nr]*mse|rmsle|mae|mape|smape|l1|l2|nll|ce|bce|kld?|entropy|perplexity|ppl|bpc|bpd|bpb|wer"
    r"|cer|eer|ece|brier|fid|kid|lpips|dist|distance|chamfer|hausdorff|hd|assd|tre|epe|absrel|\w*mpjpe|nmje|nmve|[mp]ve"
    r"|jitter)\d*",
    "max": r"(acc|accuracy|top|[mb]?iou|jaccard|dice|dsc|nsd|m?f1|fscore|precision|recall|sensitivity|specificity"
    r"|m?ap|ar|auc|auroc|auprc|pck|oks|pq|psnr|ssim|ncc|bleu|rougel?|meteor|r2|mcc|kappa|pearsonr?|spearmanr?"
    r"|correlation|ndcg|mrr|reward|hits)\d*",
}


DEFAULT_DECAY = {"adamw": 0.01, "adam": 0.0, "sgd": 0.0}  # torch's


def modes_named_in(metric: str | None) -> list[str]:
    """For each word of a metric's name that has a usual direction, that direction. None at all for a negated one."""
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", (metric or "").rpartition("/")[2]).lower()
    words = re.findall(r"[a-z0-9]+", name)
    modes = [mode for word in words for mode, pattern in _USUAL_MODES.items() if re.fullmatch(pattern, word)]
    is_negated = {"neg", "negative", "minus"} & set(words)
    return [] if is_negated else ["min"] if words[-1:] in (["loss"], ["error"], ["err"]) else modes


def usual_mode(metric: str | None) -> Any:
    """What a metric's name says: min for `dice_loss`, max for `dice`, None for `quality` and `l1_accuracy`."""
    modes = set(modes_named_in(metric))
    return modes.pop() if len(modes) == 1 else None


Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Amount = Annotated[float, Ge(0)]
Fraction = Annotated[float, Interval(ge=0, lt=1)]


@dataclass
class TrainConfig:
    epochs: Count = 1
    max_steps: Count | None = None  # wins over epochs
    steps_per_epoch: Count | None = None  # unset: one pass over the first stream
    batch_size: Count = 32  # global, per update
    # Per forward. "auto": the largest that fits. Unset: batch_size over the process count. Both as at the run's start.
    micro_batch_size: int | str | None = None
    num_workers: Whole | None = None  # unset: a few on a GPU, and at least cpu_workers
    cpu_workers: Whole = 0
    prefetch: Count = 2  # micro-batches queued per worker
    clip_norm: Annotated[float, Gt(0)] | None = None
    ema_decay: Fraction | None = None
    init_from: str | None = None  # weights for a new run; ignored when resuming
    init_strict: bool = True
    compile: bool = False
    compile_options: dict[str, Any] = field(default_factory=dict)  # torch.compile's keywords, such as backend
    activation_checkpointing: list[str] = field(default_factory=list)  # module class names or name patterns
    tf32: bool = True  # for the matrix products of training steps on CUDA
    cudnn_benchmark: bool = True  # in training steps, unless deterministic
    sync_batch_norm: bool = False
    sharded: bool = False
    shard_modules: list[str] = field(default_factory=list)  # class names that become FSDP2 units, or "auto"
    reshard_after_forward: bool = True
    max_minutes: Amount | None = None  # wall-clock budget of one launch
    max_skipped_updates: Whole = 5  # non-finite updates tolerated per epoch
    max_skipped_samples: Whole = 0  # distinct unreadable samples tolerated per run

    def __post_init__(self) -> None:
        size = self.micro_batch_size
        if size not in (None, "auto") and not (str(size).isdecimal() and int(str(size))):
            raise UserError(f"train.micro_batch_size is {size}; set it to 1 or more, or to auto.")
        self.micro_batch_size = size if size is None or size == "auto" else int(size)


@dataclass
class OptimizerConfig:
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: Amount = 1e-3
    lr_per_sample: bool = False  # multiply every rate by train.batch_size
    lr_by_name: dict[str, Amount] = field(default_factory=dict)  # parameter name prefix or pattern; first match wins
    frozen: list[str] = field(default_factory=list)  # parameter name prefixes or patterns
    weight_decay: Amount | None = None  # unset: torch's for this optimizer
    decay_norms_and_biases: bool = True
    betas: Annotated[list[Fraction], Len(2, 2)] = field(default_factory=lambda: [0.9, 0.999])
    eps: Amount = 1e-8
    momentum: Fraction = 0.9
    nesterov: bool = True

    def __post_init__(self) -> None:
        self.weight_decay = DEFAULT_DECAY[self.name] if self.weight_decay is None else self.weight_decay


@dataclass
class ScheduleConfig:
    name: Literal["cosine", "linear", "polynomial", "multistep", "one_cycle", "constant"] = "cosine"
    warmup_steps: Whole = 0
    warmup_epochs: Amount = 0
    warmup_fraction: Fraction = 0  # of the whole run
    min_factor: Fraction = 0  # the factor is min_factor + (1 - min_factor) * schedule
    power: Amount = 0.9  # polynomial
    milestones: list[int] = field(default_factory=list)  # multistep, in epochs
    gamma: Amount = 0.1  # multistep
    start_divisor: Annotated[float, Ge(1)] = 25  # one_cycle starts at peak / start_divisor ...
    end_divisor: Annotated[float, Ge(1)] = 100  # ... and ends at start / end_divisor

    def __post_init__(self) -> None:
        if sum(map(bool, (self.warmup_steps, self.warmup_epochs, self.warmup_fraction))) > 1:
            raise UserError(
                "Only one of schedule.warmup_steps, schedule.warmup_epochs and schedule.warmup_fraction can be used "
                f"(they are {self.warmup_steps}, {self.warmup_epochs}, {self.warmup_fraction}); set the others to 0."
            )


@dataclass
class CheckpointConfig:
    every_steps: Count | None = None
    every_epochs: Count | None = 1
    every_minutes: Amount | None = 15  # whatever the cadence above
    keep: Count = 3  # the newest; the best is kept as well
    share_frozen: bool = False  # write frozen weights once for the run, not in every checkpoint
    mirror: str | None = None  # an fsspec address that gets a copy of each checkpoint, and can give the run back
    best_metric: str | None = None  # "set/metric", or "metric" of the first evaluation set
    best_mode: Literal["max", "min"] | None = None  # unset: by the metric's name

    def __post_init__(self) -> None:
        if re.search(r"://[^/@]*:[^/@]+@", self.mirror or ""):
            raise UserError("checkpoint.mirror holds a password, which would be stored. Give it in fsspec's config.")
        if self.best_metric and not (self.best_mode or usual_mode(self.best_metric)):
            raise UserError(
                f"checkpoint.best_metric is '{self.best_metric}', whose name does not say whether more is better. "
                "Set checkpoint.best_mode to max or min."
            )

    @property
    def mode(self) -> Literal["max", "min"]:
        return self.best_mode or usual_mode(self.best_metric) or "max"


@dataclass
class EvalConfig:
    every_steps: Count | None = None
    every_epochs: Count | None = 1
    first_epoch: Whole = 0  # 0-based
    sets: list[str] | None = None  # unset: all of the task's
    batch_size: Count | None = None  # per forward; unset: the training micro-batch
    max_samples: Count | None = None
    num_workers: Whole | None = None  # unset: train.num_workers
    distributed: bool = True
    patience: Count | None = None  # stop after this many evaluations without a new best
    min_improvement: Amount = 0  # what `patience` takes for a new best


@dataclass
class InferConfig:
    distributed: bool = True
    num_workers: Whole | None = None  # unset: train.num_workers for batches on an accelerator, else 0
    batch_size: Count | None = None  # per `Task.infer_batch`; unset: the larger of training's and evaluation's forward


@dataclass
class LogConfig:
    every_steps: Count = 20
    trackers: list[str] = field(default_factory=lambda: ["tensorboard"])
    histograms: bool = False


@dataclass
class Private:
    """See `configuration/privacy.py`."""

    template: str = ""  # JSON
    check: str = ""


@dataclass
class Record:
    """Kept by the engine, in stored configs."""

    format_version: int = FORMAT_VERSION
    # Each key that a command line has set -> a digest of what the files said of it then. Until they say otherwise, the
    # command line's value holds.
    overridden: dict[str, str] = field(default_factory=dict)
    chosen: list[str] = field(default_factory=list)  # the keys that the launch's own files and overrides set
    private: dict[str, Private] = field(default_factory=dict)


@dataclass
class Config:
    task_class: str | None = None  # dotted path; unset when a Task object is passed from Python
    name: str = "run"  # the default run folder is outputs/<name>; a preset or file gives its own name
    seed: int = 0
    deterministic: bool = False
    precision: Literal["no", "bf16", "fp16", "auto"] | None = None  # auto: bf16 on a GPU that has it, else no
    task: Any = None  # an instance of the Task's `Settings`
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    infer: InferConfig = field(default_factory=InferConfig)
    log: LogConfig = field(default_factory=LogConfig)
    record: Record = field(default_factory=Record)

    def __post_init__(self) -> None:
        if self.eval.min_improvement and not self.eval.patience:
            raise UserError("eval.min_improvement has no effect without eval.patience. Set that too.")
        if self.eval.patience and not self.checkpoint.best_metric:
            raise UserError("eval.patience needs a metric to watch: set checkpoint.best_metric.")
