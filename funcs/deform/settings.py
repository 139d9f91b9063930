"""The `task:` section. The default sizes are the full setting's; `docs/reference/deform.md` describes each key."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

from data.deform.augmentation import Augmentation
from data.deform.grids import WorkingGrid
from data.deform.pairs import Alignment
from data.deform.scans import PointUnits
from models.deform.conditions import DEGRADATIONS
from models.deform.diffusion import NOISE_GRIDS
from models.deform.network import TIME_STEPS, NetworkSettings

STAGES = ("rigid", "affine", "network", "deformable", "refine")
MAX_VARIANTS = 1000

Count = Annotated[int, Ge(0)]
Weight = Annotated[float, Ge(0)]
Positive = Annotated[float, Gt(0)]
Probability = Annotated[float, Interval(ge=0, le=1)]
RecoverySteps = Annotated[int, Interval(ge=1, le=TIME_STEPS)]
Window = Annotated[int, Ge(3)]  # voxels a side


def _require_odds(key: str, odds: dict[str, float]) -> None:
    if odds.keys() - DEGRADATIONS or not sum(odds.values()):
        raise ValueError(f"task.{key} is {odds}; give weights, not all 0, to some of {', '.join(DEGRADATIONS)}.")


def _require_odd_window(section: str, window: int) -> None:
    if window % 2 == 0:
        raise ValueError(f"task.{section}.window is {window}; set it to an odd number of voxels, 3 or more.")


@dataclass
class DiffusionSettings:
    every: Count = 1  # 0 turns an objective off
    clip_norm: Positive | None = 0.2
    control_grid: int = 64
    blind_probability: Probability = 0.6
    conditions: dict[str, Weight] = field(default_factory=lambda: dict.fromkeys(DEGRADATIONS, 1.0) | {"uncon": 3.0})
    softening: Weight = 0.5  # of the losses' division by the step's length; short runs need it
    regulariser_weight: Weight = 4.0

    def __post_init__(self) -> None:
        _require_odds("diffusion.conditions", self.conditions)
        if self.control_grid not in NOISE_GRIDS:
            raise ValueError(f"task.diffusion.control_grid is {self.control_grid}; choose from {NOISE_GRIDS}.")


@dataclass
class ContrastiveSettings:
    every: Count = 2
    clip_norm: Positive | None = 0.05
    loss: Literal["cosine", "info_nce"] = "info_nce"
    temperature: Positive = 0.1


@dataclass
class RegistrationSettings:
    every: Count = 1
    clip_norm: Positive | None = 0.2
    batch_share: Positive = 0.5
    steps: RecoverySteps = 16
    gradient_steps: RecoverySteps = 2
    gain: Positive = 1.0  # multiplies each prediction, so that a few steps can go as far as many
    conditions: dict[str, Weight] = field(
        default_factory=lambda: {"none": 2.0, "downsample": 1.0, "slice": 1.0, "slice1": 1.0}
    )
    window: Window = 9
    mse_weight: Weight = 0.05
    regulariser_weight: Weight = 128.0
    fold_weight: Weight = 2.0

    def __post_init__(self) -> None:
        _require_odds("registration.conditions", self.conditions)
        _require_odd_window("registration", self.window)


@dataclass
class TextSettings:
    file: str | None = None  # captions (.csv) or vectors (.npz); relative to task.root, or else the current folder
    encoder: str | None = None  # a transformers model's name or folder, for captions and prompts
    probability: Probability = 0.7  # that a training sample is shown its text
    prompt: str | None = None  # at inference: a caption, or an .npz file with one vector

    def __post_init__(self) -> None:
        if self.file and not self.file.lower().endswith(".npz") and not self.encoder:
            raise ValueError(
                "task.text.file holds captions, which need an encoder. Set task.text.encoder, for example to "
                "sentence-transformers/all-MiniLM-L6-v2, or give vectors in an .npz file."
            )


@dataclass
class DeformableSettings:
    steps: Count = 15  # at the finest level
    coarse_steps: Count = 40  # at each of the others
    step_smoothing: Annotated[float, Ge(0.5)] = 1.2  # Gaussian sigma of each step, in voxels of the level
    field_smoothing: Weight = 0.55  # the same, of the whole field after each step
    max_voxels: Annotated[int, Ge(1000)] = 2**22  # larger images are fitted on a coarser grid


@dataclass
class RefineSettings:
    steps: Count = 40
    step_size: Weight = 0.5  # voxels
    control_spacing: Annotated[float, Ge(1)] = 2.0  # voxels
    smoothing: Weight = 1.0  # Gaussian sigma, in control points
    window: Window = 9
    stiffness: Weight = 1.0
    fold_weight: Weight = 10.0
    max_voxels: Annotated[int, Ge(1)] = 2**22  # larger images are refined on a coarser grid

    def __post_init__(self) -> None:
        _require_odd_window("inference.refine", self.window)


@dataclass
class VariantSettings:
    count: Annotated[int, Interval(ge=1, le=MAX_VARIANTS)] = 32
    strength: Annotated[int, Interval(ge=1, lt=TIME_STEPS)] = 64  # the time of the forward process to start from
    batch_size: Annotated[int, Interval(ge=1, le=MAX_VARIANTS)] = 4
    fields: bool = False  # write each variant's field too


@dataclass
class OutputSettings:
    field: Literal["itk", "learn2reg"] = "itk"
    inverse: bool = False
    jacobian: bool = False
    picture: bool = True
    outside_value: float = 0.0  # of warped images, where the source has no voxel


@dataclass
class InferenceSettings:
    action: Literal["register", "augment"] = "register"
    stages: list[str] = field(default_factory=lambda: ["rigid", "affine", "network", "refine"])  # some of STAGES
    label_format: Literal["input", "nifti", "seg.nrrd"] = "input"  # "input": that of the image whose grid they are on
    network_steps: Annotated[int, Interval(ge=0, le=TIME_STEPS)] = 16  # 0 leaves the network out
    deformable: DeformableSettings = field(default_factory=DeformableSettings)
    refine: RefineSettings = field(default_factory=RefineSettings)
    variants: VariantSettings = field(default_factory=VariantSettings)
    output: OutputSettings = field(default_factory=OutputSettings)

    def __post_init__(self) -> None:
        if list(self.stages) != [stage for stage in STAGES if stage in self.stages]:
            raise ValueError(
                f"task.inference.stages is {self.stages}; list some of {', '.join(STAGES)}, in that order."
            )

    def has(self, stage: str) -> bool:
        return stage in self.stages

    @property
    def finds_pose(self) -> bool:
        """The affine stage always starts from the rigid one."""
        return self.has("rigid") or self.has("affine")

    @property
    def uses_network(self) -> bool:
        return self.action == "augment" or (self.has("network") and self.network_steps > 0)


@dataclass
class DeformSettings:
    root: str | None = None
    phantoms: Count = 0  # without a root, train on this many drawn 2D images
    eval_pairs: str | None = None  # a pairs.csv to evaluate in place of the dataset's splits
    grid: WorkingGrid = field(default_factory=WorkingGrid)
    intensity_range: list[float] | None = None  # unset: each image's 1st to 99th percentile
    align: Alignment = "header"
    point_units: PointUnits = "voxels"
    augmentation: Augmentation = field(default_factory=Augmentation)
    text: TextSettings = field(default_factory=TextSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)

    diffusion: DiffusionSettings = field(default_factory=DiffusionSettings)
    contrastive: ContrastiveSettings = field(default_factory=ContrastiveSettings)
    registration: RegistrationSettings = field(default_factory=RegistrationSettings)

    inference: InferenceSettings = field(default_factory=InferenceSettings)

    def __post_init__(self) -> None:
        bounds = self.intensity_range
        if bounds is not None and not (len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf):
            raise ValueError(f"task.intensity_range is {bounds}; give [low, high], such as [-1000, 400] for lung CT.")
        if not (self.diffusion.every or self.registration.every):
            raise ValueError("task.diffusion.every and task.registration.every are both 0; set one to 1.")
        if self.phantoms and not self.root and (self.phantoms < 5 or len(self.grid.shape) != 2):
            raise ValueError("task.phantoms draws 2D images: ask for 5 or more, with two numbers in task.grid.shape.")
