"""Rows stay with their targets, whatever Dask does to a frame's order."""

import os
import re
from functools import reduce

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import assume, event, given, reject, settings
from hypothesis import strategies as st

import delm
from delm.engine.passes import Engine

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": _rng.normal(size=1200), "shop": _rng.integers(0, 300, 1200)})
ROWS = ROWS.assign(y=3 * ROWS.a, w=1.0 * (ROWS.a > -1), key=_rng.permutation(1200))
SHOPS = pd.DataFrame({"shop": range(300), "floor": np.arange(300) % 3})
STEPS = {
    "merge": lambda frame, shops: frame.merge(shops, on="shop"),
    "sort": lambda frame, shops: frame.sort_values("shop"),
    "shuffle": lambda frame, shops: frame.shuffle("shop"),
    "set_index": lambda frame, shops: frame.set_index("shop"),
    "groupby": lambda frame, shops: frame.groupby("shop").sum(split_out=3),
    "filtered merge": lambda frame, shops: (m := frame.merge(shops, on="shop"))[m.floor > 0],
}


@pytest.fixture
def lazy(tmp_path):
    for name, frame in {"rows": ROWS, "shops": SHOPS}.items():
        dd.from_pandas(frame, npartitions=4).to_parquet(tmp_path / name)
    return dd.read_parquet(tmp_path / "rows"), dd.read_parquet(tmp_path / "shops")


def model(**settings):
    return delm.ELMRegressor(8, activation="identity", alpha=1e-6, random_state=0, **settings)


@pytest.mark.parametrize("step", STEPS)
def test_projections_of_one_frame_stay_paired(lazy, tmp_path, step):
    frame = STEPS[step](*lazy)
    X, y = frame[["a"]], frame.y + 100 * (frame.w == 0)
    fitted = model().fit(X, y, frame.w * (frame.w != 0), X_val=X, y_val=frame.y)
    np.testing.assert_allclose(fitted.predict(pd.DataFrame({"a": [1.0]})), 3, atol=1e-4)
    assert fitted.predict_interval(pd.DataFrame({"a": [0.0]}))[1] < 1e-3
    assert fitted.score(X, frame.y) > 0.9999
    delm.write_dataset(tmp_path / "d.zarr", X, frame.y)
    stored_X, stored_y = map(np.asarray, delm.open_dataset(tmp_path / "d.zarr"))
    np.testing.assert_allclose(3 * stored_X[:, 0], stored_y)


def test_updates_and_folds_stay_paired(lazy):
    frame = STEPS["merge"](*lazy)
    fitted = model().partial_fit(frame[["a"]], frame.y).partial_fit(frame[["a"]], frame.y)
    assert fitted.score(ROWS[["a"]], ROWS.y) > 0.9999
    assert fitted.kfold_scores(frame[["a"]], frame.y, cv=frame.floor).min() > 0.9999


def test_a_merged_frame_on_a_cluster_scores_as_in_pandas(lazy, client):
    frame, whole = STEPS["merge"](*lazy), ROWS.merge(SHOPS)
    scores = [
        delm.ELMRegressor(30, random_state=0).fit(X, y).score(X, y)
        for rows in (frame, whole)
        for X, y in [(rows[["a", "floor"]], rows.y * rows.floor)]
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-9)


def test_unrelated_frames_pair_by_a_unique_index(lazy):
    X = lazy[0].set_index("key")[["a"]]
    y = dd.from_pandas(ROWS, npartitions=3).set_index("key").y
    for targets in (y, y.compute()):
        assert model().fit(X, targets).score(ROWS[["a"]], ROWS.y) > 0.9999


@pytest.mark.parametrize("kind", ["unmerged y", "NumPy y", "arrays", "repeated index"])
def test_an_order_that_cannot_be_vouched_for_is_refused(lazy, kind):
    merged = STEPS["merge"](*lazy)
    X, y = {
        "unmerged y": (merged[["a"]], lazy[0].y),
        "NumPy y": (merged[["a"]], merged.y.compute().to_numpy()),
        "arrays": (merged[["a"]].to_dask_array(), merged.y.to_dask_array()),
        "repeated index": (lazy[0].set_index("shop")[["a"]], ROWS.set_index("shop").y.sort_index()),
    }[kind]
    with pytest.raises(ValueError, match=r"different orders.*persist"):
        model().fit(X, y)


