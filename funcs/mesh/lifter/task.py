"""The lifter's Task. Its samples are captured poses; every view of them is made on the device, a batch at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

import roma
import torch
from annotated_types import Gt
from torch import Tensor

from data.file_lists import require_folder
from data.mesh.body_files import read_anny
from data.mesh.motions import Poses, read_motions
from engines import EvalFunc, EvalSet, Losses, Step, Stream, Task, Totals
from funcs.mesh.lifter.pose_augmentation import widen
from funcs.mesh.lifter.simulated_keypoints import random_views
from funcs.mesh.settings import Share
from models.mesh.body import SHAPES, Body
from models.mesh.keypoints import BODY_JOINTS, LIMBS
from models.mesh.lifter import Lifter, LifterSizes


@dataclass
class LifterSettings:
    root: str | None = None  # a folder of .bvh, .npz or .npy motion
    frames_per_second: Annotated[float, Gt(0)] = 15  # BVH files are thinned to about this
    validation_share: Share = 0.05  # the end of each file
    varied_share: Share = 0.6  # of the poses get invented arms, legs or bends
    tumbling_share: Share = 0.15  # of the bodies are turned any way up
    model: LifterSizes = field(default_factory=LifterSizes)


def _skeleton(body: Body, rotations: Tensor) -> tuple[Tensor, Tensor]:
    return body.skeleton(rotations, rotations.new_zeros(len(rotations), SHAPES))


class LiftingScores(EvalFunc["LifterTask"]):
    """Millimetres on the 12 limb joints of held-out captured poses, from noisy and partly hidden keypoints."""

    def score(self, model: Lifter, batch: Tensor, indices: Sequence[int]) -> Totals:
        with torch.autocast(batch.device.type, enabled=False):
            views = random_views(batch[:, 0], self.task.body, tumbling=0)
            lifted, truth = (
                _skeleton(self.task.body, rotations)[1][:, BODY_JOINTS[LIMBS]].cpu()
                for rotations in (model(views.rays, views.confidences, views.depths), views.rotations)
            )
            turn, shift, scale = roma.rigid_points_registration(lifted, truth, compute_scaling=True)
            aligned = scale[:, None, None] * lifted @ turn.mT + shift[:, None]
        errors = {"mpjpe": lifted - truth, "pa_mpjpe": aligned - truth}
        return {name: 1000 * error.norm(dim=-1).mean(1).sum() for name, error in errors.items()}


class LifterTask(Task[LifterSettings]):
    Settings = LifterSettings
    eval_func_maps = {"validation": LiftingScores}

    @cached_property
    def body(self) -> Body:
        return read_anny().to(self.device)

    @cached_property
    def splits(self) -> tuple[Poses, Poses]:
        root = require_folder(self.settings.root, "task.root", "motion as .bvh files, or poses as .npz or .npy")
        return read_motions(root, self.settings.frames_per_second, self.settings.validation_share)

    def streams(self) -> Mapping[str, Stream]:
        return {"train": Stream(self.splits[0])}

    def eval_sets(self) -> Mapping[str, EvalSet]:
        return {"validation": EvalSet(self.splits[1])} if len(self.splits[1]) else {}

    def build_model(self) -> Lifter:
        return Lifter(self.settings.model)

    def loss(self, model: Lifter, batch: Tensor, step: Step) -> Losses:
        with torch.autocast(batch.device.type, enabled=False):
            poses = widen(batch[:, 0], batch[:, 1], self.body.rest_joints, self.settings.varied_share)
            views = random_views(poses, self.body, self.settings.tumbling_share)
        lifted = model(views.rays, views.confidences, views.depths)
        with torch.autocast(batch.device.type, enabled=False):
            (turns, joints), (true_turns, true_joints) = (_skeleton(self.body, r) for r in (lifted, views.rotations))
            return {
                "joints": 5 * ((joints - true_joints).square().sum(-1) + 1e-6).sqrt().mean(),
                "bones": (turns - true_turns).abs().mean(),
                "bends": (lifted - views.rotations).square().mean() * 4,  # keeps hinges true where joints cannot tell
            }

    def describe(self) -> str:
        return (
            "A residual MLP (after Martinez et al., ICCV 2017) that lifts 23 image keypoints to the pose of a body "
            "baked from NAVER's Anny, trained on motion capture seen through simulated cameras and keypoint errors."
        )
