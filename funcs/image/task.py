"""Image classification."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, cast

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from data.file_lists import describe_dataset, require_apart, require_folder
from data.image import sources
from data.image.class_folders import FOLDER_LAYOUT
from data.image.hub_rows import hub_source
from data.image.label_tables import LayoutKeys
from data.image.labelled import ClassificationDataset, LabelledImages, classes_of
from data.image.layouts import read_layout
from data.image.pictures import Picture
from data.image.transforms import Square
from data.split_names import SPLITS
from engines import EvalSet, InferInput, Outputs, Step, Stream, UserError
from engines.hub import split_revision
from funcs.image.evaluation import ScoreClasses, ScoreLabelSets
from funcs.image.feature_cache import CachedImages
from funcs.image.picture_task import PictureTask
from funcs.image.settings import ClassifySettings
from models.image.classifier import Classifier, SmallCNN


class ClassifyTask(PictureTask[ClassifySettings]):
    Settings = ClassifySettings
    eval_func_maps = {"classification": ScoreClasses, "multi_label": ScoreLabelSets}
    # Where the data is and how to read it: its fingerprint catches other data.
    harmless_keys = ("root", "dataset", "labels", "cache_dir", "max_matrix_classes")
    inference_keys = ("dataset_subset", "image_column", "label_column", "label_separator", "splits", "threshold")

    @property
    def backbone_size(self) -> int:
        return self.settings.image_size

    @cached_property
    def _square(self) -> Square:
        return Square(self.settings.image_size, self.settings.whole_picture)

    @property
    def _multi_label(self) -> bool:
        return self.facts["multi_label"]

    @cached_property
    def _source(self) -> sources.Source:
        s = self.settings
        keys = LayoutKeys(
            labels=s.labels,
            image_column=None if s.image_column == ClassifySettings.image_column else s.image_column,
            label_column=None if s.label_column == ClassifySettings.label_column else s.label_column,
            label_separator=s.label_separator,
            multi_label=s.multi_label,
            splits=s.splits,
            group_column=s.group_column,
        )
        flattens = bool(self.facts) and self.bands.flattens
        if s.dataset:
            (name, revision), columns = split_revision(s.dataset), (s.image_column, s.label_column)
            return hub_source(name, s.dataset_subset, *columns, s.splits, s.group_column, flattens, revision)
        if s.digits and not s.root:
            return sources.Source(sources.mnist_digits(), "MNIST")
        root = require_folder(s.root, "task.root", FOLDER_LAYOUT)
        layout = read_layout(root, keys)
        if s.group_pattern:
            layout = replace(layout, groups=self.groups_by_pattern(chain(*layout.labels.values())))
        if s.group_pattern or s.group_column:
            groups = {split: filter(None, map(layout.groups.get, names)) for split, names in layout.labels.items()}
            require_apart(groups, "task.group_pattern" if s.group_pattern else "task.group_column")
        return sources.folder_source(root, layout, self._square.decode_size, flattens)

    @cached_property
    def _splits(self) -> sources.Splits:
        s = self.settings
        return sources.with_validation(self._source.splits, s.val_fraction, self.hold_out, s.dataset or s.root)

    @cached_property
    def _training_images(self) -> LabelledImages:
        is_given = self._source.splits.keys() - {"train"} and not self.bands.flattens
        return sources.without_copies(self._splits) if is_given else self._splits["train"]

    def prepare_data(self) -> None:
        if "train" not in self._splits:
            origin = self.settings.dataset or self.settings.root
            rest = f" Left out: {self._source.left_out}." if self._source.left_out else ""
            raise UserError(f"{origin} has no labelled train split.{rest} Add one, or name it with task.splits.train.")
        if self.settings.digits and not (self.settings.root or self.settings.dataset):
            held_out = self._splits["val"]
            with self.replacing("samples", shared=True) as folder:
                for key, label in list(zip(held_out.keys, held_out.labels, strict=True))[::50]:
                    cast(Image.Image, held_out.reader.read(key)).save(folder / f"digit_{label}_row_{key}.png")

    def derive_facts(self) -> dict[str, Any]:
        s, classes = self.settings, list(self._splits["train"].class_counts())
        labels = (label for images in self._splits.values() for label in images.labels)
        multi_label = any(len(classes_of(label)) != 1 for label in labels) if s.multi_label is None else s.multi_label
        if len(classes) < (1 if multi_label else 2):
            raise UserError(f"The training data has only the class {classes}. task.root should hold {FOLDER_LAYOUT}.")
        train = self._splits["train"]
        return {"class_names": classes, "multi_label": multi_label, **self.picture_facts(train.reader.read, train.keys)}

    def describe_data(self) -> str:
        sizes = {name: len(self._splits[name].keys) for name in SPLITS if name in self._splits}
        sizes["train"] = len(self._training_images.keys)
        origin = self._source.origin + (", with any number of classes each" if self._multi_label else "")
        said = describe_dataset(origin, sizes, "images", self._training_images.class_counts(), self._source.left_out)
        return f"{said}\nThe model takes {self.bands}."

    def images(self, split: str, view: Callable[[Picture], Tensor] | None = None) -> ClassificationDataset:
        images, classes = self._training_images if split == "train" else self._splits[split], self.facts["class_names"]
        return ClassificationDataset(images, classes, self.bands, view or self._square.plain, self._multi_label)

    @cached_property
    def _cached(self) -> dict[str, CachedImages]:
        cache = self.feature_cache(asdict(self._square), as_maps=False)
        return {split: CachedImages(self.images(split), cache) for split in ("train", "val") if split in self._splits}

    def fill_caches(self, rank: int, ranks: int) -> None:
        for cached in self._cached.values() if self.uses_cache else ():
            cached.cache.fill(cached.keys, cached.images.view, rank, ranks, self.num_workers)

    def streams(self) -> Mapping[str, Stream]:
        self.in_training = True
        view = partial(self._square.random, augment=self.settings.augment, is_photo=not self.bands.low)
        return {"train": Stream(self._cached["train"] if self.uses_cache else self.images("train", view))}

    def eval_sets(self) -> Mapping[str, EvalSet]:
        cached = self._cached if self.uses_cache and self.in_training else {}
        return {
            name: EvalSet(
                cached.get(name) or self.images(name),
                kind="multi_label" if self._multi_label else "classification",
                in_training=name != "test",
            )
            for name in ("val", "test")
            if name in self._splits and self._splits[name].keys
        }

    def build_model(self) -> Classifier:
        s = self.settings
        backbone = self.build_backbone() or SmallCNN(s.widths, self.bands.count)
        return Classifier(backbone, backbone.width, len(self.facts["class_names"]), s.dropout)

    def loss(self, model: Classifier, batch: tuple[Tensor, Tensor], step: Step) -> Tensor:
        images, labels = batch
        smoothing = self.settings.label_smoothing
        if self._multi_label:
            return F.binary_cross_entropy_with_logits(model(images), labels * (1 - smoothing) + smoothing / 2)
        return F.cross_entropy(model(images), labels, label_smoothing=smoothing)

    def read_input(self, item: InferInput) -> Tensor:
        return self._square.plain(self.bands.open(item.path, self.page_of(item), at_least=self._square.decode_size))

    def convert_input(self, value: Any) -> Tensor:
        return self._square.plain(self.bands.from_memory(value))

    def infer_batch(
        self, model: Classifier, loaded: Sequence[Tensor], outputs: Sequence[Outputs]
    ) -> list[dict[str, Any]]:
        classes, logits = self.facts["class_names"], model(torch.stack(list(loaded)).to(self.device)).float()
        probabilities = (logits.sigmoid() if self._multi_label else logits.softmax(dim=1)).cpu()
        confidences, indices = probabilities.max(dim=1)
        lines: list[dict[str, Any]] = [
            {"label": classes[index], "confidence": round(confidence, 6)}
            for confidence, index in zip(confidences.tolist(), indices.tolist(), strict=True)
        ]
        for line, row in zip(lines, probabilities, strict=True) if self._multi_label else ():
            ranked = row.argsort(descending=True, stable=True)[: int((row >= self.settings.threshold).sum())]
            line["labels"] = [classes[index] for index in ranked]
            line["confidences"] = [round(value, 6) for value in row[ranked].tolist()]
        return lines

    def describe(self) -> str:
        s = self.settings
        network = f"a {len(s.widths)}-stage convolutional network"
        if s.backbone:
            network = f"a linear head on the {'frozen' if s.freeze_backbone else 'fine-tuned'} backbone {s.backbone}"
        loss = "binary cross-entropy" if self._multi_label else "cross-entropy"
        return (
            f"Images were classified into {len(self.facts['class_names'])} classes by {network}, trained with {loss} "
            f"at {s.image_size} px, {'without' if self.uses_cache else 'with'} augmentation."
        )
