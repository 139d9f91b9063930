"""The `task:` section. The defaults are the full-size setting; `docs/reference/deform.md` describes each key."""

import math
from dataclasses import dataclass, field
from typing import Literal

from data.deform.augmentation import Augmentation
from data.deform.grids import WorkingGrid
from data.deform.pairs import Alignment
from data.deform.scans import PointUnits
from models.deform.conditions import DEGRADATIONS
from models.deform.diffusion import NOISE_GRIDS
from models.deform.network import TIME_STEPS, NetworkSettings

STAGES = ("rigid", "affine", "network", "deformable", "refine")
MAX_VARIANTS = 1000
TINY = 1e-12  # the lower bound of what must be positive


def _require_within(low: float, high: float, section: str, settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            allowed = f"{low:g} or more" if high == math.inf else f"between {low:g} and {high:g}"
            raise ValueError(f"task.{section}{key} is {value}; set it to {allowed}.")


def _require_odds(key: str, odds: dict[str, float]) -> None:
    valid = all(name in DEGRADATIONS and 0 <= value < math.inf for name, value in odds.items())
    if not valid or not sum(odds.values()):
        raise ValueError(f"task.{key} is {odds}; give weights, not all 0, to some of {', '.join(DEGRADATIONS)}.")


def _require_odd_window(section: str, window: int) -> None:
    if window < 3 or window % 2 == 0:
        raise ValueError(f"task.{section}.window is {window}; set it to an odd number of voxels, 3 or more.")


@dataclass
class DiffusionSettings:
    every: int = 1  # 0 turns an objective off
    clip_norm: float | None = None
    control_grid: int = 64
    blind_probability: float = 0.6
    conditions: dict[str, float] = field(default_factory=lambda: dict.fromkeys(DEGRADATIONS, 1.0) | {"uncon": 3.0})
    softening: float = 0.0  # of the losses' division by the step's length; short runs need it
    regulariser_weight: float = 4.0

    def __post_init__(self) -> None:
        _require_within(0, math.inf, "diffusion.", self, "every", "softening", "regulariser_weight")
        _require_within(TINY, math.inf, "diffusion.", self, "clip_norm")
        _require_within(0, 1, "diffusion.", self, "blind_probability")
        _require_odds("diffusion.conditions", self.conditions)
        if self.control_grid not in NOISE_GRIDS:
            raise ValueError(f"task.diffusion.control_grid is {self.control_grid}; choose from {NOISE_GRIDS}.")


@dataclass
class ContrastiveSettings:
    every: int = 2
    clip_norm: float | None = 0.05
    loss: Literal["cosine", "info_nce"] = "cosine"
    temperature: float = 0.1

    def __post_init__(self) -> None:
        _require_within(0, math.inf, "contrastive.", self, "every")
        _require_within(TINY, math.inf, "contrastive.", self, "clip_norm", "temperature")


@dataclass
class RegistrationSettings:
    every: int = 1
    clip_norm: float | None = 0.2
    batch_share: float = 0.5
    steps: int = 16
    gradient_steps: int = 2
    gain: float = 1.0  # multiplies each prediction, so that a few steps can go as far as many
    conditions: dict[str, float] = field(
        default_factory=lambda: {"none": 2.0, "downsample": 1.0, "slice": 1.0, "slice1": 1.0}
    )
    window: int = 9
    mse_weight: float = 0.05
    regulariser_weight: float = 128.0
    fold_weight: float = 2.0

    def __post_init__(self) -> None:
        _require_within(0, math.inf, "registration.", self, "every", "mse_weight", "regulariser_weight", "fold_weight")
        _require_within(TINY, math.inf, "registration.", self, "clip_norm", "batch_share", "gain")
        _require_within(1, TIME_STEPS, "registration.", self, "steps", "gradient_steps")
        _require_odds("registration.conditions", self.conditions)
        _require_odd_window("registration", self.window)


@dataclass
class TextSettings:
    file: str | None = None  # captions (.csv) or vectors (.npz); relative to task.root, or else the current folder
    encoder: str | None = None  # a transformers model's name or folder, for captions and prompts
    probability: float = 0.7  # that a training sample is shown its text
    prompt: str | None = None  # at inference: a caption, or an .npz file with one vector

    def __post_init__(self) -> None:
        _require_within(0, 1, "text.", self, "probability")
        if self.file and not self.file.lower().endswith(".npz") and not self.encoder:
            raise ValueError(
                "task.text.file holds captions, which need an encoder. Set task.text.encoder, for example to "
                "sentence-transformers/all-MiniLM-L6-v2, or give vectors in an .npz file."
            )


@dataclass
class DeformableSettings:
    steps: int = 15  # at the finest level
    coarse_steps: int = 40  # at each of the others
    step_smoothing: float = 1.2  # Gaussian sigma of each step, in voxels of the level
    field_smoothing: float = 0.55  # the same, of the whole field after each step
    max_voxels: int = 2**22  # larger images are fitted on a coarser grid

    def __post_init__(self) -> None:
        section = "inference.deformable."
        _require_within(0, math.inf, section, self, "steps", "coarse_steps", "field_smoothing")
        _require_within(0.5, math.inf, section, self, "step_smoothing")
        _require_within(1000, math.inf, section, self, "max_voxels")


@dataclass
class RefineSettings:
    steps: int = 0
    step_size: float = 0.5  # voxels
    control_spacing: float = 2.0  # voxels
    smoothing: float = 1.0  # Gaussian sigma, in control points
    window: int = 9
    stiffness: float = 1.0
    fold_weight: float = 10.0
    max_voxels: int = 2**22  # larger images are refined on a coarser grid

    def __post_init__(self) -> None:
        section = "inference.refine"
        _require_within(0, math.inf, f"{section}.", self, "steps", "step_size", "smoothing", "stiffness", "fold_weight")
        _require_within(1, math.inf, f"{section}.", self, "control_spacing", "max_voxels")
        _require_odd_window(section, self.window)


@dataclass
class VariantSettings:
    count: int = 32
    strength: int = 64  # the time of the forward process to start from
    batch_size: int = 4
    fields: bool = False  # write each variant's field too

    def __post_init__(self) -> None:
        _require_within(1, MAX_VARIANTS, "inference.variants.", self, "count", "batch_size")
        _require_within(1, TIME_STEPS - 1, "inference.variants.", self, "strength")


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
    # Some of STAGES. The presets add the first two; the default is for checkpoints that were stored without this key.
    stages: list[str] = field(default_factory=lambda: ["network", "refine"])
    label_format: Literal["input", "nifti", "seg.nrrd"] = "input"  # "input": that of the image whose grid they are on
    network_steps: int = 16  # 0 leaves the network out
    deformable: DeformableSettings = field(default_factory=DeformableSettings)
    refine: RefineSettings = field(default_factory=RefineSettings)
    variants: VariantSettings = field(default_factory=VariantSettings)
    output: OutputSettings = field(default_factory=OutputSettings)

    def __post_init__(self) -> None:
        _require_within(0, TIME_STEPS, "inference.", self, "network_steps")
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
    phantoms: int = 0  # without a root, train on this many drawn 2D images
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
