"""Image classification. Small enough to copy as the start of a task of your own."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from data.file_lists import require_folder
from data.image import sources
from data.image.labelled import ClassificationDataset
from data.image.views import centre_view, random_view
from data.image_files import IMAGE_SUFFIXES, read_rgb
from engines import EvalSet, InferInput, Outputs, Step, Stream, Task, UserError
from funcs.image.evaluation import ScoreClasses
from funcs.image.settings import ClassifySettings
from models.image.backbones import Backbone, describe_backbone
from models.image.classifier import Classifier, SmallCNN


class ClassifyTask(Task):
    Settings = ClassifySettings
    settings: ClassifySettings
    eval_func_maps = {"classification": ScoreClasses}
    harmless_keys = ("root", "dataset")  # a moved folder; the data's fingerprint catches other data
    input_suffixes = IMAGE_SUFFIXES

    @property
    def _decode_size(self) -> int:
        return 2 * self.settings.image_size  # leaves detail for the smallest crops

    @cached_property
    def _splits(self) -> sources.Splits:
        s = self.settings
        if s.dataset:
            splits = sources.hub_dataset(s.dataset, s.dataset_subset, s.image_column, s.label_column)
        elif s.digits and not s.root:
            splits = sources.mnist_digits()
        else:
            splits = sources.class_folders(
                require_folder(s.root, "task.root", sources.FOLDER_LAYOUT), self._decode_size
            )
        return sources.with_validation(splits, s.val_fraction, s.dataset or s.root) if s.val_fraction else splits

    def prepare_data(self) -> None:
        if "train" not in self._splits:
            raise UserError(f"{self.settings.dataset or self.settings.root} has no train split. Add one.")
        if self.settings.digits and not (self.settings.root or self.settings.dataset):
            held_out, folder = self._splits["val"], self.run_dir / "samples"
            folder.mkdir(exist_ok=True)
            for key, label in list(zip(held_out.keys, held_out.labels, strict=True))[::50]:
                held_out.read(key).save(folder / f"digit_{label}_row_{key}.png")

    def derive_facts(self) -> dict[str, Any]:
        classes = sorted(set(self._splits["train"].labels))
        if len(classes) < 2:
            raise UserError(
                f"The training data has only the class {classes}. task.root should hold {sources.FOLDER_LAYOUT}."
            )
        return {"classes": classes, "backbone": self.settings.backbone and describe_backbone(self.settings.backbone)}

    def streams(self) -> Mapping[str, Stream]:
        view = partial(random_view, size=self.settings.image_size, augment=self.settings.augment)
        return {"train": Stream(ClassificationDataset(self._splits["train"], self.facts["classes"], view))}

    def eval_sets(self) -> Mapping[str, EvalSet]:
        view = partial(centre_view, size=self.settings.image_size)
        return {
            name: EvalSet(
                ClassificationDataset(self._splits[name], self.facts["classes"], view),
                kind="classification",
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
        return Classifier(backbone, backbone.width, len(self.facts["classes"]), s.dropout)

    def init_weights(self, model: Classifier) -> None:
        if self.settings.backbone and isinstance(model.backbone, Backbone):
            model.backbone.load_pretrained(self.settings.backbone)

    def loss(self, model: Classifier, batch: tuple[Tensor, Tensor], step: Step) -> Tensor:
        images, labels = batch
        return F.cross_entropy(model(images), labels, label_smoothing=self.settings.label_smoothing)

    def read_input(self, item: InferInput) -> Tensor:
        return centre_view(read_rgb(item.path, at_least=self._decode_size), self.settings.image_size)

    def infer(self, model: Classifier, loaded: Tensor, outputs: Outputs) -> dict[str, Any]:
        confidence, index = model(loaded[None].to(self.device))[0].float().softmax(0).max(0)
        return {"label": self.facts["classes"][int(index)], "confidence": round(float(confidence), 6)}

    def describe(self) -> str:
        s = self.settings
        network = f"a {len(s.widths)}-stage convolutional network"
        if s.backbone:
            network = f"a linear head on the {'frozen' if s.freeze_backbone else 'fine-tuned'} backbone {s.backbone}"
        return (
            f"Images were classified into {len(self.facts['classes'])} classes by {network}, trained with "
            f"cross-entropy on random {s.image_size} px crops."
        )
