"""Tell from a Dask data frame's expression whether its row order is reproducible.

Dask optimises each column selection into a separate graph, and many steps (expression nodes) return
their rows in a different order on each run, which could pair X with the wrong y. So the sets here
list the exact classes known to be safe. Any other step, even a subclass, is unsafe.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask.task_spec import TaskRef

from delm.compat import is_partitionwise, name_of_expression, row_sources
from delm.data.array_lineage import calls_only_known_functions
from delm.data.kinds import is_dask_frame
from delm.input_types import ColumnName, Data, Frame

if TYPE_CHECKING:
    from delm.tables.schema import Field

Expression = Any  # a node of a Dask data frame's expression, called a step here


def _classes(**names_by_module: str) -> set[tuple[str, str]]:
    return {(module, name) for module, names in names_by_module.items() for name in names.split()}


_SELECTIONS = _classes(_expr="Projection Drop ArrowStringConversion")
_COMPARISONS = _classes(_expr="LT LE GT GE EQ NE And Or Invert Between Isin IsNa NotNull")
# Steps that return one row for each input row, in the same order.
_ROW_BY_ROW = _SELECTIONS | _COMPARISONS
_ROW_BY_ROW |= _classes(
    _expr="Add Sub Mul Div FloorDiv Mod Pow Neg Abs Sqrt Round Clip MethodOperator UFuncElemwise "
    "Assign AsType Fillna Replace Mask Where Eval ToDatetime ToNumeric ToFrame RenameFrame "
    "RenameSeries RenameAxis ColumnsSetter ResetIndex Index ToSeriesIndex Shift Diff",
    _accessor="PropertyMap FunctionMap",
    _categorical="Categorize",
    _dummies="GetDummies",
    _cumulative="CumSum CumMax CumMin",
)
# Steps that return the same rows in the same order on every run, provided that their input does.
_REPEATABLE = _ROW_BY_ROW | _classes(
    _expr="Filter Query DropnaFrame DropnaSeries Partitions Split",
    _indexing="LocSlice",
    _repartition="Repartition",
    _reductions="Mean Sum Var Min Max Count",
    parquet="ReadParquetFSSpec ReadParquetPyarrowFS",
    io="FromPandas FromArray",
)
_SEEDED_BY_PARTITION = _classes(_expr="Sample SplitTake")
_IN_MEMORY = _classes(io="FromPandas FromArray")


def _class_of(step: Expression) -> tuple[str, str]:
    return type(step).__module__.rpartition(".")[2], type(step).__name__


def is_plain(step: Expression) -> bool:
    """Check that every step of a frame is known to give the same ordered rows on every run."""
    return all(map(_is_repeatable, _steps_of(step)))


def has_known_order(step: Expression) -> bool:
    """Check that a frame `is_plain`, and that `from_pandas` did not reorder it by sorting."""
    return is_plain(step) and not any(
        each.sort and not each.operand("frame").index.is_monotonic_increasing
        for each in _sources_of(step)
        if _class_of(each) == ("io", "FromPandas")
    )


def is_from_memory(step: Expression) -> bool:
    """Check that a frame `is_plain` and comes from pandas or NumPy, so has the user's index."""
    return is_plain(step) and all(_class_of(each) in _IN_MEMORY for each in _sources_of(step))


def is_stored_by_delm(step: Expression) -> bool:
    """Check that a frame `is_plain` and reads only delm's stores, whose rows pair by position."""
    return is_plain(step) and all(map(_is_delm_source, _sources_of(step)))


def is_held_by_workers(step: Expression) -> bool:
    """Check whether a frame was persisted on a cluster, which may recompute it in a new order."""
    return any(
        isinstance(value, TaskRef)
        for each in _sources_of(step)
        if _class_of(each) == ("io", "FromGraph") and not _is_delm_source(each)
        for value in each.operand("layer").values()
    )


def stored_fields(X: Data) -> "dict[ColumnName, Field]":
    """Return the stored column types if X only selects from one delm dataset, and else {}."""
    selecting = _SELECTIONS | _COMPARISONS | {("_expr", "Filter")}
    steps = _steps_of(X.expr) if is_dask_frame(X) else ()
    others = [step for step in steps if _class_of(step) not in selecting]
    return getattr(_reader_of(others[0]), "fields", {}) if len(others) == 1 else {}


def _steps_of(step: Expression) -> Iterator[Expression]:
    seen, pending = set(), [step]
    while pending:
        step = pending.pop()
        if name_of_expression(step) not in seen:
            seen.add(name_of_expression(step))
            yield step
            pending += step.dependencies()


def _sources_of(step: Expression) -> Iterator[Expression]:
    return (each for each in _steps_of(step) if not each.dependencies())


def _reader_of(step: Expression) -> object:
    return step.func if _class_of(step) in _classes(io="FromMap FromMapProjectable") else None


def _is_delm_source(step: Expression) -> bool:
    if _class_of(step) == ("io", "FromGraph"):
        return bool(step.name_prefix.startswith("delm-"))
    return type(_reader_of(step)).__module__.startswith("delm.")


def _is_repeatable(step: Expression) -> bool:
    kind = _class_of(step)
    if kind in _REPEATABLE or _is_delm_source(step):
        return True
    if kind == ("_concat", "Concat"):
        return step.axis == 0 and not step.interleave_partitions
    if kind in _SEEDED_BY_PARTITION:  # the draws change if Dask merges small partitions
        return bool(step.optimize().npartitions == step.npartitions)
    if kind == ("_delayed", "FromDelayed") or not step.dependencies():
        return calls_only_known_functions(step.lower_completely().__dask_graph__())
    return False


@dataclass(frozen=True)
class Origin:
    """The common ancestor `step` of some frames, each derived from it partition by partition.

    If `is_row_by_row`, they all keep the step's rows in order. Otherwise only an index pairs them.
    """

    step: Expression
    is_row_by_row: bool


def origin_of(frames: Iterable[Frame], must_be_plain: bool = False) -> Origin | None:
    """Find the latest step from which all the frames derive partition by partition, if any."""
    frontier = {name_of_expression(frame.expr): frame.expr for frame in frames}
    depths: dict[str, int] = {}
    is_row_by_row = True
    while len(frontier) > 1 or (must_be_plain and not is_plain(*frontier.values())):
        step = frontier.pop(max(frontier, key=lambda name: _depth(frontier[name], depths)))
        is_listed, sources = _class_of(step) in _ROW_BY_ROW, row_sources(step)
        if not (sources and (is_listed or is_partitionwise(step))):
            return None
        if any(each.npartitions != step.npartitions for each in sources):  # as in .loc
            return None
        is_row_by_row &= is_listed
        frontier |= {name_of_expression(each): each for each in sources}
    return Origin(frontier.popitem()[1], is_row_by_row)


def _depth(step: Expression, known: dict[str, int]) -> int:
    name = name_of_expression(step)
    if name not in known:
        known[name] = 1 + max((_depth(each, known) for each in step.dependencies()), default=0)
    return known[name]


def columns_used(step: Expression, frames: Iterable[Frame]) -> list[ColumnName] | None:
    """Return the columns of `step` that the frames select by name, or None if all may be used."""
    name, used = name_of_expression(step), set()
    for frame in frames:
        if name_of_expression(frame.expr) == name:
            return None
        for user in _steps_of(frame.expr):
            if name in map(name_of_expression, user.dependencies()):
                if _class_of(user) != ("_expr", "Projection"):
                    return None
                used.update(user.columns)
    return [column for column in step.columns if column in used] or None
