"""What was released keeps working. See stored/README.md before changing anything here."""

import copy
import inspect
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import assert_close
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from stored import record

import delm
from delm.cli import commands

STORED = Path(__file__).parent / "stored"
RELEASED = json.loads((STORED / "api.json").read_text())


def parameters(function):
    """Positional names in order, then keyword-only ones; "=" marks those with a default."""
    described = {"positional": [], "keyword": []}
    for name, parameter in inspect.signature(function).parameters.items():
        kind = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else "positional"
        if name != "self":
            described[kind].append(name + "=" * (parameter.default is not parameter.empty))
    return {kind: " ".join(names) for kind, names in described.items()}


def current_api():
    api = {}
    for module in (delm, delm.conceptors, delm.datasets, delm.plotting):
        for name in set(module.__all__) - {"conceptors", "datasets", "plotting"}:
            public = getattr(module, name)
            api[f"{module.__name__}.{name}"] = parameters(public)
            for method, function in inspect.getmembers(public, inspect.isfunction):
                if function.__module__.startswith("delm") and not method.startswith("_"):
                    api[f"{module.__name__}.{name}.{method}"] = parameters(function)
    for name, command in commands.commands.items():
        words = {"argument": [], "option": []}
        for parameter in command.params:
            choices = getattr(parameter.type, "choices", ())
            spellings = [*parameter.opts, *(f"{parameter.opts[0]}:{choice}" for choice in choices)]
            words[parameter.param_type_name] += [
                s + "=" * (not parameter.required) for s in spellings
            ]
        api[f"delm {name}"] = {
            "positional": " ".join(words["argument"]),
            "keyword": " ".join(words["option"]),
        }
    return api


def test_released_calls_still_work():
    current = current_api()
    assert sorted(current) == sorted(RELEASED), "List new names in api.json; remove none."
    for name, released in RELEASED.items():
        then, now = released["positional"].split(), current[name]["positional"].split()
        assert now[: len(then)] == then, name
        before = {*then, *released["keyword"].split()}
        after = {*now, *current[name]["keyword"].split()}
        assert all(word in after or word + "=" in after for word in before), name
        assert all(added.endswith("=") for added in after - before), name


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_dataset_opens_whole(version):
    X, y = delm.open_dataset(STORED / f"format-{version}/dataset.zarr")
    np.testing.assert_array_equal(X, np.arange(240).reshape(60, 2, 2) ** 2 % 23)
    assert y.compute().tolist() == ["ash", "élm", "oak"] * 20


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.model.zarr")), ids=lambda path: path.name)
def test_a_stored_model_answers_as_it_did(path):
    model = delm.load(path)
    X, _ = delm.open_dataset(path.parent / "dataset.zarr")
    expected = json.loads(path.with_suffix(".json").read_text("utf-8"))
    assert type(model).__name__ == path.name.split(".")[0]
    assert all(
        hasattr(model, name.replace("coef_", "output_weights_"))
        for name in expected.pop("attributes")
    )
    for method, answer in expected.items():
        actual = getattr(model, method)(X[:4]).compute()
        if actual.dtype.kind == "f":
            assert_close(actual, answer, 1e-4)
        else:
            assert actual.tolist() == answer


def test_a_stored_table_and_a_model_in_its_warm_up_go_on():
    X, y = delm.open_dataset(STORED / "format-2/table.zarr")
    frame = X.compute()
    assert frame["word"].fillna("").tolist() == ["a", "é", "", "a"]
    assert frame["n"].fillna(0).tolist() == [1.5, 0, 3, 4]
    model = delm.load(STORED / "format-2/warming-up.zarr").partial_fit(frame, y)
    ridge = Ridge(1).fit(model.transform(frame), y, sample_weight=2)
    assert_close(model.output_weights_, ridge.coef_)


@pytest.mark.parametrize("name", ["PatternMemory", "RandomFeatureMemory"])
def test_a_stored_memory_recalls_within_its_patterns_range(name):
    recalled = delm.load(STORED / f"format-2/{name}.zarr").recall(0, 5)
    assert recalled.shape == (5, 1)
    assert 0 < np.abs(recalled).max() < 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_stored_checkpoint_resumes(tmp_path, passes):
    X = np.arange(240.0).reshape(60, 2, 2) ** 2 % 23
    folder = shutil.copytree(STORED / "format-2/checkpoint", tmp_path / "checkpoint")
    model = delm.MLMOELMRegressor((3, 3), max_iter=1, checkpoint=folder, random_state=0)
    model.fit(X, y := X[:, 0, 1] * 0.5 + X[:, 1, 1])
    assert sum(name == "evaluate" for name, _ in passes) < 11
    assert model.score(X, y) > 0.9


