"""Motion files, the lifter, and fitting the body to keypoints."""

import numpy as np
import pytest
import torch
from roma import rotvec_to_rotmat
from scipy.spatial.transform import Rotation

from data.mesh.bvh import read_bvh, write_bvh
from data.mesh.motions import read_motions
from data.mesh.rasteriser import rasterise, vertex_normals
from data.mesh.retargeting import retarget
from data.mesh.synthetic import PoseSampler
from engines import Engine, load_config
from engines.errors import InputError
from funcs.mesh.lifter.lifting import load_lifter
from funcs.mesh.metrics import align_similarity, mean_distance
from models.mesh.camera import project
from models.mesh.fit import Fitter, Placed
from models.mesh.girth import fit_girth
from models.mesh.keypoints import BODY_JOINTS, LIMBS, Silhouette

CAMERA = torch.tensor([[500.0, 0, 200], [0, 500, 200], [0, 0, 1]])


@pytest.fixture(scope="module")
def body(anny):
    return anny["neutral"]


@pytest.fixture(scope="module")
def rotations(body):
    """In camera space, and from another generator than the lifter's training poses."""
    poses = PoseSampler(body.rest_joints.numpy()).at(np.random.default_rng(0).random((24, 24, 3)))
    return rotvec_to_rotmat(torch.tensor(poses, dtype=torch.float32))


def keypoints(body, placed):
    return body.joints(placed.rotations, placed.shapes)[:, BODY_JOINTS] + placed.translations[:, None]


def upright(rotations):
    turned = rotations.double().numpy()
    turned[:, 0] = np.diag([1, -1, -1]) @ turned[:, 0]
    return turned


def test_lifting_and_fitting_recover_a_pose_from_its_projection(body, rotations):
    places = torch.tensor([1.0, 0.2, 4]).expand(24, 3)
    points = keypoints(body, Placed(rotations, torch.zeros(24, 10), places))
    rays, sure = points[..., :2] / points[..., 2:], torch.ones(24, 23)
    with torch.no_grad():
        placed = Fitter(body)(load_lifter(None)(rays, sure, torch.zeros(24, 12)), rays, sure)
    found = keypoints(body, placed)
    assert (project(found, CAMERA) - project(points, CAMERA))[:, LIMBS].norm(dim=-1).mean() < 2
    pairs = zip(found[:, LIMBS].numpy(), points[:, LIMBS].numpy(), strict=True)
    assert np.mean([mean_distance(align_similarity(ours, truth), truth) for ours, truth in pairs]) < 60
    assert placed.translations[:, 2].median() == pytest.approx(4, rel=0.05)


def test_the_fit_ignores_a_wild_keypoint(body, rotations):
    points = keypoints(body, Placed(rotations, torch.zeros(24, 10), torch.tensor([0.0, 0, 4]).expand(24, 3)))
    rays = points[..., :2] / points[..., 2:]
    rays[:, 7] += 0.3  # an elbow, by over a metre
    found = keypoints(body, Fitter(body)(rotations, rays, torch.ones(24, 23)))
    assert (project(found, CAMERA) - project(points, CAMERA)).norm(dim=-1).mean(0).max() < 4


def test_girth_follows_the_silhouette(body):
    normals = vertex_normals(body.template.numpy(), body.faces.numpy())
    pose = torch.eye(3).repeat(1, 24, 1, 1)
    pose[0, 0] = torch.diag(torch.tensor([1.0, -1, -1]))
    person, volumes = Placed(pose, torch.zeros(1, 10), torch.tensor([[0.0, 0, 3]])), []
    for swelling in (-0.01, 0.005, 0.03):
        vertices = (body.template + swelling * torch.tensor(normals)) * torch.tensor([1, -1, -1])
        vertices += body(pose, person.shapes)[0][0].mean(0) - vertices.mean(0) + person.translations
        mask = rasterise(
            project(vertices, CAMERA)[None].numpy(), vertices[None, :, 2].numpy(), body.faces.numpy(), 400, 400
        )
        shape = fit_girth(body, person, CAMERA.numpy(), Silhouette(np.sign(mask + 0.5), np.eye(2, 3)), normals)[None]
        volumes.append(float(torch.linalg.det(body(pose, shape)[0][0][body.faces]).sum() / 6))
        assert (body.shaped_joints(shape) - body.rest_joints).norm(dim=-1).mean() < 0.02
    assert volumes[0] < volumes[1] < volumes[2] / 1.15


def test_our_own_bvh_retargets_to_the_same_joints(tmp_path, body, rotations):
    rest, turned = body.rest_joints.double().numpy(), upright(rotations)
    write_bvh(tmp_path / "a.bvh", rest, turned, np.zeros((24, 3)), 0.1)
    poses = torch.tensor(retarget(read_bvh(tmp_path / "a.bvh"), rest, tmp_path), dtype=torch.float32)
    both = (rotvec_to_rotmat(poses), torch.tensor(turned, dtype=torch.float32))
    ours, truth = (body.skeleton(side, torch.zeros(24, 10))[1] for side in both)
    assert (ours - truth).norm(dim=-1).mean() < 0.01


def test_a_cmu_walk_keeps_its_limbs_directions(shared_data, body):
    motion = read_bvh(shared_data / "people/mocap/08_01.bvh", 15)
    poses = torch.tensor(retarget(motion, body.rest_joints.double().numpy(), shared_data), dtype=torch.float32)
    joints = body.skeleton(rotvec_to_rotmat(poses), torch.zeros(len(poses), 10))[1].numpy()
    for ours, theirs in (([4, 7], ("LeftKnee", "LeftAnkle")), ([17, 19], ("RightShoulder", "RightElbow"))):
        ends = (joints[:, ours], motion.positions[:, [motion.names.index(name) for name in theirs]])
        first, second = (np.diff(side, axis=1)[:, 0] for side in ends)
        assert Rotation.align_vectors(first, second)[0].magnitude() < 0.02


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.bvh", lambda path: path.write_text("HIERARCHY\nROOT a {"), "not a whole BVH"),
        ("a.npy", lambda path: np.save(path, np.zeros((5, 156))), r"not \(frames, 72\)"),
        ("a.npy", lambda path: np.save(path, np.full((5, 72), 45)), "radians"),
        ("a.txt", lambda path: path.write_text(""), "holds no motion"),
    ],
)
def test_bad_motion_names_its_fix(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        read_motions(tmp_path, 15, 0.1)


def test_a_lifter_trains_on_bvh_and_serves_the_route(tmp_path, body, rotations):
    write_bvh(tmp_path / "a.bvh", body.rest_joints.double().numpy(), upright(rotations), np.zeros((24, 3)), 0.1)
    small = ["task.model.width=32", "train.batch_size=16", "train.max_steps=30", "schedule.warmup_steps=1"]
    config = load_config("mesh/lifter", [f"task.root={tmp_path}", "task.validation_share=0.2", *small])
    Engine(config, "train", run_dir=tmp_path / "run").train()
    assert Engine(None, "eval", run_dir=tmp_path / "run").eval()["validation"]["num_samples"] == 4
    assert load_lifter(str(tmp_path / "run")).entry.out_features == 32
