import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from delm.maths.convolution import Patches

PAIRS = st.tuples(st.integers(1, 4), st.integers(1, 4))


@settings(max_examples=60)
@given(
    PAIRS,
    PAIRS,
    st.sampled_from([1, 3, 9]),
    st.sampled_from([1, 7, 100, 101]),
    st.sampled_from([1, 2, 45]),
    st.sampled_from([None, 0.1]),
)
def test_strips_and_whole_patches_convolve_as_the_definition_does(
    size, margin, channels, n_filters, n_images, floor
):
    rng = np.random.default_rng(0)
    images = rng.random((n_images, 9, 12, channels))
    filters, bias = rng.normal(size=(*size, channels, n_filters)), rng.normal(size=n_filters)
    top, left = padding = margin[0] - 1, margin[1] - 1
    padded = np.pad(images, [(0, 0), (top, top), (left, left), (0, 0)])
    windows = sliding_window_view(padded, size, (1, 2))
    if floor:
        windows = windows / np.sqrt(windows.var(axis=(3, 4, 5), keepdims=True) + floor)
    expected = np.einsum("nyxcij,ijcu->nyxu", windows, filters, optimize=True) + bias

    found = np.full_like(expected, np.nan)
    weights = np.vstack([filters.reshape(-1, n_filters), bias])
    for rows, maps in Patches(size, padding, floor).convolve(images, weights):
        found[rows] = maps
    np.testing.assert_allclose(found, expected, atol=1e-10)
