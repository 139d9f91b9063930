import random

import numpy as np
import pytest
import torch
from scipy import ndimage

from data.deform.augmentation import Augmentation
from funcs.deform.metrics import jacobian
from funcs.deform.objectives import draw_recovery_times
from models.deform.conditions import DEGRADATIONS, degrade, draw_blind_masks, draw_conditions
from models.deform.diffusion import ForwardProcess, composition_counts, powers, recover
from models.deform.fields import compose, pull, window_mean
from models.deform.network import DeformationNet, NetworkSettings, Text
from tests.deform.scenes import smooth_field, texture


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


def tiny_network(dims, text_width=0, **settings):
    network = DeformationNet(dims, NetworkSettings([4, 8], blocks=1, **settings), text_width)
    for head in network.heads:
        torch.nn.init.normal_(head.conv.weight, std=0.1)
    return network


@pytest.mark.parametrize(
    ("t", "counts", "total", "step"),
    [(20, (32, 6), 1.9, 0.36), (40, (80, 9), 4.8, 0.57), (64, (148, 12), 8.3, 0.73), (79, (195, 13), 10.1, 0.76)],
)
def test_forward_process_has_the_reference_strength_and_hardly_folds(t, counts, total, step):
    assert composition_counts(t) == counts
    drawn = ForwardProcess().draw([t] * 2, (32, 32, 32))
    assert 100 * drawn.total.norm(dim=1).mean() == pytest.approx(total, rel=0.12)
    assert 100 * drawn.step.norm(dim=1).mean() == pytest.approx(step, rel=0.12)
    assert max((jacobian(32 * field) <= 0).float().mean() for field in drawn.total) < 1e-3
    assert not torch.equal(*drawn.total)


def test_pull_agrees_with_scipy_on_unequal_sides():
    shape = (9, 14, 6)
    image, voxels = texture(0, shape), smooth_field(0, shape, 2)
    expected = ndimage.map_coordinates(image, np.indices(shape) + voxels.numpy(), order=1, mode="grid-constant")
    fractions = voxels / torch.tensor(shape).view(3, 1, 1, 1)
    np.testing.assert_allclose(pull(torch.tensor(image)[None, None], fractions[None])[0, 0], expected, atol=1e-3)


def test_composition_warps_by_the_first_field_and_then_the_second():
    ramp = torch.arange(40.0).expand(1, 1, 40, 40)  # linear, so interpolating twice loses nothing
    first, second = (smooth_field(seed, (40, 40), 0.04)[None] for seed in (1, 2))
    twice = pull(pull(ramp, first), second)[..., 12:28, 12:28]
    assert torch.allclose(pull(ramp, compose(first, second))[..., 12:28, 12:28], twice, atol=1e-3)
    assert not torch.allclose(pull(ramp, compose(second, first))[..., 12:28, 12:28], twice, atol=1e-2)


def test_powers_match_composing_one_step_at_a_time():
    velocity = smooth_field(0, (48, 48), 0.002)[None]
    sequence = [torch.zeros_like(velocity)]
    for _ in range(21):
        sequence.append(compose(sequence[-1], velocity))
    for count, power in zip((21, 0, 6, 6), powers(velocity, (21, 0, 6, 6)), strict=True):
        assert (power - sequence[count]).norm() <= 0.01 * power.norm()


def test_window_mean_agrees_with_scipy_at_the_borders_too():
    image = texture(0, (7, 12, 5))
    expected = ndimage.uniform_filter(image, 5, mode="constant") / ndimage.uniform_filter(
        image * 0 + 1, 5, mode="constant"
    )
    np.testing.assert_allclose(window_mean(torch.tensor(image)[None, None], 5)[0, 0], expected, rtol=1e-4)


