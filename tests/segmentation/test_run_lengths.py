from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as run_lengths

from data.segmentation.coco import Outlines
from engines.errors import InputError


def drawn(counts, height, width):
    shape = {"size": [height, width], "counts": counts}
    return Outlines(Path("a.json"), "a.jpg", width, height, [("car", shape)]).draw(["road", "car"], 0, 255)


@pytest.mark.parametrize("seed", range(20))
def test_a_compressed_mask_is_drawn_whole_or_refused(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(2, 300, 2).tolist()
    switches = rng.random(height * width) < 10 ** rng.uniform(-4, 0)  # runs of one pixel, up to thousands
    mask = (switches.cumsum() % 2).astype(np.uint8).reshape((height, width), order="F")
    counts = run_lengths.encode(mask)["counts"].decode()
    np.testing.assert_array_equal(drawn(counts, height, width), mask)
    cut = counts[: rng.integers(len(counts))]
    for text, rows in ((cut, height), (counts, height + 1), (counts, height - 1), (counts + "~", height)):
        with pytest.raises(InputError, match=r"a\.jpg in a\.json.*run lengths"):
            drawn(text, rows, width)


def test_a_negative_run_is_refused():
    with pytest.raises(InputError, match="run lengths"):
        drawn([9, -5], 2, 2)
