"""The training set: scans drawn, augmented and made into batches of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.lidar.augment import Augmentation, augment
from data.lidar.batches import Batch
from data.lidar.scan import Scan
from data.lidar.scan_files import ScanDataset
from data.lidar.simulated import SimulatedScans
from data.lidar.surveys.dataset import SurveyDataset

# A split of any dataset. Its cases, for evaluation, together own every point once. `draw`, for training, gives a scan
# or a random window of a survey.
ScanSource = ScanDataset | SurveyDataset | SimulatedScans


@dataclass(frozen=True)
class TrainingSet:
    source: ScanSource
    settings: Augmentation
    paste_ids: Sequence[int]
    to_batch: Callable[[Scan], Batch]

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Batch:
        rng = np.random.default_rng(np.random.randint(2**31))

        def read(which: int) -> Scan:
            scan = self.source.draw(which, rng)
            usable = scan.usable()
            return scan if usable.all() else scan.select(usable)

        def partner() -> Scan:
            return read((index + int(rng.integers(1, max(len(self), 2)))) % len(self))

        return self.to_batch(augment(read(index), partner, self.settings, self.paste_ids, rng))

    def sample_name(self, index: int) -> str:
        return self.source.sample_name(index)

    def files(self) -> list[Path]:
        return self.source.files()

    def fingerprint(self) -> str:
        return self.source.fingerprint()
