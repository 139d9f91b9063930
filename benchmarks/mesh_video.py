"""A mesh preset on clips with 3D truth: ids, errors with and without alignment, the world frame, CPU time and memory.

python -m benchmarks.mesh_video CLIPS OUTPUT_DIR [PRESET [key=value ...]]

Beside `<name>.mp4` lies `<name>.truth.npz`, with `intrinsics` and one person's `joints_3d` (1, frames, 12, 3):
shoulders, elbows, wrists, hips, knees and ankles, left first, in camera metres. `joints_world` has them with y up. The
preset is not told the intrinsics. Of a clip with no truth, the main person's last five seconds are reported.
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import engines
from funcs.mesh.metrics import align_similarity, mean_distance
from models.mesh.keypoints import BODY_JOINTS, LIMBS


def on_hips(joints):
    return joints - joints[:, 6:8].mean(1, keepdims=True)


def jitter(joints):
    """The mean second difference about the hips, in millimetres."""
    return 1000 * np.linalg.norm(np.diff(on_hips(joints), 2, axis=0), axis=-1).mean()


def degrees_between(first, second):
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(first, second), axis=-1), (first * second).sum(-1)))


def knee_angles(joints):
    """(T, 2), from the 12 limb joints; 0 is straight."""
    return degrees_between(joints[:, 8:10] - joints[:, 6:8], joints[:, 10:] - joints[:, 8:10])


def path_lengths(points):
    return np.linalg.norm(np.diff(points, axis=0), axis=-1).sum(0)


def world_error(ours, theirs):
    """MPJPE over the clip, after one turn about the vertical and one shift. Size, tilt and drift all count."""
    ours, theirs = (joints - joints.mean((0, 1)) for joints in (ours, theirs))
    flat = (joints.reshape(-1, 3) for joints in (theirs, ours))
    heading = Rotation.align_vectors(
        *(np.vstack([[0, 1, 0], side]) for side in flat), [np.inf, *[1] * ours[..., 0].size]
    )
    return mean_distance(ours @ heading[0].as_matrix().T, theirs)


def score_clip(saved, truth):
    """The person's id is the one most often on them; the errors are over all of that id's frames."""
    in_camera, in_world = truth["joints_3d"][0], truth["joints_world"][0]
    centred = ((joints - joints.mean((0, 1))).reshape(-1, 3) for joints in (in_camera, in_world))
    up = Rotation.align_vectors(*centred)[0].apply([0, 1, 0])
    pixels = (in_camera / in_camera[..., 2:] @ truth["intrinsics"].T)[saved["frames"], :, :2]
    misses = np.linalg.norm(saved["joints_2d"][:, BODY_JOINTS[LIMBS]] - pixels, axis=-1).mean(1)
    on_them = misses < 0.15 * np.ptp(pixels, axis=1).max(1)
    own = saved["track_ids"] == np.bincount(saved["track_ids"][on_them]).argmax()
    ours, our_world = (saved[key][own][:, BODY_JOINTS[LIMBS]] for key in ("joints_3d", "joints_world"))
    theirs, their_world = in_camera[saved["frames"][own]], in_world[saved["frames"][own]]
    planted = 10 + path_lengths(their_world[:, 10:]).argmin()
    return {
        "same_id": (own & on_them).sum() / len(np.unique(saved["frames"])),
        "pa_mpjpe": np.mean([mean_distance(align_similarity(a, b), b) for a, b in zip(ours, theirs, strict=True)]),
        "mpjpe": mean_distance(on_hips(ours), on_hips(theirs)),
        "world_mpjpe": world_error(our_world, their_world),
        "knee_error": np.abs(knee_angles(ours) - knee_angles(theirs)).mean(),
        "tilt": degrees_between(saved["camera_to_world"][own, 1, :3], up).max(),
        "off_floor": np.abs(saved["joints_world"][own, :, 1].min(1)).max(),
        "planted_path": path_lengths(our_world[:, planted]) / path_lengths(their_world[:, planted]),
        "turned_frames": (degrees_between(ours[:, 0] - ours[:, 1], theirs[:, 0] - theirs[:, 1]) > 45).sum(),
        "jitter": jitter(ours),
        "true_jitter": jitter(theirs),
    }


def score_stillness(saved):
    late = (saved["track_ids"] == np.bincount(saved["track_ids"]).argmax()) & (saved["times"] >= saved["times"][-1] - 5)
    joints = saved["joints_world"][late][:, BODY_JOINTS[LIMBS]]
    return {"ankle_path": path_lengths(joints[:, 10:]).max(), "most_knee": knee_angles(joints).max()}


def main(clips, output_dir, preset="mesh/photo", *overrides):
    predictor = engines.load(preset, overrides)
    for clip in sorted(Path(clips).glob("*.mp4")):
        start = time.process_time()
        line = predictor.predict(clip, output_dir)
        seconds, saved = time.process_time() - start, np.load(Path(output_dir, line["outputs"]["people"]))
        truth = clip.with_suffix(".truth.npz")
        scores = score_clip(saved, np.load(truth)) if truth.exists() else score_stillness(saved)
        scores |= {"people": len(line["people"]), "seconds_a_person_and_frame": seconds / len(saved["frames"])}
        print(clip.name, ", ".join(f"{name} {value:.3g}" for name, value in scores.items()), flush=True)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
