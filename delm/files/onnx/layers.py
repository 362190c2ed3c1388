"""Translating each kind of feed-forward layer into ONNX operators."""

from collections.abc import Callable
from functools import reduce, singledispatch
from math import prod
from operator import add
from typing import Any

import numpy as np

from delm import layers
from delm.files.onnx.graph import Tensor, asinh, hstack
from delm.layers.effects import LEAST_EXPOSURE
from delm.maths.images import EPSILON, Layout


def sigmoid(Z: Tensor) -> Tensor:
    return (Z * 0.5).op("Tanh") * 0.5 + 0.5


def _decay(Z: Tensor) -> Tensor:
    """Return exp(-Z), with Z clipped so that the result cannot underflow."""
    return Z.clip(0, -0.4 * np.log(np.finfo(Z.dtype).tiny)).op("Neg").op("Exp")


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": sigmoid,
    "tanh": lambda Z: Z.op("Tanh"),
    "relu": lambda Z: Z.op("Max", 0),
    "sine": lambda Z: Z.op("Sin"),
    "rbf": lambda Z: _decay(Z * Z),
    "identity": lambda Z: Z,
}


@singledispatch
def translate(layer: layers.Layer, X: Tensor) -> Tensor:
    """Add the nodes that apply `layer` to X, and return the output tensor."""
    raise ValueError(f"A {layer.kind} layer cannot be exported to ONNX. Serve it with delm.load.")


@translate.register
def _(layer: layers.Scale, X: Tensor) -> Tensor:
    X = X.astype(np.result_type(X.dtype, layer.shift.dtype))
    return ((X - layer.shift) * layer.factor).astype(layer.dtype)


@translate.register
def _(layer: layers.NormalizeRows, X: Tensor) -> Tensor:
    X = X.astype(np.result_type(X.dtype, layer.dtype))
    Z = X - X.columns([0])
    Z = Z - Z.reduce("Mean")
    std = (Z * Z).reduce("Mean").op("Sqrt")
    return (Z / (std > 0).where(std, 1)).astype(layer.dtype)


@translate.register
def _(layer: layers.Clip, X: Tensor) -> Tensor:
    return X.astype(np.result_type(X.dtype, layer.dtype)).clip(*layer.limits)


@translate.register
def _(layer: layers.Compress, X: Tensor) -> Tensor:
    dtype = np.result_type(X.dtype, layer.dtype)
    X = X.astype(np.float64)
    is_bent = X.graph.constant(layer.factor != 0, bool)
    return is_bent.where(asinh((X - layer.shift) * layer.factor), X).astype(dtype)


@translate.register
def _(layer: layers.TargetMeans, X: Tensor) -> Tensor:
    plain, codes = np.split(np.arange(layer.width), [layer.width - layer.n_coded])
    means = X.columns(codes).astype(np.int64).index_into(layer.table)
    parts = X.columns(plain), means.reshape(layer.shape[1] - len(plain))
    return hstack([part.astype(np.result_type(X.dtype, layer.dtype)) for part in parts])


@translate.register
def _(layer: layers.Dense, X: Tensor) -> Tensor:
    return _ACTIVATIONS[layer.activation](X.astype(layer.dtype) @ layer.weights + layer.bias)


@translate.register
def _(layer: layers.Bins, X: Tensor) -> Tensor:
    """Append each value's position among its knots, as a sum of one 0-to-1 ramp per interval."""
    X, owners = X.astype(layer.dtype), np.repeat(np.arange(len(layer.counts)), layer.counts)
    intervals = np.flatnonzero(owners[:-1] == owners[1:])
    values = X.columns(np.array(layer.columns)[owners[intervals]])
    ramps = ((values - layer.knots[intervals]) / np.diff(layer.knots)[intervals]).clip(0, 1)
    return hstack([X, ramps @ np.eye(len(layer.counts))[owners[intervals]]])


@translate.register
def _(layer: layers.Lookup, X: Tensor) -> Tensor:
    X, (columns, bottoms) = X.astype(layer.dtype), layer.ramp_starts()
    ramps = ((X.columns(columns) - bottoms).clip(0, 1) - layer.centres) * layer.height
    Z = X.columns(np.arange(len(layer.weights))) @ layer.weights + ramps @ layer.rises
    return _ACTIVATIONS[layer.activation](Z + layer.bias)


@translate.register
def _(layer: layers.Ramps, X: Tensor) -> Tensor:
    return (X.astype(layer.dtype) @ layer.weights + layer.bias).clip(layer.low, layer.high)


@translate.register
def _(layer: layers.Radial, X: Tensor) -> Tensor:
    X = X.astype(layer.dtype)
    norms = np.square(layer.weights).sum(axis=0)
    return _decay(((X * -2) @ layer.weights + (X * X).reduce("Sum") + norms) * layer.gamma)


@translate.register
def _(layer: layers.Readout, X: Tensor) -> Tensor:
    return _read_out(layer, X, [], [])


