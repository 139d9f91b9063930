"""Building blocks: MLPs, sine positions, attention, and DINOv2's transformer block on packed sequences."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.devices import sent

ENCODER_EPS = 1e-6


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, depth: int) -> None:
        super().__init__()
        widths = [inputs, *[hidden] * (depth - 1), outputs]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    @property
    def last(self) -> nn.Linear:
        layer = self.layers[-1]
        assert isinstance(layer, nn.Linear)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x.relu() if index else x)
        return x


def sine_frequencies(width: int, device: torch.device | None = None) -> Tensor:
    return 2 * math.pi / 20 ** (torch.arange(width // 4, device=device) * 4 / width)


def sine_position(xy: Tensor, width: int) -> Tensor:
    """(..., 2) -> (..., width): y's half, then x's, each interleaving sines and cosines."""
    angles = xy.flip(-1)[..., None] * sine_frequencies(width, xy.device)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, N, D) -> (B, heads, N, D / heads)."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def attend(queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None) -> Tensor:
    """Attention on split heads, which are joined again."""
    return functional.scaled_dot_product_attention(queries, keys, values, allowed).transpose(1, 2).flatten(2)


def flat_indices(chosen: Tensor) -> Tensor:
    return chosen.flatten().nonzero()[:, 0]


class Packing:
    """Sequences of different lengths stored end to end, so that only attention pays for padding."""

    def __init__(self, lengths: Tensor, device: torch.device | None = None) -> None:
        """`device` is that of the sequences. With `lengths` on the host, nothing waits for it."""
        self.shape = (len(lengths), int(lengths.max()))
        present = torch.arange(self.shape[1]) < lengths.cpu()[:, None]
        self.present = sent(present, device or lengths.device)
        self._slots = sent(flat_indices(present), device or lengths.device)
        self._is_full = len(self._slots) == self.present.numel()
        self.key_mask = None if self._is_full else self.present[:, None, None]

    def pad(self, packed: Tensor) -> Tensor:
        """(total, ...) -> (B, longest, ...), with zeros after each sequence."""
        if not self._is_full:
            packed = packed.new_zeros(self.present.numel(), *packed.shape[1:]).index_copy_(0, self._slots, packed)
        return packed.unflatten(0, self.shape)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self._is_full else padded.flatten(0, 1).index_select(0, self._slots)


class EncoderBlock(nn.Module):
    """A pre-norm ViT block with LayerScale, as in DINOv2 (Oquab et al., 2023)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, ENCODER_EPS)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.attention_gain = nn.Parameter(torch.ones(width))
        self.norm2 = nn.LayerNorm(width, ENCODER_EPS)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.mlp_gain = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor, packing: Packing) -> Tensor:
        queries, keys, values = split_heads(packing.pad(self.qkv(self.norm1(tokens))), 3 * self.heads).chunk(3, 1)
        attended = packing.pack(attend(queries, keys, values, packing.key_mask))
        tokens = tokens + self.attention_gain * self.attention_out(attended)
        return tokens + self.mlp_gain * self.fc2(functional.gelu(self.fc1(self.norm2(tokens))))
