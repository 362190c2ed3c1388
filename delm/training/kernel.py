"""A run of minibatch steps on a network of rectifiers, in one compiled call.

The call holds no lock and allocates nothing. Every sum is taken in one fixed order, so the result
has the same bits whatever the width of the processor's vectors. `training/fused.py` checks the
shapes that this code trusts, and `Perceptron` and `Annealed` are the array code that it must equal.

Each matrix is padded to a whole number of vectors, and nothing that is kept depends on the padding.
A layer's parameters are one matrix: a row for each input, a row of biases, and then any rises of
its lookups. Its input has a column of ones for those biases.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from delm.maths.compiled import adam_sweep, exact, inlined, inner
from delm.maths.vectors import LANES, entry, filled, gated, load, multiply_add, store, view
from delm.training.compiled_losses import loss_and_errors
from delm.training.optimisers import LEAST_FACTOR, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS


class Network(NamedTuple):
    """The form of a network.

    Attributes
    ----------
    widths
        Of the plain inputs, and of each layer's output.
    edges
        Where each layer's matrix begins in the flat parameters, and where the last ends.
    starts, centres, height
        As in `Lookup`. Without lookups, `starts` is [0].
    dropout
        As in `Perceptron`. It may have no rows.
    loss, loss_settings
        As `loss_and_errors` takes them.
    """

    widths: ndarray
    edges: ndarray
    starts: ndarray
    centres: ndarray
    height: Any
    dropout: ndarray
    loss: int
    loss_settings: ndarray


class Schedule(NamedTuple):
    """What `Annealed` does at each step.

    Attributes
    ----------
    adam
        For each step, the constants of `adam_sweep`: as they are, and for the averages alone.
    muon
        For each step and layer, the size of Muon's step. It is 0 where Adam moves the weights.
    fading, pulls
        For each step, the strength of the column shrinkage, and the running average's pull.
    variances, binned
        As in `ColumnShrinkage`.
    bounds
        The lowest and the highest value of each parameter. It may have no columns.
    """

    penalty: float
    adam: ndarray
    muon: ndarray
    fading: ndarray
    pulls: ndarray
    variances: ndarray
    binned: ndarray
    bounds: ndarray


class Workspace(NamedTuple):
    """The buffers of a step.

    Attributes
    ----------
    outputs, errors
        The input and each layer's output; and the errors of two layers in turn.
    table, places, fractions
        The lookup table of one vector of units; and where in it each row's positions lie.
    matrices
        Four, for transposed weights and for Muon.
    """

    gradient: ndarray
    outputs: ndarray
    errors: ndarray
    table: ndarray
    places: ndarray
    fractions: ndarray
    matrices: ndarray
    sizes: ndarray


@exact
def take_steps(
    network: Network,
    schedule: Schedule,
    work: Workspace,
    state: ndarray,
    X: ndarray,
    T: ndarray,
    shares: ndarray,
    noise: ndarray,
    noise_offsets: ndarray,
    losses: ndarray,
) -> None:
    """Move `state` by a step for each batch of the rows, and fill in each one's loss."""
    n_plain, n_layers, batch_rows = network.widths[0], len(network.widths) - 1, len(work.places)
    for step in range(len(losses)):
        first = step * batch_rows
        n_rows = min(batch_rows, len(X) - first)
        H, D = work.outputs[:, :n_rows], work.errors[:, :n_rows]
        _read_inputs(X[first:], noise[noise_offsets[step] :], n_plain, H[0])
        _locate(X[first : first + n_rows], n_plain, network.starts, work.places, work.fractions)
        _forward(network, state[0], work, H)
        scores, errors = H[n_layers], D[n_layers % 2]
        losses[step] = loss_and_errors(
            network.loss, network.loss_settings, scores, T[first:], shares[first:], errors
        )
        _backward(network, state[0], work, H, D)
        _update(network, schedule, work, state, step)


@inlined
def _forward(network: Network, parameters: ndarray, work: Workspace, H: ndarray) -> None:
    """Fill H[1:] with each layer's output, from the input H[0]."""
    widths = network.widths
    for depth in range(len(widths) - 1):
        n_inputs, W = widths[depth], view(parameters, _place(network.edges, widths, depth))
        _multiply(H[depth, :, : n_inputs + 1], W, H[depth + 1])
        if depth == 0:
            _add_lookups(W[n_inputs + 1 :], network, work, H[1])
            _drop_out(H[1], network.dropout)
        if depth < len(widths) - 2:
            _rectify(H[depth + 1], widths[depth + 1])


