"""Eval funcs: registration of held-out pairs, and retrieval of held-out images' text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from engines import EvalFunc, Metrics, Table, Totals, warn
from funcs.deform.diagnosis import diagnose
from funcs.deform.metrics import label_scores, staged_scores
from funcs.deform.pictures import registration_picture
from funcs.deform.registration import register
from models.deform.network import TIME_STEPS, DeformationNet

PICTURED_PAIRS = 3
PAIR_COLUMNS = (
    "fixed",
    "moving",
    "stopped_at",
    "unregistered_dice",
    "dice",
    "hd95",
    "landmark_error",
    "sdlogj",
    "folding",
    "quality",
)


class PairScores(EvalFunc[Any]):
    """Each metric is the mean over the pairs that have what it needs."""

    def score(self, model: DeformationNet, batch: Any, indices: Sequence[int]) -> Totals:
        cases, settings = [], self.task.settings
        for index, (files, pair, text) in zip(indices, batch, strict=True):
            (result,) = register(model, [pair], settings, text, self.task.device)
            stages, diagnosis = result.stages, diagnose(result, settings.inference, searches=False)
            for note in (*pair.fixed.notes, *pair.moving.notes):
                warn(note)
            by_label = {label: dice for label, (dice, _) in label_scores(pair, stages["final"]).items()}
            trust = {"quality": diagnosis.quality, "doubtful": float(bool(diagnosis.warnings or diagnosis.refusal))}
            names = {
                "fixed": files.fixed.image.name,
                "moving": files.moving.image.name,
                "stopped_at": result.stopped_at,
            }
            cases.append((names, staged_scores(pair, stages) | trust, by_label))
            if index < PICTURED_PAIRS:
                registration_picture(pair, stages).save(self.picture_path(f"pair_{index}"))
        return {"cases": cases}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        values, label_values = defaultdict(list), defaultdict(list)
        for _, scores, by_label in totals["cases"]:
            for name, value in scores.items():
                values[name].append(value)
            for label, value in by_label.items():
                label_values[label].append(value)
        metrics: dict[str, Any] = {name: float(np.mean(listed)) for name, listed in values.items()}
        if label_values:
            for prefix in (name.removesuffix("dice") for name in values if name.endswith("dice")):
                metrics[f"{prefix}robustness"] = float(np.percentile(values[f"{prefix}dice"], 30))
            rows = [(label, float(np.mean(dice)), len(dice)) for label, dice in sorted(label_values.items())]
            metrics["labels"] = Table(("label", "dice", "pairs"), rows)
        per_pair = [[(names | scores).get(column) for column in PAIR_COLUMNS] for names, scores, _ in totals["cases"]]
        return metrics | {"pairs": Table(PAIR_COLUMNS, per_pair)}


class TextRetrieval(EvalFunc[Any]):
    """How often an image's own text is the nearest of the set's distinct texts."""

    def score(self, model: DeformationNet, batch: Any, indices: Sequence[int]) -> Totals:
        images = batch["image"]
        embeddings = model.embed(images, images, torch.full((len(images),), TIME_STEPS // 2, device=images.device))
        return {"embeddings": list(embeddings.float().cpu().numpy()), "texts": list(batch["text"].cpu().numpy())}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        embeddings, texts = (torch.from_numpy(np.stack(totals[name])) for name in ("embeddings", "texts"))
        candidates, own, counts = texts.unique(dim=0, return_inverse=True, return_counts=True)
        nearest = torch.cat([(rows @ F.normalize(candidates).T).argmax(1) for rows in embeddings.split(1024)])
        return {
            "retrieval_accuracy": float((nearest == own).double().mean()),
            # The most that an embedding can score without looking at the image.
            "retrieval_chance": int(counts.max()) / num_samples,
            "distinct_texts": len(candidates),
        }
