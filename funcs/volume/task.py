"""The volume recipe's Task."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import engines
from data.file_lists import describe_dataset, require_folder
from data.formats.decathlon import Case, Layout, read_layout
from data.formats.scans import VOLUME_SUFFIXES, Volume, find_scans
from data.volume.augmentation import Augmenter
from data.volume.cases import LabelRules
from data.volume.datasets import TrainingWindows, WholeScans
from data.volume.fingerprint import Fingerprint
from data.volume.likeness import TrainingRecord
from data.volume.plan import Plan, read_scan
from data.volume.store import Store
from data.volume.thumbnails import Thumbnail
from engines import EvalSet, InferInput, Losses, Mix, Outputs, Step, Stream, Task, UserError
from funcs.volume import case_sets, planning, prediction
from funcs.volume.case_sets import FIT_SET, HELD_OUT_ROLES, TRAINING_ROLES
from funcs.volume.evaluation import ImageScores, LabelScores
from funcs.volume.inference import ScanInput, scan_inputs, write_regression, write_segmentation
from funcs.volume.input_checks import require_usable
from funcs.volume.losses import image_terms, label_terms, supervise
from funcs.volume.prediction import Segmentation
from funcs.volume.settings import VolumeSettings
from funcs.volume.tiles import Member
from models.volume.architecture import AXES
from models.volume.unet import UNet
from models.volume.windows import averaged_over_flips

_PLAN_OVERRIDES = ("clip_spikes", "straighten_above")  # keys of task.inference


class VolumeTask(Task[VolumeSettings]):
    """A 3D U-Net on labelled templates, a dataset of subjects, or both.

    Its facts are a plan, an architecture, and a record of what the training scans look like.
    """

    Settings = VolumeSettings
    eval_func_maps = {"labels": LabelScores, "image": ImageScores}
    harmless_keys = (
        *("root", "image", "label", "val_images", "val_labels", "test_images", "test_labels"),
        *("cache_dir", "cache_gb", "prepare_workers", "inference"),
    )
    inference_keys = ("inference", "label_placement")
    input_suffixes = VOLUME_SUFFIXES

    @property
    def plan(self) -> Plan:
        return Plan.from_json(self.facts["plan"])

    # Data

    @cached_property
    def layout(self) -> Layout | None:
        root = self.settings.root
        return read_layout(require_folder(root, "task.root", "imagesTr and labelsTr")) if root else None

    @property
    def store(self) -> Store:
        return Store(Path(self.settings.cache_dir or self.run_dir / "prepared").expanduser())

    def cases(self) -> dict[str, list[Case]]:
        """By role: the templates under "fit", then the subjects under "train", "val" and "test"."""
        return dict(self._cases)

    @cached_property
    def _cases(self) -> dict[str, list[Case]]:
        return case_sets.cases_by_role(self.settings, self.layout, self.hold_out)

    def derive_facts(self) -> dict[str, Any]:
        settings, roles, start = self.settings, self._cases_to_train(), self.config.train.init_from
        case_sets.require_effect(settings)
        inherits = start and settings.plan.inherit and not Path(start).expanduser().is_file()  # bare weights: no plan
        old = load_volume_model(start, "train.init_from")[0] if start and inherits else None
        stated = case_sets.described(settings, self.layout, roles)
        segment_ids = old.plan.segment_ids if old else planning.segment_ids(stated)
        rules = LabelRules(settings.label_placement, segment_ids, stated.ignore_id)
        found = case_sets.checked_summaries(settings, self.layout, roles, rules, self.store, old.plan if old else None)
        data = Fingerprint.of(found)
        if old:
            plan, facts = planning.inherited_plan(old.plan, data, stated, str(start)), old.facts
        else:
            plan, architecture = planning.plan_for(settings, data, stated)
            facts = {"architecture": architecture}
        planning.require_paired_sides(plan, settings.augment)
        scans, labels = ([Thumbnail.from_json(one.thumbnails[kind]) for one in found.values()] for kind in (0, 1))
        record = TrainingRecord.of(scans, labels, [AXES.index(axis) for axis in settings.augment.mirror_axes])
        digests = sorted(summary.digest for summary in found.values())
        return facts | {"plan": asdict(plan), "training_record": asdict(record), "training_scans": digests}

    def training_sets(self) -> dict[str, TrainingWindows]:
        settings, plan = self.settings, self.plan
        classes = self._mirrored_classes()
        if plan.ignore_id is not None:
            classes = torch.cat([classes, torch.tensor([plan.outputs])])
        augmenter = Augmenter(settings.augment, plan.patch, settings.foreground_share, classes)
        memory = {FIT_SET: math.inf, "train": settings.cache_gb * 2**30}
        return {
            role: TrainingWindows(
                cases, plan, augmenter, role == FIT_SET, memory[role], self.store, settings.label_placement
            )
            for role, cases in self._cases_to_train().items()
            if role in TRAINING_ROLES
        }

    def streams(self) -> Mapping[str, Stream]:
        sets, share = self.training_sets(), self.settings.template_share
        for dataset in sets.values():
            dataset.fill_store(self.settings.prepare_workers)
        if len(sets) == 1 or share is None:
            return {"train": Stream(next(iter(sets.values())))}
        return {"train": Stream(Mix({"templates": (sets[FIT_SET], share), "subjects": (sets["train"], 1 - share)}))}

    def describe_data(self) -> str:
        roles, plan = self.cases(), self.plan
        left_out = case_sets.left_out_of(self.settings, self.layout, roles)
        classes = [f"{name} ({label})" for label, name in zip(plan.label_ids, plan.class_names, strict=True)]
        sizes, origin = {role: len(cases) for role, cases in roles.items()}, self.settings.root or self.settings.image
        return (
            f"{describe_dataset(origin or 'Data', sizes, 'case(s)', classes, left_out)}\n{planning.describe_plan(plan)}"
        )

    def eval_sets(self) -> Mapping[str, EvalSet]:
        cases, plan, placement = self.cases(), self.plan, self.settings.label_placement
        case_sets.left_out_of(self.settings, self.layout, cases).warn()
        kind = "labels" if plan.label_ids else "image"
        roles = [role for role in sorted(cases, key=lambda role: role != "val") if role != "train"]  # validation leads
        trained_on = dict.fromkeys(HELD_OUT_ROLES, self.facts.get("training_scans", ()))
        sets = {role: WholeScans(cases[role], plan, placement, trained_on.get(role, ())) for role in roles}
        return {role: EvalSet(dataset, list, kind, role != "test") for role, dataset in sets.items()}

    # Model and training

    def build_model(self) -> UNet:
        settings, plan = self.settings, self.plan
        model = UNet(self.facts["architecture"], len(plan.channels))
        if settings.loss.class_weights and len(settings.loss.class_weights) != len(plan.label_ids):
            raise UserError(f"task.loss.class_weights needs one weight for each of the label ids {plan.label_ids}.")
        self._require_ids("task.inference.single_component_labels", settings.inference.single_component_labels)
        if settings.inference.window:
            planning.require_multiple("task.inference.window", settings.inference.window[::-1], model.multiple)
        if settings.inference.mirror and not settings.augment.mirror_axes:
            raise UserError(
                "task.inference.mirror needs a model that was trained with task.augment.mirror_axes. Set it to false."
            )
        return model

    def loss(self, model: UNet, batch: dict[str, Tensor], step: Step) -> Losses:
        settings, target = self.settings.loss, batch["target"]
        heads = model.all_logits(batch["image"])
        terms = image_terms if target.is_floating_point() else self._label_terms
        return supervise(heads if settings.deep_supervision else heads[:1], target, terms)

    # Prediction

    def segment(
        self, model: UNet, scan: Volume, keep_probabilities: bool = False, keep_mask: bool = True
    ) -> Segmentation:
        settings = self.settings.inference
        return prediction.segment(self._members(model), scan, settings, self.device, keep_probabilities, keep_mask)

    def regress(self, model: UNet, scan: Volume) -> NDArray[np.float32]:
        return prediction.regress(self._members(model), scan, self.settings.inference, self.device)

    def member(self, model: torch.nn.Module) -> Member:
        settings = self.settings.inference
        chosen = {key: value for key in _PLAN_OVERRIDES if (value := getattr(settings, key)) is not None}
        plan = replace(self.plan, **chosen)
        if not settings.mirror:
            return Member(model, plan)
        dims = sorted({AXES.index(axis) - 3 for axis in self.settings.augment.mirror_axes})
        return Member(averaged_over_flips(model, dims, self._mirrored_classes()), plan)

    def prepare_inference(self) -> Sequence[str]:
        return [other.identity for other in self._ensemble]

    def infer_inputs(self, folder: Path) -> Sequence[InferInput]:
        return scan_inputs(find_scans(folder), len(self.plan.channels) > 1)

    def file_inputs(self, path: Path) -> Sequence[InferInput]:
        """The scan that the file is, or is a slice or channel of."""
        if len(self.plan.channels) == 1:
            return scan_inputs(find_scans(path), False)
        siblings = [other for other in path.parent.iterdir() if other.is_file()]
        items = scan_inputs(find_scans(path.parent, siblings), True)
        return [item for item in items if path in (item.path, *item.also_reads)]

    def read_input(self, item: InferInput) -> Volume:
        paths = item.channels if isinstance(item, ScanInput) else [item.path, *item.also_reads]
        return read_scan(paths, len(self.plan.channels))

    def infer(self, model: UNet, loaded: Volume, outputs: Outputs) -> Mapping[str, Any]:
        require_usable(loaded, self.settings, self.plan, self.facts.get("training_record"))
        if not self.plan.label_ids:
            return write_regression(self.regress(model, loaded), loaded, outputs)
        wanted, label_format = self.settings.inference.outputs, self.settings.inference.label_format
        result = self.segment(model, loaded, "probabilities" in wanted, "mask" in wanted or "masked_image" in wanted)
        return write_segmentation(result, loaded, self.plan, wanted, outputs, label_format)

    def describe(self) -> str:
        return (
            "A deeply supervised 3D U-Net, with the architecture strings and augmentation of UNet Studio (Yeh, "
            "arXiv:2308.02363) and the data fingerprint and sliding window of nnU-Net (Isensee et al., 2021)."
        )

    @cached_property
    def _label_terms(self) -> Callable[[Tensor, Tensor], dict[str, Tensor]]:
        plan = self.plan
        regions = list(plan.structures.values()) if plan.regions else []
        return partial(label_terms, settings=self.settings.loss, regions=regions, ignores=plan.ignore_id is not None)

    @cached_property
    def _ensemble(self) -> list[engines.Predictor]:
        """The further models, which predict with this one's window, mirroring and overrides of the plan."""
        settings = self.settings.inference
        shared = [
            f"task.inference.{k}={json.dumps(getattr(settings, k))}" for k in ("mirror", "window", *_PLAN_OVERRIDES)
        ]
        others = []
        for checkpoint in settings.ensemble:
            task, loaded = load_volume_model(checkpoint, "task.inference.ensemble", shared)
            traits = [(plan.label_ids, plan.outputs, len(plan.channels), plan.axes) for plan in (task.plan, self.plan)]
            if traits[0] != traits[1]:
                raise UserError(
                    f"task.inference.ensemble: {checkpoint} has the label ids, outputs, inputs and axes {traits[0]}, "
                    f"but this model has {traits[1]}. Combine models trained for the same task."
                )
            loaded.model.to(self.device)
            others.append(loaded)
        return others

    def _members(self, model: UNet) -> list[Member]:
        return [self.member(model), *(cast(VolumeTask, other.task).member(other.model) for other in self._ensemble)]

    def _cases_to_train(self) -> dict[str, list[Case]]:
        cases = self.cases()
        if cases.keys().isdisjoint(TRAINING_ROLES):
            raise UserError(
                "There is nothing to train on. Pass task.image=FILE task.label=FILE for a labelled template, or "
                "task.root=FOLDER for a dataset in the Decathlon or nnU-Net layout."
            )
        return cases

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
