"""Memorise 16 synthetic scenes, which shows that targets, losses and metrics agree. Fails above 20 mm MPJPE.

python -m benchmarks.mesh_overfit [key=value ...]
"""

import sys
import tempfile
import time

from engines import Engine, load_config

SETTINGS = [
    *("task.synthetic.train_scenes=16", "task.eval_sets=[synthetic_train]", "task.scoring.pictures=0"),
    *("train.max_steps=800", "train.batch_size=8", "train.steps_per_epoch=200", "task.loss.betas=3"),
]


def main():
    with tempfile.TemporaryDirectory() as run_dir:
        Engine(load_config("mesh/synthetic", [*SETTINGS, *sys.argv[1:]]), "train", run_dir=run_dir).train()
        metrics = Engine(None, "eval", run_dir=run_dir).eval()["synthetic_train"]
    print(f"MPJPE {metrics['mpjpe']:.1f} mm, F1 {metrics['f1']:.2f}, in {time.process_time():.0f} CPU seconds")
    return not (metrics["mpjpe"] <= 20 and metrics["f1"] == 1)


if __name__ == "__main__":
    sys.exit(main())
