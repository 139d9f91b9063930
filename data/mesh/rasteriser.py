"""A z-buffer in NumPy, for synthetic scenes, scale maps and pictures. Needs no OpenGL."""

import numpy as np

from models.mesh.camera import NEAREST_DEPTH

FRAGMENTS_PER_PASS = 4_000_000  # bounds memory when meshes cover a large image many times over


def _runs(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every integer of every run `start .. start + length - 1`, and the run that it belongs to."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return np.arange(len(owners)) + (starts - lengths.cumsum() + lengths)[owners], owners


def _centres_between(low: np.ndarray, high: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The first pixel whose centre is in [low, high), and how many are."""
    first, stop = (np.ceil(edge - 0.5).clip(0, size).astype(np.intp) for edge in (low, high))
    return first, np.maximum(stop - first, 0)


def rasterise(pixels: np.ndarray, depths: np.ndarray, faces: np.ndarray, height: int, width: int) -> np.ndarray:
    """(height, width): the nearest face at each pixel's centre, as `mesh * len(faces) + face`, or -1.

    `pixels` (M, V, 2) and `depths` (M, V) are the vertices of M meshes. Faces that point away from the camera, or
    reach behind it, are left out.
    """
    corners = (faces.T[:, None] + pixels.shape[1] * np.arange(len(pixels))[:, None]).reshape(3, -1)
    x, y = (pixels[..., axis].ravel().take(corners) for axis in (0, 1))  # (3, faces)
    area = (x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])  # twice the area; negative when facing us
    top, row_counts = _centres_between(y.min(0), y.max(0), height)
    column_counts = _centres_between(x.min(0), x.max(0), width)[1]
    candidates = np.flatnonzero((area < -1e-9) & (row_counts > 0) & (column_counts > 0))
    candidates = candidates[depths.ravel().take(corners[:, candidates]).min(0) > NEAREST_DEPTH]

    # A positive float32 orders like its bits, so one integer maximum finds the nearest fragment and keeps its face.
    buffer = np.zeros(height * width, np.int64)
    load = (row_counts * column_counts)[candidates].cumsum() // FRAGMENTS_PER_PASS
    for drawn in np.split(candidates, np.flatnonzero(np.diff(load)) + 1):
        rows, owners = _runs(top[drawn], row_counts[drawn])
        face = drawn[owners]
        xs, ys = x.take(face, 1), y.take(face, 1) - (rows + 0.5).astype(np.float32)
        # Along a row, corner i's barycentric weight is slopes[i] * x + offsets[i]; a pixel is inside if all are >= 0.
        after, before = [1, 2, 0], [2, 0, 1]
        slopes, offsets = ys[after] - ys[before], xs[after] * ys[before] - xs[before] * ys[after]
        crossings = -offsets / np.where(slopes == 0, 1, slopes)
        left, right = np.where(slopes < 0, crossings, -np.inf).max(0), np.where(slopes > 0, crossings, np.inf).min(0)
        columns, spans = _runs(*_centres_between(left, right, width))
        nearness = 1 / (depths.ravel().take(corners.take(face, 1)).astype(np.float64) * area[face])
        along = (slopes * nearness).sum(0)[spans] * (columns + 0.5) + (offsets * nearness).sum(0)[spans]
        keys = along.astype(np.float32).view(np.int32).astype(np.int64) << 32 | face[spans] + 1
        np.maximum.at(buffer, rows[spans] * width + columns, keys)
    return ((buffer & 0xFFFFFFFF) - 1).reshape(height, width)


def face_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Unit normals (F, 3) of one mesh."""
    first, second, third = vertices.take(faces.T, 0)
    normals = np.cross(second - first, third - first)
    return normals / np.sqrt(np.einsum("fi,fi->f", normals, normals)[:, None] + 1e-30)


def vertex_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Unit normals (V, 3) of one mesh: the mean of each vertex's faces'."""
    sums = np.zeros_like(vertices)
    np.add.at(sums, faces, face_normals(vertices, faces)[:, None])
    return sums / np.sqrt((sums**2).sum(1, keepdims=True) + 1e-30)


def _blended(
    values: np.ndarray, pixels: np.ndarray, faces: np.ndarray, drawn: np.ndarray, at: np.ndarray
) -> np.ndarray:
    """(N,): the vertices' `values` (M, V), interpolated at the points `at` (N, 2) of the faces `drawn`."""
    corners = (faces + pixels.shape[1] * np.arange(len(pixels))[:, None, None]).reshape(-1, 3)
    planes = np.concatenate([pixels, values[..., None]], -1).reshape(-1, 3).astype(np.float64).take(corners, 0)
    normals = np.cross(planes[:, 1] - planes[:, 0], planes[:, 2] - planes[:, 0])
    slopes = -normals[:, :2] / np.where(normals[:, 2:] == 0, 1, normals[:, 2:])
    offsets = planes[:, 0, 2] - (slopes * planes[:, 0, :2]).sum(1)
    return np.einsum("ni,ni->n", slopes.take(drawn, 0), at) + offsets.take(drawn)


def paint(
    image: np.ndarray,
    vertices: np.ndarray,
    intrinsics: np.ndarray,
    faces: np.ndarray,
    colours: np.ndarray,
    light: tuple[float, float, float] = (0.0, -0.45, -0.9),
    ambient: float = 0.4,
    flat: bool = False,
) -> np.ndarray:
    """A copy of `image` with meshes (M, V, 3) on it, shaded smoothly (Gouraud, 1971) or `flat`.

    `light` points at the lamp. `intrinsics` are (3, 3) or (M, 3, 3), and `colours` (0..255) are (M, 1, 3) or (M, F, 3).
    """
    pixels = (vertices @ intrinsics.mT)[..., :2] / np.maximum(vertices[..., 2:], NEAREST_DEPTH)
    nearest = rasterise(pixels, vertices[..., 2], faces, *image.shape[:2]).ravel()
    covered = np.flatnonzero(nearest >= 0)
    mesh, face = np.divmod(nearest[covered], len(faces))
    if flat:
        normals = face_normals(vertices.reshape(-1, 3), faces.take(face, 0) + vertices.shape[1] * mesh[:, None])
        facing = normals @ np.array(light, np.float32)
    else:
        lamp = np.array([vertex_normals(one, faces) @ light for one in vertices]).reshape(vertices.shape[:2])
        centres = np.stack(np.divmod(covered, image.shape[1])[::-1], 1) + 0.5
        facing = _blended(lamp, pixels, faces, nearest[covered], centres)
    shade = ambient + (1 - ambient) * facing.clip(0, 1)
    painted = image.copy()
    lit = np.broadcast_to(colours, (len(vertices), len(faces), 3))[mesh, face] * shade[:, None]
    painted.reshape(-1, 3)[covered] = lit.clip(0, 255)
    return painted
