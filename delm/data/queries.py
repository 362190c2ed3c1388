"""Lazy polars frames and Arrow datasets, run once into Parquet and then read as Dask frames."""

import re
from dataclasses import dataclass
from typing import Any

import dask
import fsspec

from delm.data.labels import is_arrow_dataset

_PART_VALUES = 2**21
# The steps after which polars promises no order of the rows.
_REORDERING = re.compile(r"JOIN|AGGREGATE|UNIQUE|SORT")


def may_reorder(query: Any) -> bool:
    return not is_arrow_dataset(query) and bool(_REORDERING.search(query.explain(optimized=False)))


@dataclass(eq=False)
class RowGroups:
    """Reads a Parquet file's row groups. Whatever needs the file holds on to this."""

    url: str

    def __dask_tokenize__(self) -> str:
        return self.url

    def __call__(self, index: int) -> Any:
        import pyarrow.parquet

        with fsspec.open(self.url) as file:
            return pyarrow.parquet.ParquetFile(file).read_row_group(index).to_pandas()

    def filled(self, query: Any) -> Any:
        """Run the query into the file, in bounded memory, and give its rows as a Dask frame."""
        import dask.dataframe as dd
        import pyarrow.parquet

        from delm.data.subsets import Table

        height = max(
            1,
            _PART_VALUES
            // len(query.schema if is_arrow_dataset(query) else query.collect_schema()),
        )
        with fsspec.open(self.url, "wb") as file:
            if is_arrow_dataset(query):
                with pyarrow.parquet.ParquetWriter(file, query.schema) as writer:
                    for batch in query.to_batches(
                        batch_size=height, batch_readahead=1, fragment_readahead=1
                    ):
                        writer.write_batch(batch)
            else:
                query.sink_parquet(file, row_group_size=height)
        with fsspec.open(self.url) as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            lengths = [
                parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)
            ]
            meta = parquet.schema_arrow.empty_table().to_pandas()
        if not lengths:
            return meta
        with dask.config.set({"dataframe.convert-string": False}):
            return Table.of(
                dd.from_map(self, range(len(lengths)), meta=meta, enforce_metadata=False), lengths
            )
