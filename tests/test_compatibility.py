"""What was released keeps working. See stored/README.md before changing anything here."""

import inspect
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close
from sklearn.base import clone
from sklearn.linear_model import Ridge
from stored import record

import delm
from delm.cli import commands

STORED = Path(__file__).parent / "stored"
RELEASED = json.loads((STORED / "api.json").read_text())


@pytest.fixture(autouse=True)
def loading_as_released(monkeypatch):
    monkeypatch.setattr("delm.conceptors.memories._REHEARSALS", 0)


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
    assert all(hasattr(model, name) for name in expected.pop("attributes"))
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
    assert_close(model.coef_, ridge.coef_)


@pytest.mark.parametrize("name", ["PatternMemory", "RandomFeatureMemory"])
def test_a_stored_memory_recalls_as_a_new_one(name):
    memory = delm.load(STORED / f"format-2/{name}.zarr")
    assert_close(memory.recall(0, 5), clone(memory).fit([np.sin(np.arange(50))]).recall(0, 5), 1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_stored_checkpoint_resumes(tmp_path, passes):
    X = np.arange(240.0).reshape(60, 2, 2) ** 2 % 23
    folder = shutil.copytree(STORED / "format-2/checkpoint", tmp_path / "checkpoint")
    model = delm.MLMOELMRegressor((3, 3), max_iter=1, checkpoint=folder, random_state=0)
    model.fit(X, y := X[:, 0, 1] * 0.5 + X[:, 1, 1])
    assert sum(name == "evaluate" for name, _ in passes) < 11
    assert model.score(X, y) > 0.9


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """What e86ef0b stored, and its answers."""
    shutil.unpack_archive(STORED / "e86ef0b.zip", folder := tmp_path_factory.mktemp("release"))
    with delm.config(threads=1):
        yield folder, dict(np.load(folder / "answers.npz"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "setting"), record.CASES)
def test_a_fit_gives_the_released_answers(release, tmp_path, monkeypatch, name, setting):
    # Conjugate gradients choose alpha on a sample, drawn by a hash of the scaled targets. Another
    # BLAS rounds those differently, and would draw another sample. So all the rows stand in.
    if is_sampled := setting == "cg" and not name.startswith("Feedback"):
        monkeypatch.setattr("delm.solvers.conjugate._ROWS_PER_UNIT", len(record.Y))
    expected, found = release[1][f"{name}, {setting}"], record.answer_with(name, setting, tmp_path)
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.1 if is_sampled else 1e-6)


def schema(value):
    """The names that a stored value uses, at any depth."""
    items = (
        value.items()
        if isinstance(value, dict)
        else (("", v) for v in value)
        if isinstance(value, list)
        else ()
    )
    return {f"{key}/{path}" for key, item in items for path in {"", *schema(item)}}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", record.MODELS)
def test_each_released_model_opens_and_is_stored_under_the_same_names(release, tmp_path, name):
    folder, answers = release
    loaded, fitted = delm.load(folder / f"{name}.zarr"), record.fitted(name)
    # Reservoir states are held out by their hash, so another BLAS chooses alpha on other rows.
    anew = record.answer(fitted) if name == "EchoStateRegressor" else answers[name]
    for model, expected in ((loaded, answers[name]), (fitted, anew)):
        assert_close(record.answer(model), expected, 1e-6)
        assert_close(record.answer(pickle.loads(pickled := pickle.dumps(model))), expected, 1e-6)
        assert b"delm." not in pickled
    model.save(tmp_path / f"{name}.zarr")
    then, now = (
        schema(json.loads((place / f"{name}.zarr/zarr.json").read_text())["attributes"]["model"])
        for place in (folder, tmp_path)
    )
    assert then <= now


def test_released_models_of_a_table_go_on_learning(release):
    (folder, answers), rows, y = release, record.TABLE, record.Y
    model = delm.load(folder / "of-a-table.zarr")
    assert_close(record.answer(model, rows), answers["of a table"])
    assert_close(
        model.partial_fit(rows[:500], y[:500]).predict(rows[:6]), answers["of a table, updated"]
    )
    X, targets = delm.open_dataset(folder / "table.zarr")
    assert model.score(X, targets) == pytest.approx(model.score(rows, y))


def test_a_released_warm_up_keeps_its_durations_and_booleans(release):
    (folder, answers), rows, y = release, record.TABLE, record.Y
    model = delm.load(folder / "warming-up.zarr").partial_fit(rows[100:400], y[100:400])
    assert_close(model.predict(rows[:6]), answers["warmed up"], 1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_released_checkpoint_finishes(release, tmp_path, passes):
    folder = shutil.copytree(release[0] / "checkpoint", tmp_path / "checkpoint")
    model = record.interrupted_model(folder).fit(record.IMAGES, record.Y)
    assert 0 < sum(name == "evaluate" for name, _ in passes) < 15
    assert_close(record.answer(model), release[1]["resumed"], 1e-6)
