"""Looking up bytes in a table that is held in registers, four entries to a lane."""

import struct
from collections.abc import Sequence

from tensmith.dtypes import int32
from tensmith.loops import expr as E
from tensmith.loops.expr import Apply, Expr
from tensmith.sym import ceil_div
from tensmith.target import Target


def expand(lookup: Apply, target: Target) -> Expr:
    assert isinstance(lookup.detail, tuple)
    index = E.cast(lookup.args[0], int32)
    word = _pick(struct.unpack("<64i", bytes(lookup.detail)), index >> 2, target)
    return E.cast(word >> (index << 3 & 24), lookup.dtype)


def _pick(words: Sequence[int], index: Expr, target: Target) -> Expr:
    """By the low bits of `index`. Each bit above those that the target's instruction reads costs a select."""
    half, lanes = len(words) // 2, target.lanes(int32)
    if half == 0:
        return E.const(words[0], int32)
    if target.permute and half == lanes:
        low, high = (E.const(tuple(part), int32) for part in (words[:half], words[half:]))
        return _permuted(target.permute, low, high, index)
    return E.select(E.equal(index & half, 0), _pick(words[:half], index, target), _pick(words[half:], index, target))


def _permuted(intrinsic: str, low: Expr, high: Expr, index: Expr) -> Expr:
    """For any number of lanes, where the instruction takes one full vector."""
    lanes, count = low.lanes, index.lanes
    if count == lanes:
        return E.intrinsic(intrinsic, int32, lanes, low, index, high)
    width = lanes if count < lanes else ceil_div(count, 2 * lanes) * lanes
    halves = (E.shuffle(index, index, [(start + i) % count for i in range(width)]) for start in (0, width))
    first, second = (_permuted(intrinsic, low, high, half) for half in halves)
    return E.shuffle(first, second, range(count))
