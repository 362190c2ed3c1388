"""The cost model at a billion rows. Nothing here is measured."""

from itertools import pairwise

from dask.utils import format_bytes

from delm.fitting.forecast import Machines, minibatches, reading, rounds
from delm.methods.moelm.plans import Ladder
from delm.readouts.base import Problem, RidgeSettings
from delm.readouts.choice import preferred
from delm.readouts.penalty import Penalty

N_ROWS, THREADS, SPEED = 10**9, 8, 6e10


def readout(n_inputs, n_units, n_targets):
    shape = N_ROWS, n_units, n_targets, n_inputs, 2 * n_inputs * n_units
    return preferred(Problem(RidgeSettings(Penalty("auto")), *shape)).works()


def default_mlmo(n_runs, n_columns=20):
    """The passes of a fit on a table that makes so many runs after the first two."""
    works, ladder = [reading("", 2, n_columns)], Ladder(N_ROWS, n_columns, 1, None, 100)
    for plan in ladder.plans(is_pixels=False, stops_early=True)[: 2 + n_runs]:
        size = sum((a + 1) * b for a, b in pairwise((6 * n_columns, *plan.widths, 1)))
        works.append(minibatches("", N_ROWS, plan.n_steps, plan.n_replicas, plan.batch_rows, size))
    return works


JOBS = {
    "The default MLMO-ELM on 20 columns, noisy: two longer runs": default_mlmo(2),
    "The same, without noise: every run, the last on all the rows": default_mlmo(9),
    "ELM 784-4000-10": [reading("", 1, 784), *readout(784, 4000, 10)],
    "ELM 10-5000-1, by CG": [reading("", 1, 10), *readout(10, 5000, 1)],
    "MLMO-ELM 128-200-3000-26, 40 and 9 rounds": [
        reading("", 6, 200),
        *rounds("", 40, 128, 200, 26),
        *rounds("", 9, 200, 3000, 26),
        *readout(200, 3000, 26),
    ],
}

if __name__ == "__main__":
    print("| Model | Workers | Time | Of it, not arithmetic on the workers | Network |")
    print("| --- " * 5 + "|")
    for name, works in JOBS.items():
        for n_workers in (100, 1000):
            machines = Machines(n_workers, THREADS, SPEED, THREADS * SPEED / 2, is_cluster=True)
            total = sum(machines.seconds(work, N_ROWS) for work in works)
            fixed = total - sum(machines.arithmetic_seconds(work, N_ROWS) for work in works)
            moved = format_bytes(sum(machines.network_bytes(work, N_ROWS) for work in works))
            print(f"| {name} | {n_workers:,} | {total:,.0f} s | {fixed / total:.0%} | {moved} |")
