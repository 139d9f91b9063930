"""The `task:` section of mesh/photo."""

from dataclasses import dataclass, field

from funcs.mesh.settings import Inference


@dataclass
class DetectorSettings:
    model: str = "facebook/detr-resnet-50"  # a transformers detector with a class "person": a Hub name or a folder
    size: int = 520  # it sees about this many pixels squared; raise it for small people
    threshold: float = 0.9  # a box above this score is a person
    doubtful_threshold: float = 0.3  # a box above this one is too, if the keypoint model sees a clear body in it
    most_people: int = 30  # in one picture

    def __post_init__(self) -> None:
        for key in ("threshold", "doubtful_threshold"):
            if not 0 <= getattr(self, key) <= 1:
                raise ValueError(f"task.detector.{key} is {getattr(self, key)}; set it between 0 and 1.")
        if not 64 <= self.size <= 2000:
            raise ValueError(f"task.detector.size is {self.size}; give pixels between 64 and 2000.")
        if self.most_people < 1:
            raise ValueError(f"task.detector.most_people is {self.most_people}; set it to 1 or more.")


@dataclass
class KeypointSettings:
    model: str = "blazepose_full"  # or blazepose_heavy, or a transformers pose model: a Hub name or a folder
    folder: str | None = None  # holds BlazePose's files; unset: where `stepkeel mesh fetch` puts them
    looks: int = 6  # the crops that BlazePose may try for each person, on average

    def __post_init__(self) -> None:
        if self.looks < 2:
            raise ValueError(f"task.keypoints.looks is {self.looks}; set it to 2 or more.")


@dataclass
class PhotoScoring:
    pictures: int = 4  # per set


@dataclass
class PhotoSettings:
    root: str | None = None  # for eval: a COCO keypoint file, or a folder that holds some
    eval_sets: list[str] = field(default_factory=list)  # their names in that folder; unset: all
    lifter: str | None = None  # a run or checkpoint of mesh/lifter; unset: the weights that ship
    detector: DetectorSettings = field(default_factory=DetectorSettings)
    keypoints: KeypointSettings = field(default_factory=KeypointSettings)
    scoring: PhotoScoring = field(default_factory=PhotoScoring)
    inference: Inference = field(default_factory=lambda: Inference(use_exif=True))
