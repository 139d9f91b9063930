"""Multi-person mesh recovery with SAT-HMR."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from roma import rotvec_to_rotmat

from data.file_lists import describe_dataset, require_folder
from data.formats.images import IMAGE_SUFFIXES, open_image, rgb_from
from data.mesh.batches import Batch, Concatenation, Framing, Samples, collate, pad_images
from data.mesh.body_files import Bodies
from data.mesh.coco import CocoKeypoints
from data.mesh.exif import exif_focal_share
from data.mesh.own_sets import open_own_set
from data.mesh.public_sets import AGORA_TEST, PUBLIC_SETS, open_public_set
from data.mesh.synthetic import SPLITS, PoseSampler, SyntheticScenes, looks_rendered
from data.mesh.video import VIDEO_SUFFIXES, Clip
from engines import EvalSet, InferInput, Losses, Mix, Outputs, Step, Stream, Task, UserError, warn
from engines.files import digest
from funcs.mesh.detections import Detections, detect
from funcs.mesh.evaluation import AgoraScores, AgoraSubmission, MeshScores, ThreeDpwScores
from funcs.mesh.inference import Photo, as_photo, write_results
from funcs.mesh.keypoint_scenes import KeypointScenes
from funcs.mesh.keypoint_scores import KeypointScores
from funcs.mesh.losses import denoising_queries, loss_counts, mesh_losses
from funcs.mesh.pretrained import load_dinov2
from funcs.mesh.settings import MeshSettings
from funcs.mesh.video.inference import infer_video
from funcs.mesh.video.inputs import open_clip, with_clips
from funcs.mesh.video.one_pass import OnePassWatcher
from models.devices import sent
from models.mesh.architecture import CELL
from models.mesh.body import Body
from models.mesh.network import SatHmr
from models.mesh.rotations import matrix_to_six

SAMPLE_IMAGES = 5
NOT_RENDERED = (
    "This model was trained only on rendered mannequins, and its results on any other picture mean nothing. For real "
    "photos and videos, run `stepkeel mesh fetch` and use --config mesh/photo."
)


class MeshTask(Task[MeshSettings]):
    Settings = MeshSettings
    input_suffixes = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    harmless_keys = (
        *("root", "smpl_dir", "eval_sets", "synthetic.eval_scenes"),
        *("threshold", "any_picture", "scoring", "inference"),
    )
    eval_func_maps = {
        "agora_validation": AgoraScores,
        "bedlam_validation_6fps": AgoraScores,
        "3dpw_test": ThreeDpwScores,
        AGORA_TEST: AgoraSubmission,
        "synthetic": MeshScores,
        "meshes": MeshScores,  # any other set
        "coco_keypoint_file": KeypointScores,  # any file in COCO's format
    }

    _set_sizes: Mapping[str, int] = {}

    @cached_property
    def bodies(self) -> Bodies:
        if self.settings.body == "anny":
            return Bodies()
        holding = "SMPL_NEUTRAL.pkl, from https://smpl.is.tue.mpg.de (free registration, non-commercial licence)"
        return Bodies(require_folder(self.settings.smpl_dir, "task.smpl_dir", holding))

    @cached_property
    def body(self) -> Body:
        """The neutral body on the device. Datasets keep theirs on the CPU."""
        return Body(**{name: sent(array, self.device) for name, array in self.bodies["neutral"].named_buffers()})

    @cached_property
    def faces(self) -> np.ndarray:
        return self.bodies["neutral"].faces.numpy()

    @property
    def framing(self) -> Framing:
        return Framing(self.settings.model.input_size, self.settings.model.pad_multiple, CELL)

    # Data

    def scenes(self, name: str) -> Any:
        if name in SPLITS:
            return SyntheticScenes(self.settings.synthetic, name, self.bodies)
        root = require_folder(self.settings.root, "task.root", f"the set '{name}'")
        if name in PUBLIC_SETS:
            if self.settings.body != "smpl":
                raise UserError(f"{name} is labelled with SMPL. Set task.body=smpl and task.smpl_dir=FOLDER.")
            return open_public_set(name, root, self.bodies)
        if (root / f"{name}.jsonl").is_file():
            return open_own_set(root / f"{name}.jsonl", self.bodies)
        for folder in (root, root / "annotations"):
            if (path := folder / f"{name.removesuffix('.json')}.json").is_file():
                return KeypointScenes(CocoKeypoints(path), has_3d=self.settings.body == "anny")
        raise UserError(
            f"There is no set '{name}': {root / name}.jsonl and .json do not exist, and the built-in sets are "
            f"{', '.join((*SPLITS, *PUBLIC_SETS))}. Check task.train_sets and task.eval_sets."
        )

    @property
    def _knows_only_mannequins(self) -> bool:
        return set(self.settings.train_sets) <= set(SPLITS)

    def describe_data(self) -> str:
        return describe_dataset(self.settings.root or "Rendered scenes", self._set_sizes, "images")

    def prepare_data(self) -> None:
        if SPLITS[0] in self.settings.train_sets:
            scenes = self.scenes("synthetic")
            with self.replacing("samples", shared=True) as folder:
                for index in range(min(SAMPLE_IMAGES, len(scenes))):
                    Image.fromarray(scenes[index].image).save(folder / f"{scenes.sample_name(index)}.png")

    def streams(self) -> Mapping[str, Stream]:
        settings, sets = self.settings, {}
        if AGORA_TEST in settings.train_sets:
            raise UserError(f"task.train_sets: {AGORA_TEST} has no labels. Remove it.")
        for name in settings.train_sets:
            # The mannequins' left and right limbs differ in colour, so a mirror image would be mislabelled.
            augmentation = replace(settings.augment, flip=0) if name in SPLITS else settings.augment
            scenes = self.scenes(name)
            faces = scenes.fitter.body.faces.numpy() if isinstance(scenes, KeypointScenes) else self.faces
            sets[name] = Samples(scenes, self.framing, faces, augmentation)
        self._set_sizes = {name: len(samples) for name, samples in sets.items()}
        dataset: Any = Concatenation(list(sets.values()))
        if settings.train_weights:
            dataset = Mix(dict(zip(sets, zip(sets.values(), settings.train_weights, strict=True), strict=True)))
        return {"train": Stream(dataset, partial(collate, framing=self.framing))}

    def eval_sets(self) -> Mapping[str, EvalSet]:
        sets = {}
        for name in self.settings.eval_sets:
            if self._knows_only_mannequins and name not in SPLITS:
                warn(f"{name}: {NOT_RENDERED}")
            if isinstance(scenes := self.scenes(name), KeypointScenes):
                sets[name] = EvalSet(scenes.photos, list, "coco_keypoint_file")
                continue
            samples = Samples(scenes, self.framing, self.faces)
            kind = name if name in self.eval_func_maps else "meshes"
            sets[name] = EvalSet(samples, partial(collate, framing=self.framing), kind, in_training=name != AGORA_TEST)
            # A missing file should stop the run now, and not after an epoch of training.
            for needed in getattr(self.eval_func_maps[kind], "smpl_extras", ()):
                getattr(self.bodies, needed)
        return sets

    # Model

    def build_model(self) -> SatHmr:
        self.bodies["neutral"]  # missing SMPL files should stop the run here, and not fail each input in turn
        return SatHmr(self.settings.model)

    def init_weights(self, model: SatHmr) -> None:
        if self.settings.body == "smpl":
            pose, shape = self.bodies.mean_parameters()
            model.mean_shape.copy_(shape)
        else:
            mean = PoseSampler(self.bodies["neutral"].rest_joints.numpy()).mean()
            pose = matrix_to_six(rotvec_to_rotmat(torch.from_numpy(mean))).flatten()
        model.mean_pose.copy_(pose)
        if self.settings.pretrained:
            load_dinov2(model.encoder, self.settings.pretrained)

    # Training

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return loss_counts(batch)

    def loss(self, model: SatHmr, batch: Batch, step: Step) -> Losses:
        noisy = denoising_queries(batch, self.settings.denoising)
        routing_map = batch.scale_map if step.epoch < self.settings.true_map_epochs else None
        prediction = model(batch.images, batch.image_sizes, routing_map, noisy)
        with torch.autocast(batch.images.device.type, enabled=False):
            return mesh_losses(prediction, noisy, batch, self.body, self.settings)

    # Inference

    def prepare_inference(self) -> Sequence[str]:
        """SMPL's files are the user's, and no part of the checkpoint."""
        return [digest(*(array.numpy().tobytes() for array in self.bodies["neutral"].buffers()))]

    def infer_inputs(self, folder: Path) -> Sequence[InferInput]:
        return with_clips(super().infer_inputs(folder), self.settings.inference.video)

    def read_input(self, item: InferInput) -> Photo | Clip:
        clip = open_clip(item, self.settings.inference.video)
        return clip or as_photo(open_image(item.path), self.settings.model.input_size)

    def convert_input(self, value: Any) -> Photo:
        photo = as_photo(rgb_from(value), self.settings.model.input_size)
        return replace(photo, focal_share=exif_focal_share(value)) if isinstance(value, Image.Image) else photo

    def _detect(self, model: SatHmr, photos: Sequence[Photo]) -> list[Detections]:
        images, image_sizes = pad_images([photo.image for photo in photos], model.sizes.pad_multiple)
        prediction = model(images.to(self.device), image_sizes.to(self.device))
        return [
            detect(prediction, index, (height, width), model.sizes.input_size, self.body, self.settings.threshold)
            for index, (height, width) in enumerate(image_sizes.tolist())
        ]

    def find_people(self, model: SatHmr, images: Sequence[Image.Image]) -> list[tuple[Photo, Detections]]:
        photos = [as_photo(image, model.sizes.input_size) for image in images]
        return list(zip(photos, self._detect(model, photos), strict=True))

    def _check_familiar(self, photo: Photo, outputs: Outputs) -> None:
        if self._knows_only_mannequins and NOT_RENDERED not in outputs.warnings and not looks_rendered(photo.image):
            if not self.settings.any_picture:
                raise UserError(f"{NOT_RENDERED} To run it all the same, set task.any_picture=true.")
            outputs.warn(NOT_RENDERED)

    def _infer_video(self, model: SatHmr, video: Clip, outputs: Outputs) -> Mapping[str, Any]:
        def find(photo: Photo) -> Detections:
            self._check_familiar(photo, outputs)
            return self._detect(model, [photo])[0]

        watcher = OnePassWatcher(find, model.sizes.input_size)
        return infer_video(video, watcher, self.bodies["neutral"], self.settings.inference, outputs)

    def infer_batch(
        self, model: SatHmr, loaded: Sequence[Photo | Clip], outputs: Sequence[Outputs]
    ) -> list[Mapping[str, Any]]:
        photos = [item for item in loaded if isinstance(item, Photo)]
        found, lines = iter(self._detect(model, photos) if photos else ()), []
        for item, output in zip(loaded, outputs, strict=True):
            if isinstance(item, Clip):
                lines.append(self._infer_video(model, item, output))
            else:
                self._check_familiar(item, output)
                lines.append(write_results(item, next(found), self.bodies["neutral"], self.settings.inference, output))
        return lines

    def describe(self) -> str:
        settings = self.settings
        body = "SMPL (Loper et al., 2015)" if settings.body == "smpl" else "a 24-joint body baked from NAVER's Anny"
        tokens = "scale-adaptive" if settings.model.scale_adaptive else "dense"
        return (
            f"SAT-HMR (Su et al., CVPR 2025) with {tokens} tokens at {settings.model.input_size} px, predicting {body} "
            f"for every person in an image. Training sets: {', '.join(settings.train_sets)}."
        )
