"""When each foot is planted, from how it moves across the line of sight once the camera's turning is taken out."""

import numpy as np
from scipy.ndimage import find_objects, label

from models.mesh.clip_fit import Evidence
from models.mesh.keypoints import FEET

# Metres a second: of a planted foot's pixels, of its noisier keypoints, and what stands in where flow was lost.
STILL_SPEED, KEYPOINT_SPEED, LOST_SPEED = 0.25, 1.0, 0.6
MOST_CREEP, CREEP_SPAN = 0.05, 0.5  # metres within seconds; a foot that moves steadily is not planted, however slow
SHORTEST, SPEED_SPAN = 0.08, 0.06  # seconds
SAME_LEVEL = 0.11  # metres; a stair's step is higher
SUPPORT, HIGHEST_STAIR = 0.25, 0.3  # off the floor, a still foot bears weight after these seconds, within these metres
STANDING = 1.0  # seconds


def runs(flags: np.ndarray) -> list[slice]:
    return [run for (run,) in find_objects(label(flags)[0])]


def _moved(times: np.ndarray, path: np.ndarray, span: float) -> np.ndarray:
    """(T - 1,): how far `path` (T, ...) goes over `span` seconds around each step, or over a longer step."""
    middles = (times[1:] + times[:-1]) / 2
    before = np.minimum(np.searchsorted(times, middles - span / 2), np.arange(len(middles)))
    after = np.maximum(np.searchsorted(times, middles + span / 2, "right") - 1, np.arange(1, len(times)))
    return path[after] - path[before]


def planted(times: np.ndarray, flows: np.ndarray, places: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
    """(T,) bool for one foot: it has not moved since the last frame.

    `flows` (T, 3, 3) are the metres that its ankle, toe and heel have moved by optical flow, NaN where that was lost.
    `places` (T, 3) are its keypoints' metres.
    """
    still = np.zeros(len(times), bool)
    if len(times) < 2:
        return still
    # The middle one of three, since a keypoint may lie on the floor beside the foot, or on the other leg.
    lengths = np.nan_to_num(np.linalg.norm(flows, axis=2), nan=np.inf)
    middle = lengths.argsort(1)[np.arange(len(times)), (np.isfinite(lengths).sum(1) > 1).astype(int)]
    steps = flows[np.arange(len(times)), middle]
    steps = np.where(np.isnan(steps), LOST_SPEED * np.gradient(times)[:, None] / np.sqrt(3), steps)
    path, spans = steps.cumsum(0), _moved(times, times, SPEED_SPAN)
    speeds = [np.linalg.norm(_moved(times, points, SPEED_SPAN), axis=1) / spans for points in (path, places)]
    still[1:] = (speeds[0] < STILL_SPEED) & (speeds[1] < KEYPOINT_SPEED) & is_seen[1:] & is_seen[:-1]
    for run in runs(still):
        frames = slice(run.start - 1, run.stop)
        still[run] = np.linalg.norm(_moved(times[frames], path[frames], CREEP_SPAN), axis=1) < MOST_CREEP
    for run in runs(still):
        still[run] = times[run.stop - 1] - times[run.start - 1] >= SHORTEST
    return still


def touching(soles: np.ndarray, seen: Evidence, has_floor: bool) -> tuple[np.ndarray, np.ndarray]:
    """(T, 2) each: which planted feet are on the floor, and which on that or a stair.

    `soles` (T, 2, 2, 3) are each foot's toe and heel in the world, to which `seen.cameras` lead.
    """
    heights, on_floor, contacts = soles[..., 1].min(2), np.zeros_like(seen.planted), np.zeros_like(seen.planted)
    # Feet that are planted side by side in the picture are on one level, whichever the first fit put nearer.
    ankles = np.pad(seen.rays[:, [foot[0] for foot in FEET]], [(0, 0), (0, 0), (0, 1)], constant_values=1)
    rises = (ankles / np.linalg.norm(ankles, axis=2, keepdims=True) * seen.cameras[:, None, 1, :3]).sum(2)
    distances = np.linalg.norm(soles.mean((1, 2)) - seen.cameras[..., 3], axis=1)
    abreast = seen.planted.all(1) & (np.ptp(rises, axis=1) * distances < SAME_LEVEL)
    heights[abreast] = heights[abreast].min(1, keepdims=True)
    for side in (0, 1):
        for run in runs(seen.planted[:, side]):
            frames = slice(run.start - 1, run.stop)
            is_low = has_floor and np.median(heights[frames, side]) < SAME_LEVEL
            is_raised = np.median(heights[frames, side] - heights[frames, 1 - side]) > HIGHEST_STAIR
            on_floor[frames, side] = is_low
            contacts[frames, side] = is_low or (np.ptp(seen.times[frames]) >= SUPPORT and not is_raised)
    return on_floor, contacts


def standing_still(times: np.ndarray, on_floor: np.ndarray) -> np.ndarray:
    """(T,) bool: both feet are on the floor for a while."""
    both = on_floor[:, 0] & on_floor[:, 1]
    for run in runs(both):
        both[run] = np.ptp(times[run]) >= STANDING
    return both
