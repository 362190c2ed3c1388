"""What was released keeps working. See stored/README.md before changing anything here."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close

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


def test_a_stored_dataset_opens_whole():
    X, y = delm.open_dataset(STORED / "format-1/dataset.zarr")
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
