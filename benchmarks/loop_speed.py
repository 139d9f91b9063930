"""The cost of a training step beside a bare PyTorch loop and the peers, in CPU time on one thread.

python -m benchmarks.loop_speed [tensors] [table] [samples] [resnet]

Stepkeel has its default settings: every guard, logs and TensorBoard every 20 steps, and a checkpoint each epoch. Its
background threads count. The peers neither log nor save.

Time is taken between forwards inside the model, over whole epochs, so start-up and the final save count for nobody. The
libraries take turns. A ratio is the median over the rounds of that round's ratio, which cancels drift in speed.
"""

import logging
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.peers import LIBRARIES, Job, bare


class Samples:
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return {"inputs": self.inputs[index], "labels": self.labels[index]}


class Timed(nn.Module):
    def __init__(self, network, loss):
        super().__init__()
        self.network, self.loss, self.times = network, loss, []

    def forward(self, inputs, labels):
        self.times.append(time.process_time())
        return {"loss": self.loss(self.network(inputs), labels)}


def mlp(make_dataset, size):
    network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    return Timed(network, F.mse_loss), make_dataset(torch.randn(size, 32), torch.randn(size, 1))


def table(inputs, labels):
    from datasets import Dataset

    return Dataset.from_dict({"inputs": inputs.numpy(), "labels": labels.numpy()}).with_format("torch")


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, num_labels=1000)
    model = Timed(ResNetForImageClassification(config), lambda output, labels: F.cross_entropy(output.logits, labels))
    return model, Samples(torch.randn(256, 3, 64, 64), torch.randint(1000, (256,)))


CASES = {  # batch size, warm-up steps, timed steps, rounds
    "tensors": (partial(mlp, TensorDataset, 8192), 16, 50, 1024, 61),
    "table": (partial(mlp, table, 8192), 64, 20, 128, 41),
    "samples": (partial(mlp, Samples, 8192), 16, 50, 512, 31),  # a class of one's own: seeded sample by sample
    "resnet": (resnet, 16, 2, 4, 5),
}


def main(*names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for name in names or CASES:
        make, batch_size, warmup, steps, rounds = CASES[name]
        seconds = {library: [] for library in ("bare loop", *LIBRARIES)}
        for _ in range(rounds):
            for library, train in {"bare loop": bare, **LIBRARIES}.items():
                model, dataset = make()
                with tempfile.TemporaryDirectory() as folder:
                    train(Job(model, dataset, batch_size, warmup + steps + 1, Path(folder)))
                seconds[library].append((model.times[-1] - model.times[warmup]) / steps)
        for library, found in seconds.items():
            ratios = [own / floor for own, floor in zip(found, seconds["bare loop"], strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            cost = f"{statistics.median(found) * 1e6:>8.0f} µs/step"
            print(f"{name:<9}{library:<11}{cost}  {middle:.3f}x bare (quartiles {low:.2f}, {high:.2f})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
