"""AGORA, BEDLAM, 3DPW, Human3.6M, COCO, MPII and CrowdPose, in the annotation files that SAT-HMR's authors publish."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from data.file_lists import find_files, fingerprint_files
from data.formats.images import IMAGE_SUFFIXES
from data.mesh.annotations import AnnotatedImages, Record
from data.mesh.body_files import Bodies
from data.mesh.pickles import read_arrays, to_array
from engines.errors import InputError
from models.mesh.body import BONES, SHAPES

AGORA_TEST = "agora_test"


def _rows(values: Any, count: int, width: int | None = None) -> np.ndarray:
    """(count, width), from an array or from a list with an array per person."""
    array = np.stack([to_array(row).ravel() for row in values]) if isinstance(values, list) else to_array(values)
    return array.reshape(count, width or -1)


def _shapes(values: Any, count: int) -> np.ndarray:
    """Some files append a child's blend weight, to some people only."""
    if isinstance(values, list):
        values = [to_array(row).ravel()[:SHAPES] for row in values]
    return _rows(values, count)[:, :SHAPES].reshape(count, SHAPES)


def _to_camera(world: Record, entry: Any, bodies: Bodies, chosen: Any = slice(None)) -> Record:
    """Apply the entry's `cam_rot` and `cam_trans`, which are shared or per person. A body turns about its joint 0."""
    camera: list[np.ndarray] = [
        to_array(entry["cam_rot"]).reshape(-1, 3, 3),
        to_array(entry["cam_trans"]).reshape(-1, 3),
    ]
    turns, shifts = (values if len(values) == 1 else values[chosen] for values in camera)
    genders = world.genders or ["neutral"] * len(world.poses)
    shapes = torch.tensor(world.shapes)[:, None]
    roots = np.stack([bodies[g].shaped_joints(shape)[0, 0].numpy() for g, shape in zip(genders, shapes, strict=True)])
    poses = world.poses.copy()
    poses[:, :3] = (Rotation.from_matrix(turns) * Rotation.from_rotvec(poses[:, :3])).as_rotvec()
    translations = (turns @ (roots + world.translations)[..., None])[..., 0] + shifts - roots
    return replace(world, poses=poses, translations=translations)


def _smpl_record(fields: Any, count: int, intrinsics: Any) -> Record:
    poses = np.hstack([_rows(fields["global_orient"], count, 3), _rows(fields["body_pose"], count, 3 * BONES - 3)])
    translations = _rows(fields["transl"], count, 3)
    return Record(poses, _shapes(fields["betas"], count), translations, to_array(intrinsics).reshape(3, 3))


def _agora(bodies: Bodies, _name: str, entry: Any) -> Record:
    valid = np.flatnonzero(to_array(entry["isValid"], bool))
    if not len(valid):
        return Record()
    keys = ("betas", "global_orient", "body_pose", "transl")
    world = _smpl_record(
        {key: [entry["smpl_gt"][person][key] for person in valid] for key in keys}, len(valid), entry["cam_intrinsics"]
    )
    kids = to_array(entry["kid"], bool).ravel()[valid] if "kid" in entry else None
    return _to_camera(replace(world, kids=kids), entry, bodies, valid)


def _bedlam(bodies: Bodies, name: str, entry: Any) -> Record:
    count, on_its_side = len(entry["shape"]), "closeup" in name
    if not count:
        return Record(turn_clockwise=on_its_side)
    poses, translations = _rows(entry["pose_world"], count, 3 * BONES), _rows(entry["trans_world"], count, 3)
    intrinsics = to_array(entry["cam_int"]).reshape(-1, 3, 3)
    world = Record(poses, _shapes(entry["shape"], count), translations, intrinsics, turn_clockwise=on_its_side)
    return _to_camera(world, entry, bodies)


def _motion_capture(bodies: Bodies, _name: str, entry: Any, gendered: bool) -> Record:
    count = to_array(entry["transl"]).size // 3
    if not count:
        return Record()
    world = _smpl_record(entry, count, entry["cam_intrinsics"])
    if gendered:
        stored = np.broadcast_to(np.ravel(entry["genders"] if "genders" in entry else entry["gender"]), count)
        initials = {"m": "male", "f": "female", "n": "neutral"}
        world = replace(
            world, genders=[initials.get(gender, gender) for gender in np.char.lower(stored.astype(str)).tolist()]
        )
    return _to_camera(world, entry, bodies)


