"""Finding a scene's poses and lenses, in whichever program's format they are."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from data.formats.text import read_json
from data.fusion import colmap, metashape, nerfstudio, opensfm
from data.fusion.cameras import Lens
from data.fusion.georeference import Poses
from data.fusion.omega_phi_kappa import read_pose_table
from data.fusion.options import PrepareOptions
from data.fusion.scene_parts import LAYOUT, files_in, named_part, only_file, some
from engines.errors import InputError

_MODEL_FOLDERS = ("sparse/0", "sparse", "reconstruction", "colmap", ".")
_RECONSTRUCTIONS = ("opensfm/reconstruction.json", "reconstruction.json", "transforms.json")
_TABLES = (".txt", ".csv", ".tsv")


def read_scene_poses(folder: Path, options: PrepareOptions) -> tuple[Poses, list[Path], list[str]]:
    """The poses, the files that they came from, and warnings."""
    source = named_part(folder, options.cameras, "cameras") if options.cameras else _find_source(folder)
    if source.is_dir():
        files = [path for name in ("images", "cameras") if (path := colmap.model_file(source, name))]
        return Poses(list(colmap.read_cameras(source))), files, []
    if source.suffix.lower() == ".json":
        stated = read_json(source)
        parse = nerfstudio.parse_transforms if isinstance(stated, dict) else opensfm.parse_reconstruction
        return parse(source, stated), [source], []
    if source.suffix.lower() == ".xml":
        return metashape.read_cameras(source), [source], []
    files = _calibration_files(folder, source, options)
    lenses, named = _lenses(files), set()

    def lens_of(name: str) -> Lens:
        named.add(name)
        if len(lenses) == 1:
            return next(iter(lenses.values()))()
        matches = [read for key, read in lenses.items() if _plain(key) == _plain(name)]
        if len(matches) != 1:
            which = f"none or several are named like its camera '{name}'" if name else "it has no `camera` column"
            raise InputError(
                f"{source} has the calibrations {some(list(lenses))}, but {which}. Name each calibration after its "
                "camera in that column, or choose one for all photos with task.prepare.calibration."
            )
        return matches[0]()

    cameras, warnings = read_pose_table(source, lens_of)
    shared = (
        f"{source.name} names {len(named)} cameras ({some(sorted(named))}), and all get the one lens in "
        f"{files[0].name}. If their lenses differ, save each as <camera>.xml beside the table."
    )
    return Poses(cameras), [source, *files], warnings + [shared] * (len(lenses) == 1 < len(named))


def _find_source(folder: Path) -> Path:
    places = [folder / "pose", folder]
    source = (
        next((folder / name for name in _MODEL_FOLDERS if colmap.is_model(folder / name)), None)
        or only_file(places[:1], _TABLES, "cameras")
        or next((folder / name for name in _RECONSTRUCTIONS if (folder / name).is_file()), None)
        or only_file(places, (".xml",), "cameras", metashape.has_poses)
        or only_file(places[1:], _TABLES, "cameras")
        or only_file(places, (".xml",), "cameras", metashape.is_camera_export)  # which says why it cannot be used
    )
    if source is None:
        raise InputError(f"{folder} has no camera poses. {LAYOUT} Or set task.prepare.cameras.")
    return source


def _calibration_files(folder: Path, table: Path, options: PrepareOptions) -> list[Path]:
    place = named_part(folder, options.calibration, "calibration") if options.calibration else table.parent
    files = [place] if place.is_file() else files_in(place, (".xml",)) or files_in(place, ("cameras.json",))
    if not files:
        raise InputError(
            f"{table} needs a Metashape calibration XML or a cameras.json beside it, or task.prepare.calibration."
        )
    return files


def _lenses(files: Sequence[Path]) -> Mapping[str, Callable[[], Lens]]:
    """Camera name -> what reads its lens, so that a file which no photo uses cannot fail the scene."""
    lenses: dict[str, Callable[[], Lens]] = {}
    for path in files:
        if path.suffix.lower() == ".json":
            found = opensfm.read_lenses(path)
            lenses |= {name: partial(found.__getitem__, name) for name in found}
        elif metashape.is_camera_export(path):
            lenses |= metashape.sensor_lenses(path)
        else:
            lenses[path.stem] = cache(partial(metashape.read_calibration, path))
    return lenses


def _plain(name: str) -> str:
    """OpenDroneMap's `cameras.json` leaves off the `v2 ` that OpenSfM puts before a name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold().removeprefix("v2 ").removesuffix(".xml"))
