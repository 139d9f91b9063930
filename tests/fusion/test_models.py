import math

import pytest
import torch
from torch import nn

from data.fusion.batch_files import Views
from funcs.fusion.losses import balancing_weights, summed_loss
from models.fusion import blending
from models.fusion.weighting import ViewAttention, ViewMlp, ViewTransformer, ViewWeights
from tests.fusion.builders import batch


def network(kind, trained=True):
    torch.manual_seed(0)
    scorer = ViewMlp(10, 4, [16, 8]) if kind == "mlp" else ViewTransformer(10, 8, 2, 2, 16)
    for parameter in scorer.parameters() if trained else ():
        nn.init.normal_(parameter, std=0.4)
    return ViewWeights(scorer, torch.full((6,), 0.5), torch.full((6,), 0.3), use_scores=True, use_argmax=True)


def inputs():
    contents = batch()
    return contents["visibility"], contents["logits"].float(), contents["mask"]


def test_attention_is_torchs_pre_norm_encoder_layer():
    torch.manual_seed(0)
    ours, reference = (
        ViewAttention(8, 2, 16),
        nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True, norm_first=True),
    )
    attention = reference.self_attn
    attention.in_proj_weight, attention.in_proj_bias = ours.query_key_value.parameters()
    attention.out_proj, reference.linear1, reference.linear2 = ours.merge, ours.feed_forward[1], ours.feed_forward[3]
    hidden, mask = torch.randn(5, 4, 8), torch.arange(4) < torch.randint(1, 5, (5, 1))
    torch.testing.assert_close(ours(hidden, mask), reference(hidden, src_key_padding_mask=~mask))


@pytest.mark.parametrize("kind", ["mlp", "transformer"])
def test_training_starts_at_the_mean(kind):
    cues, probs, mask = inputs()
    blend = blending.weighted(probs, mask, network(kind, trained=False)(cues, probs, mask))
    torch.testing.assert_close(blend, blending.mean(probs, mask))


def test_the_transformer_ignores_the_order_and_number_of_slots():
    model, tensors, order = network("transformer"), inputs(), [2, 0, 3, 1]
    weights, seen = model(*tensors), tensors[2].any(1)
    torch.testing.assert_close(model(*(tensor[:, order] for tensor in tensors)), weights[:, order])
    padded = [torch.cat([tensor, torch.zeros_like(tensor)], 1) for tensor in tensors]
    torch.testing.assert_close(model(*padded)[seen, :4], weights[seen])


@pytest.mark.parametrize("kind", ["mlp", "transformer"])
@pytest.mark.parametrize("padding", [7.0, torch.nan, torch.inf])
def test_padding_changes_nothing_and_unseen_points_get_no_class(kind, padding):
    cues, probs, mask = inputs()
    target, model, results = batch()["target"], network(kind), []
    for value in (0, padding):
        views = Views(*(tensor.masked_fill(~mask[..., None], value) for tensor in (cues, probs)), mask, target)
        weights = model(views.cues, views.probs, mask)
        decisions = [blending.weighted(views.probs, mask, weights)]
        decisions += [rule(views.probs, mask) for rule in blending.RULES.values()]
        labels = [*(decision.label for decision in decisions), blending.oracle(views.probs, mask, target)]
        assert all(torch.equal(label == 255, ~mask.any(1)) for label in labels) and not mask.any(1).all()
        results.append([decisions, labels, torch.autograd.grad(summed_loss(weights, views), list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=0, atol=0)  # NaN would fail this too


def test_rules_on_a_worked_example():
    probs = torch.tensor([[[0.7, 0.3, 0.0], [0.7, 0.3, 0.0], [0.001, 0.299, 0.7], [0.0, 0.0, 1.0]]])
    mask = torch.tensor([[True, True, True, False]])
    assert [rule(probs, mask).label.item() for rule in (blending.mean, blending.vote, blending.log_mean)] == [0, 0, 1]
    assert blending.mean(probs, mask).confidence.item() == pytest.approx(0.467)
    assert blending.vote(probs, mask).confidence.item() == pytest.approx(2 / 3)
    assert [blending.oracle(probs, mask, torch.tensor([target])).item() for target in range(3)] == [0, 0, 2]


def test_a_tied_vote_goes_to_the_higher_mean_and_not_the_lower_id():
    probs = torch.tensor([[[0.51, 0.49, 0.0], [0.0, 0.45, 0.55]]])
    assert blending.vote(probs, torch.ones(1, 2, dtype=torch.bool)).label.item() == 2


def test_the_loss_is_the_negative_log_of_the_blend():
    cues, probs, mask = inputs()
    weights, target, seen = network("mlp")(cues, probs, mask), batch()["target"], mask.any(1)
    probs = probs / probs.sum(2, keepdim=True).clamp(min=0.5)  # stored as float16, they sum to 1 only roughly
    blend = (weights.exp()[..., None] * probs).sum(1)
    expected = nn.functional.nll_loss(blend[seen].log(), target[seen], reduction="sum")
    torch.testing.assert_close(summed_loss(weights, Views(cues, probs, mask, target)), expected)


def test_the_sharpened_and_balanced_loss_on_a_worked_example():
    probs = torch.tensor([[0.9, 0.1], [0.6, 0.4]]).expand(3, 2, 2)  # equal weights blend to 3:1, whose square is 9:1
    views = Views(torch.empty(3, 2, 0), probs, torch.ones(3, 2, dtype=torch.bool), torch.tensor([0, 1, 255]))
    class_weights = balancing_weights([80, 20], 0.5)
    assert class_weights.tolist() == pytest.approx([5 / 6, 5 / 3])
    loss = summed_loss(torch.full((3, 2), 0.5).log(), views, 2, class_weights)
    assert loss.item() == pytest.approx(-5 / 6 * math.log(0.9) - 5 / 3 * math.log(0.1))


@pytest.mark.parametrize(("dtype", "small"), [(torch.float32, 1e-10), (torch.float16, 1e-7)])
def test_the_worst_errors_keep_their_gradient(dtype, small):
    scores = torch.tensor([[0.0, -4.0]], requires_grad=True)  # the blend gives the target less than 1e-8
    probs = torch.tensor([[[1, 0], [1, small]]], dtype=dtype)
    views = Views(torch.empty(1, 2, 0), probs, torch.ones(1, 2, dtype=torch.bool), torch.tensor([1]))
    summed_loss(scores.log_softmax(1), views).backward()
    assert scores.grad[0, 1] < -0.5
