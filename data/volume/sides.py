"""Telling from their names which classes are each other's mirror images."""

import re
from collections import defaultdict
from collections.abc import Mapping

_SIDES = {"left": 0, "l": 0, "lt": 0, "lh": 0, "right": 1, "r": 1, "rt": 1, "rh": 1}


def left_right_pairs(names_by_id: Mapping[int, str]) -> list[list[int]]:
    """[left id, right id] for names that differ only in their side: `kidney_left`, `Left-Putamen`, `LungL`."""
    sides: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)
    for label, name in names_by_id.items():
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        for place, word in enumerate(words):
            if word in _SIDES:
                sides[*words[:place], *words[place + 1 :]][_SIDES[word]] = label
    return sorted([pair[0], pair[1]] for pair in sides.values() if len(set(pair.values())) == 2)
