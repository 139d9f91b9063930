"""Reading SMPL, the public annotations and users' own sets."""

import datetime
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from data.mesh.body_files import Bodies, read_smpl
from data.mesh.own_sets import open_own_set
from data.mesh.pickles import read_arrays, to_array
from data.mesh.public_sets import LAYOUTS, open_public_set
from engines.errors import InputError
from tests.mesh.stand_ins import (
    CAMERA_SHIFT,
    CAMERA_TURN,
    INTRINSICS,
    chumpy_pickle,
    plain_skinning,
    smpl_arrays,
    world_people,
)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_chumpy_pickles_load_without_chumpy(tmp_path, protocol):
    arrays = {"shapedirs": np.arange(6.0).reshape(2, 3), "J_regressor": np.array([[0, 1.5, 0], [2, 0, 3]])}
    (tmp_path / "body.pkl").write_bytes(chumpy_pickle(arrays, protocol))
    for name, array in arrays.items():
        np.testing.assert_array_equal(to_array(read_arrays(tmp_path / "body.pkl")[name]), array)


class _StorageHolding:
    """Pickles as torch pickles a tensor's storage, but around any bytes."""

    def __init__(self, blob):
        self.blob = blob

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.blob,)


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_run_no_code(tmp_path):
    marker = tmp_path / "marker"
    for value in (_Touch(marker), _StorageHolding(pickle.dumps(_Touch(marker), 2)), datetime.date(2020, 1, 1)):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(value))
        np.savez(tmp_path / "a.npz", annots={"a.png": value})
        for name in ("a.pkl", "a.npz"):
            with pytest.raises(InputError, match=f"{name} cannot be read"):
                read_arrays(tmp_path / name)
    assert not marker.exists()


def test_missing_or_foreign_bodies_say_what_to_get(tmp_path):
    with pytest.raises(InputError, match=r"SMPL_MALE\.pkl is not in .*smpl\.is\.tue\.mpg\.de"):
        Bodies(tmp_path)["male"]
    np.savez(tmp_path / "smplx.npz", J_regressor=np.zeros((55, 100)))
    with pytest.raises(InputError, match="SMPL-X do not fit"):
        read_smpl(tmp_path / "smplx.npz")


@pytest.mark.parametrize("name", LAYOUTS)
def test_public_sets_put_people_in_camera_space(public_root, smpl, name):
    scene, family = open_public_set(name, public_root, smpl)[0], name.split("_")[0]
    fitted_to_2d = family in ("coco", "mpii", "crowdpose")
    genders = ("male", "female") if family == "3dpw" else ("neutral", "neutral")
    for person, (pose, shape, shift) in enumerate(zip(*world_people(), strict=True)):
        world = plain_skinning(smpl_arrays(genders[person]), pose, shape)[0] + shift
        expected = (world if fitted_to_2d else world @ CAMERA_TURN.T) + CAMERA_SHIFT
        np.testing.assert_allclose(scene.people.vertices[person], expected, atol=1e-4)
    assert scene.people.intrinsics[:, 0, 0].tolist() == [150, 170 if fitted_to_2d else 150]
    assert scene.people.kids.tolist() == [False, family == "agora"]
    assert (scene.has_3d, scene.all_labelled) == (not fitted_to_2d, family not in ("3dpw", "mpii", "crowdpose"))


def test_closeups_are_turned_and_empty_images_kept(public_root, smpl):
    bedlam = open_public_set("bedlam_train_6fps", public_root, smpl)
    np.testing.assert_array_equal(bedlam[1].image, bedlam[0].image)
    assert len(open_public_set("agora_train", public_root, smpl)[1].people) == 0


PERSON = {"pose": [3.14, *[0] * 71], "shape": [0] * 10, "translation": [0, 0, 4]}
LINE = {"image": "images/é.png", "intrinsics": INTRINSICS.tolist(), "people": [PERSON]}


def own_set(folder, bodies, *lines, encoding="utf-8"):
    (folder / "images").mkdir(exist_ok=True)
    for name in ("é.png", "ü.png"):
        Image.new("RGB", (160, 90)).save(folder / "images" / name)
    text = "\r\n\r\n".join(line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
    (folder / "train.jsonl").write_bytes(text.encode(encoding))
    return open_own_set(folder / "train.jsonl", bodies)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_own_set(tmp_path, anny, encoding):
    scenes = own_set(tmp_path, anny, LINE, {"image": "images\\ü.png", "people": []}, encoding=encoding)
    np.testing.assert_allclose(scenes[0].people.joint_pixels()[:, 0], [[80, 45]], atol=1e-3)
    assert len(scenes[1].people) == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        ([], "must be a JSON object"),
        (LINE, "listed twice"),
        (LINE | {"all_labeled": False}, "unknown key 'all_labeled'"),
        (LINE | {"has_3d": "false"}, "true or false"),
        ({"image": "a.png", "people": [PERSON]}, "'intrinsics' is missing"),
        (LINE | {"intrinsics": INTRINSICS.T.tolist()}, "not of the form"),
        (LINE | {"people": [PERSON | {"pose": [0] * 69}]}, "'pose' must be 72 numbers"),
        (LINE | {"people": [PERSON | {"translation": [0, None, 1]}]}, "not all finite"),
        (LINE | {"people": [PERSON | {"gender": "x"}]}, "gender 'x'"),
    ],
)
def test_own_set_mistakes_name_the_line(tmp_path, anny, line, message):
    with pytest.raises(InputError, match=f"train.jsonl, line 3: .*{message}"):
        own_set(tmp_path, anny, LINE, line)
