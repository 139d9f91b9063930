"""The `task:` section of the lidar recipe. `docs/reference/lidar.md` describes each key."""

from collections import Counter
from dataclasses import MISSING, dataclass, field, fields, replace
from operator import attrgetter
from types import SimpleNamespace
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval, Len, MaxLen, MinLen

from data.lidar import label_maps, semantickitti, waymo
from data.lidar.augment import Augmentation
from data.lidar.batches import GEOMETRIC_FEATURES, CylinderGrid, Pooling, RangeImage
from data.lidar.label_maps import GROUND, MAX_RAW_ID, LabelMap
from data.lidar.scan_files import BinLayout
from data.lidar.simulated import Simulation
from data.lidar.surveys.settings import SurveySettings
from data.split_names import SplitChoice
from models.lidar.minkunet import BLOCKS

_SENSOR_CENTRED_MODELS = ("cylinder3d", "rpvnet", "cenet")

_LABEL_MAPS = {
    "semantickitti": label_maps.SEMANTICKITTI,
    "scribblekitti": label_maps.SEMANTICKITTI,
    "nuscenes": label_maps.NUSCENES,
    "waymo": label_maps.WAYMO,
    "las": label_maps.ASPRS,
    "simulated": label_maps.SIMULATED,
}
# Vehicles and people, as the built-in label maps name them.
_PASTED = (
    "car", "bicycle", "motorcycle", "truck", "other-vehicle", "person", "bicyclist", "motorcyclist", "bus",
    "construction_vehicle", "trailer", "pedestrian",
)  # fmt: skip
_KITTI = ("semantickitti", "scribblekitti")
_SURVEY_KEYS = (
    "splits", "augment.survey", "las.above_terrain", "las.tile", "las.overlap", "las.training_window", "las.leave_out",
    "las.leave_out_withheld", "las.label_field", "las.val_fraction", "las.metres_per_unit", "inference.keep_classes",
    "inference.keep_unlearnt", "inference.noise_depth", "inference.heights", "inference.terrain_cell",
)  # fmt: skip
# Key -> the setting that decides whether it has any effect, and the values for which it has.
APPLIES_TO = {
    "root": ("dataset", (*_KITTI, "nuscenes", "waymo", "las")),
    "sequences": ("dataset", _KITTI),
    "nuscenes_version": ("dataset", ("nuscenes",)),
    "frame_lists": ("dataset", ("waymo",)),
    **dict.fromkeys(_SURVEY_KEYS, ("dataset", ("las",))),
    "cylinder": ("model.name", ("cylinder3d",)),
    "inference.range_vote": ("model.name", ("cenet",)),
}

RawId = Annotated[int, Interval(ge=0, le=MAX_RAW_ID)]


@dataclass
class ModelSettings:
    name: Literal["minkunet", "spvcnn", "cylinder3d", "rpvnet", "cenet", "pointunet"] = "minkunet"
    width: Annotated[float, Interval(ge=1 / 32, le=8)] = 1.0  # scales every layer's channels
    # The rest are for the four networks with a MinkUNet trunk.
    depth: int = 18
    blocks: Annotated[list[Annotated[int, Ge(1)]], Len(8, 8)] | None = None  # in each stage; wins over depth
    dropout: Annotated[float, Interval(ge=0, lt=1)] = 0.0
    standardise: bool = False  # batch-normalise the input features, which speeds up short runs

    def __post_init__(self) -> None:
        if self.width < 0.125 and self.name != "cylinder3d":
            raise ValueError(f"task.model.width must be at least 0.125 for {self.name}.")
        if self.depth not in BLOCKS:
            raise ValueError(f"task.model.depth is {self.depth}; choose from {list(BLOCKS)}, or set task.model.blocks.")


@dataclass
class InferenceSettings:
    """How a trained network is used. The first four also apply to evaluation."""

    class_bias: dict[str, float] = field(default_factory=dict)  # class name -> added to its logit
    tta: bool = False
    range_vote: bool = True  # CENet: points vote among nearby pixels instead of reading their own
    pictures: bool = True
    confidence: bool = False  # write the probability of each point's class
    keep_unlearnt: bool = True  # a survey's own classes stay where the model was never shown them
    keep_classes: list[int] = field(default_factory=list)  # the network sees these points, and their class stays
    noise_depth: Annotated[float, Ge(0.5)] | None = 2.0  # metres under the terrain from which a point is low noise
    heights: bool = False  # add each point's height above the ground
    terrain_cell: Annotated[float, Interval(ge=0.05, le=1000)] | None = None  # metres; write a terrain raster


