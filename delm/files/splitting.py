"""Choosing the test rows of a conversion, as they stream past."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from delm.data.splits import ByColumn, is_within
from delm.files.growing import Growing
from delm.files.readers.base import Piece
from delm.tables.frames import to_pandas
from delm.tables.names import find_named

# Marks the test rows among that many more.
Chooser = Callable[[int], np.ndarray]


def at_random(share: float, seed: list[int]) -> Chooser:
    rng = np.random.default_rng(seed)
    return lambda n_rows: rng.random(n_rows) < share


@contextmanager
def by_column(
    rule: ByColumn, name: str, pieces: Iterator[Piece], share: float, output: Growing
) -> Iterator[Chooser]:
    """Read every row's key into a file, and find the test keys, unless the output knows them."""
    histogram = rule.counted(np.empty(0))
    n_rows = 0
    flag = f"--{rule.kind.replace('_', '-')}"
    with tempfile.TemporaryFile() as file:
        for piece in pieces:
            if not isinstance(piece.X, pa.Table):
                raise ValueError(f"{flag} names a column of a table. Use delm.train_test_split.")
            (name,) = find_named([name], piece.X.column_names, flag, "The input")
            column = to_pandas(piece.X.select([name]))[name]
            if not n_rows and rule.kind == "order_by":
                rule = replace(rule, zero=output.zero(rule.suited_to(column).zero))
            file.write((keys := rule.keys(column)).tobytes())
            histogram.merge(rule.counted(keys))
            n_rows += len(keys)
        split = {"column": name, "kind": rule.kind, "seed": rule.seed}
        ends = output.test_range(split, lambda: rule.test_range(histogram, share * n_rows))
        file.seek(0)
        yield lambda count: is_within(np.frombuffer(file.read(8 * count)), *ends)
