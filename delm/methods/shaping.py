"""Input weights shaped by the image and the labels (McDonnell and others, 2015)."""

import numpy as np

from delm.data.dataset import Block
from delm.maths.images import Layout

SHAPED_WEIGHTS = ("masked", "differences", "masked-differences")
# A mask's sides, as shares of the image's.
_SIDES = (0.12, 0.65)
_ATTEMPTS = 20


def rectangles(rng: np.random.Generator, layout: Layout, count: int) -> np.ndarray:
    """Masks as columns, each a random rectangle through all the channels."""
    inside = []
    for length in (layout.height, layout.width):
        sides = np.minimum(np.maximum(np.rint(rng.uniform(*_SIDES, count) * length), 2), length)
        offsets = np.arange(length) - rng.integers(length - sides + 1)[:, None]
        inside.append((offsets >= 0) & (offsets < sides[:, None]))
    masks = inside[0][:, :, None, None] & inside[1][:, None, :, None]
    return layout.rows(masks.repeat(layout.channels, axis=3)).T


def _pairs(rng: np.random.Generator, sample: Block, count: int) -> np.ndarray:
    """Indices of rows: of different classes, if there are any."""
    if sample.y is None or sample.y.ndim != 1 or not np.ptp(sample.y):
        return rng.integers(len(sample), size=(2, count))
    order = np.argsort(sample.y, kind="stable")
    first = rng.integers(len(sample), size=count)
    start, stop = (np.searchsorted(sample.y[order], sample.y[first], s) for s in ("left", "right"))
    return np.array([first, order[rng.integers(stop, start + len(sample)) % len(sample)]])


def shaped_directions(
    rng: np.random.Generator, kind: str, sample: Block, layout: Layout | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Weights as columns, and biases. A difference of two rows puts its zero midway between them.

    Masked weights add up to zero instead, and so answer to a pattern whatever its brightness.
    A unit that no row of the sample moves, as one on a blank border, is drawn again.
    """
    X = sample.X
    weights = np.zeros((X.shape[1], count), X.dtype)
    bias = np.zeros(count, X.dtype)
    varies = np.ptp(X, axis=0) > 0
    for _ in range(_ATTEMPTS):
        if not (todo := np.flatnonzero(np.abs(weights).T @ varies == 0)).size:
            break
        if kind == "masked":
            drawn = rng.standard_normal((len(weights), len(todo)))
            middles = X.mean(axis=0)[:, None]
        else:
            first, second = (X[rows] for rows in _pairs(rng, sample, len(todo)))
            drawn, middles = (first - second).T, (first + second).T / 2
        if layout is not None:
            masks = rectangles(rng, layout, len(todo))
            drawn = (drawn - (drawn * masks).sum(axis=0) / masks.sum(axis=0)) * masks
        weights[:, todo] = drawn
        bias[todo] = -(drawn * middles).sum(axis=0) * (layout is None)
    return weights, bias
