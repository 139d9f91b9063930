"""Eval funcs. One forward pass is scored at every confidence threshold."""

import math
import pickle
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from data.mesh.batches import Batch
from data.mesh.body_files import Bodies
from data.mesh.scenes import People
from engines import EvalFunc, Metrics, Table, Totals
from funcs.mesh.detections import Detections, detect
from funcs.mesh.metrics import (
    H36M_SCORED,
    align_similarity,
    detection_scores,
    match_people,
    mean_distance,
    on_hips,
    ratio,
)
from funcs.mesh.pictures import draw_overlay
from funcs.mesh.settings import MeshSettings
from models.mesh.body import BONES, Body
from models.mesh.network import SatHmr
from models.mesh.rotations import six_to_matrix

AGORA_WIDTH = 3840


class _Scored(Protocol):
    """What is read of the task."""

    settings: MeshSettings
    bodies: Bodies
    body: Body
    faces: np.ndarray


class _Detector(EvalFunc[_Scored]):
    """What the eval funcs share: the forward pass, the thresholds and the pictures."""

    smpl_extras: Sequence[str] = ()  # what it needs of `Bodies`

    @property
    def threshold(self) -> float:
        return self.task.settings.scoring.set_thresholds.get(self.set_name, self.task.settings.threshold)

    @property
    def thresholds(self) -> list[float]:
        return sorted({self.threshold, *self.task.settings.scoring.thresholds})

    def results(self, model: SatHmr, batch: Batch, indices: Sequence[int]) -> Iterator[tuple[Detections, People]]:
        """Per image, the detections above the lowest threshold and the truth."""
        prediction = model(batch.images, batch.image_sizes)
        everyone = People(**{name: values.cpu() for name, values in vars(batch.people).items()})
        owners, size = batch.owners.cpu(), model.sizes.input_size
        for image, (index, (height, width)) in enumerate(zip(indices, batch.image_sizes.tolist(), strict=True)):
            found = detect(prediction, image, (height, width), size, self.task.body, self.thresholds[0])
            truth = everyone[owners == image]
            if index < self.task.settings.scoring.pictures:
                pixels = batch.images[image, :, :height, :width].permute(1, 2, 0).cpu().numpy()
                shown = detect(prediction, image, (height, width), size, self.task.body, self.threshold)
                overlay = draw_overlay(pixels, shown, self.task.faces, truth if len(truth) else None)
                overlay.save(self.picture_path(f"{index:05d}_{Path(batch.names[image]).stem}"), compress_level=1)
            yield found, truth


class MeshScores(_Detector):
    """AGORA's protocol: detection scores, and errors in millimetres about the hips, over matched people."""

    errors: Sequence[str] = ("mpjpe", "pa_mpjpe", "mve", "mpjpe_mean_pose")

    def points(self, person: People) -> tuple[np.ndarray, np.ndarray]:
        """The centred joints and vertices on which one person's errors are measured."""
        joints = person.joints[0, :BONES].numpy()
        scored = self.task.bodies.body_vertices if "body_vertices" in self.smpl_extras else slice(None)
        return on_hips(joints, joints), on_hips(person.vertices[0, scored].numpy(), joints)

    def _mean_person(self, model: SatHmr) -> People:
        """The pose and shape from which the network starts: what it would answer without looking."""
        with torch.autocast(model.mean_pose.device.type, enabled=False):
            vertices, joints = self.task.body(six_to_matrix(model.mean_pose.view(1, BONES, 6)), model.mean_shape[None])
        unused = torch.zeros(1, 3)
        return People(unused, unused, torch.zeros(1, 3), unused, unused, joints.cpu(), vertices.cpu())

    def _errors(self, predicted: People, truth: People, mean_joints: np.ndarray) -> dict[str, float]:
        (joints, vertices), (true_joints, true_vertices) = self.points(predicted), self.points(truth)
        errors = {
            "mpjpe": mean_distance(joints, true_joints),
            "pa_mpjpe": mean_distance(align_similarity(joints, true_joints), true_joints),
            "mve": mean_distance(vertices, true_vertices),
            "mpjpe_mean_pose": mean_distance(mean_joints, true_joints),
        }
        return {"matches": 1, **errors}

    def score(self, model: SatHmr, batch: Batch, indices: Sequence[int]) -> Totals:
        names = [prefix + name for prefix in ("", "kid_") for name in ("matches", "misses", *self.errors)]
        totals = {str(threshold): dict.fromkeys([*names, "false_positives"], 0.0) for threshold in self.thresholds}
        mean_joints = self.points(self._mean_person(model))[0]
        for found, truth in self.results(model, batch, indices):
            pixels, true_pixels = (people.joint_pixels()[:, :BONES].numpy() for people in (found.people, truth))
            for threshold in self.thresholds:
                count = int((found.confidences > threshold).sum())
                pairs = match_people(pixels[:count], true_pixels, self.task.settings.scoring.leaderboard)
                query_of = {person: query for query, person in pairs}
                sums = totals[str(threshold)]
                sums["false_positives"] += count - len(pairs)
                for person, is_kid in enumerate(truth.kids.tolist()):
                    values = {"misses": 1.0}
                    if (query := query_of.get(person)) is not None:
                        values = self._errors(found.people[query : query + 1], truth[person : person + 1], mean_joints)
                    for prefix in ("", "kid_") if is_kid else ("",):
                        for name, value in values.items():
                            sums[prefix + name] += value
        return totals

    def metrics(self, sums: Mapping[str, float], prefix: str = "") -> dict[str, float]:
        scores = detection_scores(sums, prefix)
        scores |= {name: ratio(sums[prefix + name], sums[f"{prefix}matches"]) for name in self.errors}
        if self.task.settings.scoring.leaderboard and not math.isnan(scores["f1"]):
            scores["f1"] = round(float(scores["f1"]), 2)
        return scores | {"nmje": ratio(scores["mpjpe"], scores["f1"]), "nmve": ratio(scores["mve"], scores["f1"])}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        rows = {}
        for threshold in self.thresholds:
            sums = totals[str(threshold)]
            rows[threshold] = {"threshold": threshold, **self.metrics(sums)}
            if sums["kid_matches"] + sums["kid_misses"]:
                rows[threshold] |= {f"kid_{name}": value for name, value in self.metrics(sums, "kid_").items()}
        table = Table(list(rows[self.threshold]), [list(row.values()) for row in rows.values()])
        return {**rows[self.threshold], "people": int(sums["matches"] + sums["misses"]), "by_threshold": table}


