"""Videos: reading them, following people, smoothing, and the animation files."""

import struct
from fractions import Fraction

import av
import numpy as np
import pygltflib
import pytest
import torch
from PIL import Image, ImageDraw
from roma import rotvec_to_rotmat
from scipy.spatial.transform import Rotation

from data.mesh.bvh import read_bvh
from data.mesh.coco import CocoKeypoints
from data.mesh.synthetic import PoseSampler
from data.mesh.video import Frame, Video
from engines import InferInput, Outputs
from engines.errors import InputError
from funcs.mesh.settings import Inference
from funcs.mesh.video.inference import infer_video
from funcs.mesh.video.smoothing import smooth
from funcs.mesh.video.tracking import Sighting, Tracker
from funcs.mesh.video.watching import watch
from models.mesh.body import BONE_NAMES
from models.mesh.camera import project
from models.mesh.fit import Placed
from models.mesh.keypoints import BODY_JOINTS, MIRRORED, Keypoints

SIZE = (160, 96)
CAMERA = np.array([[138.6, 0, 80], [0, 138.6, 48], [0, 0, 1]], np.float32)
EVEN = [n / 25 for n in range(30)]


def write_video(path, times, codec="libx264", rotation=0, options=None):
    """Frame n has the grey level 8n, and a white corner at its top left."""
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, 25)
        stream.width, stream.height, stream.codec_context.time_base = *SIZE, Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, time in enumerate(times):
            pixels = np.full((*SIZE[::-1], 3), 8 * number, np.uint8)
            pixels[:16, :16] = 255
            pixels[-16:] = np.random.default_rng(number).integers(0, 256, (16, SIZE[0], 1))
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.MOV", "a.mkv", "a.webm"])
def test_uneven_frames_keep_their_times_and_numbers(tmp_path, name):
    times = np.cumsum([0, *[0.02, 0.06, 0.04] * 4])
    path = write_video(tmp_path / name, times, "libvpx" if "webm" in name else "libx264")
    video = Video(path, stride=2, start=0.1, end=0.4)
    frames = list(video.frames())
    assert [frame.number for frame in frames] == [3, 5, 7, 9] and video.damage is None
    assert [frame.time for frame in frames] == pytest.approx(times[3:10:2], abs=1e-3)
    assert [frame.image.getpixel((80, 48))[0] for frame in frames] == pytest.approx([24, 40, 56, 72], abs=3)
    with pytest.raises(InputError, match="no frame between"):
        list(Video(path, start=9).frames())


@pytest.mark.parametrize(("rotation", "corner"), [(-90, (44, 3)), (90, (3, 76)), (180, (76, 44))])
def test_a_phone_video_is_turned_upright(tmp_path, rotation, corner):
    video = Video(write_video(tmp_path / "a.mp4", EVEN[:2], rotation=rotation))
    image = next(video.frames(80)).image
    assert video.size == (SIZE if rotation == 180 else SIZE[::-1]) and max(image.size) == 80
    assert image.getpixel(corner)[0] > 230


@pytest.mark.parametrize(
    ("axes", "corner"),
    [((-1, 0, 0, 1), (1, 0)), ((1, 0, 0, -1), (0, 1)), ((0, 1, 1, 0), (0, 0)), ((0, -1, -1, 0), (1, 1))],
)
def test_a_mirrored_video_is_shown_as_its_matrix_says(tmp_path, axes, corner):
    contents = bytearray(write_video(tmp_path / "a.mp4", EVEN[:2]).read_bytes())
    a, b, c, d = (value << 16 for value in axes)
    struct.pack_into(">5i", contents, contents.index(b"tkhd") + 44, a, b, 0, c, d)
    (tmp_path / "a.mp4").write_bytes(contents)
    image = next(Video(tmp_path / "a.mp4").frames()).image
    assert image.size == (SIZE if a else SIZE[::-1])
    patch = np.asarray(image)[:: 1 - 2 * corner[1], :: 1 - 2 * corner[0]][:12, :12]
    assert patch.min() > 230


