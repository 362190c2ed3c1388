"""Telling a file's format from its content, and streaming it with the right reader."""

import codecs
import os
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from glob import has_magic
from itertools import chain
from math import prod
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa

from delm.data.labels import find_columns, find_named
from delm.data.values import is_named_id
from delm.files.readers import arrays, columnar, documents, images, svmlight
from delm.files.readers.base import PIECE_BYTES, File, Options, Piece, Selection, peek
from delm.files.readers.delimited import DelimitedFile
from delm.files.readers.dialect import LONGEST_LINE
from delm.storage.stores import is_store

_FEATURE_NAMES = ("X", "data", "features", "images")
_TARGET_NAMES = ("y", "target", "targets", "label", "labels")
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_ARFF = re.compile(rb"(\s*%.*)*\s*@relation\s", re.IGNORECASE)
# A comment or a fence above it is then refused by its line, and not read as a table's title.
_JSON = re.compile(rb'(?:\s*(?://|#|```|/\*).*)*+\s*(\[\s*[\[{]|\{\s*")')
# Their folders also hold files whose rows were deleted or replaced.
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/version-hint.text": "Iceberg"}


@dataclass(frozen=True)
class Source:
    """An open file. A table also has the names of all its `columns`, and of its `targets`."""

    pieces: Iterator[Piece]
    columns: Sequence[str] = ()
    targets: Sequence[str] = field(default_factory=list)
    spelling: dict[str, Any] = field(default_factory=dict)  # of a text file, once it is read


def list_files(inputs: Sequence[Any], storage_options: dict[str, Any] | None) -> list[File]:
    """Patterns and folders of files are expanded, in natural order: part-2 before part-10."""
    files = []
    for url in map(os.fspath, inputs):
        filesystem, path = fsspec.url_to_fs(url, **(storage_options or {}))
        file = File(url.rstrip("/") or "/", storage_options)
        if not filesystem.exists(path):
            found = filesystem.glob(path) if has_magic(path) else []
            _refuse_logged_table(filesystem, re.sub(r"/[^/]*[*?[].*", "", path))
        elif filesystem.isdir(path) and not is_store(url, storage_options):
            _refuse_logged_table(filesystem, path)
            found = _visible_files(file)
            is_images = found and 2 * len(images.image_names(file)) >= len(found)
            if is_images or any("=" in p[len(path) :].rpartition("/")[0] for p in found):
                files.append(file)
                continue
        else:
            files.append(file)
            continue
        if not found:
            raise FileNotFoundError(f"{url} does not exist, or holds no files. Check the path.")
        files += [
            File(filesystem.unstrip_protocol(name), storage_options)
            for name in sorted(found, key=_naturally)
        ]
    return files


def _naturally(name: str) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", name)]


def _visible_files(folder: File) -> list[str]:
    filesystem, path = fsspec.url_to_fs(folder.url, **(folder.storage_options or {}))
    return sorted(
        (p for p in filesystem.find(path) if not re.search("/[._]", p[len(path) :])), key=_naturally
    )


def _refuse_logged_table(filesystem: Any, path: str) -> None:
    for log, kind in _TABLE_LOGS.items():
        if filesystem.exists(f"{path}/{log}"):
            raise ValueError(
                f"{path} is a {kind} table, whose files include deleted rows. Read it with its own "
                "library, or with polars, and pass that frame to fit or write_dataset."
            )


def names_of_images(file: File) -> list[str]:
    is_images = _is_folder(file) and not is_store(file.url, file.storage_options)
    return images.image_names(file) if is_images else []


def is_svmlight(file: File) -> bool:
    if _is_folder(file):
        return False
    with file.open() as stream:
        start = stream.read(LONGEST_LINE).removeprefix(codecs.BOM_UTF8)
    return bool(svmlight.FIRST_ROW.match(start))


def _is_folder(file: File) -> bool:
    filesystem, path = fsspec.url_to_fs(file.url, **(file.storage_options or {}))
    return bool(filesystem.isdir(path))


