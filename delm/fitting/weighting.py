"""Dataset steps that multiply the row weights, for `class_weight` and `forgetting_factor`."""

import reprlib
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from delm.data.columns import MemoryColumn
from delm.data.dataset import Block, Columns, Dataset
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.fitting.labels import Label, check_classes, distinct_labels

# A floor on old rows' weights, so that their classes remain and no weight becomes subnormal.
_LEAST_FACTOR = 1e-30


def _scaled(block: Block, factors: np.ndarray) -> Block:
    weights = block.weights_or_ones() * factors
    return replace(block, weights=weights).where(weights > 0)


@dataclass(frozen=True)
class ByClass:
    """A dataset step that multiplies each row's weight by its class's factor (1 if unlisted)."""

    factors: dict[Label, float]

    def __post_init__(self) -> None:
        for label, factor in self.factors.items():
            if not isinstance(factor, Real) or not 0 <= float(factor) < np.inf:
                raise ValueError(f"class_weight[{label!r}] must be 0 or more, not {factor!r}.")

    def check_labels(self, classes: np.ndarray) -> None:
        """Reject a likely misspelling: a listed label is not a class, while a class is unlisted."""
        known = set(classes.tolist())
        strays = [label for label, factor in self.factors.items() if factor and label not in known]
        if strays and known - set(self.factors):
            raise ValueError(
                f"class_weight lists {strays[0]!r}, which is not among the classes "
                f"{reprlib.repr(classes.tolist())}. Spell the labels as they are in y."
            )

    def __call__(self, block: Block) -> Block:
        labels = distinct_labels(block.y)
        factors = np.array([self.factors.get(label, 1.0) for label in labels.tolist()], float)
        return _scaled(block, factors[np.searchsorted(labels, block.y)])


@dataclass(frozen=True)
class ByAge:
    """A step that weights each row `factor` times the next. It must run before rows are dropped."""

    factor: float
    n_rows: int

    @property
    def total(self) -> float:
        """The sum of the age factors of all `n_rows` rows."""
        if self.factor == 1:
            return self.n_rows
        return (1 - self.factor**self.n_rows) / (1 - self.factor)

    def __call__(self, block: Block) -> Block:
        ages = self.n_rows - 1 - np.arange(block.start, block.start + len(block))
        weights = block.weights_or_ones() * np.maximum(self.factor**ages, _LEAST_FACTOR)
        return replace(block, weights=weights)


def by_class(rows: Dataset) -> list[ByClass]:
    """Return a dataset's class-weight steps, so that they can be applied to validation rows too."""
    return [step for step in rows.steps if isinstance(step, ByClass)]


class ClassTotals(dict[Label, float]):
    def merge(self, other: dict[Label, float]) -> None:
        for label, weight in other.items():
            self[label] = self.get(label, 0) + weight


class WeighClasses(Reduction[ClassTotals]):
    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_bytes=32, row_flops=1000, tile_rows=2**16)

    def start(self) -> ClassTotals:
        return ClassTotals()

    def accumulate(self, state: ClassTotals, block: Block) -> None:
        labels = distinct_labels(block.y)
        totals = np.bincount(np.searchsorted(labels, block.y), block.weights_or_ones())
        state.merge(dict(zip(labels.tolist(), totals, strict=True)))
        check_classes(list(state))


def class_totals(engine: Engine, rows: Dataset) -> ClassTotals:
    """Return the total weight of each class, from one pass that does not read X."""
    assert isinstance(rows.source, Columns)
    no_features = {"X": MemoryColumn(np.empty((rows.n_rows, 0)))}
    labels = replace(rows, source=Columns(rows.source.columns | no_features))
    return engine.reduce(labels, WeighClasses(), "Counting the classes")


def balanced(engine: Engine, rows: Dataset) -> ByClass:
    """Return the class weights that equalise the classes and preserve the total weight."""
    totals = class_totals(engine, rows)
    total = sum(totals.values())
    return ByClass({label: total / len(totals) / weight for label, weight in totals.items()})
