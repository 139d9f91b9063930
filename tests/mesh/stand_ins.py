"""Made-up files in the layouts of SMPL and the public datasets, and a plain skinning to check ours against."""

import pickle
import sys
import types
from functools import cache
from unittest import mock

import numpy as np
import scipy.sparse
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from data.mesh.body_files import ANNY_FILE, GENDERS
from models.mesh.body import PARENTS

WIDTH, HEIGHT = 160, 90
INTRINSICS = np.array([[150.0, 0, 80], [0, 150, 45], [0, 0, 1]])
CAMERA_TURN, CAMERA_SHIFT = Rotation.from_euler("xyz", (170, 8, 4), degrees=True).as_matrix(), np.array([0.1, 0, 5])


@cache
def smpl_arrays(gender):
    """The open body's vertices repeated up to SMPL's count, scaled by gender, with a root away from the origin."""
    anny, rng = np.load(ANNY_FILE), np.random.default_rng(0)
    source = np.arange(6890) % len(anny["template"])
    nearest = np.linalg.norm(anny["template"] - anny["rest_joints"][:, None], axis=-1).argsort(1)[:, :8]
    regressor = np.zeros((24, 6890))
    np.put_along_axis(regressor, nearest, 1 / 8, 1)
    scale = {"neutral": 1, "male": 1.1, "female": 0.9}[gender]
    return {
        "v_template": scale * anny["template"][source] + (0, -0.2, 0.03),
        "shapedirs": np.tile(anny["shape_directions"][:, source].transpose(1, 2, 0), 2),  # SMPL 1.1 has over 10
        "posedirs": 0.002 * rng.standard_normal((6890, 3, 207), np.float32),
        "J_regressor": regressor,
        "weights": anny["weights"][source],
        "kintree_table": np.array([PARENTS, range(24)]).astype(np.uint32),
        "f": anny["faces"].astype(np.uint32),
    }


def plain_skinning(arrays, pose, shape):
    """SMPL's equations, one 4×4 matrix at a time: vertices and 24 joints."""
    rest = arrays["v_template"] + arrays["shapedirs"][..., :10] @ shape
    joints, turns = arrays["J_regressor"] @ rest, Rotation.from_rotvec(pose.reshape(24, 3)).as_matrix()
    rest = rest + arrays["posedirs"] @ (turns[1:] - np.eye(3)).ravel()
    chain, vertices = [], np.zeros_like(rest)
    for bone, parent in enumerate(PARENTS):
        local = np.eye(4)
        local[:3, :3], local[:3, 3] = turns[bone], joints[bone] - (joints[parent] if bone else 0)
        chain.append(chain[parent] @ local if bone else local)
        vertices += arrays["weights"][:, bone, None] * ((rest - joints[bone]) @ chain[-1][:3, :3].T + chain[-1][:3, 3])
    return vertices, np.array(chain)[:, :3, 3]


def chumpy_pickle(arrays, protocol):
    """With chumpy objects, a sparse regressor and the module names of 2015."""
    module = types.ModuleType("chumpy.ch")
    module.Ch = type("Ch", (), {"__module__": "chumpy.ch"})
    wrapped = module.Ch()
    vars(wrapped).update(x=arrays["shapedirs"], _dirty_vars=set(), _itr=None)
    stored = arrays | {"shapedirs": wrapped, "J_regressor": scipy.sparse.csc_matrix(arrays["J_regressor"])}
    with mock.patch.dict(sys.modules, {"chumpy": types.ModuleType("chumpy"), "chumpy.ch": module}):
        blob = pickle.dumps(stored | {"bs_style": "lbs"}, protocol)
    return blob.replace(b"cnumpy._core.", b"cnumpy.core.").replace(b"cscipy.sparse._csc\n", b"cscipy.sparse.csc\n")


def write_smpl(folder):
    (folder / "smpl").mkdir()
    (folder / "smpl/SMPL_NEUTRAL.pkl").write_bytes(chumpy_pickle(smpl_arrays("neutral"), 3))
    for gender in GENDERS[1:]:
        np.savez(folder / f"smpl/SMPL_{gender.upper()}.npz", **smpl_arrays(gender))
    pose = np.tile(np.float32([1, 0, 0, 1, 0, 0]), 24)
    pose[3] = -1
    np.savez(folder / "smpl/smpl_mean_params.npz", pose=pose, shape=np.full(10, 0.1), cam=np.zeros(3))
    np.save(folder / "smpl/body_verts_smpl.npy", np.arange(0, 6890, 3))
    np.save(folder / "smpl/J_regressor_h36m_correct.npy", 0.999 * smpl_arrays("neutral")["J_regressor"][:17])
    return folder


