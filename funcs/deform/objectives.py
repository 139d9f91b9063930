"""The three updates of a training step, after OmniMorph: diffusion, text-image contrast and pairwise registration."""

import random

import torch
from torch import Tensor

from engines import Losses, Objective, Step, Summed
from funcs.deform.losses import info_nce, inverse_errors, multiscale_lncc, regulariser, weighted_mean
from funcs.deform.settings import DeformSettings
from models.deform.conditions import Condition, draw_blind_masks, draw_conditions
from models.deform.diffusion import recover
from models.deform.fields import pull
from models.deform.network import TIME_STEPS, DeformationNet, Text
from models.devices import sent

Batch = dict[str, Tensor]

STEP_REACH, TOTAL_REACH = 0.2, 0.6  # how far beyond the image a face may look, in sides
LATEST_FINAL_TIME = 0.7  # of TIME_STEPS


class Objectives:
    def __init__(self, settings: DeformSettings) -> None:
        self.settings = settings

    def listed(self, has_text: bool) -> list[Objective]:
        diffusion, contrast, pairs = self.settings.diffusion, self.settings.contrastive, self.settings.registration
        objectives = [
            Objective("diffusion", self.diffusion, None, "singles", diffusion.every, diffusion.clip_norm),
            Objective("contrastive", self.contrastive, _count_texts, "singles", contrast.every, contrast.clip_norm),
            Objective("registration", self.registration, None, "pairs", pairs.every, pairs.clip_norm),
        ]
        return [one for one in objectives if one.every and (has_text or one.name != "contrastive")]

    def diffusion(self, network: DeformationNet, batch: Batch, step: Step) -> Losses:
        settings, images = self.settings.diffusion, batch["image"]
        condition, visible = self._view(images, step)
        t = torch.randint(1, TIME_STEPS, (len(images),))  # at time 0 there is nothing to undo
        deformation = settings.process.draw(t.tolist(), images.shape[2:], images.device)
        deformed = visible * pull(images, deformation.total)
        prediction = network(deformed, condition.image, sent(t, images.device), self._text(batch))
        angle, distance = inverse_errors(prediction, deformation.step, visible, settings.softening)
        terms = {
            "angle": 2 * angle,
            "distance": 2 * distance,
            "regulariser": settings.regulariser_weight * regulariser(prediction, STEP_REACH),
        }
        return _weighted_means(terms, (1.01 - condition.kept).sqrt())

    def contrastive(self, network: DeformationNet, batch: Batch, step: Step) -> Losses:
        settings, images, described = self.settings.contrastive, batch["image"], batch["has_text"]
        condition, visible = self._view(images, step)
        t = sent(torch.randint(1, TIME_STEPS, (len(images),)), images.device)
        embeddings, texts = network.embed(visible * images, condition.image, t), batch["text"]
        if settings.loss == "cosine":
            return {
                "cosine": Summed((described * (1 - torch.cosine_similarity(embeddings.float(), texts))).sum(), "texts")
            }
        return {"info_nce": Summed(info_nce(embeddings, texts, settings.temperature, described).sum(), "texts")}

    def registration(self, network: DeformationNet, batch: Batch, step: Step) -> Losses:
        settings, fixed, moving = self.settings.registration, batch["fixed"], batch["moving"]
        condition = draw_conditions(fixed, settings.conditions)
        times = sent([draw_recovery_times(settings.steps) for _ in fixed], fixed.device).T
        field = recover(
            network,
            moving,
            condition.image,
            times,
            text=self._text(batch),
            gain=settings.gain,
            gradient_steps=settings.gradient_steps,
        )
        moved, weights = pull(moving, field), condition.valid + 0.01
        terms = {
            "lncc": multiscale_lncc(moved, fixed, weights * batch["foreground"], settings.window),
            "mse": settings.mse_weight * weighted_mean((moved - fixed).square(), weights),
            "regulariser": settings.regulariser_weight * regulariser(field, TOTAL_REACH, settings.fold_weight),
        }
        return _weighted_means(terms, (condition.kept + 0.01).sqrt())

    def _view(self, images: Tensor, step: Step) -> tuple[Condition, Tensor]:
        """The condition, and where the images are visible. Drawn once per step, by whichever objective comes first."""
        if "view" not in step.shared:
            settings = self.settings.diffusion
            condition = draw_conditions(images, settings.conditions)
            step.shared["view"] = condition, draw_blind_masks(images, settings.blind_probability)
        return step.shared["view"]

    def _text(self, batch: Batch) -> Text:
        shown = torch.rand(len(batch["text"])) < self.settings.text.probability
        return Text(batch["text"], batch["has_text"] & sent(shown, batch["text"].device))


def draw_recovery_times(count: int) -> list[int]:
    lowest = min(int(random.uniform(0, LATEST_FINAL_TIME) * TIME_STEPS), TIME_STEPS - count)
    return sorted(random.sample(range(lowest, TIME_STEPS), count), reverse=True)


def _count_texts(batch: Batch) -> dict[str, float]:
    return {"texts": int(batch["has_text"].sum())}


def _weighted_means(terms: dict[str, Tensor], weights: Tensor) -> Losses:
    return {name: (weights * term).mean() for name, term in terms.items()}