@dataclass
class LidarSettings:
    dataset: Literal["semantickitti", "scribblekitti", "nuscenes", "waymo", "las", "simulated"] = "semantickitti"
    root: str | None = None
    train_on_val: bool = False  # for a final model, whose test predictions are submitted
    sequences: dict[str, list[int]] = field(default_factory=dict)  # KITTI: replaces the official train, val or test
    allow_missing_sequences: bool = False
    nuscenes_version: str = "v1.0-trainval"
    frame_lists: dict[str, str] = field(default_factory=dict)  # Waymo: train or val -> a text file, relative to root
    splits: SplitChoice = field(default_factory=SplitChoice)  # surveys: the folders, where their names do not say
    bin: BinLayout = field(default_factory=BinLayout)
    las: SurveySettings = field(default_factory=SurveySettings)
    simulation: Simulation = field(default_factory=Simulation)

    # Name -> raw ids. It replaces the dataset's label map.
    classes: Annotated[dict[str, Annotated[list[RawId], MinLen(1)]], MaxLen(255)] = field(default_factory=dict)
    ignore: list[RawId] = field(default_factory=list)  # more raw ids to leave out
    ignore_unknown: bool = False

    model: ModelSettings = field(default_factory=ModelSettings)
    features: list[str] = field(default_factory=lambda: ["x", "y", "z", "intensity"])
    voxel_size: Annotated[float, Ge(0.001)] = 0.05  # metres
    voxel_pooling: Pooling = "first"  # how a voxel's features come from its points'
    cylinder: CylinderGrid = field(default_factory=CylinderGrid)
    range_image: RangeImage = field(default_factory=RangeImage)
    maps_in_loader: bool = True  # off: the training device builds the neighbour maps, which are the same

    augment: Augmentation = field(default_factory=Augmentation)
    label_smoothing: Annotated[float, Interval(ge=0, lt=1)] = 0.0
    weigh_by_points: bool = False  # in the loss a cell counts once for each of its points, as it does in the scores
    class_weights: dict[str, Annotated[float, Gt(0)]] = field(default_factory=dict)  # in the loss; others weigh 1

    submit: Literal["val", "test"] | None = None  # eval writes this split's submission archive instead of scoring
    inference: InferenceSettings = field(default_factory=InferenceSettings)

    def __post_init__(self) -> None:
        if (self.weigh_by_points or self.class_weights) and self.model.name == "cenet":
            raise ValueError("task.weigh_by_points and task.class_weights are not for cenet. Remove them.")
        self._check_dataset()
        self._check_classes()
        self._check_effect()

    def _check_effect(self) -> None:
        made = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(self)}
        for key, (decider, values) in APPLIES_TO.items():
            chosen, read = attrgetter(decider)(self), attrgetter(key)
            if chosen not in values and read(self) != read(SimpleNamespace(**made)):
                raise ValueError(f"task.{key} has no effect with task.{decider}={chosen}. Remove it, or change that.")

    def _check_dataset(self) -> None:
        known = [*GEOMETRIC_FEATURES, "intensity", *(["elongation"] if self.dataset == "waymo" else [])]
        if not self.features or (self.dataset != "las" and not set(self.features) <= set(known)):
            raise ValueError(f"task.features is {self.features}; list some of {known}.")
        if self.dataset == "las" and self.las.label_field in self.features:
            raise ValueError(f"task.features holds '{self.las.label_field}', which is the label. Remove it.")
        if self.dataset == "las" and self.model.name in _SENSOR_CENTRED_MODELS:
            raise ValueError(f"task.model.name: {self.model.name} needs a spinning sensor. Use minkunet or spvcnn.")
        if self.submit and self.dataset not in (*_KITTI, "nuscenes"):
            raise ValueError(f"task.submit: there is no submission format for {self.dataset}. Use --mode infer.")
        for key, splits in (("sequences", semantickitti.SEQUENCES), ("frame_lists", waymo.FOLDERS)):
            if not set(getattr(self, key)) <= set(splits) or not all(getattr(self, key).values()):
                raise ValueError(f"task.{key} takes the keys {', '.join(splits)}, none of them empty.")

    def _check_classes(self) -> None:
        listed = Counter([*set(self.ignore), *(raw_id for ids in self.classes.values() for raw_id in ids)])
        if twice := [raw_id for raw_id, count in listed.items() if count > 1]:
            raise ValueError(f"task.classes and task.ignore: list id {twice[0]} once at most.")
        if self.classes and self.dataset == "simulated":
            raise ValueError("task.classes: the simulated scans have their own classes. Remove it or set task.dataset.")
        names = self.label_map.names
        if not set(self.augment.paste_classes or []) <= set(names):
            raise ValueError(f"task.augment.paste_classes is {self.augment.paste_classes}; choose from {names}.")
        if not set(bias := self.inference.class_bias) <= set(names):
            raise ValueError(f"task.inference.class_bias is {bias}; choose its keys from {names}.")
        written = [ids[0] for ids in self.label_map.classes.values()]
        if (self.inference.heights or self.inference.terrain_cell) and GROUND not in written:
            raise ValueError(f"task.inference.heights and terrain_cell need a model with a ground class, id {GROUND}.")
        weighable = {*names, *_LABEL_MAPS[self.dataset].names}  # task.classes may drop a class that a preset weighs
        if not set(self.class_weights) <= weighable:
            raise ValueError(f"task.class_weights is {self.class_weights}; choose its keys from {names}.")

    @property
    def label_map(self) -> LabelMap:
        base = _LABEL_MAPS[self.dataset]
        if self.classes:
            base = LabelMap(self.classes, [] if any(0 in ids for ids in self.classes.values()) else [0])
        return LabelMap(base.classes, [*base.ignore, *self.ignore], self.ignore_unknown)

    @property
    def las_in_effect(self) -> SurveySettings:
        """`las`, leaving out no id that is learnt: 7 is noise to the ASPRS, and poles in the DALES dataset."""
        learnt = self.label_map.raw_ids if self.las.label_field == "classification" else set()
        return replace(self.las, leave_out=[code for code in self.las.leave_out if code not in learnt])

    @property
    def attributes(self) -> list[str]:
        """The features that are read from files, not computed from positions."""
        return [name for name in self.features if name not in GEOMETRIC_FEATURES]

    @property
    def paste_classes(self) -> list[str]:
        return list(_PASTED) if self.augment.paste_classes is None else self.augment.paste_classes
