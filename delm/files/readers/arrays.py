"""Readers of array files: .npy, .npz, idx, HDF5, NetCDF and MATLAB."""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import scipy.io
from numpy.lib import format as npy

from delm.compat import needing
from delm.data.cf_conventions import decoded, packing_of
from delm.data.columns import to_numpy
from delm.files.readers.base import MOST_ROW_VALUES, PIECE_BYTES, File, require_fits_in_memory

if TYPE_CHECKING:
    import h5py
    import xarray as xr

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, whose rows `chunks(n)` streams n at a time."""

    shape: tuple[int, ...]
    itemsize: int
    chunks: Callable[[int], Iterator[np.ndarray]]

    def rows(self, file: File) -> Iterator[np.ndarray]:
        if not self.shape or min(self.shape) < 0 or prod(self.shape[1:]) > MOST_ROW_VALUES:
            raise ValueError(
                f"{file} claims an array of shape {self.shape}, but it must have rows, of at most "
                f"{MOST_ROW_VALUES:,} values each. The file may be damaged."
            )
        if not prod(self.shape):
            raise ValueError(f"{file} holds an empty array, of shape {self.shape}.")
        for chunk in self.chunks(max(1, PIECE_BYTES // (prod(self.shape[1:]) * self.itemsize))):
            yield chunk.astype(chunk.dtype.newbyteorder("="), copy=False)


# Maps the name of each array in a file to a function that opens the array.
NamedArrays = Mapping[str, Callable[[], StoredArray]]


def _sequential(
    file: File, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype
) -> StoredArray:
    """Wrap an array whose raw bytes, in C order, are the rest of `stream`."""

    def chunks(n_rows: int) -> Iterator[np.ndarray]:
        for start in range(0, shape[0], n_rows):
            size = (min(n_rows, shape[0] - start), *shape[1:])
            n_bytes = prod(size) * dtype.itemsize
            content = stream.read(n_bytes)
            if len(content) < n_bytes:
                raise file.damaged(f"its header promises {shape[0]:,} rows")
            yield np.frombuffer(content, dtype).reshape(size)
        if stream.read(1):  # reading to the end also verifies a compressed stream's checksum
            raise file.damaged("it is longer than its header says")

    return StoredArray(shape, dtype.itemsize, chunks)


def _sliced(
    array: Any,
    read: Callable[[slice], np.ndarray] | None = None,
    shape: tuple[int, ...] | None = None,
) -> StoredArray:
    """Wrap an array that is read by slicing its rows, or by calling `read` with the slice."""
    shape = tuple(array.shape if shape is None else shape)

    def chunks(n_rows: int) -> Iterator[np.ndarray]:
        for start in range(0, shape[0], n_rows):
            yield to_numpy((read or array.__getitem__)(slice(start, start + n_rows)))

    return StoredArray(shape, array.dtype.itemsize, chunks)


def read_npy(file: File, stream: IO[bytes]) -> StoredArray:
    try:
        is_old = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, is_fortran, dtype = header(stream)
    except Exception as error:  # the header is Python syntax, and fails in many ways
        raise file.damaged(error) from error
    if dtype.hasobject:
        raise ValueError(
            f"{file} holds Python objects, which only pickle could load. Save numbers, or text "
            "made with astype(str)."
        )
    if not is_fortran or len(shape) < 2:
        return _sequential(file, stream, shape, dtype)
    start = stream.tell()
    if not hasattr(stream, "fs"):  # a compressed stream, which every seek would decompress again
        require_fits_in_memory(prod(shape) * dtype.itemsize, file, ".npy in C order")
        stream, start = io.BytesIO(stream.read()), 0
    if stream.seek(0, io.SEEK_END) - start != prod(shape) * dtype.itemsize:
        raise file.damaged(f"its header promises the shape {shape}")

    def read(rows: slice) -> np.ndarray:
        columns = np.empty((prod(shape[1:]), min(rows.stop, shape[0]) - rows.start), dtype)
        for j, column in enumerate(columns):
            stream.seek(start + (j * shape[0] + rows.start) * dtype.itemsize)
            column[:] = np.frombuffer(stream.read(column.nbytes), dtype)
        return columns.reshape(*shape[:0:-1], -1).T

    return _sliced(np.empty(0, dtype), read, shape)


def read_idx(file: File, stream: IO[bytes]) -> StoredArray:
    _, _, code, n_axes = stream.read(4)
    sizes = stream.read(4 * n_axes)
    if len(sizes) < 4 * n_axes:
        raise file.damaged("it ends in its header")
    return _sequential(file, stream, struct.unpack(f">{n_axes}I", sizes), np.dtype(IDX_TYPES[code]))


@contextmanager
def open_npz(file: File, stream: IO[bytes]) -> Iterator[NamedArrays]:
    with zipfile.ZipFile(stream) as archive, ExitStack() as members:

        def stored(name: str) -> StoredArray:
            return read_npy(file, members.enter_context(archive.open(name)))

        names = [name for name in archive.namelist() if name.endswith(".npy")]
        yield {name.removesuffix(".npy"): partial(stored, name) for name in names}


@contextmanager
def open_hdf5(file: File, stream: IO[bytes], is_matlab: bool = False) -> Iterator[NamedArrays]:
    with needing("h5py", f"Reading {file}"):
        import h5py

    def stored(dataset: h5py.Dataset) -> StoredArray:
        if dataset.is_virtual or dataset.external:
            raise ValueError(f"{dataset.name} in {file} points to other files. Convert those.")
        if is_matlab:
            return _of_matlab(dataset, file)
        if dataset.shape and prod(dataset.shape) and not dataset.id.get_storage_size():
            raise file.damaged(f"nothing was written to {dataset.name}")
        if h5py.check_string_dtype(dataset.dtype) is not None:
            return _sliced(dataset, dataset.asstr("utf-8").__getitem__)
        packing = packing_of(dataset.attrs, dataset.dtype)
        if dataset.ndim == 1 and " since " in str(dataset.attrs.get("units")):
            packing |= {k: dataset.attrs[k] for k in ("units", "calendar") if k in dataset.attrs}
        return _sliced(dataset, (lambda rows: decoded(dataset[rows], packing)) if packing else None)

    arrays: dict[str, Callable[[], StoredArray]] = {}

    def register(name: str, node: h5py.Dataset | h5py.Group) -> None:
        if "pandas_type" in node.attrs:
            raise ValueError(
                f"{file} was written by pandas' to_hdf, which only pickle could read back. Load it "
                "with pandas.read_hdf if you trust it, and pass the frame to write_dataset."
            )
        if isinstance(node, h5py.Dataset) and not name.startswith("#") and not node.is_scale:
            arrays[name] = partial(stored, node)

    try:
        with h5py.File(stream, "r") as root:
            root.visititems(register)
            yield arrays
    except (OSError, RuntimeError, KeyError) as error:
        if getattr(error, "errno", None):
            raise
        raise file.damaged(error) from error


def _of_matlab(dataset: "h5py.Dataset", file: File) -> StoredArray:
    """Wrap a MATLAB 7.3 variable, which HDF5 stores transposed, and as UTF-16 if it is text."""

    def text(codes: "h5py.Dataset") -> list[str]:
        return [row.astype("<u2").tobytes().decode("utf-16-le").rstrip() for row in codes[...].T]

    kind = dataset.attrs.get("MATLAB_class", b"")
    shape = dataset.shape[::-1]
    if kind == b"char":
        return _sliced(np.array(text(dataset)))
    if kind == b"cell":
        cells = [dataset.file[reference] for reference in dataset[...].ravel()]
        if any(cell.attrs.get("MATLAB_class") != b"char" for cell in cells):
            raise ValueError(f"{dataset.name} in {file} is a MATLAB cell. Save it as a matrix.")
        return _sliced(np.array(["".join(text(cell)) for cell in cells]))
    return _as_vector(shape, lambda: dataset[:].ravel()) or _sliced(
        dataset, lambda rows: dataset[..., rows].T, shape
    )


@contextmanager
def open_mat(file: File, stream: IO[bytes]) -> Iterator[NamedArrays]:
    """Open a MATLAB file older than version 7.3, whose variables can only be loaded whole."""

    def attempt(function: Callable[..., Any], **options: object) -> Any:
        stream.seek(0)
        try:
            return function(stream, **options)
        except Exception as error:  # SciPy raises many types of exception
            raise file.damaged(error) from error

    def stored(name: str, shape: tuple[int, ...], kind: str) -> StoredArray:
        if kind != "sparse":
            require_fits_in_memory(8 * prod(shape), file, "HDF5, or .mat 7.3")
        array = attempt(scipy.io.loadmat, variable_names=[name])[name]
        if kind == "cell" and all(cell.dtype.kind == "U" for cell in array.flat):
            array = np.array(["".join(cell) for cell in array.flat])
        elif kind in ("cell", "struct", "object", "opaque"):
            raise ValueError(f"{name} in {file} is a MATLAB {kind}. Save it as a matrix.")
        if kind == "sparse":
            return _sliced(array.tocsr())
        array = np.char.rstrip(array) if kind == "char" else array
        return _as_vector(array.shape, array.ravel) or _sliced(array)

    yield {entry[0]: partial(stored, *entry) for entry in attempt(scipy.io.whosmat)}


def _as_vector(shape: tuple[int, ...], load: Callable[[], np.ndarray]) -> StoredArray | None:
    """Wrap a matrix of one row or column, MATLAB's vector, as 1-D. Otherwise return None."""
    return _sliced(load()) if len(shape) == 2 and min(shape) == 1 else None


def of_xarray(dataset: "xr.Dataset") -> NamedArrays:
    """Return an xarray dataset's data variables, sorted by name because zarr keeps no order."""
    return {
        str(name): partial(_sliced, each.variable)
        for name, each in sorted(dataset.data_vars.items())
    }


@contextmanager
def open_classic_netcdf(file: File, stream: IO[bytes]) -> Iterator[NamedArrays]:
    import xarray as xr

    require_fits_in_memory(2 * stream.seek(0, io.SEEK_END), file, "NetCDF-4")
    stream.seek(0)
    try:
        dataset = xr.open_dataset(io.BytesIO(stream.read()), engine="scipy", decode_timedelta=False)
    except Exception as error:  # SciPy raises many types of exception
        raise file.damaged(error) from error
    with dataset:
        yield of_xarray(dataset)
