"""A symmetric matrix too large for one process, and its Cholesky factor, spread over workers.

Here a *tile* is a square block of the matrix. Each is a `Call`, so a lost tile is recomputed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from math import isqrt
from typing import NoReturn, Self

import numpy as np
import scipy.linalg

from delm.data.spans import Value
from delm.engine.calls import Call, Deferred
from delm.engine.passes import Engine
from delm.engine.plan import even_size, require_memory
from delm.engine.progress import progress_bar
from delm.engine.tasks import identity
from delm.maths.symmetric import CHOLESKY_TILE, Cholesky, Symmetric

Place = tuple[int, int]
Tiles = dict[Place, Call]

# The working memory of a thread, in tiles: a task's inputs and result, and tiles in transit.
_TILES_PER_THREAD = 18
_MAX_SAVED_BYTES = 2**29


class Tiling:
    """A split of a symmetric matrix's upper triangle into square tiles, shared among the workers.

    Attributes
    ----------
    bands, owners
        The range of indices in each row of tiles, and the worker that holds each tile.
    waves
        For each pass over the data, the groups of tiles that are summed in it, one per thread. A
        group is as large and square as memory allows, since it computes its columns of H only once.
    """

    def __init__(self, engine: Engine, size: int) -> None:
        room = min(process.memory // process.threads for process in engine.processes)
        count = -(-size // max(1, min(CHOLESKY_TILE, isqrt(room // (8 * _TILES_PER_THREAD)))))
        self.bands = [
            slice(*ends) for ends in pairwise(size * i // count for i in range(count + 1))
        ]
        n_workers = len(engine.processes)
        n_tiles = count * (count + 1) // 2
        require_memory(
            2 * n_tiles * 8 * (size // count) ** 2,
            n_workers * min(process.memory for process in engine.processes),
            f"The direct solve for {size:,} hidden units, spread over {n_workers} workers,",
            "Use fewer units, or more workers.",
        )
        tile_bytes = 8 * self.bands[-1].stop ** 2 // count**2
        n_threads = min(p.threads for p in engine.processes)
        each = -(-n_tiles // n_workers)
        # A group's accumulator is in memory three times, beside its worker's finished tiles.
        most = (room - each * tile_bytes // n_threads) // (4 * tile_bytes)
        if engine.journal.is_kept:  # the driver fetches a whole group to checkpoint it
            most = min(most, _MAX_SAVED_BYTES // tile_bytes)
        group = even_size(each, max(1, min(most, -(-each // n_threads))))
        pairs = [(i, j) for j in range(count) for i in range(j + 1)]
        pairs.sort(key=lambda pair: (pair[1] // isqrt(group), *pair))
        self.owners = {pair: rank * n_workers // n_tiles for rank, pair in enumerate(pairs)}
        self.waves: list[list[list[Place]]] = [[] for _ in range(0, each, group * n_threads)]
        for worker in range(n_workers):
            own = [pair for pair in pairs if self.owners[pair] == worker]
            for k, start in enumerate(range(0, len(own), group)):
                self.waves[k // n_threads].append(own[start : start + group])


class TiledSymmetric(Symmetric):
    """A symmetric matrix held in tiles on the workers. Updates are deferred until it is read."""

    is_whole = False

    def __init__(self, engine: Engine, bands: list[slice], tiles: Tiles) -> None:
        self.size, self.engine, self.bands = bands[-1].stop, engine, bands
        self._tiles, self._superseded = tiles, list[Call]()

    @property
    def packed(self) -> NoReturn:
        raise MemoryError(
            f"This fit needs its whole {self.size:,} × {self.size:,} matrix in one process, where "
            "it does not fit. Set a larger alpha, or use fewer units."
        )

    def tiles(self) -> Tiles:
        if pending := [tile for tile in self._tiles.values() if tile.kept is None]:
            self.engine.executor.keep(pending)
        while self._superseded:
            self._superseded.pop().kept = None
        return self._tiles

    def _change(self, function: Callable, operands: Mapping[Place, Sequence[Value | Call]]) -> Self:
        self._superseded += self._tiles.values()
        self._tiles = {
            place: Call(function, [tile, *operands[place]], "tile", tile.lane)
            for place, tile in self._tiles.items()
        }
        return self

    def add_product(self, H: np.ndarray, subtract: bool = False) -> None:
        parts = [Value(H[:, band]) for band in self.bands]
        operands = {(i, j): [parts[i], parts[j]] for i, j in self._tiles}
        self._change(_minus_product if subtract else _plus_product, operands)

    def __iadd__(self, other: Self) -> Self:
        self._superseded += other._tiles.values()
        return self._change(np.add, {place: [tile] for place, tile in other._tiles.items()})

    def __imul__(self, factor: float) -> Self:
        return self._change(np.multiply, {place: [Value(factor)] for place in self._tiles})

    def __matmul__(self, V: np.ndarray) -> np.ndarray:
        parts, terms = [Value(V[band]) for band in self.bands], {}
        for (i, j), tile in self.tiles().items():
            terms[i, j] = Call(np.matmul, [tile, parts[j]], "product", tile.lane)
            terms[j, i] = Call(_transposed_product, [tile, parts[i]], "product", tile.lane)
        result = np.zeros(V.shape)
        for (i, _), term in zip(terms, self.engine.executor.run(list(terms.values())), strict=True):
            result[self.bands[i]] += term
        return result

    def diagonal(self) -> np.ndarray:
        corners = [tile for (i, j), tile in self.tiles().items() if i == j]
        calls = [Call(_diagonal, [tile], "diagonal", tile.lane) for tile in corners]
        return np.concatenate(self.engine.executor.run(calls))

    def factor(self, shift: float) -> Cholesky:
        return TiledCholesky(self, shift)


class TiledCholesky(Cholesky):
    """The upper Cholesky factor of a tiled matrix, built row by row to bound workers' memory."""

    def __init__(self, matrix: TiledSymmetric, shift: float) -> None:
        self._engine, self._bands = engine, bands = matrix.engine, matrix.bands
        self._tiles: Tiles = {}
        A, R = matrix.tiles(), self._tiles
        with (
            engine.journal.part() as name,
            progress_bar(engine.verbose, "Factorising", matrix.size, "units") as bar,
        ):
            for k, band in enumerate(bands):
                entries = {j: f"{name}.{k}-{j}" for j in range(k, len(bands))}
                is_saved = engine.journal.load(f"{name}.{k}") == shift
                if is_saved:
                    for j, entry in entries.items():
                        saved = Deferred(partial(engine.journal.load, entry))
                        R[k, j] = Call(identity, [saved], "restore", A[k, j].lane)
                else:
                    self._add_row(A, k, shift)
                engine.executor.keep([R[k, j] for j in entries])
                if not engine.executor.run([Call(_is_factor, [R[k, k]], "check", R[k, k].lane)])[0]:
                    raise np.linalg.LinAlgError("The matrix is not positive definite.")
                if engine.journal.is_kept and not is_saved:
                    for j, entry in entries.items():
                        engine.journal.save(entry, engine.fetch(R[k, j]))
                    engine.journal.save(f"{name}.{k}", shift)
                bar.update(band.stop - band.start)

    def _add_row(self, A: Tiles, k: int, shift: float) -> None:
        R = self._tiles
        for j in range(k, len(self._bands)):
            rest, lane = A[k, j], A[k, j].lane
            for i in range(k):
                rest = Call(_minus_product, [rest, R[i, k], R[i, j]], "update", lane)
            if j == k:
                R[k, k] = Call(partial(_factor, shift), [rest], "factor", lane)
            else:
                R[k, j] = Call(_forward, [R[k, k], rest], "divide", lane)

    def solve(self, B: np.ndarray) -> np.ndarray:
        return self.backward(self.forward(B))

    def forward(self, B: np.ndarray) -> np.ndarray:
        return self._substitute(B, range(len(self._bands)), _minus_product, _forward)

    def backward(self, B: np.ndarray) -> np.ndarray:
        return self._substitute(
            B, range(len(self._bands))[::-1], _minus_untransposed_product, _backward
        )

    def _substitute(
        self, B: np.ndarray, order: range, subtract: Callable, divide: Callable
    ) -> np.ndarray:
        """Solve a triangular system by blocks, sending pieces of B to the tiles' workers."""
        solved: dict[int, Call] = {}
        for k in order:
            rest: Value | Call = Value(np.ascontiguousarray(B[self._bands[k]]))
            for i, piece in solved.items():
                tile = self._tiles[min(i, k), max(i, k)]
                rest = Call(subtract, [rest, tile, piece], "substitute", tile.lane)
            solved[k] = Call(divide, [self._tiles[k, k], rest], "divide", self._tiles[k, k].lane)
        return np.concatenate(self._engine.executor.run([solved[k] for k in sorted(solved)]))


