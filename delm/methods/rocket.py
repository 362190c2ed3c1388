"""Fitting a `Rocket` extractor: drawing its kernels' dilations, channels and biases."""

from dataclasses import dataclass, replace
from math import ceil, log2

import numpy as np

from delm.data.extracted import as_extractor_input, evenly_spaced_rows
from delm.fitting.recipe import ExtractorSpec
from delm.input_types import Data
from delm.layers import Rocket
from delm.layers.rocket import (
    MOST_CHANNELS,
    N_POOLINGS,
    N_VIEWS,
    TAPS,
    Table,
    are_ends,
    as_cases,
    between_neighbours,
)

_MOST_DILATIONS, _SAMPLED_CASES = 32, 128
# Each dilation's kernels are shared among this many cases, whose responses give their biases.
_CASES_PER_DILATION = 12
_ROUNDING = 1e-12  # a channel that varies by less than this share of its size is constant
# A value is an outlier if its distance from the median is this many times the typical distance.
_OUTLIER_RATIO = 1000
# `Rocket.caps`, in standard deviations of the responses, and `Rocket.damping`.
_CAP, _DAMPING = 1.5, 0.1
_MARGIN = 1e-5  # relative to the largest value, so well above float32 rounding
_GOLDEN_STEP = (3 - 5**0.5) / 2  # spreads any number of quantiles evenly


@dataclass(frozen=True)
class RandomKernels(ExtractorSpec):
    """Builds a `Rocket` extractor from a small sample of the time series."""

    n_features: int
    channels: str
    standardize: bool
    random_state: object

    @property
    def n_bytes(self) -> int:
        return 64 * self.n_features

    def fitted(self, X: Data, seed: int) -> Rocket:
        rows = as_extractor_input(X, "series", self.channels == "first")
        if rows.ndim == 3 and self.channels == "auto" and rows.shape[2] > rows.shape[1]:
            raise ValueError(
                f"X has the shape {rows.shape}, which as (cases, steps, channels) has more "
                "channels than steps. If it is (cases, channels, steps), as in aeon and sktime, "
                "set channels='first' on RocketFeatures. Otherwise, set channels='last'."
            )
        sample, is_first = evenly_spaced_rows(rows.values, _SAMPLED_CASES), self.channels == "first"
        cases, lengths = as_cases(sample, is_first)
        rng, n_steps = np.random.default_rng([seed, 6]), cases.shape[2]
        mean, std = np.transpose([_robust_mean_and_std(each) for each in cases.swapaxes(0, 1)])
        varies = std > _ROUNDING * abs(mean)
        dilations, counts = _dilations(int(np.median(lengths)), self.n_features)
        blank = Rocket(
            np.zeros((N_VIEWS, len(TAPS) * sum(counts)), np.float32),
            _channels(rng, len(dilations), np.flatnonzero(varies | ~varies.any())),
            mean * self.standardize,
            1 / np.where(varies & self.standardize, std, 1),
            dilations,
            counts,
            self.n_features,
            0 if rows.is_of_any_length or lengths.min() < n_steps else n_steps,
            is_first,
            _highest_spikes(cases, lengths, std),
        )
        biases, caps = zip(*(_biases(rng, blank, *v) for v in blank.views(sample)), strict=True)
        return replace(blank, biases=np.array(biases, np.float32), caps=caps, damping=_DAMPING)


def _highest_spikes(cases: np.ndarray, lengths: np.ndarray, std: np.ndarray) -> Table:
    """Return each channel's largest spike that is no outlier, inside series and at their ends."""
    spikes = np.nan_to_num(np.abs(cases - between_neighbours(cases, lengths)))
    spikes[spikes > _OUTLIER_RATIO * std[:, None]] = 0
    is_end = are_ends(cases, lengths)
    return tuple(tuple((spikes * at).max(axis=(0, 2)).tolist()) for at in (~is_end, is_end))


def _robust_mean_and_std(values: np.ndarray) -> tuple[float, float]:
    """Return a channel's mean and standard deviation, ignoring NaN and extreme fill values."""
    values = values[~np.isnan(values)]
    distances = np.abs(values - np.median(values))
    if distances.any():
        values = values[distances <= _OUTLIER_RATIO * np.quantile(distances[distances > 0], 0.5)]
    return values.mean(), values.std()


def _dilations(n_steps: int, n_features: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return dilations, spaced exponentially up to the series' length, and their bias counts."""
    n_biases = ceil(n_features / (N_VIEWS * N_POOLINGS * len(TAPS)))
    n_spaced = min(n_biases, _MOST_DILATIONS)
    spaced = 2 ** np.linspace(0, log2(max(1, (n_steps - 1) / 8)), n_spaced)
    of_each_bias = spaced.astype(int)[np.arange(n_biases) * n_spaced // n_biases]
    dilations, counts = np.unique(of_each_bias, return_counts=True)
    return tuple(dilations.tolist()), tuple(counts.tolist())


def _channels(rng: np.random.Generator, n_dilations: int, usable: np.ndarray) -> np.ndarray:
    """Draw the channels that each kernel sums at each dilation. Their number is log-uniform."""
    most, shape = min(len(usable), MOST_CHANNELS), (n_dilations, len(TAPS))
    drawn = usable[rng.random((*shape, len(usable))).argsort(axis=2)[:, :, :most]]
    sizes = (2 ** rng.uniform(0, log2(most + 1), (*shape, 1))).astype(int)
    return np.where(np.arange(most) < sizes, drawn, -1).astype(np.float32)


def _biases(
    rng: np.random.Generator, layer: Rocket, cases: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return biases, as quantiles of the responses to random series, and each dilation's cap."""
    from delm.maths.series import fill_responses

    biases, caps, n_drawn = [], [], 0
    usable = np.flatnonzero(lengths)
    if not len(usable):
        return np.zeros(layer.biases.shape[1]), (1.0,) * len(layer.dilations)
    for dilation, count, channels in zip(
        layer.dilations, layer.counts, layer.channels, strict=True
    ):
        own, stds, sizes = [], [], []
        for kernels in np.array_split(np.arange(len(TAPS)), _CASES_PER_DILATION):
            i = rng.choice(usable)
            case = np.ascontiguousarray(cases[i, :, : lengths[i]])
            responses = np.empty((len(kernels), lengths[i]), np.float32)
            fill_responses(responses, case, dilation, TAPS[kernels], channels[kernels].astype("i8"))
            levels = (n_drawn + 1 + np.arange(len(kernels) * count)) * _GOLDEN_STEP % 1
            places = (levels * lengths[i]).astype(int).reshape(len(kernels), count)
            own.append(np.take_along_axis(np.sort(responses), places, axis=1))
            stds.append(responses.std())
            sizes.append(np.abs(case).max())
            n_drawn += len(levels)
        # On a flat series many responses equal a bias, and rounding must not say which exceed it.
        biases.append(np.concatenate(own, axis=None) + _MARGIN * np.median(sizes))
        caps.append(_CAP * float(np.median(np.trim_zeros(np.sort(stds)[:-1]).tolist() or [1])))
    return np.concatenate(biases), tuple(caps)
