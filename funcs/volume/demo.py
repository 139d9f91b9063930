"""The demo: the volume task on a template that needs no download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from annotated_types import Interval

from data.formats.decathlon import Case
from data.formats.scans import volume_stem
from data.volume.demo_data import SAMPLES, write_demo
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
        with (
            self.replacing("template") as template,
            self.replacing("samples", shared=True) as samples,
            self.replacing("sample_labels") as labels,
        ):
            write_demo(template, samples, labels, self.settings.millimetres)

    def cases(self) -> dict[str, list[Case]]:
        run, made_from = self.run_dir, f"ICBM152 at {self.settings.millimetres} mm"
        warped = [
            Case(volume_stem(Path(n)), (run / "samples" / n,), run / "sample_labels" / n, made_from) for n in SAMPLES
        ]
        template = Case("t1", (run / "template/t1.nii.gz",), run / "template/tissue.nii.gz", made_from)
        return super().cases() | {_WARPED_SET: warped, FIT_SET: [template]}
