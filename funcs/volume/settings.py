"""The `task:` section of the volume recipe. Sizes are (x, y, z): left-right, front-back, foot-head."""

import math
from dataclasses import dataclass, field
from typing import Literal

from data.volume.augment_settings import AugmentSettings
from data.volume.cases import LabelPlacement
from data.volume.fingerprint import PlanSettings
from funcs.volume.losses import LossSettings
from models.volume.architecture import parse_architecture

OUTPUTS_MARK = "<C>"  # in an architecture string, stands for the number of classes


@dataclass
class ModelSettings:
    architecture: str | None = None  # unset: built from `widths` and `norm`
    widths: list[int] = field(default_factory=lambda: [16, 32, 64, 128, 256, 256])  # a small patch uses only the first
    norm: Literal["norm", "bnorm"] = "norm"  # instance or batch

    def __post_init__(self) -> None:
        if len(self.widths) < 2 or min(self.widths) < 1:
            raise ValueError(f"task.model.widths is {self.widths}; give two or more channel counts, such as [16, 32].")
        if self.architecture is not None:
            try:
                parse_architecture(self.architecture.replace(OUTPUTS_MARK, "2"))
            except ValueError as error:
                raise ValueError(f"task.model.architecture: {error}") from None


@dataclass
class PredictSettings:
    window: list[int] | None = None  # voxels; unset: the training patch
    overlap: float = 0.5  # of neighbouring windows, at least
    window_batch: int = 2
    mirror: bool = False  # average over the flips that training used
    postprocess: Literal["argmax", "mask"] = "argmax"
    mask_opening: float = 0.0  # cut off what joins the mask by a bridge thinner than this share of its thickest part
    single_component_labels: list[int] = field(default_factory=list)  # ids that keep only their largest piece
    outputs: list[Literal["probabilities", "mask", "masked_image"]] = field(default_factory=list)  # besides labels
    label_format: Literal["input", "nifti", "seg.nrrd"] = "input"  # "input": the scan's own, or NIfTI for DICOM and MGZ
    clip_spikes: bool | None = None  # unset, these two follow the plan that the model was trained under
    straighten_above: float | None = None
    ensemble: list[str] = field(default_factory=list)  # further checkpoints or run folders to average with
    memory_gb: float = 2.0  # for logits; a larger scan is done block by block

    def __post_init__(self) -> None:
        if self.window is not None and (len(self.window) != 3 or min(self.window) < 1):
            raise ValueError(
                f"task.inference.window is {self.window}; give three sides in voxels, such as [64, 64, 64]."
            )
        if not 0 <= self.overlap <= 0.9:
            raise ValueError(f"task.inference.overlap is {self.overlap}; set it between 0 and 0.9.")
        if not 0 <= self.mask_opening < 1:
            raise ValueError(f"task.inference.mask_opening is {self.mask_opening}; set it to at least 0 and below 1.")
        if not 0 <= (self.straighten_above or 0) <= 90:
            raise ValueError(f"task.inference.straighten_above is {self.straighten_above}; give 0 to 90 degrees.")
        if self.window_batch < 1 or not 0 < self.memory_gb < math.inf:
            raise ValueError("task.inference.window_batch and task.inference.memory_gb must be above 0.")


@dataclass
class VolumeSettings:
    root: str | None = None  # subjects: a Decathlon or nnU-Net folder
    fold: int | str | None = None  # of `folds`, held out for validation; "all" holds out none
    folds: int = 5
    image: str | None = None  # templates: two files, or two folders with matching file names
    label: str | None = None
    template_share: float | None = None  # of the samples, when there are both templates and subjects
    val_images: str | None = None  # held-out subjects, likewise; they replace the split of `root`
    val_labels: str | None = None
    test_images: str | None = None
    test_labels: str | None = None
    target: Literal["labels", "image"] = "labels"  # "image": the label files hold continuous values to regress
    label_placement: LabelPlacement = "check"  # what to do with labels whose header differs from their scan's
    class_names: list[str] = field(default_factory=list)  # by rising id, without background; unset: dataset.json's
    foreground_share: float = 1 / 3  # of patches, centred on a labelled voxel
    cache_dir: str | None = None  # of prepared cases, which runs may share; unset: `prepared` in the run folder
    cache_gb: float = 1.0  # of small prepared subjects that stay in memory too, per process
    prepare_workers: int = 4  # cases that are checked or prepared at a time
    plan: PlanSettings = field(default_factory=PlanSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    inference: PredictSettings = field(default_factory=PredictSettings)

    def __post_init__(self) -> None:
        for images, labels in (("image", "label"), ("val_images", "val_labels"), ("test_images", "test_labels")):
            if bool(getattr(self, images)) != bool(getattr(self, labels)):
                raise ValueError(f"task.{images} and task.{labels} go together; set both.")
        if self.root and self.image and self.template_share is None:
            raise ValueError(
                "There are both templates (task.image) and subjects (task.root). Set task.template_share to the "
                "templates' share of the samples, such as 0.25."
            )
        if self.template_share is not None and not 0 < self.template_share < 1:
            raise ValueError(f"task.template_share is {self.template_share}; set it above 0 and below 1.")
        if not 0 <= self.foreground_share <= 1:
            raise ValueError(f"task.foreground_share is {self.foreground_share}; set it between 0 and 1.")
        if isinstance(self.fold, str) and self.fold.isdecimal():
            self.fold = int(self.fold)
        if self.folds < 2 or not (self.fold in (None, "all") or self.fold in range(self.folds)):
            raise ValueError(
                f"task.fold is {self.fold} of {self.folds}; use 2 or more task.folds, and a number from 0 or 'all'."
            )
        if self.prepare_workers < 1:
            raise ValueError(f"task.prepare_workers is {self.prepare_workers}; set it to 1 or more.")
        if len(set(self.class_names)) < len(self.class_names):
            raise ValueError("task.class_names has a name twice; give each class its own.")
