"""The `task:` section. The default sizes are the full setting's; `docs/reference/deform.md` describes each key."""

import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval, Len

from data.deform.augmentation import Augmentation
from data.deform.grids import WorkingGrid
from data.deform.pairs import Alignment
from data.deform.scans import PointUnits
from engines.config import Amount, Count, Whole
from models.deform.conditions import DEGRADATIONS
from models.deform.diffusion import NOISE_GRIDS, ForwardProcess
from models.deform.drdm import STRIDE
from models.deform.network import TIME_STEPS, NetworkSettings

STAGES = ("rigid", "affine", "network", "deformable", "refine")
MAX_VARIANTS = 1000

Positive = Annotated[float, Gt(0)]
Probability = Annotated[float, Interval(ge=0, le=1)]
Percentile = Annotated[float, Interval(ge=0, le=100)]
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
    every: Whole = 1  # 0 turns an objective off
    clip_norm: Positive | None = 0.2
    control_grid: int = 64
    scale: Positive = 1.0  # of the forward process's displacements
    blind_probability: Probability = 0.6
    conditions: dict[str, Amount] = field(default_factory=lambda: dict.fromkeys(DEGRADATIONS, 1.0) | {"uncon": 3.0})
    null_condition: Literal["mean", "blank"] = "mean"  # what `uncon` shows: the mean training image, or zeros
    softening: Amount = 0.5  # of the losses' division by the step's length; short runs need it
    regulariser_weight: Amount = 4.0

    def __post_init__(self) -> None:
        _require_odds("diffusion.conditions", self.conditions)
        if self.control_grid not in NOISE_GRIDS:
            raise ValueError(f"task.diffusion.control_grid is {self.control_grid}; choose from {NOISE_GRIDS}.")

    @property
    def process(self) -> ForwardProcess:
        return ForwardProcess(self.control_grid, self.scale)


@dataclass
class ContrastiveSettings:
    every: Whole = 2
    clip_norm: Positive | None = 0.05
    loss: Literal["cosine", "info_nce"] = "info_nce"
    temperature: Positive = 0.1


@dataclass
class RegistrationSettings:
    every: Whole = 1
    clip_norm: Positive | None = 0.2
    batch_share: Positive = 0.5
    steps: RecoverySteps = 16
    gradient_steps: RecoverySteps = 2
    gain: Positive = 1.0  # multiplies each prediction, so that a few steps can go as far as many
    conditions: dict[str, Amount] = field(
        default_factory=lambda: {"none": 2.0, "downsample": 1.0, "slice": 1.0, "slice1": 1.0}
    )
    window: Window = 9
    mse_weight: Amount = 0.05
    regulariser_weight: Amount = 128.0
    fold_weight: Amount = 2.0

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
    steps: Whole = 15  # at the finest level
    coarse_steps: Whole = 40  # at each of the others
    step_smoothing: Annotated[float, Ge(0.5)] = 1.2  # Gaussian sigma of each step, in voxels of the level
    field_smoothing: Amount = 0.55  # the same, of the whole field after each step
    max_voxels: Annotated[int, Ge(1000)] = 2**22  # larger images are fitted on a coarser grid


@dataclass
class RefineSettings:
    steps: Whole = 40
    step_size: Amount = 0.5  # voxels
    control_spacing: Annotated[float, Ge(1)] = 2.0  # voxels
    smoothing: Amount = 1.0  # Gaussian sigma, in control points
    window: Window = 9
    stiffness: Amount = 1.0
    fold_weight: Amount = 10.0
    max_voxels: Count = 2**22  # larger images are refined on a coarser grid

    def __post_init__(self) -> None:
        _require_odd_window("inference.refine", self.window)


@dataclass
class VariantSettings:
    count: Annotated[int, Interval(ge=1, le=MAX_VARIANTS)] = 32
    strength: Annotated[int, Interval(ge=1, lt=TIME_STEPS)] = 64  # the time of the forward process to start from
    steps: Annotated[int, Interval(ge=0, le=TIME_STEPS)] = TIME_STEPS  # of recovery; 0 leaves the random start
    batch_size: Annotated[int, Interval(ge=1, le=MAX_VARIANTS)] = 4
    fields: bool = False  # write each variant's field too


@dataclass
class OutputSettings:
    field: Literal["itk", "learn2reg"] = "itk"
    inverse: bool = False
    jacobian: bool = False
    picture: bool = True
    outside_value: float | None = None  # of warped images, where the source has no voxel; unset, its background


@dataclass
class InferenceSettings:
    action: Literal["register", "augment"] = "register"
    stages: list[str] = field(default_factory=lambda: ["rigid", "affine", "network", "refine"])  # some of STAGES
    stop_early: bool = True  # at the simplest of `rigid`, `affine` and `deformable` that explains the pair
    label_format: Literal["input", "nifti", "seg.nrrd", "seg.dcm"] = "input"  # "input": that of the fixed image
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

    @property
    def finds_pose(self) -> bool:
        """The affine stage always starts from the rigid one."""
        return "rigid" in self.stages or "affine" in self.stages

    @property
    def uses_network(self) -> bool:
        return self.action == "augment" or ("network" in self.stages and self.network_steps > 0)


@dataclass
class DeformSettings:
    root: str | None = None
    phantoms: Whole = 0  # without a root, train on this many drawn 2D images
    group_by: str = "auto"  # who a case is of: "auto", "none", or a regular expression that finds it in its name
    eval_pairs: str | None = None  # a pairs.csv to evaluate in place of the dataset's splits
    grid: WorkingGrid = field(default_factory=WorkingGrid)
    intensity_range: list[float] | None = None  # mapped to 0..1; unset, each image's own percentiles are
    intensity_percentiles: Annotated[list[Percentile], Len(2, 2)] = field(default_factory=lambda: [1.0, 99.0])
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
        if sorted(set(self.intensity_percentiles)) != list(self.intensity_percentiles):
            raise ValueError(f"task.intensity_percentiles is {self.intensity_percentiles}; give the lower one first.")
        try:
            re.compile(self.group_by)
        except re.error as error:
            raise ValueError(f"task.group_by is no regular expression ({error}). Give one, auto or none.") from None
        if self.network.architecture == "drdm":
            self._check_drdm()
        if self.inference.action == "register" and self.inference.uses_network and not self.learns_conditions:
            raise ValueError(
                "This network is never shown a second image, so it cannot register. Set task.inference.action=augment, "
                "or use --config deform/pair."
            )
        if not (self.diffusion.every or self.registration.every):
            raise ValueError("task.diffusion.every and task.registration.every are both 0; set one to 1.")
        if self.phantoms and not self.root and (self.phantoms < 5 or len(self.grid.shape) != 2):
            raise ValueError("task.phantoms draws 2D images: ask for 5 or more, with two numbers in task.grid.shape.")

    def _check_drdm(self) -> None:
        if self.registration.every or self.text.file:
            raise ValueError(
                "task.network.architecture is drdm, which takes no condition and no text. Set "
                "task.registration.every=0 and task.text.file=null."
            )
        if any(side % STRIDE for side in self.grid.shape):
            raise ValueError(f"task.grid.shape is {self.grid.shape}; DRDM's network needs multiples of {STRIDE}.")

    @property
    def learns_conditions(self) -> bool:
        shown = any(odds for name, odds in self.diffusion.conditions.items() if name != "uncon")
        return self.network.architecture != "drdm" and bool(self.registration.every or shown)
