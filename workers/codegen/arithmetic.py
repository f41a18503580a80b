"""C for one elementwise primitive, on scalars or on vectors.

In a register a bool is an int: 0 or 1 as a scalar, and 0 or -1 in each lane of a vector, which is
what OpenCL's comparisons give. A float16 or a bfloat16 is a float, rounded after each op.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.dtypes import DType
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Bitcast, Cast, Function, Philox, Select
from dataflow.support import switches
from workers.codegen.source import c_type, render

_SIGNED = {1: dtypes.int8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}
_UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}


# In float32 these are ours: within three units in the last place, the same bits on every device,
# and several times faster than PoCL's.
_OWN_MATH = {"exp", "sigmoid", "tanh", "erf"}
_EXACT_IN_HALF = {"copy", "negative", "absolute", "relu", "maximum", "minimum"}


def computed_as(dtype: DType) -> DType:
    return dtypes.float32 if dtype.is_half else dtype


def register_type(dtype: DType, width: int = 1) -> str:
    return c_type(dtypes.int32 if dtype.is_bool else computed_as(dtype), width)


def load(buffer: str, offset: str, dtype: DType, width: int = 1, is_aligned: bool = False) -> str:
    """C for `width` neighbours in global memory, as a register holds them.

    A GPU moves them in one instruction only if it is told that they are aligned.
    """
    if dtype is dtypes.bfloat16:
        bits = load(buffer, offset, dtypes.uint16, width, is_aligned)
        return f"float_of_bfloat{_lanes(width)}({bits})"
    if dtype is dtypes.float16:
        name = "vloada_half" if is_aligned and width > 1 else "vload_half"
        return f"{name}{_lanes(width)}(0, (global const half *){buffer} + {offset})"
    if width == 1:
        return f"{buffer}[{offset}]"
    text = f"vload{width}(0, {buffer} + {offset})"
    if is_aligned:
        text = f"*(global const {c_type(dtype, width)} *)({buffer} + {offset})"
    return f"-convert_int{width}({text})" if dtype.is_bool else text


def store(
    value: str, buffer: str, offset: str, dtype: DType, width: int = 1, is_aligned: bool = False
) -> str:
    """The statement that does the reverse of `load`. A bfloat16 must be rounded already."""
    if dtype is dtypes.bfloat16:
        bits = f"bfloat_bits{_lanes(width)}({value})"
        return store(bits, buffer, offset, dtypes.uint16, width, is_aligned)
    if dtype is dtypes.float16 and width == 1:
        return f"vstore_half_rte({value}, 0, (global half *){buffer} + {offset});"
    if dtype is dtypes.float16:
        # PoCL 3.1's vstore_halfN may crash unless its address is aligned to the whole vector.
        bits = f"ushort{width} bits; vstore_half{width}_rte({value}, 0, (private half *)&bits);"
        return f"{{ {bits} {store('bits', buffer, offset, dtypes.uint16, width, is_aligned)} }}"
    if width == 1:
        return f"{buffer}[{offset}] = {value};"
    if dtype.is_bool:
        value = f"convert_uchar{width}({value}) & (uchar)1"
    if is_aligned:
        return f"*(global {c_type(dtype, width)} *)({buffer} + {offset}) = {value};"
    return f"vstore{width}({value}, 0, {buffer} + {offset});"


def _lanes(width: int) -> str:
    return str(width) if width > 1 else ""


def literal(value: Any, dtype: DType) -> str:
    dtype = computed_as(dtype)
    if dtype.is_floating:
        if math.isinf(value):
            return f"({c_type(dtype)}){'-' if value < 0 else ''}INFINITY"
        return f"{float(value)!r}{'f' if dtype.size == 4 else ''}"
    if dtype.is_integer and value and value in (dtype.min, dtype.max):
        return f"{c_type(dtype).upper().replace('SHORT', 'SHRT')}_{'MAX' if value > 0 else 'MIN'}"
    return str(int(value))


def splat(scalar: str, dtype: DType, width: int) -> str:
    if width == 1:
        return scalar
    return f"({register_type(dtype, width)})({'-' if dtype.is_bool else ''}{scalar})"


def apply(
    primitive: Primitive,
    operands: Sequence[str],
    dtype: DType,
    width: int,
    helpers: dict[str, None],
) -> str:
    """`dtype` is the last operand's. Functions that the C calls are added to `helpers`."""
    if isinstance(primitive, Cast) and (half := primitive.dtype).is_half:
        is_direct = dtype is dtypes.float64 and half is dtypes.float16
        source = dtype if is_direct else dtypes.float32
        text = apply(Cast(source), operands, dtype, width, helpers)
        return _rounded(text, source, half, width, helpers)
    if dtype.is_half:
        text = apply(primitive, operands, dtypes.float32, width, helpers)
        rounds = isinstance(primitive, Function) and not primitive.predicate
        if rounds and primitive.kind not in _EXACT_IN_HALF:
            return _rounded(text, dtypes.float32, dtype, width, helpers)
        return text
    match primitive:
        case Function():
            return _function(primitive, operands, dtype, width, helpers)
        case Select():
            condition, a, b = operands
            if width > 1 and not dtype.is_bool and dtype.size != 4:
                condition = f"convert_{c_type(_SIGNED[dtype.size], width)}({condition})"
            return f"{condition} ? {a} : {b}"
        case Cast():
            return _cast(operands[0], dtype, primitive.dtype, width)
        case Bitcast():
            return f"as_{c_type(primitive.dtype, width)}(({c_type(dtype, width)})({operands[0]}))"
    assert isinstance(primitive, Philox)
    if width == 4:
        helpers[render("philox_words.cl", n="")] = None
    helpers[render("philox.cl", n=_lanes(width))] = None
    return f"philox{_lanes(width)}({', '.join(operands)})"


