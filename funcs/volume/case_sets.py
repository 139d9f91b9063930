"""The cases that the settings name: finding them, accounting for what is left out, and checking all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, cast

from data.file_lists import LeftOut
from data.formats.dataset_json import Description
from data.formats.decathlon import Case, HoldOut, Layout, read_splits
from data.formats.scans.files import volume_suffix
from data.volume.case_summary import CaseSummary
from data.volume.cases import LabelRules, map_cases, paired_cases, segments_by_id
from data.volume.checks import leak_faults, require_sound, unread_files
from data.volume.plan import Plan
from data.volume.store import Store
from engines.errors import InputError
from funcs.volume.settings import VolumeSettings

FIT_SET = "fit"
TRAINING_ROLES = (FIT_SET, "train")
HELD_OUT_ROLES = ("val", "test")

Roles = Mapping[str, Sequence[Case]]


def cases_by_role(settings: VolumeSettings, layout: Layout | None, hold_out: HoldOut) -> dict[str, list[Case]]:
    fold = cast(int | Literal["all"] | None, settings.fold)
    cases = read_splits(layout, fold, settings.folds, hold_out, settings.group_by).cases if layout else {}
    cases |= {role: paired_cases(*paths) for role, paths in _pairs(settings).items()}
    return {role: members for role, members in cases.items() if members}


def require_effect(settings: VolumeSettings) -> None:
    """Refuse keys that a new run would not read."""
    idle = {
        "task.fold picks cases of task.root": settings.fold not in (None, "all") and not settings.root,
        "task.template_share mixes task.image and task.root": settings.template_share
        and not (settings.root and settings.image),
        "task.class_names needs task.target=labels": settings.class_names and settings.target != "labels",
        "task.augment.left_right_labels needs x in task.augment.mirror_axes": settings.augment.left_right_labels
        and "x" not in settings.augment.mirror_axes,
    }
    if reason := next((reason for reason, is_idle in idle.items() if is_idle), None):
        raise InputError(f"{reason}, so here it has no effect. Leave it out, or set that too.")


def left_out_of(settings: VolumeSettings, layout: Layout | None, roles: Roles) -> LeftOut:
    folders = [Path(path).expanduser() for pair in _pairs(settings).values() for path in pair]
    left = LeftOut(layout.root if layout else folders[0].parent if folders else Path())
    used = {case for cases in roles.values() for case in cases}
    known = [*layout.cases, *layout.test_cases] if layout else []
    for case in known:
        if case not in used:
            left.add("case(s) in no split", case.name)
    if layout:
        folders += [layout.root / name for name in ("imagesTr", "labelsTr", "labelsTs")]
    for path in unread_files(dict.fromkeys(folders), [*used, *known]):
        if volume_suffix(path):
            left.add("volume(s) that belong to no case", path)
        else:
            left.add_file(path)
    return left


def described(settings: VolumeSettings, layout: Layout | None, roles: Roles) -> Description:
    """What `dataset.json` says. Where it names no classes, the segments of `.seg.nrrd` labels do."""
    description = layout.description if layout else Description()
    if settings.target == "image":
        return Description(description.channel_names)
    if description.class_names:
        return description
    ordered = sorted(roles, key=lambda role: role not in TRAINING_ROLES)
    names = segments_by_id([case for role in ordered for case in roles[role]], settings.class_names)
    return replace(description, class_names=names)


def checked_summaries(
    settings: VolumeSettings,
    layout: Layout | None,
    roles: Roles,
    rules: LabelRules,
    store: Store,
    inherited: Plan | None,
) -> dict[Case, CaseSummary]:
    """Of the training cases. The held-out ones are read too, so that every fault is told now, in one message."""
    continuous = settings.target == "image"

    def examine(case: Case) -> CaseSummary | InputError:
        try:
            return store.summary(case, [continuous, vars(rules)], lambda: CaseSummary.of(case, continuous, rules))
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds the scan

    cases = sorted(dict.fromkeys(case for members in roles.values() for case in members), key=lambda case: case.name)
    findings = dict(zip(cases, map_cases(examine, cases, settings.prepare_workers, "Checking"), strict=True))
    training = [case for role, members in roles.items() if role in TRAINING_ROLES for case in members]
    held_out = [case for role in HELD_OUT_ROLES for case in roles.get(role, ())]
    leaks = [*leak_faults(findings, training, held_out, layout, settings.group_by)]
    return require_sound(findings, training, layout, inherited.label_ids if inherited else (), leaks)


def _pairs(settings: VolumeSettings) -> dict[str, tuple[str, str]]:
    named = {
        FIT_SET: (settings.image, settings.label),
        "val": (settings.val_images, settings.val_labels),
        "test": (settings.test_images, settings.test_labels),
    }
    return {role: (images, labels) for role, (images, labels) in named.items() if images and labels}
