"""Building an ONNX graph with the operators of Python."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

OPSETS = {"": 20, "ai.onnx.ml": 2}


def element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@dataclass
class Graph:
    inputs: list[Any] = field(default_factory=list)
    nodes: list[Any] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)

    def input(self, name: str, dtype: Any, row_shape: tuple[int, ...]) -> "Tensor":
        if not name:
            raise ValueError("ONNX needs a name for each input, and a column has none. Name it.")
        self.inputs.append(
            helper.make_tensor_value_info(name, element_type(dtype), ["rows", *row_shape])
        )
        return Tensor(self, name, np.dtype(dtype))

    def constant(self, value: Any, dtype: Any) -> "Tensor":
        name = f"delm/constant-{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return Tensor(self, name, np.dtype(dtype))


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. A number or an array beside it becomes a constant of its type."""

    graph: Graph
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # so that an array on the left defers to this

    def op(self, kind: str, *others: Any, gives: Any = None, **attributes: Any) -> "Tensor":
        """Apply an operator to this and the `others`. It `gives` this type, unless one is named."""
        output = f"delm/{kind}-{len(self.graph.nodes)}"
        inputs = [self.name, *(self._like(other).name for other in others)]
        outputs = [output, f"{output}-unused"] if kind in ("StringSplit", "TopK") else [output]
        self.graph.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return Tensor(self.graph, output, np.dtype(gives or self.dtype))

    def _like(self, value: Any) -> "Tensor":
        return value if isinstance(value, Tensor) else self.graph.constant(value, self.dtype)

    def _indices(self, *values: Any) -> list["Tensor"]:
        return [self.graph.constant(value, np.int64) for value in values]

    def astype(self, dtype: Any) -> "Tensor":
        return self if self.dtype == dtype else self.op("Cast", gives=dtype, to=element_type(dtype))

    def reshape(self, *row_shape: int) -> "Tensor":
        return self.op("Reshape", *self._indices([0, *row_shape]))

    def columns(self, places: Any) -> "Tensor":
        return self.op("Gather", *self._indices(places), axis=1)

    def indexing(self, table: np.ndarray) -> "Tensor":
        """Give `table[self]`."""
        return self.graph.constant(table, table.dtype).op("Gather", self)

    def looked_up(self, numbers: dict[str, int], default: int) -> "Tensor":
        """Give the number of each of these texts."""
        numbers = numbers or {"": default}
        table = {"keys_strings": list(numbers), "values_int64s": list(numbers.values())}
        settings = {"domain": "ai.onnx.ml", "default_int64": default, **table}
        return self.op("LabelEncoder", gives=np.int64, **settings)

    def sorted(self, width: int) -> "Tensor":
        """Put each row's values in ascending order."""
        return self.op("TopK", *self._indices([width]), axis=1, largest=0)

    def reduce(self, kind: str, axis: int = 1, keepdims: bool = True) -> "Tensor":
        return self.op(f"Reduce{kind}", *self._indices([axis]), keepdims=int(keepdims))

    def where(self, chosen: "Tensor", other: Any) -> "Tensor":
        """Give `chosen` where this is true, and `other` elsewhere."""
        return self.op("Where", chosen, chosen._like(other), gives=chosen.dtype)

    def provided(self, is_valid: "Tensor") -> "Tensor":
        """Give these numbers, or make the runtime fail unless all is valid."""
        # Every runtime checks a new shape on the host. A GPU would not check an index.
        n_faults = is_valid.op("Not").astype(np.int64).op("ReduceSum", keepdims=0)
        shape = n_faults + np.ones(1)
        name = f"delm/invalid input {len(self.graph.nodes)}"
        return self + self.graph.constant([0], self.dtype).op("Reshape", shape, name=name)

    def matches(self, pattern: str) -> "Tensor":
        return self.op("RegexFullMatch", gives=bool, pattern=pattern)

    def __and__(self, other: "Tensor") -> "Tensor":
        return self.op("And", other)

    def __or__(self, other: "Tensor") -> "Tensor":
        return self.op("Or", other)

    def __invert__(self) -> "Tensor":
        return self.op("Not")

    def clip(self, low: Any, high: Any) -> "Tensor":
        return self.op("Max", low).op("Min", high)

    def equals(self, other: Any) -> "Tensor":
        return self.op("Equal", other, gives=bool)

    def __gt__(self, other: Any) -> "Tensor":
        return self.op("Greater", other, gives=bool)

    def __ge__(self, other: Any) -> "Tensor":
        return self.op("GreaterOrEqual", other, gives=bool)

    def __add__(self, other: Any) -> "Tensor":
        return self.op("StringConcat" if self.dtype == object else "Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> "Tensor":
        return self.op("MatMul", other)

    def __mod__(self, period: float) -> "Tensor":
        if self.dtype.kind != "f":
            return self.op("Mod", period)
        return self - (self / period).op("Floor") * period


def side_by_side(tensors: list[Tensor]) -> Tensor:
    return tensors[0].op("Concat", *tensors[1:], axis=1)


def finite(x: Tensor) -> Tensor:
    """Give x, or make the runtime fail if it holds NaN or infinity, which `predict` refuses."""
    return x.provided((x * 0).equals(0))


def asinh(x: Tensor) -> Tensor:
    """Compute it from logarithms, since runtimes have the operator only in float32."""
    size = x.op("Abs").op("Min", 1e150 if x.dtype == np.float64 else 1e18)
    return (size + (size * size + 1).op("Sqrt")).op("Log") * x.op("Sign")
