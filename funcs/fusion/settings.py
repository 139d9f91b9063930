"""The `task:` section of the fusion presets."""

import math
from dataclasses import dataclass, field
from typing import Literal

from data.fusion.batch_files import CUE_NAMES
from data.fusion.options import PrepareOptions


def _require_positive(section: str, settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        if value is not None and value < 1:
            raise ValueError(f"{section}.{key} is {value}; set it to 1 or more.")


@dataclass
class TransformerSettings:
    width: int = 32
    layers: int = 2
    heads: int = 4
    feed_forward: int = 64

    def __post_init__(self) -> None:
        _require_positive("task.transformer", self, "width", "layers", "heads", "feed_forward")
        if self.width % self.heads:
            raise ValueError(f"task.transformer.width is {self.width}; set it to a multiple of the {self.heads} heads.")


@dataclass
class ExportSettings:
    format: Literal["laz", "las"] = "laz"
    overwrite_classification: bool = False
    class_codes: list[int] = field(default_factory=list)  # the `classification` of each class; unset: its index
    source: str | None = None  # the cloud that batch files came from, or a folder holding it, if it has moved

    def __post_init__(self) -> None:
        if not all(0 <= code <= 255 for code in self.class_codes):
            raise ValueError(f"task.inference.class_codes is {self.class_codes}; LAS holds codes from 0 to 255.")


@dataclass
class DemoSettings:
    """The synthetic benchmark. Its scenes and its 2D network follow the run's seed."""

    degraded: bool = True  # blur, exposure and noise
    segmenter_scenes: int = 60
    train_scenes: int = 14
    val_scenes: int = 4
    test_scenes: int = 10
    photos: int = 14
    points: int = 30_000
    segmenter_overrides: list[str] = field(default_factory=list)  # on top of the preset fusion/demo_segmenter

    def __post_init__(self) -> None:
        counts = ("segmenter_scenes", "train_scenes", "val_scenes", "test_scenes", "photos", "points")
        _require_positive("task.demo", self, *counts)


@dataclass
class FusionSettings:
    root: str | None = None  # batch files in train/, val/ and test/; or scenes, which are then prepared first
    split_roots: dict[str, str] = field(default_factory=dict)  # split -> its folder of batch files
    class_names: list[str] = field(default_factory=list)  # unset: those in the batch files, else numbers
    ignore_labels: list[int] = field(default_factory=list)  # treated as 255, which is always ignored
    loss_power: float = 1.0  # sharpens the blend in the loss; 1 is DeepChoice's
    class_balance: float = 0.0  # a point weighs its class's frequency to the minus this
    train_limit_files: int | None = None
    randomize_train_limit_each_epoch: bool = False

    rule: Literal["learned", "mean", "log_mean", "vote"] = "learned"
    model: Literal["transformer", "mlp"] = "transformer"
    transformer: TransformerSettings = field(default_factory=TransformerSettings)
    mlp_sizes: list[int] = field(default_factory=lambda: [256, 256, 128, 128, 64])
    max_views: int = 8
    cues: list[str] = field(default_factory=lambda: list(CUE_NAMES))
    file_cues: list[str] = field(default_factory=lambda: list(CUE_NAMES))  # for files without `feature_names`
    use_logit_features: bool = True
    use_argmax_feature: bool = False

    prepare: PrepareOptions = field(default_factory=PrepareOptions)
    inference: ExportSettings = field(default_factory=ExportSettings)
    demo: DemoSettings | None = None

    def __post_init__(self) -> None:
        _require_positive("task", self, "max_views", "train_limit_files")
        if not 0 < self.loss_power < math.inf:
            raise ValueError(f"task.loss_power is {self.loss_power}; set it above 0, such as 1 or 3.")
        if not 0 <= self.class_balance <= 1:
            raise ValueError(f"task.class_balance is {self.class_balance}; set it from 0 (points) to 1 (classes).")
        if unknown := self.split_roots.keys() - {"train", "val", "test"}:
            raise ValueError(f"task.split_roots.{min(unknown)} is not a split; use train, val or test.")
        if not (self.cues or self.use_logit_features or self.use_argmax_feature):
            raise ValueError("task.cues is empty and the score features are off; the network needs some input.")
        if self.randomize_train_limit_each_epoch and not self.train_limit_files:
            raise ValueError("task.randomize_train_limit_each_epoch needs task.train_limit_files; set it.")
        if min(self.mlp_sizes, default=1) < 1:
            raise ValueError(f"task.mlp_sizes is {self.mlp_sizes}; set each size to 1 or more.")
        if len(set(self.class_names)) != len(self.class_names):
            raise ValueError("task.class_names repeats a name; give each class its own.")
        groups = self.prepare.label_ids
        if groups and self.class_names and len(groups) != len(self.class_names):
            raise ValueError(f"task.prepare.label_ids has {len(groups)} lists; give one for each of task.class_names.")
