"""The cost model behind `plan()`, which uses only the data's shape. See docs/architecture.md."""

import html
import math
import time
from dataclasses import dataclass, replace

import numpy as np
from dask.utils import format_bytes, format_time

from delm.data.dataset import Dataset
from delm.engine.blas import blas_threads
from delm.engine.dispatch import SECONDS_PER_TASK
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.input_types import Json
from delm.maths.symmetric import Symmetric
from delm.training.minibatches import MAX_ROUNDS, steps_between_averages

# The time to read and check a value, and to compute an activation, as equivalent flops.
_FLOPS_PER_VALUE_READ, _FLOPS_PER_UNIT = 500, 150
_BYTES_PER_SECOND = 3e8  # the assumed network bandwidth
_SECONDS_PER_PASS = 0.075  # the scheduler's fixed overhead, from benchmarks/elastic.py
_PASSES_PER_ROUND = 11  # the usual number of L-BFGS evaluations in an MO-ELMAE round
# A pass runs at about this fraction of the best speed of one small matrix product.
_EFFICIENCY = 0.7


@dataclass(frozen=True)
class Work:
    """The estimated cost of `n_passes` similar passes over the data (fractional for a sample).

    In each pass, every worker receives `sent_bytes` and returns `state_bytes`. Minibatch training
    runs `n_replicas` copies of the network, whose weights are averaged `n_averagings` times.
    """

    name: str
    n_passes: float
    row_flops: int
    state_bytes: int = 0
    sent_bytes: int = 0
    driver_flops: float = 0
    is_upper_bound: bool = False
    n_replicas: int | None = None
    n_averagings: int | None = None

    @property
    def n_reductions(self) -> float:
        return self.n_averagings or math.ceil(self.n_passes)


def reading(name: str, n_passes: int, width: int) -> Work:
    """Return the cost of passes that only read and measure `width` columns."""
    return Work(name, n_passes, _FLOPS_PER_VALUE_READ * width, 32 * width)


def mapping(name: str, n_passes: float, n_inputs: int, n_units: int) -> Work:
    """Return the cost of passes that compute a dense layer's output."""
    row_flops = n_units * (2 * n_inputs + _FLOPS_PER_UNIT) + _FLOPS_PER_VALUE_READ * n_inputs // 2
    return Work(name, n_passes, row_flops, sent_bytes=4 * n_inputs * n_units)


def moments(
    name: str, n_passes: float, n_inputs: int, n_units: int, n_targets: int, n_solves: float = 1
) -> Work:
    """Estimate the operations and bytes of a ridge regression on one dense layer's output."""
    layer = mapping(name, n_passes, n_inputs, n_units)
    return replace(
        layer,
        row_flops=layer.row_flops + n_units * (n_units + 2 * n_targets),
        state_bytes=Symmetric.nbytes(n_units) + 8 * n_units * n_targets,
        driver_flops=n_solves * n_units**3 / 3,
    )


def minibatches(
    name: str, n_rows: int, n_steps: int, n_replicas: int, batch_rows: int, n_weights: int
) -> Work:
    """Return the cost of `n_steps` minibatch steps by each replica, on a dataset of `n_rows`."""
    row_flops = 7 * n_weights + 600 * n_weights // batch_rows  # measured, optimiser included
    n_passes, n_bytes = n_steps * n_replicas * batch_rows / n_rows, 16 * n_weights
    n_averagings = max(MAX_ROUNDS, math.ceil(n_steps / steps_between_averages(n_replicas)))
    return Work(name, n_passes, row_flops, n_bytes, n_bytes, 0, False, n_replicas, n_averagings)


def rounds(name: str, n_rounds: int, n_inputs: int, n_units: int, n_targets: int) -> list[Work]:
    """Return the cost of an MO-ELMAE layer's training rounds, assuming no early stopping."""
    heads = moments(f"{name}: β_T", n_rounds * bool(n_targets), n_inputs, n_units, n_targets)
    row_flops = n_units * (4 * n_inputs + 4 * n_targets + 2 * _FLOPS_PER_UNIT)
    size = heads.sent_bytes
    steps = Work(f"{name}: L-BFGS", _PASSES_PER_ROUND * n_rounds, row_flops, size, size, 100 * size)
    return [replace(work, is_upper_bound=True) for work in (heads, steps)]


