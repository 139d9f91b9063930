"""The clip fit and the world frame, on made-up motion whose truth is exact, seen with a keypoint model's noise."""

import numpy as np
import pytest
import torch
from PIL import Image
from roma import rotvec_to_rotmat
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial.transform import Rotation

from benchmarks.mesh_video import degrees_between, knee_angles, path_lengths
from funcs.mesh.lifter.lifting import lift_and_fit, load_lifter
from funcs.mesh.settings import Inference
from funcs.mesh.video.edges import find_edges
from funcs.mesh.video.ground import find_up
from funcs.mesh.video.optical_flow import CameraTracker, earlier_feet
from funcs.mesh.video.sides import true_sides
from funcs.mesh.video.tracking import Sighting
from funcs.mesh.video.watching import Footage
from funcs.mesh.video.world import fit_motions
from models.mesh import clip_fit
from models.mesh.fit import Fitter
from models.mesh.keypoints import BODY_JOINTS, FEET, LIMBS, MIRRORED, Keypoints

CAMERA = np.array([[700.0, 0, 400], [0, 700, 400], [0, 0, 1]])
RATE = 20


def posed_by_feet(body, pelvis, ankles, heading):
    """World joints (T, 45, 3), with each leg bent by the law of cosines. Places are forward and up, and feet flat."""
    rest = body.rest_joints.numpy()[:, 2] + 1j * body.rest_joints.numpy()[:, 1]
    thigh, shin, poses = rest[4] - rest[1], rest[7] - rest[4], np.zeros((len(pelvis), 24, 3))
    for side in (0, 1):
        reach = ankles[:, side] - pelvis - rest[1]
        spread = np.arccos((abs(thigh) ** 2 + abs(reach) ** 2 - abs(shin) ** 2) / (2 * abs(thigh) * abs(reach)))
        knee = reach / abs(reach) * abs(thigh) * np.exp(1j * spread)
        upper, lower = -np.angle(knee / thigh), -np.angle((reach - knee) / shin)
        poses[:, [1 + side, 4 + side, 7 + side], 0] = np.stack([upper, lower - upper, -lower], 1)
    joints = body.joints(rotvec_to_rotmat(torch.tensor(poses).float()), torch.zeros(len(poses), 10)).numpy()
    joints = joints + np.stack([0 * pelvis.real, pelvis.imag, pelvis.real], 1)[:, None]
    return joints @ Rotation.from_euler("y", heading, degrees=True).as_matrix().T


