import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import f1_score

from data.formats.scans import Grid, Reorientation
from funcs.overlap import dice_scores, hd95_scores
from funcs.slice_pictures import three_planes


@pytest.mark.parametrize("shape", [(30, 24), (14, 12, 10)])
def test_scores_agree_with_scikit_learn_and_a_distance_transform(shape):
    rng, spacing = np.random.default_rng(0), [1.0, 2.5, 0.7][: len(shape)]
    truth, prediction = (np.digitize(ndimage.gaussian_filter(rng.normal(size=shape), 2), [0, 0.04]) for _ in range(2))
    expected = f1_score(truth.ravel(), prediction.ravel(), labels=[1, 2], average=None)
    np.testing.assert_allclose(dice_scores(truth, prediction, [1, 2]), expected)

    a, b = ((labels == 2) ^ ndimage.binary_erosion(labels == 2) for labels in (truth, prediction))
    directed = [
        np.percentile(ndimage.distance_transform_edt(~to, spacing)[start], 95) for start, to in ((a, b), (b, a))
    ]
    assert hd95_scores(truth, prediction, [2], spacing)[0] == pytest.approx(max(directed))


def test_absent_classes():
    truth, prediction = np.eye(4, dtype=int), np.zeros((4, 4), int)
    np.testing.assert_array_equal(dice_scores(truth, prediction, [1, 2]), [0, np.nan])
    assert np.isnan(hd95_scores(truth, prediction, [1, 2])).all()


def test_pictures_are_upright_and_in_proportion_however_the_scan_is_stored():
    grid, image = Grid((20, 20, 10), np.diag([1.0, 1, 2, 1])), np.zeros((20, 20, 10))
    image[15:, 15:, 8:] = 1  # right, anterior, superior
    classes = (image > 0).astype(np.uint8)
    picture = np.array(three_planes(image, grid, classes, size=20))
    assert picture.shape == (20, 68, 3)
    assert all(picture[0, left + 19].any() and not picture[19, left].any() for left in (0, 24, 48))
    turn = Reorientation(grid, "PIL")
    np.testing.assert_array_equal(three_planes(turn.apply(image), turn.grid, turn.apply(classes), size=20), picture)
