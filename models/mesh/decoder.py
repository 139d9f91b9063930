"""A DAB-DETR decoder (Liu et al., ICLR 2022): each query is a content vector and an anchor box, refined per layer."""

import math

import torch
from torch import Tensor, nn

from models.mesh.architecture import Architecture
from models.mesh.encoder import Encoding
from models.mesh.layers import MLP, attend, sine_frequencies, sine_position, split_heads


def logit(probability: Tensor) -> Tensor:
    return (probability.clamp(min=1e-5) / (1 - probability).clamp(min=1e-5)).log()


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.query_position, self.key, self.key_position, self.value, self.out = (
            nn.Linear(width, width) for _ in range(6)
        )

    def forward(self, content: Tensor, anchor_code: Tensor, allowed: Tensor | None) -> Tensor:
        queries = split_heads(self.query(content) + self.query_position(anchor_code), self.heads)
        keys = split_heads(self.key(content) + self.key_position(anchor_code), self.heads)
        return self.out(attend(queries, keys, split_heads(self.value(content), self.heads), allowed))


class CrossAttention(nn.Module):
    """Each head compares content with content and position with position."""

    def __init__(self, width: int, heads: int, is_first: bool) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.query_sine, self.key, self.key_position, self.value, self.out = (
            nn.Linear(width, width) for _ in range(6)
        )
        self.query_position = nn.Linear(width, width) if is_first else None
        self._start_local(width)

    @torch.no_grad()
    def _start_local(self, width: int, gain: float = 1.5, reach: float = 0.08) -> None:
        """Aim each head at its own point on a circle of radius `reach` (of the input size) around the anchor.

        With random projections, a query spends its first thousands of steps learning where to look. Here both
        projections pick the fastest sine waves, and the query's are phase-shifted, so that their product peaks there.
        """
        head_width = width // self.heads
        for layer in (self.query_sine, self.key_position):
            layer.weight.mul_(0.1)
            layer.bias.zero_()
        frequencies = sine_frequencies(width, torch.device("cpu")).tolist()
        for head in range(self.heads):
            bearing = 2 * math.pi * (head + 0.5) / self.heads
            for axis, offset in enumerate((reach * math.sin(bearing), reach * math.cos(bearing))):
                for wave in range(head_width // 4):
                    row, column = head * head_width + 4 * wave + 2 * axis, axis * width // 2 + 2 * wave
                    block = (slice(row, row + 2), slice(column, column + 2))
                    sin, cos = math.sin(frequencies[wave] * offset), math.cos(frequencies[wave] * offset)
                    self.query_sine.weight[block] += gain * torch.tensor([[cos, sin], [-sin, cos]])
                    self.key_position.weight[block] += gain * torch.eye(2)

    def forward(self, content: Tensor, anchor_code: Tensor, centre_code: Tensor, encoding: Encoding) -> Tensor:
        queries, keys = self.query(content), self.key(encoding.memory)
        key_positions = self.key_position(encoding.positions)
        if self.query_position is not None:
            queries, keys = queries + self.query_position(anchor_code), keys + key_positions
        queries = torch.cat([split_heads(part, self.heads) for part in (queries, self.query_sine(centre_code))], -1)
        keys = torch.cat([split_heads(part, self.heads) for part in (keys, key_positions)], -1)
        values = split_heads(self.value(encoding.memory), self.heads)
        return self.out(attend(queries, keys, values, encoding.present[:, None, None]))


class DecoderLayer(nn.Module):
    def __init__(self, sizes: Architecture, is_first: bool) -> None:
        super().__init__()
        width = sizes.decoder_width
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.self_attention = SelfAttention(width, sizes.decoder_heads)
        self.cross_attention = CrossAttention(width, sizes.decoder_heads, is_first)
        self.feedforward = MLP(width, sizes.feedforward_width, width, 2)

    def forward(
        self, content: Tensor, anchor_code: Tensor, centre_code: Tensor, encoding: Encoding, allowed: Tensor | None
    ) -> Tensor:
        content = content + self.self_attention(self.norm1(content), anchor_code, allowed)
        content = content + self.cross_attention(self.norm2(content), anchor_code, centre_code, encoding)
        return content + self.feedforward(self.norm3(content))


class Decoder(nn.Module):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.width = width = sizes.decoder_width
        self.layers = nn.ModuleList(DecoderLayer(sizes, index == 0) for index in range(sizes.decoder_depth))
        self.norm = nn.LayerNorm(width)
        self.anchor_encoder = MLP(2 * width, width, width, 2)
        self.centre_gain = MLP(width, width, width, 2)
        self.reference_size = MLP(width, width, 2, 2)
        box_heads = [MLP(width, width, 4, 3) for _ in self.layers]
        self.box_heads = nn.ModuleList(box_heads)
        for head in (*box_heads, self.centre_gain):
            nn.init.zeros_(head.last.weight)
            nn.init.zeros_(head.last.bias)
        nn.init.ones_(self.centre_gain.last.bias)

    def forward(
        self, content: Tensor, anchors: Tensor, encoding: Encoding, allowed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Every layer's normalised state (L, B, Q, D) and box (L, B, Q, 4), in float32."""
        states, boxes = [], [anchors]
        for index, (layer, box_head) in enumerate(zip(self.layers, self.box_heads, strict=True)):
            centre_code = sine_position(anchors[..., :2], self.width)
            anchor_code = self.anchor_encoder(torch.cat([centre_code, sine_position(anchors[..., 2:], self.width)], -1))
            if index:
                centre_code = centre_code * self.centre_gain(content)
            # A narrow anchor sharpens attention along that axis. The code's first half is y's.
            sharpness = (self.reference_size(content).sigmoid() / anchors[..., 2:].clamp(min=1e-4)).flip(-1)
            centre_code = (centre_code.unflatten(-1, (2, -1)) * sharpness[..., None]).flatten(-2)
            content = layer(content, anchor_code, centre_code, encoding, allowed)
            with torch.autocast(content.device.type, enabled=False):  # bf16 would round boxes to several pixels
                states.append(self.norm(content.float()))
                boxes.append((logit(boxes[-1]) + box_head(states[-1])).sigmoid())
            anchors = boxes[-1].detach()
        return torch.stack(states), torch.stack(boxes[1:])
