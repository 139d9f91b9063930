"""Label a few real photos with mesh/photo, then overfit SAT-HMR on DINOv2-small to those model labels.

python -m benchmarks.mesh_bridge PHOTOS WORK_DIR [key=value ...]
"""

import sys
import time
from pathlib import Path

from engines import Engine, load_config
from funcs.mesh.labels import export_labels

SETTINGS = [
    *(
        "task.model.input_size=168",
        "task.model.queries=6",
        "task.model.decoder_depth=2",
        "task.model.decoder_width=128",
    ),
    *("task.model.decoder_heads=4", "task.model.feedforward_width=256", "task.denoising.groups=1"),
    *("task.augment.enabled=false", "task.eval_sets=[train]", "task.loss.confs=20", "task.loss.j3ds=20"),
    *("train.max_steps=120", "train.steps_per_epoch=120", "train.batch_size=4", "train.micro_batch_size=4"),
    *("train.num_workers=0", "optimizer.lr=1e-3", "optimizer.betas=[0.9,0.95]", "schedule.name=linear"),
    "schedule.warmup_steps=10",
]


def main(photos, work_dir, *overrides):
    work = Path(work_dir)
    Engine("mesh/photo", "infer", input_dir=photos, output_dir=work / "results", run_dir=work).infer()
    export_labels(Path(photos), work / "results", work / "train.jsonl")
    start, config = time.process_time(), load_config("mesh/own_photos", [*SETTINGS, f"task.root={work}", *overrides])
    Engine(config, "train", run_dir=work / "run").train()
    scores = Engine(None, "eval", run_dir=work / "run").eval()["train"]
    print(
        f"{scores['people']} people: MPJPE {scores['mpjpe']:.0f} mm from their labels (the mean pose: "
        f"{scores['mpjpe_mean_pose']:.0f}), F1 {scores['f1']:.2f}, in {time.process_time() - start:.0f} CPU seconds"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
