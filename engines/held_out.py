"""Which samples were held out: drawn once for a run, and then stored by name in each checkpoint."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from engines.errors import UserError, warn
from engines.files import content_digests, digest

Draw = Callable[[list[int]], Iterable[int]]
_WITNESSES = 64  # training samples by which the same data is known, even with every held-out one gone


class HeldOut:
    """`record` maps a split to its samples' `names` and `contents`. None: a run drew splits, and did not store them."""

    def __init__(self, record: Mapping[str, Any] | None) -> None:
        self.record, self._was_stored = dict(record or {}), record is not None
        self.redrawn: set[str] = set()  # as that run drew them, provided that its data is unchanged

    def split(
        self, split: str, names: Sequence[str], draw: Draw, groups: Sequence[Any] | None, files: Sequence[Path] | None
    ) -> tuple[list[int], list[int]]:
        names = [str(name) for name in names]
        groups = [_label(group) for group in groups] if groups is not None else [None] * len(names)
        contents = [each[:16] for each in content_digests(files)] if files is not None else []
        if len(groups) != len(names) or len(contents) not in (0, len(names)):
            raise UserError(f"hold_out has {len(names)} names, and takes as many groups and files.")
        for name, times in Counter(names).most_common(1):
            if times > 1:
                raise UserError(
                    f"hold_out has {times} samples named '{name}'. Name each by its path below the data's root."
                )
        units = _units(len(names), [groups, [each if each != "unreadable" else None for each in contents]])
        held = self._stored(split, names, contents) if split in self.record else None
        if held is None:
            units = units if self._was_stored else list(range(len(names)))
            drawn = set(draw(sorted(set(units))))
            held = [index for index, unit in enumerate(units) if unit in drawn]
            others = [index for index, unit in enumerate(units) if unit not in drawn]
            witnesses = others[:: len(others) // _WITNESSES + 1]
            self.record[split] = {
                "names": [names[index] for index in held],
                "contents": [contents[index] for index in held if contents],
                "witnesses": [contents[index] if contents else _hidden(names[index]) for index in witnesses],
                "grouped": self._was_stored,
            }
            self.redrawn |= set() if self._was_stored else {split}
        units = units if self.record[split]["grouped"] else list(range(len(names)))
        taken = {units[index] for index in held}
        train = [index for index, unit in enumerate(units) if unit not in taken]
        if extra := len(names) - len(train) - len(held):
            warn(f"Left out {extra:,} new sample(s): they copy a held-out one, or share its group.")
        return train, held

    def _stored(self, split: str, names: Sequence[str], contents: Sequence[str]) -> list[int] | None:
        """None for data whose files have nothing in common with the run's."""
        record = self.record[split]
        places = {name: index for index, name in enumerate(names)}
        if not all(name in places for name in record["names"]):  # an export's, or renamed files
            places |= {
                key: index for index, name in enumerate(names) for key in (_hidden(name), *contents[index : index + 1])
            }
        stored_contents = record["contents"] or record["names"]
        found = [
            places.get(name, places.get(each)) for name, each in zip(record["names"], stored_contents, strict=True)
        ]
        if None not in found:
            return sorted({index for index in found if index is not None})
        if not contents or any(key in places for key in (*stored_contents, *record["witnesses"])):
            raise UserError(
                f"{found.count(None):,} of the samples that this run held out as '{split}' are gone, such as "
                f"{record['names'][found.index(None)]}. Put them back, under the same names, or start a new run; "
                "train.init_from keeps the weights, though they have then seen some of its validation samples."
            )
        return None


def draw_share(names: Sequence[str], share: float, candidates: list[int]) -> list[int]:
    """At least one on each side."""
    if not 0 < share < 1:
        raise UserError(f"hold_out was given the share {share}; it must be above 0 and below 1.")
    if len(candidates) < 2:
        raise UserError("No sample can be held out: they are all copies of each other, or of one group. Add others.")
    count = min(max(round(share * len(candidates)), 1), len(candidates) - 1)
    return sorted(candidates, key=lambda index: digest(names[index]))[:count]


def without_names(record: Mapping[str, Any]) -> dict[str, Any]:
    """For an export: a file's name may name a patient."""
    return {split: entry | {"names": list(map(_hidden, entry["names"]))} for split, entry in record.items()}


def _label(group: Any) -> Hashable | None:
    """A tensor hashes by its address, and a table's missing value is NaN."""
    value = group.item() if hasattr(group, "item") else group
    return None if isinstance(value, float) and math.isnan(value) else value


def _hidden(name: str) -> str:
    return name if name.startswith("\0") else f"\0{digest(name)[:16]}"


def _units(count: int, labellings: Iterable[Sequence[Hashable | None]]) -> list[int]:
    """For each sample, the first that it is tied to by a chain of equal labels."""
    parents = list(range(count))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    for labels in labellings:
        firsts: dict[Hashable, int] = {}
        for index, label in enumerate(labels):
            if label is not None and (first := firsts.setdefault(label, index)) != index:
                low, high = sorted((root(first), root(index)))
                parents[high] = low
    return list(map(root, range(count)))
