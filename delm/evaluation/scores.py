"""From a readout's output to predictions."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from delm.data.dataset import Block
from delm.engine.passes import Reduction
from delm.engine.plan import Cost
from delm.fitting.labels import class_codes


def as_scores(outputs: np.ndarray, flat: bool) -> np.ndarray:
    return outputs[:, 0] if flat else outputs


def as_winners(outputs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return classes[winning_codes(outputs)]


def as_label_sets(outputs: np.ndarray) -> np.ndarray:
    return (outputs > 0).astype(np.int64)


def winning_codes(outputs: np.ndarray) -> np.ndarray:
    return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).astype(np.intp)


@dataclass(frozen=True)
class Confusions(Reduction[Counter[tuple[int, int]]]):
    """Counts each pair of an actual and a predicted class's code. Unknown labels are left out."""

    classes: np.ndarray

    def cost(self, width: int, itemsize: int) -> Cost:
        return Cost()

    def start(self) -> Counter[tuple[int, int]]:
        return Counter()

    def fold(self, state: Counter[tuple[int, int]], block: Block) -> None:
        actual = class_codes(self.classes, block.y)
        predicted = winning_codes(block.X)[actual >= 0]
        state.update(zip(actual[actual >= 0].tolist(), predicted.tolist(), strict=True))

    def merge(self, state: Counter[tuple[int, int]], other: Counter[tuple[int, int]]) -> None:
        state.update(other)


def mean_r2(errors: np.ndarray, variances: np.ndarray) -> float:
    return float(1 - np.divide(errors, variances, out=np.sign(errors), where=variances > 0).mean())


def as_top(outputs: np.ndarray, probabilities: Any, classes: np.ndarray, k: int) -> np.ndarray:
    """Give each row's k likeliest, as records of a "label" and its "probability"."""
    chances = probabilities(outputs)
    codes = np.argpartition(-chances, k - 1, axis=1)[:, :k]
    chances = np.take_along_axis(chances, codes, axis=1)
    order = np.lexsort((codes, -chances))
    top = np.empty(codes.shape, [("label", classes.dtype), ("probability", chances.dtype)])
    top["label"] = classes[np.take_along_axis(codes, order, axis=1)]
    top["probability"] = np.take_along_axis(chances, order, axis=1)
    return top


def field_of(outputs: np.ndarray, finish: Any, name: str) -> np.ndarray:
    return np.ascontiguousarray(finish(outputs)[name])
