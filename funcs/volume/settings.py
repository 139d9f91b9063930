"""The `task:` section of the volume recipe. Sizes are (x, y, z): left-right, front-back, foot-head."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval, MinLen

from data.volume.augment_settings import AugmentSettings, Share
from data.volume.cases import LabelPlacement
from data.volume.fingerprint import Degrees, PlanSettings, Voxels
from engines.config import Count, Fraction
from funcs.volume.losses import LossSettings
from models.volume.architecture import parse_architecture

OUTPUTS_MARK = "<C>"  # in an architecture string, stands for the number of classes


@dataclass
class ModelSettings:
    architecture: str | None = None  # unset: built from `widths` and `norm`
    # A small patch uses only the first.
    widths: Annotated[list[Count], MinLen(2)] = field(default_factory=lambda: [16, 32, 64, 128, 256, 256])
    norm: Literal["norm", "bnorm"] = "norm"  # instance or batch

    def __post_init__(self) -> None:
        if self.architecture is not None:
            try:
                parse_architecture(self.architecture.replace(OUTPUTS_MARK, "2"))
            except ValueError as error:
                raise ValueError(f"task.model.architecture: {error}") from None


@dataclass
class PredictSettings:
    window: Voxels | None = None  # unset: the training patch
    overlap: Annotated[float, Interval(ge=0, le=0.9)] = 0.5  # of neighbouring windows, at least
    window_batch: Count = 2
    mirror: bool = False  # average over the flips that training used
    postprocess: Literal["argmax", "mask"] = "argmax"
    mask_opening: Fraction = 0.0  # cut off what joins the mask by a bridge thinner than this share of its thickest part
    single_component_labels: list[int] = field(default_factory=list)  # ids that keep only their largest piece
    outputs: list[Literal["probabilities", "mask", "masked_image"]] = field(default_factory=list)  # besides labels
    # "input" is the scan's own, or NIfTI for DICOM and MGZ; "seg.dcm" is a DICOM SEG.
    label_format: Literal["input", "nifti", "seg.nrrd", "seg.dcm"] = "input"
    clip_spikes: bool | None = None  # unset, these two follow the plan that the model was trained under
    straighten_above: Degrees | None = None
    allow_unlike_scans: bool = False  # infer, with a warning, on scans that are grossly unlike the training scans
    ensemble: list[str] = field(default_factory=list)  # further checkpoints or run folders to average with
    memory_gb: Annotated[float, Gt(0)] = 2.0  # for logits; a larger scan is done block by block


@dataclass
class VolumeSettings:
    root: str | None = None  # subjects: a Decathlon or nnU-Net folder
    fold: int | str | None = None  # of `folds`, held out for validation; "all" holds out none
    folds: Annotated[int, Ge(2)] = 5
    group_by: str = "auto"  # who a case is of: "auto", "none", or a regular expression that finds it in its name
    image: str | None = None  # templates: two files, or two folders with matching file names
    label: str | None = None
    template_share: Annotated[float, Interval(gt=0, lt=1)] | None = None  # of the samples, when there are subjects too
    val_images: str | None = None  # held-out subjects, likewise; they replace the split of `root`
    val_labels: str | None = None
    test_images: str | None = None
    test_labels: str | None = None
    target: Literal["labels", "image"] = "labels"  # "image": the label files hold continuous values to regress
    label_placement: LabelPlacement = "check"  # what to do with labels whose header differs from their scan's
    class_names: list[str] = field(default_factory=list)  # by rising id, without background; unset: dataset.json's
    foreground_share: Share = 1 / 3  # of patches, centred on a labelled voxel
    cache_dir: str | None = None  # of prepared cases, which runs may share; unset: `prepared` in the run folder
    cache_gb: float = 1.0  # of small prepared subjects that stay in memory too, per process
    prepare_workers: Count = 4  # cases that are checked or prepared at a time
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
        if isinstance(self.fold, str) and self.fold.isdecimal():
            self.fold = int(self.fold)
        if self.fold not in (None, "all", *range(self.folds)):
            raise ValueError(f"task.fold is {self.fold}; give a number from 0 to {self.folds - 1}, or 'all'.")
        try:
            re.compile(self.group_by)
        except re.error as error:
            raise ValueError(f"task.group_by is no regular expression ({error}). Give one, auto or none.") from None
        if len(set(self.class_names)) < len(self.class_names):
            raise ValueError("task.class_names has a name twice; give each class its own.")
