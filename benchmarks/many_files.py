"""What knowing the data by its content costs at start-up: `python -m benchmarks.many_files [COUNT]`.

One step of `image/folder` on that many small pictures, as a command, in CPU time. The baseline is the same launch with
a digest that opens no file.
"""

import io
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

NAMES_ALONE = "import engines.files.content as content; content.file_digest = str; "
LAUNCH = "import sys, engines.main; sys.exit(engines.main.main())"


def write_pictures(root, count):
    Image.new("RGB", (16, 16)).save(picture := io.BytesIO(), "PNG")
    for number in range(count):
        (folder := root / f"class_{number % 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(picture.getvalue() + str(number).encode())  # no two alike


def seconds(program, root, run_dir):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    words = ["--mode", "train", "--config", "image/folder", "--run_dir", run_dir, f"task.root={root}"]
    words += ["train.max_steps=1", "train.num_workers=0", "eval.max_samples=8"]
    subprocess.run([sys.executable, "-c", program, *words], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(count=200_000):
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(root := Path(folder, "pictures"), int(count))
        time.sleep(2)  # files that are still being written are not cached
        baseline = seconds(NAMES_ALONE + LAUNCH, root, Path(folder, "names"))
        for label in ("start", "second launch"):
            spent = seconds(LAUNCH, root, Path(folder, "content"))
            print(
                f"{label}: {spent:.1f} s, {spent / baseline:.2f}x the {baseline:.1f} s of a start that reads no content"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
