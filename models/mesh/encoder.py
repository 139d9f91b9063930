"""The ViT encoder. Scale-adaptive: small people get 14-px tokens, large people 28-px, and background 56-px.

Which tokens exist decides every shape, so that is worked out on the host: the `chosen` grids and `owners` live there.
The host waits for a device twice, to read the images' sizes and the scale map.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.devices import constant, sent
from models.mesh.architecture import CELL, PATCH, Architecture
from models.mesh.layers import ENCODER_EPS, MLP, EncoderBlock, Packing, flat_indices, sine_position

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PRIOR_LOGIT = -math.log(99)  # a probability of 0.01


@dataclass
class Encoding:
    """Each image's tokens, which tile its padded area once, padded to the batch's longest sequence."""

    memory: Tensor  # (B, N, decoder_width)
    positions: Tensor  # (B, N, decoder_width)
    centres: Tensor  # (B, N, 2): x, y over input_size
    levels: Tensor  # (B, N): 0, 1, 2 for 14, 28, 56 px
    present: Tensor  # (B, N) bool
    map_logits: Tensor | None  # (B, H / 28, W / 28, 2): person confidence and scale; None in the dense variant


def normalise(images: Tensor) -> Tensor:
    """uint8 RGB (B, 3, H, W) -> float32 with ImageNet's statistics."""
    mean, std = constant((IMAGENET_MEAN, IMAGENET_STD), images.device)[..., None, None]
    return images.float().sub_(255 * mean).div_(255 * std)


def resize_table(table: Tensor, side: int) -> Tensor:
    """A square position table (rows, columns, D) at another resolution, by bicubic interpolation.

    It is applied as two matrix products, because the backward pass of `interpolate` is not deterministic on a GPU.
    """
    with torch.autocast(table.device.type, enabled=False):
        identity = torch.eye(len(table), dtype=table.dtype, device=table.device)
        blend = functional.interpolate(identity[None, None], (side, len(table)), mode="bicubic")[0, 0]
        return blend @ torch.tensordot(blend, table, 1)


def inside_grid(sizes: Tensor, multiple: int, step: int, rows: int, columns: int) -> Tensor:
    """(B, rows, columns): the `step`-px squares inside each (height, width) once it is padded to `multiple`."""
    extent = (sizes + multiple - 1) // multiple * multiple // step
    in_rows = torch.arange(rows, device=sizes.device) < extent[:, :1]
    in_columns = torch.arange(columns, device=sizes.device) < extent[:, 1:]
    return in_rows[:, :, None] & in_columns[:, None, :]


def _double(grid: Tensor) -> Tensor:
    return grid.repeat_interleave(2, 1).repeat_interleave(2, 2)


def _groups(grid: Tensor) -> Tensor:
    """(B, rows, columns, ...) -> (B, rows / 2, 2, columns / 2, 2, ...)."""
    return grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))


def _grid_centres(chosen: Tensor, step: int) -> Tensor:
    return (chosen.nonzero()[:, [2, 1]] + 0.5) * step


def _pick(grid: Tensor, chosen: Tensor) -> Tensor:
    """(B, rows, columns, D) -> (chosen, D)."""
    return grid.flatten(0, 2).index_select(0, sent(flat_indices(chosen), grid.device))


