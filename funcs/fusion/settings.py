"""The `task:` section of the fusion presets."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Gt, Interval

from data.fusion.batch_files import CUE_NAMES
from data.fusion.options import Byte, Positive, PrepareOptions


@dataclass
class TransformerSettings:
    width: Positive = 32
    layers: Positive = 2
    heads: Positive = 4
    feed_forward: Positive = 64

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"task.transformer.width is {self.width}; set it to a multiple of the {self.heads} heads.")


@dataclass
class InferenceSettings:
    format: Literal["laz", "las"] = "laz"
    overwrite_classification: bool = False
    class_codes: list[Byte] = field(default_factory=list)  # the `classification` of each class; unset: its index
    source: str | None = None  # the cloud that batch files came from, or a folder holding it, if it has moved

    def __post_init__(self) -> None:
        if self.class_codes and not self.overwrite_classification:
            raise ValueError("task.inference.class_codes needs task.inference.overwrite_classification=true; set it.")


@dataclass
class DemoSettings:
    """The synthetic benchmark. Its scenes and its 2D network follow the run's seed."""

    degraded: bool = True  # blur, exposure and noise
    segmenter_scenes: Positive = 60
    train_scenes: Positive = 14
    val_scenes: Positive = 4
    test_scenes: Positive = 10
    photos: Positive = 14
    points: Positive = 30_000
    segmenter_overrides: list[str] = field(default_factory=list)  # on top of the preset fusion/demo_segmenter


@dataclass
class FusionSettings:
    root: str | None = None  # batch files in train/, val/ and test/; or scenes, which are then prepared first
    split_roots: dict[str, str] = field(default_factory=dict)  # split -> its folder of batch files
    class_names: list[str] = field(default_factory=list)  # unset: those in the batch files, else numbers
    ignore_labels: list[int] = field(default_factory=list)  # treated as 255, which is always ignored
    loss_power: Annotated[float, Gt(0)] = 3.0  # sharpens the blend in the loss; 1 is DeepChoice's
    class_balance: Annotated[float, Interval(ge=0, le=1)] = 0.25  # a point weighs its class's frequency ** -this
    train_limit_files: Positive | None = None
    randomize_train_limit_each_epoch: bool = False

    rule: Literal["learned", "mean", "log_mean", "vote"] = "learned"
    model: Literal["transformer", "mlp"] = "transformer"
    transformer: TransformerSettings = field(default_factory=TransformerSettings)
    mlp_sizes: list[Positive] = field(default_factory=lambda: [256, 256, 128, 128, 64])
    max_views: Positive = 8
    cues: list[str] = field(default_factory=lambda: list(CUE_NAMES))
    file_cues: list[str] = field(default_factory=lambda: list(CUE_NAMES))  # for files without `feature_names`
    use_logit_features: bool = True
    use_argmax_feature: bool = False

    prepare: PrepareOptions = field(default_factory=PrepareOptions)
    inference: InferenceSettings = field(default_factory=InferenceSettings)
    demo: DemoSettings | None = None

    def __post_init__(self) -> None:
        if unknown := self.split_roots.keys() - {"train", "val", "test"}:
            raise ValueError(f"task.split_roots.{min(unknown)} is not a split; use train, val or test.")
        if not (self.cues or self.use_logit_features or self.use_argmax_feature):
            raise ValueError("task.cues is empty and the score features are off; the network needs some input.")
        if self.randomize_train_limit_each_epoch and not self.train_limit_files:
            raise ValueError("task.randomize_train_limit_each_epoch needs task.train_limit_files; set it.")
        if len(set(self.class_names)) != len(self.class_names):
            raise ValueError("task.class_names repeats a name; give each class its own.")
        groups = self.prepare.label_ids
        if groups and self.class_names and len(groups) != len(self.class_names):
            raise ValueError(f"task.prepare.label_ids has {len(groups)} lists; give one for each of task.class_names.")
