"""Rules that say which rows are for testing: at random, by group, or by order."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from delm.maths.hashing import scramble
from delm.maths.histograms import Histogram
from delm.tables.frames import as_numbers, category_keys, to_arrow
from delm.tables.schema import Field
from delm.tables.type_inference import TypeEvidence

_RUN_ROWS = 2**16
_BINS = 2**16
_NEAR_ENOUGH = 0.1  # as a share of the test rows that were asked for
FIRST_VALUES = 2**16  # that a rule is suited to


def at_random(rows: range, n_rows: int, n_test: int, seed: int) -> np.ndarray:
    """Mark those of the rows that are among `n_test` chosen from all, whatever the chunks."""
    runs = [np.empty(0, bool)]
    for start in range(first := rows.start - rows.start % _RUN_ROWS, rows.stop, _RUN_ROWS):
        stop = min(start + _RUN_ROWS, n_rows)
        count = n_test * stop // n_rows - n_test * start // n_rows
        runs.append(np.random.default_rng([seed, start]).permutation(stop - start) < count)
    return np.concatenate(runs)[rows.start - first : rows.stop - first]


@dataclass(frozen=True)
class ByColumn:
    """Gives each row a key. The highest are for testing, and equal keys stay together.

    `kind` is "groups", for which a key is a hash of the value, or "order_by", for which it is the
    value less `zero`. `spelling` is that of dates which come as text.
    """

    kind: str
    seed: int
    zero: int = 0
    spelling: str = ""

    def suited_to(self, firsts: Any) -> "ByColumn":
        """Learn from the first values how dates are spelt, and a zero for long numbers."""
        column = pd.Series(firsts).dropna()
        if self.kind == "groups" or column.empty:
            return self
        if pd.api.types.is_string_dtype(column):
            return replace(self, spelling=TypeEvidence().add(to_arrow(column)).vote("date") or "")
        is_long = column.dtype.kind in "iu" and abs(int(column.iloc[0])) > 2**52
        return replace(self, zero=int(column.iloc[0])) if is_long else self

    def keys(self, values: Any) -> np.ndarray:
        if np.ndim(values) != 1:
            raise ValueError(f"{self.kind} must be a column's name, or one value for each row.")
        column = pd.Series(values).rename(getattr(values, "name", None) or self.kind)
        if self.kind == "groups":
            codes, names = category_keys(column)
            hashes = pd.util.hash_array(np.array(names, object), categorize=False)
            return (scramble(hashes ^ scramble(np.array([self.seed], np.uint64))) / 2.0**64)[codes]
        if self.zero and column.dtype.kind in "iu" and column.notna().all():
            return np.asarray(column.to_numpy(object) - self.zero, np.float64)
        is_number = TypeEvidence().add(to_arrow(column[:1000])).kind(is_typed=False) in (
            "number",
            None,
        )
        field = Field("number") if is_number else Field("date", "UTC", self.spelling)
        keys = as_numbers(column, field)
        if not np.isfinite(keys).all():
            raise ValueError(
                f"order_by has a gap in {column.name!r}. Drop such rows, or fill it in."
            )
        return keys

    @staticmethod
    def counted(keys: np.ndarray) -> Histogram:
        histogram = Histogram(_BINS)
        histogram.add(keys, np.ones((len(keys), 1)))
        return histogram

    def test_range(self, histogram: Histogram, n_test: float) -> list[float]:
        """Give the lowest test key that brings the test rows nearest to `n_test`.

        If a large group stands in the way, also give a key that all the test keys are below.
        """
        edges, counts = histogram.bins()
        if len(edges) < 2:
            raise ValueError(f"{self.kind} has one value in all the rows, so it cannot split them.")
        below = np.r_[0, counts[:, 0].cumsum()]
        stops = np.arange(len(edges), 0, -1)[: None if self.kind == "groups" else 1]
        starts = (below[1:] / 2 + below[:-1] / 2).searchsorted(below[stops] - n_test)
        starts = np.clip(starts, stops == len(edges), stops - 1)
        misses = np.abs(below[stops] - below[starts] - n_test)
        best = np.argmax(misses <= max(misses.min(), _NEAR_ENOUGH * n_test))
        return [float(edges[starts[best]]), *edges[stops[best] :][:1].tolist()]


def is_within(keys: np.ndarray, low: float, high: float = np.inf) -> np.ndarray:
    return (keys >= low) & (keys < high)
