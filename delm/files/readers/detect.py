"""Telling a file's format from its content, and streaming it with the right reader."""

import codecs
import os
import re
import warnings
import zipfile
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
from delm.data.tables import is_named_id
from delm.files.readers import arrays, columnar, images, svmlight
from delm.files.readers.base import File, Options, Piece, Selection, peek
from delm.files.readers.delimited import DelimitedFile
from delm.files.readers.dialect import LONGEST_LINE
from delm.storage.stores import is_store

_FEATURE_NAMES = ("X", "data", "features", "images")
_TARGET_NAMES = ("y", "target", "targets", "label", "labels")
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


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
        elif filesystem.isdir(path) and not is_store(url, storage_options):
            found = [p for p in filesystem.find(path) if not re.search("/[._]", p[len(path) :])]
            if found and 2 * len(images.image_names(file)) >= len(found):
                files.append(file)
                continue
            if any("=" in p[len(path) :].rpartition("/")[0] for p in found):
                raise ValueError(
                    f"{url} keeps columns in the names of its folders. Read it with "
                    "dask.dataframe.read_parquet, and pass that to fit or write_dataset."
                )
        else:
            files.append(file)
            continue
        if not found:
            raise FileNotFoundError(f"{url} does not exist, or holds no files. Check the path.")
        found.sort(key=lambda name: [part.zfill(20) for part in re.split(r"(\d+)", name)])
        files += [File(filesystem.unstrip_protocol(name), storage_options) for name in found]
    return files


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
            refuse_columns(file, "a folder of images", options.drop or options.targets)
            yield Source(images.image_pieces(file, options))
            return
        stream = stack.enter_context(file.open())
        start = peek(stream, 1024)
        named: Any = None
        if start.startswith(b"PAR1"):
            columns, parquet = columnar.open_parquet(file, stream)
            selection = Selection.of(columns, options, file)
            source = Source(
                columnar.parquet_pieces(file, parquet, selection), columns, selection.targets
            )
        elif start.startswith(b"\x93NUMPY"):
            source = _of_array(file, arrays.read_npy(file, stream), options)
        elif len(start) > 3 and start[:2] == b"\0\0" and start[2] in arrays.IDX_TYPES:
            source = _of_array(file, arrays.read_idx(file, stream), options)
            options = replace(options, labels=options.labels or _idx_labels(file, options))
        elif start.startswith((b"PK\x03\x04", _OLD_EXCEL)):
            if not start.startswith(b"PK") or not any(
                n.endswith(".npy") for n in zipfile.ZipFile(stream).namelist()
            ):
                raise ValueError(
                    f"{file} is a spreadsheet, or an archive of several files. Export it as CSV, "
                    "or unpack it."
                )
            named = arrays.open_npz(file, stream)
        elif b"\x89HDF" in (start[:4], start[512:516]):
            named = arrays.open_hdf5(file, stream, is_matlab=start.startswith(b"MATLAB"))
        elif start.startswith(b"MATLAB 5"):
            named = arrays.open_mat(file, stream)
        elif is_svmlight(file):
            refuse_columns(file, "svmlight", options.drop)
            width = prod(options.expected.row_shape or [svmlight.svmlight_width(file)])
            source = Source(svmlight.svmlight_pieces(file, width))
        else:
            text = DelimitedFile(file, options)
            source = Source(text.pieces(), text.columns, text.selection.targets, text.spelling)
        if named is not None:
            source = _of_named_arrays(file, stack.enter_context(named), options)
        if options.na and not (source.spelling or options.labels):
            warnings.warn(f"--na applies to text files, and {file} is not one.", stacklevel=2)
        if options.labels:
            labels = stack.enter_context(
                _label_chunks(File(options.labels, file.storage_options), options)
            )
            source = with_labels(source, labels, file)
        stack.callback(getattr(source.pieces, "close", lambda: None))
        yield source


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


def _of_named_arrays(file: File, stored: arrays.Arrays, options: Options) -> Source:
    names = list(stored)

    def find(candidates: Sequence[str]) -> str | None:
        candidates = [name.lstrip("/") for name in candidates]
        return next((names[i] for i in find_columns(candidates, names) if i is not None), None)

    def lacking(what: str, flag: str) -> ValueError:
        return ValueError(f"{file} has no array {what}. It has {names}: name one with {flag}.")

    y = None if options.labels else find(options.targets or _TARGET_NAMES)
    others = [name for name in names if name != y]
    x = find([options.x] if options.x else _FEATURE_NAMES)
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
