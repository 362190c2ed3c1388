"""What was released keeps working. See stored/README.md before changing anything here."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close
from sklearn.base import clone
from sklearn.linear_model import Ridge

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
