"""The `task:` section of the mesh recipe. The defaults are the paper's, but for the open body and synthetic data."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval, MinLen

from data.mesh.augmentation import Augmentation
from data.mesh.synthetic import Synthetic
from models.mesh.architecture import Architecture
from models.mesh.camera import ASSUMED_FOV, focal_length
from models.mesh.denoising import Denoising

NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Interval(ge=0, le=1)]


@dataclass
class LossWeights:
    confs: NonNegative = 4
    boxes: NonNegative = 2
    giou: NonNegative = 2
    poses: NonNegative = 5
    betas: NonNegative = 3
    j3ds: NonNegative = 8
    j2ds: NonNegative = 40
    depths: NonNegative = 0.5
    map_confs: NonNegative = 4
    map_scales: NonNegative = 4


@dataclass
class MatchingCosts:
    confs: NonNegative = 1
    boxes: NonNegative = 1
    giou: NonNegative = 1
    j2ds: NonNegative = 20


@dataclass
class Scoring:
    thresholds: list[Share] = field(default_factory=lambda: [0.3, 0.5])  # scored beside task.threshold
    set_thresholds: dict[str, Share] = field(default_factory=dict)  # set name -> its own task.threshold
    pictures: Annotated[int, Ge(0)] = 4  # per set
    leaderboard: bool = False  # match and round as the published tables do, faults included


@dataclass
class VideoSettings:
    frame_rate: Annotated[float, Interval(gt=0, le=1000)] | None = None  # set: numbered pictures are clips
    stride: Annotated[int, Ge(1)] = 1  # every n-th frame is processed
    start: NonNegative = 0  # seconds
    end: NonNegative | None = None
    smoothing: NonNegative = 6  # movement faster than this many hertz is damped; 0 for none
    patience: NonNegative = 1.5  # seconds for which a hidden person keeps their id
    detect_every: NonNegative = 0.7  # seconds; in between, mesh/photo only follows the people whom it knows

    def __post_init__(self) -> None:
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"task.inference.video.end is {self.end}; give a time after the start, {self.start} s.")


@dataclass
class Inference:
    focal_length: Annotated[float, Gt(0)] | None = None  # in the photo's own pixels
    fov: Annotated[float, Interval(gt=0, lt=180)] | None = None  # degrees across the long side; with neither set, 60
    use_exif: bool = True  # with neither focal_length nor fov set, take the focal length that a photo records
    height: Annotated[float, Interval(ge=0.5, le=2.5)] | None = None  # metres, of the largest person in the picture
    mesh_format: Literal["glb", "obj", "none"] = "glb"
    overlay: bool = True
    video: VideoSettings = field(default_factory=VideoSettings)

    def __post_init__(self) -> None:
        if self.focal_length is not None and self.fov is not None:
            raise ValueError("task.inference.focal_length and task.inference.fov say the same thing; set only one.")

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
    train_sets: Annotated[list[str], MinLen(1)] = field(default_factory=lambda: ["synthetic_train"])
    train_weights: list[Annotated[float, Gt(0)]] | None = None  # each set's share; unset: they are concatenated
    eval_sets: list[str] = field(default_factory=lambda: ["synthetic"])
    body: Literal["anny", "smpl"] = "anny"
    smpl_dir: str | None = None
    pretrained: str | None = None  # a transformers DINOv2 model: a Hub name or a folder
    threshold: Share = 0.3  # a query above this confidence is a person
    any_picture: bool = False  # let a model that knows only mannequins infer on other pictures, to test the plumbing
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
        if len(set(self.train_sets)) < len(self.train_sets):
            raise ValueError(f"task.train_sets is {self.train_sets}; name each set only once.")
        if self.train_weights is not None and len(self.train_weights) != len(self.train_sets):
            raise ValueError(f"task.train_weights is {self.train_weights}; give a number for each of task.train_sets.")
        if self.smpl_dir and self.body != "smpl":
            raise ValueError(
                "task.smpl_dir is set, but task.body is 'anny'. To train on SMPL, set task.body=smpl. "
                "A model trained on one body cannot drive the other."
            )
