"""The training scans' mean at about 26 cells a side, and comparing one scan with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from data.volume.matching import Array, Match, best_place, detail, refined, sampled
from data.volume.thumbnails import Thumbnail

_NODS = Rotation.from_rotvec(np.outer([-30, -15, 15, 30], [0, 0, 1]), degrees=True).as_matrix()
_LEAST_CORE = 400  # cells; fewer correlate by chance


@dataclass(frozen=True)
class MeanScan:
    layers: Array  # each channel's detail, the cells' weights, each channel's values, and the core of the labels

    @classmethod
    def of(cls, total: Array) -> "MeanScan":
        """From a sum of `aligned` scans."""
        *channels, labelled = total[:-1] / np.maximum(total[-1], 1)
        details, values = np.split(np.array(channels), 2)
        # Empty space has no weight, so a whole head matches a template whose skull was stripped.
        energy = ndimage.gaussian_filter(np.square(details).sum(0), 1)
        weights = total[-1] / max(total[-1].max(), 1) * np.minimum(energy / (0.3 * energy.mean() + 1e-9), 1)
        depth = ndimage.distance_transform_edt(np.pad(ndimage.binary_fill_holes(labelled > 0.5), 1))[1:-1, 1:-1, 1:-1]
        return cls(np.stack([*details, weights, *values, depth > max(2, 0.3 * depth.max())], dtype=np.float32))

    @property
    def pattern(self) -> Array:
        return self.layers[: len(self.layers) // 2]

    def quick_match(self, seen: Array) -> Match:
        """Of a scan's `detail`, by shifts alone."""
        return best_place(seen, self.pattern)

    def match(self, seen: Array, own_axes: Array) -> Match:
        """At the best pose. An oblique scan's anatomy may follow its own axes or the scanner's, and a head may nod."""
        turns = None, own_axes.T, *_NODS
        starts = {round((start := best_place(seen, self.pattern, turn)).score, 3): start for turn in turns}
        found = (refined(seen, self.pattern, starts[score]) for score in sorted(starts)[-2:])
        return max(found, key=lambda one: one.score)

    def contrast_scores(self, values: Array, found: Match) -> list[tuple[float, float]]:
        """How well each channel, and its negative, match well inside the labels. Outlines are alike in any contrast."""
        *expected, core = self.layers[len(values) + 1 :]
        *seen, is_covered = sampled(values, found.to_scan, core.shape)
        inside = ((core > 0.5) & (is_covered > 0.99)).astype(np.float32)
        if inside.sum() < _LEAST_CORE:
            return []

        def unshaded(image: Array) -> Array:
            local = ndimage.gaussian_filter(image * inside, 1.5) / (ndimage.gaussian_filter(inside, 1.5) + 1e-6)
            rest = (image - local) * inside
            return rest / (rest[inside > 0].std() + 1e-6)

        def score(scan: Array, pattern: Array) -> float:
            return refined(scan, pattern, best_place(scan, pattern)).score

        pairs = [(unshaded(a)[None], np.stack([unshaded(b), inside])) for a, b in zip(seen, expected, strict=True)]
        return [(score(scan, pattern), score(-scan, pattern)) for scan, pattern in pairs]


def aligned(scans: Sequence[Thumbnail], labels: Sequence[Thumbnail], cell: float) -> list[Array]:
    """Each one's detail, values, labels and coverage, shifted onto the first and then onto the mean of all."""
    values = [scan.on_cells(cell) for scan in scans]
    layers = [np.concatenate([detail(v), v, marks.on_cells(cell)]) for v, marks in zip(values, labels, strict=True)]
    count, shape = len(values[0]), values[0].shape[1:]
    parts = [sampled(layers[0], np.eye(4), shape)]
    for _ in range(2):
        mean = MeanScan.of(np.sum(parts, axis=0))
        parts = [sampled(one, mean.quick_match(one[:count]).to_scan, shape) for one in layers]
    return parts
