from dataclasses import replace

import numpy as np
import pytest
import torch

from data.nifti import Grid, Volume
from data.volume.intensity import Normalisation
from data.volume.plan import Plan
from engines import UserError
from funcs.volume import postprocessing, prediction
from funcs.volume.prediction import Member
from funcs.volume.settings import PredictSettings
from models.volume.architecture import default_architecture
from models.volume.unet import UNet
from tests.volume.scans import phantom

PLAN = Plan([Normalisation("max")], [2.0] * 3, [8] * 3, "sliding_window", [8] * 3, [0, 7, 300], ["", "a", "b"], [])


def by_brightness(images):
    """Right on the phantom."""
    return -100 * (images - torch.tensor([0.12, 0.54, 0.97]).view(3, 1, 1, 1)).abs()


@torch.no_grad()
def segment(image, *members, **settings):
    scan = Volume(image[None], Grid(image.shape, np.array([[0, 2.0, 0, 0], [0, 0, -2, 0], [2, 0, 0, 0], [0, 0, 0, 1]])))
    members = members or [Member(by_brightness, PLAN)]
    return prediction.segment(
        members, scan, PredictSettings(**settings), torch.device("cpu"), "memory_gb" not in settings
    )


@pytest.mark.parametrize("spacing", [[2.0] * 3, [1.0, 2 / 3, 2.0]])
@pytest.mark.parametrize("window", [None, [64, 8, 16]])
def test_a_perfect_network_gives_the_truth_on_the_scans_own_grid(spacing, window):
    image, ids = phantom()
    result = segment(image, Member(by_brightness, replace(PLAN, spacing=spacing)), window=window)
    np.testing.assert_array_equal(np.take(PLAN.label_ids, result.classes), ids)
    np.testing.assert_allclose(result.probabilities.sum(0), 1, atol=1e-5)


def test_blocks_give_what_one_piece_gives(monkeypatch):
    torch.manual_seed(0)
    member = Member(UNet(default_architecture([2, 4], 3), 1), replace(PLAN, spacing=[1.7, 2.0, 2.6]))
    whole, regions, run = segment(phantom()[0], member), [], prediction._View.run
    monkeypatch.setattr(prediction._View, "run", lambda view, region: regions.append(region) or run(view, region))
    monkeypatch.setattr(prediction, "_SLAB_VALUES", 500)
    pieces = segment(phantom()[0], member, memory_gb=12 * 1500 / 2**30)
    assert len(regions) > 3 and max(map(prediction._voxels, regions)) <= 1500
    np.testing.assert_allclose(pieces.mask, whole.mask, atol=1e-5)


def test_an_ensemble_averages_probabilities_across_grids():
    image = phantom()[0]
    members = [Member(by_brightness, PLAN), Member(lambda x: by_brightness(x) / 50, replace(PLAN, spacing=[3.0] * 3))]
    expected = np.mean([segment(image, member).probabilities for member in members], axis=0)
    np.testing.assert_allclose(segment(image, *members).probabilities, expected, atol=1e-6)


def test_what_lies_outside_the_field_of_view_is_background():
    everything = Member(lambda x: by_brightness(torch.ones_like(x)), replace(PLAN, placement="centre"))
    assert np.bincount(segment(phantom()[0], everything).classes.ravel()).tolist() == [22 * 18 * 16 - 8**3, 0, 8**3]


def test_postprocessing_fills_holes_and_drops_islands():
    image, ids = phantom(shape=(40, 18, 16))
    image[ids == 300] = image.min()  # a hole
    image[:4, :4, :4], image[-4:, :4, :4] = 127, 235  # an island of each class
    plain, masked = segment(image).classes, segment(image, postprocess="mask").classes
    assert plain[1, 1, 1] == 1 and not plain[ids == 300].any()
    assert masked[ids == 300].all() and not masked[:4].any() and not masked[-4:].any()
    single = segment(image, single_component_labels=[7]).classes
    assert (single[1, 1, 1], single[-2, 1, 1]) == (0, 2) and single[ids == 7].all()


def test_probabilities_past_the_memory_limit_are_refused():
    scan = Volume(np.ones((1, 64, 64, 64), np.float32), Grid((64, 64, 64), np.eye(4)))
    with pytest.raises(UserError, match=r"task\.predict\.memory_gb"):
        prediction.segment(
            [Member(by_brightness, PLAN)], scan, PredictSettings(memory_gb=1e-3), torch.device("cpu"), True
        )


@pytest.mark.parametrize("voxel", [1.0, 0.25])
def test_opening_cuts_off_a_blob_on_a_thin_bridge(voxel, monkeypatch):
    monkeypatch.setattr(postprocessing, "_OPENING_SIDE", 48)
    z, y, x = np.mgrid[:48:voxel, -13:13:1.0, -13:13:1.0]
    body, blob = (z - 12) ** 2 + y**2 + x**2 < 11**2, (z - 39) ** 2 + y**2 + x**2 < 7**2
    foreground, spacing = (body | blob | (np.hypot(y, x) < 2.5)).astype(np.float32), np.array([voxel, 1, 1])
    kept, cut = (postprocessing.clean_mask(foreground, np.full(3, 0.3), spacing, share) > 0.5 for share in (0, 0.35))
    assert kept[blob].all() and not cut[blob].any() and cut[body].all()
