"""Semantic segmentation: a class for each pixel of a photo."""

import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from data.file_lists import describe_dataset, require_folder
from data.formats.images import IMAGE_SUFFIXES, as_rgb, read_rgb
from data.segmentation.folders import Layout, Pair, is_below, read_layout
from data.segmentation.masks import IGNORED, MaskCoding, balancing_weights, survey_masks
from data.segmentation.samples import MaskedPhotos, RandomCrops
from data.segmentation.shapes import write_shapes
from engines import EvalSet, InferInput, Outputs, Step, Stream, Summed, Task, UserError
from funcs.segmentation.evaluation import PixelScores
from funcs.segmentation.inference import Loaded, PhotoSegmenter
from funcs.segmentation.settings import SegmentSettings
from models.image.backbones import Backbone, describe_backbone
from models.segmentation.segmenter import Segmenter


class SegmentTask(Task[SegmentSettings]):
    Settings = SegmentSettings
    eval_func_maps = {"segmentation": PixelScores}
    harmless_keys = ("root", "inference")
    inference_keys = ("images", "masks", "mask_suffix", "splits", "annotations", "tile", "tile_overlap")
    input_suffixes = IMAGE_SUFFIXES

    # Data

    def prepare_data(self) -> None:
        count, folder = self.settings.demo_photos, self.run_dir / "shapes"
        if count and not self.settings.root:
            shutil.rmtree(folder, ignore_errors=True)
            write_shapes(folder / "train", count, seed=0)
            write_shapes(folder / "val", count // 8 * 2 + 1, seed=1)
            write_shapes(folder / "test", 3, seed=2)
            shutil.copytree(folder / "test" / "images", self.run_dir / "samples", dirs_exist_ok=True)

    @cached_property
    def root(self) -> Path:
        settings = self.settings
        root = settings.root or (self.run_dir / "shapes" if settings.demo_photos else None)
        return require_folder(root, "task.root", f"{settings.images}/ and {settings.masks}/, or COCO JSON")

    @cached_property
    def layout(self) -> Layout:
        settings = self.settings
        return read_layout(
            self.root, settings.images, settings.masks, settings.mask_suffix, settings.splits, settings.annotations
        )

    @cached_property
    def pairs(self) -> dict[str, list[Pair]]:
        return self.layout.pairs

    def derive_facts(self) -> dict[str, Any]:
        settings = self.settings
        if not self.pairs["train"]:
            raise UserError(f"task.root: {self.root} has no training photo with a mask. Put some in train/.")
        names, colours = (self._category_names(), []) if self.layout.categories else self._mask_classes()
        if len(settings.class_weights) not in (0, len(names)):
            raise UserError(f"task.class_weights needs a weight for each of the masks' {len(names)} classes.")
        backbone = describe_backbone(settings.backbone) if settings.backbone else None
        facts = {"class_names": names, "colours": colours, "backbone": backbone}
        if settings.class_balance and not settings.class_weights:
            masks = [pair.mask for pair in self.pairs["train"]]
            facts["class_weights"] = balancing_weights(masks, self._coding(facts), settings.class_balance)
        return facts

    def _mask_classes(self) -> tuple[list[str], list[list[int]]]:
        settings = self.settings
        count, colours = len(settings.class_names or settings.label_ids or settings.colours), settings.colours
        if not count:
            masks = (pair.mask for pairs in self.pairs.values() for pair in pairs if isinstance(pair.mask, Path))
            count, colours = survey_masks(masks, settings.ignore_labels, settings.ignore_colours)
        return settings.class_names or [f"#{bytes(rgb).hex()}" for rgb in colours] or [*map(str, range(count))], colours

    def _category_names(self) -> list[str]:
        settings = self.settings
        found = list(dict.fromkeys(filter(None, [settings.background, *self.layout.categories])))
        names = settings.class_names or found
        if settings.label_ids or settings.colours:
            raise UserError("task.label_ids and task.colours are for mask files. Unset them for COCO annotations.")
        if missing := [name for name in found if name not in names]:
            raise UserError(
                f"task.class_names lacks '{missing[0]}'. List task.background, which is '{settings.background}', and "
                f"the COCO categories: {', '.join(self.layout.categories)}."
            )
        if not 2 <= len(names) <= IGNORED:
            raise UserError(f"The COCO files in {self.root} give {len(names)} class(es); 2 to {IGNORED} are supported.")
        return names

    def describe_data(self) -> str:
        sizes = {split: len(pairs) for split, pairs in self.pairs.items() if pairs}
        unit = "photos with " + ("COCO annotations" if self.layout.categories else "masks")
        return describe_dataset(self.root, sizes, unit, self.facts["class_names"], self.layout.left_out)

    def _coding(self, facts: Mapping[str, Any]) -> MaskCoding:
        settings, names = self.settings, facts["class_names"]
        ignored = settings.ignore_labels, settings.ignore_colours
        return MaskCoding(len(names), facts["colours"], settings.label_ids, *ignored, names, settings.background)

    def _photos(self, split: str) -> MaskedPhotos:
        settings = self.settings
        return MaskedPhotos(self.root, self.pairs[split], self._coding(self.facts), settings.scale, settings.upright)

    def streams(self) -> dict[str, Stream]:
        return {"crops": Stream(RandomCrops(self._photos("train"), self.settings.crop, self.settings.augment))}

    def eval_sets(self) -> dict[str, EvalSet]:
        return {
            split: EvalSet(self._photos(split), list, "segmentation", in_training=split == "val")
            for split in ("val", "test")
            if self.pairs[split]
        }

    # Model

    def build_model(self) -> Segmenter:
        settings, description = self.settings, self.facts["backbone"]
        backbone = Backbone(description, settings.crop, settings.freeze_backbone) if description else None
        return Segmenter(len(self.facts["class_names"]), settings.widths, backbone, settings.linear_probe is not False)

    def init_weights(self, model: Segmenter) -> None:
        if model.backbone and self.settings.backbone:
            model.backbone.load_pretrained(self.settings.backbone)

    def counts(self, batch: Sequence[Tensor]) -> dict[str, float]:
        return {"pixels": int((batch[1] != IGNORED).sum())}

    def loss(self, model: Any, batch: Sequence[Tensor], step: Step) -> dict[str, Summed]:
        logits = model(batch[0]).float()
        # Summed afterwards, since the reducing kernel for images is not deterministic on a GPU.
        losses = F.cross_entropy(logits, batch[1].long(), self._class_weights, ignore_index=IGNORED, reduction="none")
        return {"cross_entropy": Summed(losses.sum(), "pixels")}

    @cached_property
    def _class_weights(self) -> Tensor | None:
        weights = self.settings.class_weights or self.facts.get("class_weights")
        return torch.tensor(weights, dtype=torch.float32, device=self.device) if weights else None

    # Inference

    def infer_inputs(self, folder: Path) -> list[InferInput]:
        """Leaves out the masks of a dataset or scene."""
        return [item for item in super().infer_inputs(folder) if not is_below(Path(item.name), self.settings.masks)]

    def read_input(self, item: InferInput) -> Loaded:
        return item.path, read_rgb(item.path, self.settings.upright)

    def convert_input(self, value: Any) -> Loaded:
        return None, as_rgb(value if isinstance(value, Image.Image) else Image.fromarray(value))

    def infer_batch(self, model: Any, loaded: Sequence[Loaded], outputs: Sequence[Outputs]) -> list[dict[str, Any]]:
        return PhotoSegmenter.of(self, model).segment(loaded, outputs)

    def describe(self) -> str:
        settings = self.settings
        features = f"{'frozen ' * settings.freeze_backbone}features of {settings.backbone}"
        probe = " and a linear classifier of them" * (settings.linear_probe is not False)
        backbone = f", joined by the {features}{probe}," if settings.backbone else ""
        weighted = "class-weighted " * bool(settings.class_weights or settings.class_balance)
        return (
            f"A U-Net (Ronneberger et al., 2015){backbone} is trained with {weighted}cross-entropy on "
            f"{settings.crop} px crops, and scores whole photos in overlapping tiles."
        )
