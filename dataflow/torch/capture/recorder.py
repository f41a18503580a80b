"""Records the operators that a function runs, as a graph with no writes in it.

It stands below autograd, so the backward pass, hooks and custom Functions are PyTorch's own, and
act on the user's real parameters. No operator runs. A write gives its tensor a new node, and each
view of that tensor is taken again when it is next read.
"""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch.fx import Graph, Node

from dataflow.errors import UnimplementedError
from dataflow.torch import internals
from dataflow.torch.capture import mutations, views
from dataflow.torch.capture.expansions import Expansions
from dataflow.torch.capture.generators import Generators
from dataflow.torch.capture.numbers import Numbers
from dataflow.torch.capture.scalars import Scalars
from dataflow.torch.capture.shapes import Shapes
from dataflow.torch.capture.sources import Sources
from dataflow.torch.capture.traced import Memory, Meta, Traced, Value, View, mapped, simplified
from dataflow.torch.refusals import refusal
from dataflow.torch.source import Source
from dataflow.torch.symbols import SYMBOLIC

aten = torch.ops.aten
_UNCHANGED = {aten.detach.default, aten.alias.default, aten.clone.default}
_DRAWS = 2**55
_EXACT = "linalg_", "cholesky", "lu_", "ormqr", "triangular_solve", "euclidean_dist"


