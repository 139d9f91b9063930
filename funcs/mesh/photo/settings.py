"""The `task:` section of mesh/photo."""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Interval

from funcs.mesh.settings import Inference, Share


@dataclass
class DetectorSettings:
    # A transformers detector with a class "person": a Hub name or a folder.
    model: str = "facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
    size: Annotated[int, Interval(ge=64, le=2000)] = 520  # it sees about size² pixels; raise it for small people
    threshold: Share = 0.9  # a box above this score is a person
    doubtful_threshold: Share = 0.3  # a box above this one is too, if the keypoint model sees a clear body in it
    most_people: Annotated[int, Ge(1)] = 30  # in one picture


@dataclass
class KeypointSettings:
    model: str = "blazepose_full"  # or blazepose_heavy, or a transformers pose model: a Hub name or a folder
    folder: str | None = None  # holds BlazePose's files; unset: where `stepkeel mesh fetch` puts them
    looks: Annotated[int, Ge(2)] = 6  # the crops that BlazePose may try for each person, on average

    def __post_init__(self) -> None:
        if self.folder and not self.model.startswith("blazepose_"):
            raise ValueError(
                "task.keypoints.folder is for BlazePose. Give another model's folder as task.keypoints.model."
            )


@dataclass
class PhotoScoring:
    pictures: Annotated[int, Ge(0)] = 4  # per set


@dataclass
class PhotoSettings:
    root: str | None = None  # for eval: a COCO keypoint file, or a folder that holds some
    eval_sets: list[str] = field(default_factory=list)  # their names in that folder; unset: all
    lifter: str | None = None  # a run or checkpoint of mesh/lifter; unset: the weights that ship
    detector: DetectorSettings = field(default_factory=DetectorSettings)
    keypoints: KeypointSettings = field(default_factory=KeypointSettings)
    scoring: PhotoScoring = field(default_factory=PhotoScoring)
    inference: Inference = field(default_factory=Inference)
