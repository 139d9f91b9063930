"""Deformation diffusion: one network, trained without labels, that registers pairs and makes variants of images."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.decathlon import Case, Layout, Splits, read_layout, read_splits
from data.deform.datasets import Collection, EvalPairs, SingleImages, TrainingPairs
from data.deform.pairs import PairFiles, list_pairs, read_pair
from data.deform.phantoms import write_phantoms, write_samples
from data.deform.scans import ScanFiles, ScanReader
from data.deform.texts import Vectors
from data.file_lists import require_folder
from engines import EvalSet, InferInput, Objective, Outputs, Stream, Task, UserError
from funcs.deform.captions import case_vectors, prompt_vector
from funcs.deform.evaluation import PairScores, TextRetrieval
from funcs.deform.inference import write_registration, write_variants
from funcs.deform.inputs import ImageInput, PairInput, image_inputs, pair_inputs
from funcs.deform.objectives import Objectives
from funcs.deform.settings import DeformSettings
from models.deform.network import DeformationNet


class DeformTask(Task):
    Settings = DeformSettings
    settings: DeformSettings
    eval_func_maps = {"pairs": PairScores, "text": TextRetrieval}
    harmless_keys = (
        *("root", "eval_pairs", "point_units", "text.prompt"),
        *("action", "network_steps", "refine", "variants", "output"),
    )

    def prepare_data(self) -> None:
        if self._uses_phantoms:
            write_samples(self.run_dir / "samples")

    def derive_facts(self) -> dict[str, Any]:
        vectors = [self._vectors[case.name] for case in self._splits.cases["train"] if case.name in self._vectors]
        if self._vectors and not vectors:
            raise UserError(f"task.text.file: {self.settings.text.file} describes no training image. Add some.")
        return {"text_mean": np.mean(vectors, axis=0).tolist() if vectors else []}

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
        for split in ("val", "test"):
            cases, in_training = self._splits.cases.get(split, []), split == "val"
            if pairs := self._splits.pairs.get(split) or _first_with_last(cases):
                files = [PairFiles(collection.files_of(fixed), collection.files_of(moving)) for fixed, moving in pairs]
                texts = [collection.texts.get(fixed.name) for fixed, _ in pairs]
                sets[split] = self._pair_set(files, texts, in_training)
            if described := [case for case in cases if case.name in collection.texts]:
                images = SingleImages(collection, described)
                sets[f"{split}_text"] = EvalSet(images, kind="text", in_training=in_training)
        return sets

    def build_model(self) -> DeformationNet:
        return DeformationNet(len(self.settings.grid.shape), self.settings.network, self._text_width)

    def objectives(self) -> Sequence[Objective]:
        return Objectives(self.settings).listed(has_text=self._text_width > 0)

    def needs_checkpoint(self) -> bool:
        return self.settings.action == "augment" or self.settings.network_steps > 0

    def prepare_inference(self) -> Sequence[str]:
        return [] if self._prompt is None else [hashlib.sha256(self._prompt.tobytes()).hexdigest()]

    def infer_inputs(self, folder: Path) -> Sequence[InferInput]:
        return pair_inputs(folder) if self.settings.action == "register" else image_inputs(folder)

    def read_input(self, item: InferInput) -> Any:
        if isinstance(item, PairInput):
            return item, read_pair(item.files, self._reader, self.settings.align)
        if self.settings.action == "register":
            raise UserError(f"{item.path} is one file, and registration needs a pair. Give a folder with a pairs.csv.")
        return item, self._reader.read(item.files if isinstance(item, ImageInput) else ScanFiles(item.path))

    def infer(self, model: DeformationNet, loaded: Any, outputs: Outputs) -> Mapping[str, Any]:
        item, content = loaded
        if not isinstance(item, PairInput):
            return write_variants(model, content, self.settings, self._prompt, outputs)
        return write_registration(
            model, content, self.settings, self._prompt, self._reader, outputs, item.learn2reg_name
        )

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
        return write_phantoms(self.run_dir / f"phantoms_{self.settings.phantoms}", self.settings.phantoms)

    @cached_property
    def _splits(self) -> Splits:
        return read_splits(self._layout)

    @cached_property
    def _layout(self) -> Layout:
        return read_layout(self._root)

    @cached_property
    def _vectors(self) -> Vectors:
        names = [case.name for case in (*self._layout.cases, *self._layout.test_cases)]
        return case_vectors(self.settings.text, self._root, names, self.run_dir / "cache")

    @cached_property
    def _collection(self) -> Collection:
        settings, width = self.settings, self._text_width
        texts = {name: self._centred(vector) for name, vector in self._vectors.items()} if width else {}
        return Collection(self._root, self._reader, settings.grid, settings.align, texts, width)

    @cached_property
    def _prompt(self) -> NDArray[np.float32] | None:
        text = self.settings.text
        if text.prompt and not self._text_width:
            raise UserError("task.text.prompt is set, but this model was trained without text. Unset it.")
        return self._centred(prompt_vector(text.prompt, text.encoder)) if text.prompt else None

    @property
    def _reader(self) -> ScanReader:
        settings = self.settings
        return ScanReader(len(settings.grid.shape), tuple(settings.intensity_range or ()), settings.point_units)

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

    def _pair_set(
        self, files: Sequence[PairFiles], texts: Sequence[NDArray[np.float32] | None], in_training: bool = True
    ) -> EvalSet:
        return EvalSet(EvalPairs(files, self._reader, self.settings.align, texts), list, "pairs", in_training)


def _first_with_last(cases: Sequence[Case]) -> list[tuple[Case, Case]]:
    """Neighbours by name are often one person's two sides or visits, which would make easy pairs."""
    return [(cases[index], cases[-1 - index]) for index in range(len(cases) // 2)]
