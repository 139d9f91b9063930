"""Cases as datasets: augmented windows for training, and whole scans on their own grids for evaluation."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.decathlon import Case
from data.file_lists import fingerprint_files
from data.nifti import Volume
from data.volume.augmentation import Augmenter, Source
from data.volume.cases import class_indices, read_truth
from data.volume.plan import Placed, Plan, place, read_scan


class _Cases:
    def __init__(self, cases: Sequence[Case], plan: Plan) -> None:
        self.cases = cases
        self.plan = plan

    def __len__(self) -> int:
        return len(self.cases)

    def sample_name(self, index: int) -> str:
        return str(self.cases[index].images[0])

    def fingerprint(self) -> str:
        files = [path for case in self.cases for path in case.files]
        return hashlib.sha256("".join(fingerprint_files(p.parent, [p]) for p in files).encode()).hexdigest()[:16]


class TrainingWindows(_Cases):
    """Each read gives a newly augmented window of the case. Prepared cases are kept until `cache_bytes` is spent."""

    def __init__(
        self, cases: Sequence[Case], plan: Plan, augmenter: Augmenter, are_templates: bool, cache_bytes: float
    ) -> None:
        super().__init__(cases, plan)
        self.augmenter = augmenter
        self.are_templates = are_templates
        self._free_bytes = cache_bytes
        self._cache: dict[int, tuple[Placed, Source]] = {}

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        placed, source = self.prepared(index)
        image, target = self.augmenter(source, np.random.default_rng(np.random.randint(2**31)))
        return {"image": placed.standardise(image), "target": target}

    def prepared(self, index: int) -> tuple[Placed, Source]:
        """The case on the model grid."""
        if index in self._cache:
            return self._cache[index]
        case, plan = self.cases[index], self.plan
        placed = place(read_scan(case.images, len(plan.channels)), plan)
        truth = read_truth(case, placed.grid, continuous=not plan.label_ids)
        if plan.label_ids:
            target, classes = None, torch.from_numpy(class_indices(truth, plan.label_ids, case))
        else:
            target = torch.from_numpy(truth) / torch.tensor(plan.target_scales).view(-1, 1, 1, 1)
            classes = target.any(0).to(torch.uint8)
        source = Source(placed.image, classes, placed.grid.spacing, target, self.are_templates)
        size = 2 * placed.image.nbytes + truth.nbytes  # twice, for the copy that stamping keeps
        if size <= self._free_bytes:
            self._free_bytes -= size
            self._cache[index] = placed, source
        return placed, source


@dataclass(frozen=True)
class LabelledScan:
    name: str
    scan: Volume
    truth: NDArray[Any]  # class indices or a continuous target, on the scan's grid


class WholeScans(_Cases):
    def __getitem__(self, index: int) -> LabelledScan:
        case, label_ids = self.cases[index], self.plan.label_ids
        scan = read_scan(case.images, len(self.plan.channels))
        truth = read_truth(case, scan.grid, continuous=not label_ids)
        return LabelledScan(case.name, scan, class_indices(truth, label_ids, case) if label_ids else truth)
