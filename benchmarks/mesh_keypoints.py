"""mesh/demo's network memorises eight real photos from their COCO keypoints alone. Fails under PCK 0.5.

python -m benchmarks.mesh_keypoints FILE.json [FIRST] [key=value ...]

The photos are the eight from number FIRST (0) among those with a person who has eight or more keypoints.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from data.mesh.coco import CocoKeypoints
from engines import Engine
from funcs.mesh.keypoint_scores import FEWEST_KEYPOINTS

SETTINGS = [
    *("task.train_sets=[eight]", "task.eval_sets=[eight]", "task.scoring.pictures=0"),
    *("train.max_steps=1500", "train.steps_per_epoch=500", "train.batch_size=8", "train.num_workers=0"),
]


def write_eight(source, first, folder):
    photos, contents = CocoKeypoints(source), json.loads(source.read_text())
    clear = {
        key for key, people in photos.people.items() if any(p["num_keypoints"] >= FEWEST_KEYPOINTS for p in people)
    }
    contents["images"] = [image for image in photos.images if image["id"] in clear][first : first + 8]
    ids = {image["id"] for image in contents["images"]}
    contents["annotations"] = [one for one in contents["annotations"] if one["image_id"] in ids]
    for image in contents["images"]:
        (folder / image["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photos.folder / image["file_name"], folder / image["file_name"])
    (folder / "eight.json").write_text(json.dumps(contents))


def main(source, first="0", *overrides):
    with tempfile.TemporaryDirectory() as scratch:
        write_eight(Path(source), int(first), Path(scratch))
        Engine("mesh/demo", run_dir=f"{scratch}/run", overrides=[*SETTINGS, f"task.root={scratch}", *overrides]).train()
        scores = Engine(None, "eval", run_dir=f"{scratch}/run").eval()["eight"]
    print(f"{scores['people']} people: PCK {scores['pck']:.3f}, in {time.process_time():.0f} CPU seconds")
    return not scores["pck"] >= 0.5


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
