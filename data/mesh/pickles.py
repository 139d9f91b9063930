"""Reading the pickles that SMPL and the public annotations come in, without running code from them.

Only arrays and plain containers are rebuilt. Chumpy objects, SciPy sparse matrices and torch tensors are read into
inert stand-ins, which `to_array` turns into NumPy arrays.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy._core import multiarray, numeric

from engines.errors import InputError

MAX_DENSE_VALUES = 100_000_000


class _Chumpy:
    """Pickle fills its attributes; the values are in `x`."""

    x: Any


class _SparseRows:
    """SciPy's CSR layout."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray

    def dense(self) -> np.ndarray:
        shape = vars(self).get("_shape") or vars(self)["shape"]
        if shape[0] * shape[1] > MAX_DENSE_VALUES:
            raise ValueError(f"a sparse matrix of shape {shape} is too large")
        matrix = np.zeros(shape)
        lines = np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))
        np.add.at(matrix.T if isinstance(self, _SparseColumns) else matrix, (lines, self.indices), self.data)
        return matrix


class _SparseColumns(_SparseRows):
    """SciPy's CSC layout."""


def _new_stand_in(kind: type, *_: Any) -> Any:
    if kind not in (_Chumpy, _SparseRows, _SparseColumns):
        raise pickle.UnpicklingError(f"it asks for an instance of {kind!r}")
    return kind()


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0, np.int8)  # pickle then sets its shape, type and values


def _load_storage(blob: bytes) -> Any:
    """Torch's own `_load_from_bytes` would unpickle `blob` without restriction."""
    return torch.load(io.BytesIO(blob), map_location="cpu", weights_only=True)


def _rebuild_tensor(storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> np.ndarray:
    flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
    return flat.as_strided(size, stride, offset).numpy()


def _encode(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")  # how protocol 2 stores bytes


_ALLOWED: dict[str, Any] = {
    "numpy.ndarray": None,  # only ever an argument of `_reconstruct`; calling it could forge object pointers
    "numpy.dtype": np.dtype,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray.scalar": vars(multiarray)["scalar"],
    "numpy._core.numeric._frombuffer": vars(numeric)["_frombuffer"],
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch.storage._load_from_bytes": _load_storage,
    "collections.OrderedDict": OrderedDict,
    "copyreg._reconstructor": _new_stand_in,
    "_codecs.encode": _encode,
    "chumpy.ch.Ch": _Chumpy,
    **{f"builtins.{kind.__name__}": kind for kind in (object, set, frozenset, bytes)},
}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_SPARSE = {"csr": _SparseRows, "csc": _SparseColumns}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("scipy.sparse") and name[:3] in _SPARSE:
            return _SPARSE[name[:3]]
        current = f"{_OLD_MODULES.get(module, module).replace('numpy.core', 'numpy._core')}.{name}"
        if current not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only arrays and plain values are loaded")
        return _ALLOWED[current]


def _unpickle(file: IO[bytes]) -> Any:
    return _Unpickler(file, encoding="latin1").load()  # SMPL's files were written by Python 2


def _read_npy(file: IO[bytes]) -> Any:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        objects = _unpickle(file)
        return objects if shape else objects.item()
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def read_arrays(path: Path) -> Any:
    """What a `.npy` or `.pkl` file holds, or a dict of an `.npz` file's entries."""
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                return {name.removesuffix(".npy"): _read_npy(archive.open(name)) for name in archive.namelist()}
        with path.open("rb") as file:
            return _read_npy(file) if path.suffix.lower() == ".npy" else _unpickle(file)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path} cannot be read: {error}. Download it again, or save its values as plain NumPy arrays."
        ) from error


def to_array(value: Any, dtype: Any = np.float32) -> np.ndarray:
    """Numbers from anything that `read_arrays` returns."""
    if isinstance(value, _Chumpy):
        value = value.x
    return np.asarray(value.dense() if isinstance(value, _SparseRows) else value, dtype)
