"""OpenPCSeg's checkpoints, against what OpenPCSeg's own code computed from them."""

import json
import os
import pickle

import numpy as np
import pytest
import torch

import engines
from data.lidar.label_maps import SEMANTICKITTI
from data.lidar.scan import Scan
from engines import UserError, load_config
from engines.configuration.values import to_values
from engines.main import main
from engines.saving.upgrade import Stored, upgrade
from funcs.lidar import import_checkpoint as importer
from funcs.lidar.networks import build_network, to_batch
from funcs.lidar.task import LidarTask
from tests.lidar.datasets import write_kitti


def fixture(shared_data, name):
    file = np.load(shared_data / f"released/openpcseg/{name}.npz")
    return file, {key[6:]: torch.from_numpy(file[key]) for key in file.files if key.startswith("state/")}


def saved(path, state):
    """As OpenPCSeg's trainer writes it. Its cosine schedule leaves NumPy floats in the optimizer's state."""
    rates = {"param_groups": [{"lr": 0.24 * np.cos(1.0)}]}
    torch.save(
        {"epoch": 36, "model_state": {f"module.{k}": v for k, v in state.items()}, "optimizer_state": rates}, path
    )
    return path


@pytest.mark.parametrize("name", ["minkunet", "spvcnn", "cylinder3d"])
def test_an_imported_network_gives_the_authors_logits(shared_data, tmp_path, name):
    file, state = fixture(shared_data, name)
    assert main(["lidar", "import_checkpoint", str(saved(tmp_path / "a.pth", state)), str(tmp_path / "out")]) == 0
    loaded = engines.load(tmp_path / "out")
    batch = to_batch(loaded.task.settings, Scan.of(file["points"][:, :3], intensity=file["points"][:, 3]))
    with torch.no_grad():
        logits = loaded.model(**batch.inputs).main[batch.point_cells].numpy()
    assert np.abs(logits[file["rows"]] - file["logits"]).max() < 1e-4
    assert np.mean(logits.argmax(axis=1) == file["argmax"]) > 0.999
    card = (tmp_path / "out/README.md").read_text()
    assert "Apache 2.0" in card
    assert "Shanghai AI Laboratory" in card
    assert str(tmp_path) not in card


def test_an_import_serves_infer_eval_and_init_from(shared_data, tmp_path):
    file, state = fixture(shared_data, "minkunet")
    out, root = tmp_path / "out", write_kitti(tmp_path / "kitti")
    importer.import_checkpoint(saved(tmp_path / "a.pth", state), out)
    file["points"][:, :4].astype("<f4").tofile(tmp_path / "scan.bin")
    engines.Engine(None, "infer", checkpoint=out, input_dir=tmp_path / "scan.bin", output_dir=tmp_path / "i").infer()
    labelled = file["argmax"] > 0
    assert np.array_equal(
        np.fromfile(tmp_path / "i/scan.label", "<u4")[labelled], SEMANTICKITTI.to_raw(file["argmax"])[labelled]
    )
    options = {"checkpoint": out, "output_dir": tmp_path / "e", "overrides": [f"task.root={root}"]}
    assert "miou" in engines.Engine(None, "eval", **options).eval()["val"]
    keys = [
        "task.model.width=0.125",
        "task.allow_missing_sequences=true",
        f"task.root={root}",
        f"train.init_from={out}",
    ]
    keys += ["train.max_steps=1", "train.batch_size=1", "train.num_workers=0", "optimizer.lr=1e-9"]
    engines.Engine(load_config("lidar/semantickitti_minkunet18", keys), "train", run_dir=tmp_path / "run").train()
    assert torch.allclose(
        engines.load(tmp_path / "run").model.head.weight, state["classifier.0.weight"].float(), atol=1e-5
    )


@pytest.mark.parametrize(
    ("release", "preset"), [("minkunet_", "minkunet34"), ("spvcnn_", "spvcnn"), ("cylinder_", "cylinder3d")]
)
def test_each_released_tensor_has_its_place_in_the_preset(shared_data, release, preset):
    listed = json.loads((shared_data / "released/openpcseg/released_shapes.json").read_text())
    shapes = next(shapes for key, shapes in listed.items() if release in key)
    state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    model = (settings := load_config(f"lidar/semantickitti_{preset}").task).model
    assert importer.network_name("a.pth", state) == model.name
    weights = importer.under_our_names(model.name, state)
    assert importer.read_sizes(model.name, weights).items() <= vars(model).items()
    assert len(importer.OPENPCSEG.fitted("a.pth", weights, lambda: build_network(settings, 19))) == len(shapes)


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_a_wrong_or_partial_file_is_refused_by_name_and_nothing_is_written(shared_data, tmp_path):
    state, path = fixture(shared_data, "spvcnn")[1], tmp_path / "a.pth"
    whole = saved(path, state).read_bytes()
    cases = {
        "OpenPCSeg's RPVNet": lambda: saved(path, fixture(shared_data, "rpvnet")[1]),
        r"1 tensor\(s\) missing \(point_layers.1.0.bias": lambda: saved(
            path, {key: value for key, value in state.items() if key != "point_transforms.1.0.bias"}
        ),
        "trunk.decoders.3": lambda: saved(path, {key: value for key, value in state.items() if "up4" not in key}),
        r"unexpected \(extra": lambda: saved(path, state | {"extra": torch.zeros(1)}),
        "22 classes": lambda: saved(path, state | {"classifier.0.bias": torch.zeros(23)}),
        "NaN in .*stem.0.kernel": lambda: saved(path, state | {"stem.0.kernel": state["stem.0.kernel"] * torch.nan}),
        "no MinkUNet": lambda: torch.save(torch.nn.Linear(1, 1).state_dict(), path),
        "no dict of tensors": lambda: torch.save([1], path),
        "cut short": lambda: path.write_bytes(whole[:-500]),
        "is no checkpoint": lambda: path.write_text("<!DOCTYPE html><title>Dropbox</title>"),
        "more than tensors": lambda: path.write_bytes(pickle.dumps(Trap(tmp_path / "ran"), 2)),
        "Download": path.unlink,
    }
    for message, write in cases.items():
        write()
        with pytest.raises(UserError, match=rf"a\.pth.*{message}"):
            importer.import_checkpoint(path, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_stored_cylinder3d_keeps_its_own_layout():
    config = to_values(load_config("lidar/semantickitti_cylinder3d"))
    del config["task"]["cylinder"]["published"], config["record"]
    settings = load_config(upgrade(Stored(config), LidarTask).config).task
    with torch.device("meta"):
        assert build_network(settings, 19).point_head[0][0].weight.shape == (128, 384)
    left = Scan.of(np.array([[0, 5.0, 0]]), intensity=np.zeros(1))
    assert to_batch(settings, left).inputs["features"][0, 4] == pytest.approx(np.pi / 2)
