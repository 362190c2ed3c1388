"""Working out how a text table was saved: its delimiter and its quotes."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from delm.files.readers.base import File, Options
from delm.files.readers.layout import Row, is_filled, layout_of
from delm.tables.parsing import looks_typed

LONGEST_LINE = 2 * 2**20
WHITESPACE = " "
_DELIMITERS = "\t;|,"  # where two fit alike, a comma is the likelier to be inside a value
_SAMPLE_ROWS = 300
_QUOTED_NUMBER = re.compile(r"(^|[,;\t])'[-\d.]+'([,;\t]|\r?$)", re.MULTILINE)


@dataclass(frozen=True)
class Dialect:
    """How a text's lines split into fields. `is_irregular` asks for the lenient parser."""

    delimiter: str
    is_irregular: bool = False
    quote: str = '"'

    def rows(self, text: str, is_strict: bool = False) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        if self.delimiter == WHITESPACE:
            text = text.replace("\t", " ")
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter,
            quotechar=self.quote,
            skipinitialspace=True,
            strict=is_strict,
        )
        return ((reader.line_num, fields) for fields in reader)


def sniff(text: str, options: Options, file: File) -> tuple[Dialect, int, tuple[str, ...]]:
    """From a file's first lines, find its dialect, the lines to skip and its columns' names."""
    if "\0" in text[:4000] or re.match(r"\s*([\[{]\s*[\"{]|<[?!a-z]+[ >])", text):
        raise ValueError(
            f"{file} is in no format that delm reads, or is text in another encoding. "
            "See delm convert --help."
        )
    declared = re.match(r'"?sep=(.)"?\s*[\r\n]', text)
    earlier = options.expected.reading.get("delimiter", ())
    delimiter = (
        options.delimiter
        or (declared and declared[1])
        or _delimiter_of_one_column(text, list(options.expected.fields))
        or _likeliest_delimiter(text, *earlier)
    )
    dialect = Dialect(
        delimiter, quote="'" if _QUOTED_NUMBER.search(text) and '"' not in text else '"'
    )
    every = [row for row in _sample(dialect, text, False) if not (declared and row[0] == 1)]
    width = _usual_width(list(filter(is_filled, every)), delimiter)
    n_skipped, columns = layout_of(every, width, options, file)
    is_irregular = (
        delimiter == WHITESPACE
        or dialect.quote == "'"
        or bool(re.search(re.escape(delimiter) + ' +"', text))
    )
    return replace(dialect, is_irregular=is_irregular), n_skipped, columns


def _sample(dialect: Dialect, text: str, only_filled: bool = True) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # a wrong delimiter can leave a quote open
        rows.extend(islice(dialect.rows(text), _SAMPLE_ROWS))
    return list(filter(is_filled, rows)) if only_filled else rows


def _usual_width(rows: list[Row], delimiter: str) -> int:
    counts = Counter(len(_without_padding(fields, delimiter)) for _, fields in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 2), width), default=1)


def _without_padding(fields: list[str], delimiter: str) -> list[str]:
    return fields[:-1] if delimiter == WHITESPACE and not fields[-1] else fields


def _delimiter_of_one_column(text: str, expected: list[str]) -> str | None:
    """Give a delimiter that cuts no line, if the header is the one column that is expected."""
    for delimiter in ",;\t" * (len(expected) == 1):
        rows = [fields for _, fields in _sample(Dialect(delimiter), text)]
        if rows[:1] == [expected] and all(len(fields) == 1 for fields in rows):
            return delimiter
    return None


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