def _run(blocks: Iterable[nn.Module], tokens: Tensor, owners: Tensor, class_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Run each image's class token and its `tokens` (`owners` names their images) as one sequence."""
    images = len(class_tokens)
    owners = torch.cat([torch.arange(images), owners])
    order = owners.argsort(stable=True)
    by_image, back = sent(torch.stack([order, order.argsort()]), tokens.device)
    packing = Packing(owners.bincount(), tokens.device)
    packed = torch.cat([class_tokens, tokens]).index_select(0, by_image)
    for block in blocks:
        packed = block(packed, packing)
    restored = packed.index_select(0, back)
    return restored[images:], restored[:images]


class Encoder(nn.Module):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.sizes = sizes
        width, side = sizes.encoder_width, sizes.input_size // PATCH
        # Without pretrained weights, a table that starts as sine waves gives the decoder positions from step one.
        steps = (torch.arange(side) + 0.5) / side
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
        self.position_table = nn.Parameter(sine_position(4 * grid - 2, width) / 2)
        self.class_token = nn.Parameter(torch.zeros(1, width))
        self.patch_embedding = nn.Linear(3 * PATCH**2, width)
        self.blocks = nn.ModuleList(EncoderBlock(width, sizes.encoder_heads) for _ in range(sizes.encoder_depth))
        self.norm = nn.LayerNorm(width, ENCODER_EPS)
        self.to_memory = nn.Linear(width, sizes.decoder_width)
        if sizes.scale_adaptive:
            self.cell_embedding = nn.Linear(3 * PATCH**2, width)
            own_blocks = sizes.early_blocks if sizes.separate_cell_blocks else 0
            self.cell_blocks = nn.ModuleList(EncoderBlock(width, sizes.encoder_heads) for _ in range(own_blocks))
            self.map_norm = nn.LayerNorm(width, ENCODER_EPS)
            self.map_head = MLP(width, width, 2, 4)
            nn.init.constant_(self.map_head.last.bias[:1], PRIOR_LOGIT)
        self.level_vectors = None
        if sizes.scale_adaptive and sizes.level_vectors:
            self.level_vectors = nn.Parameter(0.02 * torch.randn(2 + sizes.pool_background, sizes.decoder_width))

    def forward(self, images: Tensor, image_sizes: Tensor, routing_map: Tensor | None = None) -> Encoding:
        """`routing_map` (B, H / 28, W / 28, 2) replaces the predicted map in choosing the tokens."""
        image_sizes, device = image_sizes.cpu(), images.device
        pixels = normalise(images)
        if self.sizes.scale_adaptive:
            tokens, chosen, map_logits = self._adaptive_tokens(pixels, image_sizes, routing_map)
        else:
            patches = inside_grid(image_sizes, PATCH, PATCH, pixels.shape[2] // PATCH, pixels.shape[3] // PATCH)
            tokens, _ = self._embed_and_run(pixels, patches, self.patch_embedding, self.position_table, self.blocks)
            chosen, map_logits = [patches], None

        owners = torch.cat([grid.nonzero()[:, 0] for grid in chosen])
        centres = [_grid_centres(grid, PATCH << level) / self.sizes.input_size for level, grid in enumerate(chosen)]
        levels = torch.cat([owners.new_full((len(part),), level) for level, part in enumerate(centres)])
        order = sent(owners.argsort(stable=True), device)
        packing = Packing(owners.bincount(), device)
        memory, xy, levels = (
            packing.pad(values.index_select(0, order))
            for values in (self.to_memory(self.norm(tokens)), sent(torch.cat(centres), device), sent(levels, device))
        )
        positions = sine_position(xy, self.sizes.decoder_width)
        if self.level_vectors is not None:
            positions = positions + functional.embedding(levels, self.level_vectors)
        return Encoding(memory, positions, xy, levels, packing.present, map_logits)

    def _embed_and_run(
        self, pixels: Tensor, chosen: Tensor, embedding: nn.Module, table: Tensor, blocks: Iterable[nn.Module]
    ) -> tuple[Tensor, Tensor]:
        """The tokens of the `chosen` (B, rows, columns) 14-px patches after `blocks`, and the class tokens."""
        places = chosen.nonzero()
        images, rows, columns = sent(places, pixels.device).unbind(1)
        patches = pixels.unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH)[images, :, rows, columns]
        # Indexing gives a smaller image the table's top-left corner: positions are never stretched.
        positions = table.flatten(0, 1).index_select(0, rows * len(table) + columns)
        tokens = embedding(patches.flatten(1)) + positions
        return _run(blocks, tokens, places[:, 0], self.class_token.expand(len(pixels), -1))

    def _adaptive_tokens(
        self, pixels: Tensor, image_sizes: Tensor, routing_map: Tensor | None
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The last block's tokens, level by level; the grid of each level's tokens; the scale map's logits."""
        sizes = self.sizes
        early, late = self.blocks[: sizes.early_blocks], self.blocks[sizes.early_blocks :]
        inside = inside_grid(image_sizes, sizes.pad_multiple, CELL, pixels.shape[2] // CELL, pixels.shape[3] // CELL)
        cell_table = resize_table(self.position_table, sizes.input_size // CELL)
        row_pairs = pixels[:, :, ::2] + pixels[:, :, 1::2]
        halved = (row_pairs[..., ::2] + row_pairs[..., 1::2]) / 4  # several times faster than avg_pool2d on a CPU
        cell_tokens, class_tokens = self._embed_and_run(
            halved, inside, self.cell_embedding, cell_table, self.cell_blocks or early
        )
        cells = cell_tokens.new_zeros(inside.numel(), cell_tokens.shape[1])
        cells = cells.index_copy(0, sent(flat_indices(inside), pixels.device), cell_tokens).unflatten(0, inside.shape)
        map_logits = self.map_head(self.map_norm(cells)).float()

        confidence, scale = (map_logits.detach().sigmoid() if routing_map is None else routing_map).cpu().unbind(-1)
        person = inside & (confidence > sizes.person_threshold)
        small = person & (scale < sizes.small_threshold)
        pooled = _groups(inside & ~person).all((2, 4)) & sizes.pool_background
        chosen = [_double(small), inside & ~small & ~_double(pooled), pooled]

        patch_tokens, _ = self._embed_and_run(pixels, chosen[0], self.patch_embedding, self.position_table, early)
        tokens = torch.cat([patch_tokens, _pick(cells, chosen[1]), _pick(_groups(cells).amax((2, 4)), pooled)])
        tokens, _ = _run(late, tokens, torch.cat([grid.nonzero()[:, 0] for grid in chosen]), class_tokens)
        return tokens, chosen, map_logits
