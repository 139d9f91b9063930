"""Skipping the seeding of generators that a dataset leaves alone never changes a sample."""

import random

import numpy as np
import pytest
import torch

from engines import Stream
from engines.config import Config
from engines.feeding.ordering import Order
from engines.feeding.plan import Slot
from engines.feeding.reading import SampleReader
from engines.runtime.seeding import seed_host

SIZE, MICRO_BATCH = 60, 4
DRAWS = {
    "python": random.random,
    "python gauss": lambda: random.gauss(0, 1),
    "numpy": np.random.random,
    "numpy normal": np.random.normal,
    "numpy reseeded": lambda: np.random.seed(np.random.randint(100)) or np.random.random(),
}


class Noisy:
    def __init__(self, draw, drawing):
        self.draw, self.drawing, self.reads = draw, drawing, 0

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.reads += 1
        return index, torch.rand(()).item(), self.draw() if index in self.drawing else None


def read_epoch(dataset, collate):
    reader = SampleReader("train", Stream(dataset, collate), Config(seed=5))
    return [reader(Slot(0, start, start + MICRO_BATCH, 1.0)).batch for start in range(0, SIZE, MICRO_BATCH)]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("drawing", [range(SIZE), [], [7], [3, 30, 41]], ids=["all", "none", "one", "few"])
@pytest.mark.parametrize("collate_draws", [False, True])
def test_batches_equal_those_of_seeding_every_generator_for_every_sample(draw, drawing, collate_draws):
    def collate(samples):
        return samples, torch.rand(()).item(), draw() if collate_draws else None

    dataset, expected = Noisy(draw, drawing), []
    for start in range(0, SIZE, MICRO_BATCH):
        samples = []
        for _, index, seed in Order(5, "train", [SIZE], [1]).draws(start, start + MICRO_BATCH):
            seed_host(seed)
            samples.append(dataset[index])
        expected.append(collate(samples))
    dataset.reads = 0
    assert read_epoch(dataset, collate) == expected
    assert dataset.reads <= SIZE + MICRO_BATCH
