"""The importer and the network, against the reference model's weights and outputs."""

import numpy as np
import pytest
import torch
from roma import rotmat_to_rotvec
from safetensors.torch import load_file

import engines
from data.mesh.batches import pad_images
from engines import UserError, load_config
from engines.optimizers import parameter_groups
from funcs.mesh.import_checkpoint import import_checkpoint
from models.mesh.camera import centred_intrinsics, focal_length
from models.mesh.encoder import normalise
from models.mesh.network import SatHmr
from models.mesh.rotations import six_to_matrix

TINY = ["task.model.encoder_heads=3", "task.body=anny"]


@pytest.fixture
def reference(shared_data):
    return shared_data / "mesh/reference"


def outputs_of(prediction, image, rows):
    encoding, present = prediction.encoding, prediction.encoding.present[image]
    levels, centres = encoding.levels[image, present], encoding.centres[image, present]
    order = np.lexsort((centres[:, 0], centres[:, 1], levels))
    return {
        "scale_map": encoding.map_logits[image, :rows].sigmoid(),
        "token_counts": levels.bincount(),
        "token_centres": centres[order],
        "token_levels": levels[order],
        "memory": encoding.memory[image, present][order],
        "boxes": prediction.boxes[:, image],
        "confidences": prediction.logits[:, image].sigmoid(),
        "poses_6d": prediction.poses[:, image].flatten(2),
        "poses": rotmat_to_rotvec(six_to_matrix(prediction.poses[:, image])).flatten(2),
        "betas": prediction.shapes[:, image],
        "translation": prediction.translations[:, image],
    }


@pytest.mark.parametrize("names", ["a", "b", "ab"])
@torch.no_grad()
def test_imported_weights_reproduce_every_array(reference, tmp_path, names):
    import_checkpoint(reference / "weights.safetensors", tmp_path / "imported", TINY)
    model = engines.load(tmp_path / "imported", device="cpu").model
    cases = [np.load(reference / f"case_{name}.npz") for name in names]
    images, sizes = pad_images([case["image"] for case in cases], 56)
    prediction = model(images, sizes)
    for index, case in enumerate(cases):
        ours = outputs_of(prediction, index, len(case["scale_map"]))
        ours["input"] = normalise(images)[index, :, : case["input"].shape[1]]
        ours["intrinsics"] = centred_intrinsics(sizes[index], focal_length(280))
        assert set(ours) == set(case) - {"image"}
        for key, values in ours.items():
            np.testing.assert_allclose(values, case[key], atol=1e-4, rtol=0, err_msg=key)


def test_import_of_a_dense_pth_leaves_smpl_behind(reference, tmp_path):
    adaptive_only = ("level_embed", "encoder.additional", "enc_inter_norm", "scale_head", "encoder_patch_proj.1")
    release = {
        name.replace("patch_proj.0", "patch_proj"): tensor
        for name, tensor in load_file(reference / "weights.safetensors").items()
        if not name.startswith(adaptive_only)
    }
    torch.save(release | {"human_model.layer_n.v_template": torch.ones(6890, 3)}, tmp_path / "dense.pth")
    import_checkpoint(tmp_path / "dense.pth", tmp_path / "imported", TINY)
    assert not engines.load(tmp_path / "imported").model.sizes.scale_adaptive
    assert "Su, Ma, Su and Wang" in (card := (tmp_path / "imported/README.md").read_text()) and "non-commercial" in card
    assert all(6890 not in tensor.shape for tensor in load_file(tmp_path / "imported/model.safetensors").values())


def test_import_is_strict(reference, tmp_path):
    release = load_file(reference / "weights.safetensors")
    with pytest.raises(UserError, match="encoder_heads"):
        import_checkpoint(reference / "weights.safetensors", tmp_path / "imported")
    del release["cam_head.layers.1.bias"]
    torch.save(release, tmp_path / "partial.pth")
    with pytest.raises(UserError, match=r"camera_head\.layers\.1\.bias"):
        import_checkpoint(tmp_path / "partial.pth", tmp_path / "imported", TINY)
    (tmp_path / "cut.pth").write_bytes((tmp_path / "partial.pth").read_bytes()[:999])
    with pytest.raises(UserError, match="cut short"):
        import_checkpoint(tmp_path / "cut.pth", tmp_path / "imported", TINY)
    assert not (tmp_path / "imported").exists()


def test_paper_preset_has_the_published_size_and_rates():
    config = load_config("mesh/paper")
    with torch.device("meta"):
        model = SatHmr(config.task.model)
    assert sum(parameter.numel() for parameter in model.parameters()) == 221_949_700
    rates = {id(parameter): group["lr"] for group in parameter_groups(model, config) for parameter in group["params"]}
    slow = {name.split(".")[1] for name, parameter in model.named_parameters() if rates[id(parameter)] == 2e-5}
    assert slow == {
        *("blocks", "cell_blocks", "norm", "patch_embedding", "cell_embedding", "position_table", "class_token")
    }
