"""PyTorch's private names, in one place, so that a new version is checked in one place."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import DispatchKey
from torch._decomp import decomposition_table as decomposition_table
from torch._decomp.decompositions import (
    upsample_compute_output_size as upsample_compute_output_size,
)
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.fx.experimental.sym_node import SymNode as SymNode
from torch.fx.experimental.symbolic_shapes import (
    TLS,
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._sympy.printers import PythonPrinter as PythonPrinter
from torch.utils.data.dataloader import _BaseDataLoaderIter

DataLoaderIterator = _BaseDataLoaderIter


def symbolic_function(name: str) -> Any:
    """The form of one of `math`'s functions that a trace of symbolic floats holds."""
    return getattr(torch, f"_sym_{name}")


@contextmanager
def python_kernel(operator: Any, kernel: Callable[..., Any]) -> Iterator[None]:
    """Give the Python dispatcher this definition of an operator, above autograd.

    PyTorch's own runs where it gives NotImplemented, and under the transforms of `torch.func`.
    """

    def define(*arguments: Any, **keywords: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            result = kernel(*arguments, **keywords)
            if result is not NotImplemented:
                return result
        own = before.get(DispatchKey.Autograd) or partial(operator._op_dk, composite)
        return own(*arguments, **keywords)

    before, composite = operator.py_kernels, DispatchKey.CompositeImplicitAutograd
    try:
        operator.py_kernels = before | {DispatchKey.AutogradCPU: define, composite: define}
        operator._dispatch_cache.clear()
        yield
    finally:
        operator.py_kernels = before
        operator._dispatch_cache.clear()


# Functions that a trace replaces, each as its module and its name.
CAUSAL_MASK_TEST = torch.nn.modules.transformer, "_detect_is_causal_mask"
PAD_PACKED_SEQUENCE = torch._VF, "_pad_packed_sequence"


def assume(*conditions: Any) -> None:
    """Tell a trace what holds of sizes that depend on data."""
    for condition in conditions:
        torch._check(condition)


def has_gradient_watchers(tensor: torch.Tensor) -> bool:
    return tensor.retains_grad or bool(tensor._backward_hooks)


def writes_to(tensor: torch.Tensor) -> int | None:
    """None under `inference_mode`, which keeps no count."""
    return None if tensor.is_inference() else tensor._version


def is_composite(operator: torch._ops.OperatorBase) -> bool:
    """Whether PyTorch itself always writes it in other operators, before autograd sees it."""
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    name, has_kernel = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, torch._C.DispatchKey.CompositeImplicitAutograd)
        and not has_kernel(name, torch._C.DispatchKey.CPU)
    )


# Tensors and their memory.

JIT_TRACER = vars(torch.jit._trace)
no_torch_function = torch._C._disabled_torch_function_impl
plain_tensors = torch._C.DisableTorchFunctionSubclass
set_negation = torch._C._set_neg
references_to = torch.Tensor._use_count  # type: ignore[attr-defined]


