"""The model that `task.backbone` names: what a checkpoint needs to rebuild it, and its published weights."""

import inspect
import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from engines import UserError, warn
from engines.files import digest
from engines.hub import from_pretrained
from models.image.backbones import Backbone, network_config

_KEY = "task.backbone"
_UNUSED_WEIGHTS = ("pooler", "mask_token", "num_batches_tracked")
_TRIED_COLOURS = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (230, 128, 25)]


def describe_backbone(name: str) -> dict[str, Any]:
    """JSON values: the architecture, and what the model's own processor does to a pixel."""
    from transformers import MODEL_MAPPING, AutoConfig

    try:
        whole = from_pretrained(AutoConfig, name, _KEY)
        if whole.model_type == "timm_wrapper" and not find_spec("timm"):
            raise ImportError("timm")
    except ImportError as error:
        raise UserError(f"{_KEY}: '{name}' needs the package timm. Install it with: pip install timm") from error
    config = getattr(whole, "vision_config", whole)
    kind = MODEL_MAPPING.get(type(config), None)
    takes = inspect.signature((kind[0] if isinstance(kind, tuple) else kind).forward).parameters if kind else {}
    if "pixel_values" not in takes or config.is_encoder_decoder or getattr(config, "num_channels", 3) != 3:
        raise UserError(f"{_KEY}: '{name}' is a '{config.model_type}' model, and no encoder of RGB images. Choose one.")
    values = json.loads(config.to_json_string(use_diff=False))
    values = {key: value for key, value in values.items() if key not in ("id2label", "label2id", "auto_map")}
    if "noise" in takes and "mask_ratio" in values:  # a masked autoencoder hides patches in eval mode too
        values["mask_ratio"] = 0.0
    return {"config": values, "fits_patches": True, **_normalisation(_processor(name, whole), name)}


def _processor(name: str, config: Any) -> Any:
    from transformers import IMAGE_PROCESSOR_MAPPING
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    advice = "The model's image processor must be saved with it, and one with no Pillow backend needs torchvision."
    folder = Path(name).expanduser()
    is_bare = folder.is_dir() and not any(folder.glob("*processor_config.json")) and config.model_type != "timm_wrapper"
    if is_bare and (usual := IMAGE_PROCESSOR_MAPPING.get(type(config), {}).get("pil")):
        warn(f"{name} holds no image processor, so {usual.__name__}'s defaults are used. Save the model's own there.")
        return usual()
    return from_pretrained(AutoImageProcessor, name, _KEY, advice=advice)


def _normalisation(processor: Any, name: str) -> dict[str, list[Any]]:
    """Measured, since processors have many keys for it: input channel i is (RGB[channels[i]] - mean[i]) / std[i]."""
    images = [Image.new("RGB", (64, 64), colour) for colour in _TRIED_COLOURS]
    pixels = torch.as_tensor(processor(images, return_tensors="pt").get("pixel_values", [])).double()
    if pixels.ndim == 4 and pixels.shape[1] == 3:
        black, *primaries, mixed = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].numpy()
        gains = np.transpose(primaries - black)  # (its channel, our colour)
        channels = np.abs(gains).argmax(axis=1)
        gain = gains[range(3), channels]
        expected = black + gain * np.array(_TRIED_COLOURS[-1])[channels] / 255
        if sorted(channels) == [0, 1, 2] and (np.abs(mixed - expected) < 1e-3 * np.abs(gain)).all():
            mean, std = (-black / gain).round(6), (1 / gain).round(8)
            return {"channels": channels.tolist(), "mean": mean.tolist(), "std": std.tolist()}
    raise UserError(
        f"{_KEY}: the processor of '{name}', {type(processor).__name__}, does more to an image than resize it and "
        "scale its colours, which Stepkeel does not follow. Choose another model."
    )


def load_backbone(name: str, description: Mapping[str, Any], image_size: int, bands: int = 3) -> Backbone:
    """Frozen, with the published weights."""
    from transformers import AutoModel

    network, report = from_pretrained(
        AutoModel, name, _KEY, config=network_config(description), dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED_WEIGHTS)):
        raise UserError(
            f"{_KEY}: '{name}' lacks {len(missing)} of its network's weights, such as {missing[0]}, which would be "
            "random. Save the whole model there, or choose another."
        )
    return Backbone(description, image_size, True, bands, network)


def weights_digest(backbone: Backbone) -> str:
    """Of the weights that decide the features."""
    state = backbone.network.state_dict()
    used = (state[key] for key in sorted(state) if not any(part in key for part in _UNUSED_WEIGHTS))
    whole = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in used)  # if sharded
    return digest(*(tensor.cpu().contiguous().numpy().data for tensor in whole))
