"""The part of `partial_fit` that all estimators share."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from delm.data.batch import Batch
from delm.engine.arguments import prepare_inputs
from delm.engine.passes import Engine
from delm.fitting.extracting import cache_features, extractor_input_spec
from delm.fitting.opening import grid_of
from delm.fitting.recipe import Recipe, RecipeStep, seed_of
from delm.fitting.results import Fitted
from delm.input_types import Data


def partial_fit(
    recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Data | None = None
) -> Fitted:
    """Open one batch, and pass it to the recipe's last step to update or create the model."""
    if recipe.augment:
        raise ValueError("partial_fit does not augment rows. Use fit, or set augment=None.")
    grid, known = grid_of(recipe, batch, fitted), fitted and fitted.network
    with Engine(recipe.verbose) if batch.is_lazy or recipe.extractor else nullcontext() as engine:
        batch = prepare_inputs(engine, batch, grid, known.input_spec.features if known else ())
        if engine and recipe.extractor:
            return _partial_fit_on_features(engine, recipe, fitted, batch, classes)
        if known:  # match the names now, because a warm-up keeps only the values
            named = {"X": known.input_spec.labels, "y": known.target_labels}
            matched = {k: v.matched(getattr(batch, k), k) for k, v in named.items() if v}
            batch = replace(batch, **matched)
        last: RecipeStep = recipe.steps[-1]
        fitted = last.updated(recipe, fitted, batch, classes)
    fitted.network = replace(fitted.network, grid=grid) if grid else fitted.network
    return fitted


def _partial_fit_on_features(
    engine: Engine, recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Data | None
) -> Fitted:
    """Run the extractor on a batch once, and call `partial_fit` on the extracted features."""
    seed = seed_of(recipe.random_state)
    input_spec: Any = extractor_input_spec(engine, recipe, batch.X, fitted, seed)
    features = input_spec.open(batch.X, counts_first=True)
    batch = replace(batch, X=cache_features(engine, input_spec, features))
    if fitted is not None:
        fitted = fitted.copy()
        fitted.network = replace(fitted.network, input_spec=input_spec.of_features())
    fitted = partial_fit(replace(recipe, extractor=None), fitted, batch, classes)
    fitted.network = replace(fitted.network, input_spec=input_spec)
    return fitted
