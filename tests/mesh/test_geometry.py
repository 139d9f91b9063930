"""Rotations, skinning, the open body and the rasteriser, each against an independent calculation."""

import numpy as np
import pytest
import torch
import trimesh
from roma import rotmat_to_rotvec, rotvec_to_rotmat
from scipy.spatial.transform import Rotation

from data.mesh import rasteriser
from data.mesh.body_files import SMPL_LANDMARKS
from models.mesh.body import MIRRORED_JOINTS
from models.mesh.boxes import generalised_iou
from models.mesh.rotations import matrix_to_six, six_to_matrix
from tests.mesh.stand_ins import plain_skinning, smpl_arrays, world_people


@pytest.mark.parametrize("angle", [0, 1e-6, 1, 3, np.pi - 1e-4, np.pi])
def test_rotations_agree_with_scipy_and_keep_finite_gradients(angle):
    axes = np.vstack([np.eye(3), np.random.default_rng(0).normal(size=(50, 3))])
    vectors = torch.tensor(angle * axes / np.linalg.norm(axes, axis=1, keepdims=True), dtype=torch.float32)
    truth = Rotation.from_rotvec(vectors.numpy().copy()).as_matrix()
    matrices = rotvec_to_rotmat(vectors.requires_grad_())
    back = rotmat_to_rotvec(six_to_matrix(3 * matrix_to_six(matrices)))
    np.testing.assert_allclose(matrices.detach(), truth, atol=1e-6)
    np.testing.assert_allclose(Rotation.from_rotvec(back.detach().numpy()).as_matrix(), truth, atol=2e-6)
    assert back.norm(dim=1).max() <= np.pi + 1e-6
    back.sum().backward()
    assert vectors.grad.isfinite().all()


def test_generalised_iou_by_hand():
    others = torch.tensor([[1.0, 1, 2, 2], [2, 2, 2, 2], [5, 1, 2, 2]])
    np.testing.assert_allclose(generalised_iou(others[0], others), [1, 1 / 7 - 2 / 9, -4 / 12], atol=1e-6)


@pytest.mark.parametrize("gender", ["neutral", "female"])
def test_skinning_follows_the_smpl_equations(smpl, gender):
    poses, shapes, _ = world_people()
    inputs = rotvec_to_rotmat(torch.tensor(3 * poses).float().view(2, 24, 3)), torch.tensor(shapes).float()
    vertices, joints = smpl[gender](*inputs)
    for person in range(2):
        true_vertices, true_joints = plain_skinning(smpl_arrays(gender), 3 * poses[person], shapes[person])
        np.testing.assert_allclose(vertices[person], true_vertices, atol=1e-5)
        np.testing.assert_allclose(joints[person], np.r_[true_joints, true_vertices[list(SMPL_LANDMARKS)]], atol=1e-5)
    torch.testing.assert_close(smpl[gender].joints(*inputs), joints)
    assert not smpl[gender].state_dict()


def test_open_body_is_a_closed_symmetric_person(anny):
    body = anny["neutral"]
    mesh = trimesh.Trimesh(body.template, body.faces, process=False)
    assert mesh.is_watertight
    assert 0.05 < mesh.volume < 0.1  # m³, and positive only when the faces point outwards
    torch.testing.assert_close(body.weights.sum(1), torch.ones(1229))
    joints = body.joints(torch.eye(3).expand(1, 24, 3, 3), torch.zeros(1, 10))[0]
    np.testing.assert_allclose(joints[list(MIRRORED_JOINTS)] * torch.tensor([-1, 1, 1]), joints, atol=0.01)
    assert len(set(body.landmarks.tolist())) == 21


def test_open_body_matches_an_independent_bake(anny, shared_data):
    other, body = np.load(shared_data / "mesh/anny_body24.npz"), anny["neutral"]
    np.testing.assert_allclose(body.template.numpy() * (1, -1, -1), other["V"], atol=0.02)  # other random phenotypes
    np.testing.assert_allclose(body.rest_joints.numpy() * (1, -1, -1), other["J"], atol=0.02)
    np.testing.assert_allclose(body.weights, other["W"], atol=1e-3)


@pytest.mark.parametrize("fragments", [200, 10**6])
def test_rasteriser_agrees_with_ray_casting(monkeypatch, fragments):
    monkeypatch.setattr(rasteriser, "FRAGMENTS_PER_PASS", fragments)
    rng = np.random.default_rng(0)
    vertices, faces = rng.uniform((-2, -2, 2), (2, 2, 5), (2, 45, 3)), np.arange(45).reshape(15, 3)
    drawn = rasteriser.rasterise(30 * vertices[..., :2] / vertices[..., 2:] + (20, 15), vertices[..., 2], faces, 30, 40)

    rays = np.stack([*np.meshgrid(np.arange(40) - 19.5, np.arange(30) - 14.5), np.full((30, 40), 30)], -1)
    nearest, depth = np.full((30, 40), -1), np.full((30, 40), np.inf)
    for index, corners in enumerate(vertices.reshape(30, 3, 3)):
        weights = rays @ np.linalg.inv(corners)
        hit = (weights > 0).all(-1) & (np.linalg.det(corners) < 0) & (1 / weights.sum(-1) < depth)
        nearest[hit], depth[hit] = index, 1 / weights.sum(-1)[hit]
    assert len(np.unique(nearest)) > 8
    np.testing.assert_array_equal(drawn, nearest)
