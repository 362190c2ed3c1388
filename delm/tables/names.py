"""Finding columns by their names."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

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


def names_an_id(name: Any) -> bool:
    """Whether a column has no real name, or that of an id or an index."""
    return bool(_ID.fullmatch(str(name)))


def places_of(wanted: list[Any], found: list[Any] | None, name: str) -> list[int] | None:
    """Where each wanted name is among those found. None if they are to be taken as they stand."""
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


def has_names(columns: Sequence[Any]) -> bool:
    """Whether they are more than numbers or dates, which may only count the columns."""
    return any(
        has_names(name) if isinstance(name, tuple) else isinstance(name, str) for name in columns
    )


def find_columns(wanted: Sequence[Any], columns: Sequence[Any]) -> list[int | None]:
    """The place of each name: as it is spelt or else, if only one fits, in any case or spacing."""

    def loosely(name: Any) -> str:
        return "_".join(str(name).casefold().replace("_", " ").split())

    exact: dict[Any, list[int]] = {}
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
    """Columns by name, in any case; or by number, from 0 or from the end. "a,b" may name two."""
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
