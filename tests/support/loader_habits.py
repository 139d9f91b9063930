"""Habits whose data comes from a DataLoader. Their plain loop iterates that loader itself."""

import itertools

import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from tests.support.habits import HABITS, STEPS, Habit, descend, error, sgd, table

LENGTHS = [1 + 7 * row % 5 for row in range(21)]


class Fading:
    """Its inputs shrink with each epoch that it is told of."""

    def __init__(self):
        self.rows, self.scale = table(21, seed=0), None

    def set_epoch(self, epoch):
        self.scale = 1.0 if epoch == 0 else 0.8 * self.scale

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index][0] * self.scale, self.rows[index][1]


class Buckets:
    def set_epoch(self, epoch):
        self.generator = torch.Generator().manual_seed(epoch)

    def __iter__(self):
        batches = torch.tensor(LENGTHS).argsort(stable=True).split(8)
        return (batches[place] for place in torch.randperm(len(batches), generator=self.generator))


class TokenBudget:
    """Its own generator runs on from epoch to epoch, and so the epochs differ in length."""

    def __init__(self, budget):
        self.budget, self.generator = budget, torch.Generator().manual_seed(3)

    def __iter__(self):
        batch = []
        for row in torch.randperm(21, generator=self.generator).tolist():
            if sum(LENGTHS[each] for each in (*batch, row)) > self.budget:
                yield batch
                batch = []
            batch.append(row)
        yield batch


class FromLoader(Habit):
    def __init_subclass__(cls):
        super().__init_subclass__()
        HABITS[cls.__name__] = cls

    def streams(self):
        return {"train": self.loader(self.config.train.batch_size)}

    def plain(self, model, batches):
        loader, optimizer = self.loader(8), sgd(model.parameters())

        def endless():
            for epoch in itertools.count():
                for owner in (loader.dataset, loader.batch_sampler):
                    getattr(owner, "set_epoch", id)(epoch)
                yield from loader

        for batch in itertools.islice(endless(), STEPS):
            descend(error(model, batch), optimizer)


class ShuffledLoader(FromLoader):
    def loader(self, size):
        return DataLoader(Fading(), size, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(1))


class WeightedLoader(FromLoader):
    def loader(self, size):
        sampler = WeightedRandomSampler(LENGTHS, 19, generator=torch.Generator().manual_seed(2))
        return DataLoader(table(21, seed=0), size, sampler=sampler)


class BucketedLoader(FromLoader):
    overrides = ("train.num_workers=1",)

    def loader(self, size):
        return DataLoader(Fading(), batch_sampler=Buckets())


class TokenBudgetLoader(FromLoader):
    def loader(self, size):
        return DataLoader(Fading(), batch_sampler=TokenBudget(2 * size + 1))
