"""A model card, with a methods paragraph generated from the config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engines.config import Config
from engines.configuration.privacy import Redaction, stored_values
from engines.infer.predictor import Predictor
from engines.report.tables import format_cell, markdown_text
from engines.saving.scoreboard import scalars
from engines.task import Task, overrides


def _optimizer(config: Config, task: Task) -> str:
    if overrides(task, "optimizers"):
        return f"the optimizer that {type(task).__name__}.optimizers() builds"
    optimizer = config.optimizer
    name = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}[optimizer.name]
    if overrides(task, "parameter_groups"):
        return f"{name} (with the rates and weight decay of {type(task).__name__}.parameter_groups())"
    rate = optimizer.lr * (config.train.batch_size if optimizer.lr_per_sample else 1)
    details = [f"{'base' if overrides(task, 'schedulers') else 'peak'} learning rate {rate:g}"]
    details += [f"{rate:g} for {pattern}" for pattern, rate in optimizer.lr_by_name.items()]
    if optimizer.name == "sgd":
        details.append(f"{'Nesterov ' if optimizer.nesterov else ''}momentum {optimizer.momentum:g}")
    details.append(f"weight decay {optimizer.weight_decay:g}")
    return f"{name} ({', '.join(details)})"


def _schedule(config: Config, task: Task) -> str:
    if overrides(task, "schedulers"):
        return f"the schedule of {type(task).__name__}.schedulers()"
    schedule = config.schedule
    warmups = {
        f"{schedule.warmup_steps} steps": schedule.warmup_steps,
        f"{schedule.warmup_epochs:g} epochs": schedule.warmup_epochs,
        f"{schedule.warmup_fraction:.0%} of the run": schedule.warmup_fraction,
    }
    warmup = "".join(f" with a warm-up of {length}" for length, used in warmups.items() if used)
    return f"a {schedule.name.replace('_', '-')} schedule{warmup}"


def methods(config: Config, steps: int | None, task: Task) -> str:
    """How the weights were trained. What `task` defines in code is not taken from the config."""
    train = config.train
    sentences = [
        f"The weights are those after {steps:,} steps of {_optimizer(config, task)} on batches of "
        f"{train.batch_size}, under {_schedule(config, task)}, from seed {config.seed}."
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


def model_card(predictor: Predictor, manifest: Mapping[str, Any], results: Mapping[str, Mapping[str, Any]]) -> str:
    steps, config = manifest.get("step"), predictor.config
    config = replace(
        config,
        precision=manifest.get("precision", config.precision),
        train=replace(config.train, batch_size=manifest.get("batch_size", config.train.batch_size)),
    )
    redact = Redaction(stored_values(config))
    parameters = sum(parameter.numel() for parameter in predictor.model.parameters())
    training = methods(config, steps, predictor.task)
    paragraph = f"{predictor.task.describe()} The model has {parameters:,} parameters. {training}"
    example = "input" + next(iter(predictor.task.input_suffixes), "")
    lines = [
        "---\nlibrary_name: stepkeel\n---",
        f"# {markdown_text(redact.config()['name'])}",
        f'```python\nimport engines\n\nmodel = engines.load("FOLDER_OR_HUB_NAME")\nmodel.predict("{example}")\n```',
        "## Methods",
        markdown_text(redact(paragraph.strip())),
    ]
    if scores := scalars(results):
        rows = [f"| {markdown_text(name)} | {format_cell(value)} |" for name, value in scores.items()]
        note = "Measured during training. A set that chose this checkpoint gives an optimistic score."
        lines += ["## Results", note, "\n".join(["| Metric | Value |", "|---|---|", *rows])]
    return "\n\n".join(lines) + "\n"