@dataclass(frozen=True)
class Machines:
    """The workers that a fit would use, with the flop/s of one worker thread and of the driver."""

    n_workers: int
    threads: int
    speed: float
    driver_speed: float
    is_cluster: bool

    def n_used(self, work: Work, n_rows: int) -> int:
        """Return how many workers a pass would use. More would add more overhead than they save."""
        if work.n_replicas:
            return min(self.n_workers, work.n_replicas)
        alone = n_rows * work.row_flops / (self.threads * self.speed)
        return min(self.n_workers, max(2, int(math.sqrt(alone / SECONDS_PER_TASK))))

    def arithmetic_seconds(self, work: Work, n_rows: int) -> float:
        n_threads = min(self.n_used(work, n_rows) * self.threads, work.n_replicas or math.inf)
        return work.n_passes * n_rows * work.row_flops / (n_threads * self.speed)

    def seconds(self, work: Work, n_rows: int) -> float:
        each = work.driver_flops / self.driver_speed
        n_used = self.n_used(work, n_rows)
        if self.is_cluster:
            hops = 1 + math.ceil(math.log2(n_used))
            each += _SECONDS_PER_PASS + n_used * SECONDS_PER_TASK
            each += hops * (work.state_bytes + work.sent_bytes) / _BYTES_PER_SECOND
        return self.arithmetic_seconds(work, n_rows) + work.n_reductions * each

    def network_bytes(self, work: Work, n_rows: int) -> int:
        each = self.n_used(work, n_rows) * (work.state_bytes + work.sent_bytes)
        return int(work.n_reductions * each * self.is_cluster)


def measure_speed(dtype: str) -> float:
    """Estimate the flop/s of a pass by timing a matrix product with this process's BLAS threads."""
    A = np.ones((768, 768), dtype)
    product, times = A.copy(), []
    for _ in range(5):
        started = time.perf_counter()
        np.matmul(A, A, out=product)
        times.append(time.perf_counter() - started)
    return _EFFICIENCY * 2 * len(A) ** 3 / min(times)


@dataclass(frozen=True)
class Forecast:
    """The estimated cost of `fit`, as returned by `plan`. Print it, or read `totals` and `stages`.

    Attributes
    ----------
    stages : list of dict
        One dict for each stage of the fit, with the keys "stage", "passes", "flops",
        "memory_per_worker", "network_bytes", "seconds" and "least_seconds". The last is 0 if early
        stopping may skip the stage.
    """

    heading: str
    stages: list[Json]

    @classmethod
    def of(cls, engine: Engine, rows: Dataset, works: list[Work], dtype: np.dtype) -> "Forecast":
        """Estimate each stage's cost. Raise an error, as `fit` would, if memory is too small."""
        with blas_threads(1):
            speed = min(engine.executor.everywhere(lambda: measure_speed(dtype.name)))
        n_workers, stages = len(engine.processes), []
        threads = min(process.threads for process in engine.processes)
        machines = Machines(
            n_workers, threads, speed, measure_speed("float64"), not engine.is_local
        )
        for work in works:
            width = 0 if work.n_replicas else work.sent_bytes // (4 * rows.width)
            cost = Cost(
                work.state_bytes, 3 * work.sent_bytes, dtype.itemsize * width, work.row_flops, 4096
            )
            plan = engine.plan(rows, cost)
            n_lanes = work.n_replicas or len(plan.lanes)
            used = replace(machines, threads=min(threads, -(-n_lanes // n_workers)))
            stage: Json = {
                "stage": work.name + " (at most)" * work.is_upper_bound,
                "passes": work.n_passes,
                "flops": work.n_passes * rows.n_rows * work.row_flops
                + work.n_reductions * work.driver_flops,
                "memory_per_worker": used.threads * plan.lane_bytes + plan.waiting_bytes,
                "network_bytes": used.network_bytes(work, rows.n_rows),
                "seconds": used.seconds(work, rows.n_rows),
            }
            stages.append(stage | {"least_seconds": stage["seconds"] * (not work.is_upper_bound)})
        where = f"{n_workers} workers" if machines.is_cluster else "this process"
        return cls(
            f"{rows.n_rows:,} × {rows.width:,} in {dtype}, on {where} of {threads} threads", stages
        )

    @property
    def totals(self) -> dict[str, float]:
        """The sum of each figure over the stages, except that memory is the maximum."""
        names = [name for name in self.stages[0] if name != "stage"]
        return {
            name: (max if name == "memory_per_worker" else sum)(float(s[name]) for s in self.stages)
            for name in names
        }

    def _cells(self) -> list[list[str]]:
        total: Json = {"stage": "In all", **self.totals}
        least, most = (format_time(total[name]) for name in ("least_seconds", "seconds"))
        rows = [
            [
                str(stage["stage"]),
                f"{stage['passes']:,.0f}",
                f"{stage['flops']:.1e}",
                format_bytes(int(stage["memory_per_worker"])),
                format_bytes(int(stage["network_bytes"])),
                format_time(float(stage["seconds"])),
            ]
            for stage in [*self.stages, total]
        ]
        rows[-1][-1] = most if least == most else f"{least} to {most}"
        return [
            ["Stage", "Passes", "Arithmetic", "Memory per worker", "Network", "Estimated time"],
            *rows,
        ]

    def __repr__(self) -> str:
        cells = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells
        ]
        return "\n".join([self.heading, *lines])

    def _repr_html_(self) -> str:
        rows = "".join(
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for i, row in enumerate(self._cells())
            for tag in ["td" if i else "th"]
        )
        return f"<table><caption>{html.escape(self.heading)}</caption>{rows}</table>"
