"""Joining separately stored targets to their rows, by shared id columns or by position."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from delm.files.readers.base import File, OpenFile, Piece
from delm.storage.tables import KEPT
from delm.tables.frames import category_keys, to_pandas
from delm.tables.names import find_columns, is_id_name


def shared_columns(rows: OpenFile, labels: OpenFile) -> dict[str, str]:
    """Return the columns to join on: all that both files have, as {labels' name: rows' name}."""
    places = find_columns(labels.columns, rows.columns)
    found = zip(labels.columns, places, strict=True)
    shared = {name: rows.columns[i] for name, i in found if i is not None and not name.isdecimal()}
    return shared if len(shared) < len(labels.columns) else {}


def by_ids(rows: OpenFile, labels: OpenFile, ids: dict[str, str], file: File) -> OpenFile:
    """Join labels to rows by the `ids` columns, which both files must have read with `keep`."""
    table = pa.concat_tables(piece.X for piece in labels.pieces)
    index = _keys(table, list(ids))
    if not index.is_unique:
        raise ValueError(
            f"{file} has {', '.join(index[index.duplicated()][0])} more than once in "
            f"{' and '.join(map(repr, ids))}, so its labels cannot be matched by these ids. Remove "
            "the repeats, or remove that column to take the labels in order."
        )
    names = [name for name in labels.columns if name not in ids]

    def pieces() -> Iterator[Piece]:
        for piece in rows.pieces:
            places = index.get_indexer(_keys(piece.X, list(ids.values())))
            X = piece.X.drop_columns([name + KEPT for name in ids.values()])
            for name in names:
                X = X.append_column(
                    table.field(name), table[name].take(pa.array(places, mask=places < 0))
                )
            yield Piece(X)

    return replace(rows, pieces=pieces(), columns=[*rows.columns, *names], targets=names)


def _keys(table: pa.Table, names: list[str]) -> pd.MultiIndex:
    frame = to_pandas(table.select([name + KEPT for name in names]))
    found = (category_keys(column) for _, column in frame.items())
    return pd.MultiIndex.from_arrays([np.array(keys, object)[codes] for codes, keys in found])


def without_counter(labels: OpenFile, rows: OpenFile, file: File) -> Iterator[np.ndarray]:
    """Stream a labels file as arrays to pair by position, dropping any row-number column.

    Raise if a column looks like ids, because the rows might then be in another order.
    """
    if len(labels.columns) < 2:
        yield from (np.asarray(p.X.to_pandas() if labels.columns else p.X) for p in labels.pieces)
        return
    frame = pa.concat_tables(piece.X for piece in labels.pieces).to_pandas()
    for i, (name, column) in enumerate(list(frame.items())):
        is_number = column.dtype.kind in "if"
        is_whole = is_number and (column % 1 == 0).all()
        is_counter = is_whole and (np.diff(column) == 1).all()
        # If the rows are a table, a named counter could be sorted ids of rows in another order.
        if is_counter and (not rows.columns or name.startswith("Unnamed")):
            del frame[name]
        elif (
            column.is_unique
            and (is_whole or not is_number)
            and (not i or is_counter or is_id_name(name))
        ):
            raise ValueError(
                f"Column {name!r} of {file} looks like ids, but the rows have no such column. "
                "Give it the name that it has there, or remove it to take the labels in order."
            )
    yield frame.to_numpy()


def by_position(source: OpenFile, labels: Iterator[np.ndarray], name: object) -> OpenFile:
    """Attach labels to a file's rows in order. The two streams may have different batch sizes."""

    def pieces() -> Iterator[Piece]:
        held = next(labels, np.empty(0))
        for piece in source.pieces:
            while len(held) < len(piece) and (more := next(labels, None)) is not None:
                held = np.concatenate([held, more])
            y, held = held[: len(piece)], held[len(piece) :]
            if len(y) < len(piece):
                raise ValueError(f"{name} has more rows than targets. Check which arrays they are.")
            yield Piece(piece.X, y[:, 0] if y.shape[1:] == (1,) else y)
        if len(held) or any(map(len, labels)):
            raise ValueError(f"{name} has fewer rows than targets. Each sample must be one row.")

    return replace(source, pieces=pieces())
