"""Deriving a plan from the training data, by the rules of nnU-Net (Isensee et al., Nature Methods 18, 2021)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from data.formats.decathlon import Case
from data.volume.cases import LabelRules
from data.volume.intensity import Method, Normalisation
from data.volume.plan import Placement
from data.volume.survey import MAX_CLASSES as MAX_CLASSES
from data.volume.survey import Survey, too_many_classes
from engines.errors import InputError

# By the lower-case name of a channel: nnU-Net's names, and ours.
_METHODS: dict[str, Method] = {"nonorm": "as_is", "rescale_to_0_1": "min_max", "rgb_to_0_1": "rgb"}
_METHODS |= {method: method for method in ("ct", "zscore_nonzero", "otsu", "otsu_zscore_nonzero")}
_BOTTLENECK_SIDE = 4
_ANISOTROPY = 3


@dataclass
class PlanSettings:
    """Overrides of what is derived, when a run begins; then its stored plan decides. Sizes are (x, y, z)."""

    normalisation: Method | None = None  # unset: by each channel's name in dataset.json, else zscore
    channel_normalisations: list[Method] = field(default_factory=list)  # one per channel; wins over `normalisation`
    clip_spikes: bool = True  # clip the few voxels that lie far outside the range of a scan's others
    straighten_above: float | None = 15.0  # degrees: a more oblique scan is resampled to the world's axes
    shading: float = 0.0  # even out MR shading on this scale, a share of the scans' longest side; 0 for not at all
    spacing: list[float] | None = None  # millimetres
    max_side: int | None = None  # coarsen a derived spacing until the scans are at most this many voxels long
    whole_volumes: bool = False  # train on the whole field of view, not on patches
    patch: list[int] | None = None  # voxels
    patch_voxels: int = 128**3  # the most that a derived patch holds
    placement: Placement | None = None  # unset: align_top for whole volumes, else sliding_window
    field_of_view: list[float] | None = None  # millimetres; unset: the largest training scan's
    inherit: bool = True  # with train.init_from, keep that model's plan and architecture

    def __post_init__(self) -> None:
        for key in ("spacing", "patch", "field_of_view"):
            sizes = getattr(self, key)
            if sizes is not None and (len(sizes) != 3 or not all(0 < size < math.inf for size in sizes)):
                raise ValueError(f"task.plan.{key} is {sizes}; give three numbers above 0, for x, y and z.")
        if not 0 <= self.shading <= 1:
            raise ValueError(f"task.plan.shading is {self.shading}; set it between 0 and 1, such as 0.05.")
        if not 0 <= (self.straighten_above or 0) <= 90:
            raise ValueError(f"task.plan.straighten_above is {self.straighten_above}; give 0 to 90 degrees, or null.")
        if self.max_side is not None and self.max_side < 8:
            raise ValueError(f"task.plan.max_side is {self.max_side}; set it to 8 or more.")
        if self.patch_voxels < 8**3:
            raise ValueError(f"task.plan.patch_voxels is {self.patch_voxels}; set it to 512 or more.")
        if self.whole_volumes and self.patch:
            raise ValueError("task.plan.whole_volumes excludes task.plan.patch; set task.plan.patch=null.")


@dataclass(frozen=True)
class Fingerprint:
    """Rows are cases; sizes are (z, y, x) in millimetres."""

    spacings: NDArray[np.float64]
    extents: NDArray[np.float64]
    occupied_extents: NDArray[np.float64]  # of the box around the nonzero voxels
    foreground: NDArray[np.float32]  # (channels, N) intensities under the labels
    label_ids: list[int]
    target_scales: list[float]  # the root mean square of each channel of a continuous target
    obliquity: float = 0.0  # the median, in degrees

    @classmethod
    def of(cls, cases: Sequence[Case], continuous: bool) -> "Fingerprint":
        """Reads every case."""
        return cls.from_surveys(cases, [Survey.of(case, continuous, LabelRules()) for case in cases])

    @classmethod
    def from_surveys(cls, cases: Sequence[Case], surveys: Sequence[Survey]) -> "Fingerprint":
        ids: set[int] = set()
        for case, survey in zip(cases, surveys, strict=True):
            if len(ids := ids.union(survey.label_ids)) > MAX_CLASSES:
                raise too_many_classes(case, len(ids))
            if any(len(getattr(survey, n)) != len(getattr(surveys[0], n)) for n in ("foreground", "target_squares")):
                raise InputError(f"{case.name} has other channels or frames than {cases[0].name}. Make them agree.")
        foreground = np.concatenate([np.array(survey.foreground, np.float32) for survey in surveys], axis=1)
        if not foreground.size:
            raise InputError(f"{cases[0].label} and all other training labels are 0 everywhere. Check the paths.")
        spacings, extents, occupied_extents = np.stack([survey.sizes for survey in surveys], axis=1)
        scales = [float(scale) or 1.0 for scale in np.sqrt(np.mean([s.target_squares for s in surveys], axis=0))]
        obliquity = float(np.median([survey.obliquity for survey in surveys]))
        return cls(spacings, extents, occupied_extents, foreground, sorted(ids), scales, obliquity)

    def normalisations(self, method: Method | list[Method] | None, channel_names: Sequence[str]) -> list[Normalisation]:
        count = len(self.foreground)
        if not isinstance(method, list):
            names = [*channel_names, *[""] * count][:count]
            method = [method or _METHODS.get(name.strip().lower(), "zscore") for name in names]
        elif len(method) != count:
            raise InputError(
                f"task.plan.channel_normalisations has {len(method)} entries; give {count}, one a channel."
            )
        return [Normalisation.fit(one, values) for one, values in zip(method, self.foreground, strict=True)]

    @property
    def longest_side(self) -> float:
        return float(np.median(self.extents, axis=0).max())

    def spacing(self, max_side: int | None) -> NDArray[np.float64]:
        """The median; a much coarser axis takes its 10th percentile, to lose less of the finer scans."""
        spacing = np.median(self.spacings, axis=0)
        coarsest = spacing.argmax()
        if spacing[coarsest] > _ANISOTROPY * np.delete(spacing, coarsest).max():
            spacing[coarsest] = np.percentile(self.spacings[:, coarsest], 10)
        return np.maximum(spacing, self.longest_side / (max_side or math.inf)).round(5)


def halvings(shape: Sequence[int], levels: int) -> list[int]:
    """How often each axis is pooled: until about four voxels remain, within `levels` levels."""
    counts = [min(levels - 1, max(0, math.floor(math.log2(side / _BOTTLENECK_SIDE)))) for side in shape]
    return counts if any(counts) else [1, 1, 1]


def fit_patch(
    shape: Sequence[int], spacing: NDArray[np.float64], voxels: float, multiple_of: Callable[[list[int]], Sequence[int]]
) -> list[int]:
    """`shape`, rounded up for the network, then shortened until it has at most `voxels`.

    Sides that reach past `shape` give way first, the furthest first; after that, the longest in millimetres does.
    """
    sides = list(shape)
    while True:
        patch = [-(-side // multiple) * multiple for side, multiple in zip(sides, multiple_of(sides), strict=True)]
        if math.prod(patch) <= voxels or max(sides) == 1:
            return patch
        reach = np.divide(patch, shape) * (np.array(sides) > 1)
        sides[int(np.argmax(reach if reach.max() > 1 else (np.array(sides) - 1) * spacing))] -= 1
