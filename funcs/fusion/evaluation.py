"""The chosen rule beside the fixed rules and the oracle, all on the same points and views."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from data.fusion.batch_files import UNLABELLED, BatchFile, Views
from engines import EvalFunc, Metrics, Table, Totals
from funcs.cloud_pictures import birds_eye
from funcs.confusion import confusion_matrix, iou_summary
from funcs.fusion.losses import summed_loss
from funcs.fusion.view_fusion import decide
from funcs.palette import class_colours
from models.fusion import blending

_BASELINES = (*blending.RULES, "oracle")
_PICTURE_FILES, _PICTURE_POINTS = 64, 2048  # the first files, and the most points of each


class FusionScores(EvalFunc[Any]):
    def score(self, model: Any, batch: list[Views], indices: Sequence[int]) -> Totals:
        size = len(self.task.class_names) + 1  # the last column counts unseen points
        totals: dict[str, Any] = defaultdict(int, picture=[])
        for index, views in zip(indices, batch, strict=True):
            decision, log_weights = decide(self.task.settings.rule, model, views)
            labels = {name: rule(views.probs, views.mask).label for name, rule in blending.RULES.items()}
            labels |= {"chosen": decision.label, "oracle": blending.oracle(views.probs, views.mask, views.target)}
            truth = views.target.masked_fill(views.target == UNLABELLED, -1)
            for name, label in labels.items():
                totals[name] += confusion_matrix(truth, label.clamp(max=size - 1), size)
            totals["points"] += len(truth)
            totals["seen"] += views.mask.any(1).sum()
            if log_weights is not None:
                totals["loss"] += summed_loss(log_weights, views).item()
            if index < _PICTURE_FILES:
                shown = torch.stack([views.target, labels["mean"], labels["chosen"]])[:, :: _stride(len(truth))]
                totals["picture"].append(shown.byte().cpu().numpy())
        return dict(totals)

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        names, ignored = self.task.class_names, self.task.settings.ignore_labels
        rules = {name: iou_summary(totals[name][:-1, :-1], names, ignored=ignored) for name in ("chosen", *_BASELINES)}
        chosen, scored = rules.pop("chosen"), int(totals["chosen"][:-1, :-1].sum())
        table, beside = chosen["per_class"], zip(*(rule["per_class"].rows for rule in rules.values()), strict=True)
        iou = table.columns.index("iou")
        self._draw(totals["picture"])
        return {
            "miou": chosen["miou"],
            **{f"miou_{name}": rule["miou"] for name, rule in rules.items()},
            "mf1": chosen["mf1"],
            **{f"mf1_{name}": rule["mf1"] for name, rule in rules.items()},
            "accuracy": chosen["accuracy"],
            "coverage": totals["seen"] / max(totals["points"], 1),
            "miou_all_points": iou_summary(totals["chosen"][:-1], names, ignored=ignored)["miou"],
            **({"loss": totals["loss"] / scored if scored else float("nan")} if "loss" in totals else {}),
            "scored_points": scored,
            "per_class": Table(
                [*table.columns, *(f"iou_{name}" for name in rules)],
                [[*row, *(other[iou] for other in others)] for row, others in zip(table.rows, beside, strict=True)],
            ),
            "confusion": chosen["confusion"],
        }

    def _draw(self, labels_by_file: list[NDArray[np.uint8]]) -> None:
        """The first cloud from above."""
        points, sources = [], set()
        for path in self.task.files[self.set_name][: len(labels_by_file)]:
            file = BatchFile(path, lazy=True)
            sources.update(file.names("source_path")[:1])
            if len(sources) > 1 or "coords_int" not in file.contents:
                break
            points.append(file.coordinates()[:: _stride(file.num_points)])
        if points:
            truth, mean, chosen = np.concatenate(labels_by_file[: len(points)], axis=1)
            panels = {"truth": truth, "mean": mean, self.task.settings.rule: chosen}
            names = self.task.class_names
            birds_eye(np.concatenate(points), panels, names, class_colours(len(names)), 400).save(
                self.picture_path("cloud")
            )


def _stride(num_points: int) -> int:
    return num_points // _PICTURE_POINTS + 1
