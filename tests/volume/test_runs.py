"""The recipe through the engine, as a user runs it."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from nibabel.affines import from_matvec

import engines
from data.formats.scans import Reorientation, read_image
from data.volume.datasets import TrainingWindows
from engines import Engine, UserError, load_config
from engines.errors import InputError
from funcs.volume.export_nz import export_nz
from funcs.volume.preview import preview
from tests.volume.dicoms import write_series
from tests.volume.scans import TINY, load, phantom, save, train, write_dataset

ANY_SCAN = ["task.inference.allow_unlike_scans=true", "task.inference.overlap=0"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="module")
def run(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, f"task.root={root}", "train.max_steps=200", "optimizer.lr=0.03", "task.augment.mirror_axes=[x]")
    return folder


def infer(run, inputs, *overrides):
    output = inputs.with_name("out")
    lines = Engine(None, "infer", run_dir=run, input_dir=inputs, output_dir=output, overrides=overrides).infer()
    return {line["input"]: line for line in lines}, output


def test_it_learns_and_scores_each_case_and_class(run, tmp_path):
    metrics = Engine(None, "eval", run_dir=run, output_dir=tmp_path).eval()
    assert list(metrics) == ["val"] and metrics["val"]["dice"] > 0.85 and metrics["val"]["hd95_mm"] <= 2
    assert "core" in str(metrics["val"]["per_case"]) and list((tmp_path / "val/pictures").glob("*.png"))


def test_outputs_lie_on_the_scan_with_its_label_ids(run, tmp_path):
    image, ids = phantom(seed=20)
    affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(1.4, 0.1) * [2, -2, 2], [1, 2, 3])
    save(tmp_path / "in/a.nii.gz", image, affine)
    save(tmp_path / "in/series.nii", np.stack([image] * 3, -1))
    save(tmp_path / "in/blank.nii", image * 0)
    lines, out = infer(
        run, tmp_path / "in", "task.inference.outputs=[probabilities, mask, masked_image]", "task.inference.mirror=true"
    )
    assert "3 channels or frames" in lines["series.nii"]["error"] and "blank" in lines["blank.nii"]["error"]
    files = {kind: out / name for kind, name in lines["a.nii.gz"]["outputs"].items()}
    labels, probabilities = load(files["labels"]), load(files["probabilities"])
    assert (labels == ids).mean() > 0.97
    np.testing.assert_allclose(nibabel.load(files["labels"]).affine, affine, atol=1e-6)
    np.testing.assert_array_equal(np.take([0, 7, 300], probabilities.argmax(-1)), labels)
    np.testing.assert_allclose(load(files["masked_image"]), image * load(files["mask"]))
    assert lines["a.nii.gz"]["volumes_ml"]["core"] == pytest.approx((labels == 300).sum() * 0.008, rel=1e-4)


def test_a_scan_unlike_the_training_scans_fails_unless_it_is_allowed(run, tmp_path):
    path = save(tmp_path / "in/wide.nii", phantom(20)[0], np.diag([20.0, 20, 20, 1]))
    save(tmp_path / "in/fine.nii", phantom(20)[0])
    lines, _ = infer(run, tmp_path / "in")
    assert "no training scan more than 44 x 36 x 32 mm" in lines["wide.nii"]["error"]
    assert not lines["fine.nii"].keys() & {"error", "warnings"}
    allowed = engines.load(run, [*ANY_SCAN, "task.inference.window=[64, 64, 64]"]).predict(path)
    assert "Check the voxel size" in allowed["warnings"][0] and allowed["volumes_ml"]


def test_a_model_without_a_record_says_so_and_refuses_what_its_plan_cannot_handle(run, tmp_path):
    predictor, image = engines.load(run), phantom(20)[0]
    del predictor.task.facts["training_record"]
    predictor.task.facts["plan"] |= {"clip_spikes": False, "straighten_above": None}
    assert "no record" in predictor.predict(save(tmp_path / "a.nii", image))["warnings"][0]
    with pytest.raises(InputError, match="straighten_above=15"):
        predictor.predict(save(tmp_path / "b.nii", image, from_matvec(2 * nibabel.eulerangles.euler2mat(0.7))))
    image[1, 1, 1] = 1e5
    with pytest.raises(InputError, match="clip_spikes=true"):
        predictor.predict(save(tmp_path / "c.nii", image))


def test_a_seg_that_inference_wrote_trains_the_next_model(run, tmp_path):
    for number in range(3):
        write_series(tmp_path / f"data/imagesTr/p{number}", phantom(30 + number)[0], np.diag([2.0, 2, 2, 1]))
    lines, out = infer(run, tmp_path / "data/imagesTr", "task.inference.label_format=seg.dcm")
    shutil.copytree(out, tmp_path / "data/labelsTr", ignore=shutil.ignore_patterns(".*", "*.png", "*.json*"))
    settings = f"task.root={tmp_path}/data", "task.fold=all", "task.class_names=[Core]", "train.max_steps=1"
    task = train(tmp_path / "next", *settings).task
    assert task.plan.class_names == ["background", "Core"]
    millilitres = [0.008 * int(task.training_sets()["train"].prepared(n)[1].classes.sum()) for n in range(3)]
    assert (
        millilitres == pytest.approx([line["volumes_ml"]["core"] for line in lines.values()]) and min(millilitres) > 1
    )


def test_restart_from_weights_keeps_the_plan_and_joins_an_ensemble(run, root, tmp_path):
    settings = [
        f"task.root={root}",
        f"train.init_from={run}",
        "task.fold=1",
        "task.model.widths=[2, 2]",
        "optimizer.lr=0",
    ]
    restarted, first = train(tmp_path / "again", *settings), engines.load(run)
    assert all(restarted.task.facts[key] == first.task.facts[key] for key in ("plan", "architecture"))
    assert torch.equal(next(restarted.model.parameters()), next(first.model.parameters()))

    train(tmp_path / "other", f"task.root={root}", "task.plan.spacing=[3, 3, 3]")
    scan = read_image(root / "imagesTr/case_0_0000.nii.gz")
    models = first, engines.load(tmp_path / "other"), engines.load(run, [f"task.inference.ensemble=[{tmp_path}/other]"])
    with torch.no_grad():
        a, b, both = (loaded.task.segment(loaded.model, scan).mask for loaded in models)
    np.testing.assert_allclose(both, (a + b) / 2, atol=1e-5)


def test_templates_and_subjects_are_mixed_by_their_share(root, tmp_path, monkeypatch):
    roles, read = [], TrainingWindows.__getitem__
    monkeypatch.setattr(
        TrainingWindows, "__getitem__", lambda self, i: roles.append(self.are_templates) or read(self, i)
    )
    data = [
        f"task.root={root}",
        f"task.image={save(tmp_path / 't1.nii', phantom(9)[0])}",
        f"task.label={save(tmp_path / 'ids.nii', phantom(9)[1])}",
    ]
    with pytest.raises(UserError, match=r"task\.template_share"):
        load_config("volume/template", data)
    engine = train(
        tmp_path / "run",
        *data,
        "task.template_share=0.25",
        "train.batch_size=8",
        "task.plan.patch=null",
        preset="volume/template_gpu",
    )
    assert np.mean(roles[:16]) == 0.25
    assert engine.task.plan.patch == [16, 18, 22]
    assert "fit" in Engine(None, "eval", run_dir=tmp_path / "run").eval()["fit"]["scored_on"]


def test_two_channels_to_a_continuous_target(tmp_path):
    root = write_dataset(tmp_path / "data", channels=2)
    for number in range(5):
        save(root / f"labelsTr/case_{number}.nii.gz", 500.5 - 4 * phantom(number)[0])
    train(tmp_path / "run", f"task.root={root}", "task.target=image", "train.max_steps=50", "optimizer.lr=0.03")
    truth = 500.5 - 4 * phantom(0)[0]
    assert Engine(None, "eval", run_dir=tmp_path / "run").eval()["val"]["rmse"] < truth.std() / 2
    lines, out = infer(tmp_path / "run", root / "imagesTr")
    assert len(lines) == 5
    one = Engine(None, "infer", run_dir=tmp_path / "run", input_dir=root / "imagesTr/case_2_0001.nii.gz").infer()
    assert [line["range"] for line in one] == [lines["case_2_0000.nii.gz"]["range"]]
    assert (load(out / lines["case_0_0000.nii.gz"]["outputs"]["image"]) - truth).std() < truth.std() / 2


def test_mistakes_stop_before_any_work(run, root, tmp_path):
    broken = shutil.copytree(root, tmp_path / "data")
    (broken / "labelsTr/case_1.nii.gz").unlink()
    with pytest.raises(InputError, match="no label file named case_1"):
        train(tmp_path / "a", f"task.root={broken}")
    with pytest.raises(UserError, match=r"task\.image=FILE"):
        train(tmp_path / "b")
    for override in ("task.inference.window=[9, 8, 8]", "task.inference.single_component_labels=[1]"):
        with pytest.raises(UserError, match=override.partition("=")[0]):
            engines.load(run, [override])
    with pytest.raises(UserError, match="normalises by zscore"):
        export_nz(str(run), tmp_path / "model.nz")


def test_the_preview_repeats_for_a_seed(root):
    sheets = [
        preview(load_config("volume/template", [*TINY, f"task.root={root}", f"seed={s}"]), 3, True) for s in (0, 0, 1)
    ]
    assert sheets[0] == sheets[1] != sheets[2]


def test_encodings_of_one_scan_give_one_prediction(run, shared_data, tmp_path):
    original, inputs = shared_data / "volume/ixi/images/IXI051.nii.gz", tmp_path / "in"
    scan = read_image(original)
    turn = Reorientation(scan.grid, "LIA")
    save(inputs / "turned.nii", turn.apply(scan.array[0]), turn.grid.affine)
    predictor = engines.load(run, [*ANY_SCAN, "task.inference.window=[64, 64, 64]"])

    def labels(path):
        return load(tmp_path / predictor.predict(path, tmp_path)["outputs"]["labels"])

    expected = labels(original)
    assert len(np.unique(expected)) == 3
    np.testing.assert_array_equal(turn.undo(labels(inputs / "turned.nii")), expected)
    for encoding in ("qform_only", "4d_singleton", "big_endian"):
        np.testing.assert_array_equal(labels(shared_data / f"volume/awkward/IXI051_{encoding}.nii.gz"), expected)


def test_awkward_files_work_or_are_named(run, shared_data, tmp_path):
    predictor = engines.load(run, [*ANY_SCAN, "task.inference.window=[32, 32, 32]"])
    for path in (shared_data / "volume/awkward").glob("[!I]*"):
        source = nibabel.load(path)
        if source.ndim == 4:
            with pytest.raises(InputError, match=f"{path.name} has {source.shape[3]} channels or frames"):
                predictor.predict(path)
            continue
        labels = nibabel.load(tmp_path / predictor.predict(path, tmp_path)["outputs"]["labels"])
        assert labels.shape == source.shape
        np.testing.assert_array_equal(labels.affine, source.affine)


def test_four_formats_give_the_same_labels_as_simpleitk_reads_them(run, tmp_path):
    image, ids = phantom(seed=21)
    affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0.05) * [-2, -2, 2], [1, 2, 3])
    source = SimpleITK.ReadImage(save(tmp_path / "in/a.nii.gz", image.round(), affine))
    for ending in ("nrrd", "mha"):
        SimpleITK.WriteImage(source, tmp_path / f"in/a.{ending}")
    write_series(tmp_path / "in/study", image.round(), affine, number=3, SeriesDescription="T1")
    one_slice = write_series(tmp_path / "in/study", image.round(), affine, number=4)[5]
    lines, out = infer(run, tmp_path / "in")
    files = [line["outputs"]["labels"] for line in lines.values()]
    assert files == [
        *("a.mha.labels.mha", "a.nii.gz.labels.nii.gz", "a.nrrd.labels.nrrd"),
        *("study/series_3.labels.nii.gz", "study/series_4.labels.nii.gz"),
    ]
    assert lines["study/series_3"]["series"] == "T1"

    output = tmp_path / "segments"
    overrides = ["task.inference.label_format=seg.nrrd"]
    (line,) = Engine(None, "infer", run_dir=run, input_dir=one_slice, output_dir=output, overrides=overrides).infer()
    labels = [
        SimpleITK.ReadImage(path) for path in (*(out / name for name in files), output / line["outputs"]["labels"])
    ]
    assert labels[-1].GetMetaData("Segment1_Name") == "core"
    assert (ids == SimpleITK.GetArrayFromImage(labels[0]).T).mean() > 0.97
    for one in labels:
        np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(one), SimpleITK.GetArrayFromImage(labels[0]))
        for trait in ("GetOrigin", "GetSpacing", "GetDirection"):
            np.testing.assert_allclose(getattr(one, trait)(), getattr(source, trait)(), atol=1e-4)
