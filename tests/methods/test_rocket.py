"""Random kernels over series, and windows of one long series."""

from unittest import mock

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_close, in_zarr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import Ridge

import delm
from delm.data import windows as overlaps
from delm.fitting import extracting
from delm.layers import Rocket
from delm.layers.rocket import TAPS


def waves(n_cases, n_steps=40, n_channels=1, seed=0):
    """Noise, and in the last channel a wave whose period is the label."""
    rng = np.random.default_rng(seed)
    periods, X = rng.choice([5, 8], n_cases), rng.normal(0, 0.4, (n_cases, n_steps, n_channels))
    X[:, :, -1] += np.sin(
        2 * np.pi * (np.arange(n_steps) / periods[:, None] + rng.random((n_cases, 1)))
    )
    return X, periods


def classifier(n_features=600, **settings):
    return delm.ELMClassifier(
        0, features=delm.RocketFeatures(n_features, **settings), random_state=0
    )


def by_convolving(layer, case):
    """The features of one (steps, channels) case, by NumPy's own convolution."""
    others = np.stack([np.r_[case[2:3], case[:-1]], np.r_[case[1:], case[-3:-2]]])
    most = np.array(layer.spikes)[[1, *[0] * (len(case) - 2), 1]]
    case = case.clip(others.min(axis=0) - most, others.max(axis=0) + most)
    case, views = (case - layer.shift) * layer.factor, []
    for view, biases, caps in zip(
        (case, np.diff(case, axis=0)), layer.biases, layer.caps, strict=True
    ):
        pooled, biases = [], iter(biases)
        for d, (dilation, count) in enumerate(zip(layer.dilations, layer.counts, strict=True)):
            for k, taps in enumerate(TAPS):
                kernel = np.zeros(8 * dilation + 1)
                kernel[::dilation] = np.where(np.isin(range(9), taps), 2, -1)
                summed = view[:, [int(c) for c in layer.channels[d, k] if c >= 0]].sum(axis=1)
                is_padded = (d + k) % 2 == 0 or len(view) <= 8 * dilation
                response = np.correlate(np.pad(summed, 4 * dilation * is_padded), kernel, "valid")
                for _ in range(count):
                    above = np.flatnonzero(response > (bias := next(biases)))
                    excess = np.minimum(response[above] - bias, caps[d]).sum()
                    offset = ((above + 0.5) / len(response) - 0.5).sum()
                    total = len(above) + layer.damping * len(response)
                    rest = excess / total, 0.5 + offset / total
                    pooled.append([len(above) / len(response), *rest])
        views.append(np.transpose(pooled))
    return np.ravel(views)


@pytest.mark.parametrize(("n_channels", "lengths"), [(1, [40, 40]), (12, [50, 23, 9])])
def test_the_features_are_those_of_plain_convolutions(n_channels, lengths):
    rng = np.random.default_rng(1)
    seen, new = ([rng.normal(3, 2, (n, n_channels)) for n in lengths] for _ in range(2))
    model = delm.RocketFeatures(504 * 3, random_state=0).fit(seen)
    layer = model._network.input_spec.extractor
    assert_close(model.transform(new), [by_convolving(layer, case) for case in new], 1e-4)


@pytest.mark.parametrize("n_features", [1, 100, 1001])
def test_the_width_is_the_one_given(n_features):
    assert delm.RocketFeatures(n_features).fit_transform(waves(3)[0]).shape == (3, n_features)


def test_one_channel_among_several_is_found():
    assert classifier().fit(*waves(100, 40, 4)).score(*waves(200, 40, 4, seed=1)) > 0.95


def test_a_case_of_any_length_depends_on_itself_alone():
    X, y = waves(80)
    cases = [case[: 25 + i % 15] for i, case in enumerate(X)]
    model = classifier().fit(cases, y)
    alone = [model.decision_function([case])[0] for case in cases[:5]]
    assert_close(model.decision_function(cases)[:5], alone, 1e-5)
    assert model.score(*waves(100, 70, seed=1)) > 0.9


