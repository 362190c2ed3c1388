"""The sparse text format of SVMlight and LIBSVM.

Feature j is always column j, even in a file that counts from 1. Guessing the first index from the
content would shift the columns of a file in which feature 0 happens to be absent.
"""

import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.datasets import load_svmlight_file

from delm.files.readers.base import MOST_COLUMNS, PIECE_BYTES, File, Piece
from delm.files.readers.dialect import LONGEST_LINE

FIRST_ROW = re.compile(
    rb"(?:[ \t]*(?:#[^\r\n]*|[-+.\deE]+[ \t]*)?[\r\n])*+"  # comments, and rows with no features
    rb"[ \t]*[-+.\deE]+(?:[ \t]+(?:qid|\d+):[-+.\deE]+)+[ \t]*(?:[#\r\n]|$)"
)
_WIDEST = 10 * MOST_COLUMNS


def svmlight_width(file: File) -> int:
    """A pass, because the format does not say."""
    width = max(X.shape[1] for X, _ in _matrices(file))
    if width > _WIDEST:
        raise ValueError(
            f"{file} has a feature numbered {width - 1:,}. Rows are stored dense, so the limit is "
            f"{_WIDEST:,}. Hash the features into fewer."
        )
    return width


def svmlight_pieces(file: File, width: int) -> Iterator[Piece]:
    has_warned = False
    for X, y in _matrices(file):
        if X.shape[1] > width and not has_warned:
            has_warned = True
            warnings.warn(
                f"{file} has features beyond the {width:,} expected. They are ignored.",
                stacklevel=2,
            )
        X.resize(X.shape[0], width)
        step = max(1, PIECE_BYTES // (8 * width))
        for start in range(0, len(y), step):
            yield Piece(X[start : start + step].toarray(), y[start : start + step])


def _matrices(file: File) -> Iterator[tuple[Any, np.ndarray]]:
    with file.open() as stream:
        text, n_lines = io.TextIOWrapper(stream, "latin-1"), 0  # for its universal newlines
        while lines := text.read(PIECE_BYTES):
            if len(rest := text.readline(LONGEST_LINE)) == LONGEST_LINE:
                raise file.damaged(f"a line is longer than {LONGEST_LINE:,} bytes")
            content = (lines + rest).encode("latin-1")
            try:
                yield _parsed(content)
            except (ValueError, OverflowError):
                raise _first_fault(file, content, n_lines) from None
            n_lines += content.count(b"\n")


def _parsed(content: bytes) -> tuple[Any, np.ndarray]:
    X, y = load_svmlight_file(io.BytesIO(content.removeprefix(b"\xef\xbb\xbf")), zero_based=True)
    return X, y


def _first_fault(file: File, content: bytes, n_lines: int) -> ValueError:
    for number, line in enumerate(content.splitlines(), n_lines + 1):
        try:
            _parsed(line)
        except (ValueError, OverflowError) as error:
            return ValueError(f"Line {number:,} of {file} is not svmlight ({error}). Correct it.")
    return file.damaged("it is not svmlight")
