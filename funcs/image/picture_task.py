"""What classification and segmentation share: bands, a pretrained backbone, its cached features, and TIFF pages."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from annotated_types import Ge
from PIL import Image

from data.formats.images import IMAGE_SUFFIXES
from data.formats.rasters import Raster, sidecars
from data.formats.tiff import page_numbers
from data.image.bands import Bands, survey_bands
from engines import InferInput, Run, Task, UserError
from funcs.image.feature_cache import FeatureCache
from funcs.image.pretrained import describe_backbone, load_backbone, weights_digest
from models.image.backbones import Backbone


@dataclass
class PictureSettings:
    root: str | None = None
    group_pattern: str | None = None  # files whose paths give the same match of this regex stay on one side
    bands: list[Annotated[int, Ge(1)]] = field(default_factory=list)  # the files' bands to use, from 1; unset: all
    no_data: float | None = None  # the value of pixels that have none, for files that do not state it

    backbone: str | None = None  # a transformers vision model, by name or folder
    freeze_backbone: bool = False
    cache_features: bool | None = None  # compute a frozen backbone's once; unset: wherever that is possible
    cache_dir: str | None = None  # unset: beside Hugging Face's own cache

    def __post_init__(self) -> None:
        try:
            re.compile(self.group_pattern or "")
        except re.error as error:
            raise ValueError(f"task.group_pattern is no regular expression: {error}. Correct it.") from error
        if self.freeze_backbone and not self.backbone:
            raise ValueError("task.freeze_backbone needs a pretrained model: set task.backbone.")
        if self.cache_features and not self.freeze_backbone:
            raise ValueError("task.cache_features needs task.freeze_backbone=true, since training changes features.")

    @property
    def may_cache(self) -> bool:
        return self.freeze_backbone and self.cache_features is not False


SettingsT = TypeVar("SettingsT", bound=PictureSettings)


class PictureTask(Task[SettingsT]):
    input_suffixes = IMAGE_SUFFIXES

    # Set by `streams`. In eval and infer the model computes its own features, and needs neither cache nor download.
    in_training = False
    _has_checked_weights = False

    @property
    def backbone_size(self) -> int:
        """The side of the images that the backbone is built for."""
        raise NotImplementedError

    @cached_property
    def bands(self) -> Bands:
        return Bands(**self.facts["bands"])

    def picture_facts(self, read: Callable[[Any], Image.Image | Raster], samples: Sequence[Any]) -> dict[str, Any]:
        s = self.settings
        bands = survey_bands(read, samples, s.bands, s.no_data)
        backbone, weights = describe_backbone(s.backbone) if s.backbone else None, None
        if s.backbone and backbone and s.may_cache:
            weights = weights_digest(load_backbone(s.backbone, backbone, self.backbone_size))
        return {"bands": asdict(bands), "backbone": backbone, "cached_weights": weights}

    def groups_by_pattern(self, names: Iterable[str]) -> dict[str, str]:
        """Each name's match of `task.group_pattern`, or what its parentheses capture."""
        if not (pattern := self.settings.group_pattern):
            return {}
        matches = {name: re.search(pattern, name) for name in names}
        if unmatched := [name for name, match in matches.items() if not match]:
            raise UserError(f"task.group_pattern '{pattern}' does not match {unmatched[0]}. Make it fit every file.")
        return {name: " ".join(match.groups("")) or match[0] for name, match in matches.items() if match}

    def build_backbone(self) -> Backbone | None:
        description = self.facts["backbone"]
        return description and Backbone(
            description, self.backbone_size, self.settings.freeze_backbone, self.bands.count
        )

    def init_weights(self, model: Any) -> None:
        if self.settings.backbone:
            published = load_backbone(self.settings.backbone, self.facts["backbone"], self.backbone_size)
            model.backbone.load_state_dict(published.state_dict())

    # Cached features

    @property
    def uses_cache(self) -> bool:
        return bool(self.facts["cached_weights"]) and self.settings.may_cache

    def feature_cache(self, view: Any, as_maps: bool) -> FeatureCache:
        """`view` is JSON values that say what the backbone sees of a picture."""
        from huggingface_hub import constants

        s, facts = self.settings, self.facts
        root = Path(s.cache_dir or Path(constants.HF_ASSETS_CACHE, "stepkeel", "features")).expanduser()
        load = partial(_same_backbone, str(s.backbone), facts, self.backbone_size, self.bands.count)
        config = {key: value for key, value in facts["backbone"]["config"].items() if not key.startswith("_")}
        identity = [facts["cached_weights"], facts["backbone"] | {"config": config}, facts["bands"], view]
        return FeatureCache(root, identity, load, self.device, as_maps)

    def before_step(self, model: Any, run: Run) -> None:
        if self.config.train.init_from and self.uses_cache and not self._has_checked_weights:
            self._has_checked_weights = True
            if weights_digest(model.backbone) != self.facts["cached_weights"]:
                raise UserError(
                    f"train.init_from gives the backbone other weights than those of {self.settings.backbone}, whose "
                    "features are cached. Set task.cache_features=false."
                )

    # Inference

    def infer_inputs(self, folder: Path) -> list[InferInput]:
        return _by_page(super().infer_inputs(folder))

    def file_inputs(self, path: Path) -> list[InferInput]:
        return _by_page(super().file_inputs(path))

    @staticmethod
    def page_of(item: InferInput) -> int | None:
        return item.values["page"] - 1 if "page" in item.values else None


def _by_page(files: Sequence[InferInput]) -> list[InferInput]:
    items: list[InferInput] = []
    for file in files:
        item = replace(file, also_reads=beside) if (beside := sidecars(file.path)) else file
        numbers = [page + 1 for page in page_numbers(file.path) if page is not None]
        digits = len(str(len(numbers)))
        items += [replace(item, values={"page": n}, tag=f"page{n:0{digits}}") for n in numbers] or [item]
    return items


def _same_backbone(name: str, facts: dict[str, Any], size: int, bands: int) -> Backbone:
    backbone = load_backbone(name, facts["backbone"], size, bands)
    if weights_digest(backbone) != facts["cached_weights"]:
        raise UserError(
            f"task.backbone: '{name}' no longer holds the weights that this run began with, and features of those are "
            "missing from the cache. Put them back, or go on with task.cache_features=false --accept_changes."
        )
    return backbone
