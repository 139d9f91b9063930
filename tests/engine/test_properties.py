"""Laws of the sample order, batching, the state codec and the migration, on inputs that Hypothesis makes."""

import copy
import json
from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load, save

from engines import load_config
from engines.config import FORMAT_VERSION
from engines.configuration.launch import Launch
from engines.configuration.values import flatten, to_values, value_at
from engines.feeding.ordering import BLOCK, Order
from engines.feeding.plan import Batching
from engines.saving.state_codec import pack, unpack
from engines.saving.upgrade import Stored, upgrade
from funcs.lidar.task import LidarTask

seeds = st.integers(0, 2**32)


@given(seeds, st.integers(1, 3000), st.integers(0, 10**6))
def test_every_pass_holds_each_sample_once(seed, size, epoch):
    draws = Order(seed, "train", [size], [1]).draws(epoch * size, (epoch + 1) * size)
    assert sorted(index for _, index, _ in draws) == list(range(size))


@given(
    seeds,
    st.lists(st.integers(1, 2000), min_size=1, max_size=3),
    st.lists(st.integers(0, 3 * BLOCK), min_size=3, max_size=3),
)
def test_a_position_gives_the_same_draw_however_it_is_reached(seed, sizes, cuts):
    start, middle, stop = sorted(cuts)
    straight, backwards = (Order(seed, "train", sizes, [1] * len(sizes)) for _ in range(2))
    later = backwards.draws(middle, stop)
    assert backwards.draws(start, middle) + later == straight.draws(0, stop)[start:]


@given(seeds, st.lists(st.floats(0.1, 10), min_size=2, max_size=4))
def test_a_mix_follows_its_weights(seed, weights):
    counts = Counter(source for source, _, _ in Order(seed, "train", [7] * len(weights), weights).draws(0, BLOCK))
    assert all(abs(counts[place] - BLOCK * weight / sum(weights)) <= 1 for place, weight in enumerate(weights))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 100), st.integers(1, 5), st.booleans())
def test_ranks_share_each_step_with_no_gap_and_no_repeat(batch, micro, extra, ranks, lockstep):
    batching, seen = Batching(batch, micro, epoch_size=batch + extra), []
    for step in range(2 * -(-(batch + extra) // batch)):
        slots = batching.slots(step, ranks, lockstep)
        real = [slot for slot in slots if slot.share]
        assert len(slots) == ranks * batching.slots_per_rank(step, ranks)
        assert real == batching.slots(step, 1, False) and all(0 < slot.stop - slot.start <= micro for slot in real)
        assert abs(sum(slot.share for slot in slots) - 1) < 1e-9
        assert all(any(slot.stop > slot.start for slot in slots[rank::ranks]) for rank in range(ranks))
        seen += [position for slot in real for position in range(slot.start, slot.stop)]
    assert seen == list(range(2 * (batch + extra)))


numbers = arrays.arrays(
    st.sampled_from([np.float32, np.int64, np.bool_]), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
keys = st.integers() | st.sampled_from(["tensor", "dict", "tuple", "a/b", ""]) | st.tuples(st.integers())
states = st.recursive(
    scalars | numbers | numbers.map(torch.from_numpy),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=10,
)


@given(states)
def test_state_comes_back_from_its_files_with_the_same_types_and_values(state):
    tensors = {}
    text = json.dumps(pack(state, tensors))
    stored = load(save({key: tensor.clone() for key, tensor in tensors.items()}))
    assert repr(unpack(json.loads(text), stored)) == repr(state)


TODAY = to_values(load_config("lidar/smoke"))
MOVED = {"tta": st.booleans(), "pictures": st.booleans()}


@given(st.fixed_dictionaries({}, optional=MOVED), st.sets(st.sampled_from([*MOVED, "voxel_size"])), st.booleans())
def test_the_migration_is_pure_keeps_every_value_and_is_done_once(old_keys, overridden, has_batch_size):
    config = copy.deepcopy(TODAY) | {"overridden": [f"task.{key}" for key in overridden], "origin": {"preset": None}}
    del config["record"], config["task"]["inference"]
    config["task"] |= old_keys
    config["infer"] = {"batch_size": 7} if has_batch_size else {}
    stored = Stored(config)
    before = copy.deepcopy(stored)

    lifted = upgrade(stored, LidarTask)
    assert stored == before and upgrade(lifted, LidarTask) == lifted
    assert lifted.config["record"]["format_version"] == FORMAT_VERSION
    opened = to_values(Launch(None).config(lifted.config))
    new_name = {f"task.{key}": f"task.inference.{key}" for key in MOVED}
    for key, value in flatten(config).items():
        if key.partition(".")[0] not in ("overridden", "origin", "infer"):
            assert value_at(opened, new_name.get(key, key)) == value, key
    assert opened["infer"]["batch_size"] == (7 if has_batch_size else 1)
    assert set(lifted.config["record"]["overridden"]) == {new_name.get(key, key) for key in config["overridden"]}
