"""Detecting a file's format from its content, and opening it with the right reader."""

import codecs
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from glob import has_magic
from itertools import chain
from math import prod
from typing import IO

import fsspec
import numpy as np
import pandas as pd

from delm.files.readers import arrays, columnar, documents, images, labels, svmlight
from delm.files.readers.base import PIECE_BYTES, File, OpenFile, Options, Piece, peek
from delm.files.readers.delimited import DelimitedFile
from delm.files.readers.dialect import LONGEST_LINE
from delm.files.readers.tables import RawTable
from delm.storage.stores import Path, StorageOptions, is_store
from delm.tables.names import find_columns, find_named

_FEATURE_NAMES = ("X", "data", "features", "images")
_TARGET_NAMES = ("y", "target", "targets", "label", "labels")
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ARFF = re.compile(rb"(\s*%.*)*\s*@relation\s", re.IGNORECASE)
# JSON below a comment or a code fence matches too, so that it is rejected and not read as CSV.
_JSON = re.compile(rb'(?:\s*(?://|#|```|/\*).*)*+\s*(\[\s*[\[{]|\{\s*")')
# Paths that identify table formats whose folders also hold deleted or replaced rows.
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/version-hint.text": "Iceberg"}


def list_files(inputs: Sequence[Path], storage_options: StorageOptions) -> list[File]:
    """Expand glob patterns and folders into files, in natural order: part-2 before part-10.

    A zarr store, a folder of images and a Hive-partitioned folder each count as one file.
    """
    files = []
    for url in (os.fspath(each) for each in inputs):
        filesystem, path = fsspec.url_to_fs(url, **(storage_options or {}))
        file = File(url.rstrip("/") or "/", storage_options)
        if not filesystem.exists(path):
            found = filesystem.glob(path) if has_magic(path) else []
            _reject_lakehouse_table(filesystem, re.sub(r"/[^/]*[*?[].*", "", path))
        elif filesystem.isdir(path) and not is_store(url, storage_options):
            _reject_lakehouse_table(filesystem, path)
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
            for name in sorted(found, key=_natural_sort_key)
        ]
    return files


def _natural_sort_key(name: str) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", name)]


def _visible_files(folder: File) -> list[str]:
    """List a folder's non-empty files, except under names that start with a dot or underscore."""
    filesystem, path = folder.locate()
    # Skip empty files, because an object store represents a folder by an empty object.
    found = (
        p
        for p, facts in filesystem.find(path, detail=True).items()
        if facts["size"] and p[len(path) :].strip("/")
    )
    return sorted(
        (p for p in found if not re.search("/[._]", p[len(path) :])), key=_natural_sort_key
    )


def _reject_lakehouse_table(filesystem: fsspec.AbstractFileSystem, path: str) -> None:
    path = re.sub(r"(/[^/]+=[^/]*)+/?$", "", path)  # from a partition, up to its table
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
    filesystem, path = file.locate()
    return bool(filesystem.isdir(path))


@contextmanager
def open_source(file: File, options: Options) -> Iterator[OpenFile]:
    """Open a file for streaming, joined with the targets from any separate labels file."""
    with ExitStack() as stack:
        opened = stack.enter_context(_detect_reader(file, options))
        source = opened(options)
        if url := options.labels or _idx_labels(file, options):
            other = File(url, file.storage_options)
            own = Options(decimal=options.decimal, na=options.na, encoding=options.encoding)
            open_labels = stack.enter_context(_detect_reader(other, own))
            found = open_labels(own)
            if ids := labels.shared_columns(source, found):
                source = opened(replace(options, keep=list(ids.values())))
                source = labels.by_ids(
                    source, open_labels(replace(own, keep=list(ids))), ids, other
                )
            else:
                source = labels.by_position(
                    source, labels.without_counter(found, source, other), file
                )
        stack.callback(getattr(source.pieces, "close", lambda: None))
        yield source


