"""Semantic segmentation: a class for each pixel of a photo."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from data.file_lists import require_folder
from data.image_files import IMAGE_SUFFIXES, read_rgb
from data.segmentation.folders import Pair, find_pairs
from data.segmentation.masks import IGNORED, MaskCoding, survey_masks
from data.segmentation.samples import MaskedPhotos, RandomCrops
from data.segmentation.shapes import write_shapes
from engines import EvalSet, InferInput, Outputs, Step, Stream, Summed, Task, UserError
from funcs.palette import class_colours
from funcs.segmentation.evaluation import PixelScores
from funcs.segmentation.inference import segment_photo
from funcs.segmentation.settings import SegmentSettings
from models.image.backbones import Backbone, describe_backbone
from models.segmentation.segmenter import Segmenter


class SegmentTask(Task):
    Settings = SegmentSettings
    settings: SegmentSettings
    eval_func_maps = {"segmentation": PixelScores}
    harmless_keys = ("root", "outputs", "score_max_side")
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
        return require_folder(root, "task.root", f"{settings.images}/ and {settings.masks}/")

    @cached_property
    def pairs(self) -> dict[str, list[Pair]]:
        return find_pairs(self.root, self.settings.images, self.settings.masks, self.settings.mask_suffix)

    def derive_facts(self) -> dict[str, Any]:
        settings = self.settings
        if not self.pairs["train"]:
            raise UserError(f"task.root: {self.root} has no training photo with a mask. Put some in train/.")
        count, colours = len(settings.class_names or settings.label_ids or settings.colours), settings.colours
        if not count:
            masks = (pair.mask for pairs in self.pairs.values() for pair in pairs)
            count, colours = survey_masks(masks, settings.ignore_labels, settings.ignore_colours)
        if len(settings.class_weights) not in (0, count):
            raise UserError(f"task.class_weights needs a weight for each of the masks' {count} classes.")
        names = settings.class_names or [f"#{bytes(rgb).hex()}" for rgb in colours] or [*map(str, range(count))]
        backbone = describe_backbone(settings.backbone) if settings.backbone else None
        facts = {"class_names": names, "colours": colours, "backbone": backbone}
        if settings.class_balance and not settings.class_weights:
            coding = MaskCoding(count, colours, settings.label_ids, settings.ignore_labels, settings.ignore_colours)
            pixels = sum(np.bincount(coding.read(p.mask).ravel(), minlength=256)[:count] for p in self.pairs["train"])
            shares = pixels / pixels.sum()
            weights = np.maximum(shares, 1e-4) ** -settings.class_balance
            facts["class_weights"] = (weights / (weights @ shares)).round(4).tolist()
        return facts

    @property
    def colours(self) -> NDArray[np.uint8]:
        """The masks' own, if they have any."""
        return np.array(self.facts["colours"] or class_colours(len(self.facts["class_names"])), np.uint8)

    @property
    def ignored_classes(self) -> Sequence[int]:
        return () if self.facts["colours"] or self.settings.label_ids else self.settings.ignore_labels

    def _photos(self, split: str) -> MaskedPhotos:
        settings, count = self.settings, len(self.facts["class_names"])
        coding = MaskCoding(
            count, self.facts["colours"], settings.label_ids, settings.ignore_labels, settings.ignore_colours
        )
        return MaskedPhotos(self.root, self.pairs[split], coding, settings.scale, settings.upright)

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
        return Segmenter(len(self.facts["class_names"]), settings.widths, backbone, settings.linear_probe)

    def init_weights(self, model: Segmenter) -> None:
        if model.backbone and self.settings.backbone:
            model.backbone.load_pretrained(self.settings.backbone)

    def counts(self, batch: Sequence[Tensor]) -> dict[str, float]:
        return {"pixels": int((batch[1] != IGNORED).sum())}

    def loss(self, model: Any, batch: Sequence[Tensor], step: Step) -> dict[str, Summed]:
        logits = model(batch[0]).float()
        listed = self.settings.class_weights or self.facts.get("class_weights")
        weights = logits.new_tensor(listed) if listed else None
        # Summed afterwards, since the reducing kernel for images is not deterministic on a GPU.
        losses = F.cross_entropy(logits, batch[1].long(), weights, ignore_index=IGNORED, reduction="none")
        return {"cross_entropy": Summed(losses.sum(), "pixels")}

    # Inference

    def infer_inputs(self, folder: Path) -> list[InferInput]:
        """Leaves out the masks of a dataset or scene."""
        return [item for item in super().infer_inputs(folder) if self.settings.masks not in Path(item.name).parts[:-1]]

    def read_input(self, item: InferInput) -> tuple[Path, Image.Image]:
        return item.path, read_rgb(item.path, self.settings.upright)

    def infer(self, model: Any, loaded: tuple[Path, Image.Image], outputs: Outputs) -> dict[str, Any]:
        return segment_photo(self, model, *loaded, outputs)

    def describe(self) -> str:
        backbone = f", joined by the features of {self.settings.backbone}," if self.settings.backbone else ""
        return (
            f"A U-Net (Ronneberger et al., 2015){backbone} is trained with cross-entropy on {self.settings.crop} px "
            "crops, and scores whole photos in overlapping tiles."
        )
