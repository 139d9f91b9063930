"""The FSDP settings of `accelerate launch`, as the launcher itself hands them to its ranks."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from torch import nn
from torch.utils.data import TensorDataset
from transformers import ViTConfig, ViTModel

import engines
from engines.runtime.ranks import leave_process_group
from engines.runtime.sharding import shard_units
from tests.support import toy
from tests.support.processes import assert_same_weights, free_port, last_weights, run

ROOT = Path(__file__).parents[2]
FSDP2 = ["--use_fsdp", "--fsdp_version", "2", "--num_processes", "2"]
BY_BLOCKS = ("--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP")
RECOMPUTED = ("--fsdp_activation_checkpointing", "true")


def variables(*flags):
    fixed = ["--num_machines", "1", "--mixed_precision", "no", "--dynamo_backend", "no", "--main_process_port", "0"]
    arguments = launch_command_parser().parse_args([*FSDP2, *fixed, *flags, "script.py"])
    return {name: value for name, value in prepare_multi_gpu_env(arguments).items() if "FSDP" in name}


def config_under(*flags, overrides=()):
    with mock.patch.dict(os.environ, variables(*flags)):
        return engines.load_config(toy.CONFIG, overrides).train


def tiny_vit():
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    return ViTModel(ViTConfig(**sizes, image_size=16, patch_size=8), add_pooling_layer=False)


class Pretrained(engines.Task):
    def build_model(self):
        return nn.ModuleDict({"vit": ViTModel.from_pretrained(self.run_dir.parent / "vit")})  # which lacks the pooler

    def streams(self):
        return {"train": engines.Stream(TensorDataset(torch.randn(8, 3, 16, 16)))}

    def loss(self, model, batch, step):
        return model.vit(batch[0]).pooler_output.square().mean()


def test_the_launchers_defaults_keep_every_pretrained_weight(tmp_path):
    (source := tiny_vit()).save_pretrained(tmp_path / "vit")
    (tmp_path / "job.yaml").write_text("task_class: tests.devices.test_fsdp_launcher.Pretrained")
    launch = [sys.executable, "-m", "accelerate.commands.launch", *FSDP2, "--main_process_port", free_port()]
    job = ["-m", "engines.main", "--mode", "train", "--config", tmp_path / "job.yaml", "--run_dir", tmp_path / "run"]
    command = [*launch, *job, "optimizer.lr=0", "train.batch_size=4", "log.trackers=[]"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true"}
    done = subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    assert len(list(tmp_path.glob("run/ckpts/*/optimizer_shards/*.distcp"))) == 2
    saved = last_weights(tmp_path / "run")
    torch.testing.assert_close(
        {name: saved[f"vit.{name}"] for name in source.state_dict()}, dict(source.state_dict()), rtol=0, atol=0
    )


def test_recomputation_keeps_dropout_norm_statistics_and_names(tmp_path):
    units = ("--fsdp_transformer_layer_cls_to_wrap", "Sequential", *BY_BLOCKS)
    for name, flags in {"plain": units, "recomputed": (*units, *RECOMPUTED)}.items():
        short = ("task.batch_norm=true", "train.max_steps=3", "eval.max_samples=1")
        run(*toy.train(tmp_path / name, *short), ranks=2, env=variables(*flags))
    assert_same_weights(tmp_path / "recomputed", tmp_path / "plain")
    assert config_under(*units, *RECOMPUTED).activation_checkpointing == ["Sequential"]


def test_transformers_own_blocks_are_sharded_and_recomputed(tmp_path):
    (model := tiny_vit()).save_pretrained(tmp_path / "vit")
    found = config_under(*BY_BLOCKS, *RECOMPUTED)
    assert [type(unit).__name__ for unit in shard_units(model, found.shard_modules)].count("ViTLayer") == 2
    (tmp_path / "job.yaml").write_text(f"task_class: {__name__}.Pretrained")
    job = ("--mode", "train", "--config", tmp_path / "job.yaml", "log.trackers=[]", "optimizer.name=sgd")
    job += ("optimizer.lr=0.5", "train.batch_size=4", "train.micro_batch_size=2", "--run_dir")
    run(*job, tmp_path / "sharded", ranks=2, env=variables(*BY_BLOCKS, *RECOMPUTED))
    run(*job, tmp_path / "whole")
    assert_same_weights(tmp_path / "sharded", tmp_path / "whole", atol=1e-5)


def test_settings_become_keys():
    plain = config_under()
    assert plain.sharded and plain.reshard_after_forward and plain.shard_modules == plain.activation_checkpointing == []
    assert not config_under("--fsdp_reshard_after_forward", "false").reshard_after_forward
    assert config_under("--fsdp_transformer_layer_cls_to_wrap", "A,B", *BY_BLOCKS).shard_modules == ["A", "B"]
    assert config_under(*BY_BLOCKS, overrides=["train.shard_modules=[Own]"]).shard_modules == ["Own"]
    assert config_under("--fsdp_state_dict_type", "SHARDED_STATE_DICT").sharded
    with pytest.raises(engines.UserError, match="Make them agree"):
        config_under("--fsdp_transformer_layer_cls_to_wrap", "A", overrides=["train.shard_modules=[B]"])


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("offload_params", "true"),
        ("sharding_strategy", "HYBRID_SHARD"),
        ("reshard_after_forward", "2"),
        ("auto_wrap_policy", "SIZE_BASED_WRAP"),
        ("backward_prefetch", "NO_PREFETCH"),
        ("forward_prefetch", "true"),
        ("use_orig_params", "false"),
        ("state_dict_type", "LOCAL_STATE_DICT"),
        ("activation_checkpointing", "true"),  # with no unit to recompute
    ],
)
def test_what_cannot_be_had_is_refused_by_name(flag, value):
    with pytest.raises(engines.UserError, match=f"fsdp_{flag}"):
        config_under(f"--fsdp_{flag}", value)


def test_no_setting_of_this_launcher_is_unknown():
    """One that a later Accelerate adds has to be honoured or refused too."""
    source = (ROOT / "engines/configuration/fsdp_flags.py").read_text().lower()
    others = {"version", "cpu_ram_efficient_loading", "sync_module_states", "min_num_params"}  # see docs/scaling.md
    names = {name.removeprefix("FSDP_").lower() for name in variables() if name.startswith("FSDP_")}
    assert len(names) > 8 and [name for name in names - others if f'"{name}"' not in source] == []


class Sparse(engines.Task):
    def build_model(self):
        return nn.Embedding(5, 2, sparse=True)

    def streams(self):
        return {"train": engines.Stream(TensorDataset(torch.arange(8) % 5))}

    def loss(self, model, batch, step):
        return model(batch[0]).square().mean()


def as_on_gpus(arguments):
    """The default group takes no sparse tensor, as NCCL's, and torch's checkpoint writer sees a GPU."""
    from torch.distributed.checkpoint import filesystem

    folder, all_reduce = Path(arguments[0]), torch.distributed.all_reduce
    config = {"train": {"batch_size": 4, "micro_batch_size": 2}, "log": {"trackers": []}}
    config |= {"optimizer": {"name": "sgd", "lr": 0.5, "momentum": 0}}

    def dense_only(tensor, *args, group=None, **kwargs):
        assert group is not None or not tensor.is_sparse
        return all_reduce(tensor, *args, group=group, **kwargs)

    with mock.patch("torch.distributed.all_reduce", dense_only):
        engines.Engine(config, task=Sparse(), run_dir=folder / "ranks").train()
    engines.Engine(config, task=Sparse(), run_dir=folder / f"alone{os.environ['RANK']}", single_process=True).train()
    with pytest.raises(engines.UserError, match="sparse=False"):
        engines.Engine(config, task=Sparse(), overrides=["train.sharded=true"], run_dir=folder / "refused").train()

    with_cuda = mock.Mock(wraps=torch, **{"cuda.is_available.return_value": True}, Tensor=torch.Tensor, _C=torch._C)
    starts_gpu = mock.Mock(side_effect=AssertionError("a stream on GPU 0"))
    with mock.patch.multiple(filesystem, torch=with_cuda, _OverlappingCpuLoader=starts_gpu):
        short = ["train.sharded=true", "train.max_steps=1", "eval.max_samples=1"]
        engines.Engine(toy.CONFIG, overrides=short, run_dir=folder / "saved").train()
    assert with_cuda.cuda.is_available.called
    leave_process_group()


def test_sparse_gradients_avoid_nccl_and_a_sharded_save_avoids_gpu_0(tmp_path):
    run(tmp_path, ranks=2, program=as_on_gpus)
    assert_same_weights(tmp_path / "ranks", tmp_path / "alone0", atol=1e-6)
