"""Record what a release does, for test_compatibility.py. Run it with that release installed.

    python tests/stored/record.py tests/stored/RELEASE.zip

The archive holds each of `MODELS` as it was saved, a stream in its warm-up, an unfinished
checkpoint, and `answers.npz`: the outputs of those and of every case of `SETTINGS`.
"""

import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier

import delm
from delm import conceptors
from delm.maths.lbfgs import LBFGS

_rng = np.random.default_rng(0)
IMAGES = _rng.standard_normal((2400, 3, 3))
Y = np.tanh(IMAGES[:, 0, 0] * IMAGES[:, 1, 1]) + IMAGES[:, 2, 0] + 0.1 * _rng.standard_normal(2400)
LABELS = np.array(["ash", "élm", "oak"])[np.digitize(Y, [-0.5, 0.5])]
WEIGHTS = _rng.uniform(0, 2, 2400)
TABLE = pd.DataFrame(
    {
        "size": np.where(WEIGHTS < 0.2, np.nan, IMAGES[:, 2, 0]),
        "tree": LABELS,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(2400) % 90, "D"),
        "wait": pd.to_timedelta(np.arange(2400) % 7, "D"),
        "is_wet": pd.array(IMAGES[:, 0, 0] > 0, "boolean"),
    }
)

_PAIRS = {
    "ELM": {"n_hidden": 12},
    "MLELM": {"hidden_layer_sizes": (5, 12)},
    "HELM": {"hidden_layer_sizes": (5, 12)},
    "MLMOELM": {"hidden_layer_sizes": (4, 6), "max_iter": 1},
    "LRFELM": {"n_filters": 2, "filter_size": 2},
    "FeedbackAlignment": {"hidden_layer_sizes": 6, "max_iter": 2},
}
_PAIRED = {stem + role for stem in _PAIRS for role in ("Classifier", "Regressor")}
_OTHERS = [
    delm.RandomFeatures(6),
    delm.ELMAutoencoder(4),
    delm.SparseELMAutoencoder(4, max_iter=20),
    delm.StackedELMAutoencoder((9, 4)),
    delm.MOELMAutoencoder(4, max_iter=1),
    delm.LRFFeatures(2, 2),
    delm.LRFAutoencoder(2, 2),
    delm.ConceptorClassifier(6),
    conceptors.ConceptorFilter(),
    conceptors.Reservoir(4, output="mean"),
    conceptors.EchoStateRegressor(4),
    conceptors.PatternMemory(6, washout=20),
    conceptors.RandomFeatureMemory(6, n_features=12, washout=20),
]
MODELS = {
    type(model).__name__: model.set_params(random_state=0)
    for model in [
        *(
            getattr(delm, stem + role)(**sizes)
            for stem, sizes in _PAIRS.items()
            for role in ("Classifier", "Regressor")
        ),
        *_OTHERS,
    ]
}
for _model in MODELS.values():  # the schedule that was recorded
    _model.set_params(**({"start": "random"} if hasattr(_model, "start") else {}))
SETTINGS = {
    "weights": {},
    "validation rows": {},
    "checkpoint": {},
    "warm_start": {"warm_start": True},
    "fixed": {"alpha": 0.5},
    "list": {"alpha": [1e-3, 0.1, 10.0]},
    "dual": {"solver": "dual", "alpha": 0.5},
    "cg": {"solver": "cg"},
    "cg, few rows": {"solver": "cg"},
    "huber": {"loss": "huber"},
    "l1_ratio": {"l1_ratio": 0.5},
    "keep_moments": {"keep_moments": True},
    "stream": {"keep_moments": True},
    "augment": {"augment": {"flip": True}},
    "features": {"features": delm.RandomFeatures(8)},
    "whiten": {"whiten": True, "normalize_rows": True},
    "plain": {"standardize": False},
}
_OF_REGRESSORS = ("weights", "huber", "l1_ratio", "cg", "cg, few rows", "plain")
CASES = [
    (name, setting)
    for name, model in MODELS.items()
    for setting, parameters in SETTINGS.items()
    if name.endswith("Regressor") == (setting in _OF_REGRESSORS) or name not in _PAIRED
    if set(parameters) <= set(model.get_params())
    and not name.startswith(("Echo", "Pattern", "RandomFeatureMemory"))
    and (setting != "validation rows" or name in _PAIRED)
]


