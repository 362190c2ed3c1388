"""The matrix T that stands for the user's labels or targets while training."""

from dataclasses import dataclass, replace

import numpy as np

from delm.engine.dataset import Block
from delm.layers import Readout

# Multipliers for one-hot scores before a softmax. The best for ridge is usually near 10.
_SHARPNESS = 2 ** np.arange(0, 5.1, 0.25)


@dataclass(frozen=True, eq=False)
class ClassTargets:
    """One-hot rows. As a step, it turns labels into codes, which are cheap to cache."""

    classes: np.ndarray
    row_bytes = 4
    n_losses = len(_SHARPNESS)

    @property
    def width(self) -> int:
        return len(self.classes)

    def __call__(self, block: Block) -> Block:
        codes = class_codes(self.classes, block.y)
        return replace(block, y=codes).where(codes >= 0)  # only y_val can hold other labels

    def matrix(self, codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return np.equal.outer(codes, np.arange(self.width)).astype(dtype)

    def losses(self, scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """The log loss of (n_rows, k, width) scores at each sharpness. Its best mean is the loss.

        This follows accuracy. Squared error does not: it also punishes rows that are safely right.
        """
        scores = scores - scores.max(axis=2, keepdims=True)
        own = scores[np.arange(len(codes)), :, codes]
        return np.stack(
            [np.log(np.exp(s * scores).sum(axis=2)) - s * own for s in _SHARPNESS], axis=2
        )

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        """The scores of scikit-learn's RidgeClassifier: ±1 targets, one column for two classes."""
        columns = slice(1, None) if self.width == 2 else slice(None)
        return Readout(
            np.ascontiguousarray(2 * coef[:, columns], dtype), 2 * intercept[columns] - 1
        )


@dataclass(frozen=True, eq=False)
class RealTargets:
    """Standardised columns, so that no target outweighs another by its units."""

    mean: np.ndarray
    scale: np.ndarray
    n_losses = 1

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def row_bytes(self) -> int:
        return 8 * self.width

    def __call__(self, block: Block) -> Block:
        return replace(block, y=(block.y - self.mean) / self.scale)

    def matrix(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return values.astype(dtype, copy=False)

    def losses(self, scores: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The squared error of (n_rows, k, width) scores."""
        return np.square(scores - values[:, None]).mean(axis=2, keepdims=True)

    def readout(self, coef: np.ndarray, intercept: np.ndarray, dtype: np.dtype) -> Readout:
        if np.abs(np.log10(self.scale)).max() > 20:  # float32 would overflow or underflow
            dtype = self.scale.dtype
        return Readout(
            np.ascontiguousarray(coef * self.scale, dtype), intercept * self.scale + self.mean
        )


Targets = ClassTargets | RealTargets


def distinct_labels(labels: np.ndarray) -> np.ndarray:
    try:
        return np.unique(labels)
    except TypeError:
        types = sorted({type(label).__name__ for label in labels})
        raise ValueError(
            f"Unknown label type: y mixes {' and '.join(types)}. Convert it to one type."
        ) from None


def class_codes(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each label's index in `classes`, or −1."""
    distinct = distinct_labels(labels)
    if _family(classes) != _family(distinct):
        raise ValueError(
            f"y holds labels such as {distinct[:1].tolist()[0]!r}, but the model's classes are "
            f"such as {classes[:1].tolist()[0]!r}. Convert y to their type."
        )
    codes = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
    return np.where(classes[codes] == labels, codes, -1).astype(np.int32)


def _family(labels: np.ndarray) -> tuple[bool, bool]:
    return isinstance(labels[0], str), isinstance(labels[0], bytes)
