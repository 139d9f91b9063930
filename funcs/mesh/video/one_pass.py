"""SAT-HMR on a video: every frame is seen afresh."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from roma import rotvec_to_rotmat

from data.mesh.video import Frame
from funcs.mesh.detections import Detections
from funcs.mesh.inference import Photo, as_photo, refocus
from funcs.mesh.video.tracking import Sighting, Tracker
from models.mesh.camera import focal_length, project
from models.mesh.fit import Placed
from models.mesh.keypoints import BODY_JOINTS, Keypoints


@dataclass
class OnePassWatcher:
    find: Callable[[Photo], Detections]
    long_side: int  # the network's input size
    mixes_sides: bool = False

    def sight(self, frame: Frame, tracker: Tracker, intrinsics: np.ndarray) -> list[Sighting]:
        found = self.find(as_photo(frame.image, self.long_side))
        with torch.autocast("cpu", enabled=False):
            people = refocus(found.people, float(intrinsics[0, 0]) / focal_length(max(frame.image.size)))
            bodies = Placed(rotvec_to_rotmat(people.poses), people.shapes, people.translations)
        pixels = project(people.joints[:, BODY_JOINTS], torch.from_numpy(intrinsics)).numpy()
        in_frame = np.all((pixels >= 0) & (pixels <= frame.image.size), 2)
        return [
            Sighting(Keypoints(pixels[n], confidence * in_frame[n], confidence), confidence, bodies[n : n + 1])
            for n, confidence in enumerate(found.confidences.tolist())
        ]

    def bodies(self, sightings: Sequence[Sighting], intrinsics: np.ndarray) -> Placed:
        return Placed.join([sighting.body for sighting in sightings if sighting.body])