@inlined
def _backward(
    network: Network, parameters: ndarray, work: Workspace, H: ndarray, D: ndarray
) -> None:
    """Fill in the gradient, from the errors of the scores. Those of H[i] are in D[i % 2]."""
    widths = network.widths
    for depth in range(len(widths) - 2, -1, -1):
        n_inputs, n_units = widths[depth], widths[depth + 1]
        place = _place(network.edges, widths, depth)
        W, G, errors = view(parameters, place), view(work.gradient, place), D[(depth + 1) % 2]
        if depth == 0:
            _drop_out(errors, network.dropout)
        _multiply(H[depth, :, : n_inputs + 1].T, errors[:, : W.shape[1]], G)
        if depth == 0:
            _rise_gradient(errors, network, work, G[n_inputs:])
        else:
            transposed = view(work.matrices[0], (0, n_units, _padded(n_inputs)))
            _copy(W[:n_inputs, :n_units].T, transposed)
            _multiply(errors[:, :n_units], transposed, D[depth % 2])
            _through_rectifier(D[depth % 2], H[depth], n_inputs)


@inlined
def _update(
    network: Network, schedule: Schedule, work: Workspace, state: ndarray, step: int
) -> None:
    """Move the parameters against the gradient, and their running average after them."""
    widths, edges, parameters, gradient = network.widths, network.edges, state[0], work.gradient
    whole = 0, 1, len(parameters)
    if schedule.penalty:
        _combine(view(gradient, whole), 1.0, view(parameters, whole), schedule.penalty)
    for depth in range(len(widths) - 1):
        start, _, width = _place(edges, widths, depth)
        size = schedule.muon[step, depth]
        n_orthogonal = widths[depth] if size else 0
        middle = start + n_orthogonal * width
        _adam(state, gradient, start, middle, schedule.adam[step, 1])
        _adam(state, gradient, middle, edges[depth + 1], schedule.adam[step, 0])
        if size:
            place = start, n_orthogonal, width
            momentum = view(state[1], place)[:, : widths[depth + 1]]
            _muon(view(parameters, place), momentum, size, work.matrices)
    _project(parameters, schedule.bounds[0], schedule.bounds[1])
    if schedule.fading[step]:
        W = view(parameters, _place(edges, widths, 0))
        _column_sizes(W, widths[1], network.starts, network.height, schedule, work)
        _fade_columns(W, network.starts, schedule.binned, work.sizes, schedule.fading[step])
    pull = schedule.pulls[step]
    if pull:
        _combine(view(state[3], whole), 1 - pull, view(parameters, whole), pull)


@inner
def _padded(width: int) -> int:
    return (width + LANES - 1) // LANES * LANES


@inner
def _place(edges: ndarray, widths: ndarray, depth: int) -> tuple[int, int, int]:
    """Locate a layer's matrix in the parameters, or in anything that is laid out as they are."""
    width = _padded(widths[depth + 1])
    return edges[depth], (edges[depth + 1] - edges[depth]) // width, width


@inner
def _copy(source: ndarray, out: ndarray) -> None:
    for i in range(source.shape[0]):
        store(out, i, out.shape[1] - LANES, 0)  # old values in the padding could be subnormal
        for j in range(source.shape[1]):
            out[i, j] = entry(source, i, j)


@inner
def _multiply(A: ndarray, B: ndarray, out: ndarray) -> None:
    """Fill the first rows and columns of `out` with A·B. A may be any view, such as a transpose.

    Six rows of one vector stay in registers. A short last block computes its last row again.
    """
    last = A.shape[0] - 1
    for j in range(0, B.shape[1], LANES):
        for i0 in range(0, A.shape[0], 6):
            i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
            i4, i5 = min(i0 + 4, last), min(i0 + 5, last)
            s0 = s1 = s2 = s3 = s4 = s5 = filled(0)
            for k in range(A.shape[1]):
                b = load(B, k, j)
                s0 = multiply_add(entry(A, i0, k), b, s0)
                s1 = multiply_add(entry(A, i1, k), b, s1)
                s2 = multiply_add(entry(A, i2, k), b, s2)
                s3 = multiply_add(entry(A, i3, k), b, s3)
                s4 = multiply_add(entry(A, i4, k), b, s4)
                s5 = multiply_add(entry(A, i5, k), b, s5)
            store(out, i0, j, s0)
            store(out, i1, j, s1)
            store(out, i2, j, s2)
            store(out, i3, j, s3)
            store(out, i4, j, s4)
            store(out, i5, j, s5)