def _transposed_product(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return A.T @ B


def _plus_product(C: np.ndarray, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    product = A.T @ B
    return np.add(C, product, out=product)


def _minus_product(C: np.ndarray, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    product = A.T @ B
    return np.subtract(C, product, out=product)


def _minus_untransposed_product(C: np.ndarray, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return _minus_product(C, A.T, B)


def _diagonal(tile: np.ndarray) -> np.ndarray:
    return tile.diagonal().copy()


def _factor(shift: float, tile: np.ndarray) -> np.ndarray:
    """Return the upper Cholesky factor of tile + shift·I, or NaNs if it is not positive definite.

    An exception would fill the workers' logs, although the caller can recover.
    """
    shifted = tile.copy()
    shifted[np.diag_indices_from(shifted)] += shift
    lower, failed = scipy.linalg.lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
    return np.full_like(tile, np.nan) if failed else lower.T


def _is_factor(tile: np.ndarray) -> bool:
    return bool(np.isfinite(tile.diagonal()).all())


def _forward(R: np.ndarray, B: np.ndarray) -> np.ndarray:
    return scipy.linalg.solve_triangular(R, B, "T", check_finite=False)


def _backward(R: np.ndarray, B: np.ndarray) -> np.ndarray:
    return scipy.linalg.solve_triangular(R, B, check_finite=False)
