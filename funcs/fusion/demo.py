"""The synthetic benchmark: render villages, train a 2D network on some, and let it score the others."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path

import numpy as np

from data.fusion.synthetic_files import write_village
from engines import Engine, Task, load_config
from funcs.fusion.segmenter import TrainedSegmenter
from funcs.fusion.settings import DemoSettings

logger = logging.getLogger("stepkeel.fusion")

_SAMPLE_SCENES = 3


def demo_scenes(run_dir: Path) -> Path:
    return run_dir / "demo" / "scenes"


def build_demo(task: Task, settings: DemoSettings) -> None:
    """Fills `demo_scenes` and `<run_dir>/samples/`, unless these settings have done so."""
    seed, stamp = task.config.seed, task.run_dir / "demo" / "rendered.json"
    recipe = json.dumps(dataclasses.asdict(settings) | {"seed": seed})
    if stamp.with_name("scored").exists() and stamp.exists() and stamp.read_text() == recipe:
        return
    with task.replacing("demo") as folder, task.replacing("samples", shared=True) as samples:
        stamp.with_name("scored").unlink(missing_ok=True)
        logger.info("Rendering synthetic scenes.")
        _render(folder / "photos", folder / "scenes", settings, seed)

        logger.info("Training the 2D network whose scores will be fused.")
        overrides = [f"task.root={folder / 'photos'}", f"seed={seed}", *settings.segmenter_overrides]
        config = load_config("fusion/demo_segmenter", overrides)
        Engine(config, "train", run_dir=folder / "segmenter", single_process=True).train()
        segmenter = TrainedSegmenter(folder / "segmenter")
        for photo in sorted(folder.glob("scenes/*/*/images/*.png")):
            (photo.parents[1] / "scores").mkdir(exist_ok=True)
            np.save(photo.parents[1] / "scores" / f"{photo.stem}.npy", segmenter(photo))
        for scene in sorted((folder / "scenes/test").iterdir())[:_SAMPLE_SCENES]:
            shutil.copytree(scene, samples / scene.name, ignore=shutil.ignore_patterns("masks"))
        (folder / stamp.name).write_text(recipe)
        (folder / "scored").touch()  # files are moved into place by name, so this follows the scenes


def _render(photos: Path, scenes: Path, settings: DemoSettings, seed: int) -> None:
    groups = [
        (photos / "train", settings.segmenter_scenes, 0),
        (photos / "val", 1, 0),
        (scenes / "train", settings.train_scenes, settings.points),
        (scenes / "val", settings.val_scenes, settings.points),
        (scenes / "test", settings.test_scenes, settings.points),
    ]
    for group, (parent, count, points) in enumerate(groups):
        for index in range(count):
            village = parent / f"{parent.name}_{index:02}"
            write_village(village, [seed % 2**32, group, index], settings.photos, points, settings.degraded)