@inner
def _read_inputs(X: ndarray, noise: ndarray, n_plain: int, out: ndarray) -> None:
    for i in range(len(out)):
        for j in range(n_plain):
            out[i, j] = X[i, j] + noise[i, j] if len(noise) else X[i, j]
        out[i, n_plain] = 1


@inner
def _rectify(Z: ndarray, n_units: int) -> None:
    for i in range(len(Z)):
        for u in range(0, n_units, LANES):
            z = load(Z, i, u)
            store(Z, i, u, gated(z, z))
        Z[i, n_units] = 1


@inner
def _through_rectifier(errors: ndarray, outputs: ndarray, n_units: int) -> None:
    for i in range(len(errors)):
        for u in range(0, n_units, LANES):
            store(errors, i, u, gated(load(errors, i, u), load(outputs, i, u)))


@inner
def _drop_out(values: ndarray, factors: ndarray) -> None:
    for i in range(min(len(values), len(factors))):
        for u in range(0, factors.shape[1], LANES):
            store(values, i, u, load(values, i, u) * load(factors, i, u))


@inner
def _locate(X: ndarray, first: int, starts: ndarray, places: ndarray, fractions: ndarray) -> None:
    """Split each position into the table's row below it, and its distance from that row."""
    for i in range(len(X)):
        for j in range(len(starts) - 1):
            position, highest = X[i, first + j], np.float32(starts[j + 1] - starts[j] - 2)
            whole = np.int32(min(position, highest) if position > 0 else 0)  # even for NaN
            places[i, j], fractions[i, j] = starts[j] + whole, position - np.float32(whole)


@inner
def _add_lookups(rises: ndarray, network: Network, work: Workspace, Z: ndarray) -> None:
    """Add to Z what the lookups give. The table is made for a vector of units, to stay in cache."""
    starts, centres, height = network.starts, network.centres, network.height
    table, places, fractions = work.table, work.places, work.fractions
    for u in range(0, rises.shape[1] if len(rises) else 0, LANES):
        centring = filled(0)
        for j in range(len(starts) - 1):
            total = filled(0)
            for k in range(starts[j], starts[j + 1]):
                store(table, k, 0, total)
                rise = height * load(rises, k, u)
                total, centring = total + rise, centring + centres[k] * rise
        for i in range(len(Z)):
            z = load(Z, i, u) - centring
            for j in range(places.shape[1]):
                low, high = load(table, places[i, j], 0), load(table, places[i, j] + 1, 0)
                z = z + multiply_add(fractions[i, j], high - low, low)
            store(Z, i, u, z)


@inner
def _rise_gradient(errors: ndarray, network: Network, work: Workspace, G: ndarray) -> None:
    """Fill the rows of G after its first, which is the gradient in the biases."""
    starts, centres, height = network.starts, network.centres, network.height
    table, places, fractions = work.table, work.places, work.fractions
    for u in range(0, G.shape[1] if len(G) > 1 else 0, LANES):
        for k in range(len(table)):
            store(table, k, 0, 0)
        for i in range(len(errors)):
            error = load(errors, i, u)
            for j in range(places.shape[1]):
                k, upper = places[i, j], fractions[i, j] * error
                store(table, k, 0, load(table, k, 0) + (error - upper))
                store(table, k + 1, 0, load(table, k + 1, 0) + upper)
        for j in range(len(starts) - 1):
            above = filled(0)  # a rise lifts all the table's rows above it
            for k in range(starts[j + 1] - 1, starts[j] - 1, -1):
                store(G, 1 + k, u, height * (above - centres[k] * load(G, 0, u)))
                above = above + load(table, k, 0)


