"""Assembling an ONNX model: a network's inputs, its layers and its named outputs."""

from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import helper

from delm.data.input_spec import InputSpec
from delm.files.onnx.graph import OPSETS, Graph, Tensor, asinh, element_type, hstack, require_finite
from delm.files.onnx.layers import sigmoid, translate_chain
from delm.layers import Chain, Compress, Scale

# The oldest IR version that has the opset. A newer one would needlessly exclude old runtimes.
_IR_VERSION = 9
_MOST_BYTES = 2 * 10**9


def as_onnx(
    network: Any,
    layers: Chain,
    target_shape: tuple[int, ...] | None,
    classes: np.ndarray | None,
    curves: np.ndarray | None,
) -> bytes:
    """Return the serialised ONNX model that applies `layers` to the network's input.

    Its output is "features" if `target_shape` is None, and otherwise "prediction": a label if there
    are `classes`. A classifier's calibration `curves` add the output "probabilities".
    """
    input_spec, dtype = network.input_spec, network.dtype
    if input_spec.takes_sequences or input_spec.extractors:
        raise ValueError(
            f"{input_spec.owner} begins with a reservoir or an extractor, which cannot be "
            "exported to ONNX. Serve it with delm.load."
        )
    parts = filter(None, [*network.layers(), network.readout, network.linear, *network.added])
    if sum(array.nbytes for layer in parts for array in layer.arrays().values()) > _MOST_BYTES:
        raise ValueError(
            "An ONNX file holds up to 2 GB, and this model is larger. Use fewer units."
        )
    first = network.layers()[0]
    if isinstance(first, Scale | Compress) and abs(first.shift * first.factor).max() > 1e3:
        dtype = "float64"  # a column far from 0 would lose its variation to float32's rounding
    graph = Graph()
    X = require_finite(_encoded_inputs(graph, input_spec, dtype))
    Z = require_finite(translate_chain(layers, X))
    width = layers[-1].shape[1]
    if target_shape is None:
        outputs: dict[str, tuple[Tensor, tuple[int, ...]]] = {
            "features": (Z.astype(network.dtype), (width,))
        }
    elif classes is None:
        outputs = {"prediction": (Z.reshape(*target_shape), target_shape)}
    else:
        labels = (Z > 0).astype(np.int64) if target_shape else _predicted_labels(Z, width, classes)
        outputs = {"prediction": (labels, target_shape)}
        if curves is not None:
            offsets = (network.calibration or {}).get("offsets", 0.0)
            probabilities = _probabilities(Z, width, curves, offsets, bool(target_shape))
            outputs["probabilities"] = probabilities, (len(classes),)

    declared, taken = [], {each.name for each in graph.inputs}
    for name, (tensor, shape) in outputs.items():
        while name in taken:
            name += "_"
        graph.nodes.append(helper.make_node("Identity", [tensor.name], [name]))
        declared.append(
            helper.make_tensor_value_info(name, element_type(tensor.dtype), ["rows", *shape])
        )
    domains = {node.domain for node in graph.nodes}
    model = helper.make_model(
        helper.make_graph(graph.nodes, input_spec.owner, graph.inputs, declared, graph.constants),
        opset_imports=[
            helper.make_opsetid(*opset) for opset in OPSETS.items() if opset[0] in domains
        ],
        ir_version=_IR_VERSION,
        producer_name="delm",
    )
    return bytes(model.SerializeToString())


def _encoded_inputs(graph: Graph, input_spec: InputSpec, dtype: str) -> Tensor:
    """Declare the inputs, one per table column or else one array "X", and return them encoded."""
    features = input_spec.encoding.features if input_spec.encoding else ()
    is_table = input_spec.names is not None or any(each.kind != "number" for each in features)
    shape = input_spec.shape
    rows = None if is_table else graph.input("X", dtype, shape).reshape(prod(shape))
    if input_spec.encoding:
        from delm.files.onnx.tables import encoded  # pandas is slow to import

        return encoded(graph, input_spec.encoding, rows)
    names = () if rows or input_spec.names is None else input_spec.names
    return rows or hstack([graph.input(name, np.float64, (1,)) for name in names])


def _predicted_labels(Z: Tensor, width: int, classes: np.ndarray) -> Tensor:
    """Return the label of each row's highest score. With one score, its sign picks the class."""
    if classes.dtype.kind not in "biuf":
        texts = (label.decode() if isinstance(label, bytes) else str(label) for label in classes)
        classes = np.array(list(texts), object)
    if width == 1:
        return (Z > 0).astype(np.int64).reshape().index_into(classes)
    return Z.op("ArgMax", out_dtype=np.int64, axis=1, keepdims=0).index_into(classes)


def _probabilities(
    Z: Tensor, width: int, curves: np.ndarray, offsets: npt.ArrayLike, is_multilabel: bool
) -> Tensor:
    """Turn scores into class probabilities, by the curves of `delm.maths.calibration`."""
    sharpness, bend, *knee = curves.T

    def logits(scores: Tensor) -> Tensor:
        return asinh((scores - sum(knee)) * bend) * (sharpness / np.arcsinh(bend))

    if is_multilabel:
        return sigmoid(logits(Z) - logits(Z.op("Neg"))).clip(1e-15, 1 - 1e-15)
    Z = hstack([Z.op("Neg"), Z]) if width == 1 else Z - Z.reduce("Mean")
    return (logits(Z) + offsets).op("Softmax", axis=1)
