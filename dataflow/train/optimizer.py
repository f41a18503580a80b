"""What all optimisers share: gradients in, one update op out, and state beside each variable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from dataflow.autodiff.backpropagation import Gradient
from dataflow.autodiff.gradients import gradients
from dataflow.core.graph import GraphKeys
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Operation, Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.control import group
from dataflow.ops.creation import convert_to_tensor, fill
from dataflow.ops.indexing.scatters import write_rows
from dataflow.ops.math import cast
from dataflow.ops.precision import as_type, widened, working_type
from dataflow.primitives import elementwise
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.shaping import Identity
from dataflow.support.nest import flatten
from dataflow.train import wide_state
from dataflow.train.statistics import updates_behind


class Optimizer:
    """The base of the optimisers. A variable's update and state stay on the variable's device.

    A setting such as `learning_rate` is a number, a scalar tensor, or a function that gives one.
    `use_locking`, `gate_gradients` and `aggregation_method` change nothing, as no two ops race.
    For a float16 variable, the state and the arithmetic are float32, and each step is rounded.
    """

    GATE_NONE, GATE_OP, GATE_GRAPH = range(3)

    def __init__(self, use_locking: bool, name: str) -> None:
        self._name = name
        self._slots: dict[tuple[Variable, str], Variable] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        """A Keras callback sets the rate so. A user's subclass may have such an attribute."""
        if name in ("learning_rate", "lr") and type(self).__module__.startswith("dataflow."):
            raise BadValueError(
                f"Setting `{name}` cannot change a step that is built. Make the rate a "
                "df.Variable(..., trainable=False), and set it with rate.load(value, session)."
            )
        super().__setattr__(name, value)

    def get_name(self) -> str:
        """The name of its ops and its state."""
        return self._name

    def minimize(
        self,
        loss: Any,
        global_step: Variable | None = None,
        var_list: Sequence[Variable] | None = None,
        gate_gradients: int = GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        name: str | None = None,
        grad_loss: Any = None,
    ) -> Operation:
        """An op that takes a step down the gradient of `loss`, counted in `global_step`."""
        pairs = self.compute_gradients(
            loss,
            var_list,
            colocate_gradients_with_ops=colocate_gradients_with_ops,
            grad_loss=grad_loss,
        )
        return self.apply_gradients(pairs, global_step, name)

    def compute_gradients(
        self,
        loss: Any,
        var_list: Sequence[Variable] | None = None,
        gate_gradients: int = GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        grad_loss: Any = None,
    ) -> list[tuple[Gradient | None, Variable]]:
        """Each variable, after its gradient; that is None where `loss` does not depend on it.

        `loss` is a tensor, or a function that builds one.
        """
        loss = loss() if callable(loss) else loss
        if not isinstance(loss, Tensor) or not loss.dtype.is_floating:
            raise BadTypeError(f"The loss must be a tensor of floats, not {loss!r:.80}.")
        if var_list is None:
            var_list = loss.graph.get_collection(GraphKeys.TRAINABLE_VARIABLES)
        listed = var_list if isinstance(var_list, Variable | Mapping) else list(var_list)
        variables = list(dict.fromkeys(flatten(listed)))
        found = gradients(
            loss, variables, grad_loss, colocate_gradients_with_ops=colocate_gradients_with_ops
        )
        return list(zip(found, variables, strict=True))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
    ) -> Operation:
        """An op that updates each variable that has a gradient. The others stay as they are.

        It also updates the running statistics of the layers that the gradients came through.
        """
        given = list(grads_and_vars)
        for _, variable in given:
            if not isinstance(variable, Variable):
                raise BadTypeError(f"Only a Variable can be optimised, not {variable!r:.80}.")
        pairs = [(grad, variable) for grad, variable in given if grad is not None]
        if not pairs:
            names = ", ".join(variable.op.name for _, variable in given) or "there are none"
            raise BadValueError(f"The loss has no gradient for any variable ({names}).")
        if global_step is not None and not isinstance(global_step, Variable):
            raise BadTypeError(f"`global_step` is a Variable, not {global_step!r:.80}.")
        graph = pairs[0][1].graph
        with graph.as_default(), graph.name_scope(name or self._name) as scope:
            self._begin()
            updates = []
            for grad, variable in pairs:
                with beside(variable), graph.name_scope(f"update_{variable.op.name}"):
                    updates.append(self._update(variable, _fitted(grad, variable)))
            updates += updates_behind(updates)
            updates += self._finish([variable for _, variable in pairs])
            if global_step is not None:
                with beside(global_step):
                    updates.append(global_step.assign_add(1))
            step = group(updates)
            graph._rename(step, scope.removesuffix("/"), "apply_gradients")
            # A traced function must run the statistics' writes too, which it has left to this op.
            if program := graph._scope.program:
                program.effects.append(step)
            return step

    def get_slot(self, var: Variable, name: str) -> Variable | None:
        """The state that it keeps for a variable under `name`."""
        return self._slots.get((var, name))

    def get_slot_names(self) -> list[str]:
        """The names under which it keeps state for each variable."""
        return sorted({name for _, name in self._slots})

    def variables(self) -> list[Variable]:
        """All of its state."""
        return list(self._slots.values())

    def _state(self, names: Mapping[Variable, str]) -> dict[str, Variable]:
        """Its state for these variables, under names that follow from theirs."""
        if not self._slots:
            # A user's subclass keeps its state in its own way.
            return {str(number): x for number, x in enumerate(self.variables())}
        slots = self._slots.items()
        return {f"{names[of]}/{name}": slot for (of, name), slot in slots if of in names}

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        raise TypeError(
            "Optimizer is only a base. Use one of its subclasses, such as AdamOptimizer."
        )

    def _begin(self) -> None:
        """Forget what the updates of the last step that was built shared."""

    def _finish(self, updated: Sequence[Variable]) -> list[Tensor]:
        """Updates of the state that belongs to no one variable."""
        return []

    def _slot(self, variable: Variable, name: str, first: float = 0) -> Variable:
        if (variable, name) not in self._slots:
            with variable.graph.name_scope(f"{variable.op.name}/"):
                dtype = working_type(variable.dtype)
                slot = self._slots[variable, name] = Variable(
                    lambda: fill(variable.shape, as_type(first, dtype)), False, name=self._name
                )
            if dtype is not variable.dtype:
                wide_state.mark(slot)
        return self._slots[variable, name]


