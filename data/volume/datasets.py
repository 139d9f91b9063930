"""Cases as datasets: augmented windows for training, and whole scans on their own grids for evaluation."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.file_lists import fingerprint_files
from data.formats.decathlon import Case
from data.formats.scans import Grid, Volume
from data.volume.augmentation import Augmenter, Source
from data.volume.case_summary import voxel_digest
from data.volume.cases import LabelPlacement, LabelRules, class_indices, header_fault, lay_truth, map_cases, open_truth
from data.volume.plan import Placed, Plan, place, read_scan
from data.volume.resampling import obliquity
from data.volume.store import Store
from engines.errors import InputError, warn
from engines.files import digest

_MOST_COPIED = 2**25  # bytes of one case


class _Cases:
    def __init__(self, cases: Sequence[Case], plan: Plan, label_placement: LabelPlacement = "check") -> None:
        self.cases = cases
        self.plan = plan
        self.rules = LabelRules(label_placement, plan.segment_ids, plan.ignore_id)

    def __len__(self) -> int:
        return len(self.cases)

    def sample_name(self, index: int) -> str:
        return str(self.cases[index].images[0])

    def fingerprint(self) -> str:
        parts = ([case.made_from] if case.made_from else map(_name_and_size, case.files) for case in self.cases)
        return digest(*itertools.chain(*parts))[:16]

    def files(self) -> list[Path]:
        return [path for case in self.cases if not case.made_from for path in case.files]

    def _truth(self, case: Case, scan: Grid, grid: Grid) -> NDArray[Any]:
        """Class indices or a continuous target, on `grid`."""
        plan = self.plan
        stored = open_truth(case, scan, not plan.label_ids, self.rules)
        if self.rules.placement == "check" and (fault := header_fault(case, stored.grid, scan)):
            raise InputError(fault)
        truth = lay_truth(case, stored, scan, grid)
        return class_indices(truth, plan.label_ids, case, plan.ignore_id) if plan.label_ids else truth


class TrainingWindows(_Cases):
    """Each read gives a newly augmented window of the case.

    Small cases are kept in memory until `cache_bytes` is spent. Of the rest, a sample reads just its own voxels.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        plan: Plan,
        augmenter: Augmenter,
        are_templates: bool,
        cache_bytes: float,
        store: Store,
        label_placement: LabelPlacement = "check",
    ) -> None:
        super().__init__(cases, plan, label_placement)
        self.augmenter = augmenter
        self.are_templates = are_templates
        self.store = store
        self._free_bytes = cache_bytes
        self._cache: dict[int, tuple[Placed, Source]] = {}
        self._entries: dict[Case, Path] = {}

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        placed, source = self.prepared(index)
        image, target = self.augmenter(source, np.random.default_rng(np.random.randint(2**31)))
        return {"image": placed.standardise(image), "target": target}

    def prepared(self, index: int) -> tuple[Placed, Source]:
        """The case on the model grid."""
        if index in self._cache:
            return self._cache[index]
        placed, source = self._stored(self.cases[index])
        size = source.image.nbytes + sum(tensor.nbytes for tensor in source.tensors)  # with the copy for stamping
        if size <= min(self._free_bytes, _MOST_COPIED):
            source = source.copy()  # a mapping holds its file open, so it is not kept
            placed = replace(placed, image=source.image)
            self._free_bytes -= size
            self._cache[index] = placed, source
        return placed, source

    def fill_store(self, workers: int) -> None:
        """Prepare the cases that the store lacks."""
        self.store.remove_abandoned()
        map_cases(lambda case: bool(self._stored(case)), self.cases, workers, "Preparing")

    def _stored(self, case: Case) -> tuple[Placed, Source]:
        stamped = self.augmenter.settings.stamping > 0
        if case not in self._entries:
            settings = [asdict(self.plan), self.rules.placement == "voxels", self.are_templates]
            self._entries[case] = self.store.entry(case, settings, stamped)
        return self.store.prepared(self._entries[case], partial(self._prepare, case), stamped)

    def _prepare(self, case: Case) -> tuple[Placed, Source]:
        plan, scan = self.plan, read_scan(case.images, len(self.plan.channels))
        placed, scan_grid = place(scan, plan), scan.grid
        if placed.is_straightened:
            warn(
                f"{scan.source} is {obliquity(scan.grid):.0f}° oblique, so it is resampled to the scanner's axes. "
                "If its own follow the anatomy, set task.plan.straighten_above=null."
            )
        del scan
        truth = torch.from_numpy(np.ascontiguousarray(self._truth(case, scan_grid, placed.grid)))
        target = None if plan.label_ids else truth / torch.tensor(plan.target_scales).view(-1, 1, 1, 1)
        classes = truth if target is None else target.any(0).to(torch.uint8)
        ignored = None if plan.ignore_id is None else plan.outputs
        spacing = placed.grid.spacing
        return placed, Source(placed.image, classes, spacing, target, self.are_templates, placed.flat_axes, ignored)


@dataclass(frozen=True)
class LabelledScan:
    name: str
    scan: Volume
    truth: NDArray[Any]  # class indices or a continuous target, on the scan's grid


class WholeScans(_Cases):
    """None may be among `trained_on`, the `voxel_digest`s of the training scans."""

    def __init__(
        self, cases: Sequence[Case], plan: Plan, label_placement: LabelPlacement, trained_on: Sequence[str]
    ) -> None:
        super().__init__(cases, plan, label_placement)
        self._trained_on = set(trained_on)

    def __getitem__(self, index: int) -> LabelledScan:
        case = self.cases[index]
        scan = read_scan(case.images, len(self.plan.channels))
        if self._trained_on and voxel_digest(scan) in self._trained_on:
            raise InputError(
                f"{scan.source} is one of this model's training scans, so its score would flatter. Leave it out. To "
                "measure fit, give it as task.image with task.root=null."
            )
        return LabelledScan(case.name, scan, self._truth(case, scan.grid, scan.grid))


def _name_and_size(path: Path) -> str:
    return fingerprint_files(path.parent, [path])
