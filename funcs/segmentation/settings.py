"""The `task:` section of the segmentation presets."""

from dataclasses import dataclass, field

from data.segmentation.samples import Augmentation
from data.split_names import SplitChoice

OUTPUT_KINDS = ("mask", "overlay", "scores")


@dataclass
class InferenceSettings:
    outputs: list[str] = field(default_factory=lambda: list(OUTPUT_KINDS))
    score_max_side: int = 2048  # larger score maps are shrunk

    def __post_init__(self) -> None:
        if unknown := set(self.outputs) - set(OUTPUT_KINDS):
            raise ValueError(f"task.inference.outputs has '{min(unknown)}'; choose from {', '.join(OUTPUT_KINDS)}.")
        if self.score_max_side < 1:
            raise ValueError(f"task.inference.score_max_side is {self.score_max_side}; set it to 1 or more.")


@dataclass
class SegmentSettings:
    root: str | None = None
    images: str = "images"  # the name of the folders that hold photos
    masks: str = "masks"
    mask_suffix: str = ""  # "_mask" pairs a.jpg with a_mask.png
    upright: bool = True  # turn photos by their EXIF orientation; off when masks follow the stored pixels
    demo_photos: int = 0  # with no root, draw this many synthetic training photos

    class_names: list[str] = field(default_factory=list)  # unset: the masks are searched for their classes
    label_ids: list[list[int]] = field(default_factory=list)  # each class's stored ids; the rest are ignored
    colours: list[list[int]] = field(default_factory=list)  # each class's RGB, for colour masks
    ignore_labels: list[int] = field(default_factory=lambda: [255])
    ignore_colours: list[list[int]] = field(default_factory=list)
    class_weights: list[float] = field(default_factory=list)  # in the loss

    widths: list[int] = field(default_factory=lambda: [16, 32, 64, 128, 192])
    backbone: str | None = None  # a transformers model's name or folder
    freeze_backbone: bool = False
    scale: float = 1.0  # photos are resized by this before the network sees them
    crop: int = 256
    augment: Augmentation = field(default_factory=Augmentation)

    tile: int | None = None  # in evaluation and inference; unset: 1024, or `crop` with a backbone
    tile_overlap: float = 0.25  # of a tile's side
    inference: InferenceSettings = field(default_factory=InferenceSettings)

    splits: SplitChoice = field(default_factory=SplitChoice)
    annotations: str | None = None  # a pattern for the COCO JSON files to use; unset: all, if there are no masks
    background: str | None = "background"  # the class of pixels that no COCO shape covers; unset: they are ignored
    class_balance: float = 0.0  # without `class_weights`, a class weighs its share of the pixels to the minus this
    linear_probe: bool = False  # also classify the backbone's features directly

    def __post_init__(self) -> None:
        if min(self.widths, default=0) < 1:
            raise ValueError(f"task.widths is {self.widths}; give one positive width for each level.")
        minimums = {"crop": 2 ** len(self.widths), "tile": 16, "scale": 0.001, "demo_photos": 0}
        for key, minimum in minimums.items():
            if (value := getattr(self, key)) is not None and not value >= minimum:
                raise ValueError(f"task.{key} is {value}; set it to {minimum} or more.")
        if not 0 <= self.tile_overlap <= 0.9:
            raise ValueError(f"task.tile_overlap is {self.tile_overlap}; set it to a share from 0 to 0.9.")
        if not 0 <= self.class_balance <= 1:
            raise ValueError(f"task.class_balance is {self.class_balance}; set it from 0 (pixels) to 1 (classes).")
        if self.linear_probe and not self.backbone:
            raise ValueError("task.linear_probe needs task.backbone; set one, or turn the probe off.")
        if self.colours and self.label_ids:
            raise ValueError("task.colours and task.label_ids are both set; keep the one that fits the masks.")
        for key in ("colours", "ignore_colours"):
            if any(len(rgb) != 3 or not 0 <= min(rgb) <= max(rgb) <= 255 for rgb in getattr(self, key)):
                raise ValueError(f"task.{key}: write each colour as [red, green, blue], from 0 to 255.")
        ids = [raw for group in self.label_ids for raw in group]
        for key, values in (
            ("class_names", self.class_names),
            ("label_ids", ids),
            ("colours", [*map(tuple, self.colours)]),
        ):
            if len(set(values)) != len(values):
                raise ValueError(f"task.{key} repeats a value; give each class its own.")
        if min(self.class_weights, default=0) < 0:
            raise ValueError(f"task.class_weights is {self.class_weights}; set each to 0 or more.")
        keys = ("class_names", "label_ids", "colours", "class_weights")
        counts = {f"task.{key}": len(getattr(self, key)) for key in keys if getattr(self, key)}
        if len(set(counts.values())) > 1 or not all(2 <= count <= 255 for count in counts.values()):
            raise ValueError(f"These need one entry for each of 2 to 255 classes, but have: {counts}.")
