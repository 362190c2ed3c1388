"""Open the user's X, y and weights as a `Dataset`, for a new fit or for a fitted network."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt

from delm.data.axis_names import AxisNames
from delm.data.batch import Batch, Named
from delm.data.dataset import Dataset
from delm.data.input_spec import InputSpec
from delm.data.inputs import (
    Task,
    as_array,
    as_y,
    in_memory_column,
    infer_task,
    nullable_as_objects,
    open_rows,
)
from delm.data.kinds import column_names, is_dask_frame, is_frame
from delm.data.windows import overlap_of
from delm.data.xarray_layout import Grid
from delm.engine.arguments import prepare_inputs
from delm.engine.passes import Engine
from delm.engine.summaries import summarised
from delm.fitting.columns import constraints_of, offset_layers, signs_by_index
from delm.fitting.extracting import cache_features, column_extractors, extractor_input_spec
from delm.fitting.grouping import ByPosition, ByValue, grouped
from delm.fitting.recipe import Goal, Job, Outline, Recipe, seed_of
from delm.fitting.results import Fitted
from delm.fitting.weighting import ByAge, ByClass, balanced, by_class
from delm.input_types import Data, Json
from delm.model import Network
from delm.tables.names import find_columns


def open_job(
    engine: Engine,
    recipe: Recipe,
    batch: Batch,
    validation: Batch | None = None,
    previous: Fitted | None = None,
    is_partial: bool = False,
    chosen: Json | None = None,
    is_dry: bool = False,
) -> tuple[Job, Network]:
    """Open a fit's inputs, and return its `Job` and a blank network that has no layers yet.

    A table is encoded once here, so that later passes need not parse it again. `is_dry` skips that,
    for `plan()`. `chosen` holds the choices of an interrupted fit that is being resumed.
    """
    chosen, grid = chosen or {}, grid_of(recipe, batch, previous)
    overlap, given = overlap_of(batch.X), batch  # read before `prepare_inputs` hides the windows
    features = previous.network.input_spec.features if previous else ()
    # The column named by `groups` remains a feature, unless X goes through an extractor.
    batch = prepare_inputs(engine, batch, grid, features, keeps_groups=not recipe.extractor)
    batch = batch if recipe.goal else replace(batch, y=None)
    task = None if batch.y is None else _task(recipe.goal, batch.y)
    seed = previous.network.seed if previous else chosen.get("seed", seed_of(recipe.random_state))
    if input_spec := extractor_input_spec(engine, recipe, batch.X, previous, seed):
        X = input_spec.open(batch.X, counts_first=True)
    else:
        stored = chosen.get("encoding")
        input_spec, X = _learn_input_spec(
            engine, recipe, batch, previous, task, is_partial, stored, seed
        )
    if input_spec.extractors and not is_dry:
        X = cache_features(engine, input_spec, X)
    elif input_spec.encoding and not is_dry:
        X = engine.computed(X)
    labels = previous.network.target_labels if previous else None
    y = labels.matched(batch.y, "y") if labels else batch.y
    name = getattr(y, "name", None) if is_frame(y) else None
    labels, y = AxisNames.of(y) if task else None, as_y(y, task)
    dtype = _precision(recipe.dtype, np.dtype(np.float32) if input_spec.extractors else X.dtype)
    target_shape = () if y is None else tuple(y.shape[1:])
    origin = {"targets": [name]} if isinstance(name, str) else None
    width, constraints = prod(X.shape[1:]), constraints_of(input_spec, recipe.monotonic_cst)
    blank = Network(
        input_spec,
        preprocessing=(),
        hidden=[],
        readout=None,
        decoder=(),
        target_shape=target_shape,
        target_labels=labels,
        dtype=dtype.name,
        seed=seed,
        origin=origin,
        grid=grid,
        offsets=offset_layers(input_spec, width, recipe.offset, recipe.exposure),
        constraints=constraints,
        loss=str((recipe.loss.name, *vars(recipe.loss).values())) if recipe.loss else "auto",
    )

    held_out = None
    if validation is not None:
        validation = _with_training_columns(validation, given)
        if validation.X is None or (task is not None and validation.y is None):
            raise ValueError(
                "X_val and y_val go together. Pass both, or neither and no sample_weight_val."
            )
        held_out = open_batch(engine, blank, task, validation, "_val")
    weights, groups = batch.sample_weight, nullable_as_objects(batch.cv)
    if not is_dry:
        pairs = zip((batch.y, weights, batch.cv), (y, weights, groups), strict=True)
        y, weights, groups = (_read_once(engine, *each) for each in pairs)
    rows = open_rows(X, y, weights, engine.column, groups=groups)
    if batch.held_out_by:
        rows = grouped(rows, _grouping_by_value(engine, rows, batch.held_out_by, seed))
    elif overlap and task and validation is None and not is_partial:
        rows = grouped(rows, ByPosition(in_runs=True, overlap=overlap))
    rows = weighted(engine, recipe, rows, task)
    held_out = held_out and held_out.then(*by_class(rows))
    job = Job(
        recipe,
        engine,
        rows,
        held_out,
        task,
        n_targets=prod(target_shape),
        dtype=dtype,
        seed=seed,
        row_shape=input_spec.shape,
        below=Outline(rows.width),
        encoding=input_spec.encoding,
        is_partial=is_partial,
        previous=previous,
        resumed_start=chosen.get("start"),
        has_names=input_spec.names is not None and not input_spec.extractor,
        offsets=blank.offsets,
        signs=signs_by_index(input_spec, constraints),
    )
    trainers = [each for trainer in recipe.trainers for each in trainer.for_job(job)]
    return replace(job, recipe=replace(recipe, trainers=trainers)), blank


def _with_training_columns(validation: Batch, training: Batch) -> Batch:
    """Take the validation y and weights from the columns that training named, if they exist."""
    if validation.y is None and isinstance(training.y, Named):
        validation = replace(validation, y=training.y)
    weights = training.sample_weight
    is_named = validation.sample_weight is None and isinstance(weights, Named)
    if is_named and None not in find_columns([weights.names], column_names(validation.X) or ()):
        validation = replace(validation, sample_weight=weights)
    return validation


def _read_once(engine: Engine, given: object, opened: Data) -> Data:
    """Cache a y, weights or groups from a Dask data frame, so the frame is read only once."""
    return engine.computed(as_array(opened)) if is_dask_frame(given) else opened


def _grouping_by_value(engine: Engine, rows: Dataset, kind: str, seed: int) -> ByValue:
    """Return the step that groups rows by the user's `groups` or `order_by`, as `kind` says."""
    from delm.data.splits import FIRST_VALUES, ByColumn  # pandas is slow to import

    if kind == "groups":
        return ByValue(ByColumn(kind, seed))
    firsts = engine.first_rows(rows.source.columns["groups"], FIRST_VALUES)  # type: ignore[attr-defined]
    rule = ByColumn(kind, seed).suited_to(firsts) if firsts.ndim == 1 else ByColumn(kind, seed)
    return ByValue(rule)