@contextmanager
def open_source(file: File, options: Options) -> Iterator[Source]:
    with ExitStack() as stack:
        if _is_folder(file):
            if not images.image_names(file):
                yield Source(*columnar.open_partitioned(file, _visible_files(file)).opened(options))
                return
            refuse_columns(file, "a folder of images", options.drop or options.targets)
            yield Source(images.image_pieces(file, options))
            return
        stream = stack.enter_context(file.open())
        start = peek(stream, 2**16)
        named: Any = None
        if typed := _typed(file, stream, start):
            source = Source(*typed.opened(options))
        elif start.startswith(b"\x93NUMPY"):
            source = _of_array(file, arrays.read_npy(file, stream), options)
        elif len(start) > 3 and start[:2] == b"\0\0" and start[2] in arrays.IDX_TYPES:
            source = _of_array(file, arrays.read_idx(file, stream), options)
            options = replace(options, labels=options.labels or _idx_labels(file, options))
        elif start.startswith(b"PK\x03\x04") and any(
            name.endswith(".npy") for name in zipfile.ZipFile(stream).namelist()
        ):
            named = arrays.open_npz(file, stream)
        elif start.startswith((b"PK\x03\x04", _OLD_EXCEL)):
            sheet = stack.enter_context(
                documents.as_csv(file, documents.excel_frames(file, stream), False)
            )
            source = _of_text(sheet, replace(options, delimiter=",", encoding=None))
        elif _JSON.match(start.removeprefix(codecs.BOM_UTF8)):
            text = stack.enter_context(documents.as_csv(file, documents.json_frames(file), True))
            source = _of_text(text, replace(options, delimiter=",", encoding=None, header=True))
        elif start[:4] in (b"CDF\x01", b"CDF\x02"):
            named = arrays.open_classic_netcdf(file, stream)
        elif b"\x89HDF" in (start[:4], start[512:516]):
            named = arrays.open_hdf5(file, stream, is_matlab=start.startswith(b"MATLAB"))
        elif start.startswith(b"MATLAB 5"):
            named = arrays.open_mat(file, stream)
        elif is_svmlight(file):
            refuse_columns(file, "svmlight", options.drop)
            width = prod(options.expected.row_shape or [svmlight.svmlight_width(file)])
            source = Source(svmlight.svmlight_pieces(file, width))
        else:
            source = _of_text(file, options)
        if named is not None:
            source = of_named_arrays(file, stack.enter_context(named), options)
        if options.na and not (source.spelling or options.labels):
            warnings.warn(f"--na applies to text files, and {file} is not one.", stacklevel=2)
        if options.labels:
            labels = stack.enter_context(
                _label_chunks(File(options.labels, file.storage_options), options)
            )
            source = with_labels(source, labels, file)
        stack.callback(getattr(source.pieces, "close", lambda: None))
        yield source


def _typed(file: File, stream: Any, start: bytes) -> columnar.Typed | None:
    if start.startswith(b"PAR1"):
        return columnar.open_parquet(file, stream)
    if start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return columnar.open_arrow(file, stream, is_stream=start[0] == 0xFF)
    if start.startswith(b"ORC") and not start[3:12].decode("latin-1").isprintable():
        return columnar.open_orc(file, stream)
    return (
        columnar.open_arff(file, stream)
        if _ARFF.match(start.removeprefix(codecs.BOM_UTF8))
        else None
    )


def _of_text(file: File, options: Options) -> Source:
    text = DelimitedFile(file, options)
    return Source(text.pieces(), text.columns, text.selection.targets, text.spelling)


def refuse_columns(file: File, kind: str, named: Sequence[str]) -> None:
    if named:
        raise ValueError(f"{file} is {kind}, in which {named[0]!r} names no column. Leave it out.")


def _of_array(file: File, array: arrays.Stored, options: Options) -> Source:
    chunks = array.rows(file)
    chunks = chain([first := next(chunks)], chunks)
    if names := first.dtype.names:
        selection = Selection.of(names, options, file)
        tables = (columnar.from_frame(pd.DataFrame(chunk)) for chunk in chunks)
        return Source((columnar.selected(t, selection) for t in tables), names, selection.targets)
    earlier = options.expected.reading
    if first.ndim == 2 and first.shape[1] > prod(options.expected.row_shape or first.shape[1:]):
        options = replace(
            options,
            targets=options.targets or earlier.get("target", ()),
            drop=earlier.get("drop", ()),
        )
    rows = (chunk[:, None] if chunk.ndim == 1 else chunk for chunk in chunks)
    if not (options.targets or options.drop):
        return Source(map(Piece, rows))
    columns = [str(i) for i in range(first.shape[1] if first.ndim == 2 else 0)]
    targets, dropped = (
        list(map(int, find_named(wanted, columns, flag, file)))
        for wanted, flag in [(options.targets, "--target"), (options.drop, "--drop")]
    )

    def split(chunk: np.ndarray) -> Piece:
        y = chunk[:, targets if targets[1:] else targets[0]] if targets else None
        return Piece(np.delete(chunk, targets + dropped, axis=1), y)

    return Source(map(split, rows))


