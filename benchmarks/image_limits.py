"""The classifier at its stated limits, through the command line and under a 3 GiB cap on the address space (Linux).

python -m benchmarks.image_limits [CLASSES]

`image/folder` trains two steps at 16 px and is evaluated on one image of each class. It then infers on a 169-megapixel
RGBA PNG.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

CAP = 3 * 2**30


def measure(label, *arguments):
    command = [sys.executable, "-m", "engines.main", *map(str, arguments)]
    process = subprocess.Popen(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)))
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label}: failed")
    print(
        f"{label}: {usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss / 2**10:.0f} MiB resident", flush=True
    )


def main(classes="21000"):
    with tempfile.TemporaryDirectory() as folder:
        root, run_dir, large = (Path(folder, name) for name in ("photos", "run", "large.png"))
        for number in range(int(classes)):
            (root / str(number)).mkdir(parents=True)
            Image.new("RGB", (8, 8), number).save(root / f"{number}/a.png")
            Image.new("RGB", (8, 9), number).save(root / f"{number}/b.png")
        settings = [f"task.root={root}", "task.image_size=16", "train.max_steps=2"]
        measure(f"{classes} classes", "--mode", "train", "--config", "image/folder", "--run_dir", run_dir, *settings)
        print(f"One evaluation on disk: {next(run_dir.rglob('metrics.json')).stat().st_size / 1e6:.1f} MB")
        Image.new("RGBA", (13000, 13000), (200, 30, 30, 128)).save(large, compress_level=1)
        measure("169 megapixels", "--mode", "infer", "--run_dir", run_dir, "--input_dir", large)


if __name__ == "__main__":
    main(*sys.argv[1:])
