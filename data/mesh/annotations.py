"""Datasets of annotated photos: one record per image, whatever file format it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from data.formats.images import read_rgb
from data.mesh.body_files import GENDERS, Bodies
from data.mesh.scenes import Scene, pose_people
from engines.errors import InputError
from engines.files import file_digest
from models.mesh.body import BONES, SHAPES


@dataclass
class Record:
    """One image's P people, in camera space."""

    poses: np.ndarray = field(default_factory=lambda: np.zeros((0, 3 * BONES)))
    shapes: np.ndarray = field(default_factory=lambda: np.zeros((0, SHAPES)))
    translations: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    intrinsics: np.ndarray = field(default_factory=lambda: np.eye(3))  # (3, 3) or (P, 3, 3)
    genders: list[str] | None = None
    kids: np.ndarray | None = None
    all_labelled: bool = True
    has_3d: bool = True
    turn_clockwise: bool = False  # the image is stored on its side

    def __post_init__(self) -> None:
        for name in ("poses", "shapes", "translations", "intrinsics"):
            if not np.isfinite(getattr(self, name)).all():
                raise ValueError(f"its {name} are not all finite numbers")
        if (self.intrinsics[..., [0, 1], [0, 1]] <= 0).any() or not np.allclose(self.intrinsics[..., 2, :], (0, 0, 1)):
            raise ValueError("its intrinsics are not of the form [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx, fy > 0")
        if unknown := set(self.genders or ()) - set(GENDERS):
            raise ValueError(f"the gender {min(unknown)!r} is not one of {', '.join(GENDERS)}")


class AnnotatedImages:
    """`entries` maps image paths below `folder` to records, or to what `to_record` converts on demand."""

    def __init__(
        self,
        source: Path,
        folder: Path,
        entries: Mapping[str, Any],
        to_record: Callable[[str, Any], Record] | None,
        bodies: Bodies,
        upright: bool = False,  # public sets are annotated on the stored pixels, whatever their EXIF orientation
    ) -> None:
        if not entries:
            raise InputError(f"{source} lists no images.")
        self.source, self.folder, self.entries, self.to_record = source, folder, entries, to_record
        self.bodies, self.upright = bodies, upright
        self.names = sorted(entries)
        if not (folder / self.names[0]).is_file():
            raise InputError(f"{source} lists {self.names[0]}, but {folder / self.names[0]} is missing. Put it there.")

    def __len__(self) -> int:
        return len(self.names)

    def sample_name(self, index: int) -> str:
        return self.names[index]

    def fingerprint(self) -> str:
        return file_digest(self.source)[:16]

    def files(self) -> list[Path]:
        return [self.folder / name for name in self.names]

    def __getitem__(self, index: int) -> Scene:
        name = self.names[index]
        try:
            record = self.to_record(name, self.entries[name]) if self.to_record else self.entries[name]
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{self.source}: the record of {name} is malformed: {cause}. Fix or remove it.") from error
        image = np.asarray(read_rgb(self.folder / name, self.upright))
        if record.turn_clockwise:
            image = np.ascontiguousarray(np.rot90(image, -1))
        people = pose_people(
            self.bodies,
            record.poses,
            record.shapes,
            record.translations,
            record.intrinsics,
            record.genders,
            record.kids,
        )
        return Scene(name, image, people, record.all_labelled, record.has_3d)
