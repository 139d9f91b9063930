"""The `task:` section of the segmentation presets."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Interval, Len, MinLen

from data.segmentation.samples import Augmentation
from data.split_names import SplitChoice
from funcs.image.picture_task import PictureSettings

OutputKind = Literal["mask", "overlay", "scores"]
Colour = Annotated[list[Annotated[int, Interval(ge=0, le=255)]], Len(3, 3)]  # red, green, blue


@dataclass
class InferenceSettings:
    outputs: list[OutputKind] = field(default_factory=lambda: ["mask", "overlay", "scores"])
    score_max_side: Annotated[int, Ge(1)] = 2048  # larger score maps are shrunk


@dataclass
class SegmentSettings(PictureSettings):
    images: str = "images"  # the name of the folders that hold photos
    masks: str = "masks"
    mask_suffix: str = ""  # "_mask" pairs a.jpg with a_mask.png
    annotations: str | None = None  # a pattern for the COCO JSON files to use; unset: all, if there are no masks
    splits: SplitChoice = field(default_factory=SplitChoice)
    upright: bool = True  # turn photos by their EXIF orientation; off when masks follow the stored pixels
    demo_photos: Annotated[int, Ge(0)] = 0  # with no root, draw this many synthetic training photos

    class_names: list[str] = field(default_factory=list)  # unset: the masks are searched for their classes
    label_ids: list[list[int]] = field(default_factory=list)  # each class's stored ids; the rest are ignored
    colours: list[Colour] = field(default_factory=list)  # each class's, for colour masks
    background: str | None = "background"  # the class of pixels that no COCO shape covers; unset: they are ignored
    ignore_labels: list[int] = field(default_factory=lambda: [255])
    ignore_colours: list[Colour] = field(default_factory=list)
    class_weights: list[Annotated[float, Ge(0)]] = field(default_factory=list)  # in the loss
    class_balance: Annotated[float, Interval(ge=0, le=1)] = 0.0  # else a class weighs its share to the minus this

    widths: Annotated[list[Annotated[int, Ge(1)]], MinLen(1)] = field(default_factory=lambda: [16, 32, 64, 128, 192])
    linear_probe: bool | None = None  # also classify the backbone's features directly; unset: if there is a backbone
    scale: Annotated[float, Ge(0.001)] = 1.0  # photos are resized by this before the network sees them
    crop: int = 256
    context: Annotated[int, Ge(32)] = 518  # the side of the regions and tiles of which features are cached
    augment: Augmentation = field(default_factory=Augmentation)

    tile: Annotated[int, Ge(16)] | None = None  # in evaluation and inference; unset: what a backbone saw, else 1024
    tile_overlap: Annotated[float, Interval(ge=0, le=0.9)] = 0.25  # of a tile's side
    inference: InferenceSettings = field(default_factory=InferenceSettings)

    @property
    def region(self) -> int:
        return max(self.context, self.crop)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop < (smallest := 2 ** len(self.widths)):
            raise ValueError(f"task.crop is {self.crop}; with these task.widths, set it to {smallest} or more.")
        if self.linear_probe and not self.backbone:
            raise ValueError("task.linear_probe needs task.backbone; set one, or turn the probe off.")
        if self.colours and self.label_ids:
            raise ValueError("task.colours and task.label_ids are both set; keep the one that fits the masks.")
        ids = [raw for group in self.label_ids for raw in group]
        for key, values in (
            ("class_names", self.class_names),
            ("label_ids", ids),
            ("colours", [*map(tuple, self.colours)]),
        ):
            if len(set(values)) != len(values):
                raise ValueError(f"task.{key} repeats a value; give each class its own.")
        keys = ("class_names", "label_ids", "colours", "class_weights")
        counts = {f"task.{key}": len(getattr(self, key)) for key in keys if getattr(self, key)}
        if len(set(counts.values())) > 1 or not all(2 <= count <= 255 for count in counts.values()):
            raise ValueError(f"These need one entry for each of 2 to 255 classes, but have: {counts}.")
