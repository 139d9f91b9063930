"""Refusing a scan before inference. A network labels whatever it is shown, and is as sure of a wrong scan."""

from typing import Any

from data.formats.scans import Volume
from data.volume.intensity import spike_limits
from data.volume.likeness import TrainingRecord
from data.volume.plan import Plan
from data.volume.resampling import obliquity
from data.volume.thumbnails import Thumbnail
from engines.errors import InputError, warn
from funcs.volume.settings import VolumeSettings

_FAR_OBLIQUE = 20  # degrees more than the training scans


def require_usable(scan: Volume, settings: VolumeSettings, plan: Plan, record: dict[str, Any] | None) -> None:
    if plan.label_ids and settings.inference.label_format == "seg.dcm" and not scan.grid.series:
        raise InputError(
            f"{scan.source} is no DICOM series, which a SEG must refer to. Set task.inference.label_format=seg.nrrd."
        )
    _require_remedies(scan, settings, plan)
    if record is None:
        warn("This model has no record of its training scans, so inputs are not checked against them.")
        return
    is_absolute = [not channel.is_relative for channel in plan.channels]
    fault = TrainingRecord(**record).mismatch(Thumbnail.of(scan.array, scan.grid), is_absolute)
    if fault and not settings.inference.allow_unlike_scans:
        raise InputError(f"{scan.source} {fault}. To go on anyway, set task.inference.allow_unlike_scans=true.")
    if fault:
        warn(f"{scan.source} {fault}.")


def _require_remedies(scan: Volume, settings: VolumeSettings, plan: Plan) -> None:
    """Where the plan lacks a step that this scan needs, and the user has not chosen to go without it."""
    if not plan.clip_spikes and settings.plan.clip_spikes and settings.inference.clip_spikes is None:
        for rule, channel in zip(plan.channels, scan.array, strict=True):
            if rule.is_relative and (limits := spike_limits(channel.T)) != (channel.min(), channel.max()):
                raise InputError(
                    f"{scan.source} has a few voxels far outside the range of the others, {limits[0]:.4g} to "
                    f"{limits[1]:.4g}, which would upset its normalisation. Set task.inference.clip_spikes=true, or "
                    "false if they are signal."
                )
    is_undecided = plan.straighten_above is None and settings.inference.straighten_above is None
    angle = obliquity(scan.grid)
    if is_undecided and settings.plan.straighten_above is not None and angle > plan.trained_obliquity + _FAR_OBLIQUE:
        raise InputError(
            f"{scan.source} is {angle:.0f}° oblique, and the model would see it askew. Set "
            "task.inference.straighten_above=15, or 90 if its own axes follow the anatomy."
        )
