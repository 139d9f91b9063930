"""The recipe's three forms of a rotation: matrices, axis-angle vectors and six-number codes. roma does the work."""

import roma
from torch import Tensor


def six_to_matrix(six: Tensor) -> Tensor:
    """Gram–Schmidt on the columns of a row-major 3×2 matrix (Zhou et al., CVPR 2019)."""
    return roma.special_gramschmidt(six.unflatten(-1, (3, 2)), epsilon=1e-12)


def matrix_to_six(matrices: Tensor) -> Tensor:
    return matrices[..., :2].flatten(-2)


def axis_angle_to_matrix(vectors: Tensor) -> Tensor:
    return roma.rotvec_to_rotmat(vectors)


def matrix_to_axis_angle(matrices: Tensor) -> Tensor:
    """The angle is at most π."""
    return roma.rotmat_to_rotvec(matrices)
