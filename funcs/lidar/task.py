"""Point cloud semantic segmentation, after OpenPCSeg (Liu et al., 2023)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from data.lidar import waymo
from data.lidar.batches import Batch
from data.lidar.label_maps import LabelMap
from data.lidar.scan_files import SCAN_SUFFIXES
from data.lidar.simulated import simulate
from data.lidar.surveys.augment import NO_AUGMENTATION
from data.lidar.surveys.dataset import SURVEY_SUFFIXES, SurveyDataset
from data.lidar.training_set import TrainingSet
from engines import EvalSet, InferInput, Losses, Outputs, Step, Stream, Summed, Task, UserError
from engines.files import is_stray
from funcs.lidar import inference
from funcs.lidar.datasets import Splits
from funcs.lidar.evaluation import PointScores, SemanticKittiScores, WaymoScores
from funcs.lidar.losses import cell_losses, cross_entropy, range_losses
from funcs.lidar.networks import CREDITS, build_network, to_batch, training_batch
from funcs.lidar.settings import LidarSettings
from funcs.lidar.submissions import Submission
from models.devices import sent

if TYPE_CHECKING:
    from funcs.lidar.survey_inference import SurveyClassifier

_DEMO_SAMPLES = 3
_MOST_PROFILES = 32
_FEWEST_LEARNT = 100  # training points of a class


class LidarTask(Task[LidarSettings]):
    Settings = LidarSettings
    eval_func_maps = {
        "semantickitti": SemanticKittiScores,
        "scribblekitti": SemanticKittiScores,
        "nuscenes": PointScores,
        "waymo": WaymoScores,
        "las": PointScores,
        "simulated": PointScores,
        "submission": Submission,
    }
    harmless_keys = (
        "root", "ignore_unknown", "inference", "las.output_field", "las.cache_dir", "las.max_points", "maps_in_loader",
    )  # fmt: skip
    inference_keys = (
        "inference", "submit", "sequences", "allow_missing_sequences", "nuscenes_version", "frame_lists", "splits",
        "classes", "ignore", "bin", "simulation.val_scans", "las.metres_per_unit", "las.label_field", "las.leave_out",
        "las.leave_out_withheld", "las.max_window_points",
    )  # fmt: skip
    input_suffixes = (*SCAN_SUFFIXES, *SURVEY_SUFFIXES)

    @property
    def label_map(self) -> LabelMap:
        """The settings' map in the order that the network learnt, however a later config lists the classes."""
        label_map = self.settings.label_map
        learnt = self.facts.get("class_names", label_map.names)
        if set(learnt) != set(label_map.names):
            raise UserError(f"task.classes: this model was trained on {learnt}. Keep those names, or start a new run.")
        return replace(label_map, classes={name: label_map.classes[name] for name in learnt})

    @cached_property
    def splits(self) -> Splits:
        return Splits(self.settings, self.label_map, self.run_dir, not self.config.train.max_skipped_samples)

    def prepare_data(self) -> None:
        if self.settings.submit:
            raise UserError("task.submit is for --mode eval. Train without it.")
        if self.settings.dataset == "simulated":
            with self.replacing("samples", shared=True) as folder:
                for index in range(_DEMO_SAMPLES):
                    scan = simulate(self.settings.simulation, "samples", index)
                    np.column_stack([scan.xyz, scan.attributes["intensity"]]).astype("<f4").tofile(
                        folder / f"{index:06d}.bin"
                    )

    def derive_facts(self) -> dict[str, Any]:
        self.splits.refuse_shared_files()
        facts: dict[str, Any] = {"class_names": self.settings.label_map.names}
        if isinstance(source := self.splits.training, SurveyDataset):
            by_density = sorted(source.profiles, key=lambda profile: profile["density"])
            facts["surveys"] = by_density[: -1 : len(by_density) // _MOST_PROFILES + 1] + by_density[-1:]
            facts["learnt_classes"] = [name for name, count in source.class_points.items() if count >= _FEWEST_LEARNT]
        return facts

    def describe_data(self) -> str:
        return self.splits.describe()

    def streams(self) -> Mapping[str, Stream]:
        settings = self.settings
        paste_ids = [index + 1 for index, name in enumerate(self.label_map.names) if name in settings.paste_classes]
        augment = settings.augment if settings.dataset == "las" else replace(settings.augment, survey=NO_AUGMENTATION)
        samples = TrainingSet(self.splits.training, augment, paste_ids, partial(to_batch, settings))
        return {"scans": Stream(samples, partial(training_batch, settings, self.device.type))}

    def eval_sets(self) -> Mapping[str, EvalSet]:
        dataset, submit = self.settings.dataset, self.settings.submit
        if submit:
            return {f"submission_{submit}": EvalSet(self.splits.open(submit), list, "submission")}
        return {"val": EvalSet(self.splits.open("val"), list, dataset)}

    def build_model(self) -> nn.Module:
        return build_network(self.settings, len(self.label_map.names))

    def _cell_weights(self, batch: Batch) -> Tensor:
        by_class = [0.0, *(self.settings.class_weights.get(name, 1.0) for name in self.label_map.names)]
        weights = sent(by_class, batch.targets.device)[batch.targets]
        return weights * batch.points_per_cell() if self.settings.weigh_by_points else weights

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return {"cells": float(self._cell_weights(batch).sum()), "points": int(batch.point_labels.count_nonzero())}

    def loss(self, model: Any, batch: Batch, step: Step) -> Losses:
        logits, smoothing = model(**batch.inputs), self.settings.label_smoothing
        if self.settings.model.name == "cenet":
            return range_losses([logits.main, *logits.auxiliary], batch.targets, smoothing)
        terms = cell_losses(logits.main, batch.targets, smoothing, self._cell_weights(batch))
        if logits.auxiliary:
            terms["point_head"] = Summed(cross_entropy(logits.auxiliary[0], batch.point_labels, smoothing), "points")
        return terms

    @cached_property
    def _survey_classifier(self) -> "SurveyClassifier":
        from funcs.lidar.survey_inference import SurveyClassifier  # the `lidar` extra is needed for surveys only

        return SurveyClassifier(self)

    def prepare_inference(self) -> Sequence[str]:
        vars(self).pop("_survey_classifier", None)  # it remembers the last job's predictions
        return ()

    def infer_inputs(self, folder: Path) -> Sequence[InferInput]:
        items = super().infer_inputs(folder)
        return self._with_context(items, [item.path for item in items])

    def file_inputs(self, path: Path) -> Sequence[InferInput]:
        beside = [other for other in sorted(path.parent.iterdir()) if not is_stray(other.name)]
        return self._with_context(super().file_inputs(path), beside)

    def _with_context(self, items: Sequence[InferInput], others: Sequence[Path]) -> list[InferInput]:
        """A survey's file is read with its neighbours among the `others`, and a Waymo frame with its other return."""
        items = [item for item in items if not inference.is_label_file(item.path)]
        if self.settings.dataset != "las":
            return [replace(i, also_reads=waymo.both_returns(i.path)) if i.path.suffix == ".npy" else i for i in items]
        from data.lidar.surveys.files import waveform_files
        from data.lidar.surveys.neighbours import Neighbours

        self.prepare_inference()
        neighbours = Neighbours([path for path in others if ".labels." not in path.name], self.settings.las)
        return [
            replace(item, also_reads=neighbours.of(item.path) + waveform_files(item.path), alone=True) for item in items
        ]

    def read_input(self, item: InferInput) -> Path | inference.LoadedScan:
        """The model decides what a file is. A survey is too large to read ahead and pass between processes."""
        return item.path if self.settings.dataset == "las" else inference.load_scan(item.path, self.settings)

    def infer_batch(self, model: Any, loaded: Sequence[Any], outputs: Sequence[Outputs]) -> Sequence[Mapping[str, Any]]:
        if self.settings.dataset != "las":
            return inference.label_scans(self, model, loaded, outputs)
        return [self._survey_classifier(model, *pair) for pair in zip(loaded, outputs, strict=True)]

    def describe(self) -> str:
        settings, augment = self.settings, self.settings.augment
        extra_terms = ", Dice and boundary terms" if settings.model.name == "cenet" else ""
        mixes = {"LaserMix (Kong et al., 2023)": augment.lasermix, "PolarMix (Xiao et al., 2022)": augment.polarmix}
        mixing = " and ".join(name for name, probability in mixes.items() if probability)
        return (
            f"{CREDITS[settings.model.name]} at width {settings.model.width:g} labels each point with one of "
            f"{len(self.label_map.names)} classes. It is trained on {settings.dataset} data with cross-entropy plus "
            f"Lovász-softmax (Berman et al., 2018){extra_terms}, following OpenPCSeg (Liu et al., 2023)."
            + (f" Scans are mixed by {mixing}." if mixing else "")
        )
