"""The Task of mesh/photo, which evaluates and infers with pretrained parts and has nothing to train."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data.formats.images import IMAGE_SUFFIXES, as_rgb, open_image, rgb_from
from data.mesh.body_files import read_anny
from data.mesh.coco import CocoKeypoints, find_keypoint_files
from data.mesh.exif import exif_focal_share
from data.mesh.video import VIDEO_SUFFIXES, Clip
from engines import EvalSet, InferInput, Outputs, Stream, Task, UserError
from funcs.mesh.detections import Detections
from funcs.mesh.inference import Photo, camera_matrix, write_photo
from funcs.mesh.keypoint_scores import KeypointScores
from funcs.mesh.photo.frame_to_frame import PhotoWatcher
from funcs.mesh.photo.pipeline import PhotoPipeline
from funcs.mesh.photo.settings import PhotoSettings
from funcs.mesh.video.inference import infer_video
from funcs.mesh.video.inputs import hint_at_frames, open_clip, with_clips
from models.mesh.body import Body

LONG_SIDE = 2048  # a larger photo is shrunk: a person a tenth of its height still fills the keypoint model's crop


def _as_photo(original: Image.Image, focal_share: float | None) -> Photo:
    image = as_rgb(original)
    if (factor := -(-max(image.size) // LONG_SIDE)) > 1:
        image = image.resize([max(1, round(side / factor)) for side in image.size], Image.Resampling.BOX)
    return Photo(np.asarray(image), original.width, original.height, focal_share)


class PhotoTask(Task[PhotoSettings]):
    Settings = PhotoSettings
    input_suffixes = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    eval_func_maps = {"keypoints": KeypointScores}

    @cached_property
    def body(self) -> Body:
        return read_anny()

    @cached_property
    def faces(self) -> np.ndarray:
        return self.body.faces.numpy()

    def needs_checkpoint(self) -> bool:
        return False

    def streams(self) -> Mapping[str, Stream]:
        raise UserError(
            "mesh/photo needs no training: use --mode infer or eval. To retrain its lifter, train mesh/lifter; to "
            "train SAT-HMR on its results, see `stepkeel mesh labels --help`."
        )

    def eval_sets(self) -> Mapping[str, EvalSet]:
        files = find_keypoint_files(self.settings.root, self.settings.eval_sets)
        return {name: EvalSet(CocoKeypoints(path), list, "keypoints") for name, path in files.items()}

    def build_model(self) -> PhotoPipeline:
        return PhotoPipeline(self.settings, self.body)

    def init_weights(self, model: PhotoPipeline) -> None:
        model.load_parts()

    def _find(self, model: PhotoPipeline, photo: Photo) -> Detections:
        size, image = (photo.width, photo.height), Image.fromarray(photo.image)
        focal = self.settings.inference.focal(*size, photo.focal_share)[0]
        return model(image, camera_matrix(focal, size, image.size))

    def find_people(self, model: PhotoPipeline, images: Sequence[Image.Image]) -> list[tuple[Photo, Detections]]:
        return [(photo, self._find(model, photo)) for photo in map(self.convert_input, images)]

    def infer_inputs(self, folder: Path) -> Sequence[InferInput]:
        return with_clips(super().infer_inputs(folder), self.settings.inference.video)

    def read_input(self, item: InferInput) -> Photo | Clip:
        if clip := open_clip(item, self.settings.inference.video):
            return clip
        hint_at_frames(item.path)
        image = open_image(item.path)
        return _as_photo(image, exif_focal_share(image))

    def convert_input(self, value: Any) -> Photo:
        return _as_photo(rgb_from(value), exif_focal_share(value) if isinstance(value, Image.Image) else None)

    def infer(self, model: PhotoPipeline, loaded: Photo | Clip, outputs: Outputs) -> Mapping[str, Any]:
        settings = self.settings.inference
        if isinstance(loaded, Clip):
            values = infer_video(loaded, PhotoWatcher(model, settings.video), self.body, settings, outputs)
            focal, source = settings.focal(*loaded.size)
        else:
            focal, source = settings.focal(loaded.width, loaded.height, loaded.focal_share)
            intrinsics = camera_matrix(focal, (loaded.width, loaded.height))
            values = write_photo(loaded, self._find(model, loaded), intrinsics, self.faces, settings, outputs)
        if any(person["unsure"] for person in values["people"]):
            outputs.warn(
                "Some people are unclear, or look like small children, whose size needs task.inference.height. "
                "They are marked `unsure` and drawn grey; check them."
            )
        if values.get("bodiless_boxes"):
            outputs.warn("Some people are too small or hidden for a mesh. Their places are in `bodiless_boxes`.")
        return values | {"focal_length": round(focal, 1), "focal_length_from": source}

    def describe(self) -> str:
        return (
            f"People are found by {self.settings.detector.model} and their keypoints by {self.settings.keypoints.model}"
            ". A lifter trained on motion capture poses a body baked from NAVER's Anny, which is then fitted to them."
        )
