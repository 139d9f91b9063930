"""Metrics that are no sum over samples, against scikit-learn and SciPy, on any process count."""

import json

import pytest
import torch
import torchmetrics
from scipy.stats import pearsonr
from sklearn.metrics import accuracy_score, average_precision_score, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from engines import Engine, EvalFunc, EvalSet, PerSample, Stream, Task, UserError
from tests.support.processes import run

SCORES = torch.rand(40, generator=torch.Generator().manual_seed(0))
LABELS = (SCORES + torch.rand(40, generator=torch.Generator().manual_seed(1)) > 1).long()


class Everything(EvalFunc):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        kinds = torchmetrics.AUROC, torchmetrics.AveragePrecision, torchmetrics.Accuracy
        self.collection = torchmetrics.MetricCollection([kind("binary") for kind in kinds])
        self.others = {"order": torchmetrics.CatMetric(sync_on_compute=False)}

    def score(self, model, batch, indices):
        self.collection.update(*batch)
        self.others["order"].update(torch.tensor(indices))
        self.task.pearson.update(batch[0], batch[1].float())
        return {"scores": PerSample(batch[0]), "labels": PerSample(batch[1])}

    def summarise(self, totals, num_samples):
        self.task.evaluations.update(1)
        return self.collection.compute() | {
            "pearson": self.task.pearson.compute(),
            "late": torchmetrics.AUROC("binary")(totals["scores"], totals["labels"]),
            "in_order": self.others["order"].compute().tolist() == list(range(40)) and totals["scores"].equal(SCORES),
            "evaluations": self.task.evaluations.compute(),
        }


class Scored(Task):
    eval_func_maps = {"val": Everything}

    def build_model(self):
        self.pearson, self.evaluations = torchmetrics.PearsonCorrCoef(), torchmetrics.SumMetric()
        return nn.Linear(1, 1)

    def streams(self):
        return {"train": Stream(torch.ones(4, 1))}

    def eval_sets(self):
        return {"val": EvalSet(TensorDataset(SCORES, LABELS))}

    def loss(self, model, batch, step):
        return model(batch).square().mean()


class Hoarding(EvalFunc):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scores = []

    def score(self, model, batch, indices):
        self.scores += batch[0].tolist()

    def summarise(self, totals, num_samples):
        return {"count": len(self.scores)}


class Hoards(Scored):
    eval_func_maps = {"val": Hoarding}


def command(folder, task, *overrides):
    (folder / "c.yaml").write_text(f"task_class: {__name__}.{task}\nlog: {{trackers: []}}\ntrain: {{epochs: 2}}")
    return "--mode", "train", "--config", folder / "c.yaml", "--run_dir", folder / "run", *overrides


@pytest.mark.parametrize(("ranks", "size"), [(1, 7), (2, 7), (3, 20)])
def test_torchmetrics_and_rows_hold_the_whole_set(tmp_path, ranks, size):
    run(*command(tmp_path, "Scored", f"eval.batch_size={size}"), ranks=ranks)
    found = json.loads((tmp_path / "run/eval_history/epoch_1_step_2/val/metrics.json").read_text())
    expected = {
        **dict.fromkeys(("BinaryAUROC", "late"), roc_auc_score(LABELS, SCORES)),
        "BinaryAveragePrecision": average_precision_score(LABELS, SCORES),
        "BinaryAccuracy": accuracy_score(LABELS, SCORES > 0.5),
        "pearson": pearsonr(SCORES, LABELS)[0],
    }
    assert found == pytest.approx(expected | {"num_samples": 40, "in_order": True, "evaluations": 2}, abs=1e-6)


def test_a_list_kept_on_the_func_is_refused_on_several_ranks(tmp_path):
    assert "changes self.scores" in run(*command(tmp_path, "Hoards", "eval.batch_size=8"), ranks=2, code=2).output


@pytest.mark.parametrize("size", [1, 8, 7])
def test_rows_that_would_be_added_up_are_refused(tmp_path, size):
    class Rows(EvalFunc):
        def score(self, model, batch, indices):
            return {"table": torch.ones(8, 8), "predictions": batch[0]}

        def summarise(self, totals, num_samples):
            return {}

    task = type("Rowed", (Scored,), {"eval_func_maps": {"val": Rows}})()
    with pytest.raises(UserError, match=r"'predictions'.*PerSample"):
        Engine(task=task, overrides=["log.trackers=[]", f"eval.batch_size={size}"], run_dir=tmp_path).train()
