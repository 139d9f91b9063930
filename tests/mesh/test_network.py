"""Properties of the network that the reference outputs cannot show."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from data.mesh.batches import pad_images
from engines import UserError
from funcs.mesh.pretrained import load_dinov2
from models.mesh.architecture import Architecture
from models.mesh.boxes import to_corners
from models.mesh.decoder import logit
from models.mesh.denoising import Denoising, noisy_queries
from models.mesh.encoder import Encoder, normalise
from models.mesh.network import SatHmr

TINY = Architecture(168, 16, 2, 2, early_blocks=1, decoder_width=16, decoder_depth=2, feedforward_width=16, queries=3)


def random_images(*shapes):
    return [np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]


@pytest.mark.parametrize("person_share", [0, 0.2, 1])
@pytest.mark.parametrize(
    "variant",
    [{}, {"scale_adaptive": False}, {"pool_background": False, "separate_cell_blocks": False, "level_vectors": False}],
)
@torch.no_grad()
def test_tokens_tile_each_image_once_whatever_its_batch(person_share, variant):
    torch.manual_seed(0)
    model = SatHmr(replace(TINY, **variant))
    multiple, pictures = model.sizes.pad_multiple, random_images((168, 100), (50, 168), (1, 168))
    routing = torch.stack([torch.rand(3, 6, 6) < person_share, torch.rand(3, 6, 6)], -1)
    together = model(*pad_images(pictures, multiple), routing)
    for index, picture in enumerate(pictures):
        images, sizes = pad_images([picture], multiple)
        alone = model(images, sizes, routing[None, index, : images.shape[2] // 28, : images.shape[3] // 28])
        torch.testing.assert_close(together.poses[:, index], alone.poses[:, 0])
        present, cover = together.encoding.present[index], np.zeros((168, 168), int)
        centres, levels = together.encoding.centres[index, present], together.encoding.levels[index, present]
        for (x, y), level in zip((168 * centres).round().long().tolist(), levels.tolist(), strict=True):
            cover[y - (7 << level) : y + (7 << level), x - (7 << level) : x + (7 << level)] += 1
        assert (cover[: images.shape[2], : images.shape[3]] == 1).all()
        assert cover.sum() == images[0, 0].numel()


def test_epsilons_and_logit_clamp():
    model = SatHmr(TINY)
    for part, eps in ((model.encoder, 1e-6), (model.decoder, 1e-5)):
        assert {layer.eps for layer in part.modules() if isinstance(layer, nn.LayerNorm)} == {eps}
    np.testing.assert_allclose(logit(torch.tensor([0.0, 1.0])), [np.log(1e-5), -np.log(1e-5)], rtol=1e-6)


@torch.no_grad()
def test_noisy_queries_are_seen_only_by_their_own_group():
    torch.manual_seed(0)
    model, inputs = SatHmr(TINY), pad_images(random_images((112, 168)), 56)
    present = torch.tensor([[True, False]])
    noisy = noisy_queries(torch.full((1, 2, 4), 0.4), torch.ones(1, 2, 82), present, Denoising(groups=2))
    before = model(*inputs, noisy=noisy).poses
    torch.testing.assert_close(before[:, :, :3], model(*inputs).poses)
    noisy.parameters[:, [0, 5]] += 1  # the first group's positive, and padding in the second group
    changed = (model(*inputs, noisy=noisy).poses != before).any((0, 1, 3, 4))
    assert changed.tolist() == [*[False] * 3, *[True] * 4, False, True, False, False]


def test_noise_is_under_one_unit_for_positives_and_one_to_two_for_negatives():
    torch.manual_seed(0)
    box = torch.tensor([[[0.5, 0.5, 0.2, 0.4]]])
    noisy = noisy_queries(box, torch.zeros(1, 1, 82), torch.ones(1, 1, dtype=torch.bool), Denoising(groups=200))
    edges = (to_corners(noisy.anchors) - to_corners(box))[0] / (0.4 * torch.tensor([0.1, 0.2, 0.1, 0.2]))
    for units in (edges, noisy.parameters[0] / 0.2):
        np.testing.assert_allclose(units[noisy.positive].abs().aminmax(), (0, 1), atol=0.02)
        np.testing.assert_allclose(units[~noisy.positive].abs().aminmax(), (1, 2), atol=0.02)
        assert abs(units.mean()) < 0.1


@torch.no_grad()
def test_encoder_computes_what_transformers_dinov2_does(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    source = Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=70)).eval()
    for parameter in source.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    source.save_pretrained(tmp_path)
    dense, adaptive = Encoder(replace(TINY, scale_adaptive=False)), Encoder(TINY)
    for encoder in (dense, adaptive):
        load_dinov2(encoder, str(tmp_path))
    images, sizes = pad_images(random_images((168, 168)), 14)
    expected = dense.to_memory(source(normalise(images)).last_hidden_state[:, 1:])
    torch.testing.assert_close(dense(images, sizes).memory, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(adaptive.cell_blocks[0].state_dict(), dense.blocks[0].state_dict())
    torch.testing.assert_close(adaptive.cell_embedding.state_dict(), dense.patch_embedding.state_dict())
    with pytest.raises(UserError, match="encoder_width=16"):
        load_dinov2(Encoder(replace(TINY, encoder_width=32)), str(tmp_path))
