"""Features with their ids, written so that the work resumes and the output can be extended."""

import json
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import zarr

from delm.data.columns import bytes_per_row
from delm.data.dataset import Block, Dataset
from delm.data.inputs import open_columns
from delm.data.zarr_arrays import MARK, for_writing, is_local, read
from delm.engine.fingerprints import fingerprint
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost
from delm.maths.workspace import slices
from delm.storage.checkpoints import checkpointing
from delm.storage.datasets import identity_of, write_column
from delm.storage.stores import (
    PARQUET_RECORD,
    Location,
    Path,
    StorageOptions,
    check_destination,
    create_root,
    mark_of,
    open_root,
    unfinished_mark,
    writing,
)

_PART_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Features:
    """`made_by` names the model, the layer and the dtype."""

    values: Any
    names: list[str]
    kept: dict[str, Any]
    made_by: dict[str, Any]

    @property
    def record(self) -> dict[str, Any]:
        return self.made_by | {"kept": list(self.kept)}

    def require_like(self, record: dict[str, Any] | None, path: Path) -> None:
        if record is None:
            raise FileExistsError(
                f"{path} does not record the model that made it, so nothing is appended."
            )
        for name, now in self.record.items():
            if record.get(name) != now:
                raise ValueError(
                    f"These features cannot join those in {path}: its {name} is "
                    f"{record.get(name)}, and theirs is {now}. Choose another output."
                )


def write(
    engine: Engine,
    features: Features,
    place: Location,
    *,
    as_array: bool,
    append: bool,
    overwrite: bool,
    checkpoint: Path | None,
    storage_options: StorageOptions,
) -> None:
    """Write to a draft, and then make that the output or add it to the output."""
    if append and overwrite:
        raise ValueError("append and overwrite contradict each other. Pass one.")
    is_parquet = place.url.lower().endswith(".parquet")
    kind = "array" if as_array else "dataset"
    output = (
        _Parquet(place, features) if is_parquet else _Zarr(place, features, kind, storage_options)
    )
    append = append and not place.is_vacant()
    with ExitStack() as stack:
        if append:
            features.require_like(output.record(), place.url)
        else:
            output.check(overwrite)
        name = ""
        if checkpoint is not None:
            identity = identity_of(engine, features.values)
            identity["features"] = json.dumps(features.record)
            for key, array in features.kept.items():
                identity[f"column {key}"] = fingerprint(
                    engine, Dataset(open_columns({"X": array}, engine.column))
                )
            journal = stack.enter_context(checkpointing(checkpoint))
            name = journal.bind(engine, identity, draft=uuid.uuid4().hex)["draft"]
        if not append:
            output.replace(engine, name, overwrite)
        elif not name or name not in output.record()["drafts"]:  # or only the last word was lost
            draft = place.draft(name)
            if not name:
                stack.callback(draft.remove)
            output.fill(engine, draft, name)
            with place.locked():
                features.require_like(output.record(), place.url)
                output.extend(draft, name)
            draft.remove()


@dataclass
class _Zarr:
    place: Location
    features: Features
    kind: str
    storage_options: StorageOptions

    def _root(self) -> Any:
        return open_root(self.place.url, self.storage_options)

    def record(self) -> Any:
        return mark_of(self._root()).get("features")

    def check(self, overwrite: bool) -> None:
        check_destination(self.place.url, self.kind, overwrite, self.storage_options)

    def replace(self, engine: Engine, name: str, overwrite: bool) -> None:
        with writing(self.place.url, self.kind, overwrite, self.storage_options, name) as draft:
            self.fill(engine, draft, name)

    def fill(self, engine: Engine, draft: Location, name: str) -> None:
        record, mark = self.features.record | {"drafts": [name]}, None
        arrays = {"" if self.kind == "array" else "X": self.features.values} | self.features.kept
        if self.kind == "array":
            mark = unfinished_mark("array", features=record)
        elif draft.node() is None:
            create_root(draft.store(), "dataset", arrays=list(arrays), features=record)
        for key, array in arrays.items():
            write_column(
                engine, open_columns({"X": array}, engine.column).columns["X"], draft, key, mark
            )

    def extend(self, draft: Location, name: str) -> None:
        """Write the rows beyond the arrays' ends. They count once the root's metadata says so."""
        root: Any = zarr.open(self.place.store(), mode="r+", zarr_format=3, **self._unconsolidated)
        new: Any = draft.node()
        mark = dict(mark_of(root))
        pairs = (
            [(root, new)] if self.kind == "array" else [(root[k], new[k]) for k in mark["arrays"]]
        )
        start = mark.get("n_rows", pairs[0][0].shape[0])
        stop = start + pairs[0][1].shape[0]
        for target, source in pairs:
            if not (target.dtype.kind == "T" or np.can_cast(source.dtype, target.dtype)):
                raise ValueError(_MISTYPED.format(target.basename, target.dtype, source.dtype))
            longer = target.metadata.update_shape((stop, *target.shape[1:]))
            longer = for_writing(zarr.Array(zarr.AsyncArray(longer, target.store_path)))
            for rows in slices(source.shape[0], source.chunks[0]):
                longer[start + rows.start : start + rows.stop] = read(source, rows).astype(
                    target.dtype
                )
        mark["features"] = mark["features"] | {"drafts": [*mark["features"]["drafts"], name]}
        if self.kind == "array":
            longer.attrs[MARK] = mark  # which saves its shape too
            return
        root.attrs[MARK] = dict(mark_of(root)) | {"n_rows": start, "format": 2}
        for target, _ in pairs:
            target.resize((stop, *target.shape[1:]))
        root.attrs[MARK] = mark | {"n_rows": stop, "format": 2}

    @property
    def _unconsolidated(self) -> dict[str, Any]:
        return {} if self.kind == "array" else {"use_consolidated": False}


