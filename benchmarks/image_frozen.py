"""`image/frozen` with an empty cache, beside the script that a user would write: features and a logistic regression.

python -m benchmarks.image_frozen GROCERY10_FOLDER

Each is a process of its own on one thread, so start-up counts. The model must have been downloaded before.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def baseline(root):
    import torch
    from PIL import Image
    from sklearn.linear_model import LogisticRegression
    from transformers import AutoModel, BitImageProcessorPil

    name, size = "facebook/dinov2-small", {"size": {"shortest_edge": 140}, "crop_size": {"height": 140, "width": 140}}
    model, processor = AutoModel.from_pretrained(name), BitImageProcessorPil.from_pretrained(name, **size)

    @torch.no_grad()
    def read(split):
        paths, features = sorted(Path(root, split).glob("*/*.jpg")), []
        for start in range(0, len(paths), 16):
            tokens = model(**processor([*map(Image.open, paths[start : start + 16])], return_tensors="pt"))[0]
            features.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))
        return torch.cat(features).numpy(), [path.parent.name for path in paths]

    print(LogisticRegression(max_iter=1000).fit(*read("train")).score(*read("val")))


def timed(*arguments):
    """What the process printed, and its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], env=environment, check=True, stdout=subprocess.PIPE
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return printed.stdout, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(root):
    printed, plain = timed("benchmarks.image_frozen", root, "baseline")
    print(f"Features and a logistic regression: accuracy {float(printed):.3f} in {plain:.0f} CPU s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for label in ("empty", "full"):
            run_dir, keys = Path(folder, label), [f"task.root={root}", f"task.cache_dir={folder}/cache"]
            _, ours = timed("engines.main", "--mode", "train", "--config", "image/frozen", "--run_dir", run_dir, *keys)
            accuracy = json.loads(next(run_dir.rglob("metrics.json")).read_text())["accuracy"]
            print(
                f"image/frozen, {label} cache: accuracy {accuracy:.3f} in {ours:.0f} CPU s, {ours / plain:.2f}×",
                flush=True,
            )


if __name__ == "__main__":
    (baseline if sys.argv[2:] == ["baseline"] else main)(sys.argv[1])
