"""Choosing which rows `delm.convert` sends to the test set, as the rows stream past."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from delm.data.splits import ByColumn, is_within
from delm.files.growing import GrowingDataset
from delm.files.readers.base import Piece
from delm.tables.frames import to_pandas
from delm.tables.names import find_named

# Given n, returns a mask of the test rows among the next n rows of the stream.
RowSplitter = Callable[[int], np.ndarray]


def at_random(fraction: float, seed: list[int]) -> RowSplitter:
    rng = np.random.default_rng(seed)
    return lambda n_rows: rng.random(n_rows) < fraction


@contextmanager
def by_column(
    rule: ByColumn, name: str, pieces: Iterator[Piece], fraction: float, output: GrowingDataset
) -> Iterator[RowSplitter]:
    """Yield a splitter that picks about `fraction` of the rows as test rows, by column `name`.

    A first pass over `pieces` saves each row's key (a hash of its group, or its place in the order)
    to a temporary file. Test rows are those with keys in one range, which an append takes from
    `output`.
    """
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
                rule = replace(rule, zero=output.key_origin(rule.suited_to(column).zero))
            keys = rule.keys(column)
            file.write(keys.tobytes())
            histogram.merge(rule.counted(keys))
            n_rows += len(keys)
        split = {"column": name, "kind": rule.kind, "seed": rule.seed}
        ends = output.test_range(split, lambda: rule.test_range(histogram, fraction * n_rows))
        file.seek(0)
        yield lambda count: is_within(np.frombuffer(file.read(8 * count)), *ends)
