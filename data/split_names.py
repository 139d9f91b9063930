"""The training, validation and test splits, under the names that datasets give them."""

from pathlib import Path

from data.input_errors import InputError
from data.text_files import read_json

SPLITS = ("train", "val", "test")
_ALIASES = {"training": "train", "valid": "val", "validation": "val"} | {split: split for split in SPLITS}


def split_named(name: str) -> str | None:
    """`Validation` gives `val`; a name that is no split's gives None."""
    return _ALIASES.get(name.lower())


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
