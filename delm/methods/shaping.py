"""Random weights that are masked to image regions, or made from differences of rows.

The method is that of McDonnell and others (2015).
"""

import numpy as np

from delm.data.dataset import Block
from delm.maths.images import Layout

SHAPED_WEIGHTS = ("masked", "differences", "masked-differences")
# The range of a mask's height and width, as shares of the image's.
_SIDES = (0.12, 0.65)
_ATTEMPTS = 20


def rectangles(rng: np.random.Generator, layout: Layout, count: int) -> np.ndarray:
    """Draw `count` image masks as columns, each a random rectangle through all the channels."""
    inside = []
    for length in (layout.height, layout.width):
        sides = np.minimum(np.maximum(np.rint(rng.uniform(*_SIDES, count) * length), 2), length)
        offsets = np.arange(length) - rng.integers(length - sides + 1)[:, None]
        inside.append((offsets >= 0) & (offsets < sides[:, None]))
    masks = inside[0][:, :, None, None] & inside[1][:, None, :, None]
    return layout.rows(masks.repeat(layout.channels, axis=3)).T


def _pairs(rng: np.random.Generator, sample: Block, count: int) -> np.ndarray:
    """Draw `count` pairs of row indices, from different classes if the sample has several."""
    if sample.y is None or sample.y.ndim != 1 or not np.ptp(sample.y):
        return rng.integers(len(sample), size=(2, count))
    order = np.argsort(sample.y, kind="stable")
    first = rng.integers(len(sample), size=count)
    start, stop = (np.searchsorted(sample.y[order], sample.y[first], s) for s in ("left", "right"))
    return np.array([first, order[rng.integers(stop, start + len(sample)) % len(sample)]])


def shaped_directions(
    rng: np.random.Generator, kind: str, sample: Block, layout: Layout | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw masked, row-difference or masked-difference weights (as columns), and their biases.

    A unit made from the difference of two rows is zero midway between them. Masked weights sum to
    zero instead, so they respond to a pattern whatever its brightness. A unit that is constant over
    the sample, such as one on a blank border, is drawn again.
    """
    X = sample.X
    weights = np.zeros((X.shape[1], count), X.dtype)
    bias = np.zeros(count, X.dtype)
    varies = np.ptp(X, axis=0) > 0
    for _ in range(_ATTEMPTS):
        todo = np.flatnonzero(np.abs(weights).T @ varies == 0)
        if not todo.size:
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
