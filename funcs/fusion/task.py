"""View fusion: label each point of a cloud by blending what the photos that see it say."""

from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.file_lists import LeftOut, describe_dataset, require_folder
from data.formats.text import read_json
from data.fusion.batch_files import BatchFile, BatchFiles, Views, join_views
from data.fusion.options import VISIBILITY_KEYS, PrepareOptions
from data.fusion.scene_parts import LAYOUT
from data.fusion.scenes import find_scenes
from data.fusion.splits import split_files
from data.split_names import split_named
from engines import EvalSet, InferInput, Outputs, Step, Stream, Summed, Task, UserError, warn
from funcs.fusion.demo import build_demo, demo_scenes
from funcs.fusion.evaluation import FusionScores
from funcs.fusion.inference import CloudLabeller, find_inputs, with_source
from funcs.fusion.losses import balancing_weights, scored_points, summed_loss
from funcs.fusion.prepare import prepare_scenes
from funcs.fusion.segmenter import TrainedSegmenter
from funcs.fusion.settings import FusionSettings
from funcs.fusion.view_fusion import known_class_names, selection
from models.fusion.weighting import ViewMlp, ViewTransformer, ViewWeights

_STATISTICS_FILES = 512  # spread over the training set; millions of views


class FusionTask(Task[FusionSettings]):
    Settings = FusionSettings
    eval_func_maps = {"fusion": FusionScores}
    harmless_keys = ("root", "split_roots", "inference", "prepare.segmenter", "prepare.scores")
    inference_keys = (
        "inference", "rule", "ignore_labels", "file_cues",
        *(f"prepare.{key.name}" for key in fields(PrepareOptions) if key.name != "normal_neighbours"),
    )  # fmt: skip
    input_suffixes = (".pt",)

    # Data

    def prepare_data(self) -> None:
        if self.settings.rule != "learned":
            raise UserError(f"task.rule={self.settings.rule} has nothing to train. Use --mode infer or --mode eval.")
        if self.settings.demo and not self.settings.root:
            build_demo(self, self.settings.demo)

    @cached_property
    def root(self) -> Path | None:
        settings = self.settings
        if settings.split_roots and not settings.root:
            return None
        root = settings.root or (demo_scenes(self.run_dir) if settings.demo else None)
        return require_folder(root, "task.root", "scenes, or batch files in train/, val/ and test/")

    @cached_property
    def scene_names(self) -> list[str]:
        """Of the scenes in the root; none when it holds batch files."""
        if self.root is None or any(split_named(path.parent.name) for path in self.root.glob("*/*.pt")):
            return []
        return [scene.resolve().name for scene in find_scenes(self.root, self.settings.prepare)]

    @cached_property
    def scene_options(self) -> PrepareOptions:
        """Views are found as they were for the batch files that the model was trained on, unless a key is set."""
        trained = self.facts.get("prepared_with", {}) if self.needs_checkpoint() else {}
        typed = self.config.record.overridden
        unset = {
            key: value for key, value in trained.items() if not {"task.prepare", f"task.prepare.{key}"} & set(typed)
        }
        return replace(self.settings.prepare, **unset)

    @cached_property
    def _prepared(self) -> tuple[Path | None, dict[Path, str]]:
        """The folder of batch files, and their origins. Scenes are prepared into the run folder."""
        if self.root is None or not self.scene_names:
            return self.root, {}
        # Scenes with no split of their own are for training, unless they are given to a model that knows none of them.
        is_known = self.needs_checkpoint() and not set(self.facts.get("scenes", self.scene_names)).isdisjoint(
            self.scene_names
        )
        output, split = (self.run_dir / "batches", "train") if is_known else (self.run_dir / "eval_batches", "val")
        # The demo's scenes are aligned as they are made, and follow from the config but for a processor's rounding.
        options = self.scene_options if self.settings.root else replace(self.scene_options, align=False)
        reports = prepare_scenes(self.root, output, options, self.settings.class_names, split, exclusive=True)
        return output, {
            output / report["split"] / name: report["origin"] if self.settings.root else "demo"
            for report in reports
            for name in report["files"]
        }

    @property
    def batches_root(self) -> Path | None:
        return self._prepared[0]

    def _dataset(self, paths: list[Path]) -> BatchFiles:
        return BatchFiles(paths, selection(self.settings, self.class_names), self._prepared[1])

    @cached_property
    def _left_out(self) -> LeftOut:
        return LeftOut(self.batches_root or Path())

    @cached_property
    def files(self) -> dict[str, list[Path]]:
        files = split_files(self.batches_root, self.settings.split_roots, self.hold_out, self._left_out)
        self._left_out.warn()
        if not any(files.values()):
            raise UserError(
                f"task.root: {self.batches_root} has no scene, and no .pt file in train/, val/ or test/. {LAYOUT}"
            )
        return files

    @cached_property
    def class_names(self) -> list[str]:
        first = next(path for paths in self.files.values() for path in paths)
        return known_class_names(self.settings, self.facts) or BatchFile(first, lazy=True).class_names()

    def _training_files(self) -> list[Path]:
        if not self.files["train"]:
            raise UserError(f"{self.batches_root or 'task.split_roots'} has no training files. Put some in train/.")
        is_fixed = not self.settings.randomize_train_limit_each_epoch
        return self.files["train"][: self.settings.train_limit_files if is_fixed else None]

    def derive_facts(self) -> dict[str, Any]:
        paths = self._training_files()
        sample = self._dataset(paths[:: -(-len(paths) // _STATISTICS_FILES)])
        views_seen, sums = 0, torch.zeros(2, len(self.settings.cues), dtype=torch.float64)
        class_counts = torch.zeros(len(self.class_names), dtype=torch.int64)
        for views in map(sample.__getitem__, range(len(sample))):
            cues = views.cues[views.mask].double()
            views_seen += len(cues)
            class_counts += views.target[scored_points(views)].bincount(minlength=len(class_counts))
            sums += torch.stack([cues.sum(0), cues.square().sum(0)])
        if not class_counts.any():
            raise UserError(
                f"No point in {paths[0].parent} has both a view and a label. Check task.ignore_labels and "
                "task.prepare.label_ids; without 3D labels, infer with the preset fusion/mean."
            )
        mean, square = (sums / views_seen).numpy()
        std = np.sqrt(np.maximum(square - mean**2, 0))
        return {
            "class_names": self.class_names,
            "class_counts": class_counts.tolist(),
            "scenes": self.scene_names,
            "prepared_with": self._options_of_batch_files(),
            "cue_mean": mean.tolist(),
            "cue_std": np.where(std > 1e-6, std, 1).tolist(),
        }

    def _options_of_batch_files(self) -> dict[str, Any]:
        """The options on which their reports agree, where they differ from this run's."""
        paths = self.batches_root.glob("reports/train/*.json") if self.batches_root else ()
        stored = [read_json(path).get("options", {}) for path in paths]
        values = {key: {options.get(key) for options in stored} for key in VISIBILITY_KEYS}
        agreed = {key: found.pop() for key, found in values.items() if len(found) == 1}
        return {key: value for key, value in agreed.items() if value not in (None, getattr(self.settings.prepare, key))}

    def streams(self) -> dict[str, Stream]:
        paths, limit = self._training_files(), self.settings.train_limit_files
        dataset = self._dataset(paths)
        return {"files": Stream(dataset, join_views, epoch_size=limit if limit and limit < len(paths) else None)}

    def describe_data(self) -> str:
        sizes = {split: len(paths) for split, paths in self.files.items() if paths}
        classes = dict(zip(self.facts["class_names"], self.facts["class_counts"], strict=True))
        return describe_dataset(self.root or "task.split_roots", sizes, "batch files", classes, self._left_out)

    def eval_sets(self) -> dict[str, EvalSet]:
        """A test split without labels, as a benchmark's is, is left to inference."""
        splits = [split for split in ("val", "test") if self.files[split]]
        if splits == ["val", "test"] and "target" not in BatchFile(self.files["test"][0], lazy=True).contents:
            warn("The test files have no labels, so they are not scored.")
            splits.remove("test")
        return {
            split: EvalSet(self._dataset(self.files[split]), list, "fusion", in_training=split == "val")
            for split in splits
        }

    # Model

    def needs_checkpoint(self) -> bool:
        return self.settings.rule == "learned"

    def build_model(self) -> nn.Module:
        if not self.facts:
            return nn.Identity()  # a fixed rule, with no checkpoint
        settings, num_classes = self.settings, len(self.facts["class_names"])
        token_size = len(settings.cues) + num_classes * settings.use_logit_features + settings.use_argmax_feature
        if settings.model == "mlp":
            scorer: nn.Module = ViewMlp(token_size, settings.max_views, settings.mlp_sizes)
        else:
            scorer = ViewTransformer(token_size, **vars(settings.transformer))
        mean, std = (torch.tensor(self.facts[key]) for key in ("cue_mean", "cue_std"))
        return ViewWeights(scorer, mean, std, settings.use_logit_features, settings.use_argmax_feature)

    def counts(self, batch: Views) -> dict[str, float]:
        return {"points": int(scored_points(batch).sum())}

    def loss(self, model: Any, batch: Views, step: Step) -> dict[str, Summed]:
        log_weights = model(batch.cues, batch.probs, batch.mask)
        total = summed_loss(log_weights, batch, self.settings.loss_power, self._class_weights)
        return {"blend": Summed(total, "points")}

    @cached_property
    def _class_weights(self) -> Tensor:
        return balancing_weights(self.facts["class_counts"], self.settings.class_balance).to(self.device)

    # Inference

    @cached_property
    def segmenter(self) -> TrainedSegmenter | None:
        return TrainedSegmenter(self.settings.prepare.segmenter) if self.settings.prepare.segmenter else None

    def prepare_inference(self) -> list[str]:
        return [
            self.segmenter.identity if self.segmenter else "",
            *(str(getattr(self.scene_options, key)) for key in VISIBILITY_KEYS),
        ]

    def infer_inputs(self, folder: Path) -> list[InferInput]:
        return find_inputs(folder, self.settings)

    def file_inputs(self, path: Path) -> list[InferInput]:
        return [with_source(item, self.settings.inference.source) for item in super().file_inputs(path)]

    def read_input(self, item: InferInput) -> InferInput:
        return item  # a cloud is too large to read ahead

    def infer(self, model: Any, loaded: InferInput, outputs: Outputs) -> dict[str, Any]:
        return CloudLabeller(self, model, outputs, self.scene_options, self.segmenter).label(loaded)

    def describe(self) -> str:
        network = "An MLP" if self.settings.model == "mlp" else "A Transformer"
        power = self.settings.loss_power
        sharpened = f", with the blend raised to the power {power:g} and normalised" * (power != 1)
        balance = self.settings.class_balance
        weighted = f" Each point is weighted by its class's frequency to the power -{balance:g}." * bool(balance)
        return (
            f"{network} weights up to {self.settings.max_views} views of each point, after DeepChoice, and is trained "
            f"on the negative log of the blended 2D probability of the true class{sharpened}.{weighted}"
        ) + " The scenes are synthetic." * bool(self.settings.demo and not self.settings.root)
