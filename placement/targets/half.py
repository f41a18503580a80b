"""float16 and bfloat16 are storage types on every target: no kernel accumulates in them.

A product reads such operands as they are and gives float32. Any other sum reads them through a cast
to float32, which fuses into it. Either result is then rounded once. This precedes sharding, so that
the partial sums of devices and of micro-batches are added in float32 too.
"""

from __future__ import annotations

from dataflow import dtypes
from dataflow.dtypes import DType
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.passes.scatters import separate_scatter
from dataflow.primitives.base import Contraction, Primitive
from dataflow.primitives.elementwise import Cast, Elementwise
from dataflow.primitives.standalone import needs_opencl
from dataflow.support import switches

_DEEPEST_VIEW = 6


def widen(computation: Computation) -> Computation:
    if not _has_halves(computation):
        return computation
    computation = rewrite(computation, _read_halves)
    if not any(map(_accumulates_halves, computation.nodes)):
        return computation
    if not switches.enabled("simplify"):
        return rewrite(computation, _in_float32)
    # Readers of one value share its cast. Merging also joins scatters that were kept apart.
    return rewrite(rewrite(computation, _in_float32, exhaustive=True), separate_scatter)


def unwidened(emit: Rewriter, x: Node) -> Node | None:
    """The same numbers in half precision, if `x` is such a value's cast, or a view of that."""
    return _on_halves(emit, x) if _half_behind(emit, x, _DEEPEST_VIEW) else None


def _half_behind(emit: Rewriter, x: Node, depth: int) -> DType | None:
    if x.type.dtype is not dtypes.float32 or not (depth and emit.may_absorb(x)):
        return None
    if isinstance(x.primitive, Cast):
        return x.inputs[0].type.dtype if _is_half(x.inputs[0]) else None
    views = x.inputs if x.primitive.moves_only else ()
    found = {_half_behind(emit, source, depth - 1) for source in views}
    return found.pop() if len(found) == 1 else None


def _on_halves(emit: Rewriter, x: Node) -> Node:
    if isinstance(x.primitive, Cast):
        return x.inputs[0]
    return emit(x.primitive, *(_on_halves(emit, source) for source in x.inputs))


@rule(op(Primitive, where=lambda node: node.primitive.multiplicands))
def _read_halves(emit: Rewriter, node: Node) -> Node | None:
    """A product of values that were cast to float32 is the same without the casts."""
    primitive, inputs = node.primitive, node.inputs
    halves = {at: _half_behind(emit, inputs[at], _DEEPEST_VIEW) for at in primitive.multiplicands}
    half = next(filter(None, halves.values()), None)
    if half is None or (len(set(halves.values())) > 1 and not isinstance(primitive, Contraction)):
        return None
    operands = [_on_halves(emit, x) if halves.get(at) else x for at, x in enumerate(inputs)]
    return emit(primitive.mixed(half), *operands)


def _has_halves(computation: Computation) -> bool:
    return any(map(_is_half, computation.nodes))


def _is_half(node: Node) -> bool:
    return node.type.dtype.is_half


def _accumulates_halves(node: Node) -> bool:
    primitive = node.primitive
    if not any(map(_is_half, node.inputs)) or isinstance(primitive, Elementwise):
        return False
    if primitive.moves_only or primitive.host_only or primitive.effect or needs_opencl(primitive):
        return False
    if kept := primitive.multiplicands:
        others = (x for number, x in enumerate(node.inputs) if number not in kept)
        return any(map(_is_half, (node, *others)))
    return primitive.flops(node.type, *node.operand_types) > 0


@rule(op(Primitive, where=_accumulates_halves))
def _in_float32(emit: Rewriter, node: Node) -> Node:
    primitive, kept = node.primitive, node.primitive.multiplicands
    if half := next((node.inputs[x].type.dtype for x in kept if _is_half(node.inputs[x])), None):
        primitive = primitive.mixed(half)
    operands = (x if number in kept else _widened(emit, x) for number, x in enumerate(node.inputs))
    return Cast(node.type.dtype).lower(emit, emit(primitive, *operands))


def _widened(emit: Rewriter, x: Node) -> Node:
    return emit(Cast(dtypes.float32), x) if _is_half(x) else x
