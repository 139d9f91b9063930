"""The training, validation and test splits, under the names that datasets give them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from data.formats.text import read_json
from engines.errors import InputError

SPLITS = ("train", "val", "test")
_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLER = re.compile(
    r"(data|dataset|set|split|folder|dir|file|image|img|photo|pic|picture|scan|sample|seg|jpg|png)s?|(19|20)\d\d|v\d+"
)
_WORD = re.compile(r"[vV]\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]+")
_JOINED = re.compile(rf"({'|'.join(_WORDS)})(set|data|dataset|images)")


@dataclass
class SplitChoice:
    """The `task.splits` section: each split's name in the data, where names alone do not settle it."""

    train: str | None = None
    val: str | None = None
    test: str | None = None


def split_named(name: str) -> str | None:
    """`Validation`, `dev` and `val2017` give `val`; `Train Data` gives `train`; `train_station` gives None."""
    split, others = _parts(name)
    return None if others else split


def split_mentioned(name: str) -> str | None:
    """For names that are no class's, such as a table's: `trainLabels` and `Testing_groundtruth` each mention one."""
    return _parts(name)[0]


def find_splits(names: Iterable[str], origin: object, choice: SplitChoice | None = None) -> dict[str, str]:
    """Split -> its name, among the sibling `names` in `origin`. Two names for one split are refused.

    Siblings say more than one name does: `cars_train` is a split beside `cars_test`, and `test1` beside `train`.
    Give a `choice` if the recipe has the `task.splits` keys, so that messages name them.
    """
    names = sorted(names)
    chosen = {split: name for split, name in (asdict(choice) if choice else {}).items() if name}
    for split, name in chosen.items():
        if name not in names:
            raise InputError(f"task.splits.{split}: {origin} has no '{name}'. Choose from: {', '.join(names[:20])}.")
    if len(set(chosen.values())) < len(chosen):
        raise InputError("task.splits gives two splits the same name. Give each its own.")
    families: dict[tuple[str, ...], list[tuple[str, str]]] = defaultdict(list)
    for name in names:
        found, others = _parts(name)
        if found:
            families[tuple(word for word in others if not word.isdigit())].append((found, name))
    candidates = defaultdict(list)
    for family in families.values():
        kinds = {split for split, _ in family}
        for split, name in family:
            is_split = split_named(name) or ("train" in kinds and len(kinds) > 1)
            if is_split and split not in chosen and name not in chosen.values():
                candidates[split].append(name)
    for split, rivals in candidates.items():
        if len(rivals) > 1:
            fix = f"Choose with task.splits.{split}={rivals[0]}" if choice else "Merge them, or rename one"
            raise InputError(f"{origin} has {' and '.join(rivals)}, and each could be the {split} split. {fix}.")
        chosen[split] = rivals[0]
    return {split: chosen[split] for split in SPLITS if split in chosen}


def _parts(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The one split that a name mentions, if any, and its words that are neither that nor mere filling."""
    words = [word.lower() for word in _WORD.findall(unicodedata.normalize("NFKC", name))]
    words = [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in words]
    splits = {_WORDS[word] for word in words if word in _WORDS}
    others = tuple(word for word in words if word not in _WORDS and not _FILLER.fullmatch(word))
    return splits.pop() if len(splits) == 1 else None, others


def read_folder_splits(listing: Path) -> dict[str, str]:
    """Folder name -> split, from a `split.json` such as {"train": ["a", "b"], "val": ["c"]}."""
    stated = read_json(listing)
    misshapen = InputError(f'{listing} must map train, val and test to lists of folders, as in {{"train": ["a"]}}.')
    splits: dict[str, str] = {}
    for key, names in stated.items() if isinstance(stated, dict) else ():
        split = split_named(key)
        if split is None or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise misshapen
        for name in names:
            if name in splits:
                raise InputError(f"{listing} lists {name} twice. Put each folder in one split.")
            splits[name] = split
    if not splits:
        raise misshapen
    return splits
