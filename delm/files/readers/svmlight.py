"""The reader of the sparse text format of SVMlight and LIBSVM.

Feature j is always column j, even in a file that counts from 1. Guessing the first index from the
content would shift the columns of a file in which feature 0 happens to be absent.
"""

import io
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from math import prod

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.datasets import load_svmlight_file

from delm.files.readers.base import PIECE_BYTES, Expected, File, Piece
from delm.files.readers.dialect import LONGEST_LINE
from delm.maths.workspace import slices
from delm.tables.names import MOST_COLUMNS

_LABELS = rb"[-+.\deE]+(?:,\d+)*"
FIRST_ROW = re.compile(
    rb"(?:[ \t]*(?:#[^\r\n]*|[-+.\deE]+[ \t]*)?[\r\n])*+"  # comments, and rows with no features
    rb"(?:[ \t]*%s)?(?:[ \t]+(?:qid|\d+):[-+.\deE]+)+[ \t]*(?:[#\r\n]|$)" % _LABELS
)
_WIDEST = 10 * MOST_COLUMNS


def svmlight_shapes(files: list[File]) -> Expected:
    """Scan the files for the number of features and, if multilabel, the number of labels."""
    width = n_labels = 0
    is_multilabel = False
    for file in files:
        for X, labels in _matrices(file):
            width = max(width, X.shape[1])
            n_labels = max(n_labels, 1 + int(max(chain(*labels), default=0)))
            is_multilabel |= any(len(row) != 1 for row in labels)
        if max(width, n_labels * is_multilabel) > _WIDEST:
            raise ValueError(
                f"{file} has a feature numbered {max(width, n_labels) - 1:,}. Rows are stored "
                f"dense, so the limit is {_WIDEST:,}. Hash the features into fewer."
            )
    return Expected(row_shape=(width,), n_labels=n_labels * is_multilabel)


def svmlight_pieces(file: File, expected: Expected) -> Iterator[Piece]:
    expected = expected if expected.row_shape else svmlight_shapes([file])
    width, has_warned = prod(expected.row_shape or ()), False
    for X, labels in _matrices(file):
        if X.shape[1] > width and expected.is_dataset:
            raise ValueError(
                f"{file} has the feature {X.shape[1] - 1:,}, and the rows before it have only "
                f"{width:,}. Convert all the files together."
            )
        if X.shape[1] > width and not has_warned:
            has_warned = True
            warnings.warn(
                f"{file} has features beyond the {width:,} expected. They are ignored.",
                stacklevel=2,
            )
        X.resize(X.shape[0], width)
        for rows in slices(len(labels), max(1, PIECE_BYTES // (8 * (width + expected.n_labels)))):
            yield Piece(X[rows].toarray(), _targets(file, labels[rows], expected.n_labels))


def _targets(file: File, labels: list[tuple[float, ...]], n_labels: int) -> np.ndarray:
    if n_labels and all(0 <= label < n_labels for label in chain(*labels)):
        return np.array([np.isin(np.arange(n_labels), row) for row in labels], np.int8)
    if n_labels or any(len(row) != 1 for row in labels):
        raise ValueError(f"{file} has other labels than the rows before it. Convert them together.")
    return np.array(labels)[:, 0]


def _matrices(file: File) -> Iterator[tuple[csr_matrix, list[tuple[float, ...]]]]:
    with file.open() as stream:
        text, n_lines = io.TextIOWrapper(stream, "latin-1"), 0  # for its universal newlines
        while lines := text.read(PIECE_BYTES):
            rest = text.readline(LONGEST_LINE)
            if len(rest) == LONGEST_LINE:
                raise file.damaged(f"a line is longer than {LONGEST_LINE:,} bytes")
            content = (lines + rest).encode("latin-1")
            try:
                yield _parsed(content)
            except (ValueError, OverflowError):
                raise _first_fault(file, content, n_lines) from None
            n_lines += content.count(b"\n")


def _parsed(content: bytes) -> tuple[csr_matrix, list[tuple[float, ...]]]:
    stream = io.BytesIO(content.removeprefix(b"\xef\xbb\xbf"))
    return load_svmlight_file(stream, zero_based=True, multilabel=True)


def _first_fault(file: File, content: bytes, n_lines: int) -> ValueError:
    """Return an error that names the first line of `content` that cannot be parsed."""
    for number, line in enumerate(content.splitlines(), n_lines + 1):
        try:
            _parsed(line)
        except (ValueError, OverflowError) as error:
            return ValueError(f"Line {number:,} of {file} is not svmlight ({error}). Correct it.")
    return file.damaged("it is not svmlight")
