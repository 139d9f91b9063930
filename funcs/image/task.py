"""Image classification."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data.file_lists import describe_dataset, require_folder
from data.formats.images import IMAGE_SUFFIXES, read_rgb, rgb_from
from data.image import sources
from data.image.class_folders import FOLDER_LAYOUT
from data.image.label_tables import LayoutKeys
from data.image.labelled import ClassificationDataset, classes_of
from data.image.layouts import read_layout
from data.image.transforms import centre_view, random_view
from data.split_names import SPLITS
from engines import EvalSet, InferInput, Outputs, Step, Stream, Task, UserError
from funcs.image.evaluation import ScoreClasses, ScoreLabelSets
from funcs.image.settings import ClassifySettings
from models.image.backbones import Backbone, describe_backbone
from models.image.classifier import Classifier, SmallCNN


class ClassifyTask(Task[ClassifySettings]):
    Settings = ClassifySettings
    eval_func_maps = {"classification": ScoreClasses, "multi_label": ScoreLabelSets}
    # Where the data is and how to read it: its fingerprint catches other data.
    harmless_keys = ("root", "dataset", "labels", "max_matrix_classes")
    inference_keys = ("dataset_subset", "image_column", "label_column", "label_separator", "splits", "threshold")
    input_suffixes = IMAGE_SUFFIXES

    @property
    def _decode_size(self) -> int:
        return 2 * self.settings.image_size  # leaves detail for the smallest crops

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
        )
        if s.dataset:
            return sources.hub_source(s.dataset, s.dataset_subset, s.image_column, s.label_column, s.splits)
        if s.digits and not s.root:
            return sources.Source(sources.mnist_digits(), "MNIST")
        root = require_folder(s.root, "task.root", FOLDER_LAYOUT)
        return sources.folder_source(root, read_layout(root, keys), self._decode_size)

    @cached_property
    def _splits(self) -> sources.Splits:
        s, splits = self.settings, self._source.splits
        return sources.with_validation(splits, s.val_fraction, s.dataset or s.root) if s.val_fraction else splits

    def prepare_data(self) -> None:
        if "train" not in self._splits:
            origin = self.settings.dataset or self.settings.root
            rest = f" Left out: {self._source.left_out}." if self._source.left_out else ""
            raise UserError(f"{origin} has no labelled train split.{rest} Add one, or name it with task.splits.train.")
        if self.settings.digits and not (self.settings.root or self.settings.dataset):
            held_out, folder = self._splits["val"], self.run_dir / "samples"
            folder.mkdir(exist_ok=True)
            for key, label in list(zip(held_out.keys, held_out.labels, strict=True))[::50]:
                held_out.read(key).save(folder / f"digit_{label}_row_{key}.png")

    def derive_facts(self) -> dict[str, Any]:
        s, classes = self.settings, list(self._splits["train"].class_counts())
        labels = (label for images in self._splits.values() for label in images.labels)
        multi_label = any(len(classes_of(label)) != 1 for label in labels) if s.multi_label is None else s.multi_label
        if len(classes) < (1 if multi_label else 2):
            raise UserError(f"The training data has only the class {classes}. task.root should hold {FOLDER_LAYOUT}.")
        backbone = s.backbone and describe_backbone(s.backbone)
        return {"class_names": classes, "multi_label": multi_label, "backbone": backbone}

    def describe_data(self) -> str:
        sizes = {name: len(self._splits[name].keys) for name in SPLITS if name in self._splits}
        origin = self._source.origin + (", with any number of classes each" if self._multi_label else "")
        return describe_dataset(origin, sizes, "images", self._splits["train"].class_counts(), self._source.left_out)

    def streams(self) -> Mapping[str, Stream]:
        view = partial(random_view, size=self.settings.image_size, augment=self.settings.augment)
        dataset = ClassificationDataset(self._splits["train"], self.facts["class_names"], view, self._multi_label)
        return {"train": Stream(dataset)}

    def eval_sets(self) -> Mapping[str, EvalSet]:
        view = partial(centre_view, size=self.settings.image_size)
        return {
            name: EvalSet(
                ClassificationDataset(self._splits[name], self.facts["class_names"], view, self._multi_label),
                kind="multi_label" if self._multi_label else "classification",
                in_training=name != "test",
            )
            for name in ("val", "test")
            if name in self._splits and self._splits[name].keys
        }

    def build_model(self) -> Classifier:
        s = self.settings
        backbone = (
            Backbone(self.facts["backbone"], s.image_size, s.freeze_backbone)
            if self.facts["backbone"]
            else SmallCNN(s.widths)
        )
        return Classifier(backbone, backbone.width, len(self.facts["class_names"]), s.dropout)

    def init_weights(self, model: Classifier) -> None:
        if self.settings.backbone and isinstance(model.backbone, Backbone):
            model.backbone.load_pretrained(self.settings.backbone)

    def loss(self, model: Classifier, batch: tuple[Tensor, Tensor], step: Step) -> Tensor:
        images, labels = batch
        smoothing = self.settings.label_smoothing
        if self._multi_label:
            return F.binary_cross_entropy_with_logits(model(images), labels * (1 - smoothing) + smoothing / 2)
        return F.cross_entropy(model(images), labels, label_smoothing=smoothing)

    def read_input(self, item: InferInput) -> Tensor:
        return centre_view(read_rgb(item.path, at_least=self._decode_size), self.settings.image_size)

    def convert_input(self, value: Any) -> Tensor:
        return centre_view(rgb_from(value), self.settings.image_size)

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
        return (
            f"Images were classified into {len(self.facts['class_names'])} classes by {network}, trained with "
            f"{'binary ' if self._multi_label else ''}cross-entropy on random {s.image_size} px crops."
        )
