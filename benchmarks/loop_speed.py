"""The cost of a training step beside a bare PyTorch loop and the peers, on one CPU thread.

python -m benchmarks.loop_speed [mlp] [resnet]

Time is taken between forwards inside the model, so start-up and the final save count for nobody. The libraries take
turns. A ratio is the median over the rounds of that round's ratio, which cancels drift in the machine's speed.
"""

import logging
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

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
        self.times.append(time.perf_counter())
        return {"loss": self.loss(self.network(inputs), labels)}


def mlp():
    network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    return Timed(network, F.mse_loss), Samples(torch.randn(4096, 32), torch.randn(4096, 1))


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, num_labels=1000)
    model = Timed(ResNetForImageClassification(config), lambda output, labels: F.cross_entropy(output.logits, labels))
    return model, Samples(torch.randn(256, 3, 64, 64), torch.randint(1000, (256,)))


CASES = {"mlp": (mlp, 50, 563, 31), "resnet": (resnet, 2, 7, 9)}  # warm-up steps, steps, rounds


def main(*names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for name in names or CASES:
        make, warmup, steps, rounds = CASES[name]
        seconds = {library: [] for library in ("bare loop", *LIBRARIES)}
        for _ in range(rounds):
            for library, train in {"bare loop": bare, **LIBRARIES}.items():
                model, dataset = make()
                with tempfile.TemporaryDirectory() as folder:
                    train(Job(model, dataset, 16, steps, Path(folder)))
                seconds[library].append((model.times[-1] - model.times[warmup]) / (steps - 1 - warmup))
        for library, found in seconds.items():
            ratios = [own / floor for own, floor in zip(found, seconds["bare loop"], strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            cost = f"{statistics.median(found) * 1e6:>8.0f} µs/step"
            print(f"{name:<7}{library:<11}{cost}  {middle:.3f}x bare (quartiles {low:.2f}, {high:.2f})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