def test_layouts():
    X, y = waves(30, 40, 3)
    expected = classifier().fit(X, y).decision_function(X)
    turned = X.transpose(0, 2, 1)
    assert_close(
        classifier(channels="first").fit(turned, y).decision_function(turned), expected, 1e-5
    )
    with pytest.raises(ValueError, match=r"aeon.*channels='first'"):
        classifier().fit(turned, y)
    with pytest.raises(ValueError, match="39 steps of 3 channels"):
        classifier().fit(X, y).predict(X[:, 1:])
    X[3, 7, 0] = np.nan
    with pytest.raises(ValueError, match="NaN before its end"):
        classifier().fit(X, y)


def test_a_frame_is_read_by_its_names():
    X, y = waves(30)
    frame = pd.DataFrame(X[:, :, 0]).add_prefix("t")
    model = classifier().fit(frame, y)
    assert_close(
        model.decision_function(frame.assign(id=1).iloc[:, ::-1]), model.decision_function(X), 1e-6
    )


@pytest.mark.parametrize("share", [0.25, 0], ids=["kept", "computed in each pass"])
def test_zarr_on_a_cluster_gives_the_same_model(tmp_path, request, monkeypatch, share):
    X, y = waves(300)
    expected = classifier().fit(X, y).decision_function(X)
    monkeypatch.setattr(extracting, "_SHARE_OF_MEMORY", share)
    request.getfixturevalue("client")
    stored = in_zarr(tmp_path / "X", X, (70, 40, 1))
    for rows in (X, stored):
        classifier().fit(rows, y).save(tmp_path / "model", overwrite=True)
        assert_close(
            delm.load(tmp_path / "model").decision_function(stored).compute(), expected, 1e-3
        )


def test_features_are_written_and_streamed(tmp_path):
    X, y = waves(90)
    features = delm.RocketFeatures(50, random_state=0).fit(X)
    delm.write_features(tmp_path / "H", features, X)
    H = delm.open_dataset(tmp_path / "H")[0].compute()
    np.testing.assert_array_equal(H, features.transform(X))
    with pytest.raises(ValueError, match="model"):
        delm.write_features(tmp_path / "H", clone(features).fit(X[:9]), X, append=True)
    stream = delm.ELMRegressor(0, alpha=1.0, standardize=False, features=features)
    for rows in np.split(np.arange(90), 3):
        stream.partial_fit(X[rows], y[rows])
    assert_close(stream.predict(X), Ridge().fit(H.astype(float), y).predict(H), 1e-4)


def test_a_damaged_layer_is_refused():
    stored = delm.RocketFeatures(9).fit(waves(3)[0])._network.input_spec.extractor.stored()
    with pytest.raises(ValueError, match="do not agree"):
        Rocket.restored(stored | {"channels": stored["channels"] + 1})


@given(st.integers(1, 12), st.integers(1, 15), st.integers(1, 20), st.integers(12, 60))
def test_windows_cross_chunk_borders(length, step, chunk, n_steps):
    series = np.arange(2 * n_steps).reshape(-1, 2)
    expected = [series[i : i + length] for i in range(0, n_steps - length + 1, step)]
    view = delm.windows(series, length, step)
    assert np.shares_memory(view, series)
    np.testing.assert_array_equal(view, expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("delm.data.windows.READ_BYTES", 600)
        lazy = delm.windows(da.from_array(series, (chunk, 1)), length, step)
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected)
    assert len(series[length - 1 :: step]) == len(expected)


def assert_share_no_step(folds):
    assert folds
    for train, validation in folds:
        assert len(validation) > 100
        assert not np.intersect1d(train, validation).size


@pytest.mark.parametrize("as_series", [np.asarray, da.from_array])
def test_held_out_windows_share_no_step_with_training_ones(folds, as_series):
    cases = delm.windows(as_series(np.arange(9000.0)), 20, 3)[100:]
    delm.ELMRegressor(5).fit(cases, np.arange(len(cases)) % 7)
    assert_share_no_step(folds)
    with pytest.raises(ValueError, match="Split the series first"):
        delm.train_test_split(cases, None)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_a_constant_channel_is_not_blown_up():
    X = noise(60, 40, 5)
    X[:, :, 1:] = 0.1, 9.81, 3.3, 21.7
    model = delm.RocketFeatures(500, random_state=0).fit(X)
    assert np.abs(model.transform(X.astype("f4"))).max() < 1e3


