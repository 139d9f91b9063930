"""Write a sheet of augmented training samples, each without and with its labels."""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from data.formats.scans import Grid
from engines import Config, UserError, import_task_class, load_config
from engines.files import replacing
from funcs.slice_pictures import captioned_sheet, three_planes
from funcs.volume.task import VolumeTask

_MAX_SAMPLES = 64


def preview(config: Config, count: int, whole: bool) -> Image.Image:
    """A case as it is, then `count` samples. With `whole`, they show the whole model grid instead of one patch."""
    task = import_task_class(config.task_class)(config.task)
    if not isinstance(task, VolumeTask):
        raise UserError(f"{config.name} is not a config of the volume recipe. Try --config volume/demo.")
    rng = np.random.default_rng(config.seed)
    with tempfile.TemporaryDirectory() as run_dir:
        task.config, task.run_dir = config, Path(run_dir)
        task.prepare_data()
        task.facts = task.derive_facts()
        sets = list(task.training_sets().values())
        placed, source = sets[0].prepared(0)
        panels = _panels("as it is", source.image, source.classes, placed.grid)
        for number in range(count):
            dataset = sets[number % len(sets)]
            index = int(rng.integers(len(dataset)))
            placed, source = dataset.prepared(index)
            augment = replace(dataset.augmenter, patch=placed.grid.shape) if whole else dataset.augmenter
            panels += _panels(dataset.cases[index].name, *augment(source, rng), placed.grid)
    return captioned_sheet(panels, columns=4)


def _panels(caption: str, image: Tensor, target: Tensor, model_grid: Grid) -> list[tuple[str, Image.Image]]:
    grid, grey = Grid(tuple(image.shape[1:]), model_grid.affine), image[0].numpy()
    centre: Sequence[float] = [side // 2 for side in grid.shape]
    if target.is_floating_point():
        answer = three_planes(target[0].numpy(), grid, size=128)
    else:
        answer = three_planes(grey, grid, target.numpy(), centre, 128, (0, 1))
    return [(caption, three_planes(grey, grid, None, centre, 128, (0, 1))), ("", answer)]


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="stepkeel volume preview", description=__doc__)
    parser.add_argument("--config", default="volume/demo", help="a preset or YAML file")
    parser.add_argument("--output", type=Path, default=Path("preview.png"))
    parser.add_argument("--count", type=int, default=11, help=f"samples, up to {_MAX_SAMPLES}")
    parser.add_argument("--whole", action="store_true", help="show whole volumes, even if training uses patches")
    parser.add_argument("--overwrite", action="store_true", help="replace the output even if Stepkeel did not write it")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args(words)
    if not 1 <= arguments.count <= _MAX_SAMPLES:
        raise UserError(f"--count is {arguments.count}; set it between 1 and {_MAX_SAMPLES}.")
    if arguments.output.suffix.lower() not in (".png", ".jpg"):
        raise UserError(f"--output is {arguments.output}; name a .png or .jpg file.")
    with replacing(arguments.output, arguments.overwrite) as temporary:
        preview(load_config(arguments.config, arguments.overrides), arguments.count, arguments.whole).save(temporary)
    print(f"Wrote {arguments.output}")
