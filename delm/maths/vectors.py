"""A SIMD vector of float32 values for Numba code, as wide as suits the processor.

A `Vector` has `LANES` elements and the operators +, − and *, which broadcast a number. LLVM maps it
to the processor's registers. No operation sums across the elements, so the width never changes a
result.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import extending, types
from numba.core import cgutils, codegen
from numba.core.cpu import CPUContext as Context
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

# Two registers' worth, with AVX-512 and with AVX2.
LANES = 32 if "+avx512f" in codegen.get_host_cpu_features() else 16

_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
# An intrinsic receives the Numba types of its arguments, and returns a signature and a function
# that emits the LLVM code for a call. The docstrings below describe that call.
intrinsic: Any = extending.intrinsic
Intrinsic = tuple[Signature, Callable[..., object]]
Values = Sequence[Value]


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


_VECTOR = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: Type) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


def _as_vector(context: Context, builder: IRBuilder, value: Value, numba_type: Type) -> Value:
    if numba_type == _VECTOR:
        return value
    number = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(_LLVM_VECTOR(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def _as_vectors(
    context: Context, builder: IRBuilder, signature: Signature, values: Values
) -> list[Value]:
    typed = zip(values, signature.args, strict=True)
    return [_as_vector(context, builder, value, numba_type) for value, numba_type in typed]


def _address(
    context: Context, builder: IRBuilder, signature: Signature, values: Values, n_values: int
) -> Value:
    """Emit a pointer to matrix[row, column]. Under NUMBA_BOUNDSCHECK, check `n_values` fit."""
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
def view(_: object, values: Type, place: Type) -> Intrinsic:
    """View part of a flat float32 array as a matrix. `place` is (start, n_rows, n_columns)."""
    matrix_type = types.Array(types.float32, 2, "A")

    def emit(
        context: Context, builder: IRBuilder, signature: Signature, arguments: Values
    ) -> Value:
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
def load(_: object, matrix: Type, row: Type, column: Type) -> Intrinsic:
    """Read a SIMD vector starting at matrix[row, column]. Rows must be contiguous float32."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return builder.load(_address(context, builder, signature, values, LANES), align=4)

    return _VECTOR(matrix, row, column), emit


@intrinsic
def store(_: object, matrix: Type, row: Type, column: Type, vector: Type) -> Intrinsic:
    """Write a SIMD vector starting at matrix[row, column]. Rows must be contiguous float32."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> None:
        # The caller is vectorised already, so unrolling or inlining it would only slow compiling.
        builder.function.attributes.update(["noinline", "optsize"])
        content = _as_vector(context, builder, values[3], signature.args[3])
        builder.store(content, _address(context, builder, signature, values, LANES), align=4)

    return types.none(matrix, row, column, vector), emit


@intrinsic
def entry(_: object, matrix: Type, row: Type, column: Type) -> Intrinsic:
    """Read matrix[row, column] as one float32, skipping Numba's handling of negative indices."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return builder.load(_address(context, builder, signature, values, 1))

    return types.float32(matrix, row, column), emit


@intrinsic
def filled(_: object, number: Type) -> Intrinsic:
    """Return a SIMD vector with `number` in every element."""
    return _VECTOR(number), lambda *arguments: _as_vectors(*arguments)[0]


@intrinsic
def multiply_add(_: object, a: Type, b: Type, c: Type) -> Intrinsic:
    """Return a·b + c for SIMD vectors, as a fused multiply-add if the processor has one."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        kind = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(function, _as_vectors(context, builder, signature, values))

    return _VECTOR(a, b, c), emit


@intrinsic
def gated(_: object, vector: Type, gate: Type) -> Intrinsic:
    """Return where(gate <= 0, 0, vector) for SIMD vectors. A NaN in `gate` keeps `vector`."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        zero = _LLVM_VECTOR([0.0] * LANES)
        return builder.select(builder.fcmp_ordered("<=", values[1], zero), zero, values[0])

    return _VECTOR(vector, gate), emit


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    @type_callable(function)
    def typer(_: Any) -> Callable[[Type, Type], Type | None]:
        return lambda a, b: _VECTOR if _VECTOR in (a, b) else None

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, values))

    for operands in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *operands)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