def walk(body, rise, heading=70):
    """Five steps of 0.6 s; returns the joints, and (T, 2) whether each foot is down."""
    steps, step = np.arange(3 * RATE) / RATE / 0.6, 0.3 + 1j * rise
    phases = np.stack([steps, steps + 1], 1) / 2
    swing = ((phases % 1) / 0.4).clip(0, 1)
    ankles = (2 * (phases // 1 + (1 - np.cos(np.pi * swing)) / 2) - [0, 1]) * step + 0.12j * np.sin(np.pi * swing)
    pelvis = (steps + 0.6) * step + 1j * (0.9 - 0.9 * rise)
    return posed_by_feet(body, pelvis - 0.8, ankles + 0.076j - 0.8, heading), swing == 1


def jump(body):
    times = np.arange(2 * RATE) / RATE
    flight = (0.35 - 4.9 * (times - 1) ** 2).clip(0)
    crouch = 0.15 * np.exp(-(((np.abs(times - 1) - 0.4) / 0.12) ** 2))
    return posed_by_feet(body, 1j * (0.92 + flight - crouch), 1j * (0.076 + flight[:, None].repeat(2, 1)), 30), flight


class Lifting:
    mixes_sides = True

    def __init__(self, body):
        self.parts = load_lifter(None), Fitter(body)

    def bodies(self, sightings, intrinsics):
        people = [one.keypoints for one in sightings]
        return lift_and_fit(*self.parts, people, intrinsics, torch.zeros(len(people), 10))


def fitted(body, *people, pan=0, bottom=np.inf, height=None):
    """From a camera 2.2 m up that looks 20° down, is rolled by 6° and turns by `pan` degrees a second."""
    rng, times = np.random.default_rng(0), np.arange(len(people[0])) / RATE
    angles = np.stack([pan * (times - 1), 0 * times + 160, 0 * times + 6], 1)
    turns, tracks = Rotation.from_euler("YXZ", angles, degrees=True).as_matrix(), []
    for joints in people:
        points = (joints[:, BODY_JOINTS] - (0, 2.2, 4)) @ turns
        pixels = (points / points[..., 2:] @ CAMERA.T)[..., :2]
        depths = (points[:, LIMBS] - points[:, 11:13].mean(1, keepdims=True))[..., 2]
        flows = np.diff(pixels, axis=0, prepend=np.nan) + rng.normal(0, 0.1, pixels.shape)
        seen = zip(pixels + rng.normal(0, 2.5, pixels.shape), 0.9 * (pixels[..., 1] < bottom), depths, strict=True)
        keypoints = [Keypoints(noisy, sure, 0.9, beyond) for noisy, sure, beyond in seen]
        tracks.append([Sighting(one, 0.9, None, n, times[n], flows=flows[n]) for n, one in enumerate(keypoints)])
    footage = Footage(np.arange(len(times)), times, CAMERA, turns[0].T @ turns, {}, [], tracks)
    with torch.no_grad():
        motions, cameras = fit_motions(footage, Lifting(body), body, Inference(height=height))
    return motions, cameras, degrees_between(cameras[:, 1, :3], turns[:, 1]).max()


@pytest.mark.parametrize(("pan", "heading"), [(0, 160), (15, 70)])
def test_a_walk_is_on_the_floor_and_its_planted_feet_stay_put(anny, pan, heading):
    truth, is_down = walk(anny["neutral"], 0, heading)
    (motion,), cameras, tilt = fitted(anny["neutral"], truth, pan=pan)
    joints = motion.joints(anny["neutral"])
    assert tilt < 5 and cameras[0, 1, 3] == pytest.approx(2.2, abs=0.3) and np.abs(joints[..., 1].min(1)).max() < 0.05
    assert (motion.contacts == is_down).mean() > 0.85
    slides = np.linalg.norm(np.diff(joints[:, 7:9], axis=0), axis=2)[is_down[1:] & is_down[:-1]]
    assert slides.sum() < 0.1
    assert np.linalg.norm(joints[-1, 0] - joints[0, 0]) == pytest.approx(1.475, rel=0.15)


def test_stairs_are_climbed(anny):
    truth, is_down = walk(anny["neutral"], 0.17)
    (motion,), _, tilt = fitted(anny["neutral"], truth)
    ankles = motion.joints(anny["neutral"])[:, 7:9, 1]
    assert tilt < 8 and (motion.contacts == is_down).mean() > 0.85
    assert np.ptp(ankles[is_down]) == pytest.approx(np.ptp(truth[:, 7:9, 1][is_down]), rel=0.2)


def test_a_jump_leaves_the_floor(anny):
    truth, flight = jump(anny["neutral"])
    (motion,), *_ = fitted(anny["neutral"], truth)
    np.testing.assert_allclose(motion.joints(anny["neutral"])[..., 1].min(1), flight, atol=0.08)
    assert not motion.contacts[flight > 0.05].any() and motion.contacts[:10].all()


def test_a_short_companion_is_sized_by_the_floor_of_someone_whose_height_is_known(anny):
    truth = jump(anny["neutral"])[0][:1].repeat(10, 0)
    motions, *_ = fitted(anny["neutral"], truth * 1.08, truth * 0.7 + (0.9, 0, 0), height=1.88)
    for motion, scale in zip(motions, (1.08, 0.7), strict=True):
        joints = motion.joints(anny["neutral"])
        assert np.abs(joints[..., 1].min(1)).max() < 0.03
        assert joints[:, 24, 1].mean() == pytest.approx(scale * truth[0, 24, 1], rel=0.07)


def test_legs_below_the_picture_stand_still(anny):
    (motion,), *_ = fitted(anny["neutral"], walk(anny["neutral"], 0, 90)[0], bottom=400)
    joints = motion.joints(anny["neutral"])
    assert not motion.seen.confidences[:, 13:21].any() and not motion.contacts.any()
    assert knee_angles(joints[:, BODY_JOINTS[LIMBS]]).max() < 20
    assert path_lengths(joints[:, 7:9] - joints[:, :1]).max() < 0.4  # the true ones travel 1.5 m


def test_windows_give_what_one_solve_does(anny, monkeypatch):
    truth = walk(anny["neutral"], 0)[0]
    whole = fitted(anny["neutral"], truth)[0][0].joints(anny["neutral"])
    monkeypatch.setattr(clip_fit, "WINDOW", 40)
    monkeypatch.setattr(clip_fit, "LOOKAHEAD", 20)
    assert np.abs(fitted(anny["neutral"], truth)[0][0].joints(anny["neutral"]) - whole).max() < 0.03


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("turning", [0, 200, 540])
def test_sides_are_restored_and_a_real_turn_is_kept(anny, seed, turning):
    """A quarter of each second is mirrored, and at each change the model is caught halfway."""
    rng, rest = np.random.default_rng(seed), jump(anny["neutral"])[0][0, BODY_JOINTS]
    times = np.arange(0, 3, 1 / rng.choice([20, 30, 60]))
    headings = rng.choice([-30, 150]) + turning * (times - 1).clip(0, 1)
    truth = (rest @ Rotation.from_euler("y", headings[:, None], degrees=True).as_matrix().mT)[..., :2] * (200, -200)
    is_mirrored = np.repeat([rng.permutation(4) < 1 for _ in range(3)], len(times) // 12 + 1)[: len(times)]
    seen, scores = np.where(is_mirrored[:, None, None], truth[:, MIRRORED], truth), np.full(len(times), 0.85)
    halfway = np.flatnonzero(np.diff(is_mirrored))
    seen[halfway], scores[halfway] = (0.55 * seen + 0.45 * seen[:, MIRRORED])[halfway], 0.65
    order = true_sides(times, seen, np.full(len(times), 330), scores)
    is_clear = (np.abs(np.cos(np.radians(headings + 30))) > 0.7) & (scores > 0.7) & (np.abs(times - 1.5) > 0.5)
    np.testing.assert_allclose(np.take_along_axis(seen, order[..., None], 1)[is_clear], truth[is_clear])


def view_of(wall, turn, size=240):
    """A wall at z = 1 that spans ±1.5, through a camera with a focal length of `size`."""
    rays = np.dstack([*(np.indices((size, size))[::-1] + 0.5 - size / 2) / size, np.ones((size, size))]) @ turn.T
    places = (rays[..., 1::-1] / rays[..., 2:] / 3 + 0.5) * len(wall)
    return map_coordinates(wall, places.transpose(2, 0, 1), order=1).astype(np.uint8)


@pytest.fixture(scope="module")
def wall():
    return (128 + 900 * gaussian_filter(np.random.default_rng(0).uniform(-1, 1, (720, 720)), 3)).clip(0, 255)


def test_the_cameras_turn_comes_from_the_background_and_a_cut_is_noticed(wall):
    turns = Rotation.from_rotvec(np.arange(14)[:, None] * [0.4, 1.5, 0.3], degrees=True)
    tracker = CameraTracker(np.array([[240, 0, 120], [0, 240, 120], [0, 0, 1]]))
    followed = Keypoints(np.linspace((60, 20), (180, 220), 23), np.ones(23), 1)
    for turn in turns.as_matrix():
        frame = view_of(wall, turn)
        frame[10:230, 50:190] = wall[:220, :140]  # someone fills over half the picture, and the camera follows them
        tracker.update(Image.fromarray(frame), [followed])
    assert np.degrees((Rotation.from_matrix(tracker.rotations) * turns.inv()).magnitude()).max() < 0.5
    tracker.update(Image.fromarray(view_of(wall.T, np.eye(3))), [])
    assert tracker.breaks == [14]


def test_a_foots_flow_is_its_patchs(wall):
    before, seen = wall[:200, :200].astype(np.uint8), Keypoints(np.linspace((50, 20), (150, 180), 23), np.ones(23), 1)
    earlier = earlier_feet(before, np.roll(before, (2, -3), (0, 1)), seen)
    np.testing.assert_allclose((seen.pixels - earlier)[FEET], np.tile([-3, 2], (2, 3, 1)), atol=0.05)


def test_upright_edges_correct_a_leaning_vote():
    turn, posts = (
        Rotation.from_euler("xz", (-20, 8), degrees=True),
        np.tile(200.0 * (np.arange(720) // 25 % 2), (720, 1)),
    )
    intrinsics, up = np.array([[480, 0, 240], [0, 480, 240], [0, 0, 1]]), turn.inv().apply([0, -1, 0])
    picture = view_of(posts + 30, turn.as_matrix(), 480)
    picture[:, :100] = picture[:, -100:] = 0  # as when a phone's video is shown on a wide screen
    edges = find_edges(Image.fromarray(picture), [], intrinsics)
    vote = Rotation.from_euler("xz", (9, -4), degrees=True).apply(up)
    assert degrees_between(find_up(vote, np.array([0.0, -1, 0]), [], [edges]), up) < 1.5
