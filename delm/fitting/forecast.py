"""What a fit will cost, from the shapes alone. docs/scaling.md explains the model."""

import html
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.utils import format_bytes, format_time

from delm.data.dataset import Dataset
from delm.engine.dispatch import SECONDS_PER_TASK
from delm.engine.passes import Engine, blas_threads
from delm.engine.plan import Cost
from delm.maths.symmetric import Symmetric
from delm.training.minibatches import MOST_ROUNDS, steps_between_averages

# In arithmetic of the same duration: reading and checking a value, and an activation.
_FLOPS_PER_VALUE_READ, _FLOPS_PER_UNIT = 500, 150
_BYTES_PER_SECOND = 3e8
_SECONDS_PER_PASS = 0.075
_PASSES_PER_ROUND = 11
# A pass runs at about this share of the best speed of one small product.
_EFFICIENCY = 0.7


@dataclass(frozen=True)
class Work:
    """Passes of one kind. `sent_bytes` go to every worker for each, and `state_bytes` come back.

    A pass over a sample counts as its share of one. Minibatches have only so many `n_replicas`,
    and the driver averages them `n_meetings` times.
    """

    name: str
    n_passes: float
    row_flops: int
    state_bytes: int = 0
    sent_bytes: int = 0
    driver_flops: float = 0
    is_upper_bound: bool = False
    n_replicas: int | None = None
    n_meetings: int | None = None

    @property
    def n_reductions(self) -> float:
        return self.n_meetings or math.ceil(self.n_passes)


def reading(name: str, n_passes: int, width: int) -> Work:
    return Work(name, n_passes, _FLOPS_PER_VALUE_READ * width, 32 * width)


def mapping(name: str, n_passes: float, n_inputs: int, n_units: int) -> Work:
    row_flops = n_units * (2 * n_inputs + _FLOPS_PER_UNIT) + _FLOPS_PER_VALUE_READ * n_inputs // 2
    return Work(name, n_passes, row_flops, sent_bytes=4 * n_inputs * n_units)


def moments(
    name: str, n_passes: float, n_inputs: int, n_units: int, n_targets: int, n_solves: float = 1
) -> Work:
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
    """Describe a run of steps on data of `n_rows`."""
    row_flops = 7 * n_weights + 600 * n_weights // batch_rows  # as benchmarks/step_floor.py finds
    n_passes, n_bytes = n_steps * n_replicas * batch_rows / n_rows, 16 * n_weights
    n_meetings = max(MOST_ROUNDS, math.ceil(n_steps / steps_between_averages(n_replicas)))
    return Work(name, n_passes, row_flops, n_bytes, n_bytes, 0, False, n_replicas, n_meetings)


def rounds(name: str, n_rounds: int, n_inputs: int, n_units: int, n_targets: int) -> list[Work]:
    """List the passes of an MO-ELMAE's rounds, if it never stops early."""
    heads = moments(f"{name}: β_T", n_rounds * bool(n_targets), n_inputs, n_units, n_targets)
    row_flops = n_units * (4 * n_inputs + 4 * n_targets + 2 * _FLOPS_PER_UNIT)
    size = heads.sent_bytes
    steps = Work(f"{name}: L-BFGS", _PASSES_PER_ROUND * n_rounds, row_flops, size, size, 100 * size)
    return [replace(work, is_upper_bound=True) for work in (heads, steps)]


@dataclass(frozen=True)
class Machines:
    """`speed` is one lane's arithmetic in a second, and `driver_speed` the driver's in float64."""

    n_workers: int
    threads: int
    speed: float
    driver_speed: float
    is_cluster: bool

    def n_used(self, work: Work, n_rows: int) -> int:
        """Count the workers that a pass is worth. More would cost more than they save."""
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
    """The arithmetic that a pass does in a second, on the threads that BLAS has here."""
    A = np.ones((768, 768), dtype)
    product, times = A.copy(), []
    for _ in range(5):
        started = time.perf_counter()
        np.matmul(A, A, out=product)
        times.append(time.perf_counter() - started)
    return _EFFICIENCY * 2 * len(A) ** 3 / min(times)


@dataclass(frozen=True)
class Forecast:
    """What `fit` would do. Print it, or read `totals` and `stages`.

    Attributes
    ----------
    stages : list of dict
        The "stage", and its "passes", "flops", "memory_per_worker", "network_bytes" and "seconds".
        Its "least_seconds" are 0 if early stopping may leave it out.
    """

    heading: str
    stages: list[dict[str, Any]]

    @classmethod
    def of(cls, engine: Engine, rows: Dataset, works: list[Work], dtype: np.dtype) -> "Forecast":
        """Raises, as `fit` would, if a stage does not fit the workers' memory."""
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
            stage: dict[str, Any] = {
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
        """Over the stages: their sums, and the most memory."""
        names = [name for name in self.stages[0] if name != "stage"]
        return {
            name: (max if name == "memory_per_worker" else sum)(float(s[name]) for s in self.stages)
            for name in names
        }

    def _cells(self) -> list[list[str]]:
        total: dict[str, Any] = {"stage": "In all", **self.totals}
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