def test_lazy_windows_are_held_apart_when_y_shares_a_step_of_the_users(folds):
    readings = da.from_array(np.arange(9000.0), 3000).map_blocks(lambda part: part + 1)
    delm.ELMRegressor(5).fit(delm.windows(readings[:-1], 20, 3), readings[20::3])
    assert_share_no_step(folds)


@pytest.mark.parametrize("method", ["kfold_scores", "loo_score"])
def test_cross_validation_refuses_to_mix_overlapping_windows(method):
    cases = delm.windows(noise(1500).cumsum(), 32)
    y = np.random.default_rng(1).normal(size=len(cases)).cumsum()
    model = delm.ELMRegressor(0, features=delm.RocketFeatures(200), random_state=0).fit(cases, y)
    with pytest.raises(ValueError, match="overlap"):
        getattr(model, method)(cases, y)


def test_the_channels_of_a_data_array_match_by_name():
    X = xr.DataArray(
        noise(20, 40, 3) * [1, 10, 100],
        {"channel": ["x", "y", "z"]},
        ("case", "step", "channel"),
    )
    model = delm.RocketFeatures(200, random_state=0).fit(X)
    turned = X.sel(channel=["z", "x", "y"])
    np.testing.assert_allclose(model.transform(turned), model.transform(X), atol=1e-5)


@pytest.mark.parametrize("shape", [(3,), ()], ids=["aeon", "one channel"])
def test_a_list_of_unequal_cases_may_have_its_channels_first(shape):
    cases = [noise(*shape, n_steps) for n_steps in (30, 41, 52)]
    first = delm.RocketFeatures(100, channels="first", random_state=0).fit_transform(cases)
    last = delm.RocketFeatures(100, random_state=0).fit_transform([case.T for case in cases])
    np.testing.assert_allclose(first, last, atol=1e-5)


def test_a_stream_of_cases_may_differ_in_length():
    model = delm.ELMClassifier(0, features=delm.RocketFeatures(100))
    model.partial_fit([noise(40, 2)], [0], classes=[0, 1])
    model.partial_fit([noise(47, 2) + 5], [1])
    assert model.predict([noise(40, 2), noise(47, 2) + 5]).tolist() == [0, 1]


@pytest.mark.parametrize("n_steps", [90, 40], ids=["longer", "shorter"])
def test_series_of_any_length_are_read_whole_from_xarray(n_steps):
    rng = np.random.default_rng(0)

    def labelled(values):
        steps = {"step": np.arange(values.shape[1])}
        return xr.DataArray(values, steps, ("case", "step", "channel"))

    cases, new = rng.normal(size=(20, 60, 2)), rng.normal(size=(5, n_steps, 2))
    cases[::2, 45:] = np.nan  # unequal, so the model takes any length
    model = delm.RocketFeatures(200, random_state=0).fit(labelled(cases))
    found = np.asarray(model.transform(labelled(new)))
    np.testing.assert_allclose(found, model.transform(new), atol=1e-5)


