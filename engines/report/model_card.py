"""A model card, with a methods paragraph generated from the config."""

from collections.abc import Mapping
from typing import Any

from engines.config import Config
from engines.report.tables import format_cell, markdown_text
from engines.saving.scoreboard import scalars
from engines.use.predictor import Predictor


def methods(config: Config, steps: int | None) -> str:
    """How the weights were trained."""
    train, optimizer, schedule = config.train, config.optimizer, config.schedule
    name = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}[optimizer.name]
    details = [f"peak learning rate {optimizer.lr * (train.batch_size if optimizer.lr_per_sample else 1):g}"]
    details += [f"{rate:g} for {pattern}" for pattern, rate in optimizer.lr_by_name.items()]
    if optimizer.name == "sgd":
        details.append(f"{'Nesterov ' if optimizer.nesterov else ''}momentum {optimizer.momentum:g}")
    details.append(f"weight decay {optimizer.weight_decay:g}")
    warmups = {
        f"{schedule.warmup_steps} steps": schedule.warmup_steps,
        f"{schedule.warmup_epochs:g} epochs": schedule.warmup_epochs,
        f"{schedule.warmup_fraction:.0%} of the run": schedule.warmup_fraction,
    }
    warmup = "".join(f" with a warm-up of {length}" for length, used in warmups.items() if used)
    sentences = [
        f"The weights are those after {steps:,} steps of {name} ({', '.join(details)}) on batches of "
        f"{train.batch_size}, under a {schedule.name.replace('_', '-')} schedule{warmup}, from seed {config.seed}."
        if steps
        else "The weights were imported, or exported before; this config does not record how they were trained."
    ]
    if steps and train.clip_norm:
        sentences.append(f"Gradients were clipped to norm {train.clip_norm:g}.")
    if steps and config.precision in ("bf16", "fp16"):
        sentences.append(f"Training used {config.precision} mixed precision.")
    if steps and train.ema_decay:
        sentences.append(f"They are an exponential moving average with decay {train.ema_decay:g}.")
    return " ".join(sentences)


def model_card(predictor: Predictor, steps: int | None, results: Mapping[str, Mapping[str, Any]]) -> str:
    config = predictor.config
    parameters = sum(parameter.numel() for parameter in predictor.model.parameters())
    paragraph = f"{predictor.task.describe()} The model has {parameters:,} parameters. {methods(config, steps)}"
    example = "input" + next(iter(predictor.task.input_suffixes), "")
    lines = [
        "---\nlibrary_name: stepkeel\n---",
        f"# {markdown_text(config.name)}",
        f'```python\nimport engines\n\nmodel = engines.load("FOLDER_OR_HUB_NAME")\nmodel.predict("{example}")\n```',
        "## Methods",
        markdown_text(paragraph.strip()),
    ]
    if scores := scalars(results):
        rows = [f"| {markdown_text(name)} | {format_cell(value)} |" for name, value in scores.items()]
        note = "Measured during training. A set that chose this checkpoint gives an optimistic score."
        lines += ["## Results", note, "\n".join(["| Metric | Value |", "|---|---|", *rows])]
    return "\n\n".join(lines) + "\n"
