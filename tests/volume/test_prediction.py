from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from data.formats.scans import Grid, Volume
from data.volume.intensity import Normalisation, spike_limits
from data.volume.plan import Plan
from engines import UserError
from funcs.volume import postprocessing, prediction, tiles
from funcs.volume.settings import PredictSettings
from funcs.volume.tiles import Member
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
    whole, regions, run = segment(phantom()[0], member), [], tiles.ModelInput.run
    monkeypatch.setattr(tiles.ModelInput, "run", lambda view, region: regions.append(region) or run(view, region))
    monkeypatch.setattr(tiles, "_TILE_VALUES", 500)
    pieces = segment(phantom()[0], member, memory_gb=12 * 1500 / 2**30)
    assert len(regions) > 3 and max(map(tiles.voxels_in, regions)) <= 1500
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
    with pytest.raises(UserError, match=r"task\.inference\.memory_gb"):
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


def test_leaving_out_hopeless_classes_changes_no_label(monkeypatch):
    levels = torch.linspace(0, 1, 40).view(40, 1, 1, 1)
    plan = replace(PLAN, spacing=[5.0] * 3, label_ids=list(range(40)), placement="centre")
    member, image = Member(lambda images: -30 * (images - levels).abs(), plan), phantom(shape=(30, 18, 16))[0]
    scan, counts, resample = (
        Volume(image[None], Grid(image.shape, np.diag([2.0, 2, 2, 1]))),
        [],
        tiles.ModelInput.on_scan_grid,
    )
    monkeypatch.setattr(tiles, "_TILE_VALUES", 40 * 8**3)
    full = prediction.segment([member], scan, PredictSettings(), torch.device("cpu"), True)
    monkeypatch.setattr(
        tiles.ModelInput, "on_scan_grid", lambda *given: counts.append(len(given[1])) or resample(*given)
    )
    quick = prediction.segment([member], scan, PredictSettings(), torch.device("cpu"), False, keep_mask=False)
    np.testing.assert_array_equal(quick.classes, full.probabilities.argmax(0))
    assert len(np.unique(quick.classes)) > 20 and np.mean(counts) < 25


@pytest.mark.parametrize("factor", [100, -100])
def test_a_spike_is_clipped(factor):
    image, ids = phantom()
    image[1, 1, 1] = factor * image.max()
    plan = replace(PLAN, channels=[Normalisation("min_max")])
    clipped = segment(image, Member(by_brightness, plan)).classes
    assert (np.take(PLAN.label_ids, clipped) != ids).sum() <= 1
    unclipped = replace(plan, clip_spikes=False)
    assert (np.take(PLAN.label_ids, segment(image, Member(by_brightness, unclipped)).classes) != ids).sum() > 500


def test_a_bright_lesion_is_no_spike():
    image = phantom(shape=(40, 40, 40))[0]
    image += 20_000 * np.exp(-np.square(np.indices(image.shape) - 8).sum(0) / 3)
    assert spike_limits(image) == (image.min(), image.max())


@pytest.mark.parametrize("memory_gb", [2, 12 * 3000 / 2**30])
def test_an_oblique_scan_is_seen_the_way_its_anatomy_lies(memory_gb, monkeypatch):
    def upright_only(images):
        """Class 1 where the image brightens towards the left, and class 2 where it does towards the top."""
        along_z, _, along_x = torch.gradient(images, dim=(2, 3, 4))
        return 100 * torch.cat([torch.zeros_like(images), along_x - along_z.abs() * 3, along_z - along_x.abs() * 3], 1)

    affine = nibabel.affines.from_matvec(2 * Rotation.from_euler("y", 44, degrees=True).as_matrix(), [3, 4, 5])
    left, _, up = np.moveaxis(nibabel.affines.apply_affine(affine, np.indices((24,) * 3).T - 11.5) - [3, 4, 5], -1, 0)
    is_front = np.indices((24,) * 3)[1] >= 12
    scan = Volume(np.where(is_front, 100 - left.T, 100 + up.T).astype(np.float32)[None], Grid((24,) * 3, affine))
    monkeypatch.setattr(tiles, "_TILE_VALUES", 3000)

    def share_right(plan, scan=scan):
        settings = PredictSettings(memory_gb=memory_gb)
        classes = prediction.segment([Member(upright_only, plan)], scan, settings, torch.device("cpu"), False).classes
        return (classes == 2 - is_front)[3:-3, [*range(2, 11), *range(13, 22)], 3:-3].mean()

    assert share_right(PLAN) == 1 and share_right(replace(PLAN, straighten_above=None)) == 0
    upright = np.indices((24,) * 3) - 11.5
    along_anatomy = Volume(np.where(is_front, 100 - upright[0], 100 + upright[2]).astype(np.float32)[None], scan.grid)
    assert share_right(PLAN, along_anatomy) == 1
