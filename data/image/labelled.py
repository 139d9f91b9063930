"""Labelled images for classification, whatever they come from."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from engines.errors import InputError
from engines.files import digest

Label = str | tuple[str, ...]  # a tuple where images may have several classes, or none


def classes_of(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label


@dataclass(frozen=True)
class LabelledImages:
    """Parallel sequences. `read(key)` gives an RGB image; a key's text names the sample."""

    keys: Sequence[Any]
    labels: Sequence[Label]
    read: Callable[[Any], Image.Image]
    digest: str  # of the source, unchanged when it moves

    def class_counts(self) -> dict[str, int]:
        return dict(sorted(Counter(name for label in self.labels for name in classes_of(label)).items()))

    def split(self, fraction: float) -> tuple["LabelledImages", "LabelledImages"]:
        """(train, held out): that fraction of each class with two images or more, chosen by a hash of the key.

        An image with several classes counts under its rarest. Every class keeps a training image.
        """
        counts, by_class = self.class_counts(), defaultdict(list)
        for index, label in enumerate(self.labels):
            by_class[min(classes_of(label), key=counts.__getitem__, default=None)].append(index)
        held_out: set[int] = set()
        for members in by_class.values():
            members.sort(key=lambda index: digest(os.fsencode(str(self.keys[index]))))
            held_out.update(members[: min(max(round(fraction * len(members)), 1), len(members) - 1)])
        train = Counter(
            name for index, label in enumerate(self.labels) if index not in held_out for name in classes_of(label)
        )
        held_out = {index for index in held_out if all(train[name] for name in classes_of(self.labels[index]))}
        return self._subset(sorted(set(range(len(self.keys))) - held_out)), self._subset(sorted(held_out))

    def _subset(self, indices: list[int]) -> "LabelledImages":
        return LabelledImages(
            [self.keys[i] for i in indices], [self.labels[i] for i in indices], self.read, self.digest
        )


class ClassificationDataset:
    """Samples are (view (3, S, S), class index), or with `multi_label`, (view, (classes,) of 0 and 1)."""

    def __init__(
        self,
        images: LabelledImages,
        classes: Sequence[str],
        view: Callable[[Image.Image], Tensor],
        multi_label: bool = False,
    ) -> None:
        self._images, self._view, self._multi_label = images, view, multi_label
        self._class_index = {name: index for index, name in enumerate(classes)}
        labelled = zip(images.keys, map(classes_of, images.labels), strict=True)
        if unknown := sorted(images.class_counts().keys() - set(classes)):
            example = next(key for key, names in labelled if unknown[0] in names)
            raise InputError(
                f"The classes {_listed(unknown)} (such as {example}) are not among those the model is trained on: "
                f"{_listed(classes)}. Rename or remove them, or start a new run that has training images of them."
            )
        for key, names in () if multi_label else labelled:
            if len(names) != 1:
                raise InputError(
                    f"{key} has {len(names)} labels, and this run gives each image one. Keep one, or start a new run "
                    "with task.multi_label=true."
                )

    def __len__(self) -> int:
        return len(self._images.keys)

    def __getitem__(self, index: int) -> tuple[Tensor, int | Tensor]:
        view = self._view(self._images.read(self._images.keys[index]))
        numbers = [self._class_index[name] for name in classes_of(self._images.labels[index])]
        if not self._multi_label:
            return view, numbers[0]
        target = torch.zeros(len(self._class_index))
        target[numbers] = 1
        return view, target

    def sample_name(self, index: int) -> str:
        return str(self._images.keys[index])

    def fingerprint(self) -> str:
        return self._images.digest


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
