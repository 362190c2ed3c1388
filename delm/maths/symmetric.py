"""Large symmetric matrices: packed sums of products, and their Cholesky factors.

Everything here works in tiles, because threaded OpenBLAS crashes in `syrk` and `potrf` at
around 24,000 columns. Products go through NumPy, which releases the GIL; SciPy's BLAS does not.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np
import scipy.linalg

from delm.maths.workspace import product

PANEL_ROWS = 1000  # a power of two would make the rows of a product collide in the cache
CHOLESKY_TILE = 4096
_FEW_ROWS = 32


def _tiles(size: int, step: int, start: int = 0) -> list[slice]:
    return [slice(i, min(i + step, size)) for i in range(start, size, step)]


def column_dots(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", A, B)


class Symmetric:
    """A float64 symmetric matrix, kept as the row panels of its upper triangle."""

    is_whole = True  # in this process

    def __init__(self, size: int) -> None:
        self.size = size
        # Not np.zeros: its pages would each fault twice, when first read and when first written.
        self.packed = np.full(self.nbytes(size) // 8, 0.0)

    @staticmethod
    def nbytes(size: int) -> int:
        full_panels, rest = divmod(size, PANEL_ROWS)
        mean_width = size - PANEL_ROWS * (full_panels - 1) // 2
        return 8 * (full_panels * PANEL_ROWS * mean_width + rest * rest)

    def _panels(self) -> Iterator[tuple[slice, np.ndarray]]:
        offset = 0
        for rows in _tiles(self.size, PANEL_ROWS):
            height = rows.stop - rows.start
            end = offset + height * (self.size - rows.start)
            yield rows, self.packed[offset:end].reshape(height, -1)
            offset = end

    @classmethod
    def from_dense(cls, matrix: np.ndarray) -> Self:
        result = cls(len(matrix))
        for rows, panel in result._panels():
            panel[:] = matrix[rows, rows.start :]
        return result

    def add_product(self, H: np.ndarray, subtract: bool = False) -> None:
        """Add HᵀH, multiplying in H's precision and summing in float64."""
        combine = np.subtract if subtract else np.add
        for rows, panel in self._panels():
            left = H[:, rows]
            if len(H) < _FEW_ROWS:
                parts = [(panel, H[:, rows.start :].copy())]
            else:  # NumPy halves the work for a matrix times its own transpose
                parts = [
                    (panel[:, : len(panel)], left),
                    (panel[:, len(panel) :], H[:, rows.stop :]),
                ]
            for part, right in parts:
                combine(part, product("sum", left.T, right), out=part)

    def __iadd__(self, other: Self) -> Self:
        self.packed += other.packed
        return self

    def __isub__(self, other: Self) -> Self:
        self.packed -= other.packed
        return self

    def __imul__(self, factor: float) -> Self:
        self.packed *= factor
        return self

    def __matmul__(self, V: np.ndarray) -> np.ndarray:
        result = np.zeros(V.shape)
        for rows, panel in self._panels():
            result[rows] += panel @ V[rows.start :]
            result[rows.stop :] += panel[:, len(panel) :].T @ V[rows]
        return result

    def diagonal(self) -> np.ndarray:
        return np.concatenate([panel.diagonal() for _, panel in self._panels()])

    def factor(self, shift: float) -> "Cholesky":
        return Cholesky(self, shift)

    def lower(self) -> np.ndarray:
        """A Fortran-ordered copy for LAPACK, in which only the lower triangle is complete."""
        panels = list(self._panels())  # first, since a tiled matrix refuses
        upper = np.zeros((self.size, self.size))
        for rows, panel in panels:
            upper[rows, rows.start :] = panel
        return upper.T

    def dense(self) -> np.ndarray:
        matrix = np.empty((self.size, self.size))
        for rows, panel in self._panels():
            matrix[rows.start :, rows] = panel.T
            matrix[rows, rows.start :] = panel
        return matrix


class Cholesky:
    """The factor of `matrix` + `shift`·I. Raises `LinAlgError` unless that is positive definite."""

    def __init__(self, matrix: Symmetric, shift: float) -> None:
        A = matrix.lower()
        A[np.diag_indices_from(A)] += shift
        for j in _tiles(len(A), CHOLESKY_TILE):
            done, below = slice(j.start), slice(j.stop, None)
            if j.start:
                A[j, j] -= (A[j, done] @ A[j, done].T).T
                A[below, j] -= (A[j, done] @ A[below, done].T).T
            A[j, j] = corner = scipy.linalg.cho_factor(
                A[j, j], lower=True, overwrite_a=True, check_finite=False
            )[0]
            if j.stop < len(A):
                A[below, j] = scipy.linalg.blas.dtrsm(
                    1.0, corner, A[below, j], side=1, lower=1, trans_a=1
                )
        self._factor = A

    def solve(self, B: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_solve((self._factor, True), B, check_finite=False)

    def forward(self, B: np.ndarray) -> np.ndarray:
        """R⁻¹B, where RRᵀ is the matrix."""
        return scipy.linalg.solve_triangular(self._factor, B, lower=True, check_finite=False)

    def backward(self, B: np.ndarray) -> np.ndarray:
        """R⁻ᵀB."""
        return scipy.linalg.solve_triangular(self._factor, B, "T", lower=True, check_finite=False)
