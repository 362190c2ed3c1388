"""Moments: mergeable sums over rows, such as HᵀH, that are all a closed-form solver needs."""

import copy
from math import sqrt
from typing import Any, Self

import numpy as np

from delm.maths.devices import HOST, Array, Device, Portable, cast, overwrite
from delm.maths.symmetric import Symmetric, column_dots
from delm.maths.workspace import temporary

_SUMS = ("weight", "h_mean", "t_mean", "ht", "tt")
_FLOAT64 = np.dtype(np.float64)


class Moments(Portable):
    """The sufficient statistics for regressing targets T on features H, weighted, in float64.

    Attributes
    ----------
    weight
        The total weight of the rows.
    h_mean, t_mean
        Column means.
    hh, ht, tt
        HᵀH, HᵀT and diag(TᵀT), all centred.
    """

    def __init__(
        self, n_features: int, n_targets: int, device: Device = HOST, hh: Any = None
    ) -> None:
        self.device, self.weight = device, 0.0
        self.h_mean = device.zeros(n_features)
        self.t_mean = device.zeros(n_targets)
        self.hh: Symmetric = Symmetric(n_features, device) if hh is None else hh
        self.ht = device.zeros((n_features, n_targets))
        self.tt = device.zeros(n_targets)

    def for_solving(self) -> Self:
        """Return these moments as NumPy arrays, except HᵀH, which stays on its device."""
        return self.restored(self.sums(), self.hh)

    def sums(self) -> dict[str, Any]:
        """Return every statistic except HᵀH, by name, in NumPy."""
        return HOST.put({name: getattr(self, name) for name in _SUMS})

    def stored(self) -> dict[str, Any]:
        return self.sums() | {"hh": HOST.put(self.hh.packed)}

    @classmethod
    def restored(cls, stored: dict[str, Any], hh: Any = None) -> Self:
        n_features, n_targets = stored["ht"].shape
        shapes = [stored[name].shape for name in ("h_mean", "t_mean", "tt")]
        if shapes != [(n_features,), (n_targets,), (n_targets,)] or (
            hh is None and stored["hh"].shape != (Symmetric.nbytes(n_features) // 8,)
        ):
            raise ValueError("the moments' shapes do not agree")
        moments = cls(n_features, n_targets, hh=hh)
        if hh is None:
            moments.hh.packed[:] = stored["hh"]
        vars(moments).update({name: stored[name] for name in _SUMS})
        return moments

    def add(self, H: Array, T: Array, weights: Array | None = None) -> None:
        """Accumulate rows, multiplying in H's precision.

        H is centred and weighted in place, and becomes the matrix U such that `hh` grew by UᵀU.
        """
        xp, n_rows = self.device.xp, H.shape[0]
        weight = float(n_rows if weights is None else xp.sum(weights))
        if weight == 0:
            return
        shares = (self.device.ones(n_rows) if weights is None else weights) / weight
        h_mean = cast(shares, H.dtype) @ H
        t_mean = shares @ cast(T, _FLOAT64)
        # Centring on a point between the old mean and these rows' makes the product include the
        # scatter between the two means, which would otherwise cost one more sweep over `hh`.
        pull = sqrt(self.weight / (self.weight + weight))
        H -= cast(h_mean + pull * (self.h_mean - h_mean), H.dtype)
        T = cast(cast(T, _FLOAT64) - (t_mean + pull * (self.t_mean - t_mean)), H.dtype)
        if weights is not None:
            roots = cast(xp.sqrt(weights), H.dtype)[:, None]
            H *= roots
            T *= roots
        self._add_products(H, T)
        self._add_means(weight, h_mean, t_mean)

    def merge(self, other: Self) -> None:
        if other.weight == 0:
            return
        root = sqrt(self.weight * other.weight / (self.weight + other.weight))
        self.hh += other.hh
        self.ht += other.ht
        self.tt += other.tt
        self._add_products(
            root * (other.h_mean - self.h_mean)[None, :],
            root * (other.t_mean - self.t_mean)[None, :],
        )
        self._add_means(other.weight, other.h_mean, other.t_mean)

    def remove(self, other: Self) -> None:
        """Subtract the moments of some rows, undoing `merge`. Some weight must remain."""
        total = self.weight
        self._add_means(-other.weight, other.h_mean, other.t_mean)
        root = np.sqrt(self.weight * other.weight / total)
        h_gap, t_gap = root * (other.h_mean - self.h_mean), root * (other.t_mean - self.t_mean)
        self.hh -= other.hh
        self.hh.add_product(h_gap[None], subtract=True)
        self.ht -= other.ht + np.outer(h_gap, t_gap)
        self.tt = np.maximum(self.tt - other.tt - t_gap**2, 0)

    def decay(self, factor: float) -> None:
        """Multiply the weight of every row accumulated so far by `factor`, in place."""
        self.weight *= factor
        self.hh *= factor
        self.ht *= factor
        self.tt *= factor

    def select_units(self, units: np.ndarray) -> Self:
        """Return the moments for only the columns `units` of H."""
        result = copy.copy(self)
        result.hh = Symmetric.from_dense(self.hh.dense()[np.ix_(units, units)])
        result.h_mean, result.ht = self.h_mean[units], self.ht[units]
        result.t_mean, result.tt = self.t_mean.copy(), self.tt.copy()
        return result

    def rescaled(self, scale: np.ndarray | float, shift: np.ndarray | float = 0) -> Self:
        """Return the moments of (H, T·scale + shift), sharing H's arrays with this object."""
        result = copy.copy(self)
        result.ht, result.tt = self.ht * scale, self.tt * scale * scale
        result.t_mean = self.t_mean * scale + shift
        return result

    def rearrange_targets(self, sources: np.ndarray) -> None:
        """Reorder T's columns in place: new column j is old `sources[j]`, or zeros for −1."""
        self.ht, self.tt, self.t_mean = (
            np.where(sources >= 0, values[..., sources], 0)
            for values in (self.ht, self.tt, self.t_mean)
        )

    def squared_errors(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        """Return each target's weighted sum of squared errors for H·coef + intercept."""
        bias = self.h_mean @ coef + intercept - self.t_mean
        about_means = self.tt + column_dots(coef, self.hh @ coef - 2 * self.ht)
        return np.maximum(about_means, 0) + self.weight * bias**2

    def uncentre(self) -> None:
        """Convert the centred products to raw ones in place, for a fit with no intercept."""
        root = sqrt(self.weight)
        self._add_products(root * self.h_mean[None, :], root * self.t_mean[None, :])
        self.h_mean[:] = 0
        self.t_mean[:] = 0

    def _add_products(self, H: Array, T: Array) -> None:
        self.hh.add_product(H)
        self.ht += (T.T @ H).T
        self.tt += self.device.xp.sum(cast(T * T, _FLOAT64), axis=0)

    def _add_means(self, weight: float, h_mean: Array, t_mean: Array) -> None:
        self.weight += weight
        self.h_mean += weight / self.weight * (h_mean - self.h_mean)
        self.t_mean += weight / self.weight * (t_mean - self.t_mean)


class ColumnStatistics(Portable):
    """Accumulates each column's weighted mean, variance, minimum and maximum."""

    def __init__(self, n_columns: int, device: Device = HOST) -> None:
        self.device, self.weight = device, 0.0
        self.mean = device.zeros(n_columns)
        self.scatter = device.zeros(n_columns)
        self.minimum, self.maximum = self.mean + np.inf, self.mean - np.inf

    @property
    def variance(self) -> np.ndarray:
        # Rounding leaves a constant column with a sum of squares that is tiny, but not zero.
        return np.where(self.maximum > self.minimum, self.scatter / self.weight, 0)

    def add(self, X: Array, weights: Array | None = None) -> None:
        """Accumulate the rows of X. Any weights must be positive."""
        xp, (n_rows, width) = self.device.xp, X.shape
        w = self.device.ones(n_rows) if weights is None else weights
        Z = temporary("input", (n_rows, width), _FLOAT64, self.device)
        if self.device != HOST:  # NumPy converts as it copies, and scans narrow types faster
            X = cast(X, _FLOAT64)
        Z[...] = X
        rows = copy.copy(self)
        rows.minimum = xp.min(X, axis=0)
        rows.maximum = xp.max(X, axis=0)
        rows.weight = float(n_rows if weights is None else xp.sum(weights))
        rows.mean = w @ Z / rows.weight
        Z -= rows.mean
        rows.scatter = w @ overwrite(Z, "square")
        self.merge(rows)

    def merge(self, other: Self) -> None:
        if other.weight == 0:
            return
        share = other.weight / (self.weight + other.weight)
        gap = other.mean - self.mean
        self.scatter += other.scatter + self.weight * share * gap * gap
        self.mean += share * gap
        self.weight += other.weight
        overwrite(self.minimum, "minimum", self.minimum, other.minimum)
        overwrite(self.maximum, "maximum", self.maximum, other.maximum)
