"""Finding a scene's cloud, cameras, photos and score maps, and matching them to each other."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from data.file_lists import find_files, is_stray
from data.fusion import colmap
from data.fusion.cameras import Camera
from data.fusion.clouds import CLOUD_SUFFIXES
from data.fusion.metashape import read_calibration
from data.fusion.omega_phi_kappa import read_poses
from data.fusion.options import PrepareOptions
from data.image_files import IMAGE_SUFFIXES
from data.input_errors import InputError
from data.split_names import read_folder_splits, split_named

LAYOUT = "A scene is a folder with images/, a COLMAP model in sparse/ or poses in pose/, and a cloud."
_MODEL_FOLDERS = ("sparse/0", "sparse", "reconstruction", "colmap", ".")


class Photo(NamedTuple):
    camera: Camera
    path: Path
    scores: Path | None  # None when a segmenter scores it


@dataclass(frozen=True)
class Scene:
    folder: Path
    cloud: Path
    pose_files: list[Path]
    photos: list[Photo]  # by name
    unmatched: dict[str, list[str]]  # cause -> the names left out for it

    def files(self) -> list[Path]:
        return [self.cloud, *self.pose_files, *(path for photo in self.photos for path in photo[1:] if path)]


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
        return _listed_scenes(listing)
    scenes = find_scenes(root, options)
    if not scenes:
        raise InputError(f"{root} holds no scene. {LAYOUT}")
    groups = [default_split if root in (scene, scene.parent) else scene.parent.name for scene in scenes]
    return [(split_named(group) or group, scene) for group, scene in zip(groups, scenes, strict=True)]


def _listed_scenes(listing: Path) -> list[tuple[str, Path]]:
    scenes = [(split, listing.parent / name) for name, split in read_folder_splits(listing).items()]
    for _, folder in scenes:
        if not folder.is_dir():
            raise InputError(f"{listing} lists {folder}, which is not a folder. Add it, or take it off the list.")
    return scenes


def open_scene(folder: Path, options: PrepareOptions) -> Scene:
    """Reads the poses, but neither the cloud nor any photo."""
    cameras, pose_files = _read_cameras(folder, options)
    cloud = _find_cloud(folder, options, pose_files[0].parent)
    images = _part(folder, options.images or "images", "images")
    photos = _NameIndex(images, IMAGE_SUFFIXES)
    score_maps = None if options.segmenter else _NameIndex(_find_scores(folder, options), (".npy",))

    posed: dict[Path, Camera] = {}
    matched, unmatched = [], defaultdict(list)
    for camera in sorted(cameras, key=lambda camera: camera.name):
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
            f"No pose in {pose_files[0]} ({_some([camera.name for camera in cameras])}) is named like a photo in "
            f"{images} ({_some([path.name for path in photos.paths])}). Rename them, or set task.prepare.images."
        )
    if score_maps and not matched:
        raise InputError(
            f"No score map in {score_maps.folder} ({_some([path.name for path in score_maps.paths])}) is named like a "
            f"photo ({_some([path.name for path in posed])}). Name them <photo>.npy, or set task.prepare.scores."
        )
    return Scene(folder, cloud, pose_files, matched, {cause: names for cause, names in unmatched.items() if names})


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "") if names else "none found"


class _NameIndex:
    """Finds `a/B.JPG` as `b`, `a/b.jpg`, `b.npy` or `x/a/b.jpg.scores.npy`: by stem, then by the closest path."""

    def __init__(self, folder: Path, suffixes: Sequence[str]) -> None:
        self.folder = folder
        self.paths = find_files(folder, suffixes)
        self._by_stem = defaultdict(list)
        for path in self.paths:
            parts = self._parts(path.relative_to(folder).as_posix())
            self._by_stem[parts[0]].append((parts, path))

    @staticmethod
    def _parts(name: str) -> list[str]:
        """The stem, the photo's ending (maybe empty), then the folders from the nearest."""
        *folders, stem = unicodedata.normalize("NFC", name).lower().replace("\\", "/").split("/")
        stem = stem.removesuffix(".npy").removesuffix(".scores")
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


def _part(folder: Path, name: str, key: str) -> Path:
    path = folder / Path(name).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Set task.prepare.{key}, relative to the scene or absolute.")
    return path


def _only_file(folders: Sequence[Path], suffixes: tuple[str, ...], key: str) -> Path | None:
    """From the first of `folders` that has one."""
    for folder in filter(Path.is_dir, folders):
        found = sorted(p for p in folder.iterdir() if p.name.lower().endswith(suffixes) and not is_stray(p.name))
        if len(found) > 1:
            raise InputError(f"{folder} holds {_some([path.name for path in found])}. Choose with task.prepare.{key}.")
        if found:
            return found[0]
    return None


def _read_cameras(folder: Path, options: PrepareOptions) -> tuple[list[Camera], list[Path]]:
    if options.cameras:
        source: Path | None = _part(folder, options.cameras, "cameras")
    else:
        model = next((folder / name for name in _MODEL_FOLDERS if colmap.is_model(folder / name)), None)
        source = model or _only_file([folder / "pose", folder], (".txt", ".csv", ".tsv"), "cameras")
    if source is None:
        raise InputError(f"{folder} has no camera poses. {LAYOUT} Or set task.prepare.cameras.")
    if source.is_dir():
        files = [path for name in ("images", "cameras") if (path := colmap.model_file(source, name))]
        return [image.camera for image in colmap.read_images(source)], files
    if options.calibration:
        calibration: Path | None = _part(folder, options.calibration, "calibration")
    else:
        calibration = _only_file([source.parent], (".xml",), "calibration")
    if calibration is None:
        raise InputError(f"{source} needs a Metashape calibration XML beside it, or task.prepare.calibration.")
    return read_poses(source, read_calibration(calibration)), [source, calibration]


def _find_cloud(folder: Path, options: PrepareOptions, pose_folder: Path) -> Path:
    if options.cloud:
        return _part(folder, options.cloud, "cloud")
    cloud = _only_file([folder / "lidar", folder], CLOUD_SUFFIXES, "cloud") or colmap.model_file(
        pose_folder, "points3D"
    )
    if cloud is None:
        raise InputError(
            f"{folder} has no LAS, LAZ or PLY cloud, there or in lidar/. Add one, or set task.prepare.cloud."
        )
    return cloud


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