def world_people():
    """Poses (2, 72), shapes (2, 10) and translations (2, 3), which every stand-in set describes."""
    rng = np.random.default_rng(1)
    return 0.2 * rng.normal(size=(2, 72)), rng.normal(size=(2, 10)), np.array([[-0.9, 0.1, 0.2], [0.8, 0, -0.3]])


def _entries():
    poses, shapes, shifts = world_people()
    per_person = {"cam_rot": [CAMERA_TURN] * 2, "cam_trans": [CAMERA_SHIFT] * 2}
    fits = [
        {"betas": np.r_[shape, 0.5][None], "global_orient": pose[None, :3], "body_pose": pose[None, 3:], "transl": t}
        for pose, shape, t in zip(poses, shapes, shifts, strict=True)
    ]
    agora = {
        "cam_intrinsics": INTRINSICS,
        "isValid": [True, False, True],
        "kid": [False, False, True],
        "smpl_gt": [fits[0], None, fits[1]],
        "cam_rot": [CAMERA_TURN, np.eye(3), CAMERA_TURN],
        "cam_trans": [CAMERA_SHIFT, np.zeros(3), CAMERA_SHIFT],
    }
    bedlam = {"cam_int": INTRINSICS, "shape": list(shapes), "pose_world": list(poses), "trans_world": shifts}
    tensors = {"betas": shapes, "global_orient": poses[:, :3], "body_pose": poses[:, 3:], "transl": shifts}
    h36m = {name: torch.from_numpy(values) for name, values in tensors.items()}  # two are views with an offset
    h36m |= {"cam_intrinsics": INTRINSICS, "cam_rot": CAMERA_TURN, "cam_trans": CAMERA_SHIFT}
    fitted = [
        {
            "smpl_param": {"pose": pose.tolist(), "shape": shape, "trans": shift + CAMERA_SHIFT},
            "cam_param": {"focal": np.array([focal, focal]), "princpt": [80, 45]},
        }
        for pose, shape, shift, focal in zip(poses, shapes, shifts, (150, 170), strict=True)
    ]
    return agora, bedlam | per_person, h36m, fitted


def write_public_sets(root):
    agora, bedlam, h36m, fitted = _entries()
    agora_set = {"a.png": agora, "b.png": agora | {"isValid": [False] * 3}, "c.png": agora}
    bedlam_set = {"a/1.png": bedlam, "closeup_a/1.png": bedlam}
    sets = [
        ("agora/smpl_neutral_annots/annots_smpl_train_fit.npz", "agora/train", agora_set),
        ("agora/smpl_neutral_annots/annots_smpl_validation.npz", "agora/validation", agora_set),
        (None, "agora/test", {"scene.v2_1280x720.png": None, "other.png": None}),
        ("bedlam/bedlam_smpl_train_1fps.npz", "bedlam/train", bedlam_set),
        ("bedlam/bedlam_smpl_train_6fps.npz", "bedlam/train", bedlam_set),
        ("bedlam/bedlam_smpl_validation_6fps.npz", "bedlam/validation", bedlam_set),
        ("3dpw/annots_smpl_train_genders.npz", "3dpw", {"imageFiles/a.jpg": h36m | {"gender": ["m", "f"]}}),
        ("3dpw/annots_smpl_test_genders.npz", "3dpw", {"imageFiles/a.jpg": h36m | {"genders": ["male", "female"]}}),
        ("h36m/annots_smpl_train_small.npz", "h36m", {"images/a.jpg": h36m}),
        ("coco/COCO_small_NA_SMPL.npz", "coco/train2017", {"a.jpg": fitted}),
        ("mpii/MPII_NA_SMPL.npz", "mpii/images", {"a.jpg": fitted}),
        ("crowdpose/CP_NA_SMPL_train.npz", "crowdpose/images", {"a.jpg": fitted}),
    ]
    picture = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    for annotations, folder, entries in sets:
        for name in entries:
            (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.rot90(picture) if "closeup" in name else picture).save(root / folder / name)
        if annotations:
            (root / annotations).parent.mkdir(exist_ok=True)
            np.savez(root / annotations, annots=entries)
    return root
