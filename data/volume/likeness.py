"""A record of what training saw, and what is grossly unlike it in a new scan.

A scan is refused only on evidence that no training scan gives. People and scanners differ, and refusing a good scan is
the worse mistake. Sizes are (z, y, x) millimetres.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from data.volume.matching import Array, Match, detail
from data.volume.mean_scan import MeanScan, aligned
from data.volume.thumbnails import Thumbnail

_CELLS = 26  # of the mean, along the longest side of the usual subject
_MOST_CELLS = 2**21
_AVERAGED = 32  # scans at most, of the most usual size
_EXAMINED = 8  # all training scans are scored quickly, and this many of the lowest in full
_LARGER, _FAR_LARGER, _SMALLER = 1.5, 3.0, 2.5  # times any training scan: on all axes, on two, and on all
_OTHER_SIZE = 1.45  # times the usual subject; a whole head is up to 1.3 times a brain
# Scores are correlations. Another person gives 0.5 to 0.9, and other anatomy up to 0.35.
_SURE, _CONVINCING, _CHANCE = 0.65, 0.45, 0.35
_BETTER_BY, _BETTER_TIMES = 0.15, 1.3  # what another reading of the scan must gain
_OTHER_CONTRAST = "To carry a template's labels to scans of another contrast, register them with --config deform/pair"


@dataclass(frozen=True)
class TrainingRecord:
    """JSON values."""

    largest: list[float]  # field of view
    smallest: list[float]  # subject
    usual_size: list[float]  # likewise
    share_with_air: list[float]  # for each channel, of the scans: those in Hounsfield units that show air
    mean: dict[str, Any]  # a thumbnail of `MeanScan.layers`
    mirror_axes: list[int]  # along which a scan may be flipped: training did so, or the mean is symmetric
    usual_score: float  # a scan that matches the mean this well is like the training scans
    least_score: float  # and one below this is not
    has_one_contrast: bool

    @classmethod
    def of(
        cls, scans: Sequence[Thumbnail], labels: Sequence[Thumbnail], mirror_axes: Sequence[int] = ()
    ) -> "TrainingRecord":
        """`labels` hold the share of each cell that is foreground."""
        sizes = np.array([scan.subject_size() for scan in scans])
        usual_size = np.median(sizes, axis=0)
        extents = np.array([scan.extent for scan in scans])
        # Coarser where the subjects are lost in empty space, which bounds the work.
        cell = float(max(usual_size.max(), 0.7 * np.median(extents, axis=0).max(), 0.2 * extents.max())) / _CELLS
        chosen = np.argsort(np.abs(np.log(sizes / usual_size)).sum(1), kind="stable")[:_AVERAGED].tolist()
        parts = dict(zip(chosen, aligned([scans[i] for i in chosen], [labels[i] for i in chosen], cell), strict=True))
        total = np.sum(list(parts.values()), axis=0)
        mean = MeanScan.of(total)

        def others(index: int) -> MeanScan:
            return MeanScan.of(total - parts[index]) if index in parts else mean

        scores, has_one_contrast = [], True
        if len(scans) > 1:
            quick = [others(index).quick_match(detail(scan.on_cells(cell))).score for index, scan in enumerate(scans)]
            for index in np.argsort(quick)[:_EXAMINED].tolist():
                values = scans[index].on_cells(cell)
                found = others(index).match(detail(values), scans[index].directions)
                scores.append(found.score)
                has_one_contrast &= _reversed_channel(others(index), values, found) is None
        is_symmetric = mean.match(mean.pattern[:-1, ..., ::-1], np.eye(3)).score > _SURE
        lowest = min([*scores, _SURE])
        return cls(
            largest=extents.max(0).tolist(),
            smallest=sizes.min(0).tolist(),
            usual_size=usual_size.tolist(),
            share_with_air=np.mean([scan.shows_air for scan in scans], axis=0).tolist(),
            mean=Thumbnail(mean.layers, cell * np.eye(3)).to_json(),
            mirror_axes=sorted({*mirror_axes, *[2] * is_symmetric}),
            usual_score=lowest,
            # The fewer the scans, the less is known of how low a good one can score.
            least_score=min(_CHANCE, 0.75 * lowest * len(scans) / (len(scans) + 3)),
            has_one_contrast=has_one_contrast,
        )

    def mismatch(self, scan: Thumbnail, is_absolute: Sequence[bool]) -> str | None:
        """How the scan is grossly unlike the training scans, if it is, in words that follow its name.

        `is_absolute` says of each channel whether the model reads its values as they are, as it does a CT's.
        """
        return self._size_fault(scan) or self._units_fault(scan, is_absolute) or self._content_fault(scan)

    @cached_property
    def _mean(self) -> MeanScan:
        return MeanScan(Thumbnail.from_json(self.mean).values)

    @property
    def _cell(self) -> float:
        return float(self.mean["axes"][0][0])

    def _size_fault(self, scan: Thumbnail) -> str | None:
        size, advice = scan.subject_size(), "Check the voxel size in its header"
        ratios = np.sort(size / self.largest)
        if ratios[0] > _LARGER or ratios[1] > _FAR_LARGER:
            return (
                f"shows {_words(size)}, and no training scan more than {_words(self.largest)}. {advice}, or crop it as "
                "they were cropped"
            )
        if (scan.extent * _SMALLER < self.smallest).all():
            return f"shows {_words(scan.extent)}, and no training scan less than {_words(self.smallest)}. {advice}"
        return None

    def _units_fault(self, scan: Thumbnail, is_absolute: Sequence[bool]) -> str | None:
        channels = zip(self.share_with_air, scan.shows_air, scan.ranges.T, is_absolute, strict=True)
        for share, shows_air, (low, high), needs_units in channels:
            values = f"has values from {low:.4g} to {high:.4g}"
            if shows_air and not share and not needs_units:
                return f"{values}, as a CT has, and no training scan did. Check that it is the right scan"
            if share == 1 and needs_units and low > -20:  # even without air, a CT shows fat at -100
                return (
                    f"{values}, but the training scans were CT in Hounsfield units, with air at -1000. If it is a CT, "
                    "export it again without a window or an offset"
                )
        return None

    def _content_fault(self, scan: Thumbnail) -> str | None:
        shown = scan.extent / self.usual_size
        if shown.min() < min(shown.max(), 1) / 2 or (scan.extent / self._cell).prod() > _MOST_CELLS:
            return None  # a slab shows too little to judge by, and a subject lost in empty space is too coarse
        values, found = self._best_flip(scan)
        is_odd_size = (scan.subject_size() > self.largest).all() or (scan.extent < self.smallest).all()
        if found.score < (_SURE if is_odd_size else self.usual_score):
            figures = f"It matches their mean by {found.score:.2f}"
            readings = self._other_readings(scan, detail(values))
            score, cause = max((self._mean.match(other, scan.directions).score, cause) for other, cause in readings)
            if _is_better(score, found.score):
                return cause.format(f"{figures}, and by {score:.2f}")
            if found.score < self.least_score:
                return f"does not show what the training scans do. {figures}. Check that it is the right scan"
        if self.has_one_contrast and (channel := _reversed_channel(self._mean, values, found)) is not None:
            where = f" in channel {channel}" if len(values) > 1 else ""
            return f"has another contrast{where}: what is bright in the training scans is dark in it. {_OTHER_CONTRAST}"
        return None

    def _best_flip(self, scan: Thumbnail) -> tuple[Array, Match]:
        """Its values and their match: as they are if that will do, else under the best of the flips that are fine."""
        tried = []
        for count in range(len(self.mirror_axes) + 1):
            for axes in itertools.combinations(self.mirror_axes, count):
                values = np.flip(scan.on_cells(self._cell), tuple(axis + 1 for axis in axes))
                tried.append((values, self._mean.match(detail(values), scan.directions)))
                if tried[-1][1].score >= self.usual_score:
                    return tried[-1]
        return max(tried, key=lambda trial: trial[1].score)

    def _other_readings(self, scan: Thumbnail, seen: Array) -> Iterator[tuple[Array, str]]:
        """The scan's detail with each usual mistake undone, and the message, which has a place for the scores."""
        yield -seen, "has the training scans' contrast inverted. {} as a negative. " + _OTHER_CONTRAST
        times = float(np.median(scan.subject_size() / self.usual_size))
        if not 1 / _OTHER_SIZE < times < _OTHER_SIZE:
            cause = f"is {times:.2g} times the size of the training scans. {{}} when scaled to theirs"
            yield detail(replace(scan, axes=scan.axes / times).on_cells(self._cell)), f"{cause}. Check its voxel size"
        ways = list(itertools.product(itertools.permutations((1, 2, 3)), itertools.product((1, -1), repeat=3)))
        turned = (seen.transpose(0, *order)[:, ::z, ::y, ::x] for order, (z, y, x) in ways)
        yield (
            max(turned, key=lambda other: self._mean.quick_match(other).score),
            "lies another way than the training scans. {} when turned or mirrored. Check the orientation in its header",
        )


def _reversed_channel(mean: MeanScan, values: Array, found: Match) -> int | None:
    scores = enumerate(mean.contrast_scores(values, found))
    return next((channel for channel, (same, negative) in scores if _is_better(negative, same)), None)


def _is_better(other: float, as_it_is: float) -> bool:
    return other > max(as_it_is + _BETTER_BY, as_it_is * _BETTER_TIMES, _CONVINCING)


def _words(size: Sequence[float] | Array) -> str:
    return " x ".join(f"{side:.0f}" if side >= 10 else f"{side:.2g}" for side in size[::-1]) + " mm"
