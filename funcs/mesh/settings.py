"""The `task:` section of the mesh recipe. The defaults are the paper's, but for the open body and synthetic data."""

import math
from dataclasses import dataclass, field
from typing import Literal

from data.mesh.augmentation import Augmentation
from data.mesh.synthetic import Synthetic
from models.mesh.architecture import Architecture
from models.mesh.camera import ASSUMED_FOV, focal_length
from models.mesh.denoising import Denoising


def _require_non_negative(section: str, values: dict[str, float]) -> None:
    for key, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"task.{section}.{key} is {value}; set it to 0 or more.")


@dataclass
class LossWeights:
    confs: float = 4
    boxes: float = 2
    giou: float = 2
    poses: float = 5
    betas: float = 3
    j3ds: float = 8
    j2ds: float = 40
    depths: float = 0.5
    map_confs: float = 4
    map_scales: float = 4

    def __post_init__(self) -> None:
        _require_non_negative("loss", vars(self))


@dataclass
class MatchingCosts:
    confs: float = 1
    boxes: float = 1
    giou: float = 1
    j2ds: float = 20

    def __post_init__(self) -> None:
        _require_non_negative("matching", vars(self))


@dataclass
class Scoring:
    thresholds: list[float] = field(default_factory=lambda: [0.3, 0.5])  # scored beside task.threshold
    set_thresholds: dict[str, float] = field(default_factory=dict)  # set name -> its own task.threshold
    pictures: int = 4  # per set
    leaderboard: bool = False  # match and round as the published tables do, faults included

    def __post_init__(self) -> None:
        if not all(0 <= value <= 1 for value in (*self.thresholds, *self.set_thresholds.values())):
            raise ValueError("task.scoring.thresholds and task.scoring.set_thresholds must lie between 0 and 1.")
        _require_non_negative("scoring", {"pictures": self.pictures})


@dataclass
class VideoSettings:
    stride: int = 1  # every n-th frame is processed
    start: float = 0  # seconds
    end: float | None = None
    smoothing: float = 6  # movement faster than this many hertz is damped; 0 for none
    patience: float = 1.5  # seconds for which a hidden person keeps their id
    detect_every: float = 0.7  # seconds; in between, mesh/photo only follows the people whom it knows

    def __post_init__(self) -> None:
        _require_non_negative("inference.video", {key: value or 0 for key, value in vars(self).items()})
        if self.stride < 1:
            raise ValueError(f"task.inference.video.stride is {self.stride}; set it to 1 or more.")
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"task.inference.video.end is {self.end}; give a time after the start, {self.start} s.")


@dataclass
class Inference:
    focal_length: float | None = None  # in the photo's own pixels
    fov: float | None = None  # degrees across the long side; with neither set, 60
    mesh_format: Literal["glb", "obj", "none"] = "glb"
    overlay: bool = True
    use_exif: bool = False  # with neither focal_length nor fov set, take the focal length that a photo records
    video: VideoSettings = field(default_factory=VideoSettings)

    def __post_init__(self) -> None:
        if self.focal_length is not None and self.fov is not None:
            raise ValueError("task.inference.focal_length and task.inference.fov say the same thing; set only one.")
        if self.focal_length is not None and not 0 < self.focal_length < math.inf:
            raise ValueError(f"task.inference.focal_length is {self.focal_length}; give a positive number of pixels.")
        if self.fov is not None and not 0 < self.fov < 180:
            raise ValueError(f"task.inference.fov is {self.fov}; give degrees between 0 and 180.")

    def focal(self, width: int, height: int, recorded: float | None = None) -> tuple[float, str]:
        """The focal length in pixels, and where it came from. `recorded` is EXIF's, over the diagonal."""
        if self.focal_length or self.fov:
            return self.focal_length or focal_length(max(width, height), self.fov or ASSUMED_FOV), "setting"
        if recorded and self.use_exif:
            return recorded * math.hypot(width, height), "exif"
        return focal_length(max(width, height)), "default"


@dataclass
class MeshSettings:
    root: str | None = None  # holds agora/, bedlam/ ... or your own <set>.jsonl files
    train_sets: list[str] = field(default_factory=lambda: ["synthetic_train"])
    train_weights: list[float] | None = None  # each set's share of the samples; unset: the sets are concatenated
    eval_sets: list[str] = field(default_factory=lambda: ["synthetic"])
    body: Literal["anny", "smpl"] = "anny"
    smpl_dir: str | None = None
    pretrained: str | None = None  # a transformers DINOv2 model: a Hub name or a folder
    threshold: float = 0.3  # a query above this confidence is a person
    true_map_epochs: int = 1  # how long tokens are routed by the true scale map
    detach_j3ds: bool = False  # let the 2D loss move only the translation
    model: Architecture = field(default_factory=Architecture)
    denoising: Denoising = field(default_factory=Denoising)
    loss: LossWeights = field(default_factory=LossWeights)
    matching: MatchingCosts = field(default_factory=MatchingCosts)
    augment: Augmentation = field(default_factory=Augmentation)
    synthetic: Synthetic = field(default_factory=Synthetic)
    scoring: Scoring = field(default_factory=Scoring)
    inference: Inference = field(default_factory=Inference)

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"task.threshold is {self.threshold}; set it between 0 and 1.")
        if not self.train_sets or len(set(self.train_sets)) < len(self.train_sets):
            raise ValueError(f"task.train_sets is {self.train_sets}; name at least one set, and each only once.")
        weights = self.train_weights
        if weights is not None and (len(weights) != len(self.train_sets) or not all(0 < w < math.inf for w in weights)):
            raise ValueError(f"task.train_weights is {weights}; give one positive number for each of task.train_sets.")
        if self.smpl_dir and self.body != "smpl":
            raise ValueError(
                "task.smpl_dir is set, but task.body is 'anny'. To train on SMPL, set task.body=smpl. "
                "A model trained on one body cannot drive the other."
            )
