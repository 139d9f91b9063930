"""Rotations as six numbers, in which a network can learn them without jumps."""

import roma
from torch import Tensor


def six_to_matrix(six: Tensor) -> Tensor:
    """Gram–Schmidt on the columns of a row-major 3×2 matrix (Zhou et al., CVPR 2019)."""
    return roma.special_gramschmidt(six.unflatten(-1, (3, 2)), epsilon=1e-12)


def matrix_to_six(matrices: Tensor) -> Tensor:
    return matrices[..., :2].flatten(-2)
