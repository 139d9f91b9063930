"""Single images and pairs on the working grid for training, and whole pairs for evaluation."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.deform.augmentation import Augmentation
from data.deform.grids import WorkingGrid, carry_image
from data.deform.image_files import with_parts
from data.deform.landmarks import SLICER_SUFFIXES
from data.deform.pairs import Alignment, Pair, PairFiles, read_pair
from data.deform.scans import Scan, ScanFiles, ScanReader
from data.file_lists import fingerprint_files
from data.formats.decathlon import Case
from data.formats.scans import Grid, scan_files
from engines.files import digest


@dataclass(frozen=True)
class Collection:
    """What the datasets of one dataset folder share."""

    root: Path
    reader: ScanReader
    grid: WorkingGrid
    alignment: Alignment
    texts: Mapping[str, NDArray[np.float32]]  # by case name
    text_width: int
    text_file: Path | None = None
    is_drawn: bool = False  # by the demo: the files' bytes then depend on the processor, and their content on nothing

    def text_of(self, case_name: str) -> dict[str, Tensor]:
        vector = self.texts.get(case_name, np.zeros(self.text_width, np.float32))
        return {"text": torch.from_numpy(vector), "has_text": torch.tensor(case_name in self.texts)}

    def fingerprint(self, cases: Sequence[Case]) -> str:
        texts = digest("\0".join(case.name for case in cases if case.name in self.texts))
        if self.is_drawn:
            return digest(*(case.name for case in cases))[:16] + texts[:8]
        files = [path for case in cases for path in scan_files(case.images[0])]
        return fingerprint_files(self.root, files) + texts[:8]

    def files(self, scans: Iterable[ScanFiles]) -> list[Path]:
        """All that reading these scans and their text reads."""
        paths = [path for scan in scans for path in with_parts(scan.roles).values()]
        return [] if self.is_drawn else [*paths, *filter(None, [self.text_file])]

    def files_of(self, case: Case) -> ScanFiles:
        """With the labels and landmarks, which only evaluation reads."""
        points = (self.root / "landmarksTr" / f"{case.name}{suffix}" for suffix in (".csv", *SLICER_SUFFIXES))
        return ScanFiles(case.images[0], case.label, next(filter(Path.exists, points), None))


@dataclass(frozen=True)
class SingleImages:
    collection: Collection
    cases: Sequence[Case]
    augmentation: Augmentation | None = None

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        case = self.cases[index]
        scan = self.collection.reader.read(ScanFiles(case.images[0]))
        image = carry_image(scan.scaled, scan.grid, self.collection.grid.around(scan.grid))
        if self.augmentation:
            image, _ = self.augmentation.apply(image)
        return {"image": image, **self.collection.text_of(case.name)}

    def sample_name(self, index: int) -> str:
        return self.cases[index].name

    def fingerprint(self) -> str:
        return self.collection.fingerprint(self.cases)

    def files(self) -> list[Path]:
        return self.collection.files(ScanFiles(case.images[0]) for case in self.cases)


@dataclass(frozen=True)
class LabelledScans:
    """Whole scans on their own grids, with their labels if they have any."""

    collection: Collection
    cases: Sequence[Case]

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> Scan:
        return self.collection.reader.read(ScanFiles(self.cases[index].images[0], self.cases[index].label))

    def sample_name(self, index: int) -> str:
        return self.cases[index].name

    def files(self) -> list[Path]:
        return self.collection.files(map(self.collection.files_of, self.cases))


@dataclass(frozen=True)
class TrainingPairs:
    """The `listed` (fixed, moving) pairs, or without any, each case as the fixed image of a random other."""

    collection: Collection
    cases: Sequence[Case]
    listed: Sequence[tuple[Case, Case]]
    augmentation: Augmentation

    def __len__(self) -> int:
        return len(self.listed or self.cases)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        fixed, moving = self.listed[index] if self.listed else (self.cases[index], self._other_than(index))
        files = PairFiles(ScanFiles(fixed.images[0]), ScanFiles(moving.images[0]))
        pair = read_pair(files, self.collection.reader, self.collection.alignment)
        images, foreground = self.augmentation.apply(place_pair(pair, self.collection.grid))
        sample = {"fixed": images[:1], "moving": images[1:], "foreground": foreground[:1]}
        return sample | self.collection.text_of(fixed.name)

    def _other_than(self, index: int) -> Case:
        return self.cases[(index + random.randrange(1, len(self.cases))) % len(self.cases)]

    def sample_name(self, index: int) -> str:
        return f"the pair of {(self.listed[index][0] if self.listed else self.cases[index]).name}"

    def fingerprint(self) -> str:
        return self.collection.fingerprint(self._used)

    def files(self) -> list[Path]:
        return self.collection.files(ScanFiles(case.images[0]) for case in self._used)

    @property
    def _used(self) -> Sequence[Case]:
        return [case for pair in self.listed for case in pair] or self.cases


@dataclass(frozen=True)
class EvalPairs:
    """Whole pairs on their own grids, each with the fixed image's text vector if it has one."""

    pairs: Sequence[PairFiles]
    reader: ScanReader
    alignment: Alignment
    texts: Sequence[NDArray[np.float32] | None]
    must_overlap: bool = True
    is_drawn: bool = False  # see `Collection`

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[PairFiles, Pair, NDArray[np.float32] | None]:
        files = self.pairs[index]
        return files, read_pair(files, self.reader, self.alignment, self.must_overlap), self.texts[index]

    def sample_name(self, index: int) -> str:
        return f"{self.pairs[index].moving.image.name} to {self.pairs[index].fixed.image.name}"

    def fingerprint(self) -> str:
        return digest(repr([{role: path.name for role, path in pair.roles.items()} for pair in self.pairs]))[:16]

    def files(self) -> list[Path]:
        return [] if self.is_drawn else [path for pair in self.pairs for path in with_parts(pair.roles).values()]


def place_pair(pair: Pair, working: WorkingGrid) -> Tensor:
    """(2, *working.shape): the fixed image and the aligned moving image on the fixed image's working grid."""
    grid = working.around(pair.fixed.grid)
    return torch.cat([_shown(pair.fixed, pair.fixed.grid, grid), _shown(pair.moving, pair.aligned_grid, grid)])


def _shown(scan: Scan, placed: Grid, grid: Grid) -> Tensor:
    """Blank outside the scan's mask, as the parts are that training hides."""
    if scan.mask is None:
        return carry_image(scan.scaled, placed, grid)
    share = carry_image(scan.mask.astype(np.float32), placed, grid)
    return torch.where(share > 0.4, carry_image(scan.scaled * scan.mask, placed, grid) / share, 0)
