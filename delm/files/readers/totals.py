"""Detecting whether a table's last line holds column totals, by summing the rows above it."""

import re
from contextlib import suppress
from math import isclose

import numpy as np
import pyarrow as pa

from delm.tables.parsing import ParseError
from delm.tables.schema import Field

_LABEL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)
# The relative tolerance, since totals are often summed from more digits than the rows show.
_ROUNDING = 1e-3


class Totals:
    """The running sum and the largest absolute value of each numeric column."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self._fields, self._n_rows = fields, 0
        self._sums, self._largest = dict.fromkeys(fields, 0.0), dict.fromkeys(fields, 0.0)

    def add(self, columns: dict[str, pa.ChunkedArray], n_rows: int) -> None:
        self._n_rows += n_rows
        for name in self._fields:
            values = np.nan_to_num(columns[name].to_numpy().astype(float), posinf=0, neginf=0)
            with np.errstate(over="ignore", invalid="ignore"):
                self._sums[name] += values.sum()
            self._largest[name] = np.abs(values).max(initial=self._largest[name])

    def matches(self, line: dict[str, pa.Array]) -> bool | None:
        """Return True if `line` holds the totals, False if it is data, and None if unsure."""
        numbers = {}
        for name, field in self._fields.items():
            with suppress(ParseError):  # such as the word that labels the line
                numbers[name] = field.cast(line[name])[0].as_py()
        # A zero below a column whose sum is not zero suggests that the line is data.
        has_false_zero = any(value == 0 and self._sums[name] for name, value in numbers.items())
        numbers = {name: value for name, value in numbers.items() if value}
        is_labelled = any(_LABEL.fullmatch(str(cell[0])) for cell in line.values())
        n_filled = sum(cell[0].as_py() not in (None, "") for cell in line.values())
        # Only a value larger than every row's is evidence. Smaller ones can match a sum by chance.
        stand_out = {name for name, value in numbers.items() if abs(value) > self._largest[name]}
        sums = {k for k, v in numbers.items() if isclose(v, self._sums[k], rel_tol=_ROUNDING)}
        if is_labelled and (sums & stand_out or len(sums) == len(numbers) > 0 or n_filled == 1):
            return True
        if is_labelled and n_filled < len(line):
            return None
        # With under three rows a match means little: 3 may simply follow 1 and 2.
        if self._n_rows < 3 or not sums & stand_out or 2 * len(sums) < len(numbers):
            return False
        # One number can equal its column's sum by chance, in a line with no empty cells.
        may_be_chance = has_false_zero or (len(sums) == 1 and n_filled == len(line))
        return True if len(sums) == len(numbers) and not may_be_chance else None
