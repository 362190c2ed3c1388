"""Large symmetric matrices such as HᵀH, stored as one triangle, and their Cholesky factors.

Everything here works in tiles, because threaded OpenBLAS crashes in `syrk` and `potrf` at
around 24,000 columns. Products go through NumPy, which releases the GIL; SciPy's BLAS does not.

A matrix stays on its device. An operand may be on any device, and the result returns to it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import numpy as np

from delm.maths.devices import HOST, Array, Device, Portable, cast, device_of, namespace
from delm.maths.workspace import product, slices

PANEL_ROWS = 1000  # a power of two would make the rows of a product collide in the cache
CHOLESKY_TILE = 4096
_FEW_ROWS = 32
# A GPU adds up a product's terms one after another, so its rounding grows with their number.
MOST_SUMMED_ROWS = 4096


def column_dots(A: Array, B: Array) -> Array:
    if isinstance(A, np.ndarray):
        return np.einsum("ij,ij->j", A, B)
    return namespace(A).sum(A * B, axis=0)


def row_dots(A: Array, B: Array) -> Array:
    return np.vecdot(A, B) if isinstance(A, np.ndarray) else namespace(A).sum(A * B, axis=1)


def dot(A: Array, B: Array) -> float:
    """Return the inner product of two arrays of equal shape, as if both were flat."""
    return float(np.vdot(A, B) if isinstance(A, np.ndarray) else namespace(A).sum(A * B))


def solving_bytes(size: int, by_eigenvectors: bool) -> int:
    """Return the extra bytes needed to solve a size × size system, by eigh or by Cholesky."""
    return 24 * size**2 if by_eigenvectors else 8 * size * (size + min(size, CHOLESKY_TILE))


class Symmetric(Portable):
    """A float64 symmetric matrix that stores only its upper triangle, in panels of rows."""

    is_whole = True  # False for a subclass whose tiles are spread over the workers

    def __init__(self, size: int, device: Device = HOST) -> None:
        self.size, self.device = size, device
        self.packed = device.zeros(self.nbytes(size) // 8)

    @staticmethod
    def nbytes(size: int) -> int:
        full_panels, rest = divmod(size, PANEL_ROWS)
        mean_width = size - PANEL_ROWS * (full_panels - 1) // 2
        return 8 * (full_panels * PANEL_ROWS * mean_width + rest * rest)

    def _panels(self) -> Iterator[tuple[slice, Array]]:
        offset = 0
        for rows in slices(self.size, PANEL_ROWS):
            height = rows.stop - rows.start
            end = offset + height * (self.size - rows.start)
            yield rows, self.device.xp.reshape(self.packed[offset:end], (height, -1))
            offset = end

    @classmethod
    def from_dense(cls, matrix: np.ndarray) -> Self:
        result = cls(len(matrix))
        for rows, panel in result._panels():
            panel[:] = matrix[rows, rows.start :]
        return result

    def add_product(self, H: Array, subtract: bool = False) -> None:
        """Add HᵀH to the matrix in place, multiplying in H's precision and summing in float64."""
        H = self.device.put(H)
        combine = "subtract" if subtract else "add"
        for terms in slices(H.shape[0], MOST_SUMMED_ROWS):
            for rows, panel in self._panels():
                left, height = H[terms, rows], panel.shape[0]
                if self.device != HOST:
                    parts = [(panel, H[terms, rows.start :])]
                elif len(left) < _FEW_ROWS:
                    parts = [(panel, H[terms, rows.start :].copy())]
                else:  # NumPy halves the work for a matrix times its own transpose
                    parts = [(panel[:, :height], left), (panel[:, height:], H[terms, rows.stop :])]
                for part, right in parts:
                    self.device.into(part, combine, part, product("sum", left.T, right))

    def __iadd__(self, other: Self) -> Self:
        self.packed += self.device.put(other.packed)
        return self

    def __isub__(self, other: Self) -> Self:
        self.packed -= self.device.put(other.packed)
        return self

    def __imul__(self, factor: float) -> Self:
        self.packed *= factor
        return self

    def __matmul__(self, V: Array) -> Array:
        origin = device_of(V)
        V = cast(self.device.put(V), self.packed.dtype)
        result = self.device.zeros(V.shape)
        for rows, panel in self._panels():
            result[rows, :] += panel @ V[rows.start :, :]
            if rows.stop < self.size:
                result[rows.stop :, :] += panel[:, panel.shape[0] :].T @ V[rows, :]
        return origin.put(result)

    def diagonal(self) -> np.ndarray:
        xp = self.device.xp
        return HOST.put(xp.concat([xp.linalg.diagonal(panel) for _, panel in self._panels()]))

    def factor(self, shift: float) -> "Cholesky":
        return Cholesky(self, shift)

    def eigh(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending eigenvalues, and the eigenvectors as columns, in NumPy."""
        return HOST.put(self.device.eigh(self.lower()))

    def lower(self, shift: float = 0) -> Array:
        """Return matrix + shift·I, dense in Fortran order. Only its lower triangle is valid."""
        panels = list(self._panels())  # before allocating, since a distributed matrix raises here
        xp = self.device.xp
        flat = xp.zeros(self.size**2, dtype=xp.float64, device=self.device.place)
        upper = xp.reshape(flat, (self.size, self.size))
        for rows, panel in panels:
            upper[rows, rows.start :] = panel
        flat[:: self.size + 1] += float(shift)
        return upper.T

    def dense(self) -> np.ndarray:
        matrix = self.device.empty((self.size, self.size), np.dtype(np.float64))
        for rows, panel in self._panels():
            matrix[rows.start :, rows] = panel.T
            matrix[rows, rows.start :] = panel
        return HOST.put(matrix)


class Cholesky:
    """The Cholesky factor R of `matrix` + `shift`·I = RRᵀ. Raises `LinAlgError` if none exists."""

    def __init__(self, matrix: Symmetric, shift: float) -> None:
        A, device = matrix.lower(shift), matrix.device
        for j in slices(matrix.size, CHOLESKY_TILE):
            done, rest = slice(0, j.start), slice(j.stop, matrix.size)
            if j.start:
                A[j, j] -= (A[j, done] @ A[j, done].T).T
            A[j, j] = corner = device.cholesky(A[j, j])
            if j.stop < matrix.size:
                if j.start:
                    A[rest, j] -= (A[j, done] @ A[rest, done].T).T
                A[rest, j] = device.solve_triangular(corner, A[rest, j].T).T
        self._factor, self._device = A, device

    def solve(self, B: Array) -> Array:
        return self._solved(self._device.solve_cholesky, B)

    def forward(self, B: Array) -> Array:
        """Return R⁻¹B, by forward substitution."""
        return self._solved(self._device.solve_triangular, B)

    def backward(self, B: Array) -> Array:
        """Return R⁻ᵀB, by back substitution."""
        return self._solved(partial(self._device.solve_triangular, transposed=True), B)

    def _solved(self, solve: Callable[[Array, Array], Array], B: Array) -> Array:
        return device_of(B).put(solve(self._factor, cast(self._device.put(B), self._factor.dtype)))
