"""Each loss term by hand, and the faults that the losses must not have."""

import math
from dataclasses import replace

import pytest
import torch

from data.mesh.augmentation import Augmentation
from data.mesh.batches import Framing, Samples, collate
from data.mesh.synthetic import Synthetic, SyntheticScenes
from funcs.mesh.losses import NEEDS_3D, axis_angle_distance, denoising_queries, loss_counts, mesh_losses
from funcs.mesh.settings import MeshSettings
from models.mesh.denoising import Denoising
from models.mesh.network import SatHmr
from tests.mesh.oracle import truth_as_prediction
from tests.mesh.test_network import TINY

FRAMING = Framing(168, 56, 28)
SETTINGS = MeshSettings(model=replace(TINY, queries=4), denoising=Denoising(groups=0))


@pytest.fixture(scope="module")
def samples(anny):
    """With 0, 1, 2 and 3 people."""
    scenes = SyntheticScenes(Synthetic(empty_share=0.25), "synthetic", anny)
    ready = Samples(scenes, FRAMING, anny["neutral"].faces.numpy(), Augmentation(enabled=False))
    by_count = {len(sample.boxes): sample for sample in map(ready.__getitem__, range(16))}
    return [by_count[count] for count in range(4)]


def terms(prediction, batch, bodies, settings=SETTINGS, noisy=None, counts=None):
    counts = counts or loss_counts(batch)
    losses = mesh_losses(prediction, noisy, batch, bodies["neutral"], settings)
    return {name: total / max(1, counts[per]) for name, (total, per) in losses.items()}


def test_truth_costs_nothing(samples, anny):
    batch = collate(samples, FRAMING)
    losses = terms(truth_as_prediction(batch, SETTINGS.model, layers=2), batch, anny)
    assert set(losses) == set(vars(SETTINGS.loss))
    assert max(losses.values()) < 1e-4


def test_terms_by_hand(samples, anny):
    batch = collate(samples[1:2], FRAMING)
    prediction = truth_as_prediction(batch, SETTINGS.model)
    prediction.logits[:] = 0
    prediction.boxes[..., 2] *= 2
    prediction.translations[..., 0] += 0.1
    prediction.encoding.map_logits[:] = 0
    focal, cells = 0.25 * math.log(2), batch.scale_map[batch.scale_map[..., 0] > 0]
    expected = {
        "confs": 4 * focal * (0.25 + 3 * 0.75) / 4,
        "boxes": 2 * batch.boxes[0, 2],
        "giou": 2 * 0.5,
        "j2ds": 40 * (0.1 * 3**0.5 / 2 / batch.people.joints[batch.in_frame][:, 2]).mean() / 2,
        "map_confs": 4 * focal * (0.25 * len(cells) + 0.75 * (24 - len(cells))) / 24,
        "map_scales": 4 * (cells[:, 1] - 0.5).abs().mean(),
    }
    for name, value in terms(prediction, batch, anny).items():
        assert value == pytest.approx(float(expected.get(name, 0)), abs=1e-4), name

    prediction = truth_as_prediction(batch, SETTINGS.model)
    prediction.shapes[..., [0, 9]] += 1
    prediction.poses[..., 22, :] = torch.tensor([math.cos(0.3), -math.sin(0.3), math.sin(0.3), math.cos(0.3), 0, 0])
    batch.people.intrinsics[:, :2, :2] *= 2  # the same picture would then show someone twice as far away
    losses = terms(prediction, batch, anny)
    assert losses["betas"] == pytest.approx(3 * (2.56 + 0.32) / 10)
    assert losses["poses"] == pytest.approx(5 * 0.3 / 72, abs=1e-5)
    assert losses["depths"] == pytest.approx(0.5 * 0.5 / float(batch.people.joints[0, 0, 2]), abs=1e-5)


def test_pose_loss_does_not_jump_at_a_half_turn():
    truth, just_short, just_past = (torch.tensor([angle, 0, 0]) for angle in (3, math.pi - 0.01, 0.01 - math.pi))
    assert axis_angle_distance(just_past, truth) - axis_angle_distance(just_short, truth) == pytest.approx(
        0.02 / 3, 0.01
    )


def test_unknown_things_are_not_penalised(samples, anny):
    batch = collate(samples, FRAMING)
    prediction = truth_as_prediction(batch, SETTINGS.model)
    prediction.logits[..., 0] = prediction.encoding.map_logits[..., 0] = 20
    batch.people.joints[:, 30] += 1
    batch.people.shapes += 1
    assert all(terms(prediction, batch, anny)[name] > 0.01 for name in ("confs", "map_confs", "j2ds", "j3ds", "betas"))
    batch.all_labelled[:] = batch.has_3d[:] = batch.in_frame[:, 30] = False
    losses = terms(prediction, batch, anny)
    assert max(losses.values()) < 1e-4
    assert all(losses[name] == 0 for name in NEEDS_3D)


def network_terms(model, samples, bodies, settings, counts=None):
    batch = collate(samples, FRAMING)
    noisy = denoising_queries(batch, settings.denoising)
    prediction = model(batch.images, batch.image_sizes, batch.scale_map, noisy)
    return terms(prediction, batch, bodies, settings, noisy, counts), prediction


def test_loss_does_not_depend_on_how_the_batch_is_split(samples, anny):
    torch.manual_seed(0)
    settings = replace(SETTINGS, model=replace(TINY, queries=2), denoising=Denoising(2, 0, 0))  # too few queries, too
    model, counts = SatHmr(settings.model), loss_counts(collate(samples, FRAMING))
    whole, _ = network_terms(model, samples, anny, settings)
    parts = [network_terms(model, [sample], anny, settings, counts)[0] for sample in samples]
    assert all(set(part) == set(whole) for part in parts)
    for name, value in whole.items():
        torch.testing.assert_close(sum(part[name] for part in parts), value, rtol=1e-4, atol=1e-6)


def test_denoising_reaches_every_layer_and_every_parameter_learns(samples, anny):
    torch.manual_seed(0)
    model = SatHmr(SETTINGS.model)
    losses, prediction = network_terms(model, samples, anny, replace(SETTINGS, denoising=Denoising(groups=2)))
    (gradient,) = torch.autograd.grad(losses["betas_dn"], prediction.shapes, retain_graph=True)
    assert gradient.any(-1).sum(2).tolist() == [[0, 2, 4, 6]] * 2  # one positive per person and group
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_detach_j3ds_leaves_the_2d_loss_only_the_translation(samples, anny):
    losses, prediction = network_terms(SatHmr(SETTINGS.model), samples, anny, replace(SETTINGS, detach_j3ds=True))
    poses, shifts = torch.autograd.grad(losses["j2ds"], (prediction.poses, prediction.translations), allow_unused=True)
    assert poses is None
    assert shifts.any()


def test_a_diverged_forward_gives_a_non_finite_loss_and_no_error(samples, anny):
    batch = collate(samples, FRAMING)
    prediction = truth_as_prediction(batch, SETTINGS.model)
    prediction.boxes[:] = math.nan
    assert terms(prediction, batch, anny)["boxes"].isnan()