class Recorder(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.numbers, self.sources = Numbers(self.graph), Sources()
        self.scalars, self.generators = Scalars(self), Generators()
        # The function's own generator, while an operator draws from it.
        self._seeded: torch.Generator | None = None
        # Gives the value of a tensor that the trace did not make.
        self.lift: Callable[[torch.Tensor], Value]
        self.lift_constant: Callable[[torch.Tensor], Value]
        # Code may catch the error, but the trace is wrong all the same.
        self.refused: UnimplementedError | None = None
        # The trace is only taken for the error that the function raises.
        self.is_explaining = False
        # Runs operators in place of recording them, for as long as it is set.
        self.bypass: Callable[..., Any] | None = None
        self.shapes, self._expansions = Shapes(self.numbers.environment), Expansions(self)
        self.emitted: list[Node] = []
        self.draws = 0
        self._source: Source | None = None

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.bypass:
            return self.bypass(operator, *args, **kwargs)
        if not hasattr(operator, "overloadpacket"):
            self.refuse(f"`{operator}` holds graphs of its own. Write it with ordinary operators.")
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if self._source is not None:
            return self._dispatch(operator, args, kwargs)
        self._source, first = self.sources.current(), len(self.emitted)
        try:
            return self._dispatch(operator, args, kwargs)
        finally:
            self._source = None
            if len(self.emitted) > first:
                self.sources.note_forward(self.emitted[-1])

    def refuse(self, problem: str) -> NoReturn:
        self.refused = self.refused or refusal(problem)
        raise self.refused

    def value_of(self, item: Any) -> Any:
        if isinstance(item, Traced):
            if item.recorder is not self:
                self.refuse("It uses a tensor that an earlier trace left behind. Return that.")
            return item.value
        if isinstance(item, torch.Tensor):
            return self.lift(item)
        return simplified(item) if isinstance(item, SYMBOLIC) else item

    def tensor_of(self, item: Any) -> Any:
        return Traced(item, self) if isinstance(item, Value) else item

    def tensor_at(self, node: Node) -> Traced:
        return Traced(Value(self.shapes.meta(node.meta["val"]), Memory(), node), self)

    def placeholder(self, dtype: torch.dtype, shape: Sequence[Any], strides: Any = None) -> Value:
        meta, node = self.shapes.empty(dtype, shape, strides), self.graph.placeholder("input")
        node.meta["val"] = meta.fake
        return Value(meta, Memory(), node)

    def apply(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """The results of an operator that writes nothing. Values stand for its tensors."""
        if rewrite := views.REWRITES.get(operator):
            return rewrite(self, *args, **kwargs)
        if _is_composite(operator):
            results = self.through(operator.decompose, args, kwargs)
            return mapped(self.value_of, results)
        if _is_view(operator):
            return self.view(operator, args[0], args[1:], kwargs)
        return self._computed(operator, args, kwargs)

    def view(self, operator: Any, parent: Value, rest: Any, kwargs: dict[str, Any]) -> Value:
        args = (parent, *rest)
        meta = self.shapes.of(operator, args, kwargs)
        view = View(parent, operator, tuple(rest), kwargs)
        value = Value(meta, parent.memory, view=view)
        self.read(value)
        return value

    def read(self, value: Value) -> Node:
        view = value.view
        if view and (value.node is None or value.as_of != value.memory.writes):
            result = self._computed(view.operator, (view.parent, *view.arguments), view.keywords)
            value.node, value.as_of = result.node, value.memory.writes
        assert value.node is not None
        return value.node

    def write(self, target: Value, new: Value) -> None:
        while view := target.view:
            target, new = view.parent, views.written_through(self, view, new)
        target.node = self.read(new)
        target.memory.writes += 1

    def resize(self, target: Value, new: Value) -> None:
        """`out=` gives an empty tensor the shape of the result."""
        if target.view or self.read(target).op == "placeholder":
            self.refuse("It resizes a tensor that it did not make. Assign the result instead.")
        target.meta, target.node = new.meta, self.read(new)

    def emit(self, target: Any, args: Any, kwargs: Any, example: Any) -> Node:
        node = self.graph.create_node("call_function", target, args, kwargs, name="op")
        node.meta = {"val": example, "source": self._source or self.sources.current()}
        self.emitted.append(node)
        return node

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        device = kwargs.get("device")
        if device is not None and device.type != "cpu":
            self.refuse(f"It makes a tensor on {device}. Leave tensors on the CPU.")
        if torch.Tag.nondeterministic_seeded in operator.tags and self._seeded is None:
            generator = kwargs.get("generator") or torch.default_generator
            is_default = generator.initial_seed() == torch.initial_seed()
            if not is_default and self.generators.seed_of(generator) is None:
                with internals.no_modes():
                    self.generators.adopt(generator, self.numbers.input(0, generator))
            if self.generators.seed_of(generator) is not None:
                return self._with_seed(generator, operator, args, kwargs)
        if kwargs.get("generator") is not None:
            kwargs = kwargs | {"generator": None}
        if operator in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            is_traced = isinstance(args[0], Traced)
            return args[0] if is_traced else Traced(self.lift_constant(args[0]), self)
        if _is_composite(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        values, keywords = mapped(self.value_of, args), mapped(self.value_of, kwargs)
        if operator is aten._local_scalar_dense.default:
            return self.scalars.item(values[0])
        if operator is aten.equal.default:
            with self:
                same = args[0].shape == args[1].shape
                return same and bool((args[0] == args[1]).all())
        if torch.Tag.inplace_view in operator.tags:
            return self._reshape_in_place(operator, args[0], values, keywords)
        if not operator._schema.is_mutable:
            made = self.apply(operator, *values, **keywords)
            # A view shares its base's count of writes, which an inference tensor cannot have.
            if (
                torch.is_inference_mode_enabled()
                and _is_view(operator)
                and not args[0].is_inference()
            ):
                with torch.inference_mode(False):
                    return mapped(self.tensor_of, made)
            return mapped(self.tensor_of, made)
        others = iter(mutations.mutate(self, operator, values, keywords))
        results = []
        for source in _returned_arguments(operator):
            if source is None:
                results.append(self.tensor_of(next(others)))
            else:
                results.append(args[source] if isinstance(source, int) else kwargs[source])
                if isinstance(source, str) and isinstance(results[-1], Traced):
                    _follow(results[-1])
        return results[0] if len(results) == 1 else tuple(results) or None

    def _with_seed(self, generator: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        seed = self._operand(self.generators.seed_of(generator))
        kwargs = {name: None if x is generator else x for name, x in kwargs.items()}
        first, self._seeded = len(self.emitted), generator
        try:
            results = self._dispatch(operator, args, kwargs)
        finally:
            self._seeded = None
        for node in self.emitted[first:]:
            if "draw" in node.meta:
                node.update_kwarg("generator", seed)
        return results

    def _reshape_in_place(self, operator: Any, tensor: Any, args: Any, kwargs: Any) -> Any:
        name = operator._schema.name.removeprefix("aten::").removesuffix("_")
        if name == "detach":
            return tensor
        if name in ("resize", "resize_as"):
            shape = args[1].meta.shape if name == "resize_as" else tuple(args[1])
            if shape == args[0].meta.shape:
                return tensor
            name = "empty" if 0 in args[0].meta.shape else "view"
            args, kwargs = (args[0], list(shape)), {}
        if name == "set" or not isinstance(tensor, Traced) or not hasattr(aten, name):
            self.refuse(f"{operator} changes the shape or memory of a tensor. Use a view of it.")
        if name == "empty":
            tensor.value = self.apply(aten.empty.memory_format, args[1], dtype=tensor.dtype)
        else:
            pure = getattr(getattr(aten, name), internals.overload_name(operator), None)
            tensor.value = self.apply(pure or getattr(aten, name).int, *args, **kwargs)
        _follow(tensor)
        return tensor

    def _computed(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.overloadpacket is aten.arange:
            args = mapped(lambda x: float(x) if isinstance(x, torch.SymFloat) else x, args)
        if operator in _UNCHANGED:
            return Value(self.shapes.of(operator, args, kwargs), Memory(), self.read(args[0]))
        first = len(self.emitted)
        results = self._expansions.results(operator, args, kwargs)
        if results is NotImplemented:
            unknown = self.shapes.unknown
            metas = self.shapes.of(operator, args, kwargs)
            example = mapped(lambda x: x.fake if isinstance(x, Meta) else x, metas)
            operands = mapped(self._operand, args), mapped(self._operand, kwargs)
            node = self.emit(operator, *operands, example)
            if torch.Tag.nondeterministic_seeded in operator.tags:
                node.meta["draw"] = self._draw()
            results = self._parts(node, metas, self.shapes.unknown > unknown)
        for node in self.emitted[first:] if _is_exact(operator) else ():
            node.meta["source"] = replace(node.meta["source"], is_exact=True)
        if isinstance(results, Value) and not self._seeded:
            self.scalars.note(results, operator, args, kwargs)
        return results

    def _operand(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self.read(item)
        return self.numbers.node(item) if isinstance(item, SYMBOLIC) else item

    def _parts(self, node: Node, metas: Any, has_new_symbols: bool) -> Any:
        if isinstance(metas, list | tuple):
            pick = partial(self.emit, python.getitem)
            return type(metas)(
                self._parts(pick((node, at), {}, node.meta["val"][at]), x, has_new_symbols)
                for at, x in enumerate(metas)
            )
        if isinstance(metas, SYMBOLIC):
            self.numbers.note_computed(metas, lambda: node)
        if not isinstance(metas, Meta):
            return metas
        for axis, size in enumerate(metas.shape if has_new_symbols else ()):
            if isinstance(size, SYMBOLIC):
                measure = partial(self.graph.call_function, aten.sym_size.int, (node, axis))
                self.numbers.note_computed(size, measure)
        return Value(metas, Memory(), node)

    def through(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function that is written on tensors."""
        with internals.below_autograd(), internals.no_modes(), self:
            return function(*mapped(self.tensor_of, args), **mapped(self.tensor_of, kwargs))

    def _draw(self) -> int:
        """It comes from PyTorch's generator, which a checkpoint rewinds to draw the same again."""
        self.draws += 1
        if self._seeded:
            return self.generators.draw(self._seeded)
        if torch.initial_seed() != self.scalars.trace_seed:
            self.refuse("It draws after seeding. Call torch.manual_seed outside the function.")
        with internals.no_modes():
            return int(torch.randint(_DRAWS, (), device="cpu"))


def _follow(tensor: Traced) -> None:
    meta = tensor.value.meta
    internals.set_geometry(tensor, meta.shape, meta.strides, meta.offset)


# Autograd has already taken these apart, unless it is off, as under `inference_mode`.
_is_composite = cache(internals.is_composite)


@cache
def _is_exact(operator: Any) -> bool:
    """Autocast leaves these in float32 too: their products cancel, or feed an inverse."""
    return operator._schema.name.removeprefix("aten::").lstrip("_").startswith(_EXACT)


@cache
def _is_view(operator: Any) -> bool:
    returns = operator._schema.returns
    return len(returns) == 1 and returns[0].alias_info is not None


@cache
def _returned_arguments(operator: Any) -> list[int | str | None]:
    """For each result, the position or keyword of the operand that it is."""
    places = {
        frozenset(x.alias_info.before_set): x.name if x.kwarg_only else at
        for at, x in enumerate(operator._schema.arguments)
        if x.alias_info
    }
    returns = operator._schema.returns
    return [x.alias_info and places[frozenset(x.alias_info.before_set)] for x in returns]
