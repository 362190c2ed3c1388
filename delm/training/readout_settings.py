"""What a readout is asked to be, and so which solver it takes and what that will cost."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from delm.engine.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost, require_memory
from delm.engine.tiles import Tiling
from delm.layers import Chain
from delm.maths.moments import Moments
from delm.maths.symmetric import CHOLESKY_TILE, Symmetric
from delm.training import conjugate
from delm.training.forecast import Work, mapping, moments
from delm.training.penalty import Penalty
from delm.training.reductions import moments_of
from delm.training.survey import HoldOut
from delm.training.targets import Targets
from delm.training.wide import tiled_moments_of

_LEAST_CG_GAIN = 2.5
_USUAL_HUBER_PASSES = 12


@dataclass(frozen=True)
class ReadoutSettings:
    penalty: Penalty
    solver: str = "auto"
    is_robust: bool = False
    keeps_moments: bool = False
    chooses_width: bool = False
    tol: float = 1e-4
    is_tiled: bool = False

    def __post_init__(self) -> None:
        if self.solver not in ("auto", "direct") and self.needs_moments:
            raise ValueError(
                f"solver={self.solver!r} does not form the moments that keep_moments, l1_ratio "
                "and an automatic width need. Use solver='auto'."
            )

    @property
    def needs_moments(self) -> bool:
        return self.keeps_moments or self.chooses_width or self.penalty.l1_ratio > 0

    @property
    def needs_float64(self) -> bool:
        """Whether float32's rounding could not be caught, and undone, within this fit."""
        return self.penalty.alpha == 0 or self.keeps_moments or self.penalty.l1_ratio > 0

    @property
    def moments_of(self) -> Callable[[Engine, Dataset, Chain, Targets, str | None], Moments]:
        return tiled_moments_of if self.is_tiled else moments_of

    def hold_out(self, fraction: float) -> HoldOut | None:
        """What it needs on unsupervised features. With few rows, GCV is the steadier guide."""
        tunes = self.chooses_width or not self.penalty.is_fixed
        return HoldOut(fraction, fewest_rows=2000) if tunes else None

    def solver_for(
        self, n_rows: int, n_units: int, layer_flops: int = 0, n_targets: int = 0
    ) -> str:
        """`layer_flops` gives one row of H. Without it, "auto" chooses among the exact solvers."""
        if self.solver != "auto":
            return self.solver
        if self.needs_moments:
            return "direct"
        if n_rows < n_units:
            return "dual"
        passes = conjugate.USUAL_PASSES * conjugate.pass_flops(layer_flops, n_units, n_targets)
        sample = 2 * conjugate.ROWS_PER_UNIT * n_units**3 / n_rows  # in float64
        pays = n_units**2 + layer_flops >= _LEAST_CG_GAIN * (passes + sample)
        return (
            "cg"
            if layer_flops and pays and not (self.is_robust or self.needs_float64)
            else "direct"
        )


def check_readout_fits(
    engine: Engine, rows: Dataset, shape: tuple[int, int], n_targets: int, settings: ReadoutSettings
) -> Tiling | None:
    """Refuse a readout, on a last hidden layer of this shape, that memory cannot hold.

    Gives a tiling if its matrix must be spread over the workers.
    """
    n_inputs, n_units = shape
    dual = settings.solver_for(rows.n_rows, n_units) == "dual"
    size = rows.n_rows if dual else n_units
    per_coefficient = 1200 if settings.chooses_width else 32 if settings.penalty.is_fixed else 150
    besides = 16 * n_inputs * n_units + per_coefficient * n_units * n_targets
    gathered = 8 * size * n_units if dual else Symmetric.nbytes(size)
    solving = Symmetric.nbytes(size) + _solving_bytes(size, settings.penalty.alpha == 0)
    may_tile = not (settings.needs_moments or settings.penalty.alpha == 0)
    remedy = "Use fewer units, or more memory" + may_tile * ", or a cluster" + "."
    if dual and (size > n_units or (may_tile and not engine.is_local)):
        remedy = "Use solver='direct'."
    what = f"The {'dual' if dual else 'direct'} solve for {n_units:,} hidden units"
    try:
        needed = besides + gathered + max(gathered, solving)
        require_memory(needed, engine.driver.memory, what, remedy)
        if not dual:
            engine.plan(rows, Cost(Symmetric.nbytes(size), work_bytes=4 * n_inputs * n_units))
    except MemoryError:
        if dual or engine.is_local or not may_tile:
            raise
        require_memory(besides, engine.driver.memory, what, "Use fewer units, or more memory.")
        engine.plan(rows, Cost())  # which fails if it is the chunks that are too large
        return Tiling(engine, n_units)
    return None


def readout_works(
    settings: ReadoutSettings, n_rows: int, shape: tuple[int, int], n_targets: int
) -> list[Work]:
    n_passes = _USUAL_HUBER_PASSES if settings.is_robust else 1
    n_solves = 2 + 2 * (not settings.penalty.is_fixed)  # calibrating costs about one
    solver = settings.solver_for(n_rows, shape[1], 2 * shape[0] * shape[1], n_targets)
    if solver == "cg":
        sample = moments("Readout: a sample", n_passes, *shape, n_targets, n_solves)
        share = min(1, 2 * conjugate.ROWS_PER_UNIT * shape[1] / n_rows)
        flops = conjugate.pass_flops(2 * shape[0] * shape[1], shape[1], n_targets)
        steps = mapping("Readout: conjugate gradients", n_passes * conjugate.USUAL_PASSES, *shape)
        return [
            replace(sample, row_flops=int(share * sample.row_flops)),
            replace(steps, row_flops=flops),
        ]
    if solver == "direct":
        return [moments("Readout", n_passes, *shape, n_targets, n_solves)]
    driver_flops = n_rows**2 * (shape[1] + n_solves * n_rows / 3)
    work = mapping("Readout (dual)", n_passes, *shape)
    return [replace(work, state_bytes=2 * n_rows * shape[1], driver_flops=driver_flops)]


def in_tiles(work: Work, tiling: Tiling, n_rows: int, n_inputs: int) -> Work:
    """The same moments as a pass for each group of tiles, with the solves on the workers too."""
    side, groups = tiling.bands[0].stop, [group for wave in tiling.waves for group in wave]
    n_bands = sum(len({band for place in group for band in place}) for group in groups)
    repeated = 2 * n_inputs * side * (n_bands - len(tiling.bands))
    row_flops = (work.row_flops + repeated + 2 * work.driver_flops / n_rows) / len(groups)
    sizes = 8 * side**2 * len(groups[0]), 4 * n_inputs * side * n_bands // len(groups)
    return Work(f"{work.name}, in tiles", work.n_passes * len(groups), int(row_flops), *sizes)


def _solving_bytes(size: int, by_eigenvectors: bool) -> int:
    return 24 * size**2 if by_eigenvectors else 8 * size * (size + min(size, CHOLESKY_TILE))
