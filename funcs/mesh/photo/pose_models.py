"""Keypoints from a transformers pose model, such as ViTPose (Xu et al., 2022), which looks once at each box."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from engines import UserError
from engines.hub import from_pretrained
from funcs.mesh.photo.crops import Picture
from funcs.mesh.photo.detector import load_whole
from models.mesh.keypoints import COCO_KEYPOINTS, KEYPOINTS, LIMBS, NAMES, Keypoints, are_one_person, plain_name

KEY = "task.keypoints.model"
LEAST_PEAK, FULL_PEAK = 0.15, 0.85  # these models are trained towards heatmaps that peak at 1


class PoseModel(nn.Module):
    def __init__(self, name: str) -> None:
        import transformers

        super().__init__()
        advice = "Or choose blazepose_full or blazepose_heavy."
        config = from_pretrained(transformers.AutoConfig, name, KEY, advice=advice)
        kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        if kind is None or not kind.__name__.endswith("ForPoseEstimation"):
            raise UserError(f"{KEY}: '{name}' is a {config.model_type} model, which estimates no poses. {advice}")
        places = {plain_name(label): int(number) for number, label in config.id2label.items()}
        if len(places) and not set(NAMES[LIMBS]) <= set(places) and config.num_labels == COCO_KEYPOINTS:
            places = {name: number for number, name in enumerate(NAMES[:COCO_KEYPOINTS])}  # unnamed: COCO's order
        if missing := sorted(set(NAMES[LIMBS]) - set(places)):
            raise UserError(f"{KEY}: '{name}' has no keypoint named {missing[0]}. Choose a model of people's bodies.")
        self._ours = [index for index, name in enumerate(NAMES) if name in places]
        self._theirs = [places[NAMES[index]] for index in self._ours]
        self._has_experts = getattr(config.backbone_config, "num_experts", 1) > 1
        self.processor = from_pretrained(transformers.AutoImageProcessor, name, KEY)
        self.network = load_whole(kind, name, KEY)

    def find(self, picture: Picture, boxes: np.ndarray, looks: int) -> list[Keypoints | None]:
        found: list[Keypoints | None] = []
        for seen in (self._in_box(picture, box) for box in boxes):
            found.append(None if any(other and are_one_person(other, seen.pixels) for other in found) else seen)
        return found

    def follow(self, picture: Picture, expected: Keypoints, mirrored: bool, outline: bool) -> Keypoints:
        box = expected.box
        return self._in_box(picture, box + 0.08 * expected.size * np.array([-1, -1.5, 1, 1]))

    def _in_box(self, picture: Picture, box: np.ndarray) -> Keypoints:
        boxes: Sequence[Any] = [[[*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]]]
        device = next(self.parameters()).device
        inputs = self.processor(picture.image, boxes=boxes, return_tensors="pt").to(device)
        experts = {"dataset_index": torch.zeros(1, dtype=torch.long, device=device)} if self._has_experts else {}
        raw = self.network(**inputs, **experts)
        raw.heatmaps = raw.heatmaps.float()
        ((found,),) = self.processor.post_process_pose_estimation(raw, boxes=boxes)
        pixels, confidences = np.tile((box[:2] + box[2:]) / 2, (KEYPOINTS, 1)), np.zeros(KEYPOINTS)
        pixels[self._ours] = np.nan_to_num(found["keypoints"].numpy()[self._theirs]) + 0.5
        peaks = found["scores"].numpy()[self._theirs]
        confidences[self._ours] = ((peaks - LEAST_PEAK) / (FULL_PEAK - LEAST_PEAK)).clip(0.01, 1)
        confidences *= picture.holds(pixels)
        return Keypoints(pixels, confidences, float(np.sort(confidences)[-10:].mean()))
