"""mesh/photo on two clips that are cut from one: a pan over its frozen first frame, and its main person's upper half.

python -m benchmarks.mesh_reframed CLIP.mp4 WORK_DIR

The clip needs a truth file, as for `mesh_video`. Fails if the still person moves by 0.1 m, or a knee bends by 30°.
"""

import sys
from pathlib import Path

import numpy as np

import engines
from benchmarks.mesh_video import knee_angles, path_lengths
from data.mesh.video import Video
from models.mesh.keypoints import BODY_JOINTS, LIMBS

STRIDE = 4


def main_person(predictor, images, folder):
    """The joints in the world of whoever is nearest."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        image.save(folder / f"frame_{number}.png", compress_level=1)
    (line,) = predictor.predict(folder, folder.parent / f"{folder.name}_results")
    saved = np.load(folder.parent / f"{folder.name}_results" / line["outputs"]["people"])
    return saved["joints_world"][saved["track_ids"] == saved["track_ids"][saved["joints_3d"][:, 0, 2].argmin()]]


def main(clip, work_dir):
    video, truth = Video(Path(clip), STRIDE), np.load(Path(clip).with_suffix(".truth.npz"))
    images, (width, height), focal = [frame.image for frame in video.frames()], video.size, truth["intrinsics"][0, 0]
    settings = [f"video.frame_rate={video.rate / STRIDE}", f"focal_length={focal}", "overlay=false"]
    predictor = engines.load("mesh/photo", [f"task.inference.{setting}" for setting in settings])

    lefts = np.linspace(0, width // 4, round(video.rate / STRIDE) + 1).astype(int)
    windows = [images[0].crop((left, 0, left + 3 * width // 4, height)) for left in lefts]
    pelvis = main_person(predictor, windows, Path(work_dir, "pan"))[:, 0]
    moved = np.linalg.norm(pelvis - pelvis[0], axis=1).max()
    print(f"Under a pan of {np.degrees(lefts[-1] / focal):.0f}° in a second, the pelvis moves by {moved:.3f} m")

    hips = truth["joints_3d"][0, :, 6:8].mean((0, 1))
    bottom = (truth["intrinsics"] @ hips)[1] / hips[2]
    joints = main_person(predictor, [image.crop((0, 0, width, bottom)) for image in images], Path(work_dir, "upper"))
    bend = knee_angles(joints[:, BODY_JOINTS[LIMBS]]).max()
    swing = path_lengths(joints[:, 7:9] - joints[:, :1]).max()
    print(f"Out of frame, knees bend by at most {bend:.0f}°, and an ankle travels {swing:.2f} m about the pelvis")
    return not (moved <= 0.1 and bend < 30)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
