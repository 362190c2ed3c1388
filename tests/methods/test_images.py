"""Convolution, pooling, filters and augmentation, against SciPy and plain loops."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from click.testing import CliRunner
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier

import delm
from delm.cli import commands
from delm.fitting import augmentation
from delm.maths.images import warp

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

IMAGES = np.random.default_rng(0).standard_normal((6, 9, 12, 3))
DIGITS, LABELS = load_digits().images, load_digits().target
PAIRS = st.tuples(st.integers(1, 4), st.integers(1, 4))


def maps_of(image, filters, padding=(0, 0)):
    padded = np.pad(image, [(p, p) for p in (*padding, 0)])
    return np.dstack([scipy.signal.correlate(padded, each, "valid", "direct") for each in filters])


def pooled(maps, kind, size, stride, padding):
    padded = np.pad(
        maps, [(p, p) for p in (*padding, 0)], constant_values=-np.inf if kind == "max" else 0
    )
    reduce = {"sqrt": np.linalg.norm, "mean": np.mean, "max": np.max}[kind]
    rows, columns = (range(0, padded.shape[i] - size[i] + 1, stride[i]) for i in (0, 1))
    windows = [[padded[i : i + size[0], j : j + size[1]] for j in columns] for i in rows]
    return reduce(np.reshape(windows, (len(rows), len(columns), -1, maps.shape[2])), axis=2)


@given(
    PAIRS,
    PAIRS,
    PAIRS,
    PAIRS,
    st.sampled_from(["sqrt", "mean", "max"]),
    st.integers(1, 3),
    st.booleans(),
)
def test_a_stage_is_scipys_correlation_and_a_loop(
    size, padding, pool, stride, kind, channels, is_first
):
    images, pool_padding = IMAGES[..., :channels], (pool[0] // 2, pool[1] - 1)
    filters = np.random.default_rng(1).standard_normal((5, *size, channels))
    model = delm.LRFFeatures(
        5,
        size,
        pool,
        padding=padding,
        pooling=kind,
        pool_stride=stride,
        pool_padding=pool_padding,
        pool_power=1,
        activation="tanh",
        weights=filters,
        standardize=False,
    )
    features = model.fit_transform(images.transpose(0, 3, 1, 2) if is_first else images)
    expected = [
        pooled(np.tanh(maps_of(x, filters, padding)), kind, pool, stride, pool_padding)
        for x in images
    ]
    assert_close(features, np.reshape(expected, (6, -1)), 1e-5)


def test_stages_chain_and_flat_rows_take_a_shape():
    model = delm.LRFFeatures(
        (4, 30),
        3,
        2,
        padding=0,
        pool_stride=1,
        pooling="max",
        pool_power=0.5,
        activation="relu",
        weights="orthogonal",
        standardize=False,
        image_shape=(9, 12, 3),
    )
    features, expected = model.fit_transform(IMAGES.reshape(6, -1)), IMAGES[0]
    for filters in model.components_:
        expected = np.sqrt(
            pooled(maps_of(expected, filters).clip(0), "max", (2, 2), (1, 1), (0, 0))
        )
        flat = filters.reshape(len(filters), -1)
        assert_close(flat @ flat.T, np.eye(len(flat)))
    assert_close(features[0], expected.ravel())


def test_the_published_norb_shape():
    model = delm.LRFFeatures(48, 4, 7, padding=0, pool_stride=1, pool_padding=3)
    assert model.fit_transform(np.eye(32) * np.ones((2, 2, 1, 1))).shape == (2, 40_368)


def test_the_auto_encoder_is_the_closed_form_also_in_batches():
    options = {"padding": 0, "standardize": False, "activation": "sigmoid", "random_state": 0}
    random = delm.LRFFeatures(4, (2, 3), weights="orthogonal", **options).fit(IMAGES).components_
    maps = scipy.special.expit([maps_of(image, random) for image in IMAGES])
    expected = [
        sum(
            scipy.signal.correlate(x, f[..., k : k + 1], "valid")
            for x, f in zip(IMAGES, maps, strict=True)
        )
        / (2 + np.square(maps[..., k]).sum())
        for k in range(4)
    ]
    model = delm.LRFAutoencoder(4, (2, 3), encoder_alpha=2, **options)
    assert_close(clone(model).fit(IMAGES).components_, np.array(expected))
    assert_close(
        model.partial_fit(IMAGES[:1]).partial_fit(da.from_array(IMAGES[1:])).components_,
        np.array(expected),
    )


def test_learned_filters_stay_apart_and_serve_as_a_bank():
    filters = delm.LRFAutoencoder(12, 3, random_state=0).fit(DIGITS).components_
    assert np.abs(np.corrcoef(filters.reshape(12, -1))).mean() < 0.5
    for weights in (filters, "autoencoder"):
        model = delm.LRFELMClassifier(12, 3, weights=weights, random_state=0)
        assert model.fit(DIGITS[::2], LABELS[::2]).score(DIGITS[1::2], LABELS[1::2]) > 0.96


@pytest.mark.parametrize("options", [{"n_filters": 90}, {"n_filters": (6, 9), "n_hidden": 200}])
def test_an_lrf_elm_is_ridge_on_its_features(tmp_path, client, many_tasks, options):
    X, y = DIGITS[:600], LABELS[:600]
    delm.LRFELMClassifier(filter_size=3, **options).fit(da.from_array(X, (70, 4, 8)), y).save(
        tmp_path / "m"
    )
    model = delm.load(tmp_path / "m")
    assert model.solver_ == ("direct" if "n_hidden" in options else "dual")
    assert_close(
        model.output_weights_,
        RidgeClassifier(model.alpha_).fit(model.transform(X), y).coef_,
        1e-5,
    )


@pytest.mark.parametrize("is_fitted", [False, True])
def test_features_go_ahead_of_any_model(tmp_path, is_fitted):
    features = delm.LRFFeatures(8, 3, random_state=1)
    alone = clone(features).fit(DIGITS)
    model = delm.MLMOELMClassifier(
        20, max_iter=2, features=alone if is_fitted else features, random_state=0
    )
    model.set_params(checkpoint=tmp_path / "progress").fit(DIGITS, LABELS).save(tmp_path / "model")
    loaded = delm.load(tmp_path / "model")
    assert loaded._network.layers()[0].equals(alone._network.layers()[0])
    assert loaded.score(DIGITS, LABELS) == model.score(DIGITS, LABELS) > 0.95
    assert loaded.features.n_filters == 8
    assert not features.__sklearn_is_fitted__()


def test_masked_units_see_rectangles_and_differences_split_two_classes():
    model = delm.RandomFeatures(50, weights="masked", standardize=False).fit(IMAGES)
    for seen in model._network.layers()[0].weights.T.reshape(-1, 9, 12, 3) != 0:
        height, width = seen.any(axis=(1, 2)).sum(), seen.any(axis=(0, 2)).sum()
        assert seen.sum() == 3 * height * width
        assert 2 <= height <= 6
        assert 2 <= width <= 8
    model = delm.ELMClassifier(9, weights="differences", standardize=False, activation="identity")
    H = model.fit(IMAGES[:2], [0, 1]).transform(IMAGES[:2])
    assert_close(H[0], -H[1])
    assert H.all()


def test_warping_is_scipys():
    shifts, angles = np.array([[1, -2], [0, 0], [0, 0]]), np.radians([0, 20, 0])
    warped = warp(IMAGES[:3], shifts, angles, np.array([False, False, True]))
    assert_close(warped[0], scipy.ndimage.shift(IMAGES[0], (1, -2, 0), order=1, mode="nearest"))
    assert_close(
        warped[1],
        scipy.ndimage.rotate(IMAGES[1], 20, reshape=False, order=1, mode="nearest"),
        1e-5,
    )
    assert_close(warped[2], IMAGES[2, :, ::-1])


def test_augmenting_is_training_on_the_copies(many_tasks):
    X, y = DIGITS[:200], LABELS[:200]
    model = delm.ELMClassifier(
        40, alpha=1, augment={"copies": 1, "flip": True}, random_state=0
    ).fit(X, y)
    other = clone(model).fit(da.from_array(X[::-1], 33), y[::-1])
    assert_close(other.output_weights_, model.output_weights_)
    mirrored = DIGITS[200:, :, ::-1], LABELS[200:]
    assert (
        model.score(*mirrored)
        > clone(model).set_params(augment=None).fit(X, y).score(*mirrored) + 0.1
    )


def test_rows_are_held_out_before_they_are_augmented(monkeypatch, folds):
    alter, seen = augmentation.Augmentation.__call__, []
    monkeypatch.setattr(
        augmentation.Augmentation,
        "__call__",
        lambda self, block: seen.append(block) or alter(self, block),
    )
    delm.ELMClassifier(9, augment={"copies": 3, "shift": 1}).fit(DIGITS[:300], LABELS[:300])
    rows, n_trained = np.concatenate([block.X for block in seen]), 4 * len(folds[0][0])
    training = {row.tobytes() for row in rows[:n_trained]}
    assert n_trained == 4 * len(training) == pytest.approx(4 * 240, abs=20)
    assert not training & {row.tobytes() for row in folds[0][1]}


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"filter_size": 9, "padding": 0}, (8, 8), "filter of .* is larger than its input"),
        ({"pool_size": 9}, (8, 8), "pooling window .* is larger"),
        ({}, (64,), "Pass image_shape"),
        ({"image_shape": (7, 9)}, (64,), "does not describe"),
        ({"image_shape": (4, 16)}, (8, 8), "does not describe"),
        ({}, (2, 8, 4), "channels could be first or last"),
        ({"weights": np.ones((3, 2, 2))}, (8, 8), "Set n_filters and filter_size"),
        ({"n_filters": (2, 2), "filter_size": (1, 2, 3)}, (8, 8), "each of the 2 stages"),
        ({"augment": {"zoom": 2}}, (8, 8), "augment takes"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_pass(passes, options, shape, message):
    with pytest.raises(ValueError, match=message):
        delm.LRFELMClassifier(**options).fit(DIGITS.reshape(-1, *shape), LABELS)
    assert not passes


@pytest.mark.parametrize(
    "flags",
    [
        "--model lrf-elm --hidden 50 --set n_filters=4,6 --set augment=copies:1,shift:1",
        "--model lrf-ae --hidden 5",
        "--features lrf-features --set features__n_filters=5 --hidden 50",
        "--set weights=masked-differences --hidden 50",
        "--model feedback-alignment --hidden 9 --set max_iter=1",
        "--model conceptor --hidden 20",
    ],
)
def test_from_the_command_line(tmp_path, flags):
    delm.write_dataset(tmp_path / "data", DIGITS[:200], LABELS[:200])
    for line in (
        f"fit {tmp_path}/data --dry-run {flags}",
        f"fit {tmp_path}/data -o {tmp_path}/m {flags}",
        f"info {tmp_path}/m",
    ):
        assert CliRunner().invoke(commands, line, catch_exceptions=False).exit_code == 0
    assert delm.load(tmp_path / "m").transform(DIGITS[:3]).any()


def test_differences_find_a_rare_class():
    X = np.random.default_rng(0).standard_normal((1000, 4))
    model = delm.ELMClassifier(200, weights="differences").fit(X, np.arange(1000) < 3)
    assert model.transform(X).std(axis=0).all()


def test_patches_as_filters_see_contrast_and_one_sees_brightness():
    rng = np.random.default_rng(0)
    images = rng.random((300, 8, 8, 3)) + 2 * (brightness := rng.random(300))[:, None, None, None]
    model = delm.LRFFeatures(
        9, 3, 1, padding=0, activation="relu", pooling="mean", pool_power=1, random_state=0
    ).fit(images)
    (layer,) = model._network.layers()
    cut = np.lib.stride_tricks.sliding_window_view(images, (3, 3, 3), (1, 2, 3)).reshape(-1, 27)
    responses = (
        cut
        / np.sqrt(cut.var(axis=1, keepdims=True) + layer.contrast_floor)
        @ layer.filters.reshape(27, 9)
    )
    np.testing.assert_allclose(
        model.transform(images).reshape(-1, 9), np.maximum(responses + layer.bias, 0), atol=1e-9
    )
    np.testing.assert_allclose(layer.filters[..., :3], -layer.filters[..., 5:8])
    np.testing.assert_allclose(layer.filters[..., :8].sum(axis=(0, 1, 2)), 0, atol=1e-6)
    assert (
        delm.LRFELMRegressor(16, 3, random_state=0)
        .fit(images[:200], brightness[:200])
        .score(images[200:], brightness[200:])
        > 0.9
    )


def test_a_checkpoints_features_may_be_of_another_width_than_the_defaults_give(tmp_path):
    X, y = np.random.default_rng(0).random((120, 28, 28)), np.arange(120) % 2
    models = [
        delm.ELMClassifier(30, features=delm.LRFFeatures(3, pool_size=size), random_state=0)
        for size in (8, 6)
    ]
    for name, model in zip(("earlier", "now"), models, strict=True):
        model.set_params(checkpoint=tmp_path / name).fit(X, y)
    for entry in (tmp_path / "now").glob("*.npz"):
        if (tmp_path / "earlier/features.npz").name == entry.name:
            entry.write_bytes((tmp_path / "earlier" / entry.name).read_bytes())
        elif entry.name.startswith(("layer", "inputs", "pass")):
            entry.unlink()
    np.testing.assert_allclose(models[1].fit(X, y).transform(X), models[0].transform(X), atol=1e-5)
