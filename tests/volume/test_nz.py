import gzip
import io

import numpy as np
import pytest
import scipy.io
import torch

import engines
from data.volume.nz_files import read_records, write_records
from engines.errors import InputError
from funcs.volume.export_nz import export_nz
from funcs.volume.import_nz import import_nz
from tests.volume.scans import phantom, save, train


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nz")
    image, labels = phantom()
    template = [f"task.image={save(folder / 'a.nii', image)}", f"task.label={save(folder / 'b.nii', labels)}"]
    extra = ["task.class_names=[shell, core]", "task.inference.single_component_labels=[300]", "task.model.norm=bnorm"]
    train(folder / "run", *template, *extra, preset="volume/template")
    assert "[0, 7, 300] become 0 to 2" in export_nz(str(folder / "run"), folder / "model.nz")[0]
    return folder


def test_a_file_from_unet_studios_writer_gives_its_expected_logits(shared_data, tmp_path):
    folder = shared_data / "volume/unet_studio"
    assert import_nz(folder / "tiny_random.nz", tmp_path / "model") == []
    loaded, expected = engines.load(tmp_path / "model"), np.load(folder / "tiny_random_expected.npz")
    heads = loaded.model.all_logits(torch.from_numpy(expected["input"]))
    for level in (0, 1):
        np.testing.assert_allclose(heads[level].detach(), expected[f"logits{level}"], atol=2e-5)
    assert loaded.task.plan.patch == [8, 16, 12]
    assert set(loaded.predict(shared_data / "volume/awkward/anatomical.nii")["volumes_ml"]) == {"label_1", "label_2"}


def test_export_and_import_keep_the_network_and_its_pipeline(exported, tmp_path):
    import_nz(exported / "model.nz", tmp_path / "model")
    before, after, images = engines.load(exported / "run"), engines.load(tmp_path / "model"), torch.rand(2, 1, 8, 8, 8)
    torch.testing.assert_close(after.model(images), before.model(images), atol=2e-3, rtol=0)
    for key in ("channels", "spacing", "placement", "class_names"):
        assert getattr(after.task.plan, key) == getattr(before.task.plan, key)
    assert after.task.settings.inference.single_component_labels == [2]


def test_scipy_reads_an_export(exported):
    records = scipy.io.loadmat(io.BytesIO(gzip.decompress((exported / "model.nz").read_bytes())))
    assert records["channels"].tolist() == [[1, 3]] and records["tensor0"].shape == (27, 4)
    assert {value.dtype for name, value in records.items() if value.size > 1024} == {np.dtype(np.uint8)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"feature_string": "8x8"}, r"older \.net\.gz"),
        ({"architecture": "conv4 / avg_pool+upsample / conv3"}, "inference-only"),
        ({"tensor3": np.ones(5, np.float32)}, "tensor3 has 5 values, but its architecture needs 4"),
        ({"preproc": "gaussian_smoothing"}, "--skip_steps"),
        ({"voxel_size": ""}, "lacks 'voxel_size'"),
        ({"orientation": "turn_x"}, "turn_x"),
    ],
)
def test_unusable_models_are_refused(exported, tmp_path, change, cause):
    write_records(tmp_path / "bad.nz", read_records(exported / "model.nz") | change)
    with pytest.raises((engines.UserError, InputError), match=cause):
        import_nz(tmp_path / "bad.nz", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_cut_file_is_refused_and_an_existing_one_is_kept(exported, tmp_path):
    content = (exported / "model.nz").read_bytes()
    for damaged in (content[:-30], gzip.compress(gzip.decompress(content)[:-3])):
        (tmp_path / "cut.nz").write_bytes(damaged)
        with pytest.raises(InputError, match=r"cut\.nz"):
            read_records(tmp_path / "cut.nz")
    with pytest.raises(engines.UserError, match="--overwrite"):
        export_nz(str(exported / "run"), tmp_path / "cut.nz")
    assert (tmp_path / "cut.nz").read_bytes() == damaged
    export_nz(str(exported / "run"), tmp_path / "cut.nz", overwrite=True)
    assert (tmp_path / "cut.nz").read_bytes() == content
