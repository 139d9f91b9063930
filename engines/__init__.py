"""Stepkeel's public surface. Names load on first use, so that `--help` does not wait for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engines.config import Config
    from engines.configuration.launch import load_config
    from engines.configuration.task_lookup import import_task_class
    from engines.engine import Engine
    from engines.errors import Interrupted, UserError, run_command, warn
    from engines.eval_func import Confusion, EvalFunc, Metrics, PerSample, Table, Totals
    from engines.hooks import Run, Scheduled
    from engines.infer.predictor import Predictor, load
    from engines.infer_io import InferInput, Outputs
    from engines.main import Parser
    from engines.objective import Logged, Losses, Objective, Step, Summed
    from engines.saving.weights import save_weights
    from engines.streams import Mix, Stream
    from engines.task import EvalSet, Task
    from engines.train.loop import TrainResult

_HOMES = {
    "config": ["Config"],
    "configuration.launch": ["load_config"],
    "engine": ["Engine"],
    "errors": ["Interrupted", "UserError", "run_command", "warn"],
    "eval_func": ["Confusion", "EvalFunc", "Metrics", "PerSample", "Table", "Totals"],
    "hooks": ["Run", "Scheduled"],
    "infer_io": ["InferInput", "Outputs"],
    "main": ["Parser"],
    "objective": ["Logged", "Losses", "Objective", "Step", "Summed"],
    "infer.predictor": ["Predictor", "load"],
    "streams": ["Mix", "Stream"],
    "task": ["EvalSet", "Task"],
    "train.loop": ["TrainResult"],
    "configuration.task_lookup": ["import_task_class"],
    "saving.weights": ["save_weights"],
}

__all__ = [
    "Config", "Confusion", "Engine", "EvalFunc", "EvalSet", "InferInput", "Interrupted", "Logged", "Losses", "Metrics",
    "Mix", "Objective", "Outputs", "Parser", "PerSample", "Predictor", "Run", "Scheduled", "Step", "Stream", "Summed",
    "Table", "Task", "Totals", "TrainResult", "UserError", "import_task_class", "load", "load_config", "run_command",
    "save_weights", "warn",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"engines.{module}"), name)
    raise AttributeError(f"module 'engines' has no attribute {name!r}")
