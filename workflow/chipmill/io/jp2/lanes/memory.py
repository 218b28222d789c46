"""Memory operations that numba does not provide.

As with numba's own arrays, indices are checked only under NUMBA_BOUNDSCHECK=1. Every load and
store of the vector code finds its address through `address`, so that setting checks them all.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from chipmill.io.jp2.lanes.instructions import I32, I64, Value, constant, generic
from chipmill.io.jp2.workspace import CACHE_LINE

EDGE = 8  # the side of the squares that `store_transposed` transposes


def address(context: Any, builder: Any, data: Value, size: Value, at: Value, kind: Any) -> Value:
    """Return a pointer to a value of type `kind` at `data[at]`. `data` has `size` items."""
    if context.enable_boundscheck:
        items = context.get_abi_sizeof(kind) // context.get_abi_sizeof(data.type.pointee)
        for index in (at, builder.add(at, I64(items - 1))):
            cgutils.do_boundscheck(context, builder, index, size)
    return builder.bitcast(builder.gep(data, [at]), kind.as_pointer())


def extent(context: Any, builder: Any, kind: Any, value: Value) -> tuple[Value, Value]:
    """Return a contiguous array's address and size."""
    if kind.layout != "C":
        raise TypeError(f"{kind} is not contiguous")
    array = context.make_array(kind)(context, builder, value)
    return array.data, array.nitems


@intrinsic
def align_stack(typer: Any) -> Any:
    """Start the calling function's stack frame on a cache line.

    LLVM otherwise spills vectors across two lines, from where they are slow to read back.
    """

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.add("noinline")  # or it would share its caller's frame
        builder.function.attributes.alignstack = CACHE_LINE

    return types.none(), lower


@intrinsic
def load_big_endian(typer: Any, array: Any, at: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        place = address(context, builder, *extent(context, builder, array, args[0]), args[1], I64)
        return generic(builder, "bswap", builder.load(place, align=1))

    return types.uint64(array, types.intp), lower


@intrinsic
def store_big_endian(typer: Any, array: Any, at: Any, word: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = address(context, builder, *extent(context, builder, array, args[0]), args[1], I64)
        builder.store(generic(builder, "bswap", args[2]), place, align=1)

    return types.none(array, types.intp, types.uint64), lower


@intrinsic
def store_transposed(
    typer: Any, source: Any, start: Any, source_step: Any, target: Any, at: Any, target_step: Any
) -> Any:
    """Transpose a square of int32 from `source[start]` to `target[at]`. Steps are row strides."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def places(kind: Any, array: Value, first: Value, step: Value) -> list[Value]:
            whole, row = extent(context, builder, kind, array), ir.VectorType(I32, EDGE)
            starts = (builder.add(first, builder.mul(step, I64(n))) for n in range(EDGE))
            return [address(context, builder, *whole, index, row) for index in starts]

        rows = [builder.load(place, align=4) for place in places(source, *args[:3])]
        # Swap the corners of every square of 2, then of 4, then of 8.
        for half in (1, 2, 4):
            upper = [n + (EDGE - half if n & half else 0) for n in range(EDGE)]
            orders = constant(I32, upper), constant(I32, [n + half for n in upper])
            for n in (n for n in range(EDGE) if not n & half):
                pair = rows[n], rows[n + half]
                rows[n], rows[n + half] = (builder.shuffle_vector(*pair, order) for order in orders)
        for row, place in zip(rows, places(target, *args[3:]), strict=True):
            builder.store(row, place, align=4)

    return types.none(source, types.intp, types.intp, target, types.intp, types.intp), lower
