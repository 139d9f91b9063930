import math

import numpy as np
import pytest

from funcs.confusion import iou_summary


@pytest.mark.parametrize("seed", range(5))
def test_the_summary_agrees_with_counting_by_sets(seed):
    rng = np.random.default_rng(seed)
    truth, prediction = rng.integers(0, 4, 200), rng.choice([0, 1, 2, 3, 5], 200)  # 4 is empty; 5 is no class
    matrix = np.zeros((5, 6), np.int64)
    np.add.at(matrix, (truth, prediction), 1)
    ious = [((truth == c) & (prediction == c)).sum() / ((truth == c) | (prediction == c)).sum() for c in (0, 2, 3)]

    summary = iou_summary(matrix, list("abcde"), ("iou", "pixels"), ignored=[1])
    assert summary["miou"] == pytest.approx(np.mean(ious))
    assert summary["accuracy"] == pytest.approx((truth == prediction).mean())
    first, *_, empty = summary["per_class"].rows
    assert first == ["a", pytest.approx(ious[0]), (truth == 0).sum()]
    assert empty[0] == "e" and math.isnan(empty[1])
    assert summary["confusion"].matrix.shape == (5, 5)
    assert iou_summary(matrix, list("abcde"), ignored=[1], empty_iou=1)["miou"] == pytest.approx(np.mean([*ious, 1]))