@pytest.mark.parametrize(
    "taken",
    [
        lambda cases: delm.train_test_split(cases, None, order_by=np.arange(len(cases)))[0],
        lambda cases: delm.train_test_split(cases, None, groups=np.arange(len(cases)) // 900)[0],
        lambda cases: cases[np.arange(2500)],
        lambda cases: (cases - cases.mean()) * 2,
        lambda cases: cases.astype("f4"),
        lambda cases: cases.transpose(0, 2, 1),
    ],
    ids=["by time", "by groups", "indexed", "scaled", "cast", "channels first"],
)
@pytest.mark.parametrize("as_series", [np.asarray, da.from_array])
def test_copies_of_windows_are_held_apart_too(folds, taken, as_series):
    cases = taken(delm.windows(as_series(np.arange(9000.0)), 20, 3))
    delm.ELMRegressor(5).fit(cases, np.arange(len(cases)) % 7)
    assert_share_no_step(folds)


def test_windows_that_were_thinned_until_they_are_apart_split_at_random():
    cases = delm.windows(np.arange(900.0), 10)[::10].copy()
    train, test, _, _ = delm.train_test_split(cases, None, random_state=0)
    assert (len(train), len(test)) == (72, 18)
    assert type(cases.sum()) is np.float64


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("glitch", [40, -1e37])
def test_a_glitch_in_a_new_series_leaves_its_class(glitch, width):
    X, y = waves(200, 60)
    starts = np.random.default_rng(0).integers(60 - width + 1, size=(100, 1))
    X[np.arange(100, 200)[:, None], starts + np.arange(width)] = glitch
    assert classifier().fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.9


def test_a_fill_value_or_a_constant_channel_in_training_spoils_nothing():
    X, y = waves(200, n_channels=2)
    X[:, :, 0], X[100:, :, 0], X[7, 20, 1] = 1500, 1700, 9.96921e36
    assert classifier().fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.95


def test_a_spike_that_marks_a_class_is_learned():
    (X, _), y = waves(300), np.arange(300) % 10 == 0
    X[y, 17] = 30
    assert classifier().fit(X[:200], y[:200]).score(X[200:], y[200:]) == 1


def test_rounding_does_not_change_the_features_of_flat_series():
    X = np.where(np.arange(60) // 15 == np.arange(30)[:, None] % 4, 3.0, 0.0)
    features = delm.RocketFeatures(1000, random_state=0).fit(X)
    rounded = X + np.random.default_rng(0).normal(0, 1e-7, X.shape)
    np.testing.assert_allclose(features.transform(rounded), features.transform(X), atol=0.01)


def test_too_many_kernels_are_refused_at_once():
    with delm.config(memory_limit="100MB"), pytest.raises(MemoryError, match="fewer features"):
        classifier(10**8).fit(*waves(20))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_windows_of_a_frame_match_their_channels_by_name(is_lazy):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"flow": rng.normal(size=300), "is_open": rng.random(300) < 0.5})
    log["count"] = pd.array(rng.integers(9, size=300), "Int64")
    frame = dd.from_pandas(log, 3) if is_lazy else log
    features = delm.RocketFeatures(100).fit(delm.windows(frame, 20, 5))
    turned = features.transform(delm.windows(frame[["count", "flow", "is_open"]], 20, 5))
    assert_close(np.asarray(turned), features.transform(delm.windows(log.to_numpy(float), 20, 5)))
    with pytest.raises(ValueError, match=r"lacks .*'flow'"):
        features.transform(delm.windows(frame.rename(columns={"flow": "level"}), 20, 5))


@given(st.lists(st.integers(1, 30), max_size=5), st.integers(1, 9), st.integers(1, 4))
def test_no_window_spans_two_groups(sizes, length, step):
    groups = np.repeat(np.arange(len(sizes) + 1), [*sizes, 12])
    log = pd.DataFrame({"value": np.arange(len(groups)) * 1.0, "run": [f"r{g}" for g in groups]})
    parts = (part.to_numpy() for _, part in log.value.groupby(groups) if len(part) >= length)
    expected = np.concatenate([delm.windows(part, length, step) for part in parts])
    assert_close(delm.windows(log, length, step, groups="run"), expected)
    with mock.patch.object(overlaps, "READ_BYTES", 200):
        lazy = delm.windows(da.from_array(log.value.to_numpy(), 7), length, step, groups=groups)
    assert_close(lazy.compute(scheduler="sync"), expected)
    runs = delm.windows(log.run, length, step, groups=groups)
    assert (runs[:, 0] == runs[:, -1]).all()


def test_groups_of_windows_must_lie_together():
    with pytest.raises(ValueError, match="Sort the rows by group"):
        delm.windows(np.arange(10.0), 2, groups=np.arange(10) % 2)


@pytest.mark.parametrize("features", [None, delm.RocketFeatures(100)], ids=repr)
def test_copies_and_single_windows_keep_their_channels_names(features):
    log = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["u", "v"])
    model = delm.ELMRegressor(0, features=features).fit(delm.windows(log, 8), log.u[7:])
    expected, turned = model.predict(delm.windows(log, 8)), delm.windows(log[["v", "u"]], 8)
    for cases in (turned, turned.copy(), turned.astype("f8"), turned[-1][None]):
        assert_close(model.predict(cases), expected[-len(cases) :], 1e-5)
    assert_close(model.predict(turned[..., ::-1]), expected, 1e-5)
