"""A vector of floats for compiled code, as wide as suits the processor.

A `Vector` has the operators +, − and *, and an operand that is a number counts for every lane.
LLVM maps it to whatever registers the processor has. No operation sums across the lanes, so the
width never changes a result.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, codegen
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

# Two registers' worth, with AVX-512 and with AVX2.
LANES = 32 if "+avx512f" in codegen.get_host_cpu_features() else 16

_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
# Such a function takes the types of its arguments, and gives the code for a call with those.
intrinsic: Any = extending.intrinsic


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


_VECTOR = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _VECTOR:
        return value
    number = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(_LLVM_VECTOR(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    typed = zip(values, signature.args, strict=True)
    return [_as_vector(context, builder, value, numba_type) for value, numba_type in typed]


def _address(context: Any, builder: Any, signature: Any, values: Any, n_values: int) -> Any:
    """Point at a matrix's entry. With NUMBA_BOUNDSCHECK set, check that a run of them is there."""
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    row, column = (context.cast(builder, values[i], signature.args[i], types.intp) for i in (1, 2))
    if context.enable_boundscheck:
        n_rows, n_columns = cgutils.unpack_tuple(builder, matrix.shape)
        last = builder.add(column, column.type(n_values - 1))
        for index, length in [(row, n_rows), (column, n_columns), (last, n_columns)]:
            cgutils.do_boundscheck(context, builder, index, length)
            with builder.if_then(builder.icmp_signed("<", index, index.type(0))):
                context.call_conv.return_user_exc(builder, IndexError, ("negative index",))
    row_bytes, column_bytes = cgutils.unpack_tuple(builder, matrix.strides)
    column_bytes = column_bytes if n_values == 1 else column.type(4)
    offset = builder.add(builder.mul(row, row_bytes), builder.mul(column, column_bytes))
    start = builder.bitcast(matrix.data, ir.IntType(8).as_pointer())
    kind = ir.FloatType() if n_values == 1 else _LLVM_VECTOR
    return builder.bitcast(builder.gep(start, [offset]), kind.as_pointer())


@intrinsic
def view(_: Any, values: Any, place: Any) -> Any:
    """View a run of float32 values as a matrix. `place` is its start, its rows and its width."""
    matrix_type = types.Array(types.float32, 2, "A")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flat = context.make_array(values)(context, builder, arguments[0])
        start, n_rows, width = cgutils.unpack_tuple(builder, arguments[1])
        if context.enable_boundscheck:
            stop = builder.add(start, builder.mul(n_rows, width))
            cgutils.do_boundscheck(context, builder, stop, builder.add(flat.nitems, stop.type(1)))
        matrix = context.make_array(matrix_type)(context, builder)
        strides = builder.mul(width, flat.itemsize), flat.itemsize
        data = builder.gep(flat.data, [start])
        populate_array(matrix, data, (n_rows, width), strides, flat.itemsize, None)
        return matrix._getvalue()

    return matrix_type(values, types.UniTuple(types.intp, 3)), emit


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Read a vector from a float32 matrix whose rows are contiguous."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, LANES), align=4)

    return _VECTOR(matrix, row, column), emit


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Write a vector into a float32 matrix whose rows are contiguous."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # Such a function is vectorised already. Unrolling or inlining it would only slow compiling.
        builder.function.attributes.update(["noinline", "optsize"])
        content = _as_vector(context, builder, values[3], signature.args[3])
        builder.store(content, _address(context, builder, signature, values, LANES), align=4)

    return types.none(matrix, row, column, vector), emit


@intrinsic
def entry(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Read one number of a float32 matrix, without the cost of allowing a negative index."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, 1))

    return types.float32(matrix, row, column), emit


@intrinsic
def filled(_: Any, number: Any) -> Any:
    """Give the vector that has one number in every lane."""
    return _VECTOR(number), lambda *arguments: _as_vectors(*arguments)[0]


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Give a·b + c, in one instruction where the processor has one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(function, _as_vectors(context, builder, signature, values))

    return _VECTOR(a, b, c), emit


@intrinsic
def gated(_: Any, vector: Any, gate: Any) -> Any:
    """Give zero in the lanes where `gate` is zero or less, and else `vector`. NaN passes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = _LLVM_VECTOR([0.0] * LANES)
        return builder.select(builder.fcmp_ordered("<=", values[1], zero), zero, values[0])

    return _VECTOR(vector, gate), emit


def _define(function: Any, instruction: str) -> None:
    @type_callable(function)
    def typer(_: Any) -> Any:
        return lambda a, b: _VECTOR if _VECTOR in (a, b) else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, values))

    for operands in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *operands)(emit)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
