"""The vector operations for which LLVM does not find the best instructions by itself.

Everything that depends on the CPU is here. Each function takes and returns llvmlite values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

Value: TypeAlias = Any

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


def features(target: tuple[str, str, str]) -> set[str]:
    """Return the features of the CPU that numba compiles for."""
    triple, _, listed = target
    found = {name[1:] for name in listed.split(",") if name.startswith("+")}
    return {"tbl"} if triple.startswith(("aarch64", "arm64")) else found


def lane_count(cpu: set[str]) -> int:
    """Return how many code blocks to decode at once. On x86 their bytes fill one register."""
    return 64 if "avx512bw" in cpu else 32


def constant(element: Any, values: Sequence[int]) -> Value:
    return ir.Constant(ir.VectorType(element, len(values)), [int(value) for value in values])


def call(builder: Any, name: str, result: Any, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def generic(builder: Any, name: str, *args: Value) -> Value:
    """Call one of LLVM's own intrinsics, whose result has the type of its first argument."""
    kind = args[0].type
    suffix = f"v{kind.count}{kind.element}" if isinstance(kind, ir.VectorType) else kind
    return call(builder, f"llvm.{name}.{suffix}", kind, *args)


def lookup_bytes(builder: Any, cpu: set[str], table: Sequence[int], index: Value) -> Value:
    """Return table[index]. The index must be in range, but wraps at 64 with over 16 entries."""
    lanes = index.type.count
    if len(table) > 16 and "avx512vbmi" in cpu:
        entries = constant(I8, _padded(table, 64))
        return call(builder, "llvm.x86.avx512.permvar.qi.512", index.type, entries, index)
    if len(table) > 16:
        index = builder.and_(index, constant(I8, [63] * lanes))
    rows = [_padded(table[at : at + 16], 16) for at in range(0, len(table), 16)]
    if "tbl" in cpu:
        name = f"aarch64.neon.tbl{len(rows)}.v16i8"
        return _piecewise(builder, name, 16, *(constant(I8, row) for row in rows), index)
    if "ssse3" in cpu:
        # A negative index gives 0, so each row of 16 holds its difference from the one before.
        result, before = constant(I8, [0] * lanes), [0] * 16
        for number, row in enumerate(rows):
            change = [new ^ old for new, old in zip(row, before, strict=True)]
            inside = builder.sub(index, constant(I8, [16 * number] * lanes))
            result, before = builder.xor(result, _pshufb(builder, cpu, change, inside)), row
        return result
    entries, result = constant(I8, _padded(table, 64)), index
    for lane in map(I32, range(lanes)):
        entry = builder.extract_element(entries, builder.extract_element(index, lane))
        result = builder.insert_element(result, entry, lane)
    return result


def join(builder: Any, low: Value, high: Value) -> Value:
    """Combine vectors of low and high bytes into a vector of words.

    x86 does so cheaply only within each 16 bytes. The words therefore lie in an order of their
    own, which `narrow` undoes: the first eight lanes of every sixteen, and then the others.
    """
    lanes = low.type.count
    order = constant(I32, [lane + half for lane in _word_order(lanes) for half in (0, lanes)])
    return builder.bitcast(builder.shuffle_vector(low, high, order), ir.VectorType(I16, lanes))


def narrow(builder: Any, cpu: set[str], words: Value) -> Value:
    """Convert words below 0x8000 to bytes, saturating at 127."""
    lanes = words.type.count
    result = ir.VectorType(I8, lanes)
    if "avx2" in cpu:
        name = "avx512.packsswb.512" if "avx512bw" in cpu else "avx2.packsswb"
        halves = (_piece(builder, words, start, lanes // 2) for start in (0, lanes // 2))
        return call(builder, f"llvm.x86.{name}", result, *halves)
    small = builder.trunc(generic(builder, "umin", words, constant(I16, [127] * lanes)), result)
    order = constant(I32, [_word_order(lanes).index(lane) for lane in range(lanes)])
    return builder.shuffle_vector(small, small, order)


def in_word_order(builder: Any, vector: Value) -> Value:
    """Put a vector's lanes in the order that `join` gives."""
    return builder.shuffle_vector(vector, vector, constant(I32, _word_order(vector.type.count)))


def _word_order(lanes: int) -> list[int]:
    return sorted(range(lanes), key=lambda lane: lane & 8)


def funnel(builder: Any, cpu: set[str], high: Value, low: Value, count: Value) -> Value:
    """Shift words left by 0 to 15 bits, given as bytes, and fill them from the top of any `low`."""
    if "avx2" not in cpu or "avx512bw" in cpu:
        count = join(builder, count, count.type(None))
        return generic(builder, "fshl", high, low, count) if low else builder.shl(high, count)
    # AVX2 cannot shift words by different counts, but it can multiply them.
    powers = [1 << bit for bit in range(8)]
    rows = _padded(powers, 16), [0] * 8 + powers
    factor = join(builder, *(_pshufb(builder, cpu, row, count) for row in rows))
    result = builder.mul(high, factor)
    if low:
        result = builder.or_(result, _piecewise(builder, "x86.avx2.pmulhu.w", 16, low, factor))
    return result


def _pshufb(builder: Any, cpu: set[str], row: list[int], index: Value) -> Value:
    width = 64 if "avx512bw" in cpu else 32 if "avx2" in cpu else 16
    name = {64: "avx512.pshuf.b.512", 32: "avx2.pshuf.b", 16: "ssse3.pshuf.b.128"}[width]
    return _piecewise(builder, f"x86.{name}", width, constant(I8, row * (width // 16)), index)


def _piece(builder: Any, vector: Value, start: int, width: int) -> Value:
    if vector.type.count == width:
        return vector
    return builder.shuffle_vector(vector, vector, constant(I32, range(start, start + width)))


def _piecewise(builder: Any, name: str, width: int, *args: Value) -> Value:
    """Apply an instruction of `width` lanes to longer vectors. Shorter ones are passed whole."""
    results = []
    for start in range(0, max(arg.type.count for arg in args), width):
        pieces = [_piece(builder, arg, start, width) for arg in args]
        results.append(call(builder, f"llvm.{name}", pieces[0].type, *pieces))
    while len(results) > 1:
        order = constant(I32, range(2 * results[0].type.count))
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [builder.shuffle_vector(left, right, order) for left, right in pairs]
    return results[0]


def _padded(table: Sequence[int], size: int) -> list[int]:
    return [*table, *[0] * (size - len(table))]
