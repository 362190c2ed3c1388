"""One MO-ELMAE loss and gradient at 42,152 x 200 -> 3,000, against its bare matrix products.

A single evaluation is not public API, so this reaches inside the package.
"""

from contextlib import nullcontext
from functools import partial

import numpy as np
from common import local_workers, machine, report_ratio

from delm.data.dataset import Block
from delm.data.inputs import rows_in_memory
from delm.engine.cache import cached
from delm.engine.passes import Engine
from delm.fitting.targets import ClassTargets
from delm.layers import Dense, Scale
from delm.methods.moelm.objective import LayerObjective, Weights
from delm.methods.moelm.terms import LabelWeights

N_ROWS, N_INPUTS, N_UNITS, N_CLASSES = 42_152, 200, 3000, 26
OBJECTIVES = {"labels": Weights(0, 0, 1, 1e-3, 0.1), "all terms": Weights(1, 1, 1, 1e-3, 0.1)}


def evaluations(engine):
    """For each objective: its name, an evaluation, and that evaluation's bare products."""
    rng, device = np.random.default_rng(0), engine.driver_device
    normal = partial(rng.standard_normal, dtype=np.float32)
    X, A = normal((N_ROWS, N_INPUTS)), normal((N_INPUTS, N_UNITS))
    head = LabelWeights(normal((N_UNITS, N_CLASSES)), normal(N_CLASSES))
    rows = rows_in_memory(Block(X, rng.integers(N_CLASSES, size=N_ROWS)))
    scale = Scale(np.zeros(N_INPUTS, "f4"), np.full(N_INPUTS, N_INPUTS**-0.5, "f4"))
    random = Dense(A, normal(N_UNITS), "sigmoid")
    targets = ClassTargets(np.arange(N_CLASSES))
    X, A, coef = device.put((X, A, head.coef))
    encoder, hh = device.put((normal((N_INPUTS + 1, N_UNITS)), normal((N_UNITS, N_UNITS))))
    S, dS = device.ones((2, N_ROWS, N_UNITS), np.dtype("f4"))

    def floor(weights):
        device.into(S, "matmul", X, encoder[:-1])
        if weights.distance:
            device.into(dS, "matmul", X, A)
        if weights.reconstruction:
            hh @ encoder[:-1].T
        device.into(dS, "matmul", S @ coef, coef.T)
        return float((X.T @ dS)[0, 0])  # which waits for a GPU

    with cached(engine, rows.then(scale), 8, "") as resident:
        for name, weights in OBJECTIVES.items():
            objective = LayerObjective(engine, resident, targets, weights, True, random)
            yield name, partial(objective.evaluate, encoder, head), partial(floor, weights)


def main():
    print(machine())
    for place, running in {"threads": nullcontext, "two workers": local_workers}.items():
        with running(), Engine(False) as engine:
            for name, evaluate, floor in evaluations(engine):
                report_ratio(f"{name}, {place}", evaluate, floor, 9, 1.25)


if __name__ == "__main__":
    main()
