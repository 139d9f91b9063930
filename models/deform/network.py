"""The U-Net that predicts one step of recovery, after DRDM (Zheng et al., 2026) with OmniMorph's extra inputs."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import torch
from annotated_types import Ge
from torch import Tensor, nn
from torch.nn import functional as F

from models.deform.fields import area_mean, axis_lengths, central_gradient, compose, pull, region, resize
from models.norms import InstanceNorm

TIME_CODE_WIDTH = 100
ATTENTION_HEADS = 4
MAX_TOKENS_PER_AXIS = 8
LEAK = 0.2  # nearer to ReLU, the features die while the noisy diffusion loss holds the output near zero
TIME_STEPS = 80
# A step moves about 1% of the side at the last time and grows as t ** 0.6. In that unit the outputs are of order one.
OUTPUT_UNIT = 0.01


@dataclass
class NetworkSettings:
    widths: list[Annotated[int, Ge(1)]] = field(default_factory=lambda: [10, 20, 40])  # a downsampling follows each
    blocks: Annotated[int, Ge(1)] = 3  # per stage
    passes: Annotated[int, Ge(1)] = 2  # runs of the U-Net per prediction, each on the image warped by those before
    patch: Annotated[int, Ge(1)] = 1  # the U-Net works on cells of this many voxels a side: cheaper, and smoother
    architecture: Literal["conditioned", "drdm"] = "conditioned"  # the second has fixed sizes, and only makes variants

    def __post_init__(self) -> None:
        if not self.widths or self.widths[-1] % ATTENTION_HEADS:
            raise ValueError(f"task.network.widths is {self.widths}; end it with a multiple of {ATTENTION_HEADS}.")


class Text(NamedTuple):
    vectors: Tensor  # (B, text_width)
    present: Tensor  # (B,) bool


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(...,) -> (..., width)."""
    count = (width + 1) // 2
    angles = positions[..., None] * torch.exp(-math.log(10_000) * torch.arange(count, device=positions.device) / count)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)[..., :width]


def matching_force(image: Tensor, condition: Tensor) -> Tensor:
    """Thirion's demons force between two (B,C,*S) feature maps: (B,D,*S), within ±1, and zero where they agree.

    Displacement is a ratio of differences to gradients, which convolutions take thousands of updates to discover.
    """
    image, condition = image.float(), condition.float()
    difference = condition - image
    slopes = central_gradient((image + condition) / 2)
    energy = (slopes.square().sum(2) + difference.square()).mean(1, keepdim=True)
    return 2 * (difference[:, :, None] * slopes).mean(1) / (energy + 1e-3)


def _conv(dims: int) -> type[nn.Conv2d] | type[nn.Conv3d]:
    return nn.Conv2d if dims == 2 else nn.Conv3d


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (like.ndim - 2))


def _is_given(condition: Tensor) -> Tensor:
    return _per_channel(condition.flatten(1).any(1, keepdim=True), condition)


def _code_mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(TIME_CODE_WIDTH, 64), nn.SiLU(), nn.Linear(64, width))


class Block(nn.Module):
    def __init__(self, dims: int, in_width: int, width: int, normalise: bool) -> None:
        super().__init__()
        self.entry = _conv(dims)(in_width, width, 3, padding=1)
        self.norm = InstanceNorm(width) if normalise else nn.Identity()
        self.near = _conv(dims)(width, width, 3, padding=1)
        self.far = _conv(dims)(width, width, 3, padding=3, dilation=3)

    def forward(self, x: Tensor) -> Tensor:
        x = F.leaky_relu(self.norm(self.entry(x)), LEAK)
        return F.leaky_relu(x + self.far(F.leaky_relu(self.near(x), LEAK)), LEAK)