@pytest.mark.parametrize(("shape", "patch"), [((5, 50), 1), ((13, 4, 9), 1), ((21, 18), 3)])
def test_network_takes_any_shape_and_gives_float32_under_autocast(shape, patch):
    network, image = tiny_network(len(shape), 3, patch=patch), torch.rand(2, 1, *shape)
    with torch.autocast("cpu", torch.bfloat16):
        field = network(image, image.flip(0), torch.tensor([5, 70]))
    assert (field.shape, field.dtype) == ((2, len(shape), *shape), torch.float32)
    assert field.isfinite().all()
    assert network.embed(image, image, torch.tensor([5, 70])).shape == (2, 3)


def test_text_is_selected_per_sample_and_samples_do_not_mix():
    network, (image, condition) = tiny_network(2, 3), torch.rand(2, 2, 1, 12, 12)
    t, text = torch.tensor([40, 70]), Text(10 * torch.randn(2, 3), torch.tensor([True, False]))
    mixed, plain = network(image, condition, t, text), network(image, condition, t)
    assert not torch.allclose(mixed[0], plain[0], atol=1e-5)
    assert torch.allclose(mixed[1], network(image[1:], condition[1:], t[1:])[0], atol=1e-6)


def test_only_the_last_recovery_steps_keep_gradients():
    graphs = []
    network, image = tiny_network(2, passes=1), torch.rand(1, 1, 8, 8)
    network.register_forward_hook(lambda module, inputs, output: graphs.append(output.requires_grad))
    recover(network, image, image, torch.tensor([[70], [50], [30], [10]]), gradient_steps=2)
    assert graphs == [False, False, True, True]


@pytest.mark.parametrize("count", [1, 16, 80])
def test_recovery_times_are_distinct_and_descend(count):
    for _ in range(50):
        times = draw_recovery_times(count)
        assert times == sorted(set(times) & set(range(80)), reverse=True)
        assert len(times) == count


@pytest.mark.parametrize("shape", [(16, 9), (5, 12, 8)])
def test_degradations_keep_what_they_say(shape):
    image = torch.rand(1, 1, *shape) + 0.1
    for name in DEGRADATIONS * 10:
        degraded, valid, kept = degrade(image, name)
        if name in ("adding", "downsample"):
            assert valid.all()
            assert 0 <= kept <= 1
        else:
            assert torch.equal(degraded, image * valid)
            assert kept.item() == pytest.approx(valid.mean().item())
        if name == "adding":
            assert 0 <= (degraded - kept * image).min() <= (degraded - kept * image).max() <= 1 - kept + 1e-6
        if name == "slice1":
            assert round(1 / kept.item()) in shape


def test_conditions_and_blind_masks_are_drawn_per_sample():
    images = torch.ones(200, 1, 16, 16)
    assert draw_conditions(images, {"none": 1, "uncon": 3}).kept.mean() == pytest.approx(0.25, abs=0.08)
    shares = draw_blind_masks(images, 0.6).mean((1, 2, 3))
    assert (shares < 1).float().mean() == pytest.approx(0.6, abs=0.1)
    assert shares[shares < 1].mean() == pytest.approx(0.57, abs=0.08)


def test_a_pair_shares_its_augmentation_and_the_foreground_ignores_the_offset():
    image = torch.zeros(8, 6, 8)
    image[1:3, 2:5, :4] = 0.7
    seen = set()
    for _ in range(40):
        pair, foreground = Augmentation().apply(torch.stack([image, image]))
        assert pair.shape == (2, 8, 6, 8)
        assert torch.equal(*pair)
        assert torch.equal(foreground[0] > 0, pair[0] > pair[0].min())
        seen.add(foreground.numpy().tobytes())
    assert len(seen) > 8
    assert torch.equal(Augmentation(*[False] * 5).apply(image[None])[0][0], image)


def test_rotation_turns_about_the_centre():
    ball = (torch.tensor(np.linalg.norm(np.indices((13, 15, 17)).T - [6, 7, 8], axis=-1).T) / 6).neg().add(1).relu()
    turned = [Augmentation(True, *[False] * 4).apply(ball[None].float())[0][0] for _ in range(8)]
    assert 1e-3 < max((one - ball).abs().max() for one in turned) < 0.1
