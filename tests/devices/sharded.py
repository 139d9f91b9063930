"""Programs for two ranks. Each makes many short runs, since starting the ranks costs more than a run does."""

import math
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import engines
from engines.runtime import sharding
from engines.runtime.ranks import leave_process_group
from tests.devices.check import RESULTS
from tests.support import toy

# Without the larger eps, Adam turns the rounding error of a gradient that should be zero into a whole step.
OPTIMIZERS = {"sgd": (), "adamw": ("optimizer.eps=1e-3",)}
SHORT = (
    *("train.max_steps=2", "schedule.warmup_steps=0", "schedule.warmup_epochs=0", "schedule.warmup_fraction=0"),
    *("eval.max_samples=1", "eval.every_steps=null", "eval.every_epochs=null", "log.trackers=[]"),
)
UNSCORED = ("eval.sets=[]", "checkpoint.best_metric=null")


def trained(config, run_dir, *overrides, sharded, **options):
    engine = engines.Engine(config, overrides=[*overrides, f"train.sharded={sharded}"], run_dir=run_dir, **options)
    engine.train()
    parameters = dict(engine.model.named_parameters())
    assert all(sharding.is_sharded(each) == sharded for each in parameters.values())
    return {name: sharding.whole(each.detach()).contiguous() for name, each in parameters.items()}


def with_data_of(run_dir, suffix):
    """A new run folder with the data that a demo has prepared in `run_dir`."""
    ignore = lambda folder, names: RESULTS if folder == str(run_dir) else ()  # noqa: E731
    return shutil.copytree(run_dir, f"{run_dir}_{suffix}", ignore=ignore)


def compare_presets(arguments):
    """Both ranks train sharded with each optimizer; then each repeats one of the two runs by itself."""
    folder, *presets = arguments
    rank = int(os.environ["RANK"])
    for preset in presets:
        half = f"train.micro_batch_size={math.ceil(engines.load_config(preset).train.batch_size / 2)}"
        options = [(*SHORT, half, f"optimizer.name={name}", *own) for name, own in OPTIMIZERS.items()]
        run_dir = Path(folder, preset)
        together = [trained(preset, run_dir, *options[0], sharded=True)]
        own_dir = with_data_of(run_dir, rank)
        if rank == 0:
            with_data_of(run_dir, "again")
        dist.barrier()
        together.append(trained(preset, f"{run_dir}_again", *options[1], *UNSCORED, sharded=True))
        alone = trained(preset, own_dir, *options[rank], *UNSCORED, sharded=False, single_process=True)
        apart, control = (
            max(float((weights[name] - alone[name]).abs().max()) for name in alone)
            for weights in (together[rank], together[1 - rank])
        )
        os.write(1, f"compared {preset} {list(OPTIMIZERS)[rank]} {apart} {control}\n".encode())
    leave_process_group()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.idle = (nn.Linear(6, 2) for _ in range(3))

    def forward(self, features, second):
        return (self.second if second else self.first)(features)


class Branching(engines.Task):
    """A sample chooses its head, so ranks disagree on which parameters have gradients. One head is never used."""

    def build_model(self):
        convolution = nn.Conv3d(2, 6, 2).to(memory_format=torch.channels_last_3d)
        return nn.ModuleDict(
            {"body": convolution, "inner": Heads(), "outer": nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])}
        )

    def streams(self):
        return {"train": engines.Stream(TensorDataset(torch.randn(8, 2, 2, 2, 2), torch.arange(8) % 2))}

    def loss(self, model, batch, step):
        volumes, choice = batch[0], int(batch[1])
        return model.outer[choice](model.inner(model.body(volumes).flatten(1), choice)).square().mean()


def compare_branching(arguments):
    """Sharded, against unsharded runs before and after in the same process."""
    folder = Path(arguments[0])
    config = {"train": {"batch_size": 4, "micro_batch_size": 1, "epochs": 3, "shard_modules": ["Heads"]}}
    config |= {"optimizer": {"lr": 0.05, "weight_decay": 0.5}, "log": {"trackers": []}}

    def weights(name, sharded, *overrides):
        return trained(config, folder / name, *overrides, sharded=sharded, task=Branching())

    expected = weights("before", False)
    torch.testing.assert_close(weights("sharded", True), expected)
    torch.testing.assert_close(weights("gathered", True, "train.reshard_after_forward=false"), expected)
    torch.testing.assert_close(weights("after", False), expected)

    engine = engines.Engine(toy.CONFIG, overrides=["train.sharded=true", "train.max_steps=2"], run_dir=folder / "toy")
    during, afterwards = engine.train().metrics, engine.eval()
    assert abs(during["val/loss"] - afterwards["val"]["loss"]) < 1e-5
    leave_process_group()
