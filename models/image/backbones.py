"""Any transformers vision model as a feature extractor, built from a description of JSON values with no download."""

import inspect
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engines.errors import UserError
from models.image.bicubic import BicubicByMatrices


def network_config(description: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig

    # Underscored keys choose implementations, some of which are fetched from the Hub: not a checkpoint's to set.
    values = {k: v for k, v in description["config"].items() if not k.startswith("_") and "implementation" not in k}
    return AutoConfig.for_model(**values)


class Backbone(nn.Module):
    """Takes images (B, bands, H, W) in about 0..1. When `frozen`, it stays in eval mode and gets no gradients.

    The network sees three bands at a time, and their features are joined. So its weights stay as they were published,
    and the first three bands give just what a photo would.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, description: Mapping[str, Any], image_size: int, frozen: bool = False, bands: int = 3, network: Any = None
    ) -> None:
        """Without a `network`, the weights are random."""
        from transformers import AutoModel

        super().__init__()
        self.network = (network or AutoModel.from_config(network_config(description), trust_remote_code=False)).float()
        config, accepted = self.network.config, inspect.signature(self.network.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in accepted else {}
        self._shuffles = "noise" in accepted and getattr(config, "mask_ratio", None) == 0
        patch = getattr(config, "patch_size", None)
        self._patch = patch if isinstance(patch, int) and not hasattr(config, "depths") else None
        self._fits_patches = description["fits_patches"]
        triples = [[min(first + step, bands - 1) for step in range(3)] for first in range(0, bands, 3)]
        if bands == 2:  # as a colour they would be two halves of a photo
            triples = [[0] * 3, [1] * 3]
        self._channels = [triple[channel] for triple in triples for channel in description["channels"]]
        self.register_buffer("mean", torch.tensor(description["mean"]).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(description["std"]).view(-1, 1, 1), persistent=False)
        self.frozen = frozen
        self.network.requires_grad_(not frozen)
        self.network.eval()
        with torch.no_grad():  # configs name their width in too many ways to read it off them
            try:
                output = self._run(torch.zeros(1, bands, image_size, image_size))
            except (ValueError, RuntimeError, TypeError) as error:
                raise UserError(
                    f"task.backbone: a '{config.model_type}' model cannot take {image_size} px images ({error}). "
                    "Change the size, or choose another."
                ) from error
        self.width: int = self._pooled(output).numel()
        self.map_width: int = (
            len(triples) * output.last_hidden_state.shape[1 if output.last_hidden_state.ndim == 4 else 2]
        )
        self.train()

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self.network.train(mode and not self.frozen)
        return self

    def forward(self, images: Tensor) -> Tensor:
        """(B, width)."""
        return self._pooled(self._run(images)).reshape(len(images), -1)

    def feature_map(self, images: Tensor) -> Tensor:
        """The last layer as (B, map_width, h, w), whose cells together cover the image."""
        hidden = self._run(images).last_hidden_state
        if hidden.ndim == 3:
            height, width = self._size_seen(images)
            if self._patch:
                rows, columns = height // self._patch, width // self._patch
            else:  # hierarchical: each stage merges tokens
                stride = 2 ** round(math.log2(height * width / hidden.shape[1]) / 2)
                rows, columns = math.ceil(height / stride), math.ceil(width / stride)
            hidden = hidden[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))  # less class tokens
        return hidden.unflatten(0, (len(images), -1)).flatten(1, 2)

    def _size_seen(self, images: Tensor) -> list[int]:
        """A transformer drops what is left over beside its last whole patch."""
        patch = self._patch if self._fits_patches and self._patch else 1
        return [max(round(side / patch), 1) * patch for side in images.shape[-2:]]

    def _run(self, images: Tensor) -> Any:
        if (size := self._size_seen(images)) != list(images.shape[-2:]):
            images = F.interpolate(images, size, mode="bicubic")
        pixels = (images[:, self._channels].reshape(-1, 3, *size) - self.mean) / self.std
        options: dict[str, Any] = dict(self._options)
        if self._shuffles and self._patch:  # a masked autoencoder sorts its patches by this
            patches = (size[0] // self._patch) * (size[1] // self._patch)
            options["noise"] = torch.arange(patches, device=images.device).expand(len(pixels), -1)
        needs_exact_backward = images.is_cuda and torch.are_deterministic_algorithms_enabled() and not self.frozen
        with BicubicByMatrices() if needs_exact_backward else nullcontext():
            return self.network(pixel_values=pixels, **options)

    @staticmethod
    def _pooled(output: Any) -> Tensor:
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            pooled = getattr(output, "pooler_output", None)
            return hidden.mean(dim=(2, 3)) if pooled is None else pooled.flatten(1)
        # Not `pooler_output`, which in some checkpoints passes through a layer that was never trained.
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(dim=1)], dim=1)
