"""Finding a table among rows of cells: below any title, with or without a header and totals."""

import re
import unicodedata
import warnings
from collections import Counter
from math import isclose

import pyarrow as pa

from delm.files.readers.base import File, Options
from delm.tables.names import find_columns
from delm.tables.parsing import MISSING_NUMBERS, Stray, looks_typed, parse_numbers, trimmed

TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_COMMENT = re.compile(r"#+(\s|$)")
_TELLING_ROWS = 100  # no row's value is as large as so many others' together

Row = tuple[int, list[str]]  # the last line that it takes, from 1, and its fields


def is_filled(row: Row) -> bool:
    return any(field.strip(" \t\x1a\xa0") for field in row[1])


def layout_of(
    every: list[Row], width: int, options: Options, file: File
) -> tuple[int, tuple[str, ...]]:
    """Give the number of lines ahead of the first row, and the columns' names."""
    rows = list(filter(is_filled, every))
    first = _first_row(rows, width)
    below = [fields for _, fields in rows[first + 1 :]]
    if _are_units(below, options) and all(map(str.strip, below[0])) and not all(rows[first][1][1:]):
        first += 1  # past headings that each span several columns
    line, cells = rows[first]
    body = [fields for _, fields in rows[first + 1 :]]
    while width > 1 and not any(f[width - 1 : width] not in ([], [""]) for f in [cells, *body]):
        width -= 1  # a delimiter ends every line

    has_header = _is_header(cells, body, options) if options.header is None else options.header
    if has_header:
        columns = _names(cells, body, width, file)
        if _are_units(body, options):
            line = rows[first + 1][0]
            if options.ignores_targets:
                raise ValueError(
                    f"Line {line} of {file} has words among numbers, so it could hold units or be "
                    "a row that needs its output. Remove it, or blank those words."
                )
            warnings.warn(f"Skipped line {line} of {file}, which holds units.", stacklevel=2)
    else:
        columns = _default_names(width, options, file)
        above = [row for row in every if row[0] < line]
        line -= 1 + sum(len(re.findall(r"\r\n?|\n", cell)) for cell in cells)
        if options.ignores_targets and any(len(fields) == width > 1 for _, fields in above):
            line = first = 0  # without a header, those may be rows, and each must have its output
    if first:
        warnings.warn(
            f"Skipped what stands above the table in {file}, from {rows[0][1][0][:60]!r} to line "
            f"{rows[first - 1][0]}.",
            stacklevel=2,
        )
    return line, columns


def rows_of_data(
    rows: list[Row],
    width: int,
    options: Options,
    file: File,
    is_first: bool = True,
    is_last: bool = True,
) -> list[Row]:
    """Leave out blank lines and comments. Where there are targets, also empty rows and totals.

    Without targets every row counts, since its output or its label goes by its place.
    """
    kept = []
    for line, fields in rows:
        if not is_filled((line, fields)):
            if not options.targets and (len(fields) >= width or width == 1):
                kept.append((line, [""] * width))
        elif len(fields) >= width and not "".join(fields[width:]).strip():
            kept.append((line, fields))
        elif not (_COMMENT.match(fields[0]) and (options.targets or len(fields) == 1)):
            raise ValueError(
                f"Line {line:,} of {file} has {len(fields)} fields, not {width}: "
                f"{', '.join(fields)[:80]!r}. Correct or remove it. If the file was cut short, "
                "copy it again."
            )
    if is_last and not options.ignores_targets and kept[1:] and _holds_totals(kept, is_first, file):
        warnings.warn(
            f"Skipped line {kept.pop()[0]:,} of {file}, which holds totals.", stacklevel=2
        )
    return kept


def _holds_totals(rows: list[Row], are_all: bool, file: File) -> bool:
    """Tell a last row of sums from that of a firm named Total."""
    *body, (line, last) = rows
    firsts = {fields[0].strip() for _, fields in body}
    if not TOTAL.fullmatch(last[0].strip()) or last[0].strip() in firsts:
        return False
    if any(map(looks_typed, firsts)) or not any(map(str.strip, last[1:])):
        return True  # no row could be like that
    columns = zip(*(fields for _, fields in rows), strict=False)
    if any(_ends_in_sum(column, mark, are_all) for column in columns for mark in ".,"):
        return True
    if are_all and all(map(str.strip, last[: len(body[-1][1])])):
        return False
    raise ValueError(
        f"Line {line:,} of {file} could be a row or the totals. Remove it, or move it up."
    )


def _ends_in_sum(cells: tuple[str, ...], decimal: str, are_all: bool) -> bool:
    """Whether the last cell is the sum of the others or, if there were more, exceeds that."""
    try:
        numbers = parse_numbers(trimmed(pa.array(cells), MISSING_NUMBERS), decimal, None)
    except Stray:
        return False
    *above, last = numbers.cast(pa.float64()).fill_null(0).to_pylist()
    if are_all:
        return last != 0 and isclose(sum(above), last, rel_tol=1e-3)
    return len(above) >= _TELLING_ROWS and 0 < sum(map(abs, above)) < abs(last)


