"""A mesh preset on clips with 3D truth: ids, PA-MPJPE, jitter, CPU time and memory.

python -m benchmarks.mesh_video CLIPS OUTPUT_DIR [PRESET [key=value ...]]

Beside each `<name>.mp4` lies `<name>.truth.npz`, with `intrinsics` and one person's `joints_3d` (1, frames, 12, 3):
shoulders, elbows, wrists, hips, knees and ankles, left first, in camera metres. The preset is not told the intrinsics.
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np

import engines
from funcs.mesh.metrics import align_similarity, mean_distance
from models.mesh.keypoints import BODY_JOINTS, LIMBS


def jitter(joints):
    """The mean second difference about the hips, in millimetres."""
    return 1000 * np.linalg.norm(np.diff(joints - joints[:, 6:8].mean(1, keepdims=True), 2, axis=0), axis=-1).mean()


def score_clip(saved, truth, intrinsics):
    """The person's id is the one most often on them; the errors are over all of that id's frames."""
    pixels = (truth / truth[..., 2:] @ intrinsics.T)[saved["frames"], :, :2]
    misses = np.linalg.norm(saved["joints_2d"][:, BODY_JOINTS[LIMBS]] - pixels, axis=-1).mean(1)
    on_them = misses < 0.15 * np.ptp(pixels, axis=1).max(1)
    own = saved["track_ids"] == np.bincount(saved["track_ids"][on_them]).argmax()
    ours, theirs = saved["joints_3d"][own][:, BODY_JOINTS[LIMBS]], truth[saved["frames"][own]]
    return {
        "same_id": (own & on_them).sum() / len(truth),
        "pa_mpjpe": np.mean([mean_distance(align_similarity(a, b), b) for a, b in zip(ours, theirs, strict=True)]),
        "jitter": jitter(ours),
        "true_jitter": jitter(truth),
    }


def main(clips, output_dir, preset="mesh/photo", *overrides):
    predictor = engines.load(preset, overrides)
    for clip in sorted(Path(clips).glob("*.mp4")):
        start = time.process_time()
        line = predictor.predict(clip, output_dir)
        seconds, saved = time.process_time() - start, np.load(Path(output_dir, line["outputs"]["people"]))
        truth = np.load(clip.with_suffix(".truth.npz"))
        scores = score_clip(saved, truth["joints_3d"][0], truth["intrinsics"])
        scores |= {"people": len(line["people"]), "seconds_a_person_and_frame": seconds / len(saved["frames"])}
        print(clip.name, ", ".join(f"{name} {value:.3g}" for name, value in scores.items()), flush=True)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
