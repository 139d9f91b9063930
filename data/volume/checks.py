"""Checking a whole data set before training, and listing every fault at once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from data.formats.decathlon import Case, Layout, patients
from data.formats.scans import channel_number, find_scans, volume_stem
from data.formats.scans.files import volume_suffix
from data.volume.case_summary import CaseSummary
from engines.errors import InputError, warn
from engines.files import walk

Findings = Mapping[Case, CaseSummary | InputError]


def require_sound(
    findings: Findings, training: Sequence[Case], layout: Layout | None, known_ids: Sequence[int], leaks: Sequence[str]
) -> dict[Case, CaseSummary]:
    """The summaries of the `training` cases, unless anything is wrong with any case. Doubts are only warned of.

    `known_ids` are those of the model that training starts from.
    """
    summaries = {case: found for case, found in findings.items() if isinstance(found, CaseSummary)}
    faults = [*_layout_faults(layout)] if layout else []
    faults += [str(found) for found in findings.values() if not isinstance(found, CaseSummary)]
    faults += [*_channel_faults(summaries, layout), *_label_faults(summaries, training, layout, known_ids), *leaks]
    if len(faults) > 1:
        raise InputError(f"The data has {len(faults)} faults:\n" + "\n".join(f"- {fault}" for fault in faults))
    if faults:
        raise InputError(faults[0])
    for case, summary in summaries.items():
        if summary.share_beyond > 0.001:
            warn(
                f"{summary.share_beyond:.1%} of the labels in {case.label} lie beyond its scan, and are left out. "
                "Unless the scan was cropped, check their headers."
            )
    present = {label for case in training for label in summaries[case].label_ids}
    declared = layout.description.class_names if layout and present else {}
    if absent := [f"{name} ({label})" for label, name in declared.items() if label not in present]:
        warn(f"No training case has the classes {', '.join(absent)}, so the model cannot learn them.")
    return {case: summaries[case] for case in training}


def leak_faults(
    findings: Findings, training: Sequence[Case], held_out: Sequence[Case], layout: Layout | None, group_by: str
) -> Iterator[str]:
    """Held-out cases that training would see too: the same voxels in any format, or the same patient."""
    digests = {case: found.digest for case, found in findings.items() if isinstance(found, CaseSummary)}
    # Two data sets may each have a sub-01, so names are compared only within one.
    listed = {*layout.cases, *layout.test_cases} if layout else set()
    known = [case for case in findings if case in listed or not volume_suffix(case.images[0])]
    owners = dict(zip(known, patients(known, group_by), strict=True))
    scans, people = ({table.get(case): case for case in training if table.get(case)} for table in (digests, owners))
    for case in held_out:
        if twin := scans.get(digests.get(case)):
            yield f"{case.images[0]} is held out, but is the same scan as {twin.images[0]}, which trains. Remove one."
        elif twin := people.get(owners.get(case)):
            yield (
                f"{case.images[0]} is held out, but is of the same patient as {twin.images[0]}, which trains. Put them "
                "in one split; if they are two people, set task.group_by."
            )


def unread_files(folders: Iterable[Path], cases: Iterable[Case]) -> list[Path]:
    read = {file for case in cases for file in case.files}
    return [path for folder in folders if folder.is_dir() for path in walk(folder) if path not in read]


def _layout_faults(layout: Layout) -> Iterator[str]:
    stated, path, count = layout.description, layout.root / "dataset.json", len(layout.cases)
    if stated.case_count is not None and stated.case_count != count:
        mismatch = f"{path} says numTraining is {stated.case_count}, but there are {count} cases."
        if count < stated.case_count:
            yield f"{mismatch} Restore the others, or correct the number."
        else:
            warn(f"{mismatch} All are used.")
    scans = [scan for case in layout.cases for scan in (*case.images, case.label) if scan]
    if stated.file_ending and (others := [s for s in scans if not s.name.lower().endswith(stated.file_ending.lower())]):
        warn(
            f"{path} says file_ending is {stated.file_ending}. {len(others)} others, such as {others[0]}, are read too."
        )
    images, labels = layout.root / "imagesTr", layout.root / "labelsTr"
    labelled = {scan.stem for scan in find_scans(labels)} if labels.is_dir() else set()
    for file in unread_files([images, labels], layout.cases):
        name = file.name.partition(".")[0]
        case = name.rpartition("_")[0] if channel_number(Path(name)) is not None else name
        is_lost = case in labelled and not any(known.name == case for known in layout.cases)
        if is_lost and images in file.parents and not volume_suffix(file):
            yield f"{file} has labels, but is in a format that cannot be read. Convert it to NIfTI, NRRD or MHA."


def _channel_faults(summaries: Mapping[Case, CaseSummary], layout: Layout | None) -> Iterator[str]:
    if not summaries:
        return
    names = layout.description.channel_names if layout else []
    usual, frames = Counter((len(s.foreground), len(s.target_squares)) for s in summaries.values()).most_common(1)[0][0]
    expected = f"dataset.json lists {len(names)} ({', '.join(names)})" if names else f"most cases have {usual}"
    for case, summary in summaries.items():
        first = case.images[0]
        if channel_number(first) and volume_stem(first)[:-5] == Path(case.name).name:
            yield f"{first} is the first channel of its case. Restore {case.name}_0000, or renumber them from 0000."
        elif len(summary.foreground) != (len(names) or usual):
            yield f"{first} has {len(summary.foreground)} channels or frames, but {expected}. Make them agree."
        if len(summary.target_squares) != frames:
            yield f"{case.label} has {len(summary.target_squares)} frames, but most have {frames}. Make them agree."


def _label_faults(
    summaries: Mapping[Case, CaseSummary], training: Sequence[Case], layout: Layout | None, known_ids: Sequence[int]
) -> Iterator[str]:
    declared = {0, *layout.description.class_names} if layout and layout.description.class_names else set()
    described = {*layout.cases, *layout.test_cases} if layout and declared else set()
    learnt = declared.union(known_ids, *(summaries[case].label_ids for case in training if case in summaries))
    is_whole = all(case in summaries for case in training)  # else an unread case may hold the ids
    for case, summary in summaries.items():
        if case in described and (ids := sorted(set(summary.label_ids) - declared)):
            yield f"{case.label} has the label ids {ids[:8]}, which dataset.json lacks. Declare or renumber them."
        elif is_whole and (ids := sorted(set(summary.label_ids) - learnt)):
            yield (
                f"{case.label} has the label ids {ids[:8]}, which no training case has. Renumber them, or declare them "
                "in a dataset.json."
            )