def _fitted_to_2d(_bodies: Bodies, _name: str, people: Any) -> Record:
    count = len(people)
    if not count:
        return Record(has_3d=False)
    pose, shape, trans = ([person["smpl_param"][key] for person in people] for key in ("pose", "shape", "trans"))
    intrinsics = np.tile(np.eye(3), (count, 1, 1))
    intrinsics[:, [0, 1], [0, 1]] = _rows([person["cam_param"]["focal"] for person in people], count)
    intrinsics[:, :2, 2] = _rows([person["cam_param"]["princpt"] for person in people], count, 2)
    return Record(
        _rows(pose, count, 3 * BONES), _shapes(shape, count), _rows(trans, count, 3), intrinsics, has_3d=False
    )


@dataclass(frozen=True)
class Layout:
    """Paths below `task.root`."""

    annotations: str
    images: str
    read: Callable[[Bodies, str, Any], Record]
    all_labelled: bool = True

    def record(self, bodies: Bodies, name: str, entry: Any) -> Record:
        return replace(self.read(bodies, name, entry), all_labelled=self.all_labelled)


_3dpw, _h36m = partial(_motion_capture, gendered=True), partial(_motion_capture, gendered=False)
_AGORA_FILES = "agora/smpl_neutral_annots/annots_smpl"
LAYOUTS = {
    "agora_train": Layout(f"{_AGORA_FILES}_train_fit.npz", "agora/train", _agora),
    "agora_validation": Layout(f"{_AGORA_FILES}_validation.npz", "agora/validation", _agora),
    "bedlam_train_1fps": Layout("bedlam/bedlam_smpl_train_1fps.npz", "bedlam/train", _bedlam),
    "bedlam_train_6fps": Layout("bedlam/bedlam_smpl_train_6fps.npz", "bedlam/train", _bedlam),
    "bedlam_validation_6fps": Layout("bedlam/bedlam_smpl_validation_6fps.npz", "bedlam/validation", _bedlam),
    "3dpw_train": Layout("3dpw/annots_smpl_train_genders.npz", "3dpw", _3dpw, all_labelled=False),
    "3dpw_test": Layout("3dpw/annots_smpl_test_genders.npz", "3dpw", _3dpw, all_labelled=False),
    "h36m_train": Layout("h36m/annots_smpl_train_small.npz", "h36m", _h36m),
    "coco_train": Layout("coco/COCO_small_NA_SMPL.npz", "coco/train2017", _fitted_to_2d),
    "mpii_train": Layout("mpii/MPII_NA_SMPL.npz", "mpii/images", _fitted_to_2d, all_labelled=False),
    "crowdpose_train": Layout("crowdpose/CP_NA_SMPL_train.npz", "crowdpose/images", _fitted_to_2d, all_labelled=False),
}
PUBLIC_SETS = (*LAYOUTS, AGORA_TEST)


class UnlabelledImages(AnnotatedImages):
    def __init__(self, folder: Path, bodies: Bodies) -> None:
        names = [path.relative_to(folder).as_posix() for path in find_files(folder, IMAGE_SUFFIXES)]
        if not names:
            raise InputError(f"{folder} holds no images. Put AGORA's 1280×720 test images there.")
        super().__init__(folder, folder, dict.fromkeys(names, Record(all_labelled=False)), None, bodies)

    def fingerprint(self) -> str:
        return fingerprint_files(self.folder, (self.folder / name for name in self.names))


def open_public_set(name: str, root: Path, bodies: Bodies) -> AnnotatedImages:
    if name == AGORA_TEST:
        return UnlabelledImages(root / "agora/test", bodies)
    layout = LAYOUTS[name]
    path = root / layout.annotations
    if not path.is_file():
        raise InputError(
            f"{path} is missing; the set {name} needs it. Check task.root, or get the annotations through "
            "https://github.com/ChiSu001/SAT-HMR and the images from the dataset's own site."
        )
    entries = read_arrays(path).get("annots")
    if not isinstance(entries, dict):
        raise InputError(f"{path} has no `annots` entry that maps image names to records. Download it again.")
    return AnnotatedImages(path, root / layout.images, entries, partial(layout.record, bodies), bodies)
