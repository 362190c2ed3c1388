"""Working out how a text table was saved: encoding, delimiter, title lines and header."""

import codecs
import csv
import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import charset_normalizer

from delm.data.labels import find_columns
from delm.files.readers.base import File, Options
from delm.files.readers.values import MISSING_NUMBERS, looks_typed

LONGEST_LINE = 2 * 2**20
WHITESPACE = " "
_DELIMITERS = "\t;|,"  # where two fit alike, a comma is the likelier to be inside a value
_SAMPLE_ROWS = 300
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_QUOTED_NUMBER = re.compile(r"(^|[,;\t])'[-\d.]+'([,;\t]|\r?$)", re.MULTILINE)

Row = tuple[int, list[str]]  # the last line that it takes, from 1, and its fields


@dataclass(frozen=True)
class Dialect:
    """`n_skipped` lines come before the first row. `is_irregular` asks for the lenient parser."""

    delimiter: str
    n_skipped: int = 0
    columns: tuple[str, ...] = ()
    is_irregular: bool = False
    quote: str = '"'

    def rows(self, text: str, empty: list[int] | None = None) -> Iterator[Row]:
        """Those that hold anything. `empty` gets the lines of those that have only empty cells."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        if self.delimiter == WHITESPACE:
            text = text.replace("\t", " ")
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter,
            quotechar=self.quote,
            skipinitialspace=True,
        )
        for fields in reader:
            if any(field.strip(" \t\x1a\xa0") for field in fields):
                yield reader.line_num, fields
            elif empty is not None and len(fields) == len(self.columns):
                empty.append(reader.line_num)


def detect_encoding(start: bytes) -> str | None:
    """Name UTF-16 or UTF-32. None is for UTF-8, in which any other byte counts as Windows-1252."""
    if b"\0" not in start:  # which a delimiter has in any wide encoding
        return "utf-8-sig" if start.startswith(codecs.BOM_UTF8) else None
    found = charset_normalizer.from_bytes(start, cp_isolation=_WIDE_ENCODINGS).best()
    return found.encoding if found else None


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("delm-windows", _as_windows)


def decode(content: bytes) -> str:
    return content.decode("utf-8", "delm-windows")


def sniff(text: str, options: Options, file: File) -> Dialect:
    """From the first lines of a file."""
    if "\0" in text[:4000] or re.match(r"\s*([\[{]\s*[\"{]|<[?!a-z]+[ >])", text):
        raise ValueError(
            f"{file} is in no format that delm reads, or is text in an encoding that --encoding "
            "must name. See delm convert --help."
        )
    declared = re.match(r'"?sep=(.)"?\s*[\r\n]', text)
    earlier = options.expected.reading.get("delimiter", ())
    delimiter = options.delimiter or (
        declared[1] if declared else _likeliest_delimiter(text, *earlier)
    )
    dialect = Dialect(
        delimiter, quote="'" if _QUOTED_NUMBER.search(text) and '"' not in text else '"'
    )
    rows = [row for row in _sample(dialect, text) if not (declared and row[0] == 1)]
    if not rows:
        raise ValueError(f"{file} is empty.")
    width = _usual_width(rows, delimiter)
    first = _first_row(rows, width)
    below = [fields for _, fields in rows[first + 1 :]]
    if _are_units(below) and all(map(str.strip, below[0])) and not all(rows[first][1][1:]):
        first += 1  # past headings that each span several columns
    line, cells = rows[first]
    body = [fields for _, fields in rows[first + 1 :]]
    while width > 1 and not any(f[width - 1 : width] not in ([], [""]) for f in [cells, *body]):
        width -= 1  # a delimiter ends every line

    has_header = _is_header(cells, body, options) if options.header is None else options.header
    if has_header:
        columns = _names(cells, body, width, file)
        if _are_units(body):
            line = rows[first + 1][0]
            warnings.warn(f"Skipped line {line} of {file}, which holds units.", stacklevel=2)
    else:
        columns = _default_names(width, options, file)
        line -= 1 + sum(len(re.findall(r"\r\n?|\n", cell)) for cell in cells)
    if first:
        warnings.warn(
            f"Skipped what stands above the table in {file}, from {rows[0][1][0][:60]!r} to line "
            f"{rows[first - 1][0]}.",
            stacklevel=2,
        )
    is_irregular = (
        delimiter == WHITESPACE
        or dialect.quote == "'"
        or bool(re.search(re.escape(delimiter) + ' +"', text))
    )
    return replace(dialect, n_skipped=line, columns=columns, is_irregular=is_irregular)


def _sample(dialect: Dialect, text: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # a wrong delimiter can leave a quote open
        rows.extend(islice(dialect.rows(text), _SAMPLE_ROWS))
    return rows


def _usual_width(rows: list[Row], delimiter: str) -> int:
    counts = Counter(len(_without_padding(fields, delimiter)) for _, fields in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 2), width))


def _without_padding(fields: list[str], delimiter: str) -> list[str]:
    return fields[:-1] if delimiter == WHITESPACE and not fields[-1] else fields


def _likeliest_delimiter(text: str, earlier: str = "") -> str:
    def fit(delimiter: str) -> float:
        rows = _sample(Dialect(delimiter), text)
        if not rows or (width := _usual_width(rows, delimiter)) == 1:
            return 0
        alike = [f for _, f in rows if len(_without_padding(f, delimiter)) == width]
        if delimiter == WHITESPACE and not any(map(looks_typed, alike[-1])):
            return 0
        # Splitting at a decimal comma leaves the true delimiter between digits.
        is_torn = any(re.search(r"\d\s*[;\t|]\s*[-\d]", field) for field in alike[-1])
        return len(alike) / len(rows) / (1 + is_torn)

    fits = {delimiter: fit(delimiter) for delimiter in earlier * (len(earlier) == 1) + _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    # Columns that were lined up by eye mix spaces and tabs, or repeat the tabs.
    is_by_eye = best == "\t" and (
        fits[best] < 1 or re.search(r"(?m)(^|\t)[-\d.]+\.\d+ +[-\d.]+\s", text)
    )
    if fits[best] <= 0.5 < fit(WHITESPACE) or (is_by_eye and fit(WHITESPACE) == 1):
        return WHITESPACE
    return best if fits[best] else ","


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


def _are_units(body: list[list[str]]) -> bool:
    """Whether the first row has no number, and words over some of several columns of numbers."""
    if len(body) < 4 or any(map(looks_typed, body[0])):
        return False
    columns = zip(*body[:30], strict=False)
    over = [
        first.strip() for first, *rest in columns if 2 * sum(map(looks_typed, rest)) > len(rest)
    ]
    return len(over) > 1 and not MISSING_NUMBERS.issuperset(over)


def _is_header(cells: list[str], body: list[list[str]], options: Options) -> bool:
    cells = [cell.strip() for cell in cells]
    known = [name for name in (*options.targets, *options.expected.kinds) if not looks_typed(name)]
    if any(place is not None for place in find_columns(known, list(dict.fromkeys(cells)))):
        return True
    kinds, layouts = options.expected.kinds, options.expected.layouts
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
