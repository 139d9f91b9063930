"""What the tests run in processes of their own, since the pretend device changes a process for good."""

from functools import partial
from unittest import mock

import torch
from torch import nn

import engines
from engines.train.step import Updater
from models.norms import InstanceNorm
from tests.devices.check import check_modes
from tests.devices.pretend import pretending
from tests.support import toy


def findings(preset, modes, overrides=()):
    return dict(check_modes(preset, modes, overrides))


def norm_on_cuda(shape):
    """For ours and for GroupNorm: the output, the three gradients, and under autocast the output's layout and type."""
    layout = torch.channels_last_3d if len(shape) == 5 else torch.channels_last
    values, upstream, weight = 3 * torch.randn(shape) + 5, torch.randn(shape), torch.randn(shape[1])
    found = []
    with pretending("cuda") as watch:
        for norm in (InstanceNorm(shape[1]), nn.GroupNorm(shape[1], shape[1])):
            norm.load_state_dict({"weight": weight, "bias": -weight})
            features = values.contiguous(memory_format=layout).to("cuda").requires_grad_()
            output = norm.to("cuda")(features)
            gradients = torch.autograd.grad(output, [features, *norm.parameters()], upstream.to("cuda"))
            with torch.autocast("cuda", torch.bfloat16):
                half = norm(features.bfloat16())
            tensors = [tensor.detach().cpu().numpy() for tensor in (output, *gradients)]
            found.append((tensors, (half.is_contiguous(memory_format=layout), half.dtype)))
    assert not watch.faults
    return found


def fp16_run(run_dir, on_device):
    """Starts with a scale that overflows. Returns the most host waits in a step."""
    start, take_step = Updater.__init__, Updater.step

    def begin(updater, *args):
        start(updater, *args)
        updater.decide_on_device &= on_device

    def step(*args):
        with watch.counting_waits():
            return take_step(*args)

    scaler = partial(torch.amp.GradScaler, init_scale=2.0**21)
    overrides = ["precision=fp16", "task.batch_norm=true", "train.clip_norm=0.5", "eval.max_samples=1"]
    counted = mock.patch.multiple(Updater, __init__=begin, step=step)
    with pretending("cuda") as watch, counted, mock.patch("torch.amp.GradScaler", scaler):
        engines.Engine(toy.CONFIG, overrides=overrides, run_dir=run_dir).train()
    assert not watch.faults
    return max(waits.total() for waits in watch.steps)


def devices_on_a_mac(folder):
    """Of successive runs in one process: an ordinary one, a deterministic one, and an ordinary one again."""
    found = []
    with pretending("mps"):
        for number, deterministic in enumerate((False, True, False)):
            torch.use_deterministic_algorithms(False)
            overrides = ["train.max_steps=1", "eval.max_samples=1", f"deterministic={deterministic}"]
            engine = engines.Engine(toy.CONFIG, overrides=overrides, run_dir=folder / str(number))
            engine.train()
            found.append(next(engine.model.parameters()).device.type)
    return found


def inference_faults(preset, kind, folder, overrides=()):
    """For a preset that needs no training. Returns the faults, and the lines of `predictions.jsonl`."""
    with pretending(kind) as watch:
        engine = engines.Engine(preset, "infer", overrides=overrides, run_dir=folder / kind)
        lines = engine.infer(folder / "inputs")
        assert engine.task.device.type == kind
    return [*watch.faults, *(line["error"] for line in lines if "error" in line)], lines
