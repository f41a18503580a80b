"""Ops from users' own OpenCL kernels."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from dataflow.core.origin import users_line
from dataflow.core.tensor import Tensor
from dataflow.dtypes import as_dtype
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives.custom import CustomOp, Rule

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(r"\b(?:__)?kernel\b[^;{]*?\bvoid\s+(?:__attribute__\s*\(\(.*?\)\)\s*)?(\w+)")


def custom_kernel(
    source: str,
    shape: Rule,
    *,
    function: str | None = None,
    dtype: Any = None,
    arguments: Rule | None = None,
    global_size: Rule | None = None,
    local_size: Rule | Sequence[int] | None = None,
    gradient: Rule | None = None,
    cost: Rule | None = None,
    batched: Sequence[int] = (),
) -> Callable[..., Tensor]:
    """Make an op, `op(*inputs, name=None)`, that runs a kernel written in OpenCL C.

    The kernel takes a global pointer for each input, one for the result, and then the numbers from
    `arguments`. Tensors are row-major. It must write every element of the result, and no input.

    `shape`, `arguments`, `global_size`, `local_size` and `cost` are called with each input's shape.

    - `shape` gives the result's shape. Its element type is `dtype`, or else the first input's.
    - `function` names the kernel, where `source` holds several.
    - `global_size` is by default one work-item for each element of the result.
    - `local_size`, which may also be constant, is by default left to the driver.
    - `gradient(grad, result, *inputs)` gives a tensor, or None, for each input.
    - `cost` gives the count of arithmetic operations, for placing the op.
    - `batched` lists the inputs whose row `i` alone of their rows decides row `i` of the result.
      A strategy may then split those rows among devices. Otherwise the op runs on the whole batch.
    """
    if not isinstance(source, str):
        raise BadTypeError(f"`source` is OpenCL C, as a string, not {source!r:.80}.")
    rules = {"arguments": arguments, "global_size": global_size, "gradient": gradient, "cost": cost}
    for argument, rule in {"shape": shape, **rules}.items():
        if not callable(rule) and (rule is not None or argument == "shape"):
            raise BadTypeError(f"`{argument}` is a function, not {rule!r:.80}.")
    file, line = users_line()
    primitive = CustomOp(
        source=source,
        function=_function_in(source, function),
        defined_at=f"{os.path.basename(file)}:{line}",
        shape=shape,
        dtype=None if dtype is None else as_dtype(dtype),
        arguments=arguments,
        global_size=global_size,
        local_size=local_size,
        derivative=gradient,
        cost=cost,
        batched=tuple(map(operator.index, batched)),
    )

    def op(*inputs: Any, name: str | None = None) -> Tensor:
        if not inputs:
            raise BadValueError("It takes at least one input.")
        if not all(0 <= position < len(inputs) for position in primitive.batched):
            raise BadValueError(f"`batched` is {list(batched)}, but it has {len(inputs)} inputs.")
        return primitive(*map(convert_to_tensor, inputs))

    op.__name__ = primitive.kind
    return composite(primitive.function)(op)


def _function_in(source: str, given: str | None) -> str:
    if given is not None:
        if not (isinstance(given, str) and given.isascii() and given.isidentifier()):
            raise BadValueError(f"`function` is the name of a kernel, not {given!r:.80}.")
        return given
    names = sorted(set(_KERNEL.findall(_COMMENT.sub(" ", source))))
    if len(names) != 1:
        found = f"the kernels {', '.join(names)}" if names else "no `kernel void` function"
        raise BadValueError(f"The source holds {found}. Name the one to run with `function`.")
    return names[0]
