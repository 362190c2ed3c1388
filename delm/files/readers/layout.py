"""Finding where a table starts in a text file or sheet, and whether it has a header."""

import re
import reprlib
import unicodedata
import warnings
from itertools import chain, count

from delm.files.readers.base import File, Options
from delm.tables.names import find_columns
from delm.tables.parsing import MISSING_NUMBERS, is_number_or_date

_COMMENT = re.compile(r"#+(\s|$)|```")

Row = tuple[int, list[str]]  # a row's line number, counted from 1, and its fields


def is_filled(row: Row) -> bool:
    return any(field.strip(" \t\x1a\xa0") for field in row[1])


def layout_of(
    sample: list[Row], width: int, options: Options, file: File
) -> tuple[int, tuple[str, ...]]:
    """Return the number of lines before the data, and the column names, given the first rows."""
    sample = [row for row in sample if row[0] not in options.skip_lines]
    rows = list(filter(is_filled, sample))
    if not rows:
        raise ValueError(f"{file} is empty.")
    first = _first_row(rows, width)
    below = [fields for _, fields in rows[first + 1 :]]
    if below[1:] and not all(rows[first][1][1:]) and _is_complete_header(below[0], below[1:]):
        first += 1  # skip a row of group headings, each of which spans several columns
    line, cells = rows[first]
    body = [fields for _, fields in rows[first + 1 :]]
    while width > 1 and not any(f[width - 1 : width] not in ([], [""]) for f in [cells, *body]):
        width -= 1  # a delimiter ends every line

    has_header = _is_header(cells, body, options) if options.header is None else options.header
    if has_header:
        columns = _names(cells, body, width, options, file)
    else:
        columns = _default_names(width, options, file)
        above = [row for row in sample if row[0] < line]
        line -= 1 + sum(len(re.findall(r"\r\n?|\n", cell)) for cell in cells)
        if options.ignores_targets and any(len(fields) == width > 1 for _, fields in above):
            line = first = 0  # the lines above may be data, and every row must get a prediction
    if first:
        warnings.warn(
            f"Skipped what stands above the table in {file}, from {rows[0][1][0][:60]!r} to line "
            f"{rows[first - 1][0]}.",
            stacklevel=2,
        )
    return line, columns


def rows_of_data(rows: list[Row], width: int, options: Options, file: File) -> list[Row]:
    """Drop skipped lines, blank lines and comments, and raise if a row's width is wrong.

    A row of empty fields is dropped only if the file has targets. Otherwise it is kept, because
    outputs and labels are matched to rows by position.
    """
    kept = []
    for line, fields in rows:
        if line in options.skip_lines:
            continue
        if not is_filled((line, fields)):
            if not options.targets and (len(fields) >= width or width == 1):
                kept.append((line, [""] * width))
        elif len(fields) >= width and not "".join(fields[width:]).strip():
            kept.append((line, fields))
        elif not (_COMMENT.match(fields[0]) and (options.targets or len(fields) == 1)):
            raise ValueError(
                f"Line {line:,} of {file} has {len(fields)} fields, not {width}: "
                f"{', '.join(fields)[:80]!r}. Correct it, or pass --skip-line {line} if it is "
                "not data. If the file was cut short, copy it again."
            )
    return kept