@contextmanager
def _detect_reader(file: File, options: Options) -> Iterator[Callable[[Options], OpenFile]]:
    """Detect a file's format, and yield a function that starts reading it with given options.

    For a table, the function may be called more than once.
    """
    if _is_folder(file):
        if images.image_names(file):
            refuse_columns(file, "a folder of images", options.drop or options.targets)
            yield lambda options: OpenFile(images.image_pieces(file, options))
        else:
            yield columnar.open_partitioned(file, _visible_files(file), options).opened
        return
    with file.open() as stream:
        start = peek(stream, 2**16)
        if start.startswith(b"\x93NUMPY"):
            yield partial(_of_array, file, arrays.read_npy(file, stream))
        elif len(start) > 3 and start[:2] == b"\0\0" and start[2] in arrays.IDX_TYPES:
            yield partial(_of_array, file, arrays.read_idx(file, stream))
        elif named := _named_arrays(file, stream, start):
            with named as stored:
                yield partial(of_named_arrays, file, stored)
        elif is_svmlight(file):
            refuse_columns(file, "svmlight", options.drop)
            yield lambda options: OpenFile(svmlight.svmlight_pieces(file, options.expected))
        else:
            yield _table(file, stream, start, options).opened


def _named_arrays(
    file: File, stream: IO[bytes], start: bytes
) -> AbstractContextManager[arrays.NamedArrays] | None:
    """Return a context manager for a .npz, NetCDF, HDF5 or MATLAB file's arrays, or else None."""
    if start.startswith(_ZIP) and any(
        n.endswith(".npy") for n in zipfile.ZipFile(stream).namelist()
    ):
        return arrays.open_npz(file, stream)
    if start[:4] in (b"CDF\x01", b"CDF\x02"):
        return arrays.open_classic_netcdf(file, stream)
    for place in (0, *(2**i for i in range(9, 21))):  # HDF5's signature may follow a user block
        stream.seek(place)
        if stream.read(8) == b"\x89HDF\r\n\x1a\n":
            return arrays.open_hdf5(file, stream, is_matlab=start.startswith(b"MATLAB"))
    stream.seek(0)
    return arrays.open_mat(file, stream) if start.startswith(b"MATLAB 5") else None


def _table(file: File, stream: IO[bytes], start: bytes, options: Options) -> RawTable:
    text = start.removeprefix(codecs.BOM_UTF8)
    if start.startswith(b"PAR1"):
        return columnar.open_parquet(file, stream, options)
    if start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return columnar.open_arrow(file, stream, options, is_stream=start[0] == 0xFF)
    if start.startswith(b"ORC") and not start[3:12].decode("latin-1").isprintable():
        return columnar.open_orc(file, stream, options)
    if start.startswith((_ZIP, _OLD_EXCEL)):
        return documents.open_workbook(file, stream, options)
    if _ARFF.match(text):
        return columnar.open_arff(file, stream, options)
    if _JSON.match(text):
        return documents.open_json(file, options)
    return DelimitedFile(file, options).table


def refuse_columns(file: File, kind: str, named: Sequence[str]) -> None:
    """Raise if the user `named` any columns, for a `kind` of input that has no columns."""
    if named:
        raise ValueError(f"{file} is {kind}, in which {named[0]!r} names no column. Leave it out.")


def _of_array(file: File, array: arrays.StoredArray, options: Options) -> OpenFile:
    """Stream a stored array as X, moving any target columns to y and omitting dropped ones."""
    chunks = array.rows(file)
    first = next(chunks)
    chunks = chain([first], chunks)
    if names := first.dtype.names:
        # A structured array is a table. It can be read only once, so infer types from one chunk.
        passes = iter([[first], chunks])
        table = columnar.of_tables(file, names, lambda _: map(pd.DataFrame, next(passes)))
        return table.opened(options)
    earlier = options.expected.reading
    if first.ndim == 2 and first.shape[1] > prod(options.expected.row_shape or first.shape[1:]):
        options = replace(
            options,
            targets=options.targets or earlier.get("target", ()),
            drop=earlier.get("drop", ()),
        )
    rows = (chunk[:, None] if chunk.ndim == 1 else chunk for chunk in chunks)
    if not (options.targets or options.drop):
        return OpenFile(map(Piece, rows))
    columns = [str(i) for i in range(first.shape[1] if first.ndim == 2 else 0)]
    targets, dropped = (
        list(map(int, find_named(wanted, columns, flag, file)))
        for wanted, flag in [(options.targets, "--target"), (options.drop, "--drop")]
    )

    def split(chunk: np.ndarray) -> Piece:
        y = chunk[:, targets if targets[1:] else targets[0]] if targets else None
        return Piece(np.delete(chunk, targets + dropped, axis=1), y)

    return OpenFile(map(split, rows))


