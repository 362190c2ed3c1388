"""The time of a minibatch step on a table, beside that of its own matrix products, on one thread.

    python benchmarks/step_floor.py

It also times a process's first steps, with Numba's cache as it is. To see them cold, point
NUMBA_CACHE_DIR at an empty folder. Last, it runs two networks on one thread and on two.
"""

import timeit
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from common import machine, seconds
from threadpoolctl import threadpool_limits

from delm.data.dataset import Block
from delm.fitting.targets import RealTargets
from delm.layers import Bins, Lookup
from delm.losses import SquaredError
from delm.training.optimisers import Annealed, ColumnShrinkage, first_state
from delm.training.perceptron import Perceptron, dense_stack, flat
from delm.training.steps import Steps

N_COLUMNS, N_KNOTS, N_STEPS, FLOAT32 = 16, 33, 200, np.dtype("f4")
SHAPES = [(256, (32, 64)), (512, (64, 64, 64)), (512, (128, 128)), (1024, (256, 256, 256))]


def stepping(n_rows, widths):
    rng, columns = np.random.default_rng(0), tuple(range(N_COLUMNS))
    knots = np.tile(np.linspace(-2, 2, N_KNOTS, dtype="f4"), N_COLUMNS)
    bins = Bins(knots, N_COLUMNS, columns, (N_KNOTS,) * N_COLUMNS)
    X = bins(rng.standard_normal((N_STEPS * n_rows, N_COLUMNS)))
    first, *upper = dense_stack(rng, (N_COLUMNS, *widths, 1), "relu", 1, FLOAT32)
    rises = np.zeros((len(knots), widths[0]), "f4")
    lookup = Lookup(first.weights, first.bias, "relu", rises, 0 * knots, 0.2, bins.counts)
    network = Perceptron((lookup, *upper), SquaredError())
    shrinkage = ColumnShrinkage(lookup, np.ones(N_COLUMNS), columns, 1)
    middles = zip(network.places[1:], pairwise(widths), strict=False)
    matrices = tuple((place.start, *shape) for place, shape in middles)
    optimiser = Annealed(0.025, N_STEPS, 0.1, 0, matrices, shrinkage)
    start = first_state(optimiser, flat(network.layers, FLOAT32))
    steps = Steps(network, optimiser, RealTargets.unscaled(1), n_rows, (0,), origin=start)
    rows = Block(X, np.sin(X[:, :1]))
    return lambda: steps.fold(steps.start(), rows)


def products(n_rows, widths):
    """Those of the way forwards and back, and of Muon's three Newton-Schulz steps, in BLAS."""
    shapes = [(n_rows, N_COLUMNS, widths[0]), (N_COLUMNS, n_rows, widths[0])]
    for a, b in pairwise(widths):
        shapes += [(n_rows, a, b), (a, n_rows, b), (n_rows, b, a)]
        shapes += 3 * [(a, b, a), (a, a, a), (a, a, b)]
    arrays = [[np.ones(s, "f4") for s in ((m, k), (k, n), (m, n))] for m, k, n in shapes]
    return lambda: [np.matmul(*each) for _ in range(N_STEPS) for each in arrays]


def least_seconds(work):
    return min(timeit.repeat(work, number=1))


def on_threads(count, networks):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda train: train(), networks))


if __name__ == "__main__":
    print(machine())
    with threadpool_limits(1):
        print(f"The first steps: {seconds(lambda: stepping(*SHAPES[0])()):.1f} s")
        for shape in SHAPES:
            own, floor = (least_seconds(make(*shape)) / N_STEPS for make in (stepping, products))
            print(f"{shape}: {1e6 * own:.0f} µs a step, {own / floor:.2f}× its products")
        two = [stepping(*SHAPES[1]) for _ in range(2)]
        alone, together = (least_seconds(lambda n=n: on_threads(n, two)) for n in (1, 2))
        print(f"Two networks on two threads: {alone / together:.2f}× as fast as on one")