def hdr_signal(colour, transfer):
    """An ordinary colour as BT.2408 maps it into HDR, with white at 203 cd/m²."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = 203 * to_bt2020 @ (np.array(colour) / 255) ** 2.4
    if transfer == "pq":
        power = (light / 1e4) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    scene = light / 1000 * (light @ [0.2627, 0.678, 0.0593] / 1000) ** (-0.2 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991)


@pytest.mark.parametrize(("transfer", "number", "white"), [("pq", 16, 0.58), ("hlg", 18, 0.75)])
def test_hdr_is_read_as_the_ordinary_picture_that_it_holds(tmp_path, transfer, number, white):
    assert hdr_signal((255, 255, 255), transfer) == pytest.approx([white] * 3, abs=0.005)  # the standard's own levels
    colours = [(200, 150, 120), (60, 110, 190), (40, 40, 40), (90, 160, 70)]
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=16, height=16, pix_fmt="yuv444p10le")
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc, context.color_range = 9, 9, number, 1
        for red, green, blue in (hdr_signal(colour, transfer) for colour in colours):
            luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
            levels = (64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746)
            frame = av.VideoFrame(16, 16, "yuv444p10le")
            for plane, level in zip(frame.planes, levels, strict=True):
                plane.update(np.full(plane.buffer_size // 2, round(level), "<u2"))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    read = [frame.image.getpixel((8, 8)) for frame in Video(tmp_path / "a.mkv").frames()]
    np.testing.assert_allclose(read, colours, atol=6)


@pytest.mark.parametrize(
    ("module", "limit", "read"),
    [("video", "MAX_FRAME_PIXELS", Video), ("bvh", "MAX_BYTES", read_bvh), ("coco", "MAX_BYTES", CocoKeypoints)],
)
def test_a_file_past_its_limit_is_refused_unread(tmp_path, monkeypatch, module, limit, read):
    monkeypatch.setattr(f"data.mesh.{module}.{limit}", 100)
    with pytest.raises(InputError, match=r"a\.mp4 has .* the limit is"):
        read(write_video(tmp_path / "a.mp4", EVEN[:1]))


@pytest.mark.parametrize(("name", "options"), [("a.mkv", {}), ("a.mp4", {"movflags": "faststart"})])
def test_a_cut_off_file_gives_what_it_has(tmp_path, anny, name, options):
    path = write_video(tmp_path / name, EVEN, options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    outputs = Outputs(tmp_path, InferInput(name, path))
    line = infer_video(Video(path), Walkers(anny["neutral"], people=0), anny["neutral"], Inference(), outputs)
    assert 5 < line["frames"] < 25 and line["people"] == [] and "cut off" in outputs.warnings[0]
    assert np.load(tmp_path / outputs.files["people"])["joints_3d"].shape == (0, 45, 3)


def test_what_is_no_video_is_named(tmp_path):
    (tmp_path / "a.mp4").write_text("notes")
    with pytest.raises(InputError, match=r"a\.mp4 is not a readable video"):
        Video(tmp_path / "a.mp4")


class Walkers:
    """A route that knows the truth: two people cross, and the farther one is hidden while they do."""

    long_side, mixes_sides = 160, False

    def __init__(self, body, people=2):
        self.body, self.people = body, people
        self.poses = PoseSampler(body.rest_joints.numpy()).at(np.random.default_rng(0).uniform(0.4, 0.6, (2, 24, 3)))

    def truth(self, person, time):
        pose = torch.tensor(self.poses[person], dtype=torch.float32)
        pose[4, 0] += 0.5 * time
        place = [(1, -1)[person] * (2 * time - 1.2), 0, 4 + 0.3 * person]
        return Placed(rotvec_to_rotmat(pose)[None], torch.full((1, 10), 0.3 * person), torch.tensor([place]).float())

    def sight(self, frame, tracker, intrinsics):
        sightings = []
        for person in range(self.people):
            if not (person and 0.45 < frame.time < 0.75):
                placed = self.truth(person, frame.time)
                points = self.body.joints(placed.rotations, placed.shapes)[0, BODY_JOINTS] + placed.translations
                seen = Keypoints(project(points, torch.tensor(intrinsics)).numpy(), np.ones(23), 0.9)
                ImageDraw.Draw(frame.image).rectangle(seen.box.tolist(), ("red", "blue")[person])
                sightings.append(Sighting(seen, 0.9, placed))
        return sightings[:: 1 if frame.number % 2 == 0 else -1]

    def bodies(self, sightings, intrinsics):
        return Placed.join([sighting.body for sighting in sightings])


@pytest.fixture(scope="module")
def crossing(tmp_path_factory, anny):
    folder, body = tmp_path_factory.mktemp("crossing"), anny["neutral"]
    outputs = Outputs(folder, InferInput("a.mp4", write_video(folder / "a.mp4", np.delete(EVEN, [3, 4, 22]))))
    line = infer_video(Video(outputs.item.path), Walkers(body), body, Inference(), outputs)
    files = {kind: folder / name for kind, name in outputs.files.items()}
    return line, dict(np.load(files["people"])), files


def test_people_keep_their_ids_through_a_crossing(crossing, anny):
    line, saved, files = crossing
    assert [person["frames"] for person in line["people"]] == [[0, 26]] * 2
    assert {len(column) for name, column in saved.items() if name != "intrinsics"} == {54}
    walkers, rows = Walkers(anny["neutral"]), zip(saved["track_ids"], saved["times"], strict=True)
    truth = Placed.join([walkers.truth(*row) for row in rows])
    true_joints = anny["neutral"].joints(truth.rotations, truth.shapes) + truth.translations[:, None]
    assert np.abs(saved["joints_2d"] - project(true_joints, torch.tensor(CAMERA)).numpy()).mean() < 0.5
    hidden = (saved["track_ids"] == 1) & (abs(saved["times"] - 0.6) < 0.15)
    assert hidden.any() and (saved["unsure"] == hidden).all() and not saved["joint_confidences"][hidden].any()
    assert [frame.time for frame in Video(files["overlay"]).frames()] == pytest.approx(saved["times"][::2], abs=1e-3)


def test_someone_who_stays_away_gets_a_new_id(anny):
    frames = (Frame(number, time, Image.new("RGB", SIZE)) for number, time in enumerate(EVEN))
    assert len(watch(frames, Walkers(anny["neutral"]), CAMERA, 0.1).tracks) == 3


@pytest.mark.parametrize("mishap", ["sides mixed up", "lights on"])
def test_a_mishap_starts_no_second_track(anny, mishap):
    tracker, walkers = Tracker(patience=1), Walkers(anny["neutral"], people=1)
    for number, time in enumerate(EVEN):
        (sighting,) = walkers.sight(Frame(number, 0.6, Image.new("RGB", SIZE)), tracker, CAMERA)
        sighting.time, sighting.colours[:] = time, 200 if mishap == "lights on" and number > 9 else 30
        sighting.keypoints.pixels[1::2, 0] += 0.3 * sighting.keypoints.size  # a wide stance
        if mishap == "sides mixed up" and number > 9:
            sighting.keypoints.pixels = sighting.keypoints.pixels[MIRRORED]
        tracker.update([sighting], time)
    assert len(tracker.tracks) == 1


def skinned(gltf, node, frame):
    """By the glTF specification's formula, on what pygltflib reads."""

    def array(number):
        accessor = gltf.accessors[number]
        width = {"SCALAR": 1, "VEC3": 3, "VEC4": 4, "MAT4": 16}[accessor.type]
        dtype = {5121: "u1", 5126: "<f4"}[accessor.componentType]
        offset = gltf.bufferViews[accessor.bufferView].byteOffset
        return np.frombuffer(gltf.binary_blob(), dtype, accessor.count * width, offset).reshape(-1, width)

    animation = gltf.animations[0]
    keys = {(c.target.node, c.target.path): array(animation.samplers[c.sampler].output) for c in animation.channels}
    parents = {child: number for number, parent in enumerate(gltf.nodes) for child in parent.children}

    def world(number):
        local = np.eye(4)
        if (number, "rotation") in keys:
            local[:3, :3] = Rotation.from_quat(keys[number, "rotation"][frame]).as_matrix()
        moves = (number, "translation") in keys
        local[:3, 3] = keys[number, "translation"][frame] if moves else gltf.nodes[number].translation or 0
        return world(parents[number]) @ local if number in parents else local

    skin, attributes = gltf.skins[node.skin], vars(gltf.meshes[node.mesh].primitives[0].attributes)
    bones = np.array([world(joint) for joint in skin.joints]) @ array(skin.inverseBindMatrices).reshape(-1, 4, 4).mT
    sets = [name[-1] for name, number in attributes.items() if name.startswith("JOINTS") and number is not None]
    blend = sum(
        np.einsum("vk,vkij->vij", array(attributes[f"WEIGHTS_{n}"]), bones[array(attributes[f"JOINTS_{n}"])])
        for n in sets
    )
    return np.einsum("vij,vj->vi", blend[:, :3, :3], array(attributes["POSITION"])) + blend[:, :3, 3]


