"""The whole route for one picture: boxes, keypoints, a lifted pose, and the body fitted to them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn

import engines
from data.mesh.rasteriser import vertex_normals
from funcs.mesh.detections import Detections, posed
from funcs.mesh.lifter.lifting import lift_and_fit, load_lifter
from funcs.mesh.metrics import overlaps
from funcs.mesh.photo.blazepose import FILES, BlazePose
from funcs.mesh.photo.crops import Picture
from funcs.mesh.photo.detector import Detector
from funcs.mesh.photo.pose_models import PoseModel
from funcs.mesh.photo.settings import PhotoSettings
from models.mesh.body import Body
from models.mesh.fit import Fitter, Placed
from models.mesh.girth import fit_girth
from models.mesh.keypoints import HIPS, SHOULDERS, SURE_SCORE, Keypoints, hidden_legs, to_rays
from models.mesh.lifter import Lifter
from models.mesh.stature import CHILD_SCORE, has_childs_head, with_height

BUDGETED_PEOPLE, SMALL_GROUP = 4, 5  # a small group shares the looks of this many people, which bounds a photo's time
MOST_DOUBTFUL, SMALLEST_DOUBTFUL = 3, 40  # boxes below the threshold that are looked into; their long side, in pixels
LEAST_SCORE, FEWEST_POINTS = 0.12, 4  # below either, there is nothing to fit a body to
EMPTY_SCORE = 0.4  # about the most that the keypoint model gives a box with nobody in it
LEG_ROOM = 1.4  # torso lengths; standing legs have about 1.7
SMALLEST_OUTLINE = 80  # pixels of a person's size


class Person(NamedTuple):
    box: np.ndarray
    confidence: float  # the detector's and the keypoint model's scores, multiplied
    keypoints: Keypoints


def can_be_fitted(seen: Keypoints) -> bool:
    return seen.score >= LEAST_SCORE and (seen.confidences > 0).sum() >= FEWEST_POINTS


def _without_hidden_legs(person: Person) -> Keypoints:
    """The model also doubts the legs of someone who tumbles, or whose box has room for them; those are kept."""
    seen = person.keypoints
    shoulders, hips = seen.pixels[SHOULDERS].mean(0), seen.pixels[HIPS].mean(0)
    if not seen.is_upright or person.box[3] - hips[1] > LEG_ROOM * np.linalg.norm(hips - shoulders):
        return seen
    return replace(seen, confidences=seen.confidences * ~hidden_legs(seen.confidences, seen.visibilities))


class PhotoPipeline(nn.Module):
    """The three networks run on the task's device, and the fit on the CPU."""

    detector: Detector
    keypoints: BlazePose | PoseModel
    lifter: Lifter

    def __init__(self, settings: PhotoSettings, body: Body) -> None:
        super().__init__()
        self.settings, self.fitter = settings, Fitter(body)
        self._normals = vertex_normals(body.template.numpy(), body.faces.numpy())

    def load_parts(self) -> None:
        chosen = self.settings.keypoints
        self.keypoints = BlazePose(chosen.model, chosen.folder) if chosen.model in FILES else PoseModel(chosen.model)
        self.lifter = load_lifter(self.settings.lifter)
        self.detector = Detector(self.settings.detector.model)

    def boxes(self, image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """The likely boxes and a few doubtful ones, with their scores, best first."""
        settings, kept, doubtful = self.settings.detector, list[int](), 0
        boxes, scores = self.detector(image, settings.size, min(settings.threshold, settings.doubtful_threshold))
        for index, (box, score) in enumerate(zip(boxes, scores, strict=True)):
            overlap = overlaps(box, boxes[kept]).max(initial=0)
            if score > settings.threshold:
                kept += [index] * bool(overlap < 0.85)
            elif doubtful < MOST_DOUBTFUL and overlap < 0.5 and (box[2:] - box[:2]).max() >= SMALLEST_DOUBTFUL:
                kept, doubtful = [*kept, index], doubtful + 1
        if (scores[kept] > settings.threshold).sum() > settings.most_people:
            engines.warn(f"Only the {settings.most_people} likeliest people are kept. Raise task.detector.most_people.")
        return boxes[kept[: settings.most_people]], scores[kept[: settings.most_people]]

    def people(
        self, picture: Picture, boxes: np.ndarray, scores: np.ndarray, budgeted: int = BUDGETED_PEOPLE
    ) -> tuple[list[Person], list[np.ndarray]]:
        """The people in `boxes`, most confident first, and the likely boxes in which no body can be made out."""
        threshold, people, bodiless = self.settings.detector.threshold, [], []
        likely = int((scores > threshold).sum())
        looks = self.settings.keypoints.looks * max(budgeted, likely - (likely == SMALL_GROUP))
        for box, score, seen in zip(boxes, scores.tolist(), self.keypoints.find(picture, boxes, looks), strict=True):
            # The less likely the box, the clearer the body must be.
            needed = (
                min(EMPTY_SCORE, 8 * (0.995 - score)) if score > threshold else SURE_SCORE + (threshold - score) / 4
            )
            if seen and can_be_fitted(seen) and seen.score >= needed:
                people.append(Person(box, score * seen.score, seen))
            elif score > threshold and (seen or overlaps(box, boxes[scores > score]).max(initial=0) < 0.5):
                bodiless.append(box)
        return sorted(people, key=lambda person: -person.confidence), bodiless

    def fit(self, people: Sequence[Keypoints], intrinsics: np.ndarray) -> Placed:
        placed = lift_and_fit(self.lifter, self.fitter, people, intrinsics)
        for index, seen in enumerate(people):
            if seen.silhouette and seen.score >= SURE_SCORE and seen.size >= SMALLEST_OUTLINE:
                with torch.autocast("cpu", enabled=False):
                    one = placed[index : index + 1]
                    placed.shapes[index] = fit_girth(self.fitter.body, one, intrinsics, seen.silhouette, self._normals)
        return placed

    @torch.autocast("cpu", enabled=False)
    def _sized(self, people: Sequence[Keypoints], placed: Placed, intrinsics: np.ndarray) -> Placed:
        """Gives the largest person the known height. Any other small child has an adult's body, and is made unsure."""
        body, height = self.fitter.body, self.settings.inference.height
        for index, seen in enumerate(people):
            one = placed[index : index + 1]
            if height and seen is max(people, key=lambda other: other.size):
                one = lift_and_fit(self.lifter, self.fitter, [seen], intrinsics, with_height(body, one, height).shapes)
                placed = Placed.join([placed[:index], one, placed[index + 1 :]])
            elif has_childs_head(body, one, to_rays(seen.pixels[None], intrinsics), seen.confidences[None]):
                seen.score = min(seen.score, CHILD_SCORE)
        return placed

    def forward(self, image: Image.Image, intrinsics: np.ndarray) -> Detections:
        people, bodiless = self.people(Picture(image), *self.boxes(image))
        keypoints = [_without_hidden_legs(person) for person in people]
        placed = self._sized(keypoints, self.fit(keypoints, intrinsics), intrinsics)
        return Detections(
            people=posed(self.fitter.body, placed, intrinsics),
            confidences=np.array([person.confidence for person in people], np.float32),
            boxes=np.array([person.box for person in people], np.float32).reshape(-1, 4),
            keypoints=keypoints,
            bodiless_boxes=np.array(bodiless, np.float32).reshape(-1, 4),
        )
