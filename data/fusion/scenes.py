"""Finding a scene's cloud, cameras, photos and score maps, and matching them to each other."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data.file_lists import find_files
from data.formats.images import IMAGE_SUFFIXES
from data.formats.text import encoding_advice
from data.fusion import colmap
from data.fusion.cameras import Camera, Floats
from data.fusion.clouds import CLOUD_SUFFIXES, WorkFrame
from data.fusion.georeference import Poses, in_cloud_frame
from data.fusion.options import PrepareOptions
from data.fusion.poses import read_scene_poses
from data.fusion.scene_parts import LAYOUT, files_in, named_part, some
from data.split_names import find_splits, read_folder_splits
from engines.errors import InputError, warn
from engines.files import is_stray

_ODM_CLOUDS = (
    *(f"odm_georeferencing/odm_georeferenced_model{ending}" for ending in (".laz", ".las", ".copc.laz", ".ply")),
    "odm_filterpoints/point_cloud.ply",
)


class Photo(NamedTuple):
    camera: Camera
    path: Path
    scores: Path | None  # None when a segmenter scores it


@dataclass(frozen=True)
class Scene:
    folder: Path
    clouds: list[Path]  # one cloud, whole or in tiles
    poses: Poses
    pose_files: list[Path]
    photos: list[Photo]  # by name
    unmatched: dict[str, list[str]]  # cause -> the names left out for it
    warnings: list[str] = field(default_factory=list)

    @property
    def cloud_name(self) -> str:
        return str(self.clouds[0]) if len(self.clouds) == 1 else f"the cloud in {self.clouds[0].parent}"

    def files(self) -> list[Path]:
        return [*self.clouds, *self.pose_files, *(path for photo in self.photos for path in photo[1:] if path)]

    def placed_photos(self, frame: WorkFrame, middle: Floats) -> list[Photo]:
        """With their cameras in the `frame` of the cloud, which lies around `middle`."""
        poses = self.poses._replace(cameras=[photo.camera for photo in self.photos])
        cameras = in_cloud_frame(poses, self.clouds[0], frame, middle)
        return [photo._replace(camera=camera) for photo, camera in zip(self.photos, cameras, strict=True)]


def find_scenes(root: Path, options: PrepareOptions) -> list[Path]:
    """`root` itself if it is a scene, or else the scenes up to two folders below it."""

    def below(folder: Path, depth: int) -> list[Path]:
        # An absolute path exists whatever the folder, so it makes a scene of the root.
        if (folder / (options.images or "images")).is_dir():
            return [folder]
        children = sorted(path for path in folder.iterdir() if path.is_dir() and not is_stray(path.name))
        return [scene for child in children for scene in below(child, depth - 1)] if depth else []

    return below(root, 2)


def split_scenes(root: Path, options: PrepareOptions, default_split: str = "train") -> list[tuple[str, Path]]:
    """(split, folder) of each scene: by `split.json`, else by the folder it lies in, else `default_split`."""
    if (listing := root / "split.json").is_file():
        listed = _listed_scenes(listing)
        _warn_of_other_folders(root, [folder for _, folder in listed], f"are not in {listing.name}")
        return listed
    scenes = find_scenes(root, options)
    if not scenes:
        raise InputError(f"{root} holds no scene. {LAYOUT}")
    _warn_of_other_folders(root, scenes, f"have no {options.images or 'images'}/")
    groups = [default_split if root in (scene, scene.parent) else scene.parent.name for scene in scenes]
    folders = {scene.parent.name for scene in scenes if root not in (scene, scene.parent)}
    split_of = {name: split for split, name in find_splits(folders, root).items()}
    return [(split_of.get(group, group), scene) for group, scene in zip(groups, scenes, strict=True)]


def _warn_of_other_folders(root: Path, scenes: Sequence[Path], cause: str) -> None:
    """Those that lie beside a scene and hold a cloud were probably meant as scenes too."""
    beside = {path for scene in scenes if scene != root for path in scene.parent.iterdir() if not is_stray(path.name)}
    others = [path for path in sorted(beside) if not any(scene.is_relative_to(path) for scene in scenes)]
    if names := [path.relative_to(root).as_posix() for path in others if find_files(path, CLOUD_SUFFIXES)]:
        warn(f"Left out of {root}: {len(names)} folder(s) that hold a cloud but {cause} ({some(names)}).")


def _listed_scenes(listing: Path) -> list[tuple[str, Path]]:
    scenes = [(split, listing.parent / name) for name, split in read_folder_splits(listing).items()]
    for _, folder in scenes:
        if not folder.is_dir():
            raise InputError(f"{listing} lists {folder}, which is not a folder. Add it, or take it off the list.")
    return scenes


def open_scene(folder: Path, options: PrepareOptions) -> Scene:
    """Reads the poses, but neither the cloud nor a photo."""
    poses, pose_files, warnings = read_scene_poses(folder, options)
    clouds = _find_clouds(folder, options, pose_files[0].parent, poses.own_cloud)
    images = named_part(folder, options.images or "images", "images")
    photos = _NameIndex(images, IMAGE_SUFFIXES)
    score_maps = None if options.segmenter else _score_index(_find_scores(folder, options))

    posed: dict[Path, Camera] = {}
    matched, unmatched = [], defaultdict(list)
    for camera in sorted(poses.cameras, key=lambda camera: camera.name):
        path = photos.find(camera.name)
        if path is None:
            unmatched["poses_without_photo"].append(camera.name)
            continue
        if posed.setdefault(path, camera) is not camera:
            raise InputError(f"{path} matches two poses, {posed[path].name} and {camera.name}. Keep its subfolder.")
        scores = score_maps.find(path.relative_to(images).as_posix()) if score_maps else None
        if score_maps and scores is None:
            unmatched["photos_without_scores"].append(camera.name)
        else:
            matched.append(Photo(camera, path, scores))
    unmatched["photos_without_pose"] = [
        path.relative_to(images).as_posix() for path in photos.paths if path not in posed
    ]
    if not posed:
        raise InputError(
            f"No pose in {pose_files[0]} ({some([camera.name for camera in poses.cameras])}) is named like a photo in "
            f"{images} ({some([path.name for path in photos.paths])}). Rename them, or set task.prepare.images."
            + (encoding_advice(pose_files[0]) if pose_files[0].suffix != ".bin" else "")
        )
    if score_maps and not matched:
        raise InputError(
            f"No score map in {score_maps.folder} ({some([path.name for path in score_maps.paths])}) is named like a "
            f"photo ({some([path.name for path in posed])}). Name them <photo>.npy or <photo>.png, or set "
            "task.prepare.scores."
        )
    left_out = {cause: names for cause, names in unmatched.items() if names}
    return Scene(folder, clouds, poses, pose_files, matched, left_out, warnings)


def no_coverage(scene: Scene, photos: Sequence[Photo], low: Floats, high: Floats) -> InputError:
    """For a cloud that spans from `low` to `high`."""

    def extent(low: Floats, high: Floats) -> str:
        return ", ".join(f"{axis} {a:.1f} to {b:.1f}" for axis, a, b in zip("xyz", low, high, strict=True))

    centres = np.array([photo.camera.centre for photo in photos])
    return InputError(
        f"No photo sees any point of {scene.cloud_name}. The cloud spans {extent(low, high)}; the cameras of "
        f"{scene.pose_files[0]} span {extent(centres.min(0), centres.max(0))}. Export both in the same coordinate "
        "system and units; if only the heights differ, set task.prepare.height_offset. If they already agree, the "
        "cameras face away: check the angles' convention."
    )


class _NameIndex:
    """Finds `a/B.JPG` as `b`, `a/b.jpg`, `b.npy` or `x/a/b.jpg.scores.npy`: by stem, then by the closest path."""

    def __init__(self, folder: Path, suffixes: Sequence[str], tail: str = "$") -> None:
        """`tail` is a pattern for what the files add to their photo's name."""
        self.folder = folder
        self.paths = find_files(folder, suffixes)
        self._by_stem = defaultdict(list)
        for path in self.paths:
            parts = self._parts(re.sub(tail, "", path.relative_to(folder).as_posix(), flags=re.IGNORECASE))
            self._by_stem[parts[0]].append((parts, path))

    @staticmethod
    def _parts(name: str) -> list[str]:
        """The stem, the photo's ending (maybe empty), then the folders from the nearest."""
        *folders, stem = unicodedata.normalize("NFC", name).lower().replace("\\", "/").split("/")
        ending = next((suffix for suffix in IMAGE_SUFFIXES if stem.endswith(suffix)), "")
        return [stem.removesuffix(ending), ending, *reversed(folders)]

    def find(self, name: str) -> Path | None:
        stem, ending, *folders = self._parts(name)
        ranked = sorted(
            (-min(len(folders), len(others)), other_ending != ending, len(others), path)
            for (_, other_ending, *others), path in self._by_stem.get(stem, [])
            if all(a == b for a, b in zip(folders, others, strict=False))
        )
        if len(ranked) > 1 and ranked[0][:3] == ranked[1][:3]:
            raise InputError(f"{name} matches both {ranked[0][3]} and {ranked[1][3]}. Rename or remove one.")
        return ranked[0][3] if ranked else None


