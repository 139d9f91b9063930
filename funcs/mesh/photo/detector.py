"""People's boxes, from any transformers object detector that has a class named "person"."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from engines import UserError
from engines.hub import from_pretrained

KEY = "task.detector.model"
MOST_ENLARGEMENT, LEAST_SIZE = 1.6, 320  # a small photo gains nothing from more

# Names in timm's ResNet, as DETR (Carion et al., 2020) stores them, and in transformers' own.
_TIMM_NAMES = {
    r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
    r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    **{rf"\.model\.layer{stage + 1}\.": f".model.encoder.stages.{stage}.layers." for stage in range(4)},
    **{rf"\.conv{layer + 1}\.": f".layer.{layer}.convolution." for layer in range(3)},
    **{rf"\.bn{layer + 1}\.": f".layer.{layer}.normalization." for layer in range(3)},
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


def load_whole(kind: Any, name: str, key: str, **options: Any) -> nn.Module:
    """A pretrained model, none of whose weights is left random."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its table of unused tensors would alarm; missing ones are checked here
    try:
        model, report = from_pretrained(kind, name, key, output_loading_info=True, **options)
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{key}: '{name}' lacks {len(missing)} weights, such as {missing[0]}. Choose a trained model.")
    return model


def _without_timm(config: Any) -> dict[str, Any]:
    """timm needs torchvision, and transformers has the same ResNet. Returns the options that load it."""
    from transformers import ResNetConfig

    backbone = getattr(config, "backbone_config", None)
    depths = _RESNET_DEPTHS.get(getattr(backbone, "backbone", ""))
    if config.model_type != "detr" or not depths or getattr(backbone, "output_stride", None):
        return {}
    config.backbone_config = ResNetConfig(depths=depths, out_features=["stage4"])
    return {"key_mapping": _TIMM_NAMES}


def _fold_norms(model: nn.Module) -> None:
    """Folding the frozen batch norms into the convolutions saves a fifth of the time on a CPU."""
    for layer in model.modules():
        norm: Any = getattr(layer, "normalization", None)
        if isinstance(convolution := getattr(layer, "convolution", None), nn.Conv2d) and hasattr(norm, "running_var"):
            statistics = (norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5), norm.weight, norm.bias)
            folded = nn.utils.fuse_conv_bn_weights(convolution.weight, convolution.bias, *statistics)
            convolution.weight, convolution.bias = folded
            layer.normalization = nn.Identity()


class Detector(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection

        super().__init__()
        config = from_pretrained(AutoConfig, name, KEY)
        self.person = next((int(n) for n, label in (config.id2label or {}).items() if label.lower() == "person"), -1)
        if self.person < 0:
            raise UserError(f"{KEY}: '{name}' has no class named 'person'. Choose a detector trained on COCO.")
        self.processor = from_pretrained(AutoImageProcessor, name, KEY)
        self.network = load_whole(AutoModelForObjectDetection, name, KEY, **_without_timm(config), config=config)
        _fold_norms(self.network)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Image.Image, size: int, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Boxes (N, 4) as left, top, right and bottom, and their scores, best first.

        A detector that takes any shape sees about `size`² pixels; another resizes as it was trained to.
        """
        options, (width, height) = {}, image.size
        if self.processor.size.get("shortest_edge"):
            side = math.sqrt(width * height)
            zoom = min(size, max(LEAST_SIZE, MOST_ENLARGEMENT * side)) / side
            shape = [min(max(32, round(zoom * length)), 3 * size) for length in (width, height)]
            image = image.resize((shape[0], shape[1]), Image.Resampling.BILINEAR, reducing_gap=2)
            options = {"do_resize": False}
        pixels = self.processor(image, return_tensors="pt", **options)["pixel_values"]
        raw = self.network(pixels.to(next(self.parameters()).device, memory_format=torch.channels_last))
        raw.logits, raw.pred_boxes = raw.logits.float(), raw.pred_boxes.float()
        (found,) = self.processor.post_process_object_detection(raw, threshold, [(height, width)])
        boxes, scores = (found[key][found["labels"] == self.person].cpu().numpy() for key in ("boxes", "scores"))
        boxes, order = boxes.clip(0, np.array([width, height] * 2, np.float32)), np.argsort(-scores, kind="stable")
        order = order[(boxes[order, 2:] > boxes[order, :2]).all(1)]
        return boxes[order], scores[order]
