"""The `dataset.json` of a Decathlon or nnU-Net folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data.formats.text import read_json
from engines.errors import InputError


@dataclass(frozen=True)
class Description:
    """Whatever the file does not state is empty."""

    channel_names: list[str] = field(default_factory=list)
    class_names: dict[int, str] = field(default_factory=dict)  # by rising id, without the ignore label
    regions: dict[str, list[int]] = field(default_factory=dict)  # every foreground entry, if one joins several ids
    region_order: list[int] = field(default_factory=list)  # the id that each region is painted with, in turn
    ignore_id: int | None = None  # marks the voxels that nobody labelled
    listed: list[tuple[Path, Path | None]] = field(default_factory=list)  # the Decathlon's (image, label) pairs
    case_count: int | None = None
    file_ending: str = ""


def read_description(path: Path) -> Description:
    stated = read_json(path) if path.exists() else {}
    try:
        channels = stated.get("channel_names", stated.get("modality", {}))
        return Description(
            [str(channels[key]) for key in sorted(channels, key=int)],
            *_labels(stated.get("labels", {}), stated.get("regions_class_order") or [], path),
            [_listed_files(entry, path.parent) for entry in stated.get("training", [])],
            None if stated.get("numTraining") is None else int(stated["numTraining"]),
            str(stated.get("file_ending") or ""),
        )
    except InputError:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f'{path} is not a dataset description ({error!r}). It should look like {{"channel_names": {{"0": "MRI"}}, '
            '"labels": {"background": 0, "liver": 1}}.'
        ) from error


def _listed_files(entry: dict[str, str], root: Path) -> tuple[Path, Path | None]:
    label = root / entry["label"].replace("\\", "/") if entry.get("label") else None
    return root / entry["image"].replace("\\", "/"), label


def _labels(
    labels: dict[str, Any], order: list[Any], path: Path
) -> tuple[dict[int, str], dict[str, list[int]], list[int], int | None]:
    if isinstance(labels.get("0"), dict):  # Learn2Reg has one table per modality
        labels = labels["0"]
    if all(key.strip().isdecimal() for key in labels):
        entries = [(str(name), [int(key)]) for key, name in labels.items()]
    else:
        entries = [(name, sorted(map(int, ids if isinstance(ids, list) else [ids]))) for name, ids in labels.items()]
    order = [int(label) for label in order]
    used = {*order, *(label for _, ids in entries for label in ids)}
    single = {ids[0]: name for name, ids in entries if len(ids) == 1}
    if len({tuple(ids) for _, ids in entries if ids}) < len(entries) or not all(0 <= label < 2**31 for label in used):
        raise InputError(f"{path} repeats a label id or has one out of range. Give each label its own, from 0 upward.")
    ignore_id = next((label for label, name in single.items() if label and name.strip().lower() == "ignore"), None)
    regions = {name: ids for name, ids in entries if ids not in ([0], [ignore_id])}
    if len(single) == len(entries) and not order:
        regions = {}
    elif any({0, ignore_id} & set(ids) for ids in regions.values()) or ignore_id in order:
        raise InputError(f"{path} has a region that holds the background or the ignore label. Take that id out.")
    elif order and len(order) != len(regions):
        raise InputError(f"{path} has {len(order)} ids in regions_class_order. Give one for each of {list(regions)}.")
    elif astray := [name for name, label in zip(regions, order, strict=False) if label not in regions[name]]:
        raise InputError(
            f"{path}: regions_class_order paints '{astray[0]}' with an id outside it. It follows the order of the "
            "labels, so if the keys were sorted, put them back; else give each region one of its own ids."
        )
    names = {label: single.get(label, f"label_{label}") for label in sorted(used) if label != ignore_id}
    return names, regions, order, ignore_id
