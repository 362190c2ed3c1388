"""Detecting the delimiter and the quote character of a delimited text file."""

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
from delm.tables.parsing import is_number_or_date

LONGEST_LINE = 2 * 2**20
WHITESPACE = " "
_DELIMITERS = "\t;|,"  # ties go to the first, since a comma is likeliest to be inside a value
_SAMPLE_ROWS = 300
_QUOTED_NUMBER = re.compile(r"(^|[,;\t])'[-\d.]+'([,;\t]|\r?$)", re.MULTILINE)


@dataclass(frozen=True)
class Dialect:
    """A text file's delimiter and quote. If `is_irregular`, Arrow's fast parser cannot be used."""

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
    """Return a file's dialect, the lines before its data and its column names, given its start."""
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
    sample = [row for row in _sample(dialect, text, False) if not (declared and row[0] == 1)]
    width = _usual_width(list(filter(is_filled, sample)), delimiter)
    n_skipped, columns = layout_of(sample, width, options, file)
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
    """Return the commonest number of fields in a row. Rows with one field count half."""
    counts = Counter(len(_without_padding(fields, delimiter)) for _, fields in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 2), width), default=1)


def _without_padding(fields: list[str], delimiter: str) -> list[str]:
    return fields[:-1] if delimiter == WHITESPACE and not fields[-1] else fields


def _delimiter_of_one_column(text: str, expected: list[str]) -> str | None:
    """Return a delimiter that splits no line, if the header is the only column `expected`."""
    for delimiter in ",;\t" * (len(expected) == 1):
        rows = [fields for _, fields in _sample(Dialect(delimiter), text)]
        if rows[:1] == [expected] and all(len(fields) == 1 for fields in rows):
            return delimiter
    return None


def _likeliest_delimiter(text: str, earlier: str = "") -> str:
    """Return the delimiter that splits the most rows equally, preferring `earlier` in a tie."""

    def score(delimiter: str) -> float:
        rows = _sample(Dialect(delimiter), text)
        if not rows or (width := _usual_width(rows, delimiter)) == 1:
            return 0
        alike = [f for _, f in rows if len(_without_padding(f, delimiter)) == width]
        if delimiter == WHITESPACE and not any(map(is_number_or_date, alike[-1])):
            return 0
        # Penalise splitting at decimal commas, which leaves the true delimiter between digits.
        splits_numbers = any(re.search(r"\d\s*[;\t|]\s*[-\d]", field) for field in alike[-1])
        return len(alike) / len(rows) / (1 + splits_numbers)

    scores = {
        delimiter: score(delimiter) for delimiter in earlier * (len(earlier) == 1) + _DELIMITERS
    }
    best = max(scores, key=scores.__getitem__)
    # Columns that were aligned by hand mix spaces and tabs, or repeat the tabs.
    is_hand_aligned = best == "\t" and (
        scores[best] < 1 or re.search(r"(?m)(^|\t)[-\d.]+\.\d+ +[-\d.]+\s", text)
    )
    if scores[best] <= 0.5 < score(WHITESPACE) or (is_hand_aligned and score(WHITESPACE) == 1):
        return WHITESPACE
    return best if scores[best] else ","
