"""Registration of pairs, with or without a network; the network, trained without labels, also makes variants."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from data.deform.datasets import Collection, EvalPairs, LabelledScans, SingleImages, TrainingPairs
from data.deform.image_files import PICTURE_SUFFIXES
from data.deform.pairs import PairFiles, list_pairs, read_pair
from data.deform.phantoms import write_phantoms, write_samples
from data.deform.scans import ScanFiles, ScanReader
from data.deform.texts import Vectors
from data.file_lists import LeftOut, describe_dataset, require_folder
from data.formats.decathlon import Case, Layout, Splits, read_layout, read_splits
from data.formats.scans import VOLUME_SUFFIXES
from engines import EvalSet, InferInput, Objective, Outputs, Stream, Task, UserError
from engines.files import digest, walk
from funcs.deform.captions import case_vectors, prompt_vector, text_file
from funcs.deform.evaluation import PairScores, TextRetrieval
from funcs.deform.inference import write_result, write_variants
from funcs.deform.inputs import ImageInput, PairInput, image_input, image_inputs, pair_inputs
from funcs.deform.mean_image import mean_image_fact, mean_image_from
from funcs.deform.objectives import Objectives
from funcs.deform.registration import register
from funcs.deform.settings import DeformSettings
from funcs.deform.variant_scores import VariantScores
from models.deform.drdm import DrdmNet
from models.deform.network import DeformationNet


class DeformTask(Task[DeformSettings]):
    Settings = DeformSettings
    eval_func_maps = {"pairs": PairScores, "text": TextRetrieval, "variants": VariantScores}
    harmless_keys = ("root", "eval_pairs", "point_units", "text.prompt", "inference")
    inference_keys = ("align", "text.file")
    input_suffixes = VOLUME_SUFFIXES

    def prepare_data(self) -> None:
        if self._uses_phantoms:
            if not (self.run_dir / "samples/pairs.csv").exists():
                with self.replacing("samples", shared=True) as folder:
                    write_samples(folder)
        elif not self.settings.root and not self.needs_checkpoint():
            raise UserError("These settings use no network, so there is nothing to train. Use --mode infer.")

    def derive_facts(self) -> dict[str, Any]:
        vectors = [self._vectors[case.name] for case in self._splits.cases["train"] if case.name in self._vectors]
        if self._vectors and not vectors:
            raise UserError(f"task.text.file: {self.settings.text.file} describes no training image. Add some.")
        facts: dict[str, Any] = {"text_mean": np.mean(vectors, axis=0).tolist() if vectors else []}
        if self._uses_mean_image:
            images = SingleImages(self._without_text, self._splits.cases["train"], self.settings.augmentation)
            facts["mean_image"] = mean_image_fact(images)
        return facts

    def pretrained_facts(self) -> dict[str, Any]:
        return {"has_network": False}

    def describe_data(self) -> str:
        cases, listed = self._splits.cases, self._splits.pairs
        pairs = ", ".join(f"{len(listed[split]):,} in {split}" for split in listed) or "none"
        lines = [
            describe_dataset(self._root, {split: len(cases[split]) for split in cases}, "scans", (), self._left_out),
            f"Listed pairs: {pairs}. Scans with text: {len(self._vectors):,}. Labels are used only to evaluate.",
        ]
        if any(len(case.images) > 1 for case in cases["train"]):
            lines.append("Only each case's first channel is trained on.")
        return "\n".join(lines)

    def streams(self) -> Mapping[str, Stream]:
        settings, cases, listed = self.settings, self._splits.cases["train"], self._splits.pairs.get("train", [])
        streams = {"singles": Stream(SingleImages(self._collection, cases, settings.augmentation))}
        if settings.registration.every:
            if len(cases) < 2 and not listed:
                raise UserError(f"{self._root} has one training image. Add more, or set task.registration.every=0.")
            pairs = TrainingPairs(self._collection, cases, listed, settings.augmentation)
            streams["pairs"] = Stream(pairs, batch_share=settings.registration.batch_share)
        return streams

    def eval_sets(self) -> Mapping[str, EvalSet]:
        if self.settings.eval_pairs:
            files = list_pairs(Path(self.settings.eval_pairs).expanduser())
            return {"pairs": self._pair_set(files, [self._prompt] * len(files))}
        collection, sets = self._collection, {}
        self._left_out.warn()
        for split in ("val", "test"):
            cases, in_training = self._splits.cases.get(split, []), split == "val"
            if cases and self.settings.inference.action == "augment":
                sets[split] = EvalSet(LabelledScans(collection, cases), list, "variants", in_training)
            elif pairs := self._held_out_pairs(split):
                files = [PairFiles(collection.files_of(fixed), collection.files_of(moving)) for fixed, moving in pairs]
                texts = [collection.texts.get(fixed.name) for fixed, _ in pairs]
                sets[split] = self._pair_set(files, texts, in_training)
            if described := [case for case in cases if case.name in collection.texts]:
                images = SingleImages(collection, described)
                sets[f"{split}_text"] = EvalSet(images, kind="text", in_training=in_training)
        return sets

    def build_model(self) -> nn.Module:
        if not self.facts.get("has_network", True):
            return nn.Module()
        settings, shape = self.settings, self.settings.grid.shape
        if settings.network.architecture == "drdm":
            return DrdmNet(len(shape))
        mean = mean_image_from(self.facts["mean_image"], shape) if self._uses_mean_image else None
        return DeformationNet(len(shape), settings.network, self._text_width, mean)

    def objectives(self) -> Sequence[Objective]:
        return Objectives(self.settings).listed(has_text=self._text_width > 0)

    def needs_checkpoint(self) -> bool:
        return self.settings.inference.uses_network

    def prepare_inference(self) -> Sequence[str]:
        return [] if self._prompt is None else [digest(self._prompt.tobytes())]

    def infer_inputs(self, folder: Path) -> Sequence[InferInput]:
        if self.settings.inference.action == "augment":
            return image_inputs(folder)
        return pair_inputs(folder, alone=not self.needs_checkpoint())

    def file_inputs(self, path: Path) -> Sequence[InferInput]:
        if self.settings.inference.action == "augment":
            return [image_input(path.parent, ScanFiles(path))]
        if path.name.lower().endswith((*VOLUME_SUFFIXES, *PICTURE_SUFFIXES)):
            raise _not_a_pair(path)
        return pair_inputs(path.parent, path, alone=not self.needs_checkpoint())

    def read_input(self, item: InferInput) -> Any:
        if isinstance(item, PairInput):
            return item, read_pair(
                item.files, self._reader, self.settings.align, not self.settings.inference.finds_pose
            )
        if self.settings.inference.action == "register":
            raise _not_a_pair(item.path)
        return item, self._reader.read(item.files if isinstance(item, ImageInput) else ScanFiles(item.path))

    def infer_batch(self, model: Any, loaded: Sequence[Any], outputs: Sequence[Outputs]) -> Sequence[Mapping[str, Any]]:
        settings, (items, contents) = self.settings, zip(*loaded, strict=True)
        if not isinstance(items[0], PairInput):
            scans = zip(contents, outputs, strict=True)
            return [write_variants(model, scan, settings, self._prompt, files) for scan, files in scans]
        results = register(model, contents, settings, self._prompt, self.device)
        return [
            write_result(result, settings.inference, self._reader, files, item.learn2reg_name)
            for result, files, item in zip(results, outputs, items, strict=True)
        ]

    def describe(self) -> str:
        return (
            "A U-Net was trained without labels to undo random smooth deformations (DRDM; Zheng et al., Medical Image "
            "Analysis, 2026) and to register pairs by local normalised cross-correlation, in the manner of OmniMorph. "
            f"Its objectives were: {', '.join(objective.name for objective in self.objectives())}."
        )

    @property
    def _uses_phantoms(self) -> bool:
        return bool(self.settings.phantoms) and not self.settings.root

    @cached_property
    def _root(self) -> Path:
        if not self._uses_phantoms:
            return require_folder(self.settings.root, "task.root", "imagesTr/ in the Decathlon layout")
        name = f"phantoms_{self.settings.phantoms}"
        if not (self.run_dir / name / "splits.json").exists():  # of all its files, this one gets its name last
            with self.replacing(name) as folder:
                write_phantoms(folder, self.settings.phantoms)
        return self.run_dir / name

    @cached_property
    def _splits(self) -> Splits:
        return read_splits(self._layout, hold_out=self.hold_out, group_by=self.settings.group_by)

    @cached_property
    def _left_out(self) -> LeftOut:
        left, known = LeftOut(self._root), [*self._layout.cases, *self._layout.test_cases]
        groups = [*self._splits.cases.values(), *(pair for pairs in self._splits.pairs.values() for pair in pairs)]
        used = {case for group in groups for case in group}
        for case in known:
            left.add("scan(s) in no split", case.name, count=case not in used)
        for path in sorted(set(walk(self._root / "imagesTr")) - {file for case in known for file in case.files}):
            left.add_file(path)
        return left

    @cached_property
    def _layout(self) -> Layout:
        return read_layout(self._root)

    @cached_property
    def _vectors(self) -> Vectors:
        names = [case.name for case in (*self._layout.cases, *self._layout.test_cases)]
        return case_vectors(self.settings.text, self._root, names, self.run_dir / "cache")

    @property
    def _uses_mean_image(self) -> bool:
        return self.settings.diffusion.null_condition == "mean" and self.settings.network.architecture != "drdm"

    @property
    def _without_text(self) -> Collection:
        settings = self.settings
        reader = replace(self._reader, dims=len(settings.grid.shape), asks_itk=False, takes_stacks=False)
        return Collection(self._root, reader, settings.grid, settings.align, {}, 0, is_drawn=self._uses_phantoms)

    @cached_property
    def _collection(self) -> Collection:
        width = self._text_width
        texts = {name: self._centred(vector) for name, vector in self._vectors.items()} if width else {}
        return replace(
            self._without_text, texts=texts, text_width=width, text_file=text_file(self.settings.text, self._root)
        )

    @cached_property
    def _prompt(self) -> NDArray[np.float32] | None:
        text = self.settings.text
        if text.prompt and not self._text_width:
            raise UserError("task.text.prompt is set, but this model was trained without text. Unset it.")
        return self._centred(prompt_vector(text.prompt, text.encoder)) if text.prompt else None

    @property
    def _reader(self) -> ScanReader:
        settings = self.settings
        dims = len(settings.grid.shape) if self.needs_checkpoint() else None
        return ScanReader(
            dims,
            tuple(settings.intensity_range or ()),
            settings.point_units,
            percentiles=tuple(settings.intensity_percentiles),
            takes_stacks=settings.inference.action == "augment",
        )

    @property
    def _text_width(self) -> int:
        return len(self.facts.get("text_mean", []))

    def _centred(self, vector: NDArray[np.float32]) -> NDArray[np.float32]:
        """Similar captions have nearly parallel vectors, which a constant embedding would match without this."""
        if len(vector) != self._text_width:
            raise UserError(
                f"The text vectors have {len(vector)} numbers, but this model was trained on {self._text_width}. Use "
                "the task.text.encoder or the kind of vectors that it was trained with."
            )
        return vector - np.array(self.facts["text_mean"], np.float32)

    def _held_out_pairs(self, split: str) -> list[tuple[Case, Case]]:
        """One image of a listed pair may have been trained on, as an atlas is."""
        cases, listed = self._splits.cases, self._splits.pairs
        trained = {*cases["train"], *(case for pair in listed.get("train", []) for case in pair)}
        for fixed, moving in listed.get(split, []):
            if {fixed, moving} <= trained:
                raise UserError(
                    f"{self._root / 'splits.json'} lists {fixed.name} and {moving.name} in {split}_pairs, but both are "
                    f"trained on. List one of them under '{split}', and in no training pair."
                )
        return listed.get(split) or _first_with_last([case for case in cases.get(split, []) if case not in trained])

    def _pair_set(
        self, files: Sequence[PairFiles], texts: Sequence[NDArray[np.float32] | None], in_training: bool = True
    ) -> EvalSet:
        pairs = EvalPairs(
            files,
            self._reader,
            self.settings.align,
            texts,
            not self.settings.inference.finds_pose,
            self._uses_phantoms and not self.settings.eval_pairs,
        )
        return EvalSet(pairs, list, "pairs", in_training)


def _not_a_pair(path: Path) -> UserError:
    return UserError(f"{path} is one file, and registration needs a pair. Give a folder with a pairs.csv.")


def _first_with_last(cases: Sequence[Case]) -> list[tuple[Case, Case]]:
    """Neighbours by name are often one person's two sides or visits, which would make easy pairs."""
    return [(cases[index], cases[-1 - index]) for index in range(len(cases) // 2)]
