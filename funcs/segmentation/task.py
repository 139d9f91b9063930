"""Semantic segmentation: a class for each pixel of a photo."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data.file_lists import copies_among, describe_dataset, require_apart, require_folder
from data.formats.rasters import sidecars
from data.segmentation.folders import Layout, Pair, is_below, read_layout
from data.segmentation.masks import IGNORED, MaskCoding, balancing_weights, survey_masks
from data.segmentation.parts import Part, held_out_tenth, labelled, pages_of, regions_of
from data.segmentation.samples import MaskedPhotos, RandomCrops
from data.segmentation.shapes import write_shapes
from engines import EvalSet, InferInput, Outputs, Step, Stream, Summed, UserError, warn
from engines.files import content_digests, digest
from funcs.image.feature_cache import FeatureCache
from funcs.image.picture_task import PictureTask
from funcs.segmentation import inference
from funcs.segmentation.cached_crops import CachedCrops
from funcs.segmentation.evaluation import PixelScores
from funcs.segmentation.inference import Loaded
from funcs.segmentation.settings import SegmentSettings
from models.segmentation.segmenter import Segmenter

log = logging.getLogger("stepkeel.data")

_CELL = 8  # pixels of a crop to each cell of its cached features


class SegmentTask(PictureTask[SegmentSettings]):
    Settings = SegmentSettings
    eval_func_maps = {"segmentation": PixelScores}
    harmless_keys = ("root", "cache_dir", "inference")
    inference_keys = ("images", "masks", "mask_suffix", "splits", "annotations", "tile", "tile_overlap")

    # Data

    def prepare_data(self) -> None:
        if (count := self.settings.demo_photos) and not self.settings.root:
            with self.replacing("shapes") as folder:
                write_shapes(folder / "train", count, seed=0)
                write_shapes(folder / "val", count // 8 * 2 + 1, seed=1)
                write_shapes(folder / "test", 3, seed=2)
            with self.replacing("samples", shared=True) as folder:
                shutil.copytree(self.run_dir / "shapes/test/images", folder, dirs_exist_ok=True)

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
    def parts(self) -> dict[str, list[Part]]:
        """Each split's samples. Those of training, and any held out of it, are regions where a raster is large."""
        s, pairs = self.settings, self.layout.pairs
        if self.facts and self.bands.flattens:
            parts = {split: list(map(Part, pairs[split])) for split in pairs}
        else:
            parts = {split: list(pages_of(pairs[split])) for split in pairs}
            parts["train"] = list(regions_of(parts["train"], self._region_side, s.upright))
        groups = {split: self._groups(pairs[split]) for split in pairs}
        require_apart({split: found.values() for split, found in groups.items()}, "task.group_pattern")
        if parts["train"] and not parts["val"]:
            train, val = held_out_tenth(parts["train"], self.root, groups["train"], self.hold_out, self._labelled)
            log.info(f"{self.root} has no val split, so {len(val)} of {len(parts['train'])} samples are held out.")
            parts |= {"train": train, "val": val}
        return parts

    def _groups(self, pairs: Sequence[Pair]) -> dict[Path, str]:
        names = (pair.photo.relative_to(self.root).as_posix() for pair in pairs)
        return {self.root / name: group for name, group in self.groups_by_pattern(names).items()}

    @property
    def pairs(self) -> dict[str, list[Pair]]:
        return {split: list(dict.fromkeys(part.pair for part in parts)) for split, parts in self.parts.items()}

    @property
    def _region_side(self) -> int:
        s = self.settings
        is_tile = self.facts["cached_weights"] if self.facts else s.may_cache
        return round((s.region if is_tile else 2 * s.crop) / s.scale)

    def _labelled(self, parts: Iterable[Part]) -> Iterator[Part]:
        return labelled(parts, self._coding, self.settings.upright)

    @cached_property
    def _classes(self) -> tuple[list[str], list[list[int]]]:
        """Their names, and their colours in the masks."""
        if self.facts:
            return self.facts["class_names"], self.facts["colours"]
        return (self._category_names(), []) if self.layout.categories else self._mask_classes()

    def derive_facts(self) -> dict[str, Any]:
        settings = self.settings
        if not self.layout.pairs["train"]:
            raise UserError(f"task.root: {self.root} has no training photo with a mask. Put some in train/.")
        names, colours = self._classes
        if len(settings.class_weights) not in (0, len(names)):
            raise UserError(f"task.class_weights needs a weight for each of the masks' {len(names)} classes.")
        pages = list(dict.fromkeys(Part(pair, page) for pair, page, _ in self.parts["train"]))
        facts = {"class_names": names, "colours": colours, **self.picture_facts(Part.open, pages)}
        if settings.class_balance and not settings.class_weights:
            masks = [(part.pair.mask, part.page) for part in pages]
            facts["class_weights"] = balancing_weights(masks, self._coding, settings.class_balance)
        return facts

    def _mask_classes(self) -> tuple[list[str], list[list[int]]]:
        settings = self.settings
        count, colours = len(settings.class_names or settings.label_ids or settings.colours), settings.colours
        if not count:
            masks = (pair.mask for pairs in self.layout.pairs.values() for pair in pairs if isinstance(pair.mask, Path))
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
        sizes = {split: len(parts) for split, parts in self.parts.items() if parts}
        unit = "photos" if all(part == Part(part.pair) for part in self.parts["train"]) else "photos, pages or regions"
        unit += " with " + ("COCO annotations" if self.layout.categories else "masks")
        said = describe_dataset(self.root, sizes, unit, self.facts["class_names"], self.layout.left_out)
        return f"{said}\nThe model takes {self.bands}."

    @cached_property
    def _coding(self) -> MaskCoding:
        s, (names, colours) = self.settings, self._classes
        return MaskCoding(len(names), colours, s.label_ids, s.ignore_labels, s.ignore_colours, names, s.background)

    def _photos(self, parts: Sequence[Part]) -> MaskedPhotos:
        return MaskedPhotos(self.root, parts, self._coding, self.bands, self.settings.upright)

    def _without_copies(self, parts: list[Part]) -> list[Part]:
        given = (
            []
            if self.bands.flattens
            else [pair.photo for split in ("val", "test") for pair in self.layout.pairs[split]]
        )
        if not (copies := copies_among([part.pair.photo for part in parts], given)):
            return parts
        kept = [part for part in parts if part.pair.photo not in copies]
        outcome = "are left out of training" if kept else "there is no other. The score says nothing of new pictures"
        warn(f"{len(copies):,} training photo(s), such as {min(copies)}, are also evaluated, and {outcome}.")
        return kept or parts

    @cached_property
    def _crops(self) -> RandomCrops | CachedCrops:
        s, parts = self.settings, self._without_copies(self.parts["train"])
        if self.uses_cache:
            parts = list(regions_of(parts, self._region_side, s.upright, photos_too=True))
        parts = list(self._labelled(parts))
        if not parts:
            raise UserError(
                f"The training masks in {self.root} label no pixel. Check task.label_ids and task.ignore_labels."
            )
        crops = RandomCrops(self._photos(parts), s.crop, s.scale, s.augment)
        if not self.uses_cache:
            return crops
        files = {photo: (photo, *sidecars(photo)) for photo in dict.fromkeys(part.pair.photo for part in parts)}
        digests = iter(content_digests([path for paths in files.values() for path in paths]))
        contents = {photo: [next(digests) for _ in paths] for photo, paths in files.items()}
        keys = [f"{contents[pair.photo]} {page} {box}" for pair, page, box in parts]
        return CachedCrops(crops, self._cache, keys, max(s.crop // _CELL, 1))

    @cached_property
    def _cache(self) -> FeatureCache:
        return self.feature_cache({"scale": self.settings.scale, "upright": self.settings.upright}, as_maps=True)

    def fill_caches(self, rank: int, ranks: int) -> None:
        if self.uses_cache and isinstance(crops := self._crops, CachedCrops):
            self._cache.fill(crops.keys, crops.view, rank, ranks, self.num_workers)

    def with_cache(self, model: Any) -> Callable[[Tensor], Tensor]:
        """The model on tiles. Between training steps, a tile's features are computed the first time only."""

        def features(tile: Tensor) -> Tensor:
            return self._cache.get(digest(str(tile.shape), tile.cpu().contiguous().numpy().data), lambda: tile)

        if not (self.uses_cache and self.in_training):
            return model
        return lambda tiles: model(tiles, torch.stack([features(tile) for tile in tiles]).to(tiles.device))

    def streams(self) -> dict[str, Stream]:
        self.in_training = True
        return {"crops": Stream(self._crops)}

    def eval_sets(self) -> dict[str, EvalSet]:
        return {
            split: EvalSet(self._photos(self.parts[split]), list, "segmentation", in_training=split == "val")
            for split in ("val", "test")
            if self.parts[split]
        }

    # Model

    @property
    def backbone_size(self) -> int:
        return self.settings.crop

    def build_model(self) -> Segmenter:
        s, count = self.settings, len(self.facts["class_names"])
        return Segmenter(count, s.widths, self.build_backbone(), s.linear_probe is not False, self.bands.count)

    def counts(self, batch: Sequence[Tensor]) -> dict[str, float]:
        return {"pixels": int((batch[1] != IGNORED).sum())}

    def loss(self, model: Any, batch: Sequence[Tensor], step: Step) -> dict[str, Summed]:
        logits = model(batch[0], *batch[2:]).float()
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
        return inference.load(self, item.path, self.page_of(item))

    def convert_input(self, value: Any) -> Loaded:
        return Loaded(self.bands.from_memory(value, self.settings.upright))

    def infer_batch(self, model: Any, loaded: Sequence[Loaded], outputs: Sequence[Outputs]) -> list[dict[str, Any]]:
        return inference.segment(self, model, loaded, outputs)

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
