"""A COCO keypoint file as a set that SAT-HMR trains on. All but the labelled joints' pixels are model labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from data.mesh.body_files import read_anny
from data.mesh.coco import CocoKeypoints
from data.mesh.scenes import Scene
from funcs.mesh.detections import posed
from funcs.mesh.inference import camera_matrix
from funcs.mesh.lifter.lifting import lift_and_fit, load_lifter
from models.mesh.body import JOINTS
from models.mesh.camera import focal_length
from models.mesh.fit import Fitter, Placed
from models.mesh.keypoints import BODY_JOINTS, COCO_KEYPOINTS, KEYPOINTS, LIMBS, Keypoints, to_rays

FEWEST_LIMB_JOINTS = 4  # fewer say too little of a body
CONFIDENCES = np.array([0, 0.7, 1])  # by COCO's flags: not labelled, labelled but hidden, and visible


class KeypointScenes:
    """Bodies are fitted when first asked for, before the camera that the network assumes."""

    def __init__(self, photos: CocoKeypoints, has_3d: bool) -> None:
        """`has_3d` is off for a network of another body than the open one, which the fitted poses do not suit."""
        self.photos, self.has_3d = photos, has_3d
        self.lifter, self.fitter = load_lifter(None).eval(), Fitter(read_anny())
        self._fitted: dict[int, Placed] = {}

    def __len__(self) -> int:
        return len(self.photos)

    def sample_name(self, index: int) -> str:
        return self.photos.sample_name(index)

    def fingerprint(self) -> str:
        return self.photos.fingerprint()

    def files(self) -> list[Path]:
        return self.photos.files()

    def __getitem__(self, index: int) -> Scene:
        photo = self.photos[index]
        points = np.zeros((len(photo.people), KEYPOINTS, 3), np.float32)
        points[:, :COCO_KEYPOINTS] = np.reshape([one["keypoints"] for one in photo.people], (-1, COCO_KEYPOINTS, 3))
        is_crowd = np.array([one["iscrowd"] for one in photo.people], bool)
        usable = ((points[:, LIMBS, 2] > 0).sum(1) >= FEWEST_LIMB_JOINTS) & ~is_crowd
        pixels, confidences = points[usable, :, :2], CONFIDENCES[np.ceil(points[usable, :, 2]).clip(0, 2).astype(int)]

        intrinsics = camera_matrix(focal_length(max(photo.image.size)), photo.image.size)
        seen = [Keypoints(*person, score=1) for person in zip(pixels, confidences, strict=True)]
        if index not in self._fitted:
            self._fitted[index] = lift_and_fit(self.lifter, self.fitter, seen, intrinsics)
        people = posed(self.fitter.body, self._fitted[index], intrinsics)

        # A labelled joint slides onto its label's ray, so that it projects to the label however the photo is augmented.
        labelled, on_rays = torch.zeros(len(seen), JOINTS, dtype=torch.bool), people.joints.clone()
        labelled[:, BODY_JOINTS] = torch.from_numpy(confidences > 0)
        rays = torch.from_numpy(to_rays(pixels, intrinsics))
        on_rays[:, BODY_JOINTS, :2] = rays * people.joints[:, BODY_JOINTS, 2:]
        people = replace(people, joints=torch.where(labelled[..., None], on_rays, people.joints))
        return Scene(photo.name, np.asarray(photo.image), people, bool(usable.all()), self.has_3d, labelled)