class Stage(nn.Module):
    """Blocks whose input is shifted (or, with `multiply`, scaled) by the code for time and text."""

    def __init__(
        self, dims: int, in_width: int, width: int, blocks: int, normalise: bool, multiply: bool = False
    ) -> None:
        super().__init__()
        self.multiply = multiply
        self.code = _code_mlp(in_width)
        self.blocks = nn.Sequential(*(Block(dims, width if i else in_width, width, normalise) for i in range(blocks)))

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        modulation = _per_channel(self.code(code), x)
        return self.blocks(x * (1 + modulation) if self.multiply else x + modulation)


class Head(nn.Module):
    """Features, gated by the code, to a field that starts near zero."""

    def __init__(self, dims: int, width: int) -> None:
        super().__init__()
        self.gate = _code_mlp(width)
        self.conv = _conv(dims)(width, dims, 3, padding=1, bias=False)
        nn.init.normal_(self.conv.weight, std=1e-5 / OUTPUT_UNIT)

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        return self.conv(x * _per_channel(2 * self.gate(code).sigmoid(), x)).float()


class MutualAttention(nn.Module):
    """The image attends to the condition and the condition to the image. They are the two halves of the batch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, ATTENTION_HEADS, batch_first=True)

    def forward(self, both: Tensor) -> Tensor:
        width, *shape = both.shape[1:]
        coarse = [min(side, MAX_TOKENS_PER_AXIS) for side in shape]
        pooled = both if coarse == shape else area_mean(both, coarse)
        axes = torch.meshgrid([torch.linspace(0, 32, side, device=both.device) for side in coarse], indexing="ij")
        codes = [sinusoids(axis.flatten(), math.ceil(width / len(axes))) for axis in axes]
        tokens = self.norm(pooled.flatten(2).transpose(1, 2)) + torch.cat(codes, dim=1)[:, :width]
        others = tokens.roll(len(tokens) // 2, dims=0)
        update = self.attention(tokens, others, others, need_weights=False)[0].transpose(1, 2).unflatten(2, coarse)
        return both + (update if coarse == shape else F.interpolate(update, shape))


class DeformationNet(nn.Module):
    """Images and conditions are (B,1,*S) of any shape, `t` is (B,), and fields are in fractions of the side.

    A blank condition is replaced by `null_condition`, if there is one; images then have its shape.
    """

    null_condition: Tensor | None

    def __init__(
        self, dims: int, settings: NetworkSettings, text_width: int = 0, null_condition: Tensor | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("null_condition", null_condition, persistent=False)
        widths, blocks = settings.widths, settings.blocks
        transposed = nn.ConvTranspose2d if dims == 2 else nn.ConvTranspose3d
        self.passes = settings.passes
        self.stride = settings.patch * 2 ** len(widths)
        self.layout = torch.channels_last if dims == 2 else torch.channels_last_3d
        self.stem = _conv(dims)(1, widths[0], settings.patch + 2, stride=settings.patch, padding=1)
        self.encoder = nn.ModuleList(
            Stage(dims, before, width, blocks, normalise=True)
            for before, width in zip([widths[0], *widths], widths, strict=False)
        )
        self.down = nn.ModuleList(_conv(dims)(width, width, 4, stride=2, padding=1) for width in widths)
        self.bottleneck = Stage(dims, widths[-1], widths[-1], blocks, normalise=True, multiply=True)
        self.attention = MutualAttention(widths[-1])
        belows = [*widths[1:], 2 * widths[-1]]
        self.up = nn.ModuleList(
            transposed(below, width, 4, stride=2, padding=1) for below, width in zip(belows, widths, strict=True)
        )
        # Each takes the level below, both skips, and the forces of the features and of the pooled intensities.
        self.decoder = nn.ModuleList(Stage(dims, 3 * w + 2 * dims, w, blocks, normalise=False) for w in widths)
        self.heads = nn.ModuleList(Head(dims, width + 2 * dims) for width in widths)
        self.gain_code = nn.Parameter(torch.randn(TIME_CODE_WIDTH))
        self.text_width = text_width
        if text_width:
            self.null_text = nn.Parameter(torch.zeros(text_width))
            self.text_projection = nn.Linear(text_width, TIME_CODE_WIDTH)
            self.image_projection = nn.Linear(widths[-1], text_width)

    def forward(
        self, image: Tensor, condition: Tensor, t: Tensor, text: Text | None = None, gain: float = 1.0
    ) -> Tensor:
        """The field that undoes one step of deformation, or with a `gain`, about that many steps at once."""
        condition = self._filled(condition)
        code = self._code(t, text) + math.log(gain) * self.gain_code
        unit = _per_channel(gain * OUTPUT_UNIT * ((t[:, None] + 1) / TIME_STEPS) ** 0.6, image)
        total = self._predict(image, condition, code, unit)
        for _ in range(self.passes - 1):
            total = compose(total, self._predict(pull(image, total), condition, code, unit))
        return total

    def embed(self, image: Tensor, condition: Tensor, t: Tensor) -> Tensor:
        """(B, text_width), to be compared with text vectors. Never sees the text."""
        bottom, _ = self._encode(self._stack(image, self._filled(condition)), self._code(t, None))
        return self.image_projection(bottom[: len(image)].flatten(2).mean(2))

    def _filled(self, condition: Tensor) -> Tensor:
        if self.null_condition is None:
            return condition
        return torch.where(_is_given(condition), condition, self.null_condition)

    def _code(self, t: Tensor, text: Text | None) -> Tensor:
        code = sinusoids(t.float(), TIME_CODE_WIDTH)
        if not self.text_width:
            return code
        vectors = self.null_text if text is None else torch.where(text.present[:, None], text.vectors, self.null_text)
        return code + self.text_projection(vectors)

    def _stack(self, image: Tensor, condition: Tensor) -> Tensor:
        """One batch for the shared encoder. Instance norm needs two voxels per axis at the bottleneck."""
        extra = [max(-side % self.stride, 2 * self.stride - side) for side in image.shape[2:]]
        return F.pad(torch.cat([image, condition]), [amount for after in reversed(extra) for amount in (0, after)])

    def _encode(self, both: Tensor, code: Tensor) -> tuple[Tensor, list[Tensor]]:
        code = code.repeat(2, 1)
        both = self.stem(both).contiguous(memory_format=self.layout)
        skips = []
        for stage, down in zip(self.encoder, self.down, strict=True):
            skips.append(stage(both, code).contiguous(memory_format=self.layout))
            both = down(skips[-1])
        return self.attention(self.bottleneck(both, code)), skips

    def _predict(self, image: Tensor, condition: Tensor, code: Tensor, unit: Tensor) -> Tensor:
        both = self._stack(image, condition)
        bottom, skips = self._encode(both, code)
        x = torch.cat(bottom.chunk(2), dim=1)
        has_condition = _is_given(condition)
        intensity_force = has_condition * matching_force(*both.chunk(2))
        step = None
        for up, stage, head, skip in reversed(list(zip(self.up, self.decoder, self.heads, skips, strict=True))):
            shape = skip.shape[2:]
            forces = has_condition * matching_force(*skip.chunk(2)), area_mean(intensity_force, shape)
            x = stage(self._join(up(x), *skip.chunk(2), *forces), code)
            # Every level adds to the field, so smooth motion need not be learnt through the finer ones.
            detail = head(self._join(x, *forces), code)
            step = detail if step is None else detail + resize(step, shape, align_corners=False)
        assert step is not None
        step = region(resize(step.contiguous(), both.shape[2:], align_corners=False), map(slice, image.shape[2:]))
        limit = 1 - 1 / axis_lengths(step)
        return (unit * step).clamp(-limit, limit)

    def _join(self, *features: Tensor) -> Tensor:
        return torch.cat(features, dim=1).contiguous(memory_format=self.layout)
