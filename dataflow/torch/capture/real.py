"""The real tensors that a trace meets, which are the function's state, and their gradients.

The user's objects keep their own tensors. Each is given a placeholder when an operator first takes
it. What Python does to a tensor without an operator is caught by replacing that attribute.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from dataflow.torch import internals
from dataflow.torch.capture import views
from dataflow.torch.capture.arrays import TracedArray
from dataflow.torch.capture.patches import on_this_thread, patched
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.capture.traced import Traced, Value
from dataflow.torch.state import cells, watched
from dataflow.torch.state.cells import Cell, Geometry
from dataflow.torch.symbols import SYMBOLIC

_GRAD: Any = torch.Tensor.grad
_DATA: Any = torch.Tensor.data
_READ_MEMORY = ("__array__", "__dlpack__", "__reduce_ex__", "apply_", "map_")
_BASIC_INDEXES = {int, torch.SymInt, slice, type(None), type(Ellipsis)}
_CLEARS_GRADIENTS = {"torch.optim.optimizer", "torch.nn.modules.module"}


@dataclass
class Lifted:
    """A cell, as the trace has used it."""

    cell: Cell
    root: Value
    placeholder: Node
    tensors: list[torch.Tensor] = field(default_factory=list)
    # What `.data =` has put in its place.
    replacement: Value | None = None


@dataclass
class Gradient:
    owner: torch.Tensor
    before: torch.Tensor | None
    # Whether the trace depends on there having been one. None until that is settled.
    matters: bool | None = None
    # Whether Python has looked at it, other than to clear it.
    is_read: bool = False


@dataclass(eq=False)
class Element:
    """The value of some one-element tensors on the host, which are all equal."""

    tensors: list[torch.Tensor]


class RealTensors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        recorder.lift, recorder.lift_constant = self.lift, self._constant
        self.lifted: dict[Cell, Lifted] = {}
        self.gradients: dict[int, Gradient] = {}
        self.constants: dict[Node, torch.Tensor] = {}
        # Tensors over NumPy's memory that the function made, which nothing else keeps alive.
        self.kept: list[torch.Tensor] = []
        # Tensors that always hold the same number as each other, such as Adam's steps, by id.
        self.families: dict[int, Hashable] = {}
        # The ids of those that may be other tensors in the next call.
        self.movable: set[int] = set()
        self._elements: dict[Hashable, tuple[Element, Any]] = {}
        self._values: dict[int, Value] = {}
        self._leaves: list[torch.Tensor] = []
        self._undo = ExitStack()

    def lift(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self._values:
            with internals.no_modes(), internals.plain_tensors():
                self._values[id(tensor)] = self._lifted(tensor)
        return self._values[id(tensor)]

    def is_lifted(self, tensor: torch.Tensor | None) -> bool:
        return id(tensor) in self._values

    def is_buffer(self, lifted: Lifted) -> bool:
        """Whether it is one untrained tensor, the same in each call, that is written in place."""
        first = lifted.tensors[0]
        is_fixed = lifted.replacement is None and id(first) not in self.movable
        is_trained = any(x.requires_grad for x in lifted.tensors)
        return is_fixed and not is_trained and lifted.cell.is_all_of(first)

    def gradient(self, owner: torch.Tensor) -> Gradient:
        if id(owner) not in self.gradients:
            before = _GRAD.__get__(owner)
            self.gradients[id(owner)] = Gradient(owner, None if type(before) is Traced else before)
            self.movable.add(id(before))
        found = self.gradients[id(owner)]
        if found.matters is None and (
            _GRAD.__get__(owner) is not found.before or self.is_lifted(found.before)
        ):
            found.matters = True
        return found

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        with ExitStack() as stack:

            def replace(owner: Any, name: str, ours: Any) -> None:
                stack.enter_context(
                    patched(owner, name, on_this_thread(getattr(owner, name), ours))
                )

            get, put = (_GRAD.__get__, self._get_grad), (_GRAD.__set__, self._set_grad)
            grad = property(on_this_thread(*get), on_this_thread(*put), _GRAD.__delete__)
            data = property(_DATA.__get__, on_this_thread(_DATA.__set__, self._set_data))
            stack.enter_context(patched(torch.Tensor, "grad", grad))
            stack.enter_context(patched(torch.Tensor, "data", data))
            for name, ours in {
                "tolist": self._tolist,
                "numpy": self._numpy,
                **dict.fromkeys(("__getitem__", "__setitem__"), _indexed),
                "__deepcopy__": self._deepcopy,
                **dict.fromkeys(_READ_MEMORY, self._refuse_memory),
            }.items():
                replace(torch.Tensor, name, ours)
            for name in ("tensor", "as_tensor", "asarray", "from_numpy"):
                replace(torch, name, self._convert)
            yield

    def undo(self) -> None:
        """Leave each real tensor as it was."""
        self._undo.close()
        # Adding a traced loss to a total in place has tied the total to the trace's autograd graph.
        for tensor in self._leaves:
            if not tensor.is_leaf:
                base = internals.base_of(tensor)
                (tensor if base is None else base).detach_()
        for each in self.gradients.values():
            if _GRAD.__get__(each.owner) is not each.before:
                _GRAD.__set__(each.owner, each.before)

    def _lifted(self, tensor: torch.Tensor) -> Value:
        recorder = self._recorder
        if problem := cells.unsupported(tensor):
            recorder.refuse(f"A tensor {problem}")
        if tensor.is_conj() or tensor.is_neg():
            recorder.refuse("A tensor is a lazy conjugate. Call `resolve_conj()` on it beforehand.")
        cell, geometry = cells.cell_of(tensor), Geometry.of(tensor)
        if cell not in self.lifted:
            root = recorder.placeholder(*cell.layout[:3])
            self.lifted[cell] = Lifted(cell, root, recorder.read(root))
            stays_put = not (tensor.requires_grad or id(tensor) in self.movable)
            if cell.nbytes == tensor.itemsize and stays_put:
                recorder.scalars.declare(root, lambda: self._element(tensor))
        lifted = self.lifted[cell]
        lifted.tensors.append(tensor)
        if tensor.is_leaf:
            self._leaves.append(tensor)
            self.gradient(tensor)
        else:
            self._undo.callback(tensor.register_hook(self._refuse_gradient).remove)
        if geometry == cell.layout:
            return lifted.root
        if geometry.dtype != cell.layout.dtype:
            recorder.refuse("Two tensors of unlike types share memory. Clone one of them.")
        return views.strided(recorder, lifted.root, *geometry[1:])

    def _constant(self, tensor: torch.Tensor) -> Value:
        """What `torch.tensor` or `torch.from_numpy` has just made."""
        if not tensor.untyped_storage().resizable():
            self.kept.append(tensor)
            return self.lift(tensor)
        with internals.no_modes():
            value = self._recorder.placeholder(tensor.dtype, tuple(tensor.shape))
            self.constants[self._recorder.read(value)] = tensor
            if tensor.numel() == 1 and not tensor.is_complex():
                number = tensor.item()
                self._recorder.scalars.declare_constant(value, number)
        return value

    def _element(self, tensor: torch.Tensor) -> Any:
        with internals.no_modes():
            watched.use(tensor)
            number = tensor.item()
        key = self.families.get(id(tensor), id(tensor)), tensor.dtype, number
        if key not in self._elements:
            element = Element([])
            hint = int(number) if isinstance(number, bool) else number
            self._elements[key] = element, self._recorder.numbers.input(hint, element)
        element, symbol = self._elements[key]
        element.tensors.append(tensor)
        return symbol

    def _get_grad(self, original: Any, tensor: torch.Tensor) -> Any:
        if type(tensor) is not Traced and tensor.is_leaf:
            gradient, caller = self.gradient(tensor), sys._getframe(2)
            is_clearing = (
                caller.f_code.co_name == "zero_grad"
                and caller.f_globals["__name__"] in _CLEARS_GRADIENTS
            )
            gradient.is_read |= not is_clearing
            if gradient.matters is None:
                gradient.matters = not (is_clearing and caller.f_locals["set_to_none"])
        return original(tensor)

    def _set_grad(self, original: Any, tensor: torch.Tensor, value: Any) -> None:
        if type(tensor) is not Traced:
            gradient = self.gradient(tensor)
            gradient.matters = bool(gradient.matters)
        original(tensor, value)

    def _set_data(self, original: Any, tensor: torch.Tensor, data: torch.Tensor) -> None:
        recorder = self._recorder
        old, new = recorder.value_of(tensor), recorder.value_of(data)
        if (old.meta.dtype, old.meta.shape) != (new.meta.dtype, new.meta.shape):
            recorder.refuse(
                "It gives a tensor another shape or type through `.data`. Do that outside it."
            )
        if isinstance(tensor, Traced):
            tensor.value = new
            return
        lifted = self.lifted[cells.cell_of(tensor)]
        self._values[id(tensor)] = new
        lifted.replacement = None if new.root is lifted.root else new
        if Geometry.of(tensor) != lifted.cell.layout:
            recorder.refuse("It sets `.data` of a view. Write it with `.data.copy_(...)`.")

    def _tolist(self, original: Any, tensor: torch.Tensor) -> Any:
        node = self._recorder.read(self._recorder.value_of(tensor))
        if node in self.constants:
            with internals.no_modes():
                return original(self.constants[node])
        return (
            [self._tolist(original, x) for x in tensor.unbind()] if tensor.dim() else tensor.item()
        )

    def _numpy(self, original: Any, tensor: torch.Tensor, *, force: bool = False) -> Any:
        if tensor.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad. Detach it first.")
        return TracedArray(tensor.detach())  # type: ignore[arg-type]

    def _deepcopy(self, original: Any, tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def _convert(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's own would read the numbers in a list, and so fix them in the trace."""
        data = args[0] if args else None
        if type(data) is TracedArray:
            data = data.tensor
            return (
                data if original.__name__ == "from_numpy" else original(data, *args[1:], **kwargs)
            )
        if not isinstance(data, torch.Tensor) and any(
            isinstance(x, (*SYMBOLIC, torch.Tensor)) for x in internals.tree_leaves(data)
        ):
            kwargs.pop("copy", None)
            if len(args) > 1:
                kwargs["dtype"] = args[1]
            return internals.tensor_of_numbers(data, **kwargs)
        return original(*args, **kwargs)

    def _refuse_memory(self, original: Any, *_: Any, **__: Any) -> None:
        self._recorder.refuse(
            f"`{original.__name__}` needs a tensor's elements before the step has run. Use "
            "PyTorch's operators, or do this outside the function."
        )

    def _refuse_gradient(self, _: torch.Tensor) -> None:
        self._recorder.refuse(
            "The backward pass reaches a tensor that was computed outside the function. Compute it "
            "inside, pass it as an argument, or detach it."
        )


def _indexed(original: Any, tensor: torch.Tensor, index: Any, *value: Any) -> Any:
    """PyTorch's own indexing would fix a symbolic position, where `select` does not."""
    items = list(index) if type(index) is tuple else [index]
    kinds = list(map(type, items))
    if torch.SymInt not in kinds or not set(kinds) <= _BASIC_INDEXES:
        return original(tensor, index, *value)
    takes_axis = [x is not None and x is not Ellipsis for x in items]
    at = kinds.index(torch.SymInt)
    is_from_end = type(Ellipsis) in kinds[:at]
    axis = -sum(takes_axis[at:]) if is_from_end else sum(takes_axis[:at])
    return _indexed(original, tensor.select(axis, items.pop(at)), tuple(items), *value)
