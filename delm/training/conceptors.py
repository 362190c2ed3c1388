"""From each class's moments to the evidence for it."""

from dataclasses import replace

import numpy as np

from delm.engine.dataset import Block, Dataset
from delm.engine.passes import Engine
from delm.engine.plan import require_memory
from delm.layers import Evidence
from delm.maths.conceptors import best_aperture
from delm.maths.moments import Moments
from delm.training.reductions import ByKey, PerKey, Scatter

_SIGNS = {"positive": [-1], "negative": [1], "combined": [-1, 1], "refined": [-1, 1]}


def correlation(moments: Moments) -> np.ndarray:
    """E[zzᵀ]."""
    R = moments.hh.dense() / moments.weight + np.outer(moments.h_mean, moments.h_mean)
    if not np.isfinite(R).all():
        raise OverflowError("The rows are too large to square. Rescale X.")
    return R


def class_moments(engine: Engine, rows: Dataset, n_classes: int) -> PerKey:
    """One pass, over rows whose y is their class's code."""
    what = f"{n_classes:,} conceptors of size {rows.width:,}"
    require_memory(72 * n_classes * rows.width**2, engine.driver.memory, what, "Use fewer units.")
    return engine.reduce(
        rows.then(_by_class), ByKey(Scatter(rows.width), n_classes), "Correlations"
    )


def _by_class(block: Block) -> Block:
    return replace(block, keys=block.y)


def evidence_layer(
    classes: list[Moments], evidence: str, aperture: float | str
) -> tuple[Evidence, list[float]]:
    """Also gives the apertures of the positive and the negative evidence."""
    own, counts = np.array(list(map(correlation, classes))), np.array([m.weight for m in classes])
    others = (own.sum(axis=0) - own) / max(1, len(own) - 1)
    kinds = {-1: (own, counts), 1: (others, counts.sum() - counts)}
    roots, gains, apertures = {}, {}, []
    for sign, (matrices, n_rows) in kinds.items():
        values, vectors = np.linalg.eigh(matrices)
        values = values.clip(min=0)
        apertures.append(
            float(np.mean(list(map(best_aperture, values))) if aperture == "auto" else aperture)
        )
        gains[sign] = (evidence == "refined") / (n_rows + 1)
        shrunk = values * (1 - gains[sign][:, None])
        roots[sign] = vectors / np.sqrt(shrunk + apertures[-1] ** -2)[:, None]
    signs = _SIGNS[evidence]
    layer = Evidence(
        np.array([roots[s] for s in signs]),
        np.array([gains[s] for s in signs]),
        np.array(signs, float),
    )
    return layer, apertures
