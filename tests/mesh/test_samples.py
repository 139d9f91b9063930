"""Synthetic scenes, resizing, augmentation and targets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from data.mesh.augmentation import Augmentation, augment, resize, resize_image, warp_scene
from data.mesh.batches import Framing, Samples, person_boxes, true_scale_map
from data.mesh.rasteriser import rasterise
from data.mesh.scenes import Scene, pose_people
from data.mesh.synthetic import PoseSampler, Synthetic, SyntheticScenes
from funcs.mesh.metrics import mean_distance, on_hips
from models.mesh.body import MIRRORED_JOINTS
from models.mesh.camera import project


def standing(bodies, translations, intrinsics):
    poses = np.zeros((len(translations), 72))
    poses[:, 0] = np.pi
    return pose_people(bodies, poses, np.zeros((len(poses), 10)), np.array(translations), np.array(intrinsics))


def test_synthetic_poses_are_upright_varied_and_far_from_their_mean(anny):
    sampler, count = PoseSampler(anny["neutral"].rest_joints.numpy()), 200
    poses = np.concatenate([sampler.mean()[None], sampler.at(np.random.default_rng(0).random((count, 24, 3)))])
    mean, *joints = pose_people(
        anny, poses, np.zeros((count + 1, 10)), np.zeros((count + 1, 3)), np.eye(3)
    ).joints.numpy()
    assert np.mean([mean_distance(on_hips(one, one)[:24], on_hips(mean, mean)[:24]) for one in joints]) > 150
    assert all(one[15, 1] < -0.4 for one in joints)  # heads above hips
    bearings = [np.arctan2(*(one[1] - one[2])[[0, 2]]) for one in joints]
    assert np.histogram(bearings, 8, (-np.pi, np.pi))[0].min() > 10


def test_synthetic_scenes_repeat_and_splits_differ(anny):
    train, again, test = (
        SyntheticScenes(Synthetic(), split, anny) for split in (*["synthetic_train"] * 2, "synthetic")
    )
    np.testing.assert_array_equal(train[3].image, again[3].image)
    assert not {train[index].image.tobytes() for index in range(8)} & {
        test[index].image.tobytes() for index in range(8)
    }


@pytest.mark.parametrize(
    ("shape", "resized"), [((720, 1280), (724, 1288)), ((607, 607), (1288, 1288)), ((3000, 1), (1288, 1))]
)
def test_resized_sizes(shape, resized):
    assert resize_image(np.zeros((*shape, 3), np.uint8), 1288).shape[:2] == resized


def test_resize_is_bilinear_on_half_pixel_centres_without_antialiasing():
    image = np.random.default_rng(0).integers(0, 256, (90, 200, 3), np.uint8)
    expected = ndimage.zoom(image.astype(float), (25 / 90, 56 / 200, 1), order=1, grid_mode=True, mode="nearest")
    np.testing.assert_allclose(resize_image(image, 56), expected, atol=1.01)


@pytest.mark.parametrize("seed", range(8))
def test_augmented_joints_project_onto_the_pixels_they_started_on(anny, seed):
    """Red and green encode each pixel's original x and y, so the warped image tells where a pixel came from."""
    rng = np.random.default_rng(seed)
    ramps = np.dstack([*np.meshgrid(np.arange(250), np.arange(200)), np.full((200, 250), 255)]).astype(np.uint8)
    cameras = [[[200, 0, 110], [0, 200, 105], [0, 0, 1]], [[300, 0, 140], [0, 270, 90], [0, 0, 1]]]
    poses = PoseSampler(anny["neutral"].rest_joints.numpy()).at(rng.random((2, 24, 3)))
    before = pose_people(
        anny, poses, rng.normal(size=(2, 10)), np.array([[-0.5, 0, 4], [0.4, 0, 5]]), np.array(cameras)
    )
    flip = bool(seed % 2)
    scene = warp_scene(Scene("", ramps, before), 336, rng.uniform(-15, 15), rng.uniform(0.8, 1.8), flip)
    after, in_frame = scene.people, scene.people.joints_in_frame(*scene.image.shape[:2])
    columns, rows = after.joint_pixels()[in_frame].long().T
    origins = before.joint_pixels()[:, list(MIRRORED_JOINTS) if flip else slice(None)][in_frame]
    assert len(origins) > 50
    np.testing.assert_allclose(scene.image[rows, columns, :2] + 1.0, origins, atol=1.2)  # Pillow rounds down

    parameters = (values.numpy() for values in (after.poses, after.shapes, after.translations, after.intrinsics))
    np.testing.assert_allclose(pose_people(anny, *parameters).joints, after.joints, atol=0.01 if flip else 1e-5)