def test_the_animation_skins_to_the_bodys_vertices(crossing, anny):
    _, saved, files = crossing
    assert struct.unpack("<4sII", files["animation"].read_bytes()[:12])[2] == files["animation"].stat().st_size
    gltf = pygltflib.GLTF2().load(files["animation"])
    nodes = [node for node in gltf.nodes if node.skin is not None]
    assert [node.name for node in nodes] == ["person_0", "person_1"]
    for row in (0, 25, 53):
        poses, shapes, translations = (torch.tensor(saved[key][[row]]) for key in ("poses", "shapes", "translations"))
        vertices = anny["neutral"](rotvec_to_rotmat(poses.view(1, 24, 3)), shapes)[0][0] + translations
        turn, place = saved["camera_to_world"][row, :3, :3], saved["camera_to_world"][row, :3, 3]
        np.testing.assert_allclose(
            skinned(gltf, nodes[row % 2], row // 2), vertices.numpy() @ turn.T + place, atol=1e-4
        )


def test_the_animations_camera_puts_the_joints_on_their_pixels(crossing):
    _, saved, files = crossing
    gltf = pygltflib.GLTF2().load(files["animation"])
    (node,) = (node for node in gltf.nodes if node.camera is not None)
    lens = gltf.cameras[node.camera].perspective
    x, y, z = Rotation.from_quat(node.rotation).inv().apply(saved["joints_world"][0] - node.translation).T
    device = np.stack([x / lens.aspectRatio, -y], 1) / (-z * np.tan(lens.yfov / 2))[:, None]
    np.testing.assert_allclose((device + 1) / 2 * SIZE, saved["joints_2d"][0], atol=0.01)


def test_bvh_has_the_joints_on_an_even_clock(crossing):
    _, saved, files = crossing
    motion, own = read_bvh(files["bvh_1"]), saved["track_ids"] == 1
    joints = motion.positions[:, [motion.names.index(name) for name in BONE_NAMES]] * 0.01
    assert len(joints) == 30
    np.testing.assert_allclose(
        joints[np.rint(25 * saved["times"][own]).astype(int)], saved["joints_world"][own, :24], atol=1e-4
    )


@pytest.mark.parametrize("rate", [30, 120])
def test_smoothing_halves_its_frequency_at_any_frame_rate(rate):
    times = np.arange(8 * rate) / rate
    waves = np.sin(2 * np.pi * times[:, None] * [0.5, 3, 12])
    kept = smooth(times, waves, np.ones(len(times)), 3)[rate:-rate].std(0) / waves[rate:-rate].std(0)
    assert kept == pytest.approx([1, 0.5, 0], abs=0.03)
