"""Sharded parameters that only some ranks' losses use, as a head that has no labels in one micro-batch.

FSDP2 packs whichever gradients a rank has into one buffer, so ranks that differ hang, or add up gradients of different
parameters. Giving every parameter a zero would move those that no rank used, by their weight decay and momentum.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class EvenUse:
    """Hooks a sharded model whose output is its loss: a parameter that any rank uses gets a gradient on all."""

    def __init__(self, root: nn.Module, sum_over_ranks: Callable[[Sequence[float]], Sequence[float]]) -> None:
        self._sum_over_ranks = sum_over_ranks
        self._names = [name for name, _ in root.named_parameters(remove_duplicate=False)]
        self._gathered: dict[str, Tensor] = {}  # what stands in for each shard during a forward, and takes its gradient
        for name, module in root.named_modules():
            if hasattr(module, "reshard"):
                module.register_forward_pre_hook(partial(torch.compiler.disable(self._note_gathered), name))
        root.register_forward_hook(torch.compiler.disable(self._compare))

    def _note_gathered(self, prefix: str, unit: nn.Module, inputs: Any) -> None:
        for name, parameter in unit.named_parameters(prefix, remove_duplicate=False):
            if not hasattr(parameter, "device_mesh"):
                self._gathered[name] = parameter

    def _compare(self, root: nn.Module, inputs: Any, loss: Any) -> None:
        if not (torch.is_grad_enabled() and isinstance(loss, Tensor) and loss.requires_grad):
            return
        leaves = _leaves(loss)
        here = [id(self._gathered.get(name)) in leaves for name in self._names]
        uses = zip(self._names, here, self._sum_over_ranks(here), strict=True)
        if missed := [
            self._gathered[name] for name, own, anyone in uses if anyone and not own and name in self._gathered
        ]:
            loss.register_hook(partial(_give_zeros, missed))


def _leaves(loss: Tensor) -> set[int]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _give_zeros(parameters: Sequence[Tensor], gradient: Tensor) -> None:
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
