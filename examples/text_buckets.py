"""A text classifier fed by plain DataLoaders, in length-bucketed batches, and scored with torchmetrics.

It tells the first half of a text file from the second, line by line. Needs `pip install torchmetrics`.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

from engines import EvalFunc, Task

VOCABULARY = 4096  # words are hashed into it; 0 pads


@dataclass
class TextSettings:
    root: str = "LICENSE"  # a UTF-8 text file


class LengthBuckets:
    """Batches of lines of about one length, in a new order each epoch. The engine seeds the global generator."""

    def __init__(self, lengths, batch_size):
        self.lengths, self.batch_size = torch.tensor(lengths), batch_size

    def __iter__(self):
        batches = (self.lengths + torch.rand(len(self.lengths))).argsort().split(self.batch_size)
        return (batches[place].tolist() for place in torch.randperm(len(batches)))


def pad(samples):
    words, labels = zip(*samples, strict=True)
    return pad_sequence(words, batch_first=True), torch.tensor(labels)


class Ranking(EvalFunc):
    def __init__(self, task, set_name, output_dir):
        super().__init__(task, set_name, output_dir)
        self.auroc = BinaryAUROC().to(task.device)

    def score(self, model, batch, indices):
        self.auroc.update(model(batch[0])[:, 0].sigmoid(), batch[1])

    def summarise(self, totals, num_samples):
        return {"auroc": self.auroc.compute()}  # over the whole set, on any number of processes


class Halves(Task[TextSettings]):
    Settings = TextSettings
    eval_func_maps = {"val": Ranking}

    def lines(self, is_held_out):
        lines = [line.lower().split() for line in Path(self.settings.root).read_text("utf-8").splitlines() if line]
        words = [torch.tensor([1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in line]) for line in lines]
        return [(each, int(2 * n >= len(words))) for n, each in enumerate(words) if (n % 4 == 0) == is_held_out]

    def build_model(self):
        words = nn.EmbeddingBag(VOCABULARY, 1, mode="sum", padding_idx=0)
        nn.init.zeros_(words.weight)
        return words

    def streams(self):
        lines = self.lines(is_held_out=False)
        buckets = LengthBuckets([len(words) for words, _ in lines], self.config.train.batch_size)
        return {"train": DataLoader(lines, batch_sampler=buckets, collate_fn=pad)}

    def eval_sets(self):
        return {"val": DataLoader(self.lines(is_held_out=True), batch_size=8, collate_fn=pad)}

    def loss(self, model, batch, step):
        return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1].float())
