"""A readout whose matrix fits in no one process, against scikit-learn's ridge."""

import numpy as np
import pytest
from helpers import assert_close, excess, table

import delm
from delm.data.spans import Value
from delm.engine import plan, tiles
from delm.engine.calls import Call, Process
from delm.engine.passes import Engine
from delm.maths.symmetric import Symmetric
from delm.storage.checkpoints import Checkpoint

X, LABELS, Y = table(2500)
WEIGHTS = np.random.default_rng(0).uniform(0, 2, len(X))
N_UNITS = 500


@pytest.fixture
def factors(client, monkeypatch):
    """Makes the matrix too large for the driver, and lists the tiled factors made."""
    made, factor = [], tiles.TiledSymmetric.factor
    monkeypatch.setattr("delm.engine.passes.driver", lambda: Process(threads=1, memory=10**9))
    monkeypatch.setattr("delm.readouts.exact.solving_bytes", lambda *_: 10**9)
    monkeypatch.setattr(tiles, "CHOLESKY_TILE", 170)
    monkeypatch.setattr(
        tiles.TiledSymmetric, "factor", lambda *given: made.append(given[1]) or factor(*given)
    )
    return made


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"alpha": 0.5}, 1e-12),
        ({"alpha": "auto", "activation": "rbf"}, 1e-10),
        ({"alpha": 1e-4, "dtype": "float32", "activation": "tanh"}, 1e-4),
        ({"alpha": 0.5, "solver": "cg", "tol": 1e-6}, 1e-6),
    ],
)
def test_it_is_the_ridge(factors, settings, tolerance):
    model = delm.ELMRegressor(N_UNITS, random_state=0, **settings).fit(X, Y, WEIGHTS)
    assert model.alpha_ in factors
    assert abs(excess(model, X, Y, WEIGHTS)) < tolerance


def test_it_calibrates_as_a_whole_matrix_does(factors, monkeypatch):
    images = np.random.default_rng(0).random((700, 6, 6))
    labels = images[:, 0, :3].argmax(axis=1)
    model = delm.LRFELMClassifier(20, 2, 1, alpha=1.0, random_state=0)
    tiled = model.fit(images, labels).predict_proba(images)
    assert factors
    monkeypatch.undo()
    assert_close(tiled, model.fit(images, labels).predict_proba(images), 1e-5)


def test_the_forecast_knows_of_tiles(factors):
    stage = delm.ELMRegressor(N_UNITS).plan(X, Y).stages[-1]
    assert (stage["stage"], stage["passes"]) == ("Readout, in tiles", 2)


def test_what_needs_the_whole_matrix_is_refused(factors, passes):
    for settings in ({"keep_moments": True}, {"alpha": 0}, {"l1_ratio": 0.5}):
        with pytest.raises(MemoryError, match="500 hidden units"):
            delm.ELMRegressor(N_UNITS, **settings).fit(X, Y)
    with pytest.raises(MemoryError, match="over 2 workers"), delm.config(memory_limit="1MB"):
        delm.ELMRegressor(N_UNITS).fit(X, Y)
    assert not passes


def test_lost_tiles_are_computed_again(factors, client, monkeypatch):
    model, factor = delm.ELMRegressor(N_UNITS, alpha=0.5, random_state=0), tiles.TiledCholesky.solve
    expected = model.fit(X, Y).output_weights_

    def after_a_death(*given):
        client.restart_workers(sorted(client.nthreads())[:1])
        return factor(*given)

    monkeypatch.setattr(tiles.TiledCholesky, "solve", after_a_death)
    np.testing.assert_array_equal(model.fit(X, Y).output_weights_, expected)


def test_groups_cover_the_tiles_in_waves(factors):
    with delm.config(memory_limit="8MB"):
        with Engine() as engine:
            tiling = tiles.Tiling(engine, 1200)
        model = delm.ELMRegressor(1200, alpha=0.5).fit(X, Y, WEIGHTS)
    groups = [group for wave in tiling.waves for group in wave]
    assert len(tiling.waves) > 1
    assert len(groups) <= len(tiling.owners) / 2
    assert sorted(place for group in groups for place in group) == sorted(tiling.owners)
    assert abs(excess(model, X, Y, WEIGHTS)) < 1e-12


@pytest.mark.parametrize("share", [0.3, 0.9], ids=["in the pass", "in the factor"])
def test_it_resumes_without_repeating_work(factors, many_tasks, monkeypatch, tmp_path, share):
    monkeypatch.setattr(plan, "_SAVED_STAGE_FLOPS", 2e8)
    monkeypatch.setattr(plan, "_STAGE_FLOPS_PER_STATE_BYTE", 0)
    saves, save, last = [], Checkpoint.save, None

    def counted(self, name, contents):
        save(self, name, contents)
        saves.append(name)
        if len(saves) == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", counted)
    monkeypatch.setattr(plan, "_TILE_BYTES", 2_000_000)
    model = delm.ELMRegressor(N_UNITS, alpha=0.5, random_state=0, checkpoint=tmp_path / "whole")
    expected, n_saves = model.fit(X, Y).output_weights_, len(saves)
    saves.clear()
    last = int(share * n_saves)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint=tmp_path / "broken").fit(X, Y)
    np.testing.assert_array_equal(model.fit(X, Y).output_weights_, expected)
    assert n_saves <= len(saves) <= n_saves + 2  # the tiles of a row that was not yet complete


def test_an_indefinite_matrix_has_no_factor(client):
    A, bands = np.array([[1.0, 2], [2, 1]]), [slice(0, 1), slice(1, 2)]
    parts = {
        (i, j): Call(np.copy, [Value(A[bands[i], bands[j]])]) for i, j in [(0, 0), (0, 1), (1, 1)]
    }
    with Engine() as engine:
        matrix = tiles.TiledSymmetric(engine, bands, parts)
        assert_close(matrix.factor(2).solve(A), Symmetric.from_dense(A).factor(2).solve(A))
        with pytest.raises(np.linalg.LinAlgError):
            matrix.factor(0.5)