def unpacked(name):
    @pytest.fixture
    def release(tmp_path):
        """A copy of what the release stored, and its answers."""
        shutil.unpack_archive(STORED / f"{name}.zip", tmp_path)
        with delm.config(threads=1):
            yield tmp_path, dict(np.load(tmp_path / "answers.npz"))

    return release


e86ef0b, ccb2f0c, release_237a7b1 = map(unpacked, ["e86ef0b", "ccb2f0c", "237a7b1"])


@pytest.fixture(params=["ccb2f0c", "release_237a7b1"])
def recorded(request):
    """Each release that record.py has recorded."""
    return request.getfixturevalue(request.param)


with zipfile.ZipFile(STORED / "e86ef0b.zip") as archive:
    ESTIMATORS = sorted(
        {name.partition(".")[0] for name in archive.namelist() if name[0].isupper()}
    )


def answer(model, rows=record.IMAGES[:6]):
    """What e86ef0b recorded of a model."""
    if hasattr(model, "recall"):
        return model.recall(0, 5)
    if hasattr(model, "predict_interval"):
        return np.array(model.predict_interval(rows))
    methods = ("predict_proba", "decision_function", "predict", "transform")
    return getattr(model, next(m for m in methods if hasattr(model, m)))(rows)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_released_model_answers_as_it_did_when_it_is_stored_again(e86ef0b, name):
    folder, answers = e86ef0b
    loaded = delm.load(folder / f"{name}.zarr")
    loaded.save(folder / "again.zarr")
    pickled = pickle.dumps(loaded)
    assert b"delm." not in pickled
    for model in (loaded, delm.load(folder / "again.zarr"), pickle.loads(pickled)):
        assert_close(answer(model), answers[name], 1e-6)


def test_released_models_of_a_table_go_on_learning(e86ef0b):
    (folder, answers), rows, y = e86ef0b, record.TABLE, record.Y
    model = delm.load(folder / "of-a-table.zarr")
    assert_close(answer(model, rows[:6]), answers["of a table"])
    assert_close(
        model.partial_fit(rows[:500], y[:500]).predict(rows[:6]), answers["of a table, updated"]
    )
    X, targets = delm.open_dataset(folder / "table.zarr")
    assert model.score(X, targets) == pytest.approx(model.score(rows, y))


