"""What training, evaluation and inference share: which part of a file is used, and how its views become a class."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from data.fusion.batch_files import Selection, Views
from funcs.fusion.settings import FusionSettings
from models.fusion import blending

_POINTS_PER_FORWARD = 8192  # outside training


def known_class_names(settings: FusionSettings, facts: Mapping[str, Any]) -> list[str]:
    """Empty when only the data can tell."""
    return settings.class_names or facts.get("class_names", [])


def selection(settings: FusionSettings, class_names: Sequence[str]) -> Selection:
    cues = settings.cues if settings.rule == "learned" else []
    return Selection(cues, settings.max_views, len(class_names), settings.ignore_labels, settings.file_cues)


def decide(rule: str, model: Any, views: Views) -> tuple[blending.Decision, Tensor | None]:
    """Each point's class, and the log weights of the views if they are learned."""
    if rule != "learned":
        return blending.RULES[rule](views.probs, views.mask), None
    chunks = (tensor.split(_POINTS_PER_FORWARD) for tensor in (views.cues, views.probs, views.mask))
    log_weights = torch.cat([model(*chunk) for chunk in zip(*chunks, strict=True)])
    return blending.weighted(views.probs, views.mask, log_weights), log_weights