def grid_of(recipe: Recipe, batch: Batch, previous: Fitted | None) -> Grid | None:
    """Return the xarray layout of X's samples and features, reusing a fitted network's if any."""
    known = previous.network if previous else recipe.features
    if isinstance(known, Network) and known.grid:
        return known.grid
    is_of_cases = recipe.takes_sequences or recipe.extractor
    return None if is_of_cases else Grid.of(batch.X, batch.y, recipe.missing != "impute")


def open_batch(
    engine: Engine | None, network: Network, task: Task, batch: Batch, suffix: str = ""
) -> Dataset:
    """Open rows in the form that `network` was fitted on. Only small batches may omit `engine`."""
    batch = prepare_inputs(engine, batch, network.grid, network.input_spec.features)
    input_spec, name = network.input_spec, f"X{suffix}"
    X = input_spec.open(batch.X, name, counts_first=True)
    if engine and input_spec.extractors and suffix:  # a fit reads its validation rows many times
        X = cache_features(engine, input_spec, X)
    y = network.open_targets(batch.y, task, f"y{suffix}")
    open_column = engine.column if engine else in_memory_column
    return open_rows(X, y, batch.sample_weight, open_column, suffix, batch.cv)


def weighted(engine: Engine | None, recipe: Recipe, rows: Dataset, task: Task) -> Dataset:
    """Add the steps that reweight the rows for `forgetting_factor` and `class_weight`."""
    if recipe.forgetting_factor < 1:
        rows = replace(rows, steps=(ByAge(recipe.forgetting_factor, rows.n_rows), *rows.steps))
    if recipe.class_weight is None:
        return rows
    if task == "multilabel":
        raise ValueError("class_weight does not apply to multilabel y. Use sample_weight.")
    if isinstance(recipe.class_weight, dict):
        return rows.then(ByClass(recipe.class_weight))
    assert engine is not None
    return rows.then(balanced(engine, rows))


def fitted_task(recipe: Recipe, network: Network) -> Task:
    if recipe.goal == "regression":
        return "regression"
    return "multilabel" if network.target_shape else "classification"


def _task(goal: Goal, y: Data) -> Task:
    if goal == "labels":
        shape = as_array(y).shape
        return "multilabel" if len(shape) == 2 and shape[1] > 1 else "classification"
    return infer_task(y) if goal == "any" else goal


def _learn_input_spec(
    engine: Engine,
    recipe: Recipe,
    batch: Batch,
    previous: Fitted | None,
    task: Task,
    is_partial: bool,
    stored: Json | None,
    seed: int,
) -> tuple[InputSpec, Any]:
    """Learn X's shape, names and encoding, or reuse a fitted network's. Also return X, opened."""
    X, known = batch.X, previous.network if previous else recipe.features
    while isinstance(known, Recipe):
        known = known.features
    if known is not None and (known.input_spec.encoding or known.input_spec.labels):
        return replace(known.input_spec, owner=recipe.name), known.input_spec.open(X)
    style = {
        "is_rich": recipe.suits_tables
        and known is None
        and not recipe.trainers[0].decodes
        and getattr(X, "ndim", 2) == 2,
        "has_means": recipe.features is None and task is not None,
        "holds_dates": not (is_partial or recipe.extrapolates),
        "is_partial": is_partial,
        "offsets": tuple(each for each in (recipe.offset, recipe.exposure) if each is not None),
        "extractors": column_extractors(engine, recipe, X, seed),
    }
    return InputSpec.learn(
        recipe.name,
        X,
        recipe.missing,
        recipe.takes_sequences,
        stored,
        partial(summarised, engine),
        **style,
    )


def _precision(chosen: npt.DTypeLike | None, of_input: np.dtype) -> np.dtype:
    """Return the dtype to compute in: the `chosen` one, or float64 only for float64 input."""
    if chosen is None:
        is_double = of_input.kind == "f" and of_input.itemsize >= 8
        return np.dtype(np.float64 if is_double else np.float32)
    if np.dtype(chosen) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {chosen}.")
    return np.dtype(chosen)
