"""Writing extracted features and their ids to zarr or Parquet, with resuming and appending."""

import json
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa

from delm.data.dataset import Dataset
from delm.data.inputs import open_columns
from delm.data.zarr_arrays import MARK, read
from delm.engine.fingerprints import fingerprint
from delm.engine.passes import Engine
from delm.files.parquet_parts import ParquetParts, record_of, write_parts
from delm.input_types import Json
from delm.maths.workspace import slices
from delm.storage.appending import ZarrRows, appending
from delm.storage.checkpoints import checkpointing
from delm.storage.datasets import identity_of, write_column
from delm.storage.stores import (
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


@dataclass(frozen=True)
class Features:
    """A model's hidden activations (`values`, computed lazily), and the columns to copy with them.

    Attributes
    ----------
    kept
        The columns to copy, such as ids, as arrays of numbers, times or text.
    nullable
        The pandas dtype of each kept column of nullable integers. `kept` holds those as text.
    made_by
        The model's digest and class, the layer and the dtype.
    encoding
        A digest of the constants, such as fill values, that encode a table's columns as numbers.
    """

    values: da.Array | np.ndarray
    names: list[str]
    kept: dict[str, da.Array | np.ndarray]
    nullable: dict[str, pd.api.extensions.ExtensionDtype]
    made_by: Json
    encoding: str

    @property
    def record(self) -> Json:
        return self.made_by | {"kept": list(self.kept)}

    def require_same_model(self, record: Json | None, path: Path) -> None:
        """Raise unless the output at `path`, going by its `record`, was made in the same way."""
        if not record:
            raise FileExistsError(
                f"{path} does not record the model that made it, so nothing is appended."
            )
        # The layer comes first, since another layer also changes the model's digest.
        expected = {"layer": self.record["layer"]} | self.record | {"encoding": self.encoding}
        for name, now in expected.items():
            if record.get(name, now) != now:
                raise ValueError(
                    f"These features cannot join those in {path}: its {name} is "
                    f"{record.get(name)}, and theirs is {now}. Use the model and the settings that "
                    "wrote it, or choose another output."
                )

    def stored_record(self, drafts: list[str]) -> Json:
        """Return the record to store. `drafts` names each write that the output contains."""
        return self.record | {"encoding": self.encoding, "drafts": drafts}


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
    """Write the features to a temporary draft, then move it to `place` or append it there.

    With a checkpoint the draft has a fixed name, so that a repeated call resumes it. `as_array`
    asks for one zarr array instead of a dataset.
    """
    if append and overwrite:
        raise ValueError("append and overwrite contradict each other. Pass one.")
    is_parquet = place.url.lower().endswith(".parquet")
    kind = "array" if as_array else "dataset"
    output = (
        _ParquetOutput(place, features)
        if is_parquet
        else _ZarrOutput(place, features, kind, storage_options)
    )
    append = append and not place.is_vacant()
    with ExitStack() as stack:
        if append:
            features.require_same_model(output.record(), place.url)
        else:
            output.check(overwrite)
        name = ""
        if checkpoint is not None:
            journal = stack.enter_context(checkpointing(checkpoint))
            saved = journal.bind(engine, _identity(engine, features), draft=uuid.uuid4().hex)
            name = saved["draft"]
        if not append:
            output.replace(engine, name, overwrite)
        # A draft that is already listed was committed by a run that died just before it returned.
        elif not name or name not in output.record()["drafts"]:
            draft = place.draft(name)
            if not name:
                stack.callback(draft.remove)
            output.append(engine, draft, name)
            draft.remove()


def _identity(engine: Engine, features: Features) -> Json:
    """Return the fingerprints by which a checkpoint recognises the same rows and model."""
    identity = identity_of(engine, features.values)
    for name, array in features.kept.items():
        column = Dataset(open_columns({"X": array}, engine.column))
        identity[f"column {name}"] = fingerprint(engine, column, is_exact=True)
    return identity | {"features": json.dumps(features.record), "encoding": features.encoding}


@dataclass
class _ZarrOutput:
    """A zarr output for features, whose `kind` is "array" or "dataset"."""

    place: Location
    features: Features
    kind: str
    storage_options: StorageOptions

    @property
    def _arrays(self) -> dict[str, da.Array | np.ndarray]:
        return {"" if self.kind == "array" else "X": self.features.values} | self.features.kept

    def record(self) -> Any:
        mark = mark_of(open_root(self.place.url, self.storage_options))
        if mark.get("kind", self.kind) != self.kind and "features" in mark:
            raise ValueError(
                f"{self.place.url} is a zarr {mark['kind']}, and these features would be a "
                f"{self.kind}. Append to it in the way that wrote it."
            )
        return mark.get("features")

    def check(self, overwrite: bool) -> None:
        check_destination(self.place.url, self.kind, overwrite, self.storage_options)

    def replace(self, engine: Engine, name: str, overwrite: bool) -> None:
        with writing(self.place.url, self.kind, overwrite, self.storage_options, name) as draft:
            self._fill(engine, draft, name)

    def append(self, engine: Engine, draft: Location, name: str) -> None:
        self._fill(engine, draft, name)
        new: Any = draft.node()
        with appending(self.place, ZarrRows) as output:
            record = output.record["features"]
            self.features.require_same_model(record, self.place.url)
            for key in self._arrays:
                source, appender = new[key] if key else new, output.appender(key)
                for rows in slices(source.shape[0], source.chunks[0]):
                    appender.append(read(source, rows))
            output.n_rows += source.shape[0]
            output.record["features"] = self.features.stored_record([*record["drafts"], name])

    def _fill(self, engine: Engine, draft: Location, name: str) -> None:
        record, mark = self.features.stored_record([name]), None
        if self.kind == "array":
            mark = unfinished_mark("array", features=record)
        elif draft.node() is None:
            create_root(draft.store(), "dataset", arrays=list(self._arrays), features=record)
        for key, array in self._arrays.items():
            column = open_columns({"X": array}, engine.column).columns["X"]
            write_column(engine, column, draft, key, mark)


@dataclass
class _ParquetOutput:
    """An output for features that is a folder of Parquet files."""

    place: Location
    features: Features

    def record(self) -> Any:
        return record_of(self.place)

    def check(self, overwrite: bool) -> None:
        if not self.place.is_vacant() and not (overwrite and self.record()):
            remedy = (
                "pass --overwrite or --append (in Python, overwrite=True or append=True)"
                if self.record()
                else "remove it yourself"
            )
            raise FileExistsError(f"{self.place.url} exists. Choose another path, or {remedy}.")

    def replace(self, engine: Engine, name: str, overwrite: bool) -> None:
        draft = self.place.draft(name)
        try:
            write_parts(engine, draft, self.features.values, self.features.kept, self._schema())
            output = ParquetParts(draft)
            output.record = self.features.stored_record([name])
            output.commit()
            self.check(overwrite)
            self.place.replace_by(draft, record_of)
        finally:
            if not name:
                draft.remove()

    def append(self, engine: Engine, draft: Location, name: str) -> None:
        schema = ParquetParts(self.place).schema or self._schema()
        write_parts(engine, draft, self.features.values, self.features.kept, schema)
        with appending(self.place, ParquetParts) as output:
            self.features.require_same_model(output.record, self.place.url)
            drafts = output.record["drafts"]
            output.take(draft, number=len(drafts))
            output.record = self.features.stored_record([*drafts, name])

    def _schema(self) -> pa.Schema:
        features = self.features
        types = {name: column.dtype for name, column in features.kept.items()}
        types |= dict.fromkeys(features.names, features.values.dtype)
        fields = {
            k: pa.string() if t.kind in "OUT" else pa.from_numpy_dtype(t) for k, t in types.items()
        }
        # Without this metadata, pandas would round long ids to floats if any id is missing.
        nullable = pa.Schema.from_pandas(
            pd.DataFrame({name: pd.array([], dtype) for name, dtype in features.nullable.items()}),
            preserve_index=False,
        )
        fields |= dict(zip(nullable.names, nullable.types, strict=True))
        notes = nullable.metadata if features.nullable else {}
        return pa.schema(fields, notes | {MARK: json.dumps(features.record)})
