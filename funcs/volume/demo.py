"""The demo: the volume task on a template that needs no download."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from data.formats.decathlon import Case
from data.volume.cases import paired_cases
from data.volume.demo_data import write_demo
from funcs.volume.case_sets import FIT_SET
from funcs.volume.settings import VolumeSettings
from funcs.volume.task import VolumeTask

_WARPED_SET = "warped_fit"


@dataclass
class DemoSettings(VolumeSettings):
    millimetres: Annotated[int, Interval(ge=1, le=16)] = 3  # the template's voxel size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.root or self.image:
            raise ValueError(
                "The demo brings its own data. For yours, use --config volume/template or volume/decathlon."
            )


class DemoTask(VolumeTask):
    """Besides the template it scores warped copies of it. They show the same brain, so that is fit too."""

    Settings = DemoSettings
    settings: DemoSettings

    def prepare_data(self) -> None:
        run = self.run_dir
        write_demo(run / "template", run / "samples", run / "sample_labels", self.settings.millimetres)

    def cases(self) -> dict[str, list[Case]]:
        run = self.run_dir
        return super().cases() | {
            _WARPED_SET: paired_cases(run / "samples", run / "sample_labels"),
            FIT_SET: paired_cases(run / "template/t1.nii.gz", run / "template/tissue.nii.gz"),
        }
