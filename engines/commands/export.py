"""`stepkeel export`: a weights-only folder with a model card, to share or to upload to the Hub."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from engines.infer.predictor import Predictor, bind_task, run_dir_of
from engines.main import Parser
from engines.report.model_card import model_card
from engines.saving.changes import config_to_use, launch_of
from engines.saving.checkpoints import Checkpoint
from engines.saving.hugging_face import add_pretrained_files
from engines.saving.locating import read_checkpoint
from engines.saving.scoreboard import HISTORY, read_results
from engines.saving.weights import save_weights


def main(arguments: Sequence[str]) -> int:
    parser = Parser("stepkeel export", "Write a weights-only folder with a model card.")
    parser.add_argument("--run_dir", type=Path, metavar="DIR")
    parser.add_argument("--checkpoint", metavar="latest|best|PATH", help="default: best, or else latest")
    parser.add_argument("--config", metavar="FILE", help="needed for a task that is not built in")
    parser.add_argument("--output_dir", required=True, type=Path, metavar="DIR", help="a new folder")
    options = parser.parse(arguments)
    if options.run_dir is None and options.checkpoint in (None, "best", "latest"):
        parser.error("Pass --run_dir, or a checkpoint's path")

    checkpoint, predictor = read_checkpoint(options.checkpoint, options.run_dir, partial(_load, source=options.config))
    results = read_results(run_dir_of(checkpoint, predictor.config) / HISTORY / checkpoint.folder.name)
    model, card = predictor.model, model_card(predictor, checkpoint.manifest, results)
    add_files = partial(add_pretrained_files, model)
    held_out = checkpoint.read(type(predictor.task)).held_out
    save_weights(
        options.output_dir, predictor.config, predictor.task.facts, model.state_dict(), card, add_files, held_out
    )
    print(f"Exported {checkpoint.weights_file} to {options.output_dir}")
    return 0


def _load(checkpoint: Checkpoint, source: str | None) -> tuple[Checkpoint, Predictor]:
    """`source` only vouches for the task's code: the export states what the weights were trained with."""
    config = config_to_use(launch_of(source), checkpoint, "export")
    task = bind_task(config, None, run_dir_of(checkpoint, config), torch.device("cpu"))
    return checkpoint, Predictor(task, checkpoint)
