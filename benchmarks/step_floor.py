"""The time of a minibatch step on a table, beside that of its own matrix products, on one thread.

    python benchmarks/step_floor.py

It also times a process's first steps, with Numba's cache as it is. To see them cold, point
NUMBA_CACHE_DIR at an empty folder.
"""

import timeit

import numpy as np
from common import machine, seconds
from threadpoolctl import threadpool_limits

from delm.layers import Bins, Lookup
from delm.losses import SquaredError
from delm.training.optimisers import Annealed, ColumnShrinkage, first_state
from delm.training.perceptron import Perceptron, dense_stack, flat
from delm.training.steps import take_steps

N_COLUMNS, N_KNOTS, N_STEPS, FLOAT32 = 16, 33, 100, np.dtype("f4")


def stepping(n_rows, widths):
    rng, columns = np.random.default_rng(0), tuple(range(N_COLUMNS))
    knots = np.tile(np.linspace(-2, 2, N_KNOTS, dtype="f4"), N_COLUMNS)
    bins = Bins(knots, N_COLUMNS, columns, (N_KNOTS,) * N_COLUMNS)
    X = bins(rng.standard_normal((n_rows, N_COLUMNS)))
    first, *upper = dense_stack(rng, (N_COLUMNS, *widths, 1), "relu", 1, FLOAT32)
    rises = np.zeros((len(knots), widths[0]), "f4")
    lookup = Lookup(first.weights, first.bias, "relu", rises, 0 * knots, 0.2, bins.counts)
    network = Perceptron((lookup, *upper), SquaredError())
    shrinkage = ColumnShrinkage(lookup, np.ones(N_COLUMNS), columns, 1)
    optimiser = Annealed(0.025, N_STEPS, 0.1, 0, ((lookup.size, *widths),), shrinkage)
    batches = [(X, np.sin(X[:, :1]), np.full(n_rows, 1 / n_rows, "f4"))] * N_STEPS
    start = first_state(optimiser, flat(network.layers, FLOAT32))
    return lambda: take_steps(network, optimiser, start.copy(), 0, batches)


def products(n_rows, widths):
    """Those of the way forwards and back, and of Muon's three Newton-Schulz steps."""
    (a, b), d = widths, N_COLUMNS
    shapes = [(n_rows, d, a), (d, n_rows, a), (n_rows, a, b), (a, n_rows, b), (n_rows, b, a)]
    shapes += 3 * [(a, b, a), (a, a, a), (a, a, b)]
    arrays = [[np.ones(s, "f4") for s in ((m, k), (k, n), (m, n))] for m, k, n in shapes]
    return lambda: [np.matmul(*each) for _ in range(N_STEPS) for each in arrays]


if __name__ == "__main__":
    print(machine())
    with threadpool_limits(1):
        print(f"The first steps: {seconds(lambda: stepping(256, (32, 64))()):.1f} s")
        for shape in [(256, (32, 64)), (512, (96, 96)), (512, (128, 128))]:
            own, floor = (
                min(timeit.repeat(make(*shape), number=1)) / N_STEPS
                for make in (stepping, products)
            )
            print(f"{shape}: {1e3 * own:.2f} ms a step, {own / floor:.1f}× its products")
