"""A photo preset on COCO keypoint files: PCK, OKS AP, ghosts, CPU time and memory.

python -m benchmarks.mesh_photo OUTPUT_DIR FILE.json[:START:STEP] ... [--config PRESET] [key=value ...]

`:1:2` takes the odd photos in order of name, which played no part in choosing the settings. Times include reading the
photo and writing every output.
"""

import resource
import time
from pathlib import Path

import numpy as np

import engines
from data.mesh.coco import CocoKeypoints
from funcs.mesh.keypoint_scores import FEWEST_KEYPOINTS, average_precisions, correct_joints
from models.mesh.keypoints import BODY_JOINTS, COCO_KEYPOINTS


def score(predictor, photos, indices, output_dir):
    counts, ghosts, seconds, entries = np.zeros((2, 2)), [], [], []
    for index in indices:
        start, people = time.process_time(), photos[index].people
        line = predictor.predict(photos.folder / photos.sample_name(index), output_dir)
        seconds += [time.process_time() - start] * (len(line["people"]) + len(line["bodiless_boxes"]) <= 5)
        saved = np.load(Path(output_dir, line["outputs"]["people"]))
        pixels = saved["joints_2d"][:, BODY_JOINTS[:COCO_KEYPOINTS]]
        counted = [one for one in people if one["num_keypoints"] >= FEWEST_KEYPOINTS and not one["iscrowd"]]
        counts += [
            [part.sum() for part in correct_joints(kept, counted)] for kept in (pixels, pixels[~saved["unsure"]])
        ]
        ghosts += [] if people else [len(pixels)]
        found = [
            {
                "keypoints": np.c_[points, np.ones(len(points))].ravel(),
                "score": sure,
                "area": np.ptp(points, axis=0).prod(),
            }
            for points, sure in zip(pixels, saved["confidences"], strict=True)
        ]
        entries.append({"truth": people, "found": found})
    return (
        f"{len(indices)} photos, {counts[0, 1]:.0f} joints: PCK {counts[0, 0] / counts[0, 1]:.3f} "
        f"({counts[1, 0] / counts[1, 1]:.3f} without the unsure), OKS AP {average_precisions(entries)['oks_ap']:.3f}, "
        f"{sum(ghosts)} ghosts in {len(ghosts)} empty photos; CPU seconds for up to five people: "
        f"median {np.median(seconds):.2f}, most {max(seconds):.2f}"
    )


def main():
    parser = engines.Parser("mesh_photo", __doc__)
    parser.add_argument("output_dir")
    parser.add_argument("words", nargs="+")
    parser.add_argument("--config", default="mesh/photo")
    options = parser.parse()
    predictor = engines.load(options.config, [word for word in options.words if "=" in word])
    for word in (word for word in options.words if "=" not in word):
        path, _, part = word.partition(".json:")
        photos, (start, step) = (
            CocoKeypoints(Path(f"{path}.json" if part else path)),
            map(int, (part or "0:1").split(":")),
        )
        print(word, score(predictor, photos, range(start, len(photos), step), options.output_dir), flush=True)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
