"""float32 as the upper half of its bits, for gradients on their way between devices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from dataflow import dtypes
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives import elementwise as each

_QUIET_NAN = 0x7FC0


def packed(emit: Builder, value: Node) -> Node:
    """Rounded to the nearest, and a tie to the even one, as uint16."""
    bits = emit(each.Bitcast(dtypes.uint32), value)
    is_odd = emit(each.bitwise_and, emit(each.shift_right, bits, _word(emit, 16)), _word(emit, 1))
    nudged = emit(each.add, bits, emit(each.add, is_odd, _word(emit, 0x7FFF)))
    upper = emit(each.shift_right, nudged, _word(emit, 16))
    # Rounding could carry a NaN's payload into its sign, or leave it with none: an infinity.
    kept = emit(each.Select(), emit(each.equal, value, value), upper, _word(emit, _QUIET_NAN))
    return emit(each.Cast(dtypes.uint16), kept)


def unpacked(emit: Builder, value: Node) -> Node:
    bits = emit(each.shift_left, emit(each.Cast(dtypes.uint32), value), _word(emit, 16))
    return emit(each.Bitcast(dtypes.float32), bits)


def summed(emit: Builder, terms: Sequence[Node]) -> Node:
    """Added in float32, and rounded once."""
    wide = [unpacked(emit, term) for term in terms]
    return packed(emit, reduce(lambda total, term: emit(each.add, total, term), wide))


def _word(emit: Builder, value: int) -> Node:
    return emit.constant(np.array(value, np.uint32))