def _rounded(value: str, source: DType, half: DType, width: int, helpers: dict[str, None]) -> str:
    if half is dtypes.bfloat16:
        return f"round_bfloat{_lanes(width)}({value})"
    helpers[render("round_half.cl", source=c_type(source), n=_lanes(width))] = None
    return f"half_of_{c_type(source, width)}({value})"


def _function(
    function: Function, operands: Sequence[str], dtype: DType, width: int, helpers: dict[str, None]
) -> str:
    if function.name in _OWN_MATH and dtype is dtypes.float32 and switches.enabled("own_math"):
        for name in ("exp", function.name):
            helpers[render("own_math.cl", name=name, n=_lanes(width))] = None
        return f"own_{function.name}_{c_type(dtype, width)}({operands[0]})"
    template = next(text for kinds, text in function.c.items() if dtype.dtype.kind in kinds)

    def filled(names: Sequence[str], width: int) -> str:
        # C would promote a narrow unsigned scalar to a signed int, which may overflow.
        unsigned = _UNSIGNED[max(dtype.size, 4) if width == 1 else dtype.size]
        return template.format(
            *names, T=register_type(dtype, width), U=c_type(unsigned, width), bits=8 * dtype.size
        )

    if "return" not in template:
        text = filled(operands, width)
        return _mask(text, dtype, width) if function.predicate else text
    names = "abc"[: len(operands)]
    for lanes in sorted({1, width}):
        helper = render(
            "function.cl",
            name=function.name,
            operands=names,
            body=filled(names, 1),
            scalar=register_type(dtype),
            width=lanes,
        )
        helpers[helper] = None
    return f"{function.name}_{register_type(dtype, width)}({', '.join(operands)})"


def _mask(comparison: str, compared: DType, width: int) -> str:
    """A vector comparison's lanes are as wide as its operands'."""
    if width == 1 or compared.is_bool or compared.size == 4:
        return comparison
    return f"convert_int{width}({comparison})"


def _cast(x: str, source: DType, target: DType, width: int) -> str:
    if source is target:
        return x
    name, old = c_type(target, width), c_type(source, width)
    if target.is_bool:
        return _mask(f"{x} != ({old})0", source, width)
    if source.is_floating and target.is_integer:
        return f"convert_{name}_sat({x} == {x} ? {x} : ({old})0)"
    if width == 1:
        return f"({name}){x}"
    if source.is_bool:
        return apply(Select(), (x, f"({name})1", f"({name})0"), target, width, {})
    return f"convert_{name}({x})"
