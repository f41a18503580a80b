"""Operations and their values, as users hold them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from dataflow.api.missing import Explaining
from dataflow.core import shapes
from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorShape, TensorType
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError

if TYPE_CHECKING:
    from dataflow.core.graph import Graph
    from dataflow.primitives.base import Primitive


class Operation(Explaining):
    """A node of a Graph. Running one runs it for its effect and gives None."""

    def __init__(
        self,
        graph: Graph,
        index: int,
        primitive: Primitive,
        inputs: tuple[Tensor, ...],
        control_inputs: tuple[Operation, ...],
        origin: Origin,
    ) -> None:
        self.graph = graph
        self.inputs = inputs
        self.control_inputs = control_inputs
        self.outputs: tuple[Tensor, ...] = ()
        # Operations are numbered as they are built, so each follows all that it depends on.
        self._index = index
        self._primitive = primitive
        self._origin = origin
        self._follows_write = False
        # Another op was built around its value, so a feed could no longer replace that.
        self._was_folded = False
        self._body: Any = None  # the branch or loop body that holds it

    @property
    def name(self) -> str:
        """Its full name, which is unique in its graph."""
        return self._origin.name

    @property
    def device(self) -> str:
        """The device that was asked for, or "". `Session.plan` tells where the op runs."""
        return str(self._origin.request.name) if self._origin.request else ""

    def run(self, feed_dict: Any = None, session: Any = None) -> None:
        """Run it in a Session, by default the enclosing one."""
        (session or self.graph._default_session()).run(self, feed_dict)

    def __repr__(self) -> str:
        return f"<df.Operation '{self.name}'>"


@cache
def _op(module: str, name: str) -> Callable[..., Tensor]:
    """The ops are built on this module, so the operators find theirs when first used."""
    return getattr(import_module(f"dataflow.ops.{module}"), name)


def _operator(name: str, *, swap: bool = False, module: str = "math") -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        return _op(module, name)(*(reversed(operands) if swap else operands))

    return method


class Tensor(Explaining):
    """The value that an op will have when a Session runs it. `==` compares identity."""

    # With this, `array * tensor` is left to the tensor.
    __array_ufunc__ = None

    def __init__(self, op: Operation, type: TensorType) -> None:
        self.op = op
        self._type = type

    @property
    def graph(self) -> Graph:
        """The graph that holds it."""
        return self.op.graph

    @property
    def name(self) -> str:
        """Its op's name, then `:0`."""
        return f"{self.op.name}:0"

    @property
    def device(self) -> str:
        """The device that its op asked for, or the empty string."""
        return self.op.device

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._type.dtype

    @property
    def shape(self) -> TensorShape:
        """Its shape, as far as that is known while building."""
        return TensorShape(self._type.shape)

    @property
    def ndim(self) -> int | None:
        """Its number of axes, or None if that is unknown."""
        return self.shape.rank

    def get_shape(self) -> TensorShape:
        """`shape`."""
        return self.shape

    def set_shape(self, shape: Any) -> None:
        """Add to what is known of the shape. It is checked when the tensor is run."""
        self._type = self._type.with_shape(shapes.merge(self._type.shape, shapes.as_shape(shape)))

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        """Its value in a Session, by default the enclosing one."""
        return (session or self.graph._default_session()).run(self, feed_dict)

    def _like(self, value: Any) -> Tensor:
        """A constant of this tensor's type, in its graph."""
        with self.graph.as_default():
            return _op("creation", "constant")(value, self.dtype)

    def _as_seen_after(self, before: Sequence[Operation]) -> Tensor:
        """What an op that follows `before` reads. Only a variable's value depends on that."""
        return self

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", swap=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swap=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", swap=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", swap=True)
    __xor__, __rxor__ = _operator("logical_xor"), _operator("logical_xor", swap=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")
    __matmul__ = _operator("matmul", module="linalg")
    __rmatmul__ = _operator("matmul", module="linalg", swap=True)
    __getitem__ = _operator("subscript", module="indexing.slicing")

    def __bool__(self) -> NoReturn:
        raise BadTypeError(
            f"'{self.name}' has no value until a Session runs it, so Python cannot test it. "
            "Use df.cond or df.where to choose, or `is not None` to see if it exists."
        )

    def __iter__(self) -> Iterator[Tensor]:
        shape = self._type.shape
        if not shape or shape[0] is None:
            raise BadTypeError(f"Cannot iterate over '{self.name}', which is {self._type}.")
        return (self[row] for row in range(shape[0]))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise BadTypeError(
            f"'{self.name}' cannot be changed in place. Use df.tensor_scatter_nd_update or "
            "df.where for a new tensor, or `variable[key].assign(value)`."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BadTypeError(f"'{self.name}' has no value until a Session runs it.")

    def __repr__(self) -> str:
        return f"<df.{type(self).__name__} '{self.name}' {self._type}>"


def needed(roots: Iterable[Operation], fed: Iterable[Tensor] = ()) -> list[Operation]:
    """The ops that running `roots` takes, in building order. A fed tensor's op needs no other."""
    given, found = {tensor.op for tensor in fed}, set(roots)
    pending = list(found)
    for op in pending:
        if op in given:
            continue
        for tensor in op._primitive.needs(op):
            if tensor.op not in found:
                found.add(tensor.op)
                pending.append(tensor.op)
        for other in op.control_inputs:
            if other not in found:
                found.add(other)
                pending.append(other)
    return sorted(pending, key=attrgetter("_index"))
