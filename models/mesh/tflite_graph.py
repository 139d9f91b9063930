"""Runs a convolutional TensorFlow Lite graph in torch, on any device and batch size."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Operation = tuple[str, list[int], int, dict[str, int]]  # kind, input tensors, output tensor, options

KINDS = ("CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "PAD", "RESIZE_BILINEAR", "MAX_POOL_2D", "RESHAPE", "LOGISTIC")
_SAME, _VALID = 0, 1
_ACTIVATIONS = {0: lambda values: values, 1: torch.relu_, 3: lambda values: values.clamp_(0, 6)}


def _without_pads(operations: Sequence[Operation], constants: Mapping[int, np.ndarray]) -> list[Operation]:
    """A convolution does its own even padding, which saves copying the largest tensors. `_plan` drops the idle PAD."""
    margins = {}
    for kind, inputs, output, _ in operations:
        if kind == "PAD" and (pads := constants[inputs[1]]).sum() == 4 * pads[1, 0] and (pads[1:3] == pads[1, 0]).all():
            margins[output] = (inputs[0], int(pads[1, 0]))
    folded = []
    for kind, inputs, output, options in operations:
        if kind.endswith("CONV_2D") and options["Padding"] == _VALID and inputs[0] in margins:
            source, margin = margins[inputs[0]]
            inputs, options = [source, *inputs[1:]], options | {"Margin": margin}
        folded.append((kind, inputs, output, options))
    return folded


class Graph(nn.Module):
    """The file's tensors are (1, H, W, C); here they are (N, C, H, W), with the channels still last in memory."""

    def __init__(
        self,
        operations: Sequence[Operation],
        constants: Mapping[int, np.ndarray],
        shapes: Mapping[int, tuple[int, ...]],
        source: int,
        results: Sequence[int],
    ) -> None:
        super().__init__()
        self.operations = _without_pads(operations, constants)
        self.shapes, self.source, self.results = shapes, source, results
        self._paddings: dict[int, list[int]] = {}
        self._plans: dict[tuple[int, ...], list[tuple[Operation, list[int]]]] = {}
        for kind, inputs, output, options in operations:
            if kind not in KINDS or options.get("FusedActivationFunction", 0) not in _ACTIVATIONS:
                raise ValueError(f"it uses {kind} in a form that BlazePose does not")
            if kind == "PAD":
                self._paddings[output] = constants[inputs[1]][[2, 1, 3]].ravel().tolist()
            elif kind.endswith("CONV_2D"):
                order = (0, 3, 1, 2) if kind == "CONV_2D" else (3, 0, 1, 2)
                weight = torch.tensor(constants[inputs[1]]).permute(order)
                self.register_buffer(f"weight_{output}", weight.contiguous(memory_format=torch.channels_last))
                self.register_buffer(f"bias_{output}", torch.tensor(constants[inputs[2]]))

    def forward(self, images: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        """The results at the positions `wanted`. Branches that they do not need are skipped."""
        ends = tuple(self.results[position] for position in wanted)
        values = {self.source: images.contiguous(memory_format=torch.channels_last)}
        for operation, spent in self._plan(ends):
            values[operation[2]] = self._run(operation, values)
            for number in spent:  # freed memory is reused while it is still in the cache
                values.pop(number, None)
        return [values[number] for number in ends]

    def _plan(self, ends: tuple[int, ...]) -> list[tuple[Operation, list[int]]]:
        """The operations that `ends` depend on, each with the tensors that it is the last to read."""
        if ends not in self._plans:
            needed, steps = set(ends), []
            for operation in reversed(self.operations):
                if operation[2] in needed:
                    steps.append((operation, [number for number in operation[1] if number not in needed]))
                    needed.update(operation[1])
            self._plans[ends] = steps[::-1]
        return self._plans[ends]

    def _run(self, operation: Operation, values: Mapping[int, Tensor]) -> Tensor:
        kind, inputs, output, options = operation
        first, size = values[inputs[0]], self.shapes[output][1:3]
        if kind == "PAD":
            return functional.pad(first, self._paddings[output])
        if kind == "RESHAPE":
            return first.permute(0, 2, 3, 1).flatten(1)
        if kind == "LOGISTIC":
            return first.sigmoid()
        if kind == "RESIZE_BILINEAR":
            return functional.interpolate(first, size, mode="bilinear", align_corners=bool(options["AlignCorners"]))
        activate = _ACTIVATIONS[options.get("FusedActivationFunction", 0)]
        if kind == "ADD":
            return activate(first + values[inputs[1]])
        stride = (options["StrideH"], options["StrideW"])
        if kind == "MAX_POOL_2D":
            return functional.max_pool2d(first, (options["FilterHeight"], options["FilterWidth"]), stride)
        weight, bias = self._buffers[f"weight_{output}"], self._buffers[f"bias_{output}"]
        assert weight is not None
        rows = columns = 2 * options.get("Margin", 0)
        if options["Padding"] == _SAME:
            sides = zip(size, stride, weight.shape[2:], first.shape[2:], strict=True)
            rows, columns = (max(0, (after - 1) * step + kernel - before) for after, step, kernel, before in sides)
            if rows % 2 or columns % 2:  # TensorFlow puts the odd pixel right and below
                first = functional.pad(first, (0, columns % 2, 0, rows % 2))
        groups = first.shape[1] // weight.shape[1]
        return activate(functional.conv2d(first, weight, bias, stride, (rows // 2, columns // 2), groups=groups))
