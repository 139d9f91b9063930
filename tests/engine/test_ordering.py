"""Seeded properties of the sample order and of the plan of steps."""

import hashlib
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from engines import Mix, Stream, UserError, load_config
from engines.feeding.feeds import Feeds
from engines.feeding.ordering import BLOCK, Order
from engines.feeding.plan import Batching
from engines.runtime.seeding import derive_seed, seed_host
from tests.support import toy


def indices(order, start, stop):
    return [index for _, index, _ in order.draws(start, stop)]


@pytest.mark.parametrize("size", [1, 2, 7, 1024, 1025, 4097, 16385])
def test_each_epoch_is_a_new_permutation(size):
    order = Order(0, "s", [size], [1])
    epochs = [indices(order, epoch * size, (epoch + 1) * size) for epoch in (0, 1, 10**9)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    others = [indices(Order(seed, name, [size], [1]), 0, size) for seed, name in [(1, "s"), (0, "t")]]
    assert size < 7 or len(set(map(tuple, epochs + others))) == 5


@pytest.mark.parametrize("size", [5, 1500])
def test_shuffles_are_uniform(size):
    firsts = np.array(indices(Order(0, "s", [size], [1], epoch_size=2), 0, 40_000)).reshape(-1, 2)
    assert stats.chisquare(np.bincount(firsts[:, 0], minlength=size)).pvalue > 1e-3
    assert stats.chisquare(np.bincount((firsts[:, 1] - firsts[:, 0]) % size, minlength=size)[1:]).pvalue > 1e-3


def test_any_position_can_be_reached_directly():
    rng, walked = random.Random(0), Order(3, "s", [700, 5000], [1, 2]).draws(0, 3 * BLOCK)
    for _ in range(20):
        start = rng.randrange(2 * BLOCK)
        stop = start + rng.randrange(BLOCK)
        assert Order(3, "s", [700, 5000], [1, 2]).draws(start, stop) == walked[start:stop]
    assert len({seed for *_, seed in walked}) == len(walked)


def test_a_mix_keeps_its_shares_and_walks_each_source_evenly():
    draws = Order(0, "s", [3, 2000, 50], [0.5, 0.3, 0.2]).draws(0, 2 * BLOCK)
    for start in range(0, 4000, 40):
        shares = Counter(source for source, *_ in draws[start : start + 40])
        assert all(abs(shares[source] - wanted) <= 2 for source, wanted in enumerate([20, 12, 8]))
    assert sorted([index for source, index, _ in draws if source == 1][:2000]) == list(range(2000))


def test_memory_does_not_grow_with_the_set():
    tracemalloc.start()
    found = indices(Order(0, "s", [10**8], [1]), 10**11, 10**11 + 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(found)) == 100 and peak < 2_000_000


def test_slots_cover_each_step_once_on_any_rank_count():
    rng = random.Random(0)
    for _ in range(300):
        batch, micro, ranks = rng.randint(1, 20), rng.randint(1, 25), rng.randint(1, 5)
        batching, covered = Batching(batch, micro, rng.choice([None, batch + rng.randrange(30)])), []
        for step in range(9):
            slots = batching.slots(step, ranks, lockstep=rng.random() < 0.5)
            assert len(slots) == ranks * batching.slots_per_rank(step, ranks)
            assert [slot for slot in slots if slot.share] == batching.slots(step, 1, False)
            assert sum(slot.share for slot in slots) == pytest.approx(1)
            assert all(slot.stop > slot.start for slot in slots[:ranks])
            covered += [position for slot in slots if slot.share for position in range(slot.start, slot.stop)]
        assert covered == list(range(len(covered)))


@pytest.mark.parametrize(
    ("stream", "overrides", "sizes"),
    [
        (Stream(range(23)), [], [10, 10, 3]),
        (Stream(range(4)), [], [10]),
        (Stream(range(23)), ["train.steps_per_epoch=4"], [10, 10, 10, 10]),
        (Stream(range(99), epoch_size=12), [], [10, 2]),
        (Stream(Mix({"a": (range(9), 1), "b": (range(3), 5), "off": ([], 0)})), [], [10, 2]),
    ],
)
def test_batch_sizes_of_an_epoch(stream, overrides, sizes):
    feeds = Feeds({"first": stream, "other": Stream(range(3), batch_share=0.5)}, load_config(toy.CONFIG, overrides), 3)
    spans = {name: [b.span(s) for s in range(feeds.timeline.steps_per_epoch)] for name, b in feeds.batchings.items()}
    assert [stop - start for start, stop in spans["first"]] == sizes
    assert {stop - start for start, stop in spans["other"]} == {5}


def test_empty_data_is_refused():
    with pytest.raises(UserError, match="'first' is empty"):
        Feeds({"first": Stream([])}, load_config(toy.CONFIG), 3)


def test_the_three_generators_are_seeded_and_independent():
    def draws(number):
        seed_host(derive_seed(0, number))
        return random.random(), np.random.rand(), torch.rand(()).item()

    table = np.array([draws(number) for number in range(500)])
    assert draws(7) == tuple(table[7])
    assert np.abs(np.corrcoef(table.T) - np.eye(3)).max() < 0.15


@pytest.mark.parametrize(
    ("sizes", "weights", "epoch_size", "released"),
    [
        ([1025], [1], None, "94ceeed1b2ec"),
        ([8192], [1], None, "fa7dbcdf3a21"),
        ([100000000], [1], None, "043d497ccb50"),
        ([5000], [1], 700, "ca0a3accfe66"),
        ([3000, 40], [3, 1], None, "4d5f507ce1a0"),
    ],
)
def test_samples_and_seeds_are_those_of_the_first_release(sizes, weights, epoch_size, released):
    draws = Order(7, "train", sizes, weights, epoch_size).draws(4000, 13000)
    assert hashlib.sha256(repr([list(draw) for draw in draws]).encode()).hexdigest()[:12] == released
