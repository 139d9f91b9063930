"""From what was seen to each person's motion in the world: metres, with y up and the floor at 0.

Each person's clip is fitted twice. The first fit holds their planted feet, and shows where up and the floor are; the
second also puts them on that floor.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from funcs.mesh.settings import Inference
from funcs.mesh.video import ground
from funcs.mesh.video.contacts import standing_still, touching
from funcs.mesh.video.motion import SETTLING, Motion, first_motion
from funcs.mesh.video.smoothing import smooth
from funcs.mesh.video.steadying import mostly
from funcs.mesh.video.watching import Footage, Watcher
from models.mesh.body import Body
from models.mesh.clip_fit import fit_clip
from models.mesh.fit import Fitter
from models.mesh.keypoints import FEET, KNEES
from models.mesh.stature import CHILD_SCORE, has_childs_head, heights

WORLD_UP = np.array([0.0, 1, 0])
EYE_LEVEL = 1.5  # metres: the camera's height in a shot with nobody in it
RESIZING = (0.5, 1.25)  # whoever would need more to meet the floor is on another level
UNCLEAR_KNEE = 0.5  # a confidence
PLAY = 0.45  # of a photo's, since the frames' own fits, which poses are held near, have followed the keypoints already


def _stand(person: Motion, fitter: Fitter, hertz: float, has_floor: bool) -> None:
    """The second fit. `person.seen.cameras` lead to the world by now."""
    body, seen, resting = fitter.body, person.seen, person.resting.copy()
    soles = person.joints(body)[:, ground.SOLE_JOINTS] - fitter.sole_height * WORLD_UP
    on_floor, person.contacts = touching(soles, seen, has_floor)
    seen.on_floor = on_floor if has_floor else None
    # Under a coat or skirt the knees are a guess, and nobody stands still for long with them half bent.
    is_unclear = mostly(seen.times, seen.confidences[:, KNEES].mean(1) < UNCLEAR_KNEE)
    upright = (standing_still(seen.times, on_floor) & is_unclear).astype(float)[:, None]
    upright = smooth(seen.times, upright, np.ones(len(upright)), SETTLING).clip(0, 1)
    resting[:, :2] = np.maximum(resting[:, :2], upright[..., None])
    fitted = fit_clip(fitter, person.bodies, person.rested(body, person.prior, WORLD_UP, resting), seen, hertz)
    person.bodies = person.rested(body, fitted, WORLD_UP, person.resting)


def _place_shot(people: Sequence[Motion], footage: Footage, shot: range, fitter: Fitter, hertz: float) -> np.ndarray:
    """Stands `people`, most prominent first, in the world, and returns the shot's cameras (F, 3, 4).

    Sizes that are not known are chosen so that people meet one floor.
    """
    body, turns, votes, walks = fitter.body, footage.cameras[shot], np.zeros(3), []
    for person in people:
        joints, seen = person.joints(body), person.seen
        vote = ground.balance(joints, seen.confidences[:, FEET].max((1, 2)) > 0, seen.cameras[..., :3])
        votes += vote * np.sqrt(person.prominence / people[0].prominence)
        walks.append(ground.footsteps(joints, seen.planted))
    edges = [ends @ footage.cameras[row].T for row, ends in footage.edges.items() if row in shot]
    up, floors = ground.find_up(votes, -turns[..., 1].mean(0), walks, edges), []
    for person in people:
        person.bodies = person.rested(body, person.bodies, up, person.resting)
        floors.append(ground.find_floor(person.joints(body), person.seen.planted, up) - fitter.sole_height)

    cameras = np.pad(ground.world_axes(up) @ turns, [(0, 0), (0, 0), (0, 1)])
    if people and people[0].is_measured:
        cameras[:, 1, 3] = -floors[0]
    elif people:
        cameras[:, 1, 3] = -ground.shared_floor(np.array(floors), np.array([one.prominence for one in people]))
    else:
        cameras[:, 1, 3] = EYE_LEVEL
    for person, floor in zip(people, floors, strict=True):
        factor = -cameras[0, 1, 3] / floor if floor else 1
        if (has_floor := RESIZING[0] <= factor <= RESIZING[1]) and not np.isclose(factor, 1):
            person.resize(body, factor * float(heights(body, person.bodies.shapes[:1])))
        person.seen.cameras = cameras[person.rows - shot.start]
        _stand(person, fitter, hertz, has_floor)
    return cameras


def fit_motions(footage: Footage, watcher: Watcher, body: Body, settings: Inference) -> tuple[list[Motion], np.ndarray]:
    """Each person's motion, and each frame's camera (F, 3, 4), which leads from its space to the world."""
    fitter, hertz = Fitter(body, PLAY), settings.video.smoothing
    people = [first_motion(track, footage, watcher, hertz) for track in footage.tracks]
    ranked = sorted(people, key=lambda person: -person.prominence)
    for person in ranked:
        if settings.height and person is ranked[0]:
            person.resize(body, settings.height)
            person.is_measured = True
        elif np.mean(has_childs_head(body, person.prior, person.seen.rays, person.seen.confidences)) > 0.5:
            person.scores = person.scores.clip(max=CHILD_SCORE)
        person.bodies = fit_clip(fitter, person.prior, person.prior, person.seen, hertz)
    shots = (range(start, stop) for start, stop in pairwise([0, *footage.cuts, len(footage.times)]))
    cameras = [
        _place_shot([one for one in ranked if one.rows[0] in shot], footage, shot, fitter, hertz) for shot in shots
    ]
    return people, np.concatenate(cameras)
