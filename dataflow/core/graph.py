"""The graph that users build, and the scopes that it is built in.

A graph only grows. Each operation is numbered after all that it depends on, so building order is
a topological order, and it is also the order in which unordered writes to a variable apply.
"""

from __future__ import annotations

import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from dataflow.core.device_names import DeviceName, DeviceRequest
from dataflow.core.origin import Origin, Phase, Precision, users_line
from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import BadTypeError, BadValueError, FinalizedError, UnknownNameError
from dataflow.primitives.base import Primitive
from dataflow.primitives.flow import Body
from dataflow.primitives.state import Assign, Placeholder, ReadAfter
from dataflow.support import limits

if TYPE_CHECKING:
    from dataflow.core.variables import Variable

T = TypeVar("T")


class GraphKeys:
    """The names of the standard collections."""

    GLOBAL_VARIABLES = VARIABLES = "variables"
    TRAINABLE_VARIABLES = "trainable_variables"
    GLOBAL_STEP = "global_step"
    SUMMARIES = "summaries"
    LOCAL_VARIABLES = "local_variables"
    METRIC_VARIABLES = "metric_variables"
    MODEL_VARIABLES = "model_variables"
    MOVING_AVERAGE_VARIABLES = "moving_average_variables"
    LOSSES = "losses"
    REGULARIZATION_LOSSES = "regularization_losses"
    UPDATE_OPS = "update_ops"
    TRAIN_OP = "train_op"
    WEIGHTS = "weights"
    BIASES = "biases"
    ACTIVATIONS = "activations"


@dataclass
class ProgramOrder:
    """What a block has done so far, when its ops are to act in the order that they are built."""

    effects: list[Operation] = field(default_factory=list)
    last_write: dict[str, Operation] = field(default_factory=dict)


@dataclass(frozen=True)
class Scope:
    """What an op inherits from the `with` blocks around it."""

    prefix: str = ""
    request: DeviceRequest | None = None
    colocated_with: tuple[Operation, ...] = ()
    control_inputs: tuple[Operation, ...] = ()
    # The op being differentiated.
    forward: str | None = None
    # The library function that the user called, while it runs.
    function: str | None = None
    # The branch or loop body being built.
    body: Body | None = None
    # For each body being differentiated, what gives its tensors, or just their shapes.
    residuals: Mapping[Body, Callable[[Tensor, bool], Tensor]] = field(default_factory=dict)
    program: ProgramOrder | None = None
    # What random ops go by in place of their names.
    stream: str | None = None
    # An importer gives the file and line of the program that it reads, and that line's phase.
    line: tuple[str, int] | None = None
    phase: Phase = Phase.FORWARD
    precision: Precision | None = None


class _Stack(threading.local):
    """A list that each thread has its own of."""

    def __init__(self) -> None:
        self.items: list[Any] = []

    @contextmanager
    def holding(self, item: Any) -> Iterator[Any]:
        self.items.append(item)
        try:
            yield item
        finally:
            # An InteractiveSession may have joined, or left, in the meantime.
            last = len(self.items) - 1
            del self.items[next(at for at in range(last, -1, -1) if self.items[at] is item)]


