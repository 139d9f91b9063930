"""An Optuna sweep that prunes bad trials: `python -m examples.sweep [FOLDER]`. Needs `pip install optuna`."""

import sys
from pathlib import Path

import optuna

from engines import Engine
from examples.moons import Moons


class Trial(Moons):
    def __init__(self, trial):
        super().__init__()
        self.trial, self.is_pruned = trial, False

    def after_evaluation(self, model, run, scores):
        self.trial.report(scores["val/accuracy"], run.epoch)
        if self.trial.should_prune():
            self.is_pruned = True
            run.stop("pruned")


def sweep(folder="outputs/sweep", trials=12):
    def objective(trial):
        task, rate = Trial(trial), trial.suggest_float("lr", 1e-4, 1, log=True)
        run_dir = Path(folder, f"trial_{trial.number}")
        result = Engine("examples/moons.yaml", task=task, overrides=[f"optimizer.lr={rate}"], run_dir=run_dir).train()
        trial.set_user_attr("checkpoint", str(result.best_checkpoint))
        if task.is_pruned:
            raise optuna.TrialPruned
        return result.best_metrics["val/accuracy"]

    pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(seed=0), pruner=pruner)
    study.optimize(objective, n_trials=trials)
    return study


if __name__ == "__main__":
    best = sweep(*sys.argv[1:]).best_trial
    print(f"Accuracy {best.value:.3f} with {best.params}: {best.user_attrs['checkpoint']}")
