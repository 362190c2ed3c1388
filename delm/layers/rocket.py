"""Random convolution kernels over series, after MiniRocket and MultiRocket."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, ClassVar

import numpy as np

from delm.layers.base import Extractor

# The three taps, out of nine, that each kernel weighs by 2.
TAPS = np.array(list(combinations(range(9), 3)), np.int64)
MOST_CHANNELS = 9  # that one kernel sums
N_POOLINGS, N_VIEWS = 3, 2  # the views are the series, and its first differences


def as_cases(X: np.ndarray, channels_first: bool) -> tuple[np.ndarray, np.ndarray]:
    """Give series as (cases, channels, steps), and their lengths. NaN may only follow the end."""
    X = X[:, None, :] if X.ndim == 2 else X if channels_first else X.transpose(0, 2, 1)
    is_missing = np.isnan(X := np.array(X, np.float64, order="C"))
    lengths = np.count_nonzero(~is_missing.all(axis=1), axis=1)
    if (is_missing.any(axis=1) & (np.arange(X.shape[2]) < lengths[:, None])).any():
        raise ValueError("A series has NaN before its end. NaN may only pad it: fill the gaps in.")
    if not lengths.all() or np.isinf(X).any():
        raise ValueError("A series is empty or holds infinity. Drop it, or fill the values in.")
    return X, lengths


@dataclass(frozen=True, eq=False)
class Rocket(Extractor):
    """Pools the responses of 84 kernels, at several dilations, to a series and to its differences.

    Attributes
    ----------
    biases
        For each view, the thresholds of the responses: by dilation, then kernel.
    channels
        For each dilation and kernel, the channels that it sums, with −1 for none.
    shift, factor
        The scaling of each channel.
    counts
        How many biases each kernel has, at each of the `dilations`.
    width
        The features that are kept, at even spaces among all.
    n_steps
        That which every series must have, or 0 if they differ.
    """

    kind = "rocket"
    schema: ClassVar = {
        **dict.fromkeys(["dilations", "counts", "width", "n_steps", "channels_first"]),
        "biases": "vb",
        "channels": "dkm",
        "shift": "c",
        "factor": "c",
    }
    biases: np.ndarray
    channels: np.ndarray
    shift: np.ndarray
    factor: np.ndarray
    dilations: tuple[int, ...]
    counts: tuple[int, ...]
    width: int
    n_steps: int
    channels_first: bool

    def __post_init__(self) -> None:  # since compiled loops trust these
        is_sound = (
            self.biases.shape == (N_VIEWS, len(TAPS) * sum(self.counts))
            and self.channels.shape[:2] == (len(self.dilations), len(TAPS))
            and len(self.counts) == len(self.dilations)
            and min(*self.counts, *self.dilations, self.width) > 0
            and max(self.dilations) < 2**28
            and ((self.channels >= -1) & (self.channels < len(self.shift))).all()
        )
        if not is_sound:
            raise ValueError("the parts of a rocket layer do not agree")

    @property
    def takes(self) -> str:
        return "series"

    @property
    def shape(self) -> tuple[int, int]:
        return max(1, self.n_steps) * len(self.shift), self.width

    @property
    def flops(self) -> int:
        return 8 * self.width * (self.n_steps or 8 * max(self.dilations))

    def check(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        n_steps, n_channels = (
            (*shape, 1) if len(shape) == 1 else shape[:: -1 if self.channels_first else 1]
        )
        found = f"The series have {n_steps} steps of {n_channels} channels"
        if n_channels != len(self.shift):
            raise ValueError(f"{found}, but those at fit had {len(self.shift)}. Pass them alike.")
        if self.n_steps not in (0, n_steps):
            raise ValueError(
                f"{found}: X has {n_steps * n_channels} features, but RocketFeatures is expecting "
                f"{self.shape[0]} features as input. To take any length, fit on a list of cases."
            )

    def views(self, X: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Give the scaled cases and their lengths, and then the same of their differences."""
        cases, lengths = as_cases(X, self.channels_first)
        cases = (cases - self.shift[:, None]) * self.factor[:, None]
        with np.errstate(over="ignore"):  # which shows in the features
            return [(cases.astype("f4"), lengths), (np.diff(cases).astype("f4"), lengths - 1)]

    @cached_property
    def _arguments(self) -> tuple[Any, ...]:
        whole = (np.array(each, np.int64) for each in (self.dilations, self.counts))
        return *whole, TAPS, self.channels.astype(np.int64)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        from delm.maths.series import pool_responses

        pooled = np.empty((N_VIEWS, len(X), N_POOLINGS, self.biases.shape[1]), np.float32)
        for out, view, biases in zip(pooled, self.views(X), self.biases, strict=True):
            pool_responses(out, *view, *self._arguments, np.array(biases, np.float32))
        features = pooled.swapaxes(0, 1).reshape(len(X), N_POOLINGS * self.biases.size)
        return features.take(np.arange(self.width) * features.shape[1] // self.width, axis=1)
