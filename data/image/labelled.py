"""Labelled images for classification, whatever they come from."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from data.formats.rasters import Raster
from data.image.bands import Bands
from data.image.pictures import Picture
from engines.errors import InputError
from engines.files import digest

Label = str | tuple[str, ...]  # a tuple where images may have several classes, or none


def classes_of(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label


class Reader:
    """Gives a source's samples by their keys."""

    def read(self, key: Any) -> Image.Image | Raster:
        raise NotImplementedError

    def contents(self, keys: Sequence[Any]) -> list[str]:
        """A digest of each, whatever it is called."""
        raise NotImplementedError

    def files(self, keys: Sequence[Any]) -> list[Path]:
        """Each one's; empty if they lie in no file of their own."""
        return []


@dataclass(frozen=True)
class LabelledImages:
    """Parallel sequences. A key's text names the sample."""

    keys: Sequence[Any]
    labels: Sequence[Label]
    reader: Reader
    digest: str  # of the source, unchanged when it moves
    groups: Mapping[Any, str] = field(default_factory=dict)  # key -> patient or other id, where it has one

    def class_counts(self) -> dict[str, int]:
        return dict(sorted(Counter(name for label in self.labels for name in classes_of(label)).items()))

    def draw(self, fraction: float, candidates: Sequence[int]) -> list[int]:
        """That fraction of each class with two candidates or more, chosen by a hash of the key.

        An image with several classes counts under its rarest. Every class keeps a training image, though a chosen
        image takes its whole group with it.
        """
        counts, by_class = self.class_counts(), defaultdict(list)
        for index in candidates:
            by_class[min(classes_of(self.labels[index]), key=counts.__getitem__, default=None)].append(index)
        groups, chosen = [self.groups.get(key, index) for index, key in enumerate(self.keys)], set()
        for members in by_class.values():
            members.sort(key=lambda index: digest(os.fsencode(str(self.keys[index]))))
            chosen.update(members[: min(max(round(fraction * len(members)), 1), len(members) - 1)])
        leaving, labelled = {groups[index] for index in chosen}, list(zip(groups, self.labels, strict=True))
        trained = {name for group, label in labelled if group not in leaving for name in classes_of(label)}
        needed = {group for group, label in labelled if not trained.issuperset(classes_of(label))}
        return sorted(index for index in chosen if groups[index] not in needed)

    def subset(self, indices: Sequence[int]) -> "LabelledImages":
        return replace(self, keys=[self.keys[i] for i in indices], labels=[self.labels[i] for i in indices])


class ClassificationDataset:
    """Samples are (view (bands, S, S), class index), or with `multi_label`, (view, (classes,) of 0 and 1)."""

    def __init__(
        self,
        images: LabelledImages,
        classes: Sequence[str],
        bands: Bands,
        view: Callable[[Picture], Tensor],
        multi_label: bool = False,
    ) -> None:
        self._images, self._bands, self._view, self._multi_label = images, bands, view, multi_label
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
        return self.view(index), self.target(index)

    def view(self, index: int) -> Tensor:
        key = self._images.keys[index]
        return self._view(self._bands.picture(self._images.reader.read(key), str(key)))

    def contents(self) -> list[str]:
        return self._images.reader.contents(self._images.keys)

    def target(self, index: int) -> int | Tensor:
        numbers = [self._class_index[name] for name in classes_of(self._images.labels[index])]
        if not self._multi_label:
            return numbers[0]
        target = torch.zeros(len(self._class_index))
        target[numbers] = 1
        return target

    def sample_name(self, index: int) -> str:
        return str(self._images.keys[index])

    def fingerprint(self) -> str:
        return self._images.digest

    def files(self) -> list[Path]:
        return self._images.reader.files(self._images.keys)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
