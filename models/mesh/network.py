"""SAT-HMR (Su, Ma, Su and Wang, CVPR 2025): one image in, every person's box, pose, shape and position out."""

import math
from dataclasses import dataclass

import torch
from roma import rotvec_to_rotmat
from torch import Tensor, nn

from models.mesh.architecture import Architecture
from models.mesh.body import BONES, SHAPES
from models.mesh.camera import focal_length
from models.mesh.decoder import Decoder
from models.mesh.denoising import NoisyQueries
from models.mesh.encoder import PRIOR_LOGIT, Encoder, Encoding
from models.mesh.layers import MLP
from models.mesh.rotations import matrix_to_six


@dataclass
class Prediction:
    """Float32, indexed [decoder layer, image, query]. The last layer is the answer. Noisy queries come last."""

    logits: Tensor  # (L, B, Q): confidence before the sigmoid
    boxes: Tensor  # (L, B, Q, 4): cx, cy, w, h over input_size
    poses: Tensor  # (L, B, Q, 24, 6): see `six_to_matrix`
    shapes: Tensor  # (L, B, Q, 10)
    translations: Tensor  # (L, B, Q, 3): metres, for a camera with the assumed field of view
    encoding: Encoding


class SatHmr(nn.Module):
    mean_pose: Tensor
    mean_shape: Tensor

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.sizes = sizes
        width, layers = sizes.decoder_width, range(sizes.decoder_depth)
        self.encoder = Encoder(sizes)
        self.decoder = Decoder(sizes)
        self.query_content = nn.Parameter(0.1 * torch.randn(sizes.queries, width))
        # Anchors start spread over the image, at a third of its size.
        centres = torch.quasirandom.SobolEngine(2).draw(sizes.queries + 1)[1:].logit()
        self.anchor_logits = nn.Parameter(torch.cat([centres, torch.full_like(centres, -0.7)], 1))
        self.noisy_content = nn.Linear(3 * BONES + SHAPES, width)
        self.pose_heads = nn.ModuleList(MLP(width, width, 6 * BONES, 6) for _ in layers)
        self.shape_heads = nn.ModuleList(MLP(width, width, SHAPES, 5) for _ in layers)
        self.camera_head = MLP(width, width // 2, 3, 3)
        self.confidence_head = nn.Linear(width, 1)
        nn.init.constant_(self.confidence_head.bias, PRIOR_LOGIT)
        for heads in (self.pose_heads, self.shape_heads, self.camera_head):
            for head in heads.modules():
                if isinstance(head, MLP):
                    _start_transparent(head)

        upright = torch.zeros(BONES, 3)
        upright[0, 0] = math.pi
        self.register_buffer("mean_pose", matrix_to_six(rotvec_to_rotmat(upright)).flatten())
        self.register_buffer("mean_shape", torch.zeros(SHAPES))

    def forward(
        self,
        images: Tensor,
        image_sizes: Tensor,
        routing_map: Tensor | None = None,
        noisy: NoisyQueries | None = None,
    ) -> Prediction:
        """`images` (B, 3, H, W) are uint8 RGB, padded right and below with black to a multiple of `pad_multiple`.

        `image_sizes` (B, 2) are their heights and widths before padding. An image's result does not depend on the rest
        of its batch.
        """
        encoding = self.encoder(images, image_sizes, routing_map)
        content = self.query_content.expand(len(images), -1, -1)
        anchors = self.anchor_logits.sigmoid().expand(len(images), -1, -1)
        allowed = None
        if noisy is not None:
            content = torch.cat([content, self.noisy_content(noisy.parameters)], 1)
            anchors = torch.cat([anchors, noisy.anchors], 1)
            allowed = noisy.attention_mask(self.sizes.queries)
        states, boxes = self.decoder(content, anchors, encoding, allowed)

        with torch.autocast(images.device.type, enabled=False):
            poses = _accumulate(self.mean_pose, self.pose_heads, states).unflatten(-1, (BONES, 6))
            shapes = _accumulate(self.mean_shape, self.shape_heads, states)
            offsets, nearness = self.camera_head(states).split([2, 1], -1)
            translations = torch.cat([offsets, torch.full_like(nearness, 2 * focal_length(1))], -1)
            translations = translations / (2 * nearness.sigmoid() + 1e-6)
            return Prediction(self.confidence_head(states)[..., 0], boxes, poses, shapes, translations, encoding)


def _accumulate(start: Tensor, heads: nn.ModuleList, states: Tensor) -> Tensor:
    sums = [start]
    for head, state in zip(heads, states, strict=True):
        sums.append(sums[-1] + head(state))
    return torch.stack(sums[1:])


@torch.no_grad()
def _start_transparent(head: MLP) -> None:
    """Make a deep head start as a small linear map: PyTorch's default shrinks its input 2.4-fold per layer.

    The first layer emits each feature with both signs, so the ReLU loses nothing, and the middle layers pass them on.
    """
    first, *middle, last = (layer for layer in head.layers if isinstance(layer, nn.Linear))
    half = first.out_features // 2
    nn.init.orthogonal_(first.weight[:half])
    first.weight[half : 2 * half] = -first.weight[:half]
    for layer in middle:
        nn.init.eye_(layer.weight)
    last.weight.mul_(0.1)
    for layer in (first, *middle, last):
        layer.bias.zero_()