class Graph:
    """A set of operations. New ones join the graph of their operands, or else the default graph."""

    def __init__(self) -> None:
        self.seed: int | None = None
        # Stands in for a seed.
        self._entropy = secrets.randbits(62)
        # The variables that count the runs of random ops with no seed.
        self._unseeded: set[str] = set()
        self._operations: list[Operation] = []
        self._by_name: dict[str, Operation] = {}
        self._uses_of_name: dict[str, int] = {}
        self._variables: dict[str, Variable] = {}
        # The variables whose initial values read others, each with the names of those.
        self._dependants: list[tuple[str, frozenset[str]]] = []
        # ONNX weights that are computed from another, under the names that variables would have.
        self._tied_weights: dict[str, str] = {}
        self._collections: dict[str, list[Any]] = {}
        self._has_streams = self._has_bodies = self._has_had_session = False
        self._is_final = False
        self._attachments: dict[type, Any] = {}
        self._scopes = _Stack()
        self._sessions = _Stack()
        self._lock = threading.RLock()

    def as_default(self) -> AbstractContextManager[Graph]:
        """A context in which this is the thread's default graph."""
        return _defaults.holding(self)

    def name_scope(self, name: str | None) -> AbstractContextManager[str]:
        """Prefix new ops' names. A name that ends in "/" is taken as it is; None resets."""
        if name is not None and not isinstance(name, str):
            raise BadTypeError(f"A name is a string, not {name!r}.")
        prefix = name or ""
        if prefix and not prefix.endswith("/"):
            prefix = self._unique_name(prefix) + "/"
        return self._within(prefix, prefix=prefix)

    def device(self, name: str | None, *, soft: bool = False) -> AbstractContextManager[None]:
        """Pin new ops to a device or, when `soft`, hint at one. None lifts an outer request."""
        if name is None:
            return self._within(request=None)
        asked, outer = DeviceName.parse(name), self._scope.request
        if asked == DeviceName():
            return self._within()
        request = DeviceRequest(asked.within(outer.name) if outer else asked, soft)
        return self._within(request=request)

    def colocate_with(self, op: Tensor | Operation) -> AbstractContextManager[None]:
        """Keep new ops on the same device as `op`."""
        return self._within(colocated_with=(*self._scope.colocated_with, self._operation(op)))

    def control_dependencies(self, control_inputs: Iterable[Any] | None) -> AbstractContextManager:
        """Run new ops only with, and after, these. None lifts the outer dependencies."""
        if control_inputs is None:
            return self._within(control_inputs=())
        added = map(self._operation, control_inputs)
        return self._within(control_inputs=(*self._scope.control_inputs, *added))

    def finalize(self) -> None:
        """Make it an error to add an op, as a training loop may do by mistake."""
        self._is_final = True

    @property
    def finalized(self) -> bool:
        """Whether `finalize` was called."""
        return self._is_final

    def get_name_scope(self) -> str:
        """The prefix of new ops' names, without its last "/"."""
        return self._scope.prefix.removesuffix("/")

    def get_operations(self) -> list[Operation]:
        """Every op, in the order that they were built."""
        return list(self._operations)

    def get_operation_by_name(self, name: str) -> Operation:
        """The op of this full name."""
        if name not in self._by_name:
            raise UnknownNameError(f"The graph has no op named {name!r}.")
        return self._by_name[name]

    def get_tensor_by_name(self, name: str) -> Tensor:
        """The value of the op "x", for the name "x:0"."""
        if not name.endswith(":0"):
            raise BadValueError(f"{name!r} names no tensor. The value of op 'x' is named 'x:0'.")
        op = self.get_operation_by_name(name.removesuffix(":0"))
        if not op.outputs:
            raise UnknownNameError(f"The op {op.name!r} has no value.")
        return op.outputs[0]

    def add_to_collection(self, name: str, value: Any) -> None:
        """Append any value to the named collection."""
        self._collections.setdefault(name, []).append(value)

    def add_to_collections(self, names: str | Iterable[str], value: Any) -> None:
        """Append a value once to each of the named collections."""
        for name in dict.fromkeys([names] if isinstance(names, str) else names):
            self.add_to_collection(name, value)

    def get_collection(self, name: str, scope: str | None = None) -> list[Any]:
        """A collection's items; with `scope`, those whose names match that regular expression."""
        items = self._collections.get(name, [])
        return [x for x in items if not scope or re.match(scope, getattr(x, "name", ""))]

    def get_collection_ref(self, name: str) -> list[Any]:
        """The collection itself, to change in place."""
        return self._collections.setdefault(name, [])

    def clear_collection(self, name: str) -> None:
        """Empty the named collection."""
        self._collections.pop(name, None)

    def __reduce__(self) -> NoReturn:
        raise BadTypeError(
            "copy.deepcopy and pickle cannot copy a graph, nor a Model, layer or tensor that is "
            "built in one. Build another Model and call `other.set_weights(model.get_weights())`. "
            "To store one, use `save_weights` or `export`."
        )

    def _outside(self) -> AbstractContextManager[None]:
        """Build outside every branch, loop body and control dependency. Names and devices stay."""
        return self._within(body=None, residuals={}, control_inputs=(), forward=None, program=None)

    @contextmanager
    def _in_program_order(self) -> Iterator[list[Operation]]:
        """Let reads see the block's earlier writes. It gives the block's effects, to run."""
        program = ProgramOrder()
        with self._within(program=program):
            yield program.effects

    def _undo_effects(self) -> Callable[[], None]:
        """A function to call if what is built from here on is thrown away, and must not run."""
        program = self._scope.program or ProgramOrder()
        effects, written = len(program.effects), dict(program.last_write)

        def undo() -> None:
            del program.effects[effects:]
            program.last_write = written

        return undo

    def _attached(self, kind: type[T]) -> T:
        """The graph's one instance of `kind`."""
        with self._lock:
            if kind not in self._attachments:
                self._attachments[kind] = kind()
            return self._attachments[kind]

    @property
    def _scope(self) -> Scope:
        return self._scopes.items[-1] if self._scopes.items else _OUTERMOST

    @contextmanager
    def _within(self, given: Any = None, /, **changes: Any) -> Iterator[Any]:
        with self._scopes.holding(replace(self._scope, **changes)):
            yield given

    def _default_session(self) -> Any:
        if not self._sessions.items:
            raise BadValueError("No Session is open here. Pass one, or use `with df.Session():`.")
        return self._sessions.items[-1]

    def _operation(self, item: Any) -> Operation:
        op = item.op if isinstance(item, Tensor) else item
        if not isinstance(op, Operation):
            raise BadTypeError(f"Expected a tensor or an op, but got {item!r:.80}.")
        if op.graph is not self:
            raise BadValueError(f"{op._origin} belongs to another graph.")
        return op

    def _unique_name(self, name: str) -> str:
        if not isinstance(name, str) or ":" in name:
            raise BadValueError(f"{name!r} cannot name an op: a name is a string with no colon.")
        base = unique = self._scope.prefix + name
        with self._lock:
            while unique in self._uses_of_name:
                unique = f"{base}_{self._uses_of_name[base]}"
                self._uses_of_name[base] += 1
            self._uses_of_name[unique] = 1
        return unique

    def _add(self, primitive: Primitive, operands: Sequence[Tensor] = ()) -> Tensor:
        """Add an op that has a value."""
        result = primitive.infer(*(operand._type for operand in operands))
        limits.check_type(result)
        op = self._add_operation(primitive, operands)
        op.outputs = (Tensor(op, result),)
        return op.outputs[0]

    def _visible(self, tensor: Tensor, shape_only: bool = False) -> Tensor:
        """The tensor itself or, in the gradient of the body that holds it, its residual."""
        body, scope = self._operation(tensor)._body, self._scope
        if body is None or body.encloses(scope.body):
            return tensor
        if body not in scope.residuals:
            raise _hidden(tensor.op)
        return scope.residuals[body](tensor, shape_only)

    def _add_operation(self, primitive: Primitive, operands: Sequence[Tensor] = ()) -> Operation:
        if self._is_final:
            raise FinalizedError("The graph was finalised, so no op can be added to it.")
        limits.OPS.check(len(self._operations) + 1, "Another op")
        scope = self._scope
        if scope.body and isinstance(primitive, Placeholder):
            with self._outside():
                return self._add_operation(primitive, operands)
        if self._has_bodies:
            primitive, shapes_only = primitive.map_sizes(self._visible), primitive.shape_operands
            operands = [self._visible(x, at in shapes_only) for at, x in enumerate(operands)]
            for op in scope.control_inputs:
                if op._body and not op._body.encloses(scope.body):
                    raise _hidden(op)
        before = [*map(self._operation, operands), *scope.control_inputs]
        if program := scope.program:
            before += [program.last_write[x.name] for x in before if x.name in program.last_write]
        follows_write = any(op._follows_write for op in before)
        # A gradient op must see the values that its forward op saw, whatever was written since.
        # In a body, a write that is built later may come first, in an earlier iteration.
        may_change = (follows_write or scope.body) and scope.forward is None
        if may_change and not isinstance(primitive, ReadAfter):
            operands = [operand._as_seen_after(before) for operand in operands]
        origin = Origin(
            self._unique_name(primitive.kind),
            scope.function if primitive.effect and scope.function else primitive.kind,
            *(scope.line or users_line()),
            scope.request,
            tuple(op._origin for op in scope.colocated_with),
            scope.phase if scope.forward is None else Phase.BACKWARD,
            scope.forward,
            # Products that stand for a transform, or for a factorisation's gradient, stay exact.
            precision="float32" if primitive.host_only else scope.precision,
        )
        with self._lock:
            index = len(self._operations)
            op = Operation(self, index, primitive, tuple(operands), scope.control_inputs, origin)
            op._follows_write, op._body = follows_write, scope.body
            self._operations.append(op)
            self._by_name[op.name] = op
        if scope.body:
            scope.body.ops.append(op)
        if program and (primitive.effect or isinstance(primitive, Assign)):
            program.effects.append(op)
            if isinstance(primitive, Assign):
                program.last_write[primitive.variable] = op
        return op

    def _rename(self, op: Operation, name: str, kind: str) -> None:
        """Give a composition's last op the name that was reserved for the whole."""
        del self._by_name[op.name]
        op._origin = replace(op._origin, name=name, kind=kind)
        self._by_name[name] = op


def _hidden(op: Operation) -> BadValueError:
    return BadValueError(
        f"{op._origin} was built inside a branch or a loop, and has no value outside it. Return it "
        "from there. A variable that is made there takes a function as its initial value."
    )


_OUTERMOST = Scope()
_defaults = _Stack()
_process_default = [Graph()]


def get_default_graph() -> Graph:
    """The graph of the thread's innermost `as_default` block, or else the process's own."""
    return _defaults.items[-1] if _defaults.items else _process_default[0]


def reset_default_graph() -> None:
    """Replace the process's default graph by an empty one. Open Sessions keep the old."""
    if _defaults.items:
        raise BadValueError("The default graph cannot be reset inside `graph.as_default()`.")
    _process_default[0] = Graph()