class AgoraScores(MeshScores):
    """As AGORA and BEDLAM publish them: the vertex error covers the vertices in `body_verts_smpl.npy`."""

    smpl_extras = ("body_vertices",)


class ThreeDpwScores(MeshScores):
    """3DPW's protocol: 14 Human3.6M joints about the pelvis. Bystanders are unlabelled, so there is no precision."""

    smpl_extras = ("h36m_regressor",)

    def points(self, person: People) -> tuple[np.ndarray, np.ndarray]:
        # The regressor's rows do not sum to exactly 1, so the translation must go first.
        vertices = (person.vertices[0] - person.translations[0]).numpy()
        joints = self.task.bodies.h36m_regressor.numpy() @ vertices
        return joints[H36M_SCORED] - joints[0], vertices - joints[0]

    def metrics(self, sums: Mapping[str, float], prefix: str = "") -> dict[str, float]:
        scores = super().metrics(sums, prefix)
        return {name: scores[name] for name in ("recall", *self.errors)}


class AgoraSubmission(_Detector):
    """Writes `threshold_<t>/predictions.zip` for AGORA's test server, at each threshold."""

    def _folder(self, threshold: float) -> Path:
        return self.output_dir / f"threshold_{threshold}" / "predictions"

    def score(self, model: SatHmr, batch: Batch, indices: Sequence[int]) -> Totals:
        counts = {str(threshold): 0 for threshold in self.thresholds}
        for name, (found, _) in zip(batch.names, self.results(model, batch, indices), strict=True):
            pixels = found.people.joint_pixels()[:, :BONES].numpy() * (AGORA_WIDTH / model.sizes.input_size)
            for person, (pose, shape) in enumerate(zip(found.people.poses, found.people.shapes, strict=True)):
                parameters = {
                    "transl": np.zeros((1, 3), np.float32),
                    "betas": shape[None].numpy(),
                    "global_orient": pose[None, :1].numpy(),
                    "body_pose": pose[None, 1:].numpy(),
                }
                contents = _portable_pickle({"joints": pixels[person], "params": parameters})
                for threshold in self.thresholds:
                    if found.confidences[person] > threshold:
                        self._folder(threshold).mkdir(parents=True, exist_ok=True)
                        (self._folder(threshold) / f"{Path(name).stem}_personId_{person}.pkl").write_bytes(contents)
                        counts[str(threshold)] += 1
        return counts

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        rows = []
        for threshold in self.thresholds:
            folder = self._folder(threshold)
            folder.mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(folder.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
                for path in sorted(folder.iterdir()):
                    archive.write(path, f"predictions/{path.name}")
            shutil.rmtree(folder)
            rows.append([threshold, int(totals[str(threshold)]), f"{folder.parent.name}/predictions.zip"])
        _, people, submission = rows[self.thresholds.index(self.threshold)]
        table = Table(["threshold", "people", "submission"], rows)
        return {"threshold": self.threshold, "people": people, "submission": submission, "by_threshold": table}


def _portable_pickle(values: dict[str, Any]) -> bytes:
    """NumPy 2 pickles name `numpy._core`, which a server on an old NumPy lacks. Both read the old name."""
    return pickle.dumps(values, protocol=3).replace(b"cnumpy._core.multiarray\n", b"cnumpy.core.multiarray\n")