class Touched:
    """The part of a variable and its state that a gradient touches: all of it, or some rows.

    An update that reads and writes through this is written once, and is lazy when it is sparse.
    """

    def __init__(self, variable: Variable, grad: Gradient) -> None:
        self._variable = variable
        self._writes: list[Tensor] = []
        self._rows: Tensor | None
        self.grad, self._rows = grad._summed() if isinstance(grad, IndexedSlices) else (grad, None)

    def read(self, slot: Variable) -> Tensor:
        if self._rows is None:
            return slot._running_value()
        # A read that asks for a device of its own would copy the whole table there.
        with slot.graph._within(request=None, colocated_with=()):
            whole = slot._running_value()
        return Gather(0)(whole, self._rows)

    def write(self, slot: Variable, value: Tensor) -> Tensor:
        if self._rows is None:
            self._writes.append(slot.assign(value))
        else:
            self._writes.append(write_rows(slot, Scatter(None), 1, value, self._rows))
        return value

    def descend(self, step: Tensor) -> Tensor:
        """Subtract from the variable, in an op that runs the writes too."""
        step = as_type(step, self._variable.dtype)
        with self._variable.graph.control_dependencies(self._writes):
            if self._rows is None:
                return self._variable.assign_sub(step)
            return write_rows(self._variable, Scatter(elementwise.subtract), 1, step, self._rows)


@contextmanager
def beside(variable: Variable) -> Iterator[None]:
    """Build on the variable's device, whatever device the caller is building on."""
    with variable.graph._within(request=None, colocated_with=(variable.op,)):
        yield


def setting(value: Any, variable: Tensor) -> Tensor:
    """A number, a tensor or a function that gives one, as a scalar of the working type."""
    return Identity(())(cast(value() if callable(value) else value, working_type(variable.dtype)))


def _fitted(grad: Any, variable: Variable) -> Gradient:
    """In the variable's working type, in which it may also be given."""

    def converted(value: Any) -> Tensor:
        is_narrow = isinstance(value, Tensor) and value.dtype is variable.dtype
        return convert_to_tensor(
            widened(value) if is_narrow else value, working_type(variable.dtype)
        )

    try:
        if isinstance(grad, IndexedSlices):
            rows = Identity((None, *variable._type.shape[1:]))
            values = rows(converted(grad.values))
            indices = convert_to_tensor(grad.indices)
            return IndexedSlices(values, indices, convert_to_tensor(variable.shape))
        return Identity(variable._type.shape)(converted(grad))
    except (BadValueError, BadTypeError) as error:
        raise type(error)(f"The gradient does not fit {variable.op._origin}. {error}") from None