def of_named_arrays(file: File, stored: arrays.NamedArrays, options: Options) -> OpenFile:
    """Open a file that holds several named arrays, such as .npz, HDF5 or .mat.

    X and y are found by the user's options or by their usual names. A file that has one array for
    each variable is read as a table instead.
    """
    names = list(stored)

    def find(candidates: Sequence[str]) -> str | None:
        candidates = [name.lstrip("/") for name in candidates]
        return next((names[i] for i in find_columns(candidates, names) if i is not None), None)

    def lacking(what: str, flag: str) -> ValueError:
        return ValueError(f"{file} has no array {what}. It has {names}: name one with {flag}.")

    earlier = options.expected.reading
    target_names = options.targets or [*earlier.get("target", ()), *_TARGET_NAMES]
    y = None if options.labels else find(target_names)
    others = [name for name in names if name != y]
    x = find([options.x] if options.x else [*earlier.get("x", ()), *_FEATURE_NAMES])
    may_be_table = not options.x and (
        x is None or options.expected.fields or not stored[x]().shape[1:]
    )
    table = _of_variables(file, stored, y, options) if may_be_table else None
    if table:
        return table
    if x is None and (options.x or len(others) != 1):
        raise lacking(repr(options.x or "X"), "--x")
    is_target_named = options.targets and not options.targets[0].lstrip("-").isdecimal()
    if y is None and is_target_named and len(names) > 1:
        raise lacking(repr(options.targets[0]), "--target")
    source = _of_array(
        file, stored[x or others[0]](), replace(options, targets=()) if y else options
    )
    if y is None or options.ignores_targets:
        return source
    return labels.by_position(source, stored[y]().rows(file), file)


def _of_variables(
    file: File, stored: arrays.NamedArrays, y: str | None, options: Options
) -> OpenFile | None:
    """Read a file's equally shaped arrays as a table's columns. Return None if they are not."""
    opened = {name: stored[name]() for name in stored}
    shapes = Counter(each.shape for each in opened.values())
    shape = opened[y].shape if y else max(shapes, key=shapes.__getitem__, default=())
    columns = [name for name, each in opened.items() if each.shape == shape]
    is_wider = any(len(other) > len(shape) and other[:1] == shape[:1] for other in shapes)
    if not shape or is_wider or not (len(columns) > 1 + bool(y) or options.expected.fields):
        return None
    height = max(1, PIECE_BYTES // (16 * len(columns) * prod(shape[1:])))

    def frames(used: list[str]) -> Iterator[pd.DataFrame]:
        for chunks in zip(*(stored[name]().chunks(height) for name in used), strict=True):
            values = (chunk.ravel().astype(chunk.dtype.newbyteorder("=")) for chunk in chunks)
            yield pd.DataFrame(dict(zip(used, values, strict=True)))

    targets = options.targets or ([y] if y and not options.ignores_targets else [])
    return columnar.of_tables(file, columns, frames).opened(replace(options, targets=targets))


def _idx_labels(file: File, options: Options) -> str | None:
    """Return the labels file that MNIST's naming pairs with this images file, if it exists."""
    folder, slash, name = file.url.rpartition("/")
    url = folder + slash + re.sub(r"images([-.])idx\d", r"labels\1idx1", name)
    filesystem, path = fsspec.url_to_fs(url, **(file.storage_options or {}))
    return url if url != file.url and not options.targets and filesystem.exists(path) else None
