"""Features with their ids, written so that the work resumes and the output can be extended."""

import json
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa

from delm.data.dataset import Dataset
from delm.data.inputs import open_columns
from delm.data.zarr_arrays import MARK, read
from delm.engine.fingerprints import fingerprint
from delm.engine.passes import Engine
from delm.files.parquet_parts import ParquetParts, record_of, write_parts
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
    """A model's lazy output, and the columns that are copied beside it.

    Attributes
    ----------
    kept
        Arrays of numbers, times or text.
    nullable
        The pandas type of each kept column of integers that may have gaps, and so travels as text.
    made_by
        The model, the layer and the dtype.
    encoding
        A digest of what the model makes of a table's values before its layers see them.
    """

    values: Any
    names: list[str]
    kept: dict[str, Any]
    nullable: dict[str, Any]
    made_by: dict[str, Any]
    encoding: str

    @property
    def record(self) -> dict[str, Any]:
        return self.made_by | {"kept": list(self.kept)}

    def require_like(self, record: dict[str, Any] | None, path: Path) -> None:
        if not record:
            raise FileExistsError(
                f"{path} does not record the model that made it, so nothing is appended."
            )
        for name, now in (self.record | {"encoding": self.encoding}).items():
            if record.get(name, now) != now:
                raise ValueError(
                    f"These features cannot join those in {path}: its {name} is "
                    f"{record.get(name)}, and theirs is {now}. Choose another output."
                )

    def recorded(self, drafts: list[str]) -> dict[str, Any]:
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
            journal = stack.enter_context(checkpointing(checkpoint))
            name = journal.bind(engine, _identity(engine, features), draft=uuid.uuid4().hex)[
                "draft"
            ]
        if not append:
            output.replace(engine, name, overwrite)
        elif not name or name not in output.record()["drafts"]:  # or only the last word was lost
            draft = place.draft(name)
            if not name:
                stack.callback(draft.remove)
            output.append(engine, draft, name)
            draft.remove()


def _identity(engine: Engine, features: Features) -> dict[str, Any]:
    identity = identity_of(engine, features.values)
    for name, array in features.kept.items():
        column = Dataset(open_columns({"X": array}, engine.column))
        identity[f"column {name}"] = fingerprint(engine, column, is_exact=True)
    return identity | {"features": json.dumps(features.record), "encoding": features.encoding}


@dataclass
class _Zarr:
    place: Location
    features: Features
    kind: str
    storage_options: StorageOptions

    @property
    def _arrays(self) -> dict[str, Any]:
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
            self.features.require_like(record := output.record["features"], self.place.url)
            for key in self._arrays:
                source, appender = new[key] if key else new, output.appender(key)
                for rows in slices(source.shape[0], source.chunks[0]):
                    appender.append(read(source, rows))
            output.n_rows += source.shape[0]
            output.record["features"] = self.features.recorded([*record["drafts"], name])

    def _fill(self, engine: Engine, draft: Location, name: str) -> None:
        record, mark = self.features.recorded([name]), None
        if self.kind == "array":
            mark = unfinished_mark("array", features=record)
        elif draft.node() is None:
            create_root(draft.store(), "dataset", arrays=list(self._arrays), features=record)
        for key, array in self._arrays.items():
            column = open_columns({"X": array}, engine.column).columns["X"]
            write_column(engine, column, draft, key, mark)


@dataclass
class _Parquet:
    place: Location
    features: Features

    def record(self) -> Any:
        return record_of(self.place)

    def check(self, overwrite: bool) -> None:
        if not self.place.is_vacant() and not (overwrite and self.record()):
            remedy = "pass --overwrite or --append" if self.record() else "remove it yourself"
            raise FileExistsError(f"{self.place.url} exists. Choose another path, or {remedy}.")

    def replace(self, engine: Engine, name: str, overwrite: bool) -> None:
        draft = self.place.draft(name)
        try:
            write_parts(engine, draft, self.features.values, self.features.kept, self._schema())
            output = ParquetParts(draft)
            output.record = self.features.recorded([name])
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
            self.features.require_like(output.record, self.place.url)
            output.take(draft, number=len(drafts := output.record["drafts"]))
            output.record = self.features.recorded([*drafts, name])

    def _schema(self) -> pa.Schema:
        features = self.features
        types = {name: column.dtype for name, column in features.kept.items()}
        types |= dict.fromkeys(features.names, features.values.dtype)
        fields = {
            k: pa.string() if t.kind in "OUT" else pa.from_numpy_dtype(t) for k, t in types.items()
        }
        # Without its own note of these types, pandas would read long ids beside a gap as floats.
        nullable = pa.Schema.from_pandas(
            pd.DataFrame({name: pd.array([], dtype) for name, dtype in features.nullable.items()}),
            preserve_index=False,
        )
        fields |= dict(zip(nullable.names, nullable.types, strict=True))
        notes = nullable.metadata if features.nullable else {}
        return pa.schema(fields, notes | {MARK: json.dumps(features.record)})
