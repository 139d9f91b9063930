"""Labelled images for classification, whatever they come from."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from data.input_errors import InputError


@dataclass(frozen=True)
class LabelledImages:
    """Parallel sequences. `read(key)` gives an RGB image; a key's text names the sample."""

    keys: Sequence[Any]
    labels: Sequence[str]
    read: Callable[[Any], Image.Image]
    digest: str  # of the source, unchanged when it moves

    def split(self, fraction: float) -> tuple["LabelledImages", "LabelledImages"]:
        """(train, held out): that fraction of each class with two images or more, chosen by a hash of the key."""
        by_class = defaultdict(list)
        for index, label in enumerate(self.labels):
            by_class[label].append(index)
        held_out: set[int] = set()
        for members in by_class.values():
            members.sort(key=lambda index: hashlib.sha256(os.fsencode(str(self.keys[index]))).digest())
            held_out.update(members[: min(max(round(fraction * len(members)), 1), len(members) - 1)])
        return self._subset(sorted(set(range(len(self.keys))) - held_out)), self._subset(sorted(held_out))

    def _subset(self, indices: list[int]) -> "LabelledImages":
        return LabelledImages(
            [self.keys[i] for i in indices], [self.labels[i] for i in indices], self.read, self.digest
        )


class ClassificationDataset:
    """Samples are (view (3, S, S), class index)."""

    def __init__(self, images: LabelledImages, classes: Sequence[str], view: Callable[[Image.Image], Tensor]) -> None:
        self._images, self._view = images, view
        self._class_index = {name: index for index, name in enumerate(classes)}
        if unknown := sorted(set(images.labels) - set(classes)):
            example = images.keys[list(images.labels).index(unknown[0])]
            raise InputError(
                f"The classes {unknown} (such as {example}) are not among those the model is trained on: "
                f"{', '.join(classes)}. Rename or remove them, or start a new run that has training images of them."
            )

    def __len__(self) -> int:
        return len(self._images.keys)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._view(self._images.read(self._images.keys[index])), self._class_index[self._images.labels[index]]

    def sample_name(self, index: int) -> str:
        return str(self._images.keys[index])

    def fingerprint(self) -> str:
        return self._images.digest
