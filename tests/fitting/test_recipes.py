"""The design: a recipe fits on its own, and a new method needs one trainer and one estimator."""

import subprocess
import sys
import warnings
from dataclasses import dataclass

import catalogue
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, table
from sklearn.base import clone
from sklearn.linear_model import Ridge as ReferenceRidge
from stored import record

import delm
from delm.conceptors import ConceptorFilter, RandomFeatureMemory, Reservoir
from delm.data.batch import Batch
from delm.estimators.parameters import COUNT, estimator, parameter
from delm.estimators.ridge import Regressor
from delm.fitting.fit import fit
from delm.fitting.forecast import moments
from delm.fitting.recipe import Outline, Recipe, Trainer
from delm.fitting.reductions import moments_of
from delm.fitting.results import Trained
from delm.layers import Dense, Scale, apply
from delm.methods.random_layer import RandomLayer
from delm.readouts.penalty import Penalty
from delm.readouts.ridge import Ridge

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, LABELS, Y = table(3000)


@dataclass(frozen=True)
class Covariances(Trainer):
    """A toy method: units along the directions in which X covaries most with the targets."""

    n_units: int
    uses_labels = True

    def outline(self, job):
        return Outline.dense(job.width, self.n_units)

    def works(self, job):
        return [moments("Covariances", 1, 1, job.width, job.n_targets)]

    def train(self, job, data):
        rows = Scale(np.zeros(job.width), np.ones(job.width))
        sums = moments_of(job.engine, data.train, (rows,), data.targets, None)
        directions = np.linalg.svd(sums.ht)[0][:, : self.n_units]
        return Trained([(Dense(directions, -sums.h_mean @ directions, "tanh"),)])


@estimator
class CovarianceRegressor(Regressor):
    """A ridge readout on `Covariances`."""

    n_hidden: int = parameter(COUNT, default=2, kw_only=False)

    def _recipe(self):
        return Recipe([Covariances(self.n_hidden)], self._ridge())


def test_a_new_method_gets_all_the_rest(tmp_path, passes, request):
    model = CovarianceRegressor(2)
    n_planned = model.plan(X, Y).totals["passes"]
    expected = model.fit(X, Y).predict(X)
    assert n_planned == sum(n_rows == len(X) for _, n_rows in passes) == 3
    assert model.score(X, Y) > 0.6
    model.save(tmp_path / "m.zarr")
    np.testing.assert_array_equal(delm.load(tmp_path / "m.zarr").predict(X), expected)
    with pytest.raises(ValueError, match="would be optimistic"):
        model.loo_score(X, Y)
    request.getfixturevalue("client")
    assert_close(clone(model).fit(X, Y).predict(X), expected)


def test_a_recipe_fits_without_an_estimator():
    recipe = Recipe([RandomLayer(30, "tanh")], Ridge(Penalty(0.5)), "regression")
    network = fit(recipe, Batch(X, Y)).network
    H = apply(network.layers(), X)
    assert_close(network.readout(H), ReferenceRidge(0.5).fit(H, Y).predict(H))


@pytest.mark.parametrize("method", ["loo_score", "kfold_scores"])
def test_features_that_saw_labels_cannot_be_cross_validated(tmp_path, method):
    def on(features):
        delm.ELMClassifier(20, features=features).fit(X, LABELS).save(
            tmp_path / "m", overwrite=True
        )
        return getattr(delm.load(tmp_path / "m"), method)(X, LABELS)

    supervised = delm.MOELMAutoencoder(5, max_iter=1).fit(X, LABELS)
    for features in (supervised, delm.RandomFeatures(9, features=supervised)):
        with pytest.raises(ValueError, match="would be optimistic"):
            on(features)
    assert np.min(on(clone(supervised).fit(X))) > 0.4


PLANNED = [
    (name, setting)
    for name, setting in catalogue.CASES
    if not (name.startswith(("LRF", "Reservoir")) and setting == "features")
    and (name, setting) != ("Reservoir", "whiten")
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "setting"), PLANNED)
def test_the_planned_passes_are_those_made(passes, tmp_path, name, setting):
    model = clone(catalogue.MODELS[name]).set_params(**catalogue.SETTINGS[setting])
    model.set_params(checkpoint=tmp_path / "c" if setting == "checkpoint" else None)
    if "start" in model.get_params():  # the other makes its rounds on a sample in memory
        model.set_params(start="random")
    rows = np.tile(record.IMAGES, (2, 1, 1)) + np.arange(4800)[:, None, None] / 1e4
    stages = model.plan(rows, y := np.tile(catalogue.targets(model), 2)).stages
    model.fit(rows, y)
    made = [kind for kind, n_rows in passes if n_rows == len(rows) or kind == "stepping"]
    # A line search may take more than its usual one evaluation.
    steps = sum(stage["passes"] for stage in stages if "L-BFGS" in stage["stage"])
    assert made.count("evaluate") == pytest.approx(steps, rel=0.4)
    assert len(made) - made.count("evaluate") == sum(stage["passes"] for stage in stages) - steps


def test_the_plan_counts_a_tables_passes():
    frame, model = pd.DataFrame(X).assign(word="w"), delm.ELMClassifier(9, class_weight="balanced")
    assert model.plan(frame, LABELS).totals["passes"] == 5


@pytest.mark.parametrize(
    ("model", "ignored"),
    [
        (delm.FeedbackAlignmentRegressor(4, max_iter=1, alpha=2.0), "alpha"),
        (delm.FeedbackAlignmentRegressor(4, max_iter=1, solver="cg"), "solver"),
        (delm.ELMRegressor(4, max_hidden=9), "max_hidden"),
        (delm.ELMRegressor(4, solver="direct", tol=0.1), "tol"),
        (delm.HELMRegressor((4, 4), max_hidden=9), "max_hidden"),
        (delm.ELMAutoencoder(4, standardize=False, weight_scale=2), "weight_scale"),
        (ConceptorFilter(2.0, conceptor=np.eye(9)), "aperture"),
        (Reservoir(4, n_points=9), "n_points"),
        (
            RandomFeatureMemory(
                4, n_features=8, washout=1, adaptation="fixed-point", learning_rate=1
            ),
            "learning_rate",
        ),
    ],
    ids=str,
)
def test_an_ignored_setting_is_named(model, ignored):
    with pytest.warns(UserWarning, match=f"^{ignored} is ignored here"):
        model.fit(record.IMAGES[:60], record.Y[:60])


@pytest.mark.parametrize("name", catalogue.MODELS)
def test_no_default_is_ignored(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is ignored here")
        catalogue.fitted(name)


@pytest.mark.slow
def test_mypy_knows_the_parameters(tmp_path):
    pytest.importorskip("mypy")
    script = tmp_path / "script.py"
    script.write_text(
        "import delm\ndelm.ELMClassifier(9, alpha=1.0)\ndelm.MLMOELMRegressor((2, 2), max_itr=3)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", script]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert ':3: error: Unexpected keyword argument "max_itr"' in output
    assert "Found 1 error" in output
