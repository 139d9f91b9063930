"""Which inputs are clips: video files, and numbered pictures once the user has given their frame rate."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from data.mesh.numbered_frames import NumberedFrames, begins_a_sequence, find_sequences
from data.mesh.video import VIDEO_SUFFIXES, Clip, Video
from engines import InferInput, warn
from funcs.mesh.settings import VideoSettings

_CAMERA_PREFIXES = ("img_", "dsc", "_dsc", "_mg_", "pxl_")  # cameras number their photos too


def _is_video(item: InferInput) -> bool:
    return item.path.name.lower().endswith(VIDEO_SUFFIXES)


def with_clips(items: Sequence[InferInput], settings: VideoSettings) -> list[InferInput]:
    """A sequence is one input, named like `shot_#.png`."""
    left, clips = {item.path: replace(item, alone=_is_video(item)) for item in items}, []
    pictures = [item.path for item in items if settings.frame_rate and not _is_video(item)]
    for pattern, paths in find_sequences(pictures).items():
        first, *_ = (left.pop(path) for path in paths)
        name = str(PurePosixPath(first.name).with_name(pattern.name))
        clips.append(InferInput(name, paths[0], tuple(paths[1:]), alone=True))
    return sorted([*left.values(), *clips], key=lambda item: item.path)


def open_clip(item: InferInput, settings: VideoSettings) -> Clip | None:
    """None for a photo."""
    part = (settings.stride, settings.start, settings.end)
    if _is_video(item):
        return Video(item.path, *part)
    if settings.frame_rate and item.also_reads:
        return NumberedFrames([item.path, *item.also_reads], settings.frame_rate, *part)
    return None


def hint_at_frames(path: Path) -> None:
    """Says how to get a clip, on the line of a sequence's first picture."""
    if not path.name.lower().startswith(_CAMERA_PREFIXES) and begins_a_sequence(path):
        warn(
            "Numbered pictures are taken as separate photos. If they are a clip's frames, give their folder and their "
            "rate for ids and an animation, as in task.inference.video.frame_rate=30."
        )
