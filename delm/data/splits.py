"""Choose the test rows of a split: at random, by group, or by an ordered column such as time."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from delm.input_types import Data
from delm.maths.hashing import scramble
from delm.maths.histograms import Histogram
from delm.tables.frames import as_numbers, category_keys, to_arrow
from delm.tables.schema import Field
from delm.tables.type_inference import TypeEvidence

_RUN_ROWS = 2**16
_BINS = 2**16
_SIZE_TOLERANCE = 0.1  # as a fraction of the requested number of test rows
FIRST_VALUES = 2**16  # how many leading values `ByColumn.suited_to` is given


def at_random(rows: range, n_rows: int, n_test: int, seed: int) -> np.ndarray:
    """Return the test mask of `rows`, in a random split of `n_rows` that ignores chunking."""
    runs = [np.empty(0, bool)]
    first = rows.start - rows.start % _RUN_ROWS
    for start in range(first, rows.stop, _RUN_ROWS):
        stop = min(start + _RUN_ROWS, n_rows)
        count = n_test * stop // n_rows - n_test * start // n_rows
        runs.append(np.random.default_rng([seed, start]).permutation(stop - start) < count)
    return np.concatenate(runs)[rows.start - first : rows.stop - first]


@dataclass(frozen=True)
class ByColumn:
    """A split by a column's values: each row gets a key, and the highest keys are the test set.

    With `kind` "groups" the key is a hash of the value, and with "order_by" it is the value minus
    `zero`. Equal keys stay together. `spelling` says whether text dates are day- or month-first.
    """

    kind: str
    seed: int
    zero: int = 0
    spelling: str = ""

    def suited_to(self, firsts: Data) -> "ByColumn":
        """Return a copy whose date format, or offset for huge integers, suits the first values."""
        column = pd.Series(firsts).dropna()
        if self.kind == "groups" or column.empty:
            return self
        if pd.api.types.is_string_dtype(column):
            return replace(self, spelling=TypeEvidence().add(to_arrow(column)).vote("date") or "")
        is_long = column.dtype.kind in "iu" and abs(int(column.iloc[0])) > 2**52
        return replace(self, zero=int(column.iloc[0])) if is_long else self

    def keys(self, values: pd.Series | np.ndarray) -> np.ndarray:
        if np.ndim(values) != 1:
            raise ValueError(f"{self.kind} must be a column's name, or one value for each row.")
        column = pd.Series(values).rename(getattr(values, "name", None) or self.kind)
        if self.kind == "groups":
            codes, names = category_keys(column)
            hashes = pd.util.hash_array(np.array(names, object), categorize=False)
            return (scramble(hashes ^ scramble(np.array([self.seed], np.uint64))) / 2.0**64)[codes]
        if self.zero and column.dtype.kind in "iu" and column.notna().all():
            return np.asarray(column.to_numpy(object) - self.zero, np.float64)
        kind = TypeEvidence().add(to_arrow(column[:1000])).kind(is_typed=False)
        field = Field("number") if kind in ("number", None) else Field("date", "UTC", self.spelling)
        keys = as_numbers(column, field)
        if not np.isfinite(keys).all():
            raise ValueError(
                f"order_by has a missing value in {column.name!r}. Drop or fill such rows."
            )
        return keys

    @staticmethod
    def counted(keys: np.ndarray) -> Histogram:
        histogram = Histogram(_BINS)
        histogram.add(keys, np.ones((len(keys), 1)))
        return histogram

    def test_range(self, histogram: Histogram, n_test: float) -> list[float]:
        """Return `[low]` or `[low, high]`, the range of keys that holds about `n_test` rows.

        `high` is present only if a large group among the highest keys would spoil that number.
        """
        edges, counts = histogram.bins()
        if len(edges) < 2:
            raise ValueError(f"{self.kind} has one value in all the rows, so it cannot split them.")
        below = np.r_[0, counts[:, 0].cumsum()]
        stops = np.arange(len(edges), 0, -1)[: None if self.kind == "groups" else 1]
        starts = (below[1:] / 2 + below[:-1] / 2).searchsorted(below[stops] - n_test)
        starts = np.clip(starts, stops == len(edges), stops - 1)
        misses = np.abs(below[stops] - below[starts] - n_test)
        best = np.argmax(misses <= max(misses.min(), _SIZE_TOLERANCE * n_test))
        return [float(edges[starts[best]]), *edges[stops[best] :][:1].tolist()]


def is_within(keys: np.ndarray, low: float, high: float = np.inf) -> np.ndarray:
    return (keys >= low) & (keys < high)