_MISTYPED = "The column {!r} held {}, and now holds {}. Give it one type in all the files."


def _record_of(folder: Location) -> Any:
    files, path = folder.filesystem, f"{folder.path}/{PARQUET_RECORD}"
    return json.loads(files.cat_file(path)) if files.isfile(path) else None


@dataclass
class _Parquet:
    """A folder of parts, which pandas reads as one table. Those of append n begin `part-n`."""

    place: Location
    features: Features

    def record(self) -> Any:
        return _record_of(self.place)

    def check(self, overwrite: bool) -> None:
        if not self.place.is_vacant() and not (overwrite and self.record()):
            remedy = "pass --overwrite or --append" if self.record() else "remove it yourself"
            raise FileExistsError(f"{self.place.url} exists. Choose another path, or {remedy}.")

    def replace(self, engine: Engine, name: str, overwrite: bool) -> None:
        draft = self.place.draft(name)
        try:
            self.fill(engine, draft, name, 0)
            self._save(draft, [name])
            self.check(overwrite)
            self.place.replace_by(draft, _record_of)
        finally:
            if not name:
                draft.remove()

    def fill(self, engine: Engine, draft: Location, name: str, number: int | None = None) -> None:
        features, schema = self.features, None
        if number is None:
            number = len(self.record()["drafts"])
            (first, *_) = self._parts(self.place)
            with self.place.filesystem.open(first) as file:
                schema = pyarrow.parquet.read_schema(file)
        if is_local(draft.filesystem):
            draft.filesystem.makedirs(draft.path, exist_ok=True)
        draft.filesystem.touch(probe := f"{draft.path}/_probe")
        if not all(engine.executor.everywhere(partial(draft.filesystem.exists, probe))):
            raise OSError(
                "Not every worker can reach the folder being written. Use a shared folder or a URL."
            )
        ids = [da.asarray(column).astype(object) for column in features.kept.values()]
        rows = Dataset(
            open_columns(
                {"X": features.values, "y": da.stack(ids, 1) if ids else None}, engine.column
            )
        )
        height = max(1, _PART_BYTES // bytes_per_row(features.values.shape, features.values.dtype))
        parts = _WriteParts(draft, number, height, schema or self._schema())
        done = {
            int(path.removesuffix(".parquet").rpartition("-")[2]) for path in self._parts(draft)
        }
        edges = sorted(done | {rows.n_rows})
        for start, stop in zip([0, *(edge + height for edge in edges)], edges, strict=False):
            if start < stop:
                engine.reduce(rows, parts, "Writing", exact_tiles=True, rows=range(start, stop))
        draft.filesystem.invalidate_cache()
        draft.filesystem.rm(
            [
                path
                for path in draft.filesystem.ls(draft.path, detail=False)
                if not path.endswith(".parquet")
            ]
        )

    def extend(self, draft: Location, name: str) -> None:
        """Move the parts in, in place of any that a killed append left."""
        drafts, files = self.record()["drafts"], self.place.filesystem
        for path in self._parts(self.place):
            if path.rpartition("/")[2].startswith(f"part-{len(drafts):05}-"):
                files.rm_file(path)
        for path in self._parts(draft):
            files.mv(path, f"{self.place.path}/part-{len(drafts):05}-{path.rpartition('-')[2]}")
        self._save(self.place, [*drafts, name])

    def _schema(self) -> pa.Schema:
        features = self.features
        types = {name: column.dtype for name, column in features.kept.items()}
        types |= dict.fromkeys(features.names, features.values.dtype)
        fields = {
            k: pa.string() if t.kind in "OUT" else pa.from_numpy_dtype(t) for k, t in types.items()
        }
        return pa.schema(fields, {MARK: json.dumps(features.record)})

    def _save(self, folder: Location, drafts: list[str]) -> None:
        path, record = f"{folder.path}/{PARQUET_RECORD}", self.features.record | {"drafts": drafts}
        folder.filesystem.pipe_file(f"{path}.new", json.dumps(record).encode())
        folder.filesystem.mv(f"{path}.new", path)

    @staticmethod
    def _parts(folder: Location) -> list[str]:
        folder.filesystem.invalidate_cache()
        return sorted(
            p for p in folder.filesystem.ls(folder.path, detail=False) if p.endswith(".parquet")
        )


@dataclass(frozen=True)
class _WriteParts(Reduction[None]):
    """Each tile is one file, which appears only once it is whole."""

    folder: Location
    number: int
    height: int
    schema: pa.Schema

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost(row_bytes=2 * width * itemsize, row_flops=2000 * width, tile_rows=self.height)

    def start(self) -> None:
        pass

    def fold(self, state: None, block: Block) -> None:
        columns, ids = [], [] if block.y is None else list(block.y.T)
        for field, values in zip(
            self.schema, [*ids, *np.ascontiguousarray(block.X.T)], strict=True
        ):
            column = pa.array(pd.Series(values).infer_objects())
            try:
                columns.append(column.cast(field.type))
            except pa.ArrowException:
                raise ValueError(_MISTYPED.format(field.name, field.type, column.type)) from None
        files, name = self.folder.filesystem, f"part-{self.number:05}-{block.start:012}.parquet"
        with files.open(draft := f"{self.folder.path}/_{uuid.uuid4().hex}", "wb") as file:
            table = pa.Table.from_arrays(columns, schema=self.schema)
            pyarrow.parquet.write_table(table, file, use_dictionary=False, write_page_checksum=True)
        files.mv(draft, f"{self.folder.path}/{name}")

    def merge(self, state: None, other: None) -> None:
        pass
