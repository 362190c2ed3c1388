"""What the readers share: their options, their output, and files that may be compressed."""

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
from fsspec.compression import compr

from delm.data.secrets import without_secrets
from delm.engine.executors import driver
from delm.engine.plan import require_memory
from delm.storage.tables import KEPT
from delm.tables.names import find_columns, find_named, require_few_columns
from delm.tables.schema import Field

MOST_ROW_VALUES = 2**26
PIECE_BYTES = 8 * 2**20

_COMPRESSIONS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9]1AY&", "xz": rb"\xfd7zXZ"}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile)


@dataclass(frozen=True)
class Expected:
    """What a model, or a dataset that is being extended, already knows of the rows.

    Attributes
    ----------
    fields
        The schema of the columns that are needed. Others are not parsed.
    layouts
        The lists of columns that a file without a header may have.
    row_shape, n_labels
        For formats that do not state them. Rows of one label each have no `n_labels`.
    spelling
        The earlier text files' "na" words, and their "decimal" and "date_order" if they had any.
    reading
        The options that the training file was read with.
    target
        The type of a model's labels, if they are text or booleans.
    is_dataset
        Whether the rows are to be stored, so that no value of theirs may be ignored.
    """

    fields: Mapping[str, Field] = field(default_factory=dict)
    layouts: Sequence[Sequence[str]] = ()
    row_shape: tuple[int, ...] | None = None
    spelling: Mapping[str, Any] = field(default_factory=dict)
    reading: Mapping[str, Any] = field(default_factory=dict)
    target: Field | None = None
    n_labels: int = 0
    is_dataset: bool = False


@dataclass(frozen=True)
class Options:
    """`delm.convert` describes them. `keep` columns are also read as text, under `KEPT`."""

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
    storage_options: dict[str, Any] | None = None
    expected: Expected = field(default_factory=Expected)
    ignores_targets: bool = False


@dataclass(frozen=True)
class Piece:
    """Some rows: an Arrow table, with any targets among its columns, or arrays."""

    X: Any
    y: Any = None

    def __len__(self) -> int:
        return len(self.X)


@dataclass(frozen=True)
class OpenFile:
    """An open file. A table also has the names of all its `columns`, and of its `targets`."""

    pieces: Iterator[Piece]
    columns: Sequence[str] = ()
    targets: Sequence[str] = ()
    spelling: dict[str, Any] = field(default_factory=dict)  # of a table, once it is read


@dataclass(frozen=True)
class File:
    url: str
    storage_options: dict[str, Any] | None = None

    def __str__(self) -> str:
        return without_secrets(self.url.removeprefix("file://"))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, decompressed if its first bytes say so, whatever its name."""
        filesystem, path = fsspec.url_to_fs(self.url, **(self.storage_options or {}))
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


def require_room(n_bytes: int, file: File, streaming_format: str) -> None:
    remedy = f"Its format can only be read whole: save it as {streaming_format}."
    require_memory(n_bytes, driver().memory, f"Reading {file}", remedy)


def peek(stream: IO[bytes], n_bytes: int) -> bytes:
    start = stream.read(n_bytes)
    stream.seek(0)
    return start


@dataclass(frozen=True)
class Selection:
    """The columns of one table to read, each under the name that it is known by."""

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
