"""Independent networks take their steps in one pass, and end as they would have alone."""

import gc
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import delm
from delm.data.inputs import open_rows
from delm.engine.passes import Engine
from delm.engine.shuffling import Shuffled
from delm.fitting.targets import RealTargets
from delm.losses import SquaredError
from delm.training.loop import Progress, Run
from delm.training.minibatches import averaged
from delm.training.optimisers import Annealed, first_state
from delm.training.perceptron import Perceptron, dense_stack, flat
from delm.training.steps import Steps

FLOAT32 = np.dtype(np.float32)
X = np.random.default_rng(0).standard_normal((3000, 5), np.float32)
Y = np.sin(X[:, :1]) * X[:, 1:2]


def steps_of(seed, n_units, batch_rows):
    layers = dense_stack(np.random.default_rng(seed), (5, n_units, 1), "relu", 1, FLOAT32)
    optimiser = Annealed(0.02, 40)
    origin = first_state(optimiser, flat(layers, FLOAT32))
    network = Perceptron(tuple(layers), SquaredError())
    return Steps(network, optimiser, RealTargets.unscaled(1), batch_rows, (seed,), origin=origin)


def states(groups, n_replicas):
    with Engine() as engine:
        dataset = open_rows(X, Y, None, engine.column)
        with closing(Shuffled(engine, dataset, (), 4, 1.0, len(X), 0)) as rows:
            rows.reserve(len(X))
            groups = [[(rows, *each) for each in work] for work in groups]
            return [each.state for work in groups for each in averaged(work, n_replicas)]


@pytest.mark.parametrize("n_replicas", [1, 2])
@pytest.mark.parametrize("where", ["one thread", "three threads", "cluster"])
def test_networks_of_any_shape_get_the_bits_that_they_get_alone(request, where, n_replicas):
    work = [(steps_of(0, 8, 64), 20), (steps_of(1, 20, 32), 25), (steps_of(2, 8, 100), 7)]
    with delm.config(threads=1):
        alone = states([[each] for each in work], n_replicas)
    if where == "cluster":
        request.getfixturevalue("client")
    with delm.config(threads=3 if where == "three threads" else 1):
        together = states([work], n_replicas)
    for found, expected, (steps, _) in zip(together, alone, work, strict=True):
        np.testing.assert_array_equal(found, expected)
        assert not np.array_equal(found, steps.origin)


def overfitted(**settings):
    noise = np.random.default_rng(1).normal(scale=3, size=400)
    model = delm.MLMOELMRegressor(random_state=0, **settings)
    return model.fit(X[:400], X[:400, 0] + noise)


def test_the_members_of_every_fold_take_their_rounds_together():
    records = []
    overfitted(hidden_layer_sizes=(8, 8), n_members=3, callback=records.append)
    assert [record.stage[-1] for record in records[:6]] == list("123456")


def test_a_fit_that_stops_between_two_members_resumes_to_the_same_model(tmp_path):
    stages = []

    def stops(record):
        stages.append(record.stage)
        return record.stage.endswith("2")

    overfitted(callback=stops, checkpoint=tmp_path / "fit")
    assert stages[-1].endswith("2")
    resumed = overfitted(checkpoint=tmp_path / "fit")
    np.testing.assert_array_equal(resumed.predict(X), overfitted().predict(X))


def test_progress_that_waits_to_be_saved_survives_garbage_collection():
    offered = {}
    engine = SimpleNamespace(journal=SimpleNamespace(load=offered.get, offer=offered.__setitem__))
    run = Run(engine, "entry", "", None, None, None)
    cycle = [Progress(None, history={"loss": [1.0]})]
    cycle.append(cycle)
    run.note(cycle[0])
    del cycle
    gc.collect()
    assert offered["entry"]["history"] == {"loss": [1.0]}
