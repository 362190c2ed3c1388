"""The ROCKET feature extractor for time series, after MiniRocket and MultiRocket."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import ClassVar

import numpy as np

from delm.layers.base import Extractor

# The three taps, out of nine, that each kernel weighs by 2.
TAPS = np.array(list(combinations(range(9), 3)), np.int64)
MOST_CHANNELS = 9  # that one kernel sums
N_POOLINGS, N_VIEWS = 3, 2  # the views are the series, and its first differences
_LARGEST = 1e30  # so that a kernel's sum stays within float32

Table = tuple[tuple[float, ...], ...]


def as_cases(X: np.ndarray, channels_first: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the series as (cases, channels, steps), and their lengths without NaN padding."""
    X = X[:, None, :] if X.ndim == 2 else X if channels_first else X.transpose(0, 2, 1)
    X = np.array(X, np.float64, order="C")
    is_missing = np.isnan(X)
    lengths = np.count_nonzero(~is_missing.all(axis=1), axis=1)
    if (is_missing.any(axis=1) & (np.arange(X.shape[2]) < lengths[:, None])).any():
        raise ValueError("A series has NaN before its end. Impute those missing values.")
    if not lengths.all() or np.isinf(X).any():
        raise ValueError("A series is empty or holds infinity. Drop it, or fill the values in.")
    return X, lengths


def are_ends(cases: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    steps = np.arange(cases.shape[2])
    return np.asarray((steps == 0) | (steps == lengths[:, None, None] - 1))


def between_neighbours(cases: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Remove spikes: clip each value between its two neighbours (at an end, the nearest two)."""
    steps, lasts = np.arange(cases.shape[2]), lengths[:, None, None] - 1
    places = np.where(steps == 0, 2, steps - 1), np.where(steps == lasts, lasts - 2, steps + 1)
    one, other = (np.take_along_axis(cases, each.clip(0, lasts), axis=2) for each in places)
    return np.asarray(cases.clip(np.minimum(one, other), np.maximum(one, other)))


@dataclass(frozen=True, eq=False)
class Rocket(Extractor):
    """Extracts features from time series by pooling 84 convolution kernels at several dilations.

    The kernels run over two *views*: the series and its first differences.

    Attributes
    ----------
    biases
        For each view, the thresholds that responses are compared with: by dilation, then kernel.
    channels
        For each dilation and kernel, the channels that are summed, padded with −1.
    shift, factor
        Each channel is standardised as (x − shift)·factor.
    counts
        How many biases each kernel has, at each of the `dilations`.
    width
        The number of output features, which are picked evenly from all those computed.
    n_steps
        The length that every series must have, or 0 for any length.
    spikes
        How far each channel's values may stand out from their neighbours before they are clipped:
        inside a series, and at its ends.
    caps, damping
        For each view and dilation, the limit on a response's excess over its bias; and the share of
        the steps by which the means are shrunk. Both stop one outlier from deciding a feature.
    """

    kind = "rocket"
    schema: ClassVar = {
        **dict.fromkeys(["dilations", "counts", "width", "n_steps", "channels_first"]),
        **dict.fromkeys(["spikes", "caps", "damping"]),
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
    spikes: Table | None = None
    caps: Table | None = None
    damping: float = 0.0

    def __post_init__(self) -> None:  # the compiled loops do not check bounds
        is_sound = (
            self.biases.shape == (N_VIEWS, len(TAPS) * sum(self.counts))
            and self.channels.shape[:2] == (len(self.dilations), len(TAPS))
            and len(self.counts) == len(self.dilations)
            and self._caps.shape == (N_VIEWS, len(self.dilations))
            and (not self.spikes or np.shape(self.spikes) == (2, len(self.shift)))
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
        steps_first = shape[::-1] if self.channels_first else shape
        n_steps, n_channels = (*shape, 1) if len(shape) == 1 else steps_first
        found = f"The series have {n_steps} steps of {n_channels} channels"
        if n_channels != len(self.shift):
            raise ValueError(f"{found}, but those at fit had {len(self.shift)}. Match them.")
        if self.n_steps not in (0, n_steps):
            raise ValueError(
                f"{found}: X has {n_steps * n_channels} features, but RocketFeatures is expecting "
                f"{self.shape[0]} features as input. To take any length, fit on a list of cases."
            )

    def views(self, X: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return (series, lengths) after despiking and scaling, then the same for differences."""
        cases, lengths = as_cases(X, self.channels_first)
        if self.spikes:
            calm = between_neighbours(cases, lengths)
            within, at_ends = np.array(self.spikes)[:, :, None]
            most = np.where(are_ends(cases, lengths), at_ends, within)
            cases = cases.clip(calm - most, calm + most)
        cases = ((cases - self.shift[:, None]) * self.factor[:, None]).clip(-_LARGEST, _LARGEST)
        return [(cases.astype("f4"), lengths), (np.diff(cases).astype("f4"), lengths - 1)]

    @property
    def _caps(self) -> np.ndarray:
        return np.array(self.caps or np.full((N_VIEWS, len(self.dilations)), np.inf), np.float32)

    @cached_property
    def _arguments(self) -> tuple[np.ndarray, ...]:
        whole = (np.array(each, np.int64) for each in (self.dilations, self.counts))
        return *whole, TAPS, self.channels.astype(np.int64)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        from delm.maths.series import pool_responses

        pooled = np.empty((N_VIEWS, len(X), N_POOLINGS, self.biases.shape[1]), np.float32)
        parts = pooled, self.views(X), self.biases.astype(np.float32), self._caps
        for out, view, biases, caps in zip(*parts, strict=True):
            pool_responses(out, *view, *self._arguments, biases, caps, self.damping)
        features = pooled.swapaxes(0, 1).reshape(len(X), N_POOLINGS * self.biases.size)
        return features.take(np.arange(self.width) * features.shape[1] // self.width, axis=1)
