import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, jaccard_score

from funcs.confusion import confusion_matrix
from funcs.lidar.evaluation import PointScores, SemanticKittiScores, WaymoScores
from funcs.lidar.losses import boundary, cell_losses, cross_entropy, lovasz, range_losses


def lovasz_by_definition(probabilities, targets):
    """The integral over t of the Jaccard loss of the set of points whose error exceeds t."""
    probabilities, targets = probabilities[targets > 0], targets[targets > 0]
    losses = []
    for label in targets.unique():
        truth = targets == label
        errors = (truth.float() - probabilities[:, label]).abs()
        levels = [*errors.sort(descending=True).values, 0]
        wrong = [errors >= level for level in levels[:-1]]
        losses.append(sum((levels[i] - levels[i + 1]) * w.sum() / (truth | w).sum() for i, w in enumerate(wrong)))
    return torch.stack(losses).mean()


@pytest.mark.parametrize("seed", range(4))
def test_lovasz_and_its_gradient_match_the_definition(seed):
    torch.manual_seed(seed)
    logits, targets = torch.randn(30, 6, requires_grad=True), torch.randint(0, 4, (30,))
    values = [loss(logits.softmax(1), targets) for loss in (lovasz, lovasz_by_definition)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in values))


def test_lovasz_of_hard_predictions_is_one_minus_miou():
    truth, predicted = torch.randint(1, 5, (2, 200), generator=torch.Generator().manual_seed(0))
    loss = lovasz(torch.nn.functional.one_hot(predicted).float(), truth)
    assert loss.item() == pytest.approx(1 - jaccard_score(truth, predicted, average="macro"))


def test_a_weighted_row_counts_as_that_many_copies():
    torch.manual_seed(0)
    logits, targets, repeats = torch.randn(30, 4), torch.randint(0, 4, (30,)), torch.randint(1, 6, (30,))
    weighted = cell_losses(logits, targets, 0.1, repeats)
    copied = cell_losses(logits.repeat_interleave(repeats, dim=0), targets.repeat_interleave(repeats), 0.1)
    torch.testing.assert_close(weighted["lovasz"], copied["lovasz"])
    torch.testing.assert_close(weighted["cross_entropy"].total, copied["cross_entropy"].total)


def test_smoothing_spreads_over_all_outputs():
    logits = torch.tensor([[0.1, 0.2, 0.7], [0.3, 0.3, 0.4]]).log()
    wanted = -(0.9 * np.log(0.7) + 0.1 / 3 * np.log(0.1 * 0.2 * 0.7))
    assert cross_entropy(logits, torch.tensor([2, 0]), 0.1).item() == pytest.approx(wanted)


def test_an_all_ignored_batch_has_zero_loss():
    cells = cell_losses(torch.randn(5, 3), torch.zeros(5, dtype=torch.long), 0.1)
    pixels = range_losses([torch.randn(1, 3, 4, 4)] * 2, torch.zeros(1, 4, 4, dtype=torch.long), 0.1)
    assert [getattr(term, "total", term).item() for term in [*cells.values(), *pixels.values()]] == [0] * 6


def test_range_loss_vanishes_when_right_and_ignores_unlabelled_pixels():
    targets = torch.randint(0, 4, (2, 8, 8), generator=torch.Generator().manual_seed(0))
    logits = (30.0 * torch.nn.functional.one_hot(targets.clamp(min=1))).permute(0, 3, 1, 2).requires_grad_()
    loss = sum(getattr(term, "total", term) for term in range_losses([logits], targets, 0).values())
    loss.backward()
    assert loss.item() == pytest.approx(0, abs=1e-5)
    assert not logits.grad.permute(0, 2, 3, 1)[targets == 0].any()


def test_boundary_loss_is_one_when_the_edge_is_elsewhere():
    def split_at(column):
        left = (torch.arange(10) < column).float().expand(1, 1, 4, 10)
        return torch.cat([left, 1 - left], dim=1)

    assert [boundary(split_at(at), split_at(5), torch.ones(1, 1, 4, 10)).item() for at in (5, 7)] == [0, 1]


@pytest.mark.parametrize(("rule", "miou"), [(SemanticKittiScores, 0.5), (WaymoScores, 2.5 / 3), (PointScores, 0.75)])
def test_each_benchmarks_rule_on_a_worked_example(rule, miou):
    matrix = confusion_matrix(torch.tensor([1, 1, 2, 0]), torch.tensor([1, 0, 2, 1]), 4).numpy()
    metrics = rule.metrics(matrix, ["a", "b", "c"])
    assert [metrics[key] for key in ("miou", "miou_present", "accuracy")] == pytest.approx([miou, 0.75, 2 / 3])


def test_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth, predicted = rng.integers(0, 4, 500), rng.integers(1, 6, 500)
    matrix = confusion_matrix(torch.tensor(truth), torch.tensor(predicted), 7).numpy()
    metrics, kept = SemanticKittiScores.metrics(matrix, list("abcdef")), truth > 0
    iou = jaccard_score(truth[kept], predicted[kept], labels=range(1, 7), average=None, zero_division=0)
    assert (metrics["miou"], metrics["miou_present"]) == pytest.approx((iou.mean(), iou[:3].mean()))
    assert metrics["accuracy"] == pytest.approx(accuracy_score(truth[kept], predicted[kept]))