def test_a_body_with_an_offset_root_turns_with_the_camera(smpl):
    scene = Scene("", np.zeros((90, 160, 3), np.uint8), standing(smpl, [[0.5, 0, 4]], np.eye(3)))
    after = warp_scene(scene, 56, 15, 1, False).people
    parameters = (values.numpy() for values in (after.poses, after.shapes, after.translations, after.intrinsics))
    np.testing.assert_allclose(pose_people(smpl, *parameters).vertices, after.vertices, atol=1e-5)


def test_occlusion_stays_on_people(anny):
    scene = SyntheticScenes(Synthetic(most_people=1, empty_share=0), "synthetic", anny)[0]
    only_occlusion = Augmentation(rotation=0, zoom=[1, 1], flip=0, colour=0, occlusion=1)
    changed = np.argwhere((augment(scene, 168, only_occlusion, np.random.default_rng(1)).image != scene.image).any(-1))
    low, high = (edge[0].numpy()[::-1] for edge in scene.people.joint_pixels().aminmax(dim=1))
    assert 0 < len(changed) < 0.33 * np.prod(high - low)
    assert (changed >= low - 1).all()
    assert (changed <= high).all()


def test_boxes_are_enlarged_then_clipped():
    joints = torch.tensor([[[10.0, 20], [30, 70]], [[-50, 20], [50, 120]]])
    np.testing.assert_allclose(person_boxes(joints, 100, 200), [[20, 45, 24, 60], [30, 55, 60, 90]], atol=1e-4)


def test_scale_map_marks_covered_cells_and_the_nearest_person_wins(anny):
    # A close-up that leaves the frame at the left, and a small figure behind it.
    people = standing(anny, [[-0.3, 0.3, 1], [-0.4, 0, 5]], [[1100, 0, 400], [0, 1100, 300], [0, 0, 1]])
    faces, boxes = anny["neutral"].faces.numpy(), torch.tensor([[0, 0, 0.9, 0.9], [0, 0, 0.12, 0.16]])
    scale_map = true_scale_map(people, boxes, faces, 616, 812, 28).numpy()
    drawn = rasterise(
        project(people.vertices, people.intrinsics).numpy(), people.vertices[..., 2].numpy(), faces, 616, 812
    )
    cells = drawn.reshape(22, 28, 29, 28)
    assert scale_map[..., 0][(cells >= 0).all((1, 3))].all()
    assert not scale_map[..., 0][(cells < 0).all((1, 3))].any()  # off-screen vertices are not clamped to the border
    assert (scale_map[..., 1][((cells >= 0) & (cells < len(faces))).all((1, 3))] == 1).all()
    np.testing.assert_allclose(np.unique(scale_map[..., 1]), [0, 0.2, 1])


def test_people_out_of_frame_go_with_their_flags(anny):
    people = standing(anny, [[9, 0, 4], [0, 0, -4], [0, 0, 4]], [[150, 0, 80], [0, 150, 45], [0, 0, 1]])
    scene = Scene("", np.zeros((90, 160, 3), np.uint8), replace(people, kids=torch.tensor([False, False, True])))
    sample = Samples([scene], Framing(56, 56, 28), anny["neutral"].faces.numpy())[0]
    assert sample.scene.people.kids.tolist() == [True]
    np.testing.assert_allclose(resize(scene, 56).people.joint_pixels()[2, 0], [28, 15.5], atol=1e-3)