@inlined
def _adam(state: ndarray, gradient: ndarray, start: int, stop: int, constants: ndarray) -> None:
    x, mean, square = state[0, start:stop], state[1, start:stop], state[2, start:stop]
    adam_sweep(x, mean, square, gradient[start:stop], constants)


@inner
def _project(values: ndarray, lowest: ndarray, highest: ndarray) -> None:
    for i in range(len(lowest)):
        values[i] = min(max(values[i], lowest[i]), highest[i])


@inner
def _muon(W: ndarray, momentum: ndarray, size: float, matrices: ndarray) -> None:
    """Move W against its momentum, whose singular values Newton-Schulz steps bring near to 1."""
    is_wide = momentum.shape[1] > momentum.shape[0]
    tall = momentum.T if is_wide else momentum
    m, n = tall.shape
    Y, moved = view(matrices[0], (0, m, _padded(n))), view(matrices[1], (0, m, _padded(n)))
    gram, P = view(matrices[2], (0, n, _padded(n))), view(matrices[3], (0, n, _padded(n)))
    _copy(tall, Y)
    linear, cubic, quintic = NEWTON_SCHULZ
    for iteration in range(NEWTON_SCHULZ_STEPS):
        _multiply(Y[:, :n].T, Y, gram)
        scale = 1.0
        if iteration == 0:  # Y is to begin with a norm of 1
            trace = 0.0
            for i in range(n):
                trace += gram[i, i]
            scale = 1 / (np.sqrt(trace) + 1e-12)
        _combine(gram, scale * scale, gram, 0.0)
        _multiply(gram[:, :n], gram, P)
        _combine(P, scale * quintic, gram, scale * cubic)
        for i in range(n):
            P[i, i] += scale * linear
        _multiply(Y[:, :n], P, moved)
        Y, moved = moved, Y
    if is_wide:
        tall, Y = Y[:, :n], view(matrices[(NEWTON_SCHULZ_STEPS + 1) % 2], (0, n, _padded(m)))
        _copy(tall.T, Y)
    _combine(W, 1.0, Y, -size)


@inner
def _combine(A: ndarray, a: float, B: ndarray, b: float) -> None:
    """Overwrite A with a·A + b·B."""
    for i in range(len(A)):
        for j in range(0, A.shape[1], LANES):
            store(A, i, j, multiply_add(a, load(A, i, j), b * load(B, i, j)))


@inner
def _column_sizes(
    W: ndarray, n_units: int, starts: ndarray, height: float, schedule: Schedule, work: Workspace
) -> None:
    """Find the spread that each column causes in the first layer, summed over its units."""
    sizes, variances, n_plain = work.sizes, work.table, len(work.sizes)
    for j in range(n_plain):
        sizes[j] = 0
        for u in range(n_units):
            sizes[j] += schedule.variances[j] * entry(W, j, u) * entry(W, j, u)
    for j in range(len(starts) - 1):
        share = 1 / (starts[j + 1] - starts[j])
        for u in range(0, W.shape[1], LANES):
            value = mean = square = filled(0)
            for k in range(starts[j], starts[j + 1]):
                mean, square = mean + share * value, square + share * value * value
                value = value + height * load(W, n_plain + 1 + k, u)
            store(variances, 0, 0, square - mean * mean)
            for lane in range(min(LANES, n_units - u)):
                sizes[schedule.binned[j]] += entry(variances, 0, lane)
    for j in range(n_plain):
        sizes[j] = np.sqrt(max(sizes[j], 1e-12))


@inner
def _fade_columns(
    W: ndarray, starts: ndarray, binned: ndarray, sizes: ndarray, strength: float
) -> None:
    """Shrink each column's weights and rises, the more the smaller its size is."""
    n_plain, mean = len(sizes), 0.0
    for j in range(n_plain):
        mean += sizes[j] / n_plain
    for j in range(n_plain):
        sizes[j] = max(np.exp(-strength * mean / sizes[j]), LEAST_FACTOR)
        _combine(W[j : j + 1], sizes[j], W[j : j + 1], 0.0)
    for j in range(len(binned)):
        rises = W[n_plain + 1 + starts[j] : n_plain + 1 + starts[j + 1]]
        _combine(rises, sizes[binned[j]], rises, 0.0)
