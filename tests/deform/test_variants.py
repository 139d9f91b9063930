"""Variants: DRDM's released network, the mean image as the null condition, and the scores."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import engines
from data.deform.grids import carry_image
from data.deform.scans import ScanFiles, ScanReader
from funcs.deform.import_checkpoint import main as import_checkpoint
from funcs.deform.variant_scores import step_cosine
from models.deform.drdm import DrdmNet
from models.deform.fields import unfolded
from tests.deform.scenes import load, save, smooth_field


def imported(source, folder, *overrides):
    import_checkpoint([str(source), str(folder), *overrides])
    return engines.load(folder, device="cpu")


@torch.no_grad()
def test_drdms_weights_give_the_authors_fields_and_undo_our_forward_process(shared_data, tmp_path):
    files = shared_data / "released/drdm"
    drdm, reference = imported(files / "cmr_recresacnet.pth", tmp_path / "drdm"), np.load(files / "reference.npz")
    images, times = (torch.from_numpy(reference[name]) for name in ("images", "times"))
    np.testing.assert_allclose(drdm.model(images, 0 * images, times), reference["fields"], atol=1e-5, rtol=0)
    _, heart = drdm.task.read_input(*drdm.task.file_inputs(files / "cardiac_slice.nii.gz"))
    np.testing.assert_allclose(heart.scaled, load(files / "cardiac_slice.nii.gz"), atol=1e-6)
    torch.manual_seed(0)
    assert (cosine := step_cosine(drdm.model, heart, drdm.task.settings)) < -0.7, cosine
    card = (tmp_path / "drdm/README.md").read_text()
    assert "Zheng" in card and "Apache" in card


def test_a_2d_network_moves_every_slice_of_a_stack_alike(tmp_path):
    torch.manual_seed(0)
    state = DrdmNet(2).state_dict()
    torch.save(state | {name: state[name] / 100 for name in ("conv_out.weight", "conv_out.bias")}, tmp_path / "a.pth")
    options = [f"task.inference.variants.{setting}" for setting in ("count=1", "steps=2")]
    drdm = imported(tmp_path / "a.pth", tmp_path / "drdm", "task.grid.shape=[32,32]", *options)
    disc = np.linalg.norm(np.indices((40, 36)).T - [20, 18], axis=-1).T < 9
    for name in ("heart", "heart_gt"):
        save(tmp_path / f"in/{name}.nii", (disc[..., None] * np.arange(1, 6)).astype(np.uint8), np.diag([2, 2, 10, 1]))
    (line,) = drdm.predict(tmp_path / "in", tmp_path / "out")
    labels = load(tmp_path / "out" / line["outputs"]["labels_000"])
    assert np.array_equal(labels, labels[..., :1] * np.arange(1, 6))
    assert (labels[..., 0] != disc).sum() > 20
    with pytest.raises(engines.UserError, match="cannot register"):
        engines.load(tmp_path / "drdm", ["task.inference.action=register"])


def test_a_3d_file_is_recognised_and_a_partial_one_refused(tmp_path):
    state = DrdmNet(3).state_dict()
    torch.save(state, tmp_path / "lung.pth")
    assert imported(tmp_path / "lung.pth", tmp_path / "lung").config.task.grid.shape == [128, 128, 128]
    for missing in ("up2.bias", "conv_out.weight"):
        torch.save({name: tensor for name, tensor in state.items() if name != missing}, tmp_path / "part.pth")
        with pytest.raises(engines.UserError, match=rf"part\.pth.*{missing}"):
            import_checkpoint([str(tmp_path / "part.pth"), str(tmp_path / "part")])
    assert not (tmp_path / "part").exists()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    overrides = ["task.phantoms=8", "task.grid={shape: [16, 16], spacing: null}", "task.network.widths=[4,8]"]
    overrides += ["train.max_steps=1", "train.num_workers=0", "task.inference.variants.steps=2", "eval.sets=[]"]
    run_dir = tmp_path_factory.mktemp("variants")
    engines.Engine("deform/variants", run_dir=run_dir, overrides=overrides).train()
    return run_dir


def test_the_mean_training_image_travels_with_the_checkpoint(trained, tmp_path):
    predictor = engines.load(shutil.copytree(next(trained.glob("ckpts/*")), tmp_path / "alone"))
    grid = predictor.config.task.grid
    scans = [ScanReader(2).read(ScanFiles(path)) for path in sorted(trained.glob("phantoms_8/imagesTr/*"))[3:]]
    mean = torch.stack([carry_image(scan.scaled, scan.grid, grid.around(scan.grid)) for scan in scans]).mean(0, True)
    torch.testing.assert_close(predictor.model.null_condition, mean, atol=0.003, rtol=0)
    image, t, network = torch.rand(1, 1, 16, 16), torch.tensor([50]), predictor.model
    assert torch.equal(network(image, 0 * image, t), network(image, network.null_condition, t))


def test_variants_that_hardly_move_score_as_their_sources_do(trained, tmp_path):
    overrides = ["task.inference.variants.steps=0", "task.inference.variants.strength=1", "eval.sets=[val]"]
    scores = engines.Engine(None, "eval", run_dir=trained, output_dir=tmp_path, overrides=overrides).eval()["val"]
    maps = [load(path) for path in sorted(trained.glob("phantoms_8/labelsTr/*"))[:3]]
    pairs = [(maps[i] == label, maps[i - 1] == label) for i in range(3) for label in range(1, 5)]
    real = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    assert [scores["real_population_dice"], scores["population_dice"]] == pytest.approx([real, real], abs=0.01)
    assert scores["source_dice"] == scores["mutual_dice"] == 1


@pytest.mark.parametrize("seed", range(6))
def test_unfolding_leaves_no_fold_and_a_sound_field_alone(seed):
    shape = [(40, 33), (14, 17, 12)][seed % 2]
    gentle, folded = smooth_field(seed, shape, 0.5), smooth_field(seed, shape, 0.4 * min(shape))

    def least(field):
        image = sitk.GetImageFromArray(field.numpy().T.astype(float), True)
        return sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(image))[
            (slice(1, -1),) * len(shape)
        ].min()

    assert least(folded) < 0 < least(unfolded(folded))
    assert torch.equal(unfolded(gentle), gentle)
