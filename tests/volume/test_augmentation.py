from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from data.volume.augment_settings import AugmentSettings
from data.volume.augmentation import Augmenter, Source
from data.volume.background import perlin
from data.volume.geometry import Warp
from data.volume.simulation import Contrast, blur_twice
from tests.volume.scans import SPARSE_IDS, phantom

OFF = AugmentSettings.none()
GEOMETRY = {
    "lens": 0.1,
    "distortion": 1,
    "perspective": 0.05,
    "shift": 0.2,
    "rotation": 0.2,
    "scale": 0.25,
    "aspect": 0.25,
}
STEPS = [
    entry.name
    for entry in fields(OFF)
    if getattr(OFF, entry.name) == 0 and not entry.name.startswith(("skip", "allow"))
]
SHAPE = (22, 18, 16)


@pytest.fixture
def source():
    image, ids = phantom()
    classes = torch.from_numpy(np.searchsorted(SPARSE_IDS, ids)).to(torch.uint8)
    return Source(torch.from_numpy(image / image.max())[None], classes, np.array([1.0, 1, 2]))


def draw(source, seed=0, patch=SHAPE, foreground_share=0, **steps):
    augment = Augmenter(replace(OFF, **steps), patch, foreground_share, torch.tensor([0, 2, 1]))
    return augment(source, np.random.default_rng(seed))


@pytest.mark.parametrize("steps", [{}, {**GEOMETRY, "skip_warp": 1}])
def test_with_every_step_off_nothing_changes(source, steps):
    image, classes = draw(source, **steps)
    torch.testing.assert_close(image, source.image)
    assert torch.equal(classes, source.classes.long())


@pytest.mark.parametrize("step", STEPS)
def test_each_step_acts_alone_repeats_and_spares_its_source(source, step):
    before = source.image.clone(), source.classes.clone()
    samples = [draw(source, seed, **{step: GEOMETRY.get(step, 1)}) for seed in (*range(8), 0)]
    assert torch.equal(samples[0][0], samples[-1][0])
    assert torch.equal(source.image, before[0]) and torch.equal(source.classes, before[1])
    assert all(image.min() >= 0 and image.max() <= 1 for image, _ in samples)
    assert any((image - source.image).abs().max() > 0.01 for image, _ in samples)
    if step not in (*GEOMETRY, "occlusion", "truncation"):
        assert all(torch.equal(classes, source.classes.long()) for _, classes in samples)
    if step in ("stamping", "texture", "zero_background"):
        assert all(((image - source.image) * (classes > 0)).abs().max() < 1e-5 for image, classes in samples)


@pytest.mark.parametrize("patch", [SHAPE, (8, 8, 8)])
def test_labels_and_continuous_targets_move_with_the_image(source, patch):
    labelled = replace(source, image=(source.classes == 2).float()[None], classes=(source.classes == 2).byte())
    for seed in range(10):
        image, classes = draw(labelled, seed, patch, 0.5, **GEOMETRY, truncation=0.5, mirror_axes=["y", "z"])
        assert torch.equal(classes > 0, image[0] > 0.5)
        image, target = draw(replace(source, target=source.image * 3), seed, patch, **GEOMETRY, mirror_axes=["x"])
        torch.testing.assert_close(target, image * 3)


def test_a_patch_is_lit_like_that_part_of_the_whole(source, monkeypatch):
    steps = {**GEOMETRY, "ambient": 1, "diffuse": 1, "specular": 1, "gamma": 1, "truncation": 1}
    monkeypatch.setattr(Augmenter, "_choose_corner", lambda self, *_: [0, 0, 0] if self.patch == SHAPE else [9, 2, 5])
    whole, part = draw(source, **steps), draw(source, patch=(6, 6, 6), **steps)
    torch.testing.assert_close(part[0], whole[0][:, 9:15, 2:8, 5:11], atol=1e-4, rtol=0)


def test_foreground_patches_find_a_rare_class(source):
    classes = torch.zeros(60, 60, 60, dtype=torch.uint8)
    classes[20:23, 35:38, 30:33] = 1
    sparse = Source(classes[None].float(), classes, np.ones(3))
    hits = [sum(draw(sparse, seed, (12,) * 3, share, **GEOMETRY)[1].any() for seed in range(20)) for share in (0, 1)]
    assert hits[0] <= 3 and hits[1] == 20


def test_mirroring_x_swaps_left_and_right_labels(source):
    outcomes = {draw(source, seed, mirror_axes=["x"])[1].numpy().tobytes() for seed in range(8)}
    swapped = torch.tensor([0, 2, 1])[source.classes.long()].flip(-1)
    assert outcomes == {source.classes.long().numpy().tobytes(), swapped.numpy().tobytes()}


def test_truncation_keeps_a_quarter(source):
    kept = [(draw(source, seed, truncation=1)[0].amax((0, 2, 3)) > 0.01).sum() for seed in range(60)]
    assert SHAPE[0] // 4 <= min(kept) <= SHAPE[0] // 4 + 1


def test_the_warp_follows_its_formula_and_is_defined_at_a_focus():
    warp = Warp.draw((9, 9, 9), np.array([1.0, 2, 3]), replace(OFF, **GEOMETRY), np.random.default_rng(3))
    warp = replace(warp, foci=[(np.zeros(3), 8.0, 0.1)])
    v = (np.indices((9, 9, 9)).reshape(3, -1).T - 4) * warp.spacing
    r = np.linalg.norm(v, axis=1, keepdims=True)
    p = v - warp.lens * v * r**2 - (r <= 8) * 8 * 0.1 * np.sin(np.pi * r / 8) * v / np.maximum(r, 1e-9)
    expected = ((p / (1 + p @ warp.perspective)[:, None]) @ warp.linear.T + warp.shift) / warp.spacing + 4
    np.testing.assert_allclose(warp.source_coordinates((0, 0, 0), (9, 9, 9)).flatten(1).T, expected, atol=1e-4)


def test_simulation_equals_its_sum_of_terms():
    x, z, rng = torch.rand(500).double(), 0.4 + 0.2 * torch.rand(500).double(), np.random.default_rng(5)
    total = 0
    for _ in range(20):
        (a, b), (g, h) = divmod(rng.integers(1, 16), 4), rng.integers(4, size=2)
        total = total + rng.random() * x**a * z**b * (1 - x) ** g * (1 - z) ** h
    contrast = Contrast.draw(3, np.random.default_rng(5))
    torch.testing.assert_close(contrast(x.float(), z.float()), (total**contrast.gamma * (x > 0.02)).float())


def test_blur_agrees_with_scipy():
    volume = expected = np.random.default_rng(0).random((5, 6, 1))
    for axis in (0, 1, 2) * 2:
        expected = ndimage.convolve1d(expected, [0.25, 0.5, 0.25], axis, mode="nearest")
    np.testing.assert_allclose(blur_twice(torch.from_numpy(volume)), expected)


def test_perlin_noise_vanishes_on_its_lattice_and_is_smooth_between():
    noise = perlin([np.arange(0, 3, 0.1)] * 3, np.random.default_rng(0))
    assert noise[::10, ::10, ::10].abs().max() < 1e-5 and noise.std() > 0.15 and noise.diff().abs().max() < 0.3
