"""A toy task with awkward metric names, and readers of what MLflow and Weights & Biases keep on disk."""

import json

from tests.support.toy import Score, ToyTask

CLASSES = 300


class ManyScores(Score):
    def summarise(self, totals, num_samples):
        per_class = {f"iou_class {number}": number / CLASSES for number in range(CLASSES)}
        return super().summarise(totals, num_samples) | per_class | {"mAP@0.5 (all)": 0.25}


class TrackedTask(ToyTask):
    eval_func_maps = {"points": ManyScores}


def mlflow_runs():
    from mlflow import MlflowClient

    client = MlflowClient()
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return [
        {"id": run.info.run_id, **run.data.to_dictionary()}
        | {"losses": {point.step: point.value for point in client.get_metric_history(run.info.run_id, "loss")}}
        for run in runs
    ]


def wandb_history(path):
    from wandb.proto.wandb_internal_pb2 import Record

    content, rows = path.read_bytes(), []
    position, payload = 7, b""  # a LevelDB log: after the header, pieces of records in blocks of 32 KiB
    while position + 7 <= len(content):
        if (room := -position % 2**15) < 7:
            position += room
        size, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        payload += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            items, payload = Record.FromString(payload).history.item, b""
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    return [row for row in rows if row]