def test_statistics_of_a_frame_do_not_count_as_reordering(lazy):
    frame = lazy[0]
    means = frame.shop.map(frame.groupby("shop").a.mean(), meta=("shop", float))
    X = (frame[["a"]] - frame[["a"]].mean()).assign(usual=means)
    try:
        X.to_delayed()
    except ValueError:
        pytest.skip("this Dask cannot fuse its own graph for such a frame")
    assert model().fit(X, ROWS.y.to_numpy()).score(X, frame.y) > 0.9999


def test_lazy_output_can_be_joined_back(lazy):
    frame, fitted = lazy[0].set_index("key")[["a"]], model().fit(ROWS[["a"]], ROWS.y)
    joined = frame.join(fitted.set_output(transform="pandas").transform(frame)).compute()
    np.testing.assert_allclose(joined.iloc[:, 1:], fitted.transform(joined[["a"]]))
    rows = ROWS.set_index("key").sort_index()
    for output in (fitted.predict(frame), *fitted.predict_interval(frame)):
        np.testing.assert_allclose(output.compute().sort_index(), rows.y, atol=1e-3)


def shuffled(rows):
    return rows.sample(frac=1)


def renumbered(rows):
    return rows.sample(frac=1).reset_index(drop=True)


# Each keeps the columns a, shop and y, and y = 3a.
DASK_STEPS = {
    "filter": lambda f: f[f.a > -1.5],
    "assign": lambda f: f.assign(more=f.a * 2),
    "assign a mean": lambda f: f.assign(
        more=f.groupby("shop").a.transform("mean", meta=("a", float))
    ),
    "merge": lambda f: f[["a", "shop", "y"]].merge(
        dd.from_pandas(SHOPS, 2), on="shop", broadcast=False
    ),
    "sort": lambda f: f.sort_values("shop"),
    "shuffle": lambda f: f.shuffle("shop"),
    "union": lambda f: dd.concat([f, f[f.a > 0]]),
    "window": lambda f: f[["a", "shop", "y"]].rolling(2, min_periods=1).mean(),
    "map_partitions": lambda f: f.map_partitions(shuffled, meta=f._meta),
    "renumber": lambda f: f.map_partitions(renumbered, meta=f._meta),
    "sample": lambda f: f.sample(frac=0.9),
}
POLARS_STEPS = {
    "filter": lambda q: q.filter(pl.col("a") > -1.5),
    "assign": lambda q: q.with_columns(more=pl.col("a") * 2),
    "assign a mean": lambda q: q.with_columns(more=pl.col("a").mean().over("shop")),
    "merge": lambda q: q.select("a", "shop", "y").join(pl.from_pandas(SHOPS).lazy(), on="shop"),
    "sort": lambda q: q.sort("shop"),
    "shuffle": lambda q: q.sort(pl.int_range(pl.len()).shuffle()),
    "union": lambda q: pl.union([q, q.filter(pl.col("a") > 0)]),
    "window": lambda q: q.with_columns(pl.col("a", "y").rolling_mean(2, min_samples=1)),
    "map_partitions": lambda q: q.map_batches(lambda rows: rows.sample(fraction=1, shuffle=True)),
    "renumber": lambda q: q.reverse(),
    "sample": lambda q: q.filter(pl.int_range(pl.len()).shuffle() < 0.9 * pl.len()),
}


def grouped(name, split_out):
    def step(frame):
        groups = frame[["a", "shop", "y"]].groupby("shop")
        result = getattr(groups, name)(split_out=split_out).dropna().reset_index()
        return result.assign(y=result.y * {"var": 1 / 3, "count": 3}.get(name, 1))

    return step


def grouped_in_polars(name):
    def step(query):
        result = query.group_by("shop").agg(getattr(pl.col("a", "y"), name)().cast(float))
        return result.drop_nulls().with_columns(
            pl.col("y") * {"var": 1 / 3, "count": 3}.get(name, 1)
        )

    return step


for _name in ("sum", "mean", "std", "var", "min", "max", "first", "last", "median", "count"):
    for _split_out in (1, 3):
        DASK_STEPS[f"{_name} in {_split_out}"] = grouped(_name, _split_out)
        POLARS_STEPS[f"{_name} in {_split_out}"] = grouped_in_polars(_name)
SOURCES = st.sampled_from(["parquet", "memory", "polars"])
EXAMPLES = int(os.environ.get("CHAINS", 60))


def chains(most):
    names = list(DASK_STEPS)
    return st.lists(st.sampled_from(names[:11]) | st.sampled_from(names[11:]), max_size=most)


