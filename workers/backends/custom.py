"""Builds and binds a user's own kernel.

Each source is a program to itself, so its names clash with no other's, and an error in it spoils
nothing else. The function's parameters are checked against the op, since a wrong one would
otherwise read garbage or crash the worker.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from dataflow import dtypes
from dataflow.dtypes import DType, to_array
from dataflow.errors import BadTypeError, InvalidArgumentError
from dataflow.primitives.custom import CustomKernel
from placement.fusion.kernel import Kernel
from workers.backends.base import Call

_INTEGERS = {"char": 8, "short": 16, "int": 32, "long": 64}
_TYPES = {
    **{name: dtypes.as_dtype(f"int{bits}") for name, bits in _INTEGERS.items()},
    **{f"u{name}": dtypes.as_dtype(f"uint{bits}") for name, bits in _INTEGERS.items()},
    "half": dtypes.float16,
    "float": dtypes.float32,
    "double": dtypes.float64,
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_NAMES |= {dtypes.bool: "uchar", dtypes.bfloat16: "ushort"}
_SPACE = cl.kernel_arg_address_qualifier
# What pyopencl writes around the driver's log.
_AROUND_THE_LOG = re.compile(r"\A.*?Build on [^\n]*\n|\(options: .*\Z", re.DOTALL)


def custom_in(kernel: Kernel) -> CustomKernel | None:
    primitive = kernel.body[-1].primitive
    return primitive if isinstance(primitive, CustomKernel) else None


def bind_custom(
    call: Call, device: cl.Device, build: Callable[[str], cl.Program]
) -> tuple[cl.Kernel, tuple[int, ...], Any]:
    """The call's function with its arguments set, and its global and local sizes."""
    kernel, custom = call.kernel, custom_in(call.kernel)
    assert custom is not None
    function = _function(custom, build)
    operands = [kernel.behind_reshapes(value) for value in kernel.body[-1].operands]
    buffers = [(call.inputs[value], kernel.inputs[value].dtype) for value in operands]
    buffers.append((call.outputs[0], custom.type.dtype))
    if function.num_args != len(buffers) + len(custom.arguments):
        raise InvalidArgumentError(
            f"{custom.label} has {function.num_args} parameters, but is given {len(operands)} "
            f"for its inputs, 1 for its result and {len(custom.arguments)} from `arguments`."
        )
    for number, (memory, dtype) in enumerate(buffers):
        _Parameter(custom, function, number).set_buffer(memory, dtype)
    for number, value in enumerate(custom.arguments, len(buffers)):
        _Parameter(custom, function, number).set_number(value)
    return function, custom.global_size, _local_size(custom, function, device)


def _function(custom: CustomKernel, build: Callable[[str], cl.Program]) -> cl.Kernel:
    try:
        program = build(f'#line 1 "source"\n{custom.source}\n')
    except cl.Error as error:
        if error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
            raise
        log = _AROUND_THE_LOG.sub("", str(error)).strip()
        lines = dict(enumerate(custom.source.split("\n"), 1))
        named = sorted({int(number) for number in re.findall(r"\bsource:(\d+):", log)} & set(lines))
        # Some drivers quote the lines themselves.
        quoted = "".join(f"\n{n:4} | {lines[n]}" for n in named if lines[n].strip() not in log)
        raise InvalidArgumentError(f"{custom.label} does not compile:\n{log}{quoted}") from None
    names = program.kernel_names.split(";")
    if custom.function not in names:
        raise InvalidArgumentError(
            f"{custom.label} is not in its source, which has {', '.join(names) or 'no kernel'}."
        )
    return cl.Kernel(program, custom.function)


class _Parameter:
    def __init__(self, custom: CustomKernel, function: cl.Kernel, number: int) -> None:
        self._function, self._number = function, number
        info = cl.kernel_arg_info
        declared = str(function.get_arg_info(number, info.TYPE_NAME))
        self._space = function.get_arg_info(number, info.ADDRESS_QUALIFIER)
        self._is_vector = bool(re.search(r"\d", declared))
        # None for a type with a name of the user's own, which must be taken on trust.
        self._dtype = _TYPES.get(re.sub(r"nsigned |[\d* ]+$", "", declared))
        name = function.get_arg_info(number, info.NAME)
        self._said = f"{custom.label} has the parameter `{declared} {name}`"

    def set_buffer(self, memory: cl.Buffer, dtype: DType) -> None:
        fits = self._dtype is None or _NAMES[self._dtype] == _NAMES[dtype]
        if not fits or self._space not in (_SPACE.GLOBAL, _SPACE.CONSTANT):
            raise InvalidArgumentError(
                f"{self._said} for a tensor of {dtype}, which takes a `global {_NAMES[dtype]} *`."
            )
        self._function.set_arg(self._number, memory)

    def set_number(self, value: Any) -> None:
        problem = f"{self._said}, which cannot take the argument {value!r}."
        if self._space != _SPACE.PRIVATE or (self._dtype and self._is_vector):
            raise InvalidArgumentError(problem)
        try:
            self._function.set_arg(self._number, to_array(value, self._dtype).flat[0])
        except (BadTypeError, cl.Error):
            raise InvalidArgumentError(problem) from None


def _local_size(
    custom: CustomKernel, function: cl.Kernel, device: cl.Device
) -> tuple[int, ...] | None:
    """Refused now if it is wrong, since a launch may come after the run has committed."""
    info, size = cl.kernel_work_group_info, custom.local_size
    required = tuple(function.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device))
    if any(required) and (size is None or (*size, 1, 1)[:3] != required):
        raise InvalidArgumentError(
            f"{custom.label} requires the local size {required}, not {size}."
        )
    most = function.get_work_group_info(info.WORK_GROUP_SIZE, device)
    sides = device.max_work_item_sizes
    if size and (math.prod(size) > most or any(a > b for a, b in zip(size, sides, strict=False))):
        raise InvalidArgumentError(
            f"{custom.label} has the local size {size}, but {device.name} allows it {most} "
            f"work-items, within {tuple(sides)}."
        )
    if function.get_work_group_info(info.LOCAL_MEM_SIZE, device) > device.local_mem_size:
        raise InvalidArgumentError(
            f"{custom.label} needs more than the {device.local_mem_size:,} bytes of local memory "
            f"that {device.name} has."
        )
    return size
