"""The volume recipe's Task."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import engines
from data.decathlon import Case, Layout, read_layout, read_splits
from data.file_lists import require_folder
from data.nifti import VOLUME_SUFFIXES, Volume
from data.volume.augmentation import Augmenter
from data.volume.cases import paired_cases
from data.volume.datasets import TrainingWindows, WholeScans
from data.volume.fingerprint import Fingerprint
from data.volume.plan import Plan, read_scan
from engines import EvalSet, InferInput, Losses, Mix, Outputs, Step, Stream, Task, UserError
from funcs.volume import prediction
from funcs.volume.evaluation import FIT_SET, ImageScores, LabelScores
from funcs.volume.inference import group_channels, write_regression, write_segmentation
from funcs.volume.losses import image_terms, label_terms, supervise
from funcs.volume.planning import derive_plan, require_multiple
from funcs.volume.prediction import Member, Segmentation
from funcs.volume.settings import VolumeSettings
from models.volume.architecture import AXES
from models.volume.unet import UNet
from models.volume.windows import averaged_over_flips


class VolumeTask(Task):
    """A 3D U-Net on labelled templates, a dataset of subjects, or both. Its facts are a plan and an architecture."""

    Settings = VolumeSettings
    settings: VolumeSettings
    eval_func_maps = {"labels": LabelScores, "image": ImageScores}
    harmless_keys = (
        *("root", "image", "label", "val_images", "val_labels", "test_images", "test_labels"),
        *("cache_gb", "predict"),
    )
    input_suffixes = VOLUME_SUFFIXES

    @property
    def plan(self) -> Plan:
        return Plan.from_json(self.facts["plan"])

    # Data

    @cached_property
    def layout(self) -> Layout | None:
        root = self.settings.root
        return read_layout(require_folder(root, "task.root", "imagesTr and labelsTr")) if root else None

    def cases(self) -> dict[str, list[Case]]:
        """By role: the templates under "fit", then the subjects under "train", "val" and "test"."""
        settings = self.settings
        cases = read_splits(self.layout, settings.fold, settings.folds).cases if self.layout else {}
        for role, images, labels in (
            (FIT_SET, settings.image, settings.label),
            ("val", settings.val_images, settings.val_labels),
            ("test", settings.test_images, settings.test_labels),
        ):
            if images and labels:
                cases[role] = paired_cases(images, labels)
        return {role: members for role, members in cases.items() if members}

    def derive_facts(self) -> dict[str, Any]:
        training = [case for cases in self._training_cases().values() for case in cases]
        start = self.config.train.init_from
        if start and self.settings.plan.inherit and not Path(start).expanduser().is_file():  # bare weights have no plan
            return self._inherited_facts(start, training)
        names = (self.layout.channel_names, self.layout.class_names) if self.layout else ([], {})
        plan, architecture = derive_plan(self.settings, training, *names)
        return {"plan": asdict(plan), "architecture": architecture}

    def training_sets(self) -> dict[str, TrainingWindows]:
        settings, plan = self.settings, self.plan
        augmenter = Augmenter(settings.augment, plan.patch, settings.foreground_share, self._mirrored_classes())
        return {
            role: TrainingWindows(
                cases, plan, augmenter, role == FIT_SET, math.inf if role == FIT_SET else settings.cache_gb * 2**30
            )
            for role, cases in self._training_cases().items()
        }

    def streams(self) -> Mapping[str, Stream]:
        sets, share = self.training_sets(), self.settings.template_share
        if len(sets) == 1 or share is None:
            return {"train": Stream(next(iter(sets.values())))}
        return {"train": Stream(Mix({"templates": (sets[FIT_SET], share), "subjects": (sets["train"], 1 - share)}))}

    def eval_sets(self) -> Mapping[str, EvalSet]:
        cases, kind = self.cases(), "labels" if self.plan.label_ids else "image"
        roles = [role for role in sorted(cases, key=lambda role: role != "val") if role != "train"]  # validation leads
        return {
            role: EvalSet(WholeScans(cases[role], self.plan), list, kind, in_training=role != "test") for role in roles
        }

    # Model and training

    def build_model(self) -> UNet:
        settings, plan = self.settings, self.plan
        model = UNet(self.facts["architecture"], len(plan.channels))
        if settings.loss.class_weights and len(settings.loss.class_weights) != len(plan.label_ids):
            raise UserError(f"task.loss.class_weights needs one weight for each of the label ids {plan.label_ids}.")
        self._require_ids("task.predict.single_component_labels", settings.predict.single_component_labels)
        if settings.predict.window:
            require_multiple("task.predict.window", settings.predict.window[::-1], model.multiple)
        if settings.predict.mirror and not settings.augment.mirror_axes:
            raise UserError(
                "task.predict.mirror needs a model that was trained with task.augment.mirror_axes. Set it to false."
            )
        return model

    def loss(self, model: UNet, batch: dict[str, Tensor], step: Step) -> Losses:
        settings, target = self.settings.loss, batch["target"]
        heads = model.all_logits(batch["image"])
        terms = image_terms if target.is_floating_point() else partial(label_terms, settings=settings)
        return supervise(heads if settings.deep_supervision else heads[:1], target, terms)

    # Prediction

    def segment(self, model: UNet, scan: Volume, keep_probabilities: bool = False) -> Segmentation:
        return prediction.segment(self._members(model), scan, self.settings.predict, self.device, keep_probabilities)

    def regress(self, model: UNet, scan: Volume) -> NDArray[np.float32]:
        return prediction.regress(self._members(model), scan, self.settings.predict, self.device)

    def member(self, model: torch.nn.Module) -> Member:
        if not self.settings.predict.mirror:
            return Member(model, self.plan)
        dims = sorted({AXES.index(axis) - 3 for axis in self.settings.augment.mirror_axes})
        return Member(averaged_over_flips(model, dims, self._mirrored_classes()), self.plan)

    def prepare_inference(self) -> Sequence[str]:
        return [other.identity for other in self._ensemble]

    def infer_inputs(self, folder: Path) -> Sequence[InferInput]:
        files = super().infer_inputs(folder)
        return group_channels(files) if len(self.plan.channels) > 1 else files

    def read_input(self, item: InferInput) -> Volume:
        return read_scan([item.path, *item.also_reads], len(self.plan.channels))

    def infer(self, model: UNet, loaded: Volume, outputs: Outputs) -> Mapping[str, Any]:
        if not self.plan.label_ids:
            return write_regression(self.regress(model, loaded), loaded, outputs)
        wanted = self.settings.predict.outputs
        result = self.segment(model, loaded, keep_probabilities="probabilities" in wanted)
        return write_segmentation(result, loaded, self.plan, wanted, outputs)

    def describe(self) -> str:
        return (
            "A deeply supervised 3D U-Net, with the architecture strings and augmentation of UNet Studio (Yeh, "
            "arXiv:2308.02363) and the data fingerprint and sliding window of nnU-Net (Isensee et al., 2021)."
        )

    @cached_property
    def _ensemble(self) -> list[engines.Predictor]:
        """The further models, which predict with this one's window and mirroring."""
        settings = self.settings.predict
        shared = [f"task.predict.mirror={settings.mirror}", f"task.predict.window={settings.window or 'null'}"]
        others = []
        for checkpoint in settings.ensemble:
            task, loaded = load_volume_model(checkpoint, "task.predict.ensemble", shared)
            traits = [(plan.label_ids, plan.outputs, len(plan.channels), plan.axes) for plan in (task.plan, self.plan)]
            if traits[0] != traits[1]:
                raise UserError(
                    f"task.predict.ensemble: {checkpoint} has the label ids, outputs, inputs and axes {traits[0]}, but "
                    f"this model has {traits[1]}. Combine models trained for the same task."
                )
            loaded.model.to(self.device)
            others.append(loaded)
        return others

    def _members(self, model: UNet) -> list[Member]:
        return [self.member(model), *(cast(VolumeTask, other.task).member(other.model) for other in self._ensemble)]

    def _training_cases(self) -> dict[str, list[Case]]:
        cases = {role: members for role, members in self.cases().items() if role in (FIT_SET, "train")}
        if not cases:
            raise UserError(
                "There is nothing to train on. Pass task.image=FILE task.label=FILE for a labelled template, or "
                "task.root=FOLDER for a dataset in the Decathlon or nnU-Net layout."
            )
        return cases

    def _inherited_facts(self, checkpoint: str, training: list[Case]) -> dict[str, Any]:
        advice = "To reuse only the weights that fit, set task.plan.inherit=false train.init_strict=false."
        task, _ = load_volume_model(checkpoint, "train.init_from")
        plan, data = task.plan, Fingerprint.of(training, self.settings.target == "image")
        same_target = set(data.label_ids) <= set(plan.label_ids) and len(data.target_scales) == len(plan.target_scales)
        if not same_target or len(data.foreground) != len(plan.channels):
            raise UserError(
                f"train.init_from: {checkpoint} takes {len(plan.channels)} channels and has the ids {plan.label_ids}, "
                f"but the data has {len(data.foreground)} channels and the ids {data.label_ids}. {advice}"
            )
        return task.facts

    def _mirrored_classes(self) -> Tensor:
        ids, classes = self.plan.label_ids, torch.arange(self.plan.outputs)
        for left, right in self.settings.augment.left_right_labels:
            self._require_ids("task.augment.left_right_labels", [left, right])
            classes[ids.index(left)], classes[ids.index(right)] = ids.index(right), ids.index(left)
        return classes

    def _require_ids(self, key: str, ids: Sequence[int]) -> None:
        known = self.plan.label_ids[1:]
        if unknown := sorted(set(ids) - set(known)):
            raise UserError(f"{key} names the label id {unknown[0]}. Choose from {known}.")


def load_volume_model(checkpoint: str, key: str, overrides: Sequence[str] = ()) -> tuple[VolumeTask, engines.Predictor]:
    """`key` says in errors where the checkpoint was named."""
    loaded = engines.load(checkpoint, overrides=overrides)
    if not isinstance(loaded.task, VolumeTask):
        raise UserError(f"{key}: {checkpoint} is not a model of the volume recipe. Point at one that is.")
    return loaded.task, loaded