def _score_index(folder: Path) -> _NameIndex:
    """Score maps if there are any, else masks."""
    maps = _NameIndex(folder, (".npy",), r"(\.scores)?\.npy$")
    return maps if maps.paths else _NameIndex(folder, (".png",), r"([._-]mask)?\.png$")


def _find_clouds(folder: Path, options: PrepareOptions, pose_folder: Path, own_cloud: Path | None) -> list[Path]:
    if options.cloud:
        named = named_part(folder, options.cloud, "cloud")
        clouds = _tiles(named) if named.is_dir() else [named]
    else:
        clouds = (
            _tiles(folder / "lidar")
            or [folder / name for name in _ODM_CLOUDS if (folder / name).is_file()][:1]
            or _tiles(folder, own_cloud)
            or [path for path in (own_cloud, colmap.model_file(pose_folder, "points3D")) if path][:1]
        )
    if not clouds:
        raise InputError(
            f"{folder / (options.cloud or '')} has no LAS, LAZ, PLY, PCD or E57 cloud, there, in lidar/ or in "
            "odm_georeferencing/. Add one, or set task.prepare.cloud."
        )
    return clouds


def _tiles(folder: Path, other: Path | None = None) -> list[Path]:
    """A folder's clouds, less the labelled copies that inference writes. Mixed formats are no tiles of one cloud."""
    found = files_in(folder, CLOUD_SUFFIXES) if folder.is_dir() else []
    found = [path for path in found if path != other and not path.name.endswith((".cloud.laz", ".cloud.las"))]
    formats = {path.suffix.lower().replace(".laz", ".las") for path in found}
    if len(formats) > 1 or len({path.stem for path in found}) < len(found):
        raise InputError(f"{folder} holds {some([path.name for path in found])}. Choose with task.prepare.cloud.")
    return found


def _find_scores(folder: Path, options: PrepareOptions) -> Path:
    scores = folder / Path(options.scores or "scores").expanduser()
    if not scores.is_dir():
        raise InputError(
            f"{scores} is not a folder of score maps. Set task.prepare.scores to one, or task.prepare.segmenter to a "
            "trained segmentation run that scores the photos."
        )
    # Segmenting a folder of scenes gives one output folder that mirrors it.
    mirrors = (scores / folder.resolve().parent.name / folder.resolve().name, scores / folder.resolve().name)
    return next(filter(Path.is_dir, mirrors), scores)
