"""Vectors for numba: one value for each of `LANES` code blocks, with Python's operators.

Bytes and Ints are signed, Words unsigned, and comparisons give a Mask. A plain integer stands
for the same value in every lane. Arithmetic wraps. Only `memory.address` makes addresses; a table
or a bank that each lane indexes for itself is read whole, and chosen from in registers.
Words have their lanes in another order, so a Mask from Words can choose only between Words.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
)

from chipmill import compiling
from chipmill.io.jp2.lanes import instructions
from chipmill.io.jp2.lanes.instructions import I1, I8, I32, I64, Value, call, constant, generic
from chipmill.io.jp2.lanes.memory import address, extent

_CPU = instructions.features(compiling.target())
LANES = instructions.lane_count(_CPU)

Lanes: TypeAlias = Any  # a vector, in compiled code


class Vector(types.Type):
    def __init__(self, name: str, bits: int, signed: bool) -> None:
        self.bits, self.signed = bits, signed
        super().__init__(name)

    @property
    def llvm(self) -> Any:
        return ir.VectorType(ir.IntType(self.bits), LANES)


class Span(types.Type):
    """A pointer and a number of items."""

    def __init__(self, name: str, item: Any) -> None:
        self.item = item
        super().__init__(name)


class Vectors(Span):
    """An array of vectors. If its length is a constant, each lane can use a different index."""

    def __init__(self, vector: Vector, count: int | None = None) -> None:
        self.vector, self.count = vector, count
        super().__init__(f"{vector}[{count}]", vector.llvm)


Mask = Vector("Mask", 1, signed=False)
Bytes = Vector("Bytes", 8, signed=True)
Words = Vector("Words", 16, signed=False)
Ints = Vector("Ints", 32, signed=True)
Stream = Span("Stream", I8)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.llvm)


@register_model(Span)
@register_model(Vectors)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.LiteralStructType([kind.item.as_pointer(), I64]))


def _span(context: Any, builder: Any, kind: Any, data: Value, size: Value) -> Value:
    """Pair an address with a size, which the compiler drops unless indices are checked."""
    span = context.get_value_type(kind)(ir.Undefined)
    data = builder.bitcast(data, span.type.elements[0])
    return builder.insert_value(builder.insert_value(span, data, 0), size, 1)


def _item(context: Any, builder: Any, span: Value, at: Value, kind: Any = None) -> Value:
    data, size = cgutils.unpack_tuple(builder, span, 2)
    return address(context, builder, data, size, at, kind or data.type.pointee)


def _convert(builder: Any, value: Any, source: Any, target: Any) -> Any:
    """Convert an integer, or a vector of another type, to a vector of the `target` type."""
    if source == target or not isinstance(target, Vector):
        return value
    if source == Words:
        raise TypeError("Words have their lanes in another order, which only `narrow` undoes")
    if isinstance(source, Vector):
        bits, wanted = source.bits, target.llvm
    else:
        bits, wanted = value.type.width, target.llvm.element
    if bits > target.bits:
        value = builder.trunc(value, wanted)
    elif bits < target.bits:
        value = (builder.sext if source.signed else builder.zext)(value, wanted)
    if isinstance(source, Vector):
        return instructions.in_word_order(builder, value) if target == Words else value
    first = builder.insert_element(target.llvm(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, constant(I32, [0] * LANES))


def _common(*kinds: Any) -> Any:
    """Return the operands' one vector type, or None unless all other operands are integers."""
    found = {kind for kind in kinds if not isinstance(kind, types.Integer)}
    return kind if len(found) == 1 and isinstance(kind := found.pop(), Vector) else None


def _binary(functions: Iterable[Any], emit: Callable[..., Value], result: Any = None) -> None:
    def typer(left: Any, right: Any) -> Any:
        kind = _common(left, right)
        return kind and (result or kind)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        kind = _common(*signature.args)
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, kind, *(_convert(builder, *pair, kind) for pair in pairs))

    for function in functions:
        type_callable(function)(lambda context: typer)
        for pair in (Vector, Vector), (Vector, types.Integer), (types.Integer, Vector):
            lower_builtin(function, *pair)(lower)


