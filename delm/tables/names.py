"""Find a table's columns by name, tolerating differences in case and spacing."""

import re
import reprlib
from collections.abc import Iterable, Sequence

from delm.input_types import ColumnName

MOST_COLUMNS = 100_000
_ID = re.compile(
    r"(?i:unnamed\W*\d*|\W*|\d+|no\.?|idx|index|level.0|row(.?(id|index|names?|no|num|number))?)"
    r"|(?i:(.*[\W_])?id|id[\W_].*)|.*[a-z](Id|ID)"
)


def require_few_columns(count: int, table: object) -> None:
    if count > MOST_COLUMNS:
        raise ValueError(
            f"{table} has {count:,} columns, and the limit for a table is {MOST_COLUMNS:,}. Drop "
            "some, or use an array, such as NumPy's or a .npy file."
        )


def is_id_name(name: ColumnName) -> bool:
    """Check whether a column's name is blank, or suggests an id or a row index."""
    return bool(_ID.fullmatch(str(name)))


def matching_positions(
    wanted: Sequence[ColumnName], found: Sequence[ColumnName] | None, name: str
) -> list[int] | None:
    """Return each `wanted` name's position in `found`, or None to keep the columns as they are."""
    if found is None or found == wanted:
        return None
    if not (has_names(wanted) and has_names(found)) and set(found) != set(wanted):
        return None
    places = find_columns(wanted, found)
    if lacking := [each for each, i in zip(wanted, places, strict=True) if i is None]:
        raise ValueError(
            f"The {'feature' if name.startswith('X') else 'target'} names should match those that "
            f"were passed during fit, but {name} lacks {reprlib.repr(lacking)}. It has "
            f"{reprlib.repr(found)}. Add or rename."
        )
    return [i for i in places if i is not None]


def has_names(columns: Iterable[ColumnName]) -> bool:
    """Check whether any column label is text. Numbers and dates may only be positions."""
    return any(
        has_names(name) if isinstance(name, tuple) else isinstance(name, str) for name in columns
    )


def find_columns(wanted: Sequence[ColumnName], columns: Sequence[ColumnName]) -> list[int | None]:
    """Return each name's position (or None), ignoring case and spacing if no exact match exists."""

    def loosely(name: ColumnName) -> str:
        return "_".join(str(name).casefold().replace("_", " ").split())

    exact: dict[ColumnName, list[int]] = {}
    loose: dict[str, list[int]] = {}
    taken = set(wanted)
    for i, name in enumerate(columns):
        exact.setdefault(name, []).append(i)
        if name not in taken:
            loose.setdefault(loosely(name), []).append(i)
    found = [exact.get(name) or loose.get(loosely(name), []) for name in wanted]
    for name, places in zip(wanted, found, strict=True):
        if len(places) > 1:
            raise ValueError(f"More than one column is named {name!r}. Rename all but one.")
    return [places[0] if places else None for places in found]


def find_named(wanted: Sequence[str], columns: Sequence[str], flag: str, file: object) -> list[str]:
    """Resolve names, indices (which may be negative) or "a,b" lists to the actual column names."""
    names = []
    for name, place in zip(wanted, find_columns(wanted, columns), strict=True):
        if place is not None:
            names.append(columns[place])
        elif "," in name:
            names += find_named([part.strip() for part in name.split(",")], columns, flag, file)
        elif name.removeprefix("-").isdecimal() and -len(columns) <= int(name) < len(columns):
            names.append(columns[int(name)])
        else:
            listed = reprlib.Repr()
            listed.maxlist = 30
            raise ValueError(
                f"{file} has no column {name!r} for {flag}. Its columns are "
                f"{listed.repr(list(columns))}; a number counts them from 0, and -1 is the last."
            )
    return names