def _first_row(rows: list[Row], width: int) -> int:
    """Past any title: lines that are comments, too short, or nearly all padding."""
    for i, (_, fields) in enumerate(rows[:-1]):
        filled = [field for field in fields if field.strip()]
        following = [field for field in rows[i + 1][1] if field.strip()]
        if len(filled) > 1 and all(map(looks_typed, filled)):
            return i  # data, however ragged, is never skipped
        is_comment = fields[0].startswith("#") and (
            len(fields) != width or len(filled) == 1 < width
        )
        is_short = len(fields) < width - 1 or len(fields) == 1 < width
        is_padded = (
            len(filled) <= max(1, min(2, width // 3))
            and len(filled) < width
            and not any(map(looks_typed, filled[:1]))
        )
        precedes_header = len(following) >= width - 1 and not any(map(looks_typed, following))
        is_before_short = len(following) <= 2 < width
        if is_comment or is_short or (is_padded and (precedes_header or is_before_short)):
            continue
        if len(fields) == width or not precedes_header:
            return i
    return len(rows) - 1


def _are_units(body: list[list[str]], options: Options) -> bool:
    """Whether the first row has no number, and words over some of several columns of numbers."""
    if len(body) < 4 or any(looks_typed(cell) or re.match(r"\s*[<>≤≥]", cell) for cell in body[0]):
        return False
    columns = zip(*body[:30], strict=False)
    over = [
        first.strip() for first, *rest in columns if 2 * sum(map(looks_typed, rest)) > len(rest)
    ]
    return len(over) > 1 and not MISSING_NUMBERS.union(options.na).issuperset(over)


def _is_header(cells: list[str], body: list[list[str]], options: Options) -> bool:
    cells = [cell.strip() for cell in cells]
    known = [name for name in (*options.targets, *options.expected.fields) if not looks_typed(name)]
    if any(place is not None for place in find_columns(known, list(dict.fromkeys(cells)))):
        return True
    kinds, layouts = options.expected.fields, options.expected.layouts
    had_header = bool(kinds and layouts) and layouts[0][0] != "0"
    if had_header and kinds.keys() <= set(cells):
        return True  # names such as years or wavelengths
    under = [[row[i].strip() for row in body if i < len(row)] for i in range(len(cells))]
    present = [[value for value in column if value not in MISSING_NUMBERS] for column in under]
    is_typed = [2 * sum(map(looks_typed, column[:30])) > len(column[:30]) for column in present]
    over_typed = [cell for cell, typed in zip(cells, is_typed, strict=True) if typed]
    words = [cell for cell in over_typed if cell not in MISSING_NUMBERS and not looks_typed(cell)]
    if words:
        # One word among many numbers is a stray one, which the reader will name.
        return len(words) > 1 or len(over_typed) <= 3 or cells[0] in words
    numbered = [cell for cell in cells if cell]
    if len(numbered) > 2 and numbered == [str(i) for i in range(len(numbered))]:
        if not any("." in value for column in present for value in column[:1]):
            raise ValueError(
                "The first row counts 0, 1, 2, as a header may. Pass --header or --no-header."
            )
        return True  # as pandas writes
    if over_typed or not body:
        return not any(map(looks_typed, cells))
    return not any(cell in column for cell, column in zip(cells, present, strict=True))


def _names(cells: list[str], body: list[list[str]], width: int, file: File) -> tuple[str, ...]:
    names = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in cells][:width]
    names[0] = names[0].removeprefix("# ")
    if len(names) == width - 1 and len({row[0] for row in body}) == len(body):
        names.insert(0, "")  # R leaves its row names without a heading
    if len(names) < width:
        raise ValueError(
            f"The header of {file} has {len(names)} fields, but most rows have {width}. "
            "Complete it, or check --delimiter."
        )
    names = [name or f"Unnamed: {i}" for i, name in enumerate(names)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"More than one column of {file} is named {repeated[0]!r}. Rename all but one, or "
            "pass --no-header if the first row is data."
        )
    return tuple(names)


def _default_names(width: int, options: Options, file: File) -> tuple[str, ...]:
    layouts = options.expected.layouts
    if not layouts:
        return tuple(map(str, range(width)))
    for layout in layouts:
        if len(layout) == width:
            if not all(name.isdecimal() for name in layout):
                warnings.warn(
                    f"{file} has no header, so its columns are taken in the order of training.",
                    stacklevel=2,
                )
            return tuple(layout)
    raise ValueError(
        f"{file} has no header, and its {width} columns are not the {len(layouts[0])} that are "
        "expected. Add a header, or pass --header if it has one."
    )
