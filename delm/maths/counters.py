"""Atomic counters, by which threads in Numba code share out work without holding the GIL."""

import os

from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core.cpu import CPUContext as Context
from numba.core.types import Type
from numba.core.typing import Signature
from numpy import ndarray

from delm.maths.compiled import inner
from delm.maths.vectors import Intrinsic, Values, intrinsic

# The system call that lets another thread have this core, if one is waiting for it.
_give_way = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.intc()
)


@intrinsic
def add_to(_: object, counter: Type, amount: Type) -> Intrinsic:
    """Add to the int64 `counter[0]`, and return its earlier value.

    A thread that sees the new value also sees all that this thread has written before.
    """

    def emit(context: Context, builder: IRBuilder, signature: Signature, values: Values) -> Value:
        address = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", address, values[1], "acq_rel")

    return types.int64(counter, types.int64), emit


@inner
def wait_for(counter: ndarray, least: int) -> None:
    """Return once `counter[0]` has reached `least`. Waits are too short to be worth sleeping."""
    while add_to(counter, 0) < least:
        _give_way()
