"""Settling a new run's plan and architecture, from the settings and the data's fingerprint."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from data.decathlon import Case
from data.volume.fingerprint import Fingerprint, fit_patch, halvings
from data.volume.plan import Plan
from engines import UserError
from funcs.volume.settings import OUTPUTS_MARK, VolumeSettings
from models.volume.architecture import default_architecture, parse_architecture

log = logging.getLogger("stepkeel.volume")


def derive_plan(
    settings: VolumeSettings, cases: Sequence[Case], channel_names: Sequence[str], names_by_id: dict[int, str]
) -> tuple[Plan, str]:
    """The plan and the architecture string. The names come from `dataset.json`, if there is one."""
    wanted, continuous = settings.plan, settings.target == "image"
    data = Fingerprint.of(cases, continuous)
    label_ids = [] if continuous else sorted({*data.label_ids, *names_by_id})
    if "ignore" in names_by_id.values():
        raise UserError("dataset.json has nnU-Net's 'ignore' label, but partly labelled scans are not supported.")
    if names := settings.class_names:
        if len(names) != len(label_ids[1:]):
            raise UserError(f"task.class_names has {len(names)} names; give one for each of the ids {label_ids[1:]}.")
        names_by_id = dict(zip(label_ids[1:], names, strict=True))
    outputs = len(label_ids or data.target_scales)
    spacing = np.array(wanted.spacing[::-1], dtype=float) if wanted.spacing else data.spacing(wanted.max_side)

    def in_voxels(millimetres: ArrayLike) -> list[int]:
        return [max(1, math.ceil(side - 1e-3)) for side in np.divide(millimetres, spacing)]

    def architecture_for(shape: Sequence[int]) -> str:
        model = settings.model
        if model.architecture:
            return model.architecture.replace(OUTPUTS_MARK, str(outputs))
        counts = halvings(shape, len(model.widths))
        return default_architecture(model.widths[: max(counts) + 1], outputs, model.norm, counts)

    def multiple_of(shape: Sequence[int]) -> tuple[int, ...]:
        return parse_architecture(architecture_for(shape)).multiple

    field_of_view = in_voxels(wanted.field_of_view[::-1] if wanted.field_of_view else data.extents.max(0))
    if wanted.patch:
        patch = wanted.patch[::-1]
    elif wanted.whole_volumes:
        patch = fit_patch(field_of_view, spacing, math.inf, multiple_of)
    else:
        patch = fit_patch(
            in_voxels(np.median(data.occupied_extents, axis=0)), spacing, wanted.patch_voxels, multiple_of
        )
    require_multiple("task.plan.patch", patch, multiple_of(patch))
    architecture = architecture_for(patch)
    if (head := parse_architecture(architecture).head).channels != outputs:
        raise UserError(
            f"task.model.architecture ends in '{head.text}', but the data needs {outputs} output channels. "
            f"Write conv{OUTPUTS_MARK} for the heads, and the number is filled in."
        )
    plan = Plan(
        channels=data.normalisations(wanted.normalisation, channel_names),
        spacing=spacing.tolist(),
        patch=patch,
        placement=wanted.placement or ("align_top" if wanted.whole_volumes else "sliding_window"),
        field_of_view=np.maximum(field_of_view, patch).tolist(),
        label_ids=label_ids,
        class_names=unique_class_names(label_ids, names_by_id),
        target_scales=data.target_scales,
        shading_mm=wanted.shading * data.longest_side,
    )
    log.info(
        f"From {len(cases)} training case(s): spacing {plan.spacing[::-1]} mm, patch {patch[::-1]}, normalisation "
        f"{', '.join(channel.method for channel in plan.channels)}, {outputs} output channels."
    )
    return plan, architecture


def require_multiple(key: str, shape: Sequence[int], multiple: Sequence[int]) -> None:
    """Both are (z, y, x); the message speaks (x, y, z), like the settings."""
    rounded = [-(-side // unit) * unit for side, unit in zip(shape, multiple, strict=True)]
    if rounded != list(shape):
        raise UserError(
            f"{key} is {list(shape[::-1])}, but this network needs multiples of {list(multiple[::-1])}. "
            f"Try {rounded[::-1]}."
        )


def unique_class_names(label_ids: list[int], names_by_id: dict[int, str]) -> list[str]:
    names = [names_by_id.get(label, f"label_{label}") if label else "background" for label in label_ids]
    return [name if names.count(name) == 1 else f"{name}_{label}" for name, label in zip(names, label_ids, strict=True)]