def after(names, frame):
    steps = POLARS_STEPS if isinstance(frame, pl.LazyFrame) else DASK_STEPS
    try:
        frame = reduce(lambda rows, name: steps[name](rows), names, frame)
        rows = frame.collect() if steps is POLARS_STEPS else frame.compute()
        if steps is DASK_STEPS:
            # Dask's own selections are wrong for some chains, such as a filter after a window.
            assert {len(each) for each in dask.compute(frame[["a"]], frame[["y"]])} == {len(rows)}
    except Exception:
        reject()  # a chain that the library itself cannot run
    assume(len(rows) > 20 and np.ptp(rows["a"].to_numpy()) > 0.5)
    return frame


def read(source, folder):
    if source == "polars":
        return pl.scan_parquet(folder / "rows/*.parquet")
    return dd.read_parquet(folder / "rows") if source == "parquet" else dd.from_pandas(ROWS, 3)


def is_three_times_a(fitted, frame):
    """Whether the rows and their predictions, as `with_predictions` joins them, all have y = 3a."""
    scored = delm.with_predictions(fitted, frame)
    scored = scored.collect() if isinstance(frame, pl.LazyFrame) else scored.compute()
    return all(
        np.allclose(scored[name], 3 * scored["a"], atol=1e-3) for name in ("y", "prediction")
    )


@settings(max_examples=EXAMPLES)
@given(SOURCES, chains(3))
@pytest.mark.filterwarnings("ignore")
def test_after_any_chain_of_steps_a_named_target_is_paired(lazy, tmp_path, source, steps):
    frame = after(steps, read(source, tmp_path))
    rows = frame.select("a", "y") if source == "polars" else frame[["a", "y"]]
    assert is_three_times_a(model(standardize=False).fit(rows, "y"), frame)


@settings(max_examples=EXAMPLES)
@given(SOURCES, chains(3), st.just([]) | chains(2))
@pytest.mark.filterwarnings("ignore")
def test_any_chain_of_steps_is_paired_or_refused(lazy, tmp_path, source, shared, own):
    """X goes through steps that it shares with y, and then through steps of its own."""
    frame = after(shared, read(source, tmp_path))
    X = after(own, frame)
    # A window changes the values, so that y = 3a would no longer tell whether rows are paired.
    assume("window" not in own)
    X, y = (X.select("a"), frame.select("y")) if source == "polars" else (X[["a"]], frame.y)
    refusal = None
    try:
        assert is_three_times_a(model(standardize=False).fit(X, y), frame)
    except ValueError as error:
        refusal = str(error)
    event(f"{'with' if own else 'without'} steps of its own: {'refused' if refusal else 'paired'}")
    if refusal:
        assert re.search('y="column"|inconsistent numbers', refusal)
        assert own or (source == "polars" and {"shuffle", "sample", "map_partitions"} & {*shared})


def test_a_step_that_numbers_the_rows_anew_and_then_sorts_them_proves_nothing(lazy):
    X = lazy[0].map_partitions(lambda rows: renumbered(rows).sort_values("shop"))
    with pytest.raises(ValueError, match='y="column"'):
        model().fit(X[["a"]], lazy[0].y)


def test_an_unordered_union_is_not_paired_with_targets_in_memory():
    halves = [pl.from_pandas(ROWS[["a"]][at]).lazy() for at in (slice(600), slice(600, None))]
    with pytest.raises(ValueError, match='y="column"'):
        model().fit(pl.union(halves), ROWS.y)


@pytest.mark.parametrize("kind", [delm.ELMRegressor, delm.MLMOELMRegressor])
@pytest.mark.parametrize("branch", ["both", "X"])
def test_the_users_own_steps_run_once(lazy, tmp_path, kind, branch):
    def costly(rows):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return shuffled(rows)

    frame = lazy[0].map_partitions(costly, meta=lazy[0]._meta)
    with delm.config(scratch=tmp_path / "scratch"):
        fitted = kind(random_state=0).fit(frame[["a"]], (frame if branch == "both" else lazy[0]).y)
    assert (tmp_path / "calls").read_text() == "." * frame.npartitions
    assert fitted.score(ROWS[["a"]], ROWS.y) > 0.99
    assert not list((tmp_path / "scratch").iterdir())


def test_arrays_that_share_the_users_own_step_stay_paired():
    rows = da.from_array(ROWS[["a", "y"]].to_numpy(), (300, 2))
    mixed = rows.map_blocks(lambda block: np.random.default_rng().permutation(block))
    assert model().fit(mixed[:, :1], mixed[:, 1]).score(ROWS[["a"]].to_numpy(), ROWS.y) > 0.9999


