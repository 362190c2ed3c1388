"""The Python entry to the compiled training kernel, which validates shapes and pads the arrays."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from delm.layers import Dense, Lookup
from delm.maths.devices import HOST, Array
from delm.maths.threads import CORES
from delm.training.optimisers import STEPS_PER_AVERAGE, Annealed, muon_size
from delm.training.perceptron import Perceptron

if TYPE_CHECKING:
    from delm.training.kernel import Network, Schedule, Shared, Workspace

_ALIGNMENT = 64  # bytes in a cache line
# A larger all-dense network spends nearly all its time in products, where threaded BLAS is faster.
_MAX_WEIGHTS = 2**16
# A thread with less arithmetic in each step would spend longer waiting than it saves.
_FLOPS_PER_THREAD = 2 * 10**6


def is_fusable(model: object, optimiser: object, state: Array) -> bool:
    """Return whether the compiled kernel, for float32 ReLU networks on a CPU, applies here."""
    if not (isinstance(model, Perceptron) and isinstance(optimiser, Annealed)):
        return False
    first, *upper = layers = model.layers
    is_dense = type(first) in (Dense, Lookup) and all(type(layer) is Dense for layer in upper)
    activations = [getattr(layer, "activation", None) for layer in layers]
    return (
        model.device == HOST
        and state.dtype == np.float32
        and model.feedback == "backprop"
        and is_dense
        and activations == ["relu"] * len(upper) + ["identity"]
        and len(upper) > 0
        and (isinstance(first, Lookup) or model.size <= _MAX_WEIGHTS)
    )


def fused_steps(
    model: Perceptron,
    optimiser: Annealed,
    state: np.ndarray,
    n_taken: int,
    rows: tuple[np.ndarray, np.ndarray, np.ndarray],
    batch_rows: int,
    noise: np.ndarray | None = None,
    noise_offsets: np.ndarray | None = None,
    n_threads: int = 1,
) -> list[float]:
    """Take one compiled optimiser step per minibatch, updating `state`. Return the batch losses.

    `rows` holds the inputs, targets and row weights. Step i adds to its inputs the rows of `noise`
    that start at `noise_offsets[i]`. Up to `n_threads` share the work, which changes no result.
    """
    from delm.training import kernel  # Numba is slow to import

    X, T, shares = (np.require(each, np.float32, ["C", "W"]) for each in rows)
    n_steps = -(-len(X) // batch_rows)
    if noise is None or noise_offsets is None:
        noise, noise_offsets = np.empty((0, X.shape[1]), np.float32), np.zeros(n_steps, np.int64)
    _check(model, optimiser, state, X, T, shares, batch_rows, noise, noise_offsets)
    network = _network(model)
    schedule = _schedule(model, optimiser, n_taken, n_steps, network.edges)
    padded, losses = _zeros(len(state), network.edges[-1]), np.zeros(n_steps * batch_rows)
    views = list(_views(model, network.edges, state, padded))
    for plain, padded_view in views:
        padded_view[...] = plain
    worthwhile = max(1, batch_rows * model.flops // _FLOPS_PER_THREAD)
    n_threads = min(n_threads, worthwhile, 2 * len(model.layers))  # a layer's update is one task
    shared, data = _shared(network, batch_rows), (X, T, shares, noise, noise_offsets, losses)

    def take_part(work: "Workspace") -> None:
        with CORES.watched():
            kernel.take_steps(network, schedule, shared, work, padded, *data, n_threads)

    with ThreadPoolExecutor(n_threads, "delm") as pool:
        helpers = [pool.submit(take_part, _workspace(network)) for _ in range(n_threads - 1)]
        take_part(_workspace(network))
        for helper in helpers:
            helper.result()
    for plain, padded_view in views:
        plain[...] = padded_view
    return list(losses.reshape(n_steps, -1).sum(axis=1).tolist())


def _check(
    model: Perceptron,
    optimiser: Annealed,
    state: np.ndarray,
    X: np.ndarray,
    T: np.ndarray,
    shares: np.ndarray,
    batch_rows: int,
    noise: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Raise `ValueError` for shapes that would make the kernel access memory out of bounds."""
    layers: Any = model.layers
    first, shrinkage, n_steps = layers[0], optimiser.shrinkage, -(-len(X) // batch_rows)
    n_plain, n_units = first.weights.shape
    rises = (sum(first.counts), n_units) if isinstance(first, Lookup) else None
    faults = {
        "the rows": (X.shape, T.shape, shares.shape)
        != ((len(X), first.shape[0]), (len(X), layers[-1].shape[1]), (len(X),)),
        "the layers": any(a.shape[1] != b.shape[0] for a, b in pairwise(layers))
        or any(each.bias.shape != each.shape[1:] or not each.shape[1] for each in layers),
        "the lookups": rises and (first.rises.shape, first.centres.shape) != (rises, rises[:1]),
        "the optimiser's state": state.shape != (optimiser.n_rows, model.size),
        "the bounds": optimiser.bounds is not None and optimiser.bounds.shape != (2, model.size),
        "the dropout": model.dropout is not None and model.dropout.shape != (batch_rows, n_units),
        "the noise": noise.shape[1] != X.shape[1]
        or offsets.shape != (n_steps,)
        or (len(noise) and not np.all((offsets >= 0) & (offsets + batch_rows <= len(noise)))),
        "the column shrinkage": shrinkage
        and (
            shrinkage.variances.shape != (n_plain,)
            or len(shrinkage.binned) != first.shape[0] - n_plain
            or not all(0 <= j < n_plain for j in shrinkage.binned)
        ),
    }
    if wrong := [name for name, is_wrong in faults.items() if is_wrong]:
        raise ValueError(
            f"The shapes of {' and '.join(wrong)} do not fit the network. If it was resumed from "
            "a checkpoint, that is damaged: delete it, and fit again."
        )


def _padded(width: int) -> int:
    from delm.maths.vectors import LANES

    return -(-width // LANES) * LANES


def _zeros(*shape: int) -> np.ndarray:
    """Return a float32 array of zeros that is aligned to a cache line."""
    raw = np.zeros(4 * prod(shape) + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start - _ALIGNMENT].view(np.float32).reshape(shape)


def _views(
    model: Perceptron, edges: np.ndarray, state: np.ndarray, padded: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each layer, matching views of its values in `state` and in the `padded` copy."""
    for layer, place, (start, stop) in zip(
        model.layers, model.places, pairwise(edges), strict=True
    ):
        n_units = layer.shape[1]
        padded_view = padded[:, start:stop].reshape(len(state), -1, _padded(n_units))[
            :, :, :n_units
        ]
        yield state[:, place].reshape(len(state), -1, n_units), padded_view


def _network(model: Perceptron) -> "Network":
    from delm.training import kernel
    from delm.training.compiled_losses import compiled_form

    first: Any = model.layers[0]
    widths = np.array([first.weights.shape[0], *(each.shape[1] for each in model.layers)], np.int64)
    sizes = [each.size // each.shape[1] * _padded(each.shape[1]) for each in model.layers]
    starts, centres, height = np.zeros(1, np.int64), np.empty(0, np.float32), 0.0
    if isinstance(first, Lookup):
        starts, centres, height = first.starts, np.array(first.centres, np.float32), first.height
    dropout = np.ones((0, _padded(widths[1])), np.float32)
    if model.dropout is not None:
        padding = (0, 0), (0, dropout.shape[1] - widths[1])
        dropout = np.pad(np.array(model.dropout, np.float32, order="C"), padding)
    edges = np.cumsum([0, *sizes], dtype=np.int64)
    loss = compiled_form(model.loss, widths[-1])
    return kernel.Network(widths, edges, starts, centres, np.float32(height), dropout, *loss)


def _schedule(
    model: Perceptron, optimiser: Annealed, n_taken: int, n_steps: int, edges: np.ndarray
) -> "Schedule":
    from delm.training import kernel

    steps = np.arange(n_taken + 1, n_taken + 1 + n_steps)
    rates, shrinkage = optimiser.rate_at(steps), optimiser.shrinkage
    adam = [optimiser.adam_constants(steps, is_moved) for is_moved in (True, False)]
    shapes = {place: shape for place, *shape in optimiser.matrices}
    muon = [muon_size(shapes[at.start]) if at.start in shapes else 0 for at in model.places]
    averages = steps % STEPS_PER_AVERAGE == 0
    bounds = _zeros(2, 0 if optimiser.bounds is None else edges[-1])
    if optimiser.bounds is not None:
        for plain, padded_view in _views(model, edges, optimiser.bounds, bounds):
            padded_view[...] = plain
    return kernel.Schedule(
        float(optimiser.penalty),
        np.array(np.stack(adam, axis=1), np.float32, order="C"),
        np.outer(rates, muon),
        averages * STEPS_PER_AVERAGE * rates * (shrinkage.strength if shrinkage else 0),
        averages * float(optimiser.pull),
        np.array(shrinkage.variances if shrinkage else (), np.float64),
        np.array(shrinkage.binned if shrinkage else (), np.int64),
        bounds,
    )


def _shared(network: "Network", batch_rows: int) -> "Shared":
    from delm.training import kernel

    widths, n_binned = network.widths.tolist(), len(network.starts) - 1
    # An odd number of SIMD vectors, so that a column's entries do not all map to one cache set.
    stride = _padded(max(widths) + 1) | _padded(1)
    return kernel.Shared(
        gradient=_zeros(network.edges[-1]),
        outputs=_zeros(len(widths), batch_rows, stride),
        errors=_zeros(len(widths), batch_rows, stride),
        places=np.zeros((batch_rows, n_binned), np.int32),
        fractions=np.zeros((batch_rows, n_binned), np.float32),
        n_started=np.zeros(1, np.int64),
        n_finished=np.zeros(1, np.int64),
    )


def _workspace(network: "Network") -> "Workspace":
    from delm.training import kernel

    largest = max(_padded(a) * _padded(b) for a, b in pairwise(network.widths.tolist()))
    table = _zeros(network.starts[-1] + 1, _padded(1))
    return kernel.Workspace(table, _zeros(4, largest), np.zeros(network.widths[0]))