@translate.register
def _(layer: layers.Effect, X: Tensor) -> Tensor:
    """Look up each row's cell by its coordinates as a string, because ONNX has no exact hash."""
    inputs = X.columns(layer.inputs).astype(np.float64)
    cells = (inputs @ layer.readers[layer.inputs] + layer.shifts).op("Floor")
    texts = cells.clip(-(2.0**62), 2.0**62).astype(np.int64).astype(object) + ","
    text = reduce(add, (texts.columns([i]) for i in range(len(layer.shifts))))
    known = ("".join(f"{value}," for value in cell) for cell in layer.cells.astype(np.int64))
    places = text.look_up({key: i for i, key in enumerate(known, 1)}, 0)
    return places.reshape().index_into(np.pad(layer.values, ((1, 0), (0, 0))))


@translate.register
def _(layer: layers.Offset, X: Tensor) -> Tensor:
    values = X.columns([layer.column]).astype(np.float64)
    if not layer.is_exposure:
        return values
    return values.fail_unless(values >= 0).op("Max", LEAST_EXPOSURE).op("Log")


@translate.register
def _(layer: layers.Output, X: Tensor) -> Tensor:
    added, H = [translate(each, X) for each in layer.added], translate_chain(layer.lower, X)
    if linear := layer.linear:
        near = H.astype(np.float64).clip(linear.floor, linear.ceiling)
        H = near.clip(linear.lowest, linear.highest)
        added += [(H - linear.centre) @ linear.weights, (near - H) @ linear.trend]
    offsets = [translate(each, X) for each in layer.offsets]
    return _read_out(layer.readout, translate_chain(layer.hidden, H), added, offsets)


def translate_chain(chain: layers.Chain, X: Tensor) -> Tensor:
    for layer in chain:
        X = translate(layer, X)
    return X


def _read_out(
    layer: layers.Readout, H: Tensor, added: list[Tensor], offsets: list[Tensor]
) -> Tensor:
    """Apply the readout to H, add the `added` scores and the offsets, and invert any link."""
    Z = (H.astype(layer.weights.dtype) @ layer.weights).astype(np.float64) + layer.intercept
    Z = reduce(add, added, Z)
    if isinstance(layer, layers.LogReadout):
        return reduce(add, offsets, Z.clip(*layer.limits)).op("Exp")
    Z = reduce(add, offsets, Z)
    if isinstance(layer, layers.QuantileReadout):
        return Z.sorted(layer.shape[1]).op("Max", layer.lowest)
    return Z


@translate.register
def _(layer: layers.Evidence, X: Tensor) -> Tensor:
    X = X.astype(np.float64)
    (n_kinds, n_classes, n, _) = layer.roots.shape
    Y = (X @ layer.roots.transpose(2, 0, 1, 3).reshape(n, -1)).reshape(n_kinds, n_classes, n)
    q = (Y * Y).reduce("Sum", 3, keepdims=False)
    evidence = q * layer.signs[:, None] / (q * layer.gains + 1)
    if n_classes <= 2:
        lead = evidence @ (np.eye(n_classes)[:, -1:] - np.eye(n_classes)[:, :1])
        total = evidence.op("Abs").reduce("Sum", 2).op("Max", 1e-300)
        return (lead / total).reduce("Mean", 1, False)
    evidence = evidence - evidence.reduce("Min", 2)
    return (evidence / evidence.reduce("Max", 2).op("Max", 1e-300)).reduce("Mean", 1, False) * 2 - 1


@translate.register
def _(layer: layers.Convolution, X: Tensor) -> Tensor:
    """Convolve and pool in float32, the only precision in which runtimes offer convolution."""
    image, X = Layout(*layer.image), X.astype(np.float32)
    if image.channels_first:
        maps = X.reshape(image.channels, image.height, image.width)
    else:
        maps = X.reshape(image.height, image.width, image.channels)
        maps = maps.op("Transpose", perm=[0, 3, 1, 2])
    if layer.contrast_floor is not None:
        maps = _normalised_responses(layer, maps, layer.contrast_floor)
    else:
        filters = layer.filters.transpose(3, 2, 0, 1)
        maps = maps.op("Conv", filters, layer.bias, pads=2 * layer.padding)
    maps = _ACTIVATIONS[layer.activation](maps)
    window: dict[str, Any] = {
        "kernel_shape": layer.pool_size,
        "strides": layer.pool_stride,
        "pads": 2 * layer.pool_padding,
    }
    if layer.pooling == "max":
        pooled = maps.op("MaxPool", **window)
    elif layer.pooling == "mean":
        pooled = maps.op("AveragePool", count_include_pad=1, **window)
    else:
        squares = (maps * maps).op("AveragePool", count_include_pad=1, **window)
        pooled = (squares * prod(layer.pool_size) + EPSILON).op("Sqrt")
    if layer.power != 1:
        pooled = pooled.op("Abs").op("Pow", layer.power) * pooled.op("Sign")
    return pooled.op("Transpose", perm=[0, 2, 3, 1]).reshape(layer.shape[1]).astype(layer.dtype)


def _normalised_responses(layer: layers.Convolution, images: Tensor, floor: float) -> Tensor:
    """Convolve, and divide each response by the standard deviation of its image patch."""
    filters = layer.filters.transpose(3, 2, 0, 1)
    pads = 2 * layer.padding
    box = np.full_like(filters[:1], 1 / filters[0].size)
    mean, square = (each.op("Conv", box, pads=pads) for each in (images, images * images))
    std = ((square - mean * mean).op("Max", 0) + floor).op("Sqrt")
    return images.op("Conv", filters, pads=pads) / std + layer.bias[:, None, None]
