"""Train a CPU preset of the volume recipe on real data, and score it on people it never saw.

    python -m benchmarks.volume_accuracy hippocampus DATA RUN_DIR [key=value ...]
    python -m benchmarks.volume_accuracy template DATA RUN_DIR [key=value ...]

DATA holds `hippocampus/` and `volume/`. A finished run in RUN_DIR is only scored again. Settings are chosen on the
validation set, which for the template is the first ten IXI people; `--test` also scores the test set.
"""

import argparse
import shutil
import time
from pathlib import Path

from engines import Engine, load_config


def template_data(data, run_dir):
    template, ixi = data / "volume/mni_head_2mm", data / "volume/ixi"
    names = sorted(path.name for path in (ixi / "images").glob("*.nii.gz"))
    overrides = [f"task.image={template}/t1.nii.gz", f"task.label={template}/tissue.nii.gz"]
    for split, members in (("val", names[:10]), ("test", names[10:])):
        for kind, source in (("images", "images"), ("labels", "labels_tissue")):
            folder = run_dir.with_name(f"{run_dir.name}_ixi") / f"{split}_{kind}"
            folder.mkdir(parents=True, exist_ok=True)
            for name in members:
                shutil.copyfile(ixi / source / name, folder / name)
            overrides.append(f"task.{split}_{kind}={folder}")
    # The IXI labels have no CSF, so that class's Dice is 0 there and the mean over classes says nothing.
    return [*overrides, "task.class_names=[grey, white, csf]"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=["hippocampus", "template"])
    parser.add_argument("data", type=Path)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--test", action="store_true")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_intermixed_args()
    data, run_dir = arguments.data.absolute(), arguments.run_dir.absolute()
    if arguments.figure == "template":
        preset, overrides = "volume/template", [*template_data(data, run_dir), "eval.sets=[fit]"]
    else:
        preset, overrides = "volume/decathlon", [f"task.root={data}/hippocampus"]

    started, started_cpu = time.monotonic(), time.process_time()
    Engine(load_config(preset, [*overrides, *arguments.overrides]), "train", run_dir=run_dir).train()
    print(f"Training took {time.monotonic() - started:.0f} s, and {time.process_time() - started_cpu:.0f} s of CPU.")
    Engine(None, "eval", run_dir=run_dir, overrides=[f"eval.sets=[val{', test' * arguments.test}]"]).eval()


if __name__ == "__main__":
    main()