def storage_address(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def tensors_on(storage: Any) -> int:
    """The storage's Python object is one of its users."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a sparse tensor, and for a subclass that stands for other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and torch._C._has_storage(tensor)


def before_negated_copies(action: Callable[[Any, Any], None]) -> object:
    """Call it with the operands of each `copy_` that has a lazily negated one, while this lives."""
    copy, library = torch.ops.aten.copy_.default, torch.library.Library("aten", "IMPL")

    def kernel(keys: Any, target: Any, source: Any, *others: Any) -> Any:
        action(target, source)
        return copy.redispatch(keys.remove(DispatchKey.Negative), target, source, *others)

    # It takes the place of a kernel that only falls through.
    with warnings.catch_warnings(action="ignore"):
        library.impl(copy, kernel, "Negative", with_keyset=True, allow_override=True)
    return library


def script_attributes(module: torch.ScriptModule) -> list[tuple[str, Any]]:
    """Those of its submodules too."""
    return torch._C._jit_debug_module_iterators(module)["named_attributes_r"]  # type: ignore[attr-defined]


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def wrapper_tensor(kind: Any, shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=torch.device("cpu")
    )


def set_geometry(wrapper: torch.Tensor, shape: Any, strides: Any, offset: Any) -> None:
    """Change what a wrapper tensor says of itself. Python dispatch does not see it."""
    with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.set_.source_Storage_storage_offset(
            wrapper, wrapper.untyped_storage(), offset, shape, strides
        )


# Tracing.

MODULE_CALL = torch.nn.Module._call_impl.__code__
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
no_modes = _disable_current_modes
NO_SHAPE_RULE = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
DataDependent = GuardOnDataDependentSymNode
tensor_of_numbers = torch._refs.tensor


def overloads(packet: Any) -> list[Any]:
    return [getattr(packet, name) for name in packet.overloads()]


def overload_name(operator: Any) -> str:
    return operator._overloadname


def running_backward_step() -> int | None:
    """Autograd's number for the part of a backward pass that is running, if one is."""
    if torch._C._current_graph_task_id() < 0:
        return None
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def latest_backward_step() -> int:
    return torch.autograd._get_sequence_nr() - 1


def backward_steps_of(tensor: torch.Tensor) -> Iterator[int]:
    """Those that a backward pass from it would run, but for the additions to `.grad`."""
    return (node._sequence_nr() for node in _history(tensor) if node.next_functions)


def leaves_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Those to whose `.grad` a backward pass from it would add."""
    return (x.variable for x in _history(tensor) if type(x) is torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def _history(tensor: torch.Tensor) -> Iterator[Any]:
    pending: list[Any] = [tensor.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += (x for x, _ in node.next_functions)


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextmanager
def compiling(flag: bool) -> Iterator[None]:
    """What `torch.compiler.is_compiling` says. Libraries then skip their checks of values."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, flag
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextmanager
def plain_convolutions() -> Iterator[None]:
    """PyTorch picks among its CPU libraries by the batch size, which would then hold a trace."""
    before = torch._C._get_mkldnn_enabled(), torch._C._get_nnpack_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_nnpack_enabled(False)
        yield
    finally:
        torch._C._set_mkldnn_enabled(before[0])
        torch._C._set_nnpack_enabled(before[1])


def state_initialiser(optimizer: torch.optim.Optimizer) -> Any:
    """What makes one of PyTorch's optimisers' state, given a group and some lists to fill."""
    return getattr(optimizer, "_init_group", None)


class _ShapeEnvironment(ShapeEnv):
    def _get_user_frame(self) -> FrameType:
        """Only its logs name the line, and to find the user's it would import most of Inductor."""
        return sys._getframe(1)


def shape_environment() -> ShapeEnv:
    return _ShapeEnvironment(duck_shape=False, should_record_events=False)


def fake_mode(environment: ShapeEnv) -> FakeTensorMode:
    mode = FakeTensorMode(shape_env=environment, allow_fallback_kernels=True)
    # The tracer has a cache of its own, with cheaper keys.
    mode.cache_enabled = False
    return mode


def new_symbol(environment: ShapeEnv, hint: Any, is_size: bool) -> Any:
    source = ConstantSource(f"input{len(environment.var_to_range)}")
    make = environment.create_symbol if is_size else environment.create_unspecified_symbol
    symbol = make(hint, source, DimDynamic.DYNAMIC)
    wrap = environment.create_symintnode if type(hint) is int else environment.create_symfloatnode
    return wrap(symbol, hint=hint)


def unknown_number(environment: ShapeEnv, dtype: torch.dtype) -> Any:
    with environment.ignore_fresh_unbacked_symbols():
        if dtype.is_floating_point:
            return environment.create_unbacked_symfloat()
        if dtype is torch.bool:
            return environment.create_unbacked_symbool()
        return environment.create_unbacked_symint()


def symbolic_node(expression: Any, environment: ShapeEnv, kind: type) -> SymNode:
    return SymNode(expression, environment, kind, None)


_ARITHMETIC = ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_REFLECTED = ("radd", "rsub", "rmul", "truediv", "rtruediv", "pow", "rpow")
# The methods whose results follow from their operands and from what the trace has assumed so far.
PURE_METHODS = {
    SymNode: (
        *_ARITHMETIC,
        *("mod", "int_floordiv", "sym_max", "sym_and", "sym_or", "sym_not", "maybe_as_int"),
        *("guard_bool", "guard_or_false", "guard_or_true", "statically_known_true", "expect_true"),
        *("wrap_int", "wrap_float"),
    ),
    torch.SymFloat: tuple(f"__{name}__" for name in (*_ARITHMETIC, *_REFLECTED)),
}


def remembered(method: Callable[..., Any], environment: ShapeEnv) -> Callable[..., Any]:
    """One of those, worked out once. It calls no Python, since each call is traced, and so slow."""
    results: dict[Any, Any] = {}
    guards, replacements = environment.guards, environment.replacements

    def once(*operands: Any) -> Any:
        key: list[Any] = [len(guards), len(replacements), environment.num_deferred_runtime_asserts]
        for operand in operands:
            node = operand.node if type(operand) in (torch.SymFloat, torch.SymInt) else operand
            if type(node) is SymNode and node.shape_env is environment:
                # Comparing two expressions runs Python. The result keeps this one alive.
                key += id(node._expr), node.pytype
            elif type(node) in (int, float, bool, str):
                key.append(repr(node))
            else:
                return method(*operands)
        if getattr(TLS, "suppress_guards", False):
            return method(*operands)
        if (known := results.get(tuple(key))) is None:
            known = results[tuple(key)] = method(*operands), operands
        return known[0]

    return once


def hints(environment: ShapeEnv) -> dict[Any, Any]:
    """The value that each symbol for a size or an input has in the call that is being traced."""
    return dict(environment.backed_var_to_val)


def made_symbols(mode: Any) -> bool:
    """Whether the last operator's result has a size that only the data can tell."""
    fresh = mode.shape_env.pending_fresh_unbacked_symbols
    if not fresh:
        return False
    fresh.clear()
    # A fake tensor remembers such a size, and many tensors share one fake.
    mode.epoch += 1
    return True


def deferred_checks(environment: ShapeEnv) -> list[Any]:
    return [x.expr for each in environment.deferred_runtime_asserts.values() for x in each]


@contextmanager
def quiet_shape_rules() -> Iterator[None]:
    """They log each error that they raise."""
    names = (
        "_subclasses.fake_tensor",
        "fx.experimental.symbolic_shapes",
        "fx.experimental.sym_node",
    )
    loggers = [logging.getLogger(f"torch.{x}") for x in (*names, "fx.experimental.recording")]
    loggers = [x for x in loggers if not x.disabled]
    try:
        for logger in loggers:
            logger.disabled = True
        yield
    finally:
        for logger in loggers:
            logger.disabled = False


# torch.compile.

is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
data_address = torch._C._data_address  # type: ignore[attr-defined]
dispatch_modes = _get_current_dispatch_mode_stack
ITEM = torch.ops.aten._local_scalar_dense.default


def make_copy_on_write(tensor: torch.Tensor) -> bool:
    """False if PyTorch did not allocate its memory."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def is_static_input(value: Any) -> bool:
    """Whether Dynamo has marked it as a module's buffer, or the user as staying at one address."""
    return hasattr(value, "_dynamo_static_input_type")


def is_dynamo_construct(target: Any) -> bool:
    return (
        isinstance(target, torch._ops.HigherOrderOperator) or target is torch._C._set_grad_enabled
    )


def gives_views(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.is_view


def is_unwritten(example: torch.Tensor) -> bool:
    return not example.is_inference() and example._version == 0


def hint_of(size: Any) -> int | None:
    """The value that a size had when it was traced, if the data does not decide it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def restart_dynamo() -> None:
    # This kind also forgets the graph breaks that the first analysis met.
    raise torch._dynamo.exc.UnspecializeRestartAnalysis(restart_reason="tensors changed class")


def split_by_autograd(forward: Any, backward: Any) -> Any:
    """A backend that hands each pass to its compiler, which gives a function of the inputs.

    Its partition takes a weight's views again in the backward pass. The default one would save
    them, and so copy each weight out and back.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_compiler
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return aot_autograd(
        fw_compiler=make_boxed_compiler(forward),
        bw_compiler=make_boxed_compiler(backward),
        partition_fn=min_cut_rematerialization_partition,
    )
