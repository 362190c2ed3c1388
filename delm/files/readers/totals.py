"""Telling a table's last row from a line of totals, by the sums of the rows above it."""

import re
from contextlib import suppress
from math import isclose

import numpy as np
import pyarrow as pa

from delm.tables.parsing import Stray
from delm.tables.schema import Field

_LABEL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)
# Totals are often summed from more digits than the rows show.
_ROUNDING = 1e-3


class Totals:
    """The sum and the largest value of each numeric column, over the rows so far."""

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

    def are_in(self, line: dict[str, pa.Array]) -> bool | None:
        """Whether a line's numbers are the sums. None if it could be either totals or a row."""
        numbers = {}
        for name, field in self._fields.items():
            with suppress(Stray):  # such as the word that labels the line
                numbers[name] = field.cast(line[name])[0].as_py()
        # A sum that is shown as zero, though the rows add up to more, is no sum.
        has_false_zero = any(value == 0 and self._sums[name] for name, value in numbers.items())
        numbers = {name: value for name, value in numbers.items() if value}
        is_labelled = any(_LABEL.fullmatch(str(cell[0])) for cell in line.values())
        n_filled = sum(cell[0].as_py() not in (None, "") for cell in line.values())
        # A value that is no larger than one row's can equal the sum by chance, as can 3 after 1, 2.
        stand_out = {name for name, value in numbers.items() if abs(value) > self._largest[name]}
        sums = {k for k, v in numbers.items() if isclose(v, self._sums[k], rel_tol=_ROUNDING)}
        if is_labelled and (sums & stand_out or len(sums) == len(numbers) > 0 or n_filled == 1):
            return True
        if is_labelled and n_filled < len(line):
            return None
        if self._n_rows < 3 or not sums & stand_out or 2 * len(sums) < len(numbers):
            return False
        # One number can equal its column's sum by chance, in a line that is otherwise a whole row.
        may_be_chance = has_false_zero or (len(sums) == 1 and n_filled == len(line))
        return True if len(sums) == len(numbers) and not may_be_chance else None