def _first_row(rows: list[Row], width: int) -> int:
    """Return the index of the first row that is not a title: a comment, short or nearly empty."""
    for i, (_, fields) in enumerate(rows[:-1]):
        filled = [field for field in fields if field.strip()]
        following = [field for field in rows[i + 1][1] if field.strip()]
        if len(filled) > 1 and all(map(is_number_or_date, filled)):
            return i  # data, however ragged, is never skipped
        is_comment = fields[0].startswith("#") and (
            len(fields) != width or len(filled) == 1 < width
        )
        is_short = len(fields) < width - 1 or len(fields) == 1 < width
        is_padded = (
            len(filled) <= max(1, min(2, width // 3))
            and len(filled) < width
            and not any(map(is_number_or_date, filled[:1]))
        )
        precedes_header = len(following) >= width - 1 and not any(map(is_number_or_date, following))
        is_before_short = len(following) <= 2 < width
        if is_comment or is_short or (is_padded and (precedes_header or is_before_short)):
            continue
        if len(fields) == width or not precedes_header:
            return i
    return len(rows) - 1


def _cells_above_numbers(cells: list[str], body: list[list[str]]) -> list[str]:
    """Return the `cells` whose columns in `body` hold mostly numbers or dates."""
    columns = ([row[i] for row in body[:30] if i < len(row)] for i in range(len(cells)))
    present = ([v for v in column if v.strip() not in MISSING_NUMBERS] for column in columns)
    is_typed = (2 * sum(map(is_number_or_date, column)) > len(column) for column in present)
    return [cell.strip() for cell, typed in zip(cells, is_typed, strict=True) if typed]


def _is_complete_header(cells: list[str], body: list[list[str]]) -> bool:
    """Return whether all `cells` are words, and several are above columns of numbers or dates."""
    are_words = not any(
        is_number_or_date(cell) or cell.strip() in MISSING_NUMBERS for cell in cells
    )
    return are_words and len(_cells_above_numbers(cells, body)) > 1


def _is_header(cells: list[str], body: list[list[str]], options: Options) -> bool:
    """Guess whether `cells` is a header, from the expected names and the rows in `body`."""
    cells = [cell.strip() for cell in cells]
    known = [
        name for name in (*options.targets, *options.expected.fields) if not is_number_or_date(name)
    ]
    if any(place is not None for place in find_columns(known, list(dict.fromkeys(cells)))):
        return True
    kinds, layouts = options.expected.fields, options.expected.layouts
    had_header = bool(kinds and layouts) and layouts[0][0] != "0"
    if had_header and kinds.keys() <= set(cells):
        return True  # the expected names look like numbers, such as years or wavelengths
    under = [[row[i].strip() for row in body if i < len(row)] for i in range(len(cells))]
    present = [[value for value in column if value not in MISSING_NUMBERS] for column in under]
    above_numbers = _cells_above_numbers(cells, body)
    words = [
        cell
        for cell in above_numbers
        if cell not in MISSING_NUMBERS and not is_number_or_date(cell)
    ]
    if words:
        # A single word among many numbers is a bad value, which the reader will report.
        return len(words) > 1 or len(above_numbers) <= 3 or cells[0] in words
    numbered = [cell for cell in cells if cell]
    if len(numbered) > 2 and numbered == [str(i) for i in range(len(numbered))]:
        if not any("." in value for column in present for value in column[:1]):
            raise ValueError(
                "The first row counts 0, 1, 2, as a header may. Pass --header or --no-header."
            )
        return True  # pandas' default column names
    if above_numbers or not body:
        return not any(map(is_number_or_date, cells))
    return not any(cell in column for cell, column in zip(cells, present, strict=True))


def _names(
    cells: list[str], body: list[list[str]], width: int, options: Options, file: File
) -> tuple[str, ...]:
    """Return a header's column names, with whitespace normalised and duplicates numbered."""
    names = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in cells][:width]
    names[0] = names[0].removeprefix("# ")
    if len(names) == width - 1 and len({row[0] for row in body}) == len(body):
        names.insert(0, "")  # R leaves its row names without a heading
    if len(names) < width:
        raise ValueError(
            f"The header of {file} has {len(names)} fields, but most rows have {width}. "
            "Complete it, or check the delimiter."
        )
    distinct: dict[str, None] = {}
    for i, name in enumerate(names):
        # Name empty and repeated headings as pandas does.
        candidates = chain([name or f"Unnamed: {i}"], (f"{name}.{n}" for n in count(1)))
        own = next(each for each in candidates if each not in distinct)
        distinct[own] = None
        is_target = name and own != name and find_columns(options.targets, [name]).count(0)
        if is_target and own not in options.drop:
            raise ValueError(
                f"More than one column of {file} is named {name!r}, which is the target. To take "
                f"the first, pass --drop {own!r}."
            )
    return tuple(distinct)


def _default_names(width: int, options: Options, file: File) -> tuple[str, ...]:
    """Name the columns of a file with no header: by the expected names, or else by number."""
    layouts = options.expected.layouts
    if not layouts:
        return tuple(map(str, range(width)))
    for layout in layouts:
        if len(layout) == width:
            if options.header is None and not all(name.isdecimal() for name in layout):
                raise ValueError(
                    f"{file} has no header, so nothing tells which column is which. Add one, or "
                    f"pass --no-header if they are {reprlib.repr(list(layout))}, in that order."
                )
            return tuple(layout)
    raise ValueError(
        f"{file} has no header, and its {width} columns are not the {len(layouts[0])} that are "
        "expected. Add a header."
    )
