"""Any transformers vision model as a feature extractor.

`describe_backbone` reads what is needed to rebuild one, as JSON values to keep in a checkpoint. `Backbone` then builds
it with no download, and `load_pretrained` fills in the published weights.
"""

import inspect
import json
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import UserError
from models.image.bicubic import BicubicByMatrices

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def describe_backbone(name: str) -> dict[str, Any]:
    """The architecture and input normalisation of a Hub model or a saved folder."""
    from transformers import AutoConfig
    from transformers.image_processing_base import ImageProcessingMixin

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"task.backbone: cannot load '{name}' ({str(error).splitlines()[0]}). "
            "Give a Hugging Face model name, or a folder written by save_pretrained."
        ) from error
    try:  # only the file is read: the processor classes themselves want torchvision
        processor = ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        processor = {}
    values = json.loads(getattr(config, "vision_config", config).to_json_string(use_diff=False))
    return {
        "config": {key: value for key, value in values.items() if key not in ("id2label", "label2id", "auto_map")},
        "mean": processor.get("image_mean", IMAGENET_MEAN),
        "std": processor.get("image_std", IMAGENET_STD),
    }


class Backbone(nn.Module):
    """Takes RGB images (B, 3, H, W) in 0..1. When `frozen`, it stays in eval mode and gets no gradients."""

    mean: Tensor
    std: Tensor

    def __init__(self, description: Mapping[str, Any], image_size: int, frozen: bool = False) -> None:
        from transformers import AutoConfig, AutoModel

        super().__init__()
        # Underscored keys choose implementations, some of which are fetched from the Hub: not a checkpoint's to set.
        values = {k: v for k, v in description["config"].items() if not k.startswith("_") and "implementation" not in k}
        self.network = AutoModel.from_config(AutoConfig.for_model(**values), trust_remote_code=False).float()
        accepted = inspect.signature(self.network.forward).parameters
        if "pixel_values" not in accepted:
            raise UserError(f"task.backbone: a '{values['model_type']}' model takes no images. Choose a vision model.")
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in accepted else {}
        self.register_buffer("mean", torch.tensor(description["mean"]).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(description["std"]).view(-1, 1, 1), persistent=False)
        self.frozen = frozen
        self.network.requires_grad_(not frozen)
        self.network.eval()
        with torch.no_grad():  # configs name their width in too many ways to read it off them
            blank = torch.zeros(1, 3, image_size, image_size)
            try:
                output = self._run(blank)
            except (ValueError, RuntimeError) as error:
                raise UserError(
                    f"task.backbone cannot take {image_size} px images ({error}). Change the size."
                ) from error
        self.width: int = self._pooled(output).shape[1]
        self.map_width: int = output.last_hidden_state.shape[1 if output.last_hidden_state.ndim == 4 else 2]
        self.train()

    def load_pretrained(self, name: str) -> None:
        try:
            pretrained = type(self.network).from_pretrained(name, config=self.network.config)
        except OSError as error:
            raise UserError(f"task.backbone: cannot load the weights of '{name}' ({error}).") from error
        self.network.load_state_dict(pretrained.state_dict())

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self.network.train(mode and not self.frozen)
        return self

    def forward(self, images: Tensor) -> Tensor:
        """(B, width)."""
        return self._pooled(self._run(images))

    def feature_map(self, images: Tensor) -> Tensor:
        """The last layer as (B, map_width, h, w)."""
        hidden = self._run(images).last_hidden_state
        if hidden.ndim == 4:
            return hidden
        height, width = images.shape[-2:]
        config = self.network.config
        stride = getattr(config, "patch_size", None)
        if isinstance(stride, int) and not hasattr(config, "depths"):
            rows, columns = height // stride, width // stride
        else:  # hierarchical: each stage merges tokens
            stride = 2 ** round(math.log2(height * width / hidden.shape[1]) / 2)
            rows, columns = math.ceil(height / stride), math.ceil(width / stride)
        return hidden[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))  # less class tokens

    def _run(self, images: Tensor) -> Any:
        needs_exact_backward = images.is_cuda and torch.are_deterministic_algorithms_enabled() and not self.frozen
        with BicubicByMatrices() if needs_exact_backward else nullcontext():
            return self.network(pixel_values=(images - self.mean) / self.std, **self._options)

    @staticmethod
    def _pooled(output: Any) -> Tensor:
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            pooled = getattr(output, "pooler_output", None)
            return hidden.mean(dim=(2, 3)) if pooled is None else pooled.flatten(1)
        # Not `pooler_output`, which in some checkpoints passes through a layer that was never trained.
        return torch.cat([hidden[:, 0], hidden[:, 1:].mean(dim=1)], dim=1)
