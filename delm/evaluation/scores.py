"""Converting a readout's raw scores to predicted values, labels and confusion counts."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.labels import class_codes

# Converts a block of a network's outputs to what the user gets.
Finish = Callable[[np.ndarray], np.ndarray]


def as_scores(outputs: np.ndarray, flat: bool) -> np.ndarray:
    return outputs[:, 0] if flat else outputs


def as_labels(outputs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return classes[predicted_codes(outputs)]


def as_label_sets(outputs: np.ndarray) -> np.ndarray:
    return (outputs > 0).astype(np.int64)


def predicted_codes(outputs: np.ndarray) -> np.ndarray:
    """Return the index of each row's predicted class. One score column stands for two classes."""
    return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).astype(np.intp)


@dataclass(frozen=True)
class Confusions(Reduction[Counter[tuple[int, int]]]):
    """Counts each (actual, predicted) pair of class indices. Unknown labels are left out."""

    classes: np.ndarray

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost()

    def start(self) -> Counter[tuple[int, int]]:
        return Counter()

    def accumulate(self, state: Counter[tuple[int, int]], block: Block) -> None:
        actual = class_codes(self.classes, block.y)
        predicted = predicted_codes(block.X)[actual >= 0]
        state.update(zip(actual[actual >= 0].tolist(), predicted.tolist(), strict=True))

    def merge(self, state: Counter[tuple[int, int]], other: Counter[tuple[int, int]]) -> None:
        state.update(other)


def mean_r2(errors: np.ndarray, variances: np.ndarray) -> float:
    """Return R² averaged over the targets. A constant target scores 1 if exact, and otherwise 0."""
    return float(1 - np.divide(errors, variances, out=np.sign(errors), where=variances > 0).mean())


def as_top(outputs: np.ndarray, probabilities: Finish, classes: np.ndarray, k: int) -> np.ndarray:
    """Return each row's k likeliest classes, as a structured array of "label" and "probability"."""
    chances = probabilities(outputs)
    codes = np.argpartition(-chances, k - 1, axis=1)[:, :k]
    chances = np.take_along_axis(chances, codes, axis=1)
    order = np.lexsort((codes, -chances))
    top = np.empty(codes.shape, [("label", classes.dtype), ("probability", chances.dtype)])
    top["label"] = classes[np.take_along_axis(codes, order, axis=1)]
    top["probability"] = np.take_along_axis(chances, order, axis=1)
    return top


def field_of(outputs: np.ndarray, finish: Finish, name: str) -> np.ndarray:
    """Return one field of the structured array `finish(outputs)`."""
    return np.ascontiguousarray(finish(outputs)[name])