def of_named_arrays(file: File, stored: arrays.Arrays, options: Options) -> Source:
    names = list(stored)

    def find(candidates: Sequence[str]) -> str | None:
        candidates = [name.lstrip("/") for name in candidates]
        return next((names[i] for i in find_columns(candidates, names) if i is not None), None)

    def lacking(what: str, flag: str) -> ValueError:
        return ValueError(f"{file} has no array {what}. It has {names}: name one with {flag}.")

    earlier = options.expected.reading
    y = (
        None
        if options.labels
        else find(options.targets or [*earlier.get("target", ()), *_TARGET_NAMES])
    )
    others = [name for name in names if name != y]
    x = find([options.x] if options.x else [*earlier.get("x", ()), *_FEATURE_NAMES])
    may_be_table = not options.x and (
        x is None or options.expected.kinds or not stored[x]().shape[1:]
    )
    if may_be_table and (table := _of_variables(file, stored, y, options)):
        return table
    if x is None and (options.x or len(others) != 1):
        raise lacking(repr(options.x or "X"), "--x")
    if (
        y is None
        and options.targets
        and len(names) > 1
        and not options.targets[0].lstrip("-").isdecimal()
    ):
        raise lacking(repr(options.targets[0]), "--target")
    source = _of_array(
        file, stored[x or others[0]](), replace(options, targets=()) if y else options
    )
    if y is None or options.ignores_targets:
        return source
    return with_labels(source, stored[y]().rows(file), file)


def _of_variables(
    file: File, stored: arrays.Arrays, y: str | None, options: Options
) -> Source | None:
    """Read arrays of one shape as the columns of a table, if there are several."""
    opened = {name: stored[name]() for name in stored}
    shapes = Counter(each.shape for each in opened.values())
    shape = opened[y].shape if y else max(shapes, key=shapes.__getitem__, default=())
    columns = [name for name, each in opened.items() if each.shape == shape]
    is_wider = any(len(other) > len(shape) and other[:1] == shape[:1] for other in shapes)
    if not shape or is_wider or not (len(columns) > 1 + bool(y) or options.expected.kinds):
        return None
    selection = Selection.of(
        columns,
        replace(
            options, targets=options.targets or ([y] if y and not options.ignores_targets else [])
        ),
        file,
    )
    used = list({**selection.names, **selection.kept})
    height = max(1, PIECE_BYTES // (16 * len(used) * prod(shape[1:])))

    def pieces() -> Iterator[Piece]:
        for chunks in zip(*(opened[name].chunks(height) for name in used), strict=True):
            values = (chunk.ravel().astype(chunk.dtype.newbyteorder("=")) for chunk in chunks)
            yield columnar.selected(
                columnar.from_frame(pd.DataFrame(dict(zip(used, values, strict=True)))), selection
            )

    return Source(pieces(), columns, selection.targets)


def _idx_labels(file: File, options: Options) -> str | None:
    """As MNIST and its kin name them."""
    folder, slash, name = file.url.rpartition("/")
    url = folder + slash + re.sub(r"images([-.])idx\d", r"labels\1idx1", name)
    filesystem, path = fsspec.url_to_fs(url, **(file.storage_options or {}))
    return url if url != file.url and not options.targets and filesystem.exists(path) else None


@contextmanager
def _label_chunks(file: File, options: Options) -> Iterator[Iterator[np.ndarray]]:
    def values(piece: Piece) -> np.ndarray:
        if not isinstance(piece.X, pa.Table):
            return piece.X
        names = [name for name in piece.X.column_names if not is_named_id(name)]
        return (piece.X.select(names) if names else piece.X).to_pandas().to_numpy()

    with open_source(file, Options(decimal=options.decimal, na=options.na)) as source:
        yield map(values, source.pieces)


def with_labels(source: Source, labels: Iterator[np.ndarray], name: object) -> Source:
    """Pair two streams that are cut in different places."""

    def pieces() -> Iterator[Piece]:
        held = next(labels, np.empty(0))
        for piece in source.pieces:
            while len(held) < len(piece) and (more := next(labels, None)) is not None:
                held = np.concatenate([held, more])
            y, held = held[: len(piece)], held[len(piece) :]
            if len(y) < len(piece):
                raise ValueError(f"{name} has more rows than targets. Check which arrays they are.")
            yield Piece(piece.X, y[:, 0] if y.shape[1:] == (1,) else y)
        if len(held) or any(map(len, labels)):
            raise ValueError(f"{name} has fewer rows than targets. It must have one row a sample.")

    return replace(source, pieces=pieces())