def test_files_of_equal_length_pair_only_by_an_index(tmp_path):
    ROWS[["a"]].to_parquet(tmp_path / "X")
    shuffled(ROWS)[["y"]].to_parquet(tmp_path / "y", index=False)
    with pytest.raises(ValueError, match="unique index"):
        model().fit(dd.read_parquet(tmp_path / "X"), dd.read_parquet(tmp_path / "y").y)
    with pytest.raises(ValueError, match='y="column"'):
        model().fit(pl.scan_parquet(tmp_path / "X"), pl.scan_parquet(tmp_path / "y"))
    for name, rows in {"X": ROWS[["key", "a"]], "y": shuffled(ROWS)[["key", "y"]]}.items():
        rows.set_index("key").to_parquet(tmp_path / name)
    fitted = model().fit(dd.read_parquet(tmp_path / "X"), dd.read_parquet(tmp_path / "y").y)
    assert fitted.score(ROWS[["a"]], ROWS.y) > 0.9999


def test_from_pandas_sorts_the_rows_away_from_their_targets():
    rows = shuffled(ROWS)
    X = dd.from_pandas(rows[["a"]], 3)
    assert model().fit(X, rows.y).score(ROWS[["a"]], ROWS.y) > 0.9999
    with pytest.raises(ValueError, match="different orders"):
        model().fit(X, rows.y.to_numpy())
    with pytest.raises(ValueError, match="by position or by label"):
        model().fit(dd.from_pandas(rows[["a"]].reset_index(drop=True), 3), rows.y)


def test_a_lazy_prediction_is_in_the_frames_order_or_is_refused(lazy):
    fitted, frame = model().fit(ROWS[["a"]], ROWS.y), lazy[0]
    engineered = frame.map_partitions(lambda rows: rows.assign(b=1), meta=frame._meta.assign(b=1))
    np.testing.assert_allclose(fitted.predict(engineered).compute(), ROWS.y, atol=1e-4)
    np.testing.assert_allclose(
        model().fit(engineered[["a"]], ROWS.y.values).predict(ROWS), ROWS.y, atol=1e-4
    )
    merged, query = STEPS["merge"](*lazy), POLARS_STEPS["merge"](pl.from_pandas(ROWS).lazy())
    for X in (merged, merged[["a"]].values, query, DASK_STEPS["renumber"](frame)):
        with pytest.raises(ValueError, match="another order"):
            fitted.predict(X).compute()


@pytest.fixture
def lose_rows(client, monkeypatch):
    """Restart every worker ahead of the first pass, once X is encoded and before y is read."""
    reduce, restarts = Engine.reduce, [True]

    def after_the_deaths(*arguments, **options):
        if restarts and restarts.pop():
            client.restart_workers(list(client.nthreads()))
        return reduce(*arguments, **options)

    monkeypatch.setattr(Engine, "reduce", after_the_deaths)


def test_a_persisted_frame_stays_paired_when_its_workers_die(lazy, lose_rows):
    frame = DASK_STEPS["map_partitions"](lazy[0]).persist()
    assert model().fit(frame[["a"]], frame.y).score(ROWS[["a"]], ROWS.y) > 0.9999


def test_rows_that_workers_kept_must_come_back_as_they_were(lazy, lose_rows, monkeypatch):
    monkeypatch.setattr("delm.engine.scratch.Scratch.is_shared", False)
    frame = DASK_STEPS["map_partitions"](lazy[0])
    with pytest.raises(RuntimeError, match=r"another order.*scratch"):
        model().fit(frame[["a"]], frame.y)


def test_workers_that_share_no_disk_keep_the_rows_and_may_lose_them(lazy, lose_rows, monkeypatch):
    monkeypatch.setattr("delm.engine.scratch.Scratch.is_shared", False)
    frame = lazy[0].map_partitions(lambda part: part.assign(text=part.shop.astype(str))[::-1])
    assert model().fit(frame[["a"]], frame.y).score(ROWS[["a"]], ROWS.y) > 0.9999


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_lazy_predictions_of_text_labels_can_be_written_to_parquet(tmp_path, dtype):
    rows = pd.DataFrame({"x": np.arange(100.0), "y": ["no"] * 50 + ["yes"] * 50})
    rows = rows.astype({"y": dtype}).rename_axis("id")
    model = delm.ELMClassifier(0).fit(rows, "y")
    frame = dd.from_pandas(rows, npartitions=2).shuffle("x")
    outputs = delm.with_predictions(model, frame), model.predict(frame).to_frame()
    for index, output in enumerate(outputs):
        output.to_parquet(tmp_path / str(index))
        written = pd.read_parquet(tmp_path / str(index)).sort_index()
        assert written.prediction.tolist() == model.predict(rows).tolist()
