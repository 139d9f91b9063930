"""Loading bodies: the open one that ships with Stepkeel, or the user's own SMPL files."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data.mesh.pickles import read_arrays, to_array
from engines.errors import InputError
from models.mesh.body import BONES, PARENTS, SHAPES, Body

ANNY_FILE = Path(__file__).with_name("anny_body.npz")
SMPL_LANDMARKS = (
    *(332, 6260, 2800, 4071, 583, 3216, 3226, 3387, 6617, 6624, 6787),
    *(2746, 2319, 2445, 2556, 2673, 6191, 5782, 5905, 6016, 6133),
)
SMPL_VERTICES = 6890
GENDERS = ("neutral", "male", "female")

_SMPL_SOURCE = (
    "Register at https://smpl.is.tue.mpg.de (the licence is non-commercial), download SMPL for Python, and rename its "
    "three models to SMPL_NEUTRAL.pkl, SMPL_MALE.pkl and SMPL_FEMALE.pkl."
)
_EXTRAS_SOURCE = "It is among the SMPL data linked from https://github.com/ChiSu001/SAT-HMR."


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {
        name: torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else torch.long).contiguous()
        for name, array in arrays.items()
    }


def read_anny() -> Body:
    with np.load(ANNY_FILE) as arrays:
        return Body(**_tensors(dict(arrays)))


def read_smpl(path: Path) -> Body:
    """From the original chumpy-era `.pkl`, a cleaned one, or an `.npz` with the same keys."""
    stored = read_arrays(path)
    try:
        regressor = to_array(stored["J_regressor"]).reshape(BONES, SMPL_VERTICES)
        template = to_array(stored["v_template"]).reshape(SMPL_VERTICES, 3)
        shape_directions = to_array(stored["shapedirs"])[..., :SHAPES].reshape(SMPL_VERTICES, 3, SHAPES)
        pose_directions = to_array(stored["posedirs"]).reshape(SMPL_VERTICES, 3, 9 * (BONES - 1))
        weights = to_array(stored["weights"]).reshape(SMPL_VERTICES, BONES)
        faces = to_array(stored["f"], np.int64).reshape(-1, 3)
        if tuple(to_array(stored["kintree_table"], np.int64)[0, 1:]) != PARENTS[1:]:
            raise ValueError("its skeleton differs")
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not an SMPL model with {SMPL_VERTICES} vertices and {BONES} joints ({cause}). "
            f"SMPL-H and SMPL-X do not fit. {_SMPL_SOURCE}"
        ) from error
    arrays = {
        "template": template,
        "shape_directions": shape_directions.transpose(2, 0, 1),
        "pose_directions": pose_directions.transpose(2, 0, 1),
        "rest_joints": regressor @ template,
        "joint_directions": regressor @ shape_directions.transpose(2, 0, 1),
        "weights": weights,
        "faces": faces,
        "landmarks": np.array(SMPL_LANDMARKS),
    }
    return Body(**_tensors(arrays))


class Bodies:
    """One family of bodies on the CPU, each read on first use. `smpl_dir` is unset for the open body."""

    def __init__(self, smpl_dir: Path | None = None) -> None:
        self.smpl_dir = smpl_dir
        self._loaded: dict[str, Body] = {}

    def __getitem__(self, gender: str) -> Body:
        if gender not in self._loaded:
            names = (f"SMPL_{gender.upper()}.pkl", f"SMPL_{gender.upper()}.npz")
            self._loaded[gender] = read_anny() if self.smpl_dir is None else read_smpl(self._find(names, _SMPL_SOURCE))
        return self._loaded[gender]

    def mean_parameters(self) -> tuple[Tensor, Tensor]:
        """SMPL's mean pose (144,) and shape (10,)."""
        name = "smpl_mean_params.npz"
        return self._extra(name, (6 * BONES,), "pose"), self._extra(name, (SHAPES,), "shape")

    @cached_property
    def h36m_regressor(self) -> Tensor:
        return self._extra("J_regressor_h36m_correct.npy", (17, SMPL_VERTICES))

    @cached_property
    def body_vertices(self) -> Tensor:
        """The indices that AGORA's vertex error covers."""
        return self._extra("body_verts_smpl.npy", (-1,)).long()

    def _extra(self, name: str, shape: tuple[int, ...], key: str | None = None) -> Tensor:
        path = self._find((name,), _EXTRAS_SOURCE)
        stored = read_arrays(path)
        try:
            return torch.tensor(to_array(stored if key is None else stored[key]).reshape(shape))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} should hold {key or 'an array'} of shape {shape}. {_EXTRAS_SOURCE}") from error

    def _find(self, names: tuple[str, ...], source: str) -> Path:
        if self.smpl_dir is None:
            raise InputError(f"{names[0]} belongs to SMPL: set task.body=smpl and task.smpl_dir=FOLDER.")
        for folder in (self.smpl_dir / "smpl", self.smpl_dir):
            for name in names:
                if (folder / name).is_file():
                    return folder / name
        raise InputError(f"{names[0]} is not in {self.smpl_dir.absolute()} (task.smpl_dir) or its smpl/. {source}")
