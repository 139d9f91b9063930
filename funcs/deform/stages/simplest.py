"""Stopping at the simplest transform that explains a pair. A freer one would erase real change, or match noise."""

from scipy import ndimage
from torch import Tensor

from data.deform.pairs import Pair
from data.formats.scans import Grid
from funcs.deform.stages.agreement import Agreement, Judge
from funcs.deform.stages.levels import shared_box
from funcs.deform.stages.similarity import OTHER_CONTRAST

# A coarse field raises the quality by up to 0.02 between two stains, where it does harm, and by under 0.005 within one
# head. Between two people it adds 0.06 or more, and for a shallow breath 0.025 to a quality of 0.9.
LEAST_GAIN, LEAST_GAIN_OF_REST = 0.01, 0.035
LOCAL_CHANGE = 0.02  # the share of regions, those that gain most, that are left out: a lesion is no misalignment
LEAST_INNER = 0.25  # the share of a mask's voxels whose neighbours must all be in it
ONE_SUBJECT = 0.6  # the quality under a coarse field; two people stay below 0.5
AFFINE_GAIN = 1.02  # as a factor: a few parameters cannot match noise, however little of the images agrees


def can_be_judged(pair: Pair) -> bool:
    """An edge takes three voxels to measure, so a mask of scattered slices hides most of what a field gains."""
    masks = [scan.mask for scan in (pair.fixed, pair.moving) if scan.mask is not None]
    return all(ndimage.binary_erosion(mask, border_value=1).sum() > LEAST_INNER * mask.sum() for mask in masks)


class Need:
    """Judges on the finest voxels, whose detail a coarse field has not seen and so cannot have been fitted to."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self._judge = pair, Judge(pair, max(pair.fixed.grid.shape), shared_box(pair), blurs_evenly=True)
        self.reached: Agreement = self._judge(pair)  # by the pair's alignment, and then by the field, if it is needed

    def of_field(self, field: Tensor, grid: Grid) -> bool:
        before, after = self.reached, self._judge(self._pair, field, grid)
        gains = (after.regions - before.regions).sort().values
        gain = float(gains[: round((1 - LOCAL_CHANGE) * len(gains))].sum())
        is_needed = gain > LEAST_GAIN + LEAST_GAIN_OF_REST * (1 - before.quality)
        self.reached = after if is_needed else self.reached
        return is_needed

    @property
    def is_one_subject(self) -> bool:
        """In one contrast."""
        return self.reached.quality > ONE_SUBJECT and self.reached.opposed() < OTHER_CONTRAST

    def of_affine(self, rigid: Pair) -> bool:
        return self.reached.quality > AFFINE_GAIN * self._judge(rigid).quality
