"""A small builder of ONNX graphs, in which NumPy-style expressions on a `Tensor` add nodes."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

OPSETS = {"": 20, "ai.onnx.ml": 2}
Operand: TypeAlias = "Tensor | npt.ArrayLike"


def element_type(dtype: npt.DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@dataclass
class Graph:
    inputs: list[ValueInfoProto] = field(default_factory=list)
    nodes: list[NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)
    subject: str = "input"  # what the next check of the input names in its error

    def input(self, name: str, dtype: npt.DTypeLike, row_shape: tuple[int, ...]) -> "Tensor":
        if not name:
            raise ValueError("ONNX needs a name for each input, and a column has none. Name it.")
        self.inputs.append(
            helper.make_tensor_value_info(name, element_type(dtype), ["rows", *row_shape])
        )
        return Tensor(self, name, np.dtype(dtype))

    def constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike) -> "Tensor":
        name = f"delm/constant-{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return Tensor(self, name, np.dtype(dtype))


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in an ONNX graph. Numbers and arrays used with it become constants of its dtype."""

    graph: Graph
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # so that NumPy does not treat a tensor as an array's element

    def op(
        self, kind: str, *others: Operand, out_dtype: npt.DTypeLike | None = None, **attributes: Any
    ) -> "Tensor":
        """Apply the ONNX operator `kind` to this tensor and `others`, by default keeping dtype."""
        output = f"delm/{kind}-{len(self.graph.nodes)}"
        inputs = [self.name, *(self._as_tensor(other).name for other in others)]
        outputs = [output, f"{output}-unused"] if kind in ("StringSplit", "TopK") else [output]
        self.graph.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return Tensor(self.graph, output, np.dtype(out_dtype or self.dtype))

    def _as_tensor(self, value: Operand) -> "Tensor":
        return value if isinstance(value, Tensor) else self.graph.constant(value, self.dtype)

    def _indices(self, *values: npt.ArrayLike) -> list["Tensor"]:
        return [self.graph.constant(value, np.int64) for value in values]

    def astype(self, dtype: npt.DTypeLike) -> "Tensor":
        return (
            self
            if self.dtype == dtype
            else self.op("Cast", out_dtype=dtype, to=element_type(dtype))
        )

    def reshape(self, *row_shape: int) -> "Tensor":
        return self.op("Reshape", *self._indices([0, *row_shape]))

    def columns(self, indices: npt.ArrayLike) -> "Tensor":
        return self.op("Gather", *self._indices(indices), axis=1)

    def index_into(self, table: np.ndarray) -> "Tensor":
        """Return `table[self]`."""
        return self.graph.constant(table, table.dtype).op("Gather", self)

    def look_up(self, numbers: dict[str, int], default: int) -> "Tensor":
        """Map each string to its integer in `numbers`, or to `default` if it is not there."""
        numbers = numbers or {"": default}
        table = {"keys_strings": list(numbers), "values_int64s": list(numbers.values())}
        settings = {"domain": "ai.onnx.ml", "default_int64": default, **table}
        return self.op("LabelEncoder", out_dtype=np.int64, **settings)

    def sorted(self, width: int) -> "Tensor":
        """Sort each row's `width` values in ascending order."""
        return self.op("TopK", *self._indices([width]), axis=1, largest=0)

    def reduce(self, kind: str, axis: int = 1, keepdims: bool = True) -> "Tensor":
        return self.op(f"Reduce{kind}", *self._indices([axis]), keepdims=int(keepdims))

    def where(self, chosen: "Tensor", other: Operand) -> "Tensor":
        """Return `chosen` where this boolean tensor is true, and `other` elsewhere."""
        return self.op("Where", chosen, chosen._as_tensor(other), out_dtype=chosen.dtype)

    def fail_unless(self, is_valid: "Tensor") -> "Tensor":
        """Return this tensor, with a check that fails at run time unless `is_valid` is all true."""
        # ONNX has no assertion, so any fault makes a Reshape invalid. Every runtime checks shapes
        # on the host, whereas an index out of range would go unchecked on a GPU.
        n_faults = is_valid.op("Not").astype(np.int64).op("ReduceSum", keepdims=0)
        shape = n_faults + np.ones(1)
        name = f"delm/invalid {self.graph.subject} {len(self.graph.nodes)}"
        return self + self.graph.constant([0], self.dtype).op("Reshape", shape, name=name)

    def matches(self, pattern: str) -> "Tensor":
        return self.op("RegexFullMatch", out_dtype=bool, pattern=pattern)

    def __and__(self, other: "Tensor") -> "Tensor":
        return self.op("And", other)

    def __or__(self, other: "Tensor") -> "Tensor":
        return self.op("Or", other)

    def __invert__(self) -> "Tensor":
        return self.op("Not")

    def clip(self, low: Operand, high: Operand) -> "Tensor":
        return self.op("Max", low).op("Min", high)

    def equals(self, other: Operand) -> "Tensor":
        return self.op("Equal", other, out_dtype=bool)

    def __gt__(self, other: Operand) -> "Tensor":
        return self.op("Greater", other, out_dtype=bool)

    def __ge__(self, other: Operand) -> "Tensor":
        return self.op("GreaterOrEqual", other, out_dtype=bool)

    def __add__(self, other: Operand) -> "Tensor":
        return self.op("StringConcat" if self.dtype == object else "Add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.op("Sub", other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.op("Mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.op("Div", other)

    def __matmul__(self, other: Operand) -> "Tensor":
        return self.op("MatMul", other)

    def __mod__(self, period: float) -> "Tensor":
        if self.dtype.kind != "f":
            return self.op("Mod", period)
        return self - (self / period).op("Floor") * period


def hstack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].op("Concat", *tensors[1:], axis=1)


def require_finite(x: Tensor) -> Tensor:
    """Return x, with a check that fails at run time on NaN or infinity, as `predict` does."""
    return x.fail_unless((x * 0).equals(0))


def asinh(x: Tensor) -> Tensor:
    """Compute arcsinh from logarithms, because runtimes support ONNX's Asinh only in float32."""
    size = x.op("Abs").op("Min", 1e150 if x.dtype == np.float64 else 1e18)
    return (size + (size * size + 1).op("Sqrt")).op("Log") * x.op("Sign")
