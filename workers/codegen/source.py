"""What a generator is told about a device, and what it returns.

    generate(kernel, target) -> tuple[Stage, ...]

The stages run in order. A generator writes only each one's body; the signature is written here:

    kernel void name(global const float *restrict in0, ..., global float *restrict out0, ...,
                     global uchar *restrict scratch, const int rows, ...)

`inN` and `outN` follow `Kernel.inputs` and `Kernel.outputs`; bool is uchar, a half float ushort.
`scratch` holds the kernel's `scratch_bytes`. A buffer that the stage never names is left out.
Stages with the same text share one compiled function, so whatever varies with the batch size
belongs in `arguments`. Any other size is written with `size`, which makes it an argument too if it
is symbolic. FP_CONTRACT is off: write `fma` where it is wanted.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

import jinja2
import numpy as np

from dataflow.core.shapes import Size
from dataflow.dtypes import DType, as_dtype
from dataflow.primitives.pooling import Pooling
from dataflow.support.symbolic.example import Example, SpecialisationError, current_example
from dataflow.support.symbolic.size import Symbolic, varies
from placement.fusion.kernel import Kernel
from workers.codegen.template_cache import TemplateCache

Schedule = Literal["cpu", "gpu"]
ALONE: tuple[int, ...] = ()

_INTEGER_NAMES = {1: "char", 2: "short", 4: "int", 8: "long"}
_SIZE = re.compile(r"SIZE<(-?\d+)\|([^<>]*)>")
_ANY_SIZE = re.compile(r"SIZE<(#?)(-?\d+)\|([^<>]*)>")
# Every OpenCL device takes 1,024 bytes of parameters.
_MOST_PARAMETERS = 128
_VECTOR_BUILTIN = re.compile(r"\b((vload|vstore|convert_[a-z]+)(2|4|8|16))\b")
_BFLOAT_FUNCTION = re.compile(r"\b(?:float_of_bfloat|bfloat_bits|round_bfloat)(\d*)\(")


@dataclass(frozen=True)
class Target:
    schedule: Schedule
    vector_width: int = 8  # float32 lanes in one of the device's registers: 1 on most GPUs
    compute_units: int = 1
    max_work_group_size: int = 256
    local_memory: int = 32 << 10  # bytes
    float64: bool = True
    driver: str = ""  # for a CPU, "pocl", "intel" or "oclgrind"; any other gets plain OpenCL C
    # The function will serve many sizes, so its text should depend on them as little as it can.
    # It must add in the same order either way: replicas may differ in which they were given.
    sizes_vary: bool = False
    # What tuning measured: a kind of product, a GPU tile's name, and its speed.
    rates: tuple[tuple[str, str, float], ...] = ()
    # The vendor-specific paths that a generator may take. See `workers/backends/features.py`.
    features: tuple[str, ...] = ()
    vendor: str = ""  # for a GPU, "nvidia", "amd" or "intel" if it is one of theirs
    has_fma: bool = True  # otherwise its driver's `fma` is a long function of integers

    @property
    def is_clang(self) -> bool:
        """Whether the driver is known to take Clang's extensions."""
        return self.driver in ("pocl", "intel")

    def lanes(self, dtype: DType) -> int:
        """How many elements of this type to work on at once."""
        return max(self.vector_width * 4 // max(dtype.size, 4), 1)


class Generation(Example):
    """The context in which a kernel with symbolic sizes is written."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(sizes)
        # The number by which the text refers to each symbolic size.
        self.numbers: dict[Symbolic, int] = {}


@dataclass(frozen=True)
class SymbolicScalar:
    """Stands for the NumPy scalar that a size will be or, for a float, whose bits it will be."""

    size: Symbolic
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Argument:
    """A by-value parameter. Its C type is that of the NumPy scalar, such as `np.int32(rows)`."""

    name: str
    value: np.generic | SymbolicScalar
    constant: int | None = None  # the kernel's value that it gives, if that is a constant


@dataclass(frozen=True)
class Stage:
    """One launch. In `body` and `functions`, SELF is replaced by the stage's unique name."""

    label: str  # an identifier that says what it does, never a user's text
    body: str
    global_size: tuple[int, ...]
    # It is part of the source, because PoCL compiles again for each size: keep to a few.
    # With ALONE, each work-item is a group to itself, and the body has `id0`, `id1` and `id2`.
    local_size: tuple[int, ...]
    arguments: tuple[Argument, ...] = ()
    functions: str = ""  # top-level C that is this stage's own
    helpers: tuple[str, ...] = ()  # top-level C that stages share, kept once in a program
    in_place: bool = False  # an output may be an input's buffer, so nothing is `restrict`
    inputs: tuple[int, ...] | None = None  # the inputs that in0, in1... stand for, if not in order
    packs: bool = False  # it only copies the filters into scratch, where later stages leave them
    copies: bool = False  # it only copies in0 to out0, so it is left out where they are one buffer
    features: tuple[str, ...] = ()  # those of the target's that it uses
    # A GPU product's kind that tuning knows it by, and its tiles from the chosen one down.
    kind: str = ""
    tiles: tuple[str, ...] = ()
    attributes: str = ""  # of its function, beside the size of its work-groups


@dataclass(frozen=True)
class Definition:
    """A stage's whole OpenCL function. Its name is a digest of its text."""

    name: str
    text: str
    helpers: tuple[str, ...]
    # Its leading parameters, as positions in the list of inputs, then outputs, then scratch.
    buffers: tuple[int, ...]
    # If its work-items run alone, the arguments with which it does nothing.
    idle_arguments: tuple[np.generic | None, ...] | None = None


def size(value: Size, meaning: str) -> str:
    """C for a size: a literal, or else an argument of the kernel's index type.

    So it may not size an array. Those with one value and one `meaning` share an argument.
    """
    if not varies(value):
        return f"SIZE<{value}|{meaning}>"
    numbers = _symbolic_numbers()
    return f"SIZE<#{numbers.setdefault(value, len(numbers))}|>"


def literal_unless_symbolic(value: Size) -> str:
    return size(value, "") if varies(value) else str(value)


def count(name: str, value: Size, integer: type[np.int32 | np.int64]) -> Argument:
    """An argument of the index type. A range's step, or a shard's first row, may need more."""
    if integer is np.int32 and not -(1 << 31) < value < 1 << 31:
        integer = np.int64
    return Argument(
        name, SymbolicScalar(value, np.dtype(integer)) if varies(value) else integer(value)
    )


def with_literal_sizes(text: str) -> str:
    return _SIZE.sub(r"\1", text)


def with_arguments(
    kernel: Kernel, stage: Stage, target: Target, meanings: Container[str] | None = None
) -> Stage:
    """For its symbolic sizes and, if it has room, for all the others or those of these meanings."""
    marks = {
        mark[0]: list(_symbolic_numbers())[int(mark[2])] if mark[1] else int(mark[2])
        for mark in _ANY_SIZE.finditer(stage.functions + stage.body)
        if mark[1] or meanings is None or mark[3] in meanings
    }
    buffers = len(stage.inputs or kernel.inputs) + len(kernel.outputs) + 1
    room = _MOST_PARAMETERS - buffers - len(stage.arguments)
    if len(marks) > room:
        marks = {mark: value for mark, value in marks.items() if varies(value)}
    if marks and len(marks) > room:
        raise SpecialisationError(next(iter(marks.values())))
    if not marks:
        return stage
    integer = index_type(kernel, target)
    lifted = {mark: count(f"size{n}", marks[mark], integer) for n, mark in enumerate(marks)}
    body, functions = (
        _ANY_SIZE.sub(lambda x: lifted[x[0]].name if x[0] in lifted else x[0], text)
        for text in (stage.body, stage.functions)
    )
    arguments = (*stage.arguments, *lifted.values())
    return replace(stage, body=body, functions=functions, arguments=arguments)


def _symbolic_numbers() -> dict[Symbolic, int]:
    generation = current_example()
    assert isinstance(generation, Generation)
    return generation.numbers


def define(kernel: Kernel, stage: Stage) -> Definition:
    inputs = range(len(kernel.inputs)) if stage.inputs is None else stage.inputs
    first_output = len(kernel.inputs)
    offered = [
        (f"in{n}", f"const {c_type(kernel.inputs[i].dtype)}", i) for n, i in enumerate(inputs)
    ]
    for n, value in enumerate(kernel.outputs):
        offered.append((f"out{n}", c_type(kernel.type_of(value).dtype), first_output + n))
    offered.append(("scratch", "uchar", first_output + len(kernel.outputs)))
    body, functions = map(with_literal_sizes, (stage.body, stage.functions))
    scalars = tuple((each.name, each.value.dtype) for each in stage.arguments)
    text_alone = replace(stage, body=body, functions=functions, global_size=(), arguments=())
    return _defined(text_alone, tuple(offered), scalars)


@lru_cache(1024)
def _defined(
    stage: Stage,
    offered: tuple[tuple[str, str, int], ...],
    scalars: tuple[tuple[str, np.dtype[Any]], ...],
) -> Definition:
    """`offered` has each buffer's name, element type and position."""
    words = set(re.findall(r"\w+", stage.body + stage.functions))
    used = [buffer for buffer in offered if buffer[0] in words]
    restrict = "" if stage.in_place else "restrict "
    declared = {name: f"global {type} *{restrict}{name}" for name, type, _ in used}
    declared |= {name: f"const {c_type(as_dtype(kind))} {name}" for name, kind in scalars}
    text = render(
        "kernel.cl",
        functions=stage.functions.strip(),
        body=indented(stage.body),
        parameters=declared,
        attributes=stage.attributes,
        group=stage.local_size and (*stage.local_size, 1, 1)[:3],
    )
    digest = hashlib.sha256("".join((text, *stage.helpers)).encode()).hexdigest()
    name = f"{stage.label}_{digest[:16]}"
    idle = (*(None for _ in used), *(kind.type(0) for _, kind in scalars))
    return Definition(
        name,
        text.replace("SELF", name),
        stage.helpers,
        tuple(position for _, _, position in used),
        idle if stage.local_size == ALONE else None,
    )


def program_source(definitions: list[Definition], target: Target) -> str:
    helpers = dict.fromkeys(helper for each in definitions for helper in each.helpers)
    text = "\n".join((*helpers, *dict.fromkeys(each.text for each in definitions)))
    widths = sorted(set(_BFLOAT_FUNCTION.findall(text)))
    text = "".join(render("bfloat16.cl", n=n) for n in widths) + text
    builtins = sorted(set(_VECTOR_BUILTIN.findall(text)))
    return f"{render('preamble.cl', target=target, builtins=builtins)}\n{text}"


def c_type(dtype: DType, width: int = 1) -> str:
    """The type that holds `width` elements in memory. For half floats it is their bits."""
    if dtype.is_floating and dtype.size > 2:
        name = "float" if dtype.size == 4 else "double"
    else:
        name = ("" if dtype.dtype.kind == "i" else "u") + _INTEGER_NAMES[dtype.size]
    return name if width == 1 else f"{name}{width}"


def index_type(kernel: Kernel, target: Target) -> type[np.int32 | np.int64]:
    """An integer that holds any offset in the kernel, with room for a tile's overrun.

    A narrow one saves a GPU registers, and gains a CPU nothing.
    """
    if target.schedule == "cpu":
        return np.int64
    reaches = [type.size for type in (*kernel.inputs, *(step.type for step in kernel.body))]
    for step in kernel.body:
        if isinstance(pool := step.primitive, Pooling):
            # A window may reach far into padding, which no tensor holds.
            window = pool.window
            reaches += [
                4 * taps * apart for taps, apart in zip(pool.taps, window.dilations, strict=True)
            ]
            reaches += [4 * stride for stride in window.strides]
            if not isinstance(window.padding, str):
                reaches += [4 * sum(pads) for pads in window.padding]
    return np.int32 if all(reach < 1 << 30 for reach in reaches) else np.int64


def render(template: str, **names: Any) -> str:
    """Fill in a template from any of the `templates` folders. Lines that start with % are Jinja."""
    writers = {"sized": size, "literal": literal_unless_symbolic}
    return _environment().get_template(template).render(writers | names)


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(sorted(Path(__file__).parent.glob("**/templates"))),
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="%",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        bytecode_cache=TemplateCache(),
    )


def indented(body: str) -> str:
    """Indent by braces, so that generators can nest pieces of text freely."""
    lines, depth = [], 1
    for line in filter(None, map(str.strip, body.splitlines())):
        lines.append("    " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines)
