"""Record what a release stores, for the tests beside this file. A release's record is never rewritten.

From a checkout of the release:  PYTHONPATH=. python PATH/TO/record.py PATH/TO/tests/compatibility/<commit>
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import engines

STORED_STEP = 4
SMALLER = {
    "lidar/smoke": ["optimizer.name=sgd", "optimizer.momentum=0"],  # Adam's moments would triple its size
    "fusion/smoke": ["task.demo.points=400"],  # all are kept: which ones a sample keeps depends on the processor
}


def numbers(values, prefix=""):
    """Every number in nested results but the timings, by its path."""
    if isinstance(values, dict | list):
        items = values.items() if isinstance(values, dict) else enumerate(values)
        kept = [(key, item) for key, item in items if "second" not in str(key)]
        return {path: n for key, item in kept for path, n in numbers(item, f"{prefix}/{key}").items()}
    return {prefix: values} if isinstance(values, int | float) else {}


def scores(results):
    return numbers(
        {name: {k: v for k, v in found.items() if isinstance(v, int | float)} for name, found in results.items()}
    )


def observe(run_dir, config=None):
    """Resume a run that stands at `STORED_STEP`, and use both its checkpoints."""
    stored = next((run_dir / "ckpts").iterdir())
    result = engines.Engine(config, run_dir=run_dir, overrides=["checkpoint.keep=9"]).train()
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    seen = {"losses": numbers({line["step"]: line["loss"] for line in lines if "loss" in line})}
    for name, checkpoint in {"stored": stored, "resumed": result.checkpoint}.items():
        seen[name] = scores(engines.Engine(config, "eval", run_dir=run_dir, checkpoint=checkpoint).eval())
    first = engines.Engine(config, "infer", run_dir=run_dir, checkpoint=stored).infer(run_dir / "samples")[0]
    seen["prediction"] = numbers(json.loads(json.dumps(first)))
    return seen


def record_run(preset, folder):
    with tempfile.TemporaryDirectory() as scratch:
        whole, cut = Path(scratch, "whole"), Path(scratch, "cut")
        overrides = [f"checkpoint.every_steps={STORED_STEP}", "log.every_steps=1", *SMALLER.get(preset, [])]
        engines.Engine(preset, run_dir=whole, overrides=overrides).train()
        archive = folder / f"{preset.replace('/', '_')}.tar.xz"
        with tarfile.open(archive, "w:xz") as tar:
            for path in [*whole.glob(f"ckpts/*_step_{STORED_STEP}"), whole / "config.yaml"]:
                tar.add(path, path.relative_to(whole))
            tar.add(whole / "logs", "logs", recursive=False)
            tar.addfile(tarfile.TarInfo("logs/events.jsonl"))
        with tarfile.open(archive) as tar:
            tar.extractall(cut, filter="data")
        seen = observe(cut)
        return seen | {"prediction": dict(list(seen["prediction"].items())[:40])}


def main(folder):
    folder, configs = Path(folder), Path(engines.__file__).parent.parent / "configs"
    folder.mkdir(parents=True)
    presets = sorted(f"{path.parent.name}/smoke" for path in configs.glob("*/smoke.yaml"))
    runs = {preset: record_run(preset, folder) for preset in presets}
    (folder / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