def _arithmetic(name: str, signed: str, unsigned: str | None = None) -> None:
    def emit(builder: Any, kind: Any, left: Any, right: Any) -> Value:
        return getattr(builder, signed if kind.signed else unsigned or signed)(left, right)

    _binary([getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")], emit)


def _comparison(function: Any, symbol: str) -> None:
    def emit(builder: Any, kind: Any, left: Any, right: Any) -> Value:
        return (builder.icmp_signed if kind.signed else builder.icmp_unsigned)(symbol, left, right)

    _binary([function], emit, Mask)


def _lanewise(name: str) -> Any:
    """Make a function of two vectors from a pair of LLVM's intrinsics, signed and unsigned."""

    def function(left: Any, right: Any) -> Any:
        raise NotImplementedError("only for compiled code")

    def emit(builder: Any, kind: Any, left: Any, right: Any) -> Value:
        return generic(builder, ("s" if kind.signed else "u") + name, left, right)

    function.__name__ = function.__qualname__ = name
    _binary([function], emit)
    return function


_arithmetic("add", "add")
_arithmetic("sub", "sub")
_arithmetic("mul", "mul")
_arithmetic("and", "and_")
_arithmetic("or", "or_")
_arithmetic("xor", "xor")
_arithmetic("lshift", "shl")
_arithmetic("rshift", "ashr", "lshr")
_comparison(operator.eq, "==")
_comparison(operator.ne, "!=")
_comparison(operator.lt, "<")
_comparison(operator.le, "<=")
_comparison(operator.gt, ">")
_comparison(operator.ge, ">=")
minimum, maximum, saturating_sub = _lanewise("min"), _lanewise("max"), _lanewise("sub.sat")


def _converter(target: Any) -> Any:
    @intrinsic
    def convert(typer: Any, value: Any) -> Any:
        return target(value), lambda _, builder, __, args: _convert(builder, args[0], value, target)

    return convert


as_bytes, as_words, as_ints = _converter(Bytes), _converter(Words), _converter(Ints)


@intrinsic
def where(typer: Any, mask: Any, yes: Any, no: Any) -> Any:
    kind = _common(yes, no)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        choices = _convert(builder, args[1], yes, kind), _convert(builder, args[2], no, kind)
        return builder.select(args[0], *choices)

    return kind(Mask, yes, no), lower


def _any(builder: Any, mask: Any) -> Any:
    return call(builder, f"llvm.vector.reduce.or.v{LANES}i1", I1, mask)


@intrinsic
def any_lane(typer: Any, mask: Any) -> Any:
    return types.boolean(Mask), lambda _, builder, __, args: _any(builder, args[0])


@intrinsic
def rarely_any_lane(typer: Any, mask: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return generic(builder, "expect", _any(builder, args[0]), I1(0))

    return types.boolean(Mask), lower


@intrinsic
def join(typer: Any, low: Any, high: Any) -> Any:
    """Combine low and high Bytes into Words."""
    return Words(Bytes, Bytes), lambda _, builder, __, args: instructions.join(builder, *args)


@intrinsic
def narrow(typer: Any, words: Any) -> Any:
    """Convert Words below 0x8000 to Bytes, saturating at 127."""
    return Bytes(Words), lambda _, builder, __, args: instructions.narrow(builder, _CPU, *args)


@intrinsic
def shift_left(typer: Any, high: Any, low: Any, count: Any) -> Any:
    """Shift words left by 0 to 15 bits, filling them from the top of `low`, or None for zeros."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        filling = args[1] if low == Words else None
        return instructions.funnel(builder, _CPU, args[0], filling, args[2])

    return Words(Words, low, Bytes), lower


def table(entries: Iterable[int]) -> Any:
    """Make a function that looks Bytes up in a table of at most 64 entries, by `lookup_bytes`."""
    values = [entry % 256 for entry in entries]

    @intrinsic
    def lookup(typer: Any, index: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            return instructions.lookup_bytes(builder, _CPU, values, args[0])

        return Bytes(Bytes), lower

    return lookup


@intrinsic
def stream_of(typer: Any, array: Any) -> Any:
    """View an array of bytes as a value that a struct can hold. The array must be kept alive."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return _span(context, builder, Stream, *extent(context, builder, array, args[0]))

    return Stream(array), lower


@intrinsic
def gather_big_endian(typer: Any, stream: Any, offsets: Any) -> Any:
    """Load four bytes in each lane, from that lane's offset."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        result = Ints.llvm(ir.Undefined)
        for lane in map(I32, range(LANES)):
            at = builder.zext(builder.extract_element(args[1], lane), I64)
            value = builder.load(_item(context, builder, args[0], at, I32), align=1)
            result = builder.insert_element(result, value, lane)
        return generic(builder, "bswap", result)

    return Ints(Stream, Ints), lower


@intrinsic
def vectors(typer: Any, array: Any) -> Any:
    """View a contiguous array of int8 or int32 as vectors. The array must be kept alive."""
    result = Vectors({8: Bytes, 32: Ints}[array.dtype.bitwidth])

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        data, size = extent(context, builder, array, args[0])
        return _span(context, builder, result, data, builder.udiv(size, I64(LANES)))

    return result(array), lower


@intrinsic(prefer_literal=True)
def bank(typer: Any, count: Any) -> Any:
    """Make `count` zeroed Bytes for the calling function, to be indexed lane by lane."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    result = Vectors(Bytes, count.literal_value)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        data = cgutils.alloca_once_value(builder, ir.ArrayType(Bytes.llvm, result.count)(None))
        return _span(context, builder, result, data, I64(result.count))

    return result(count), lower


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda source, index: source.vector if isinstance(source, Vectors) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda target, index, value: types.none if isinstance(target, Vectors) else None


@lower_builtin(operator.getitem, Vectors, types.Integer)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_item(context, builder, args[0], args[1]), align=1)


@lower_builtin(operator.setitem, Vectors, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    target, _, source = signature.args
    value = _convert(builder, args[2], source, target.vector)
    builder.store(value, _item(context, builder, args[0], args[1]), align=1)


@lower_builtin(operator.getitem, Vectors, Vector)
def _pick(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Choose by each bit of the index in turn, which is quicker than comparing it with each."""
    span, index = args
    places = (_item(context, builder, span, I64(at)) for at in range(signature.args[0].count))
    left = [builder.load(place) for place in places]
    bit = 1
    while len(left) > 1:
        masked = builder.and_(index, constant(I8, [bit] * LANES))
        odd = builder.icmp_unsigned("!=", masked, Bytes.llvm(None))
        pairs = [left[at : at + 2] for at in range(0, len(left), 2)]
        left, bit = [builder.select(odd, pair[-1], pair[0]) for pair in pairs], 2 * bit
    return left[0]


@lower_builtin(operator.setitem, Vectors, Vector, Vector)
def _put(context: Any, builder: Any, signature: Any, args: Any) -> None:
    span, index, value = args
    for at in range(signature.args[0].count):
        place = _item(context, builder, span, I64(at))
        chosen = builder.icmp_unsigned("==", index, constant(I8, [at] * LANES))
        builder.store(builder.select(chosen, value, builder.load(place)), place)
