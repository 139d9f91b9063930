"""Deriving a plan from the training data, by the rules of nnU-Net (Isensee et al., Nature Methods 18, 2021)."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from annotated_types import Ge, Gt, Interval, Len
from numpy.typing import NDArray

from data.formats.decathlon import Case
from data.volume.augment_settings import Share
from data.volume.case_summary import MAX_CLASSES, CaseSummary, too_many_classes
from data.volume.intensity import Method, Normalisation
from data.volume.plan import Placement
from engines.errors import InputError

# By the lower-case name of a channel: nnU-Net's names, and ours.
_METHODS: dict[str, Method] = {"nonorm": "as_is", "rescale_to_0_1": "min_max", "rgb_to_0_1": "rgb"}
_METHODS |= {method: method for method in ("ct", "zscore_nonzero", "otsu", "otsu_zscore_nonzero")}
_BOTTLENECK_SIDE = 4
_ANISOTROPY = 3

Degrees = Annotated[float, Interval(ge=0, le=90)]
Millimetres = Annotated[list[Annotated[float, Gt(0)]], Len(3, 3)]
Voxels = Annotated[list[Annotated[int, Ge(1)]], Len(3, 3)]


@dataclass
class PlanSettings:
    """Overrides of what is derived, when a run begins; then its stored plan decides. Sizes are (x, y, z)."""

    normalisation: Method | None = None  # unset: by each channel's name in dataset.json, else zscore
    channel_normalisations: list[Method] = field(default_factory=list)  # one per channel; wins over `normalisation`
    clip_spikes: bool = True  # clip the few voxels that lie far outside the range of a scan's others
    straighten_above: Degrees | None = 15.0  # degrees: a more oblique scan is resampled to the world's axes
    shading: Share = 0.0  # even out MR shading on this scale, a share of the scans' longest side; 0 for not at all
    spacing: Millimetres | None = None
    max_side: Annotated[int, Ge(8)] | None = None  # voxels: a derived spacing is coarsened until the scans fit
    whole_volumes: bool = False  # train on the whole field of view, not on patches
    patch: Voxels | None = None
    patch_voxels: Annotated[int, Ge(8**3)] = 128**3  # the most that a derived patch holds
    placement: Placement | None = None  # unset: align_top for whole volumes, else sliding_window
    field_of_view: Millimetres | None = None  # unset: the largest training scan's
    inherit: bool = True  # with train.init_from, keep that model's plan and architecture

    def __post_init__(self) -> None:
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
    def of(cls, by_case: Mapping[Case, CaseSummary]) -> "Fingerprint":
        cases, summaries = list(by_case), by_case.values()
        ids: set[int] = set()
        for case, summary in by_case.items():
            if len(ids := ids.union(summary.label_ids)) > MAX_CLASSES:
                raise too_many_classes(case, len(ids))
        foreground = np.concatenate([np.array(summary.foreground, np.float32) for summary in summaries], axis=1)
        if not foreground.size:
            raise InputError(f"{cases[0].label} and all other training labels are 0 everywhere. Check the paths.")
        spacings, extents, occupied_extents = np.stack([summary.sizes for summary in summaries], axis=1)
        scales = [float(scale) or 1.0 for scale in np.sqrt(np.mean([s.target_squares for s in summaries], axis=0))]
        obliquity = float(np.median([summary.obliquity for summary in summaries]))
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
