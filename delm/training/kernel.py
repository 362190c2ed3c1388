"""A Numba kernel that takes many minibatch steps on a ReLU network in one call.

The call releases the GIL and allocates nothing. Every sum has a fixed order, so the result is
bit-identical for any SIMD width and any number of threads. `fused.py` checks the shapes, which this
code trusts. The results must match the array code in `Perceptron` and `Annealed`.

A step has two phases, whose tasks any thread may take. First each piece of the batch goes forward
and backward through the network. Then each layer sums its gradient, and updates its parameters.

Each matrix is padded to a whole number of SIMD vectors, and no result depends on the padding. A
layer's parameters are one matrix: a row for each input, a row of biases, and then any *rises*, the
coefficients of a `Lookup` layer's piecewise-linear functions. A layer's input has a column of ones
for the biases.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from delm.maths.compiled import adam_sweep, exact, inlined, inner
from delm.maths.counters import add_to, wait_for
from delm.maths.vectors import LANES, entry, filled, gated, load, multiply_add, store, view
from delm.training.compiled_losses import loss_and_errors
from delm.training.optimisers import MIN_SHRINK_FACTOR, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS


class Network(NamedTuple):
    """A network's architecture and loss, as plain arrays that compiled code can read.

    Attributes
    ----------
    widths
        The number of inputs (excluding bin positions), then the number of units in each layer.
    edges
        The offset of each layer's matrix in the flat parameters, and the end of the last.
    starts, centres, height
        The piecewise-linear basis of a first `Lookup` layer. Without one, `starts` is [0].
    dropout
        The dropout mask of the first layer's units. It has no rows if there is no dropout.
    loss, loss_settings
        The loss function's code and parameters, from `compiled_form`.
    """

    widths: ndarray
    edges: ndarray
    starts: ndarray
    centres: ndarray
    height: np.float32
    dropout: ndarray
    loss: int
    loss_settings: ndarray


class Schedule(NamedTuple):
    """The precomputed settings of the `Annealed` optimiser for each step of the compiled kernel.

    Attributes
    ----------
    adam
        For each step, Adam's constants: for a full update, and for only decay and moment updates.
    muon
        For each step and layer, the step size of the Muon optimiser, or 0 where Adam is used.
    fading, pulls
        For each step, the group-lasso strength, and the update rate of the parameters' average.
    variances, binned
        The variance of each input column, and the indices of the columns that are also binned.
    bounds
        The lower and upper bound of each parameter. It has no columns if there are no bounds.
    """

    penalty: float
    adam: ndarray
    muon: ndarray
    fading: ndarray
    pulls: ndarray
    variances: ndarray
    binned: ndarray
    bounds: ndarray


class Shared(NamedTuple):
    """The preallocated buffers that all threads use, at every training step.

    Attributes
    ----------
    outputs, errors
        The input and each layer's output; and the gradient of the loss by each of them.
    places, fractions
        Each row's indices and interpolation weights in the piecewise-linear lookup table.
    n_started, n_finished
        Counters of the tasks.
    """

    gradient: ndarray
    outputs: ndarray
    errors: ndarray
    places: ndarray
    fractions: ndarray
    n_started: ndarray
    n_finished: ndarray


class Workspace(NamedTuple):
    """One thread's own buffers: the lookup table, four matrices, and a size for each input."""

    table: ndarray
    matrices: ndarray
    sizes: ndarray


