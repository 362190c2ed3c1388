"""What all file readers share: options, pieces of rows, decompression and column selection."""

import gzip
import lzma
import re
import reprlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import fsspec
import numpy as np
from fsspec.compression import compr

from delm.data.secrets import without_secrets
from delm.engine.executors import driver
from delm.engine.plan import require_memory
from delm.input_types import Json
from delm.storage.stores import StorageOptions
from delm.storage.tables import KEPT
from delm.tables.names import find_columns, find_named, require_few_columns
from delm.tables.schema import Field

MOST_ROW_VALUES = 2**26
PIECE_BYTES = 8 * 2**20

_COMPRESSIONS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9]1AY&", "xz": rb"\xfd7zXZ"}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile)


@dataclass(frozen=True)
class Expected:
    """What a file's rows must look like to suit a fitted model or a dataset being appended to.

    Attributes
    ----------
    fields
        The type of each column that is needed. Other columns are not parsed.
    layouts
        The lists of column names that a file without a header may have.
    row_shape, n_labels
        The shape of a row of X, and the number of labels if the targets are multilabel (else 0),
        for formats that do not state them.
    spelling
        How earlier text files wrote values: their "na" words, and any "decimal" and "date_order".
    reading
        The options that the training file was read with.
    target
        The type of a model's labels, if they are text or booleans.
    is_dataset
        Whether the rows are appended to a dataset, in which case extra features are an error.
    """

    fields: Mapping[str, Field] = field(default_factory=dict)
    layouts: Sequence[Sequence[str]] = ()
    row_shape: tuple[int, ...] | None = None
    spelling: Json = field(default_factory=dict)
    reading: Json = field(default_factory=dict)
    target: Field | None = None
    n_labels: int = 0
    is_dataset: bool = False


@dataclass(frozen=True)
class Options:
    """The options for reading a file, most of which `delm.convert` documents.

    Each column in `keep` is also read unparsed, with the suffix `KEPT`, to be copied to an output.
    `ignores_targets` is set when predicting, where every input row must get an output row.
    """

    targets: Sequence[str] = ()
    x: str | None = None
    labels: str | None = None
    drop: Sequence[str] = ()
    text: Sequence[str] = ()
    keep: Sequence[str] = ()
    na: Sequence[str] = ()
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    header: bool | None = None
    skip_lines: Sequence[int] = ()
    encoding: str | None = None
    image_size: tuple[int, int] | None = None
    storage_options: StorageOptions = None
    expected: Expected = field(default_factory=Expected)
    ignores_targets: bool = False


@dataclass(frozen=True)
class Piece:
    """A batch of a file's rows: an Arrow table X that includes any targets, or arrays X and y."""

    X: Any
    y: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.X)


@dataclass(frozen=True)
class OpenFile:
    """A file's stream of pieces and, for a table, the names of all its columns and its targets."""

    pieces: Iterator[Piece]
    columns: Sequence[str] = ()
    targets: Sequence[str] = ()
    spelling: Json = field(default_factory=dict)  # `Expected.spelling`, filled in while reading


@dataclass(frozen=True)
class File:
    """The path or URL of an input file or folder. It prints with any credentials removed."""

    url: str
    storage_options: StorageOptions = None

    def __str__(self) -> str:
        return without_secrets(self.url.removeprefix("file://"))

    def locate(self) -> tuple[fsspec.AbstractFileSystem, str]:
        return fsspec.url_to_fs(self.url, **(self.storage_options or {}))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file for reading, decompressing it if its first bytes show it is compressed."""
        filesystem, path = self.locate()
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(filesystem.open(path, "rb"))
                start = peek(stream, 8)
                for name, magic in _COMPRESSIONS.items():
                    if re.match(magic, start):
                        stream = stack.enter_context(compr[name](stream, mode="rb"))
                if start.startswith(b"PK\x03\x04"):
                    archive = zipfile.ZipFile(stream)
                    names = [n for n in archive.namelist() if not n.startswith("__MACOSX")]
                    if len(names) == 1 and not names[0].endswith(".npy"):
                        stream = stack.enter_context(self._member(archive, names[0]))
                    stream.seek(0)
                yield stream
        except _DAMAGE as error:
            raise self.damaged(error) from error

    def _member(self, archive: zipfile.ZipFile, name: str) -> IO[bytes]:
        try:
            return archive.open(name)
        except RuntimeError as error:
            raise ValueError(
                f"{self} has a password, or a compression that Python cannot read. Unpack it first."
            ) from error

    def damaged(self, cause: object) -> ValueError:
        return ValueError(f"{self} is damaged or cut short ({cause}). Copy or export it again.")


def require_fits_in_memory(n_bytes: int, file: File, streaming_format: str) -> None:
    """Raise if a file that must be loaded whole needs more memory than is available."""
    remedy = f"Its format can only be read whole: save it as {streaming_format}."
    require_memory(n_bytes, driver().memory, f"Reading {file}", remedy)


def peek(stream: IO[bytes], n_bytes: int) -> bytes:
    start = stream.read(n_bytes)
    stream.seek(0)
    return start


@dataclass(frozen=True)
class Selection:
    """Which columns of a table to read.

    `names` and `kept` map a column's name in the file to its output name, for parsed and unparsed
    columns respectively. `fields` has the types that are known in advance.
    """

    names: dict[str, str]
    fields: dict[str, Field]
    kept: dict[str, str]
    targets: list[str]

    @classmethod
    def of(cls, columns: Sequence[str], options: Options, file: object) -> "Selection":
        require_few_columns(len(columns), file)
        targets = find_named(options.targets, columns, "--target", file)
        kept = {name: name + KEPT for name in find_named(options.keep, columns, "--keep", file)}
        text = find_named(options.text, columns, "--text", file)
        fields = dict.fromkeys(text, Field("category", na="value", is_declared=True))
        if expected := options.expected.fields:
            places = dict(zip(expected, find_columns(list(expected), columns), strict=True))
            if lacking := [name for name, place in places.items() if place is None]:
                raise ValueError(
                    f"{file} lacks the columns {reprlib.repr(lacking)}. It has "
                    f"{reprlib.repr(list(columns))}. Add or rename them."
                )
            names = {columns[i]: name for name, i in places.items() if i is not None}
            fields |= {source: expected[name] for source, name in names.items()}
            names |= {name: name for name in targets if name not in names}
        else:
            dropped = set(find_named(options.drop, columns, "--drop", file)) - set(targets)
            names = {name: name for name in columns if name not in dropped}
        if options.expected.target:
            fields = dict.fromkeys(targets, options.expected.target) | fields
        if len(names) == len(targets):
            raise ValueError(
                f"{file} has no column left to be a feature, of {reprlib.repr(list(columns))}. "
                "Check the delimiter, and which columns are dropped."
            )
        return cls(names, fields, kept, [names[name] for name in targets])