def targets(model):
    return LABELS if is_classifier(model) else Y


def fitted(name):
    model = clone(MODELS[name])
    if "Memory" in name:
        return model.fit([np.sin(np.arange(80) / 2)])
    return model.fit(IMAGES, IMAGES[:, ::-1] if "Echo" in name else targets(model))


def answer(model, rows=IMAGES):
    if hasattr(model, "recall"):
        return model.recall(0, 5)
    if hasattr(model, "predict_interval"):
        model.predict_interval(rows[:6])  # which calibrates a stream
        model._network.calibration.pop("spread", None)  # the release had one width for all rows
        return np.array(model.predict_interval(rows[:6]))
    methods = ("predict_proba", "decision_function", "predict", "transform")
    return getattr(model, next(m for m in methods if hasattr(model, m)))(rows[:6])


def answer_with(name, setting, folder):
    """NaN if the combination is refused."""
    model = clone(MODELS[name]).set_params(**SETTINGS[setting])
    X, y, arguments = IMAGES, targets(model), {}
    if setting == "weights":
        arguments = {"sample_weight": WEIGHTS}
    elif setting == "validation rows":
        X, y, arguments = X[400:], y[400:], {"X_val": X[:400], "y_val": y[:400]}
    elif setting == "dual":
        X, y = X[:200], y[:200]
    elif setting == "cg, few rows":  # so few that its sample is all of them, on any BLAS
        X, y = X[:100], y[:100]
    elif setting == "checkpoint":
        model.set_params(checkpoint=Path(folder) / name)
    with suppress(ValueError):
        if setting == "stream":
            for rows in (slice(100), slice(100, 150), slice(150, 900), slice(900, 1300)):
                model.partial_fit(X[rows], y[rows])
        else:
            for _ in range(1 + (setting in ("warm_start", "checkpoint"))):
                model.fit(X, y, **arguments)
        return answer(model)
    return np.array(np.nan)


def interrupted_model(folder):
    return delm.MLMOELMRegressor((4, 6), max_iter=2, random_state=0, checkpoint=folder)


def record(folder, scratch):
    answers = {f"{name}, {s}": answer_with(name, s, scratch) for name, s in CASES}
    for name in MODELS:
        (model := fitted(name)).save(folder / f"{name}.zarr")
        answers[name] = answer(model)

    delm.write_dataset(folder / "table.zarr", TABLE, Y)
    model = delm.ELMRegressor(12, keep_moments=True, random_state=0).fit(TABLE, Y)
    model.save(folder / "of-a-table.zarr")
    answers["of a table"] = answer(model, TABLE)
    answers["of a table, updated"] = model.partial_fit(TABLE[:500], Y[:500]).predict(TABLE[:6])
    model = delm.ELMRegressor(12, random_state=0).partial_fit(TABLE[:100], Y[:100])
    model.save(folder / "warming-up.zarr")
    answers["warmed up"] = model.partial_fit(TABLE[100:400], Y[100:400]).predict(TABLE[:6])

    answers["resumed"] = answer(interrupted_model(None).fit(IMAGES, Y))
    step, budget = LBFGS.step, [None] * 33
    LBFGS.step = lambda *given: budget.pop() or step(*given)
    with suppress(IndexError):
        interrupted_model(folder / "checkpoint").fit(IMAGES, Y)
    np.savez_compressed(folder / "answers.npz", **answers)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        with delm.config(threads=1):
            record(Path(folder), scratch)
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", folder)