@exact
def take_steps(
    network: Network,
    schedule: Schedule,
    shared: Shared,
    work: Workspace,
    state: ndarray,
    X: ndarray,
    T: ndarray,
    shares: ndarray,
    noise: ndarray,
    noise_offsets: ndarray,
    losses: ndarray,
    n_pieces: int,
) -> None:
    """Take one optimiser step per minibatch, updating `state` and writing each row's loss.

    Several threads may make this call at once, each with its own `work`.
    """
    n_layers, batch_rows = len(network.widths) - 1, len(shared.places)
    n_tasks = n_pieces + n_layers
    while True:
        step, task = divmod(add_to(shared.n_started, 1), n_tasks)
        first = step * batch_rows
        n_rows = min(batch_rows, len(X) - first)
        if n_rows <= 0:
            return
        if task < n_pieces:
            wait_for(shared.n_finished, step * n_tasks)
            rows = slice(n_rows * task // n_pieces, n_rows * (task + 1) // n_pieces)
            H, D = shared.outputs[:, rows], shared.errors[:, rows]
            places, fractions = shared.places[rows], shared.fractions[rows]
            inputs, dropout = X[first:][rows], network.dropout[rows]
            _read_inputs(inputs, noise[noise_offsets[step] :][rows], network.widths[0], H[0])
            _locate(inputs, network.widths[0], network.starts, places, fractions)
            _forward(network, state[0], work, H, places, fractions, dropout)
            given = T[first:][rows], shares[first:][rows], losses[first:][rows]
            loss_and_errors(network.loss, network.loss_settings, H[-1], D[-1], *given)
            _backward(network, state[0], work, H, D, dropout)
        else:
            wait_for(shared.n_finished, step * n_tasks + n_pieces)
            _sum_gradient(network, shared, work, n_rows, task - n_pieces)
            _update(network, schedule, shared.gradient, work, state, step, task - n_pieces)
        add_to(shared.n_finished, 1)


@inlined
def _forward(
    network: Network,
    parameters: ndarray,
    work: Workspace,
    H: ndarray,
    places: ndarray,
    fractions: ndarray,
    dropout: ndarray,
) -> None:
    """Run the forward pass, filling H[1:] with each layer's output from the input H[0]."""
    widths = network.widths
    for depth in range(len(widths) - 1):
        n_inputs, W = widths[depth], view(parameters, _place(network.edges, widths, depth))
        _multiply(H[depth, :, : n_inputs + 1], W, H[depth + 1])
        if depth == 0:
            _add_lookups(W[n_inputs + 1 :], network, work.table, places, fractions, H[1])
            _drop_out(H[1], dropout)
        if depth < len(widths) - 2:
            _relu(H[depth + 1], widths[depth + 1])


@inlined
def _backward(
    network: Network, parameters: ndarray, work: Workspace, H: ndarray, D: ndarray, dropout: ndarray
) -> None:
    """Backpropagate the last layer's errors D[-1] to those of every hidden layer."""
    widths = network.widths
    for depth in range(len(widths) - 2, 0, -1):
        n_inputs, n_units = widths[depth], widths[depth + 1]
        W = view(parameters, _place(network.edges, widths, depth))
        transposed = view(work.matrices[0], (0, n_units, _padded(n_inputs)))
        _copy(W[:n_inputs, :n_units].T, transposed)
        _multiply(D[depth + 1, :, :n_units], transposed, D[depth])
        _relu_backward(D[depth], H[depth], n_inputs)
    _drop_out(D[1], dropout)


@inlined
def _sum_gradient(
    network: Network, shared: Shared, work: Workspace, n_rows: int, depth: int
) -> None:
    """Write one layer's gradient, summed over the batch, to its place in `shared.gradient`."""
    n_inputs, errors = network.widths[depth], shared.errors[depth + 1, :n_rows]
    G = view(shared.gradient, _place(network.edges, network.widths, depth))
    _multiply(shared.outputs[depth, :n_rows, : n_inputs + 1].T, errors[:, : G.shape[1]], G)
    if depth == 0:
        _rise_gradient(errors, network, work.table, shared.places, shared.fractions, G[n_inputs:])


@inlined
def _update(
    network: Network,
    schedule: Schedule,
    gradient: ndarray,
    work: Workspace,
    state: ndarray,
    step: int,
    depth: int,
) -> None:
    """Apply one optimiser step to a layer, and update the average of its parameters."""
    widths, parameters = network.widths, state[0]
    start, _, width = whole = _place(network.edges, widths, depth)
    W, stop = view(parameters, whole), network.edges[depth + 1]
    if schedule.penalty:
        _scale_and_add(view(gradient, whole), 1.0, W, schedule.penalty)
    size = schedule.muon[step, depth]
    n_orthogonal = widths[depth] if size else 0
    middle = start + n_orthogonal * width
    _adam(state, gradient, start, middle, schedule.adam[step, 1])
    _adam(state, gradient, middle, stop, schedule.adam[step, 0])
    if size:
        momentum = view(state[1], whole)[:n_orthogonal, : widths[depth + 1]]
        _muon(W[:n_orthogonal], momentum, size, work.matrices)
    _clip(parameters[start:stop], schedule.bounds[0, start:stop], schedule.bounds[1, start:stop])
    if depth == 0 and schedule.fading[step]:
        _column_sizes(W, widths[1], network.starts, network.height, schedule, work)
        _shrink_columns(W, network.starts, schedule.binned, work.sizes, schedule.fading[step])
    pull = schedule.pulls[step]
    if pull:
        _scale_and_add(view(state[3], whole), 1 - pull, W, pull)


@inner
def _padded(width: int) -> int:
    return (width + LANES - 1) // LANES * LANES


@inner
def _place(edges: ndarray, widths: ndarray, depth: int) -> tuple[int, int, int]:
    """Return the offset, rows and padded width of a layer's matrix in the flat parameters."""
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
    """Compute the matrix product A @ B into `out`, which may have spare rows.

    A may be any view, such as a transpose. Each inner loop sums a block of the result in registers:
    six rows, each one SIMD vector wide. If fewer than six rows are left, the last is repeated.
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
def _relu(Z: ndarray, n_units: int) -> None:
    for i in range(len(Z)):
        for u in range(0, n_units, LANES):
            z = load(Z, i, u)
            store(Z, i, u, gated(z, z))
        Z[i, n_units] = 1


@inner
def _relu_backward(errors: ndarray, outputs: ndarray, n_units: int) -> None:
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
    """Split each bin position in X into a lookup table index and an interpolation fraction."""
    for i in range(len(X)):
        for j in range(len(starts) - 1):
            position, highest = X[i, first + j], np.float32(starts[j + 1] - starts[j] - 2)
            whole = np.int32(min(position, highest) if position > 0 else 0)  # even for NaN
            places[i, j], fractions[i, j] = starts[j] + whole, position - np.float32(whole)


@inner
def _add_lookups(
    rises: ndarray,
    network: Network,
    table: ndarray,
    places: ndarray,
    fractions: ndarray,
    Z: ndarray,
) -> None:
    """Add each numeric column's learned piecewise-linear function to the first layer's sums Z.

    `rises` holds each function's increase over each bin. Their running totals form a table, which
    is built for a few units at a time so that it stays in cache.
    """
    starts, centres, height = network.starts, network.centres, network.height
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
def _rise_gradient(
    errors: ndarray,
    network: Network,
    table: ndarray,
    places: ndarray,
    fractions: ndarray,
    G: ndarray,
) -> None:
    """Write the gradient of the piecewise-linear coefficients to G[1:]. G[0] is the biases'."""
    starts, centres, height = network.starts, network.centres, network.height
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
            above = filled(0)  # a coefficient contributes to every later row of the table
            for k in range(starts[j + 1] - 1, starts[j] - 1, -1):
                store(G, 1 + k, u, height * (above - centres[k] * load(G, 0, u)))
                above = above + load(table, k, 0)


@inlined
def _adam(state: ndarray, gradient: ndarray, start: int, stop: int, constants: ndarray) -> None:
    x, mean, square = state[0, start:stop], state[1, start:stop], state[2, start:stop]
    adam_sweep(x, mean, square, gradient[start:stop], constants)


@inner
def _clip(values: ndarray, lowest: ndarray, highest: ndarray) -> None:
    for i in range(len(lowest)):
        values[i] = min(max(values[i], lowest[i]), highest[i])


@inner
def _muon(W: ndarray, momentum: ndarray, size: float, matrices: ndarray) -> None:
    """Take a Muon step: subtract from W its momentum, orthogonalised by Newton-Schulz steps."""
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
        if iteration == 0:  # scale Y to a Frobenius norm of 1
            trace = 0.0
            for i in range(n):
                trace += gram[i, i]
            scale = 1 / (np.sqrt(trace) + 1e-12)
        _scale_and_add(gram, scale * scale, gram, 0.0)
        _multiply(gram[:, :n], gram, P)
        _scale_and_add(P, scale * quintic, gram, scale * cubic)
        for i in range(n):
            P[i, i] += scale * linear
        _multiply(Y[:, :n], P, moved)
        Y, moved = moved, Y
    if is_wide:
        tall, Y = Y[:, :n], view(matrices[(NEWTON_SCHULZ_STEPS + 1) % 2], (0, n, _padded(m)))
        _copy(tall.T, Y)
    _scale_and_add(W, 1.0, Y, -size)


@inner
def _scale_and_add(A: ndarray, a: float, B: ndarray, b: float) -> None:
    """Overwrite A with a·A + b·B."""
    for i in range(len(A)):
        for j in range(0, A.shape[1], LANES):
            store(A, i, j, multiply_add(a, load(A, i, j), b * load(B, i, j)))


@inner
def _column_sizes(
    W: ndarray, n_units: int, starts: ndarray, height: float, schedule: Schedule, work: Workspace
) -> None:
    """Fill `work.sizes` with the standard deviation that each input adds to the first layer."""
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
def _shrink_columns(
    W: ndarray, starts: ndarray, binned: ndarray, sizes: ndarray, strength: float
) -> None:
    """Shrink each input's first-layer weights, the more so the smaller its entry in `sizes`."""
    n_plain, mean = len(sizes), 0.0
    for j in range(n_plain):
        mean += sizes[j] / n_plain
    for j in range(n_plain):
        sizes[j] = max(np.exp(-strength * mean / sizes[j]), MIN_SHRINK_FACTOR)
        _scale_and_add(W[j : j + 1], sizes[j], W[j : j + 1], 0.0)
    for j in range(len(binned)):
        rises = W[n_plain + 1 + starts[j] : n_plain + 1 + starts[j + 1]]
        _scale_and_add(rises, sizes[binned[j]], rises, 0.0)
