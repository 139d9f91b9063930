from fractions import Fraction

import numpy as np
import pytest
import torch

from data.fusion.batch_files import BatchFile, BatchFiles, Selection
from engines.errors import InputError
from tests.fusion.builders import UTM, batch, save

FOUR_VIEWS = Selection(max_views=4, num_classes=3)


def test_cues_are_chosen_by_name_and_views_by_slot(tmp_path):
    contents = batch(feature_names=list("abcdef"))
    views = BatchFile(*save(tmp_path, contents)).views(Selection(["e", "a"], max_views=2, ignore_labels=[1]))
    assert torch.equal(views.cues, contents["visibility"][:, :2, [4, 0]])
    assert views.target.tolist() == [255 if label == 1 else label for label in contents["target"].tolist()]


def test_logits_get_a_softmax(tmp_path):
    logits = torch.randn(40, 4, 3)
    views = BatchFile(*save(tmp_path, batch(logits=logits, score_kind="logits"))).views(FOUR_VIEWS)
    assert torch.equal(views.probs, logits.softmax(2))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"coords_scale": 0.001, "coords_offset": UTM.tolist()},
        {"coords_scale": np.array([0.001]), "coords_offset": UTM - 7, "coords_tile_offset": np.full(3, 7.0)},
        {"coords_scale": torch.full((40,), 0.001, dtype=torch.float64), "coords_offset": np.tile(UTM, (40, 1))},
    ],
)
def test_coordinates_keep_millimetres_in_utm(tmp_path, changes):
    contents = batch(**changes)
    xyz = BatchFile(*save(tmp_path, contents)).coordinates()
    np.testing.assert_allclose((xyz - UTM) * 1000, contents["coords_int"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (batch(mask=None), "'mask' is missing"),
        (batch(mask=torch.ones(3, 4)), r"'mask' has the shape \(3, 4\)"),
        (batch(views=3), "'logits' has 3 view slots"),
        (batch(classes=5), "'logits' has 5 classes, not 3"),
        (batch(logits=torch.ones(40, 4, 3)), "'logits' .* score_kind"),
        (batch(logits=torch.tensor([2.0, -1, 0]).expand(40, 4, 3)), "'logits' .* not probabilities"),
        (batch(visibility=torch.full((40, 4, 6), torch.nan)), "'visibility' is NaN"),
        (batch(visibility=torch.ones(40, 4, 7)), "task.file_cues"),
        (batch(feature_names=list("abcdef")), "no cue 'angle'"),
        (batch(target=torch.full((40,), -1)), "'target' has the label -1"),
        (batch(tile_name=Fraction(1, 2)), "unsafe to load"),
        ([1, 2], "holds a list"),
    ],
)
def test_errors_name_the_file_and_key(tmp_path, contents, message):
    with pytest.raises(InputError, match=f"00.pt.*{message}"):
        BatchFile(*save(tmp_path, contents)).views(FOUR_VIEWS)


@pytest.mark.parametrize("length", [0, 1, 500])
def test_a_truncated_file_is_named(tmp_path, length):
    (path,) = save(tmp_path, batch())
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"00\.pt is (truncated|damaged)"):
        BatchFile(path)


def test_the_fingerprint_follows_the_tensors_and_not_the_place(tmp_path):
    def fingerprint(folder, contents):
        return BatchFiles(save(tmp_path / folder, contents), FOUR_VIEWS).fingerprint()

    assert fingerprint("a", batch(0)) == fingerprint("b", batch(0, source_path="moved/" * 30))
    assert fingerprint("a", batch(0)) != fingerprint("a", batch(1))
