import itertools

import pytest
import torch
from torch.nn import functional

from engines.errors import InputError
from funcs.volume.losses import LossSettings, label_terms, supervise
from models.volume.architecture import default_architecture, parse_architecture
from models.volume.unet import UNet
from models.volume.windows import averaged_over_flips, blend_windows, window_starts


def test_the_default_network_has_the_published_size():
    with torch.device("meta"):
        sizes = [p.numel() for p in UNet(default_architecture([16, 32, 64, 128, 256, 256], 6), 1).parameters()]
    assert (len(sizes), sum(sizes)) == (108, 15_025_822)


def test_every_kind_of_layer_does_what_its_name_says():
    model = UNet("conv3,relu + norm,elu / max_pool + conv4,ks1 + bnorm + upsample / conv2,ks1", 1).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    w, images = list(model.parameters()), torch.randn(2, 1, 4, 6, 8)
    skip = functional.elu(
        functional.instance_norm(functional.conv3d(images, *w[:2], padding=1).relu(), None, None, *w[2:4])
    )
    low = functional.conv3d(functional.max_pool3d(skip, 2), *w[4:6])
    low = functional.interpolate(functional.batch_norm(low, torch.zeros(4), torch.ones(4), *w[6:8]), scale_factor=2)
    torch.testing.assert_close(
        model(images), functional.conv3d(torch.cat([skip, low], 1), *w[8:]), atol=1e-4, rtol=1e-4
    )


def test_a_short_axis_is_pooled_last():
    model = UNet(default_architecture([2, 2, 2, 2], 3, halvings=[1, 3, 3]), 1)
    heads = model.all_logits(torch.rand(2, 1, 6, 16, 16))
    assert model.multiple == (2, 8, 8)
    assert [head.shape[2:] for head in heads] == [(6, 16, 16), (6, 8, 8), (6, 4, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("conv4 / conv2", "has 2 lines"),
        ("conv4 / conv4,stride2+upsampel / conv2", "line 2.*Did you mean 'upsample'"),
        ("conv4,norm / max_pool+upsample / conv2", r"line 1.*Put \+ between"),
        ("conv4,ks5 / max_pool+upsample / conv2", "ks3,stride1 or"),
        ("conv / max_pool+upsample / conv2", "needs a number"),
        ("conv4+ / max_pool+upsample / conv2", "stray"),
        ("conv4 / avg_pool+upsample / conv2", "inference-only"),
        ("conv4 / max_pool_xy+upsample / conv2", "inference-only"),
        ("conv4 / conv4,stride2 / conv2", "line 2 should end by doubling"),
        ("conv4 / max_pool+upsample / conv2+norm", "End it with the convolution"),
        ("conv4,stride2 / max_pool+upsample / conv2", "return to the input's"),
    ],
)
def test_architecture_mistakes_are_explained(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_architecture(text)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("weights", [[], [1.0, 4.0, 0.5]])
def test_losses_agree_with_their_one_hot_formulas(pooled, weights):
    logits, classes = torch.randn(2, 3, 4, 5, 6), torch.randint(3, (2, 4, 5, 6))
    p, y, w = logits.softmax(1), functional.one_hot(classes).movedim(-1, 1), torch.tensor(weights or [1.0] * 3)
    over = (0, 2, 3, 4) if pooled else (2, 3, 4)
    dice = ((2 * (p * y).sum(over) + 1e-5) / ((p + y).sum(over) + 1e-5)).view(-1, 3).mean(0)
    expected = {
        "cross_entropy": functional.cross_entropy(logits, classes, w / w.mean(), reduction="none").mean(),
        "dice": 1 - (dice * w)[1:].sum() / w[1:].sum(),
        "mse": ((p - y).square().sum(1) * (w / w.mean())[classes]).mean(),
    }
    settings = LossSettings(mse=1, pooled_dice=pooled, class_weights=weights)
    torch.testing.assert_close(label_terms(logits, classes, settings), expected)


def test_deep_supervision_halves_the_weight_and_thins_the_target():
    target, heads = torch.rand(1, 4, 4, 4), [torch.zeros(1, 1, 4, 4, 4), torch.zeros(1, 1, 4, 2, 2)]
    total = supervise(heads, target, lambda logits, thinned: {"sum": thinned.sum()})["sum"]
    torch.testing.assert_close(total, target.sum() * 2 / 3 + target[..., ::2, ::2].sum() / 3)


def test_windows_cover_any_side_with_the_promised_overlap():
    for side, overlap in itertools.product(range(8, 70), (0, 0.5, 0.9)):
        starts = window_starts(side, 8, overlap)
        assert (starts[0], starts[-1]) == (0, side - 8)
        assert all(0 < b - a <= max(1, 8 * (1 - overlap)) for a, b in itertools.pairwise(starts))


def test_blending_agrees_with_a_dense_gaussian_average():
    def network(images):
        return torch.cat([images.cumsum(2), images - images.mean((2, 3, 4), keepdim=True)], 1)

    image, window = torch.rand(1, 29, 8, 13), (8, 8, 4)
    offsets = torch.meshgrid(*[(torch.arange(side) - (side - 1) / 2) / (side / 8) for side in window], indexing="ij")
    gaussian = torch.exp(-0.5 * torch.stack(offsets).double().square().sum(0))
    total, weight = torch.zeros(2, 29, 8, 13).double(), torch.zeros(29, 8, 13).double()
    for corner in itertools.product(*(window_starts(s, w, 0.5) for s, w in zip(weight.shape, window, strict=True))):
        box = [slice(start, start + side) for start, side in zip(corner, window, strict=True)]
        total[:, *box] += network(image[None, :, *box])[0] * gaussian
        weight[*box] += gaussian
    for region in ([slice(0, side) for side in weight.shape], [slice(9, 20), slice(3, 4), slice(0, 6)]):
        torch.testing.assert_close(
            blend_windows(network, image, region, window, 0.5, 4), (total / weight)[:, *region].float()
        )


def test_mirroring_swaps_left_and_right_classes():
    def sided(images):  # class 0 answers to a rise along x, class 1 to a fall
        rise = images.roll(-1, -1) - images.roll(1, -1)
        return torch.cat([rise, -rise], 1)

    images = torch.rand(1, 1, 3, 4, 5)
    torch.testing.assert_close(averaged_over_flips(sided, [-3, -1], torch.tensor([1, 0]))(images), sided(images))
    assert not averaged_over_flips(sided, [-1], torch.tensor([0, 1]))(images).any()
