"""DRDM's own network (Zheng et al., 2026), for its released weights. Modules have the names that those use."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.deform.fields import axis_lengths, compose, pull
from models.deform.network import TIME_CODE_WIDTH, TIME_STEPS, Text, sinusoids
from models.norms import InstanceNorm

SLOPE = 1e-6
STRIDE = 8  # of the bottleneck; the sides of an image are multiples of it
# Each stage's name, the name of its time code's MLP, and the widths from its input to its output.
ENCODER = (("b1", "te1", (1, 10, 10, 10)), ("b2", "te2", (10, 20, 20, 20)), ("b3", "te3", (20, 40, 40, 40)))
MIDDLE = ("b_mid", "te_mid", (40, 20, 20, 40))
DECODER = (("b4", "te4", (80, 40, 20, 20)), ("b5", "te5", (40, 20, 10, 10)), ("b_out", "te_out", (20, 10, 10, 10)))


class DilatedBlock(nn.Module):
    def __init__(self, conv: type[nn.Conv2d] | type[nn.Conv3d], in_width: int, width: int, normalise: bool) -> None:
        super().__init__()
        self.conv0 = conv(in_width, width, 3, padding=1)
        self.ln = InstanceNorm(width) if normalise else nn.Identity()
        self.convs = nn.ModuleList(conv(width, width, 3, padding=reach, dilation=reach) for reach in (1, 3))

    def forward(self, x: Tensor) -> Tensor:
        branch = x = self.ln(self.conv0(x))
        for conv in self.convs:
            branch = conv(F.leaky_relu(branch, SLOPE))
        return F.leaky_relu(x + branch, SLOPE)


class DrdmNet(nn.Module):
    """Called like `DeformationNet`, but it has no use for a condition or for text."""

    def __init__(self, dims: int) -> None:
        super().__init__()
        conv, transposed = (nn.Conv2d, nn.ConvTranspose2d) if dims == 2 else (nn.Conv3d, nn.ConvTranspose3d)
        self.layout = torch.channels_last if dims == 2 else torch.channels_last_3d
        self.time_embed = nn.Embedding.from_pretrained(sinusoids(torch.arange(float(TIME_STEPS)), TIME_CODE_WIDTH))
        for stage in (*ENCODER, MIDDLE, *DECODER):
            name, code_name, widths = stage
            blocks = (DilatedBlock(conv, before, after, stage not in DECODER) for before, after in pairwise(widths))
            self.add_module(name, nn.Sequential(*blocks))
            code = nn.Linear(TIME_CODE_WIDTH, widths[0]), nn.ReLU(), nn.Linear(widths[0], widths[0])
            self.add_module(code_name, nn.Sequential(*code))
        for level, (down, up) in enumerate(zip((10, 20, 40), (40, 20, 10), strict=True), start=1):
            self.add_module(f"down{level}", conv(down, down, 4, stride=2, padding=1))
            self.add_module(f"up{level}", transposed(up, up, 4, stride=2, padding=1))
        self.conv_out = conv(10, dims, 3, padding=1)

    def forward(
        self, image: Tensor, condition: Tensor, t: Tensor, text: Text | None = None, gain: float = 1.0
    ) -> Tensor:
        code = self.time_embed(t)
        first = self._predict(image, code)
        return gain * compose(first, self._predict(pull(image, first), code))

    def _predict(self, x: Tensor, code: Tensor) -> Tensor:
        def run(name: str, values: Tensor) -> Tensor:
            return self.get_submodule(name)(values.contiguous(memory_format=self.layout))

        def timed(name: str) -> Tensor:
            return self.get_submodule(name)(code).view(len(code), -1, *[1] * (x.ndim - 2))

        skips = []
        for level, (name, code_name, _) in enumerate(ENCODER, start=1):
            skips.append(run(name, x + timed(code_name)))
            x = run(f"down{level}", skips[-1])
        x = run(MIDDLE[0], x * timed(MIDDLE[1]))
        for level, (name, code_name, _) in enumerate(DECODER, start=1):
            x = run(name, torch.cat([skips.pop(), run(f"up{level}", x)], dim=1) + timed(code_name))
        step = self.conv_out(x).float().contiguous()
        limit = 1 - 1 / axis_lengths(step)
        return step.clamp(-limit, limit)