@pytest.mark.parametrize(
    ("release", "name", "rows", "y", "n_stored"),
    [
        ("e86ef0b", "warming-up.zarr", record.TABLE, record.Y, 100),
        ("ccb2f0c", "stream.zarr", record.SHOPS, record.SALES, 300),
        ("ccb2f0c", "stream.pickle", record.SHOPS, record.SALES, 300),
    ],
    ids=["e86ef0b", "saved", "pickled"],
)
def test_a_released_warm_up_goes_on_with_the_rows_that_it_holds(
    request, release, name, rows, y, n_stored
):
    path = request.getfixturevalue(release)[0] / name
    model = delm.load(path) if path.is_dir() else pickle.loads(path.read_bytes())
    model.partial_fit(rows[n_stored:900], y[n_stored:900])
    unsaved = clone(model).set_params(random_state=model._network.seed)
    unsaved.partial_fit(rows[:n_stored], y[:n_stored]).partial_fit(
        rows[n_stored:900], y[n_stored:900]
    )
    assert_close(model.predict(rows), unsaved.predict(rows), 1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_checkpoint_from_before_the_minibatch_start_finishes(e86ef0b, passes):
    folder, answers = e86ef0b
    model = delm.MLMOELMRegressor(
        (4, 6), max_iter=2, random_state=0, checkpoint=folder / "checkpoint"
    )
    model.fit(record.IMAGES, record.Y)
    assert sum(name == "scatter" for name, _ in passes) == 1  # the first layer was finished
    assert r2_score(answers["resumed"].mean(axis=0), model.predict(record.IMAGES[:6])) > 0.8


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", record.INTERRUPTED)
def test_each_released_checkpoint_finishes_as_well_as_it_would_have(recorded, name):
    (folder, answers), (model, X, y, *_) = recorded, record.INTERRUPTED[name]
    if f"resumed {name}" not in answers:
        pytest.skip("that release had no such checkpoint")
    model = clone(model).set_params(random_state=0, checkpoint=folder / f"checkpoint of {name}")
    assert model.fit(X, y).score(X, y) > r2_score(y, answers[f"resumed {name}"]) - 0.03
    with pytest.raises(ValueError, match="other work"):
        model.fit(X, y + 1)


@pytest.mark.parametrize("name", ["means", "means of classes", "network", "stream"])
def test_released_target_means_give_new_rows_the_means_of_all_the_folds(ccb2f0c, name):
    """That release picked a fold by a hash of the row, so its own answers jump by that much."""
    folder, answers = ccb2f0c
    model = delm.load(folder / f"{name}.zarr")
    answer = getattr(model, "predict_proba", model.predict)
    found, nudged = (
        answer(record.SHOPS),
        answer(record.SHOPS.assign(size=record.SHOPS["size"] + 1e-7)),
    )
    assert r2_score(answers[name], found) > 0.96
    assert_close(nudged, found, 1e-5)


@pytest.mark.parametrize("name", ["features.zarr", "features.parquet"])
def test_a_released_feature_store_takes_more_rows(recorded, name):
    folder, rows = recorded[0], record.TABLE[:50]
    model = delm.load(folder / "extractor.zarr")
    delm.write_features(folder / name, model, rows, keep=record.IDS, append=True)
    stored = pd.read_parquet(folder / name) if "parquet" in name else zarr.open(folder / name)
    for column, values in record.IDS.items():
        assert list(stored[column][:]) == 2 * list(values)
    H = stored.iloc[:, 2:] if "parquet" in name else stored["X"][:]
    assert_close(np.asarray(H)[50:], model.transform(rows))


def test_a_released_table_takes_more_rows(recorded):
    folder = recorded[0]
    delm.convert(folder / "shops.csv", folder / "shops.zarr", append=True)
    X, y = (part.compute() for part in delm.open_dataset(folder / "shops.zarr"))
    pd.testing.assert_frame_equal(X[200:].reset_index(drop=True), X[:200])
    assert_close(y, np.tile(record.SALES[:200], 2))


@pytest.mark.parametrize(
    "name",
    [
        *("default regressor", "default classifier", "rocket", "pretrained"),
        *(f"{family} {loss}" for family in ("elm", "mlmo") for loss in record.LOSSES),
    ],
)
def test_released_lookups_losses_and_extractors_answer_as_they_did(
    release_237a7b1, monkeypatch, name
):
    if name == "pretrained" and not Path(record.NETWORK).parent.exists():
        pytest.skip("the stored network's path needs Linux")
    folder, answers = release_237a7b1
    monkeypatch.chdir(folder)
    delm.load(f"{name}.zarr").save("again.zarr")
    for path in (f"{name}.zarr", "again.zarr"):
        found = record.answer(delm.load(path), record.ROWS_OF.get(name, record.SHOPS[:60]))
        assert_close(found, answers[name], 1e-4)


def test_a_released_stream_predicts_as_it_did_and_goes_on(release_237a7b1):
    folder, answers = release_237a7b1
    rows, y = record.SHOPS, record.SALES
    pickled = pickle.loads((folder / "stream.pickle").read_bytes())
    for model in (delm.load(folder / "stream.zarr"), pickled):
        assert_close(model.predict(rows), answers["stream"], 1e-6)
        before = model.score(rows, y)
        assert model.partial_fit(rows[300:], y[300:]).score(rows, y) > before


def test_a_listed_constant_column_keeps_its_scale_in_a_stream_that_is_no_table():
    """ccb2f0c listed such columns, but only a table's are scaled by zero until they vary."""
    X = np.random.default_rng(0).normal(size=(300, 50))
    model = delm.ELMRegressor(60, activation="sigmoid", random_state=0).partial_fit(X, X[:, 0])
    expected, stored = model.predict(X), copy.deepcopy(model._stored())
    stored["learner"]["constants"] = {3: 1.0}
    model._restore(stored)
    assert_close(model.predict(X), expected)
