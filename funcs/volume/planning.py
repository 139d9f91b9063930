"""Settling a new run's plan and architecture, from the settings and the data's fingerprint."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data.formats.dataset_json import Description
from data.volume.augment_settings import AugmentSettings
from data.volume.fingerprint import Fingerprint, fit_patch, halvings
from data.volume.plan import Plan
from data.volume.sides import left_right_pairs
from engines import UserError
from funcs.volume.settings import OUTPUTS_MARK, VolumeSettings
from models.volume.architecture import default_architecture, parse_architecture


def plan_for(settings: VolumeSettings, data: Fingerprint, stated: Description) -> tuple[Plan, str]:
    """The plan and the architecture string."""
    wanted, names_by_id = settings.plan, stated.class_names
    label_ids = [] if settings.target == "image" else sorted({*data.label_ids, *names_by_id})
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
        channels=data.normalisations(wanted.channel_normalisations or wanted.normalisation, stated.channel_names),
        spacing=spacing.tolist(),
        patch=patch,
        placement=wanted.placement or ("align_top" if wanted.whole_volumes else "sliding_window"),
        field_of_view=np.maximum(field_of_view, patch).tolist(),
        label_ids=label_ids,
        class_names=unique_class_names(label_ids, names_by_id),
        target_scales=data.target_scales,
        shading_mm=wanted.shading * data.longest_side,
        clip_spikes=wanted.clip_spikes,
        # Where most scans are oblique, their slices were planned along the anatomy.
        straighten_above=wanted.straighten_above if data.obliquity <= (wanted.straighten_above or 0) else None,
        trained_obliquity=data.obliquity,
        ignore_id=stated.ignore_id,
        segment_ids=segment_ids(stated),
        **_regions(stated),
    )
    return plan, architecture


def inherited_plan(plan: Plan, data: Fingerprint, stated: Description, checkpoint: str) -> Plan:
    """The plan of the model that training starts from, with this data's regions and ignore label."""
    ids = sorted({*data.label_ids, *(label for region in stated.regions.values() for label in region)})
    same_target = set(ids) <= set(plan.label_ids) - {stated.ignore_id} and stated.ignore_id not in plan.label_ids
    if not same_target or (len(data.foreground), len(data.target_scales)) != (
        len(plan.channels),
        len(plan.target_scales),
    ):
        raise UserError(
            f"train.init_from: {checkpoint} takes {len(plan.channels)} channels and has the ids {plan.label_ids}, "
            f"but the data has {len(data.foreground)} channels and the ids {ids}. To reuse only the weights that fit, "
            "set task.plan.inherit=false train.init_strict=false."
        )
    return replace(plan, ignore_id=stated.ignore_id, **(_regions(stated) if stated.regions else {}))


def segment_ids(stated: Description) -> dict[str, int]:
    return {name.casefold(): label for label, name in stated.class_names.items() if label}


def require_paired_sides(plan: Plan, augment: AugmentSettings) -> None:
    """A mirrored left kidney that keeps its id teaches the network that the sides cannot be told apart."""
    names = dict(zip(plan.label_ids, plan.class_names, strict=True))
    paired = {label for pair in augment.left_right_labels for label in pair}
    unpaired = [pair for pair in left_right_pairs(names) if not paired.issuperset(pair)]
    if unpaired and "x" in augment.mirror_axes and not augment.allow_unpaired_sides:
        pairs = json.dumps([*augment.left_right_labels, *unpaired], separators=(",", ":"))
        raise UserError(
            f"task.augment.mirror_axes flips left and right, but {' and '.join(names[n] for n in unpaired[0])} would "
            f"keep their ids. Set 'task.augment.left_right_labels={pairs}', or do not mirror x. If they are not each "
            "other's mirror images, as in the heart, set task.augment.allow_unpaired_sides=true."
        )


def describe_plan(plan: Plan) -> str:
    methods = ", ".join(channel.method for channel in plan.channels)
    lines = [f"Spacing {plan.spacing[::-1]} mm, patch {plan.patch[::-1]}, normalisation {methods}."]
    if plan.regions:
        lines.append(f"Regions: {', '.join(map('{} {}'.format, plan.region_names, plan.regions))}.")
    if plan.ignore_id is not None:
        lines.append(f"Voxels with the id {plan.ignore_id} are neither learnt nor scored.")
    return "\n".join(lines)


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


def _regions(stated: Description) -> dict[str, Any]:
    regions = stated.regions
    return {"regions": list(regions.values()), "region_names": list(regions), "region_order": stated.region_order}
