"""Drawing random kernels for series: their dilations, channels and biases."""

from dataclasses import dataclass, replace
from math import ceil, log2
from typing import Any

import numpy as np

from delm.data.extracted import as_rows, spread_sample
from delm.fitting.recipe import Extraction
from delm.layers import Rocket
from delm.layers.rocket import MOST_CHANNELS, N_POOLINGS, N_VIEWS, TAPS, as_cases

_MOST_DILATIONS, _SAMPLED_CASES = 32, 128
# Each dilation's kernels are shared among this many cases, whose responses give their biases.
_CASES_PER_DILATION = 12
_ROUNDING = 1e-12  # a channel that varies by less than this share of its size is constant
_GOLDEN_STEP = (3 - 5**0.5) / 2  # spreads any number of quantiles evenly


@dataclass(frozen=True)
class RandomKernels(Extraction):
    """Makes a `Rocket` layer from a few of the series."""

    n_features: int
    channels: str
    standardize: bool
    random_state: Any

    def fitted(self, X: Any, seed: int) -> Rocket:
        X = as_rows(X, "series", self.channels == "first")
        if X.ndim == 3 and self.channels == "auto" and X.shape[2] > X.shape[1]:
            raise ValueError(
                f"X has the shape {X.shape}, which as (cases, steps, channels) has more channels "
                "than steps. If it is (cases, channels, steps), as in aeon and sktime, set "
                "channels='first' on RocketFeatures. If it is as meant, set channels='last'."
            )
        sample, is_first = spread_sample(X.values, _SAMPLED_CASES), self.channels == "first"
        cases, lengths = as_cases(sample, is_first)
        rng, (_, n_channels, n_steps) = np.random.default_rng([seed, 6]), cases.shape
        mean, spread = np.nanmean(cases, axis=(0, 2)), np.nanstd(cases, axis=(0, 2))
        varies = np.nanmax(cases, axis=(0, 2)) - np.nanmin(cases, axis=(0, 2)) > _ROUNDING * abs(
            mean
        )
        dilations, counts = _dilations(int(np.median(lengths)), self.n_features)
        blank = Rocket(
            np.zeros((N_VIEWS, len(TAPS) * sum(counts)), np.float32),
            _channels(rng, len(dilations), n_channels),
            mean * self.standardize,
            1 / np.where(varies & self.standardize, spread, 1),
            dilations,
            counts,
            self.n_features,
            0 if X.is_of_any_length or lengths.min() < n_steps else n_steps,
            is_first,
        )
        biases = [_biases(rng, blank, *view) for view in blank.views(sample)]
        return replace(blank, biases=np.array(biases, np.float32))


def _dilations(n_steps: int, n_features: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Space the dilations exponentially, until a kernel spans a series. Give each one's biases."""
    n_biases = ceil(n_features / (N_VIEWS * N_POOLINGS * len(TAPS)))
    n_spaced = min(n_biases, _MOST_DILATIONS)
    spaced = 2 ** np.linspace(0, log2(max(1, (n_steps - 1) / 8)), n_spaced)
    of_each_bias = spaced.astype(int)[np.arange(n_biases) * n_spaced // n_biases]
    dilations, counts = np.unique(of_each_bias, return_counts=True)
    return tuple(dilations.tolist()), tuple(counts.tolist())


def _channels(rng: np.random.Generator, n_dilations: int, n_channels: int) -> np.ndarray:
    """Draw the channels that each group sums. Their number is uniform in its logarithm."""
    most, shape = min(n_channels, MOST_CHANNELS), (n_dilations, len(TAPS))
    drawn = rng.random((*shape, n_channels)).argsort(axis=2)[:, :, :most]
    sizes = (2 ** rng.uniform(0, log2(most + 1), (*shape, 1))).astype(int)
    return np.where(np.arange(most) < sizes, drawn, -1).astype(np.float32)


def _biases(
    rng: np.random.Generator, layer: Rocket, cases: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Take each group's biases from the quantiles of its response to a random case."""
    from delm.maths.series import fill_responses

    biases, n_drawn = [], 0
    if not len(usable := np.flatnonzero(lengths)):
        return np.zeros(layer.biases.shape[1])
    for dilation, count, channels in zip(
        layer.dilations, layer.counts, layer.channels, strict=True
    ):
        for kernels in np.array_split(np.arange(len(TAPS)), _CASES_PER_DILATION):
            i = rng.choice(usable)
            case = np.ascontiguousarray(cases[i, :, : lengths[i]])
            responses = np.empty((len(kernels), lengths[i]), np.float32)
            fill_responses(responses, case, dilation, TAPS[kernels], channels[kernels].astype("i8"))
            levels = (n_drawn + 1 + np.arange(len(kernels) * count)) * _GOLDEN_STEP % 1
            places = (levels * lengths[i]).astype(int).reshape(len(kernels), count)
            biases.append(np.take_along_axis(np.sort(responses), places, axis=1))
            n_drawn += len(levels)
    return np.concatenate(biases, axis=None)
