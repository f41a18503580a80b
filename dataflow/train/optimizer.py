"""What all optimisers share: gradients in, one update op out, and state beside each variable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dataflow.autodiff import Gradient, gradients
from dataflow.errors import BadTypeError, BadValueError
from dataflow.graph import GraphKeys
from dataflow.ops.control import group
from dataflow.ops.creation import convert_to_tensor, zeros
from dataflow.ops.math import cast
from dataflow.primitives.shaping import Identity
from dataflow.sparse import IndexedSlices
from dataflow.tensor import Operation, Tensor
from dataflow.variables import Variable


class Optimizer:
    """The base of the optimisers. A variable's update and state stay on the variable's device."""

    def __init__(self, *, name: str) -> None:
        self._name = name
        self._slots: dict[tuple[Variable, str], Variable] = {}

    def minimize(
        self,
        loss: Tensor,
        global_step: Variable | None = None,
        var_list: Sequence[Variable] | None = None,
        *,
        colocate_gradients_with_ops: bool = False,
        name: str | None = None,
    ) -> Operation:
        """An op that takes a step down the gradient of `loss`, counted in `global_step`."""
        pairs = self.compute_gradients(
            loss, var_list, colocate_gradients_with_ops=colocate_gradients_with_ops
        )
        return self.apply_gradients(pairs, global_step, name)

    def compute_gradients(
        self,
        loss: Tensor,
        var_list: Sequence[Variable] | None = None,
        *,
        colocate_gradients_with_ops: bool = False,
    ) -> list[tuple[Gradient | None, Variable]]:
        """Each variable, after its gradient; that is None where `loss` does not depend on it."""
        if not isinstance(loss, Tensor) or not loss.dtype.is_floating:
            raise BadTypeError(f"The loss must be a tensor of floats, not {loss!r:.80}.")
        if var_list is None:
            var_list = loss.graph.get_collection(GraphKeys.TRAINABLE_VARIABLES)
        variables = list(dict.fromkeys(var_list))
        found = gradients(loss, variables, colocate_gradients_with_ops=colocate_gradients_with_ops)
        return list(zip(found, variables, strict=True))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Variable]],
        global_step: Variable | None = None,
        name: str | None = None,
    ) -> Operation:
        """An op that updates each variable that has a gradient. The others stay as they are."""
        given = list(grads_and_vars)
        for _, variable in given:
            if not isinstance(variable, Variable):
                raise BadTypeError(f"Only a Variable can be optimised, not {variable!r:.80}.")
        pairs = [(grad, variable) for grad, variable in given if grad is not None]
        if not pairs:
            names = ", ".join(variable.op.name for _, variable in given) or "there are none"
            raise BadValueError(f"The loss has no gradient for any variable ({names}).")
        graph = pairs[0][1].graph
        with graph.as_default(), graph.name_scope(name or self._name) as scope:
            updates = []
            for grad, variable in pairs:
                with beside(variable), graph.name_scope(f"update_{variable.op.name}"):
                    updates.append(self._update(variable, _fitted(grad, variable)))
            updates += self._finish([variable for _, variable in pairs])
            if global_step is not None:
                with beside(global_step):
                    updates.append(global_step.assign_add(1))
            step = group(updates)
            graph._rename(step, scope.removesuffix("/"), "apply_gradients")
            return step

    def get_slot(self, var: Variable, name: str) -> Variable | None:
        """The state that it keeps for a variable under `name`."""
        return self._slots.get((var, name))

    def get_slot_names(self) -> list[str]:
        return sorted({name for _, name in self._slots})

    def variables(self) -> list[Variable]:
        """All of its state."""
        return list(self._slots.values())

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        raise TypeError(
            "Optimizer is only a base. Use one of its subclasses, such as AdamOptimizer."
        )

    def _finish(self, updated: Sequence[Variable]) -> list[Tensor]:
        """Updates of the state that belongs to no one variable."""
        return []

    def _slot(self, variable: Variable, name: str) -> Variable:
        if (variable, name) not in self._slots:
            with variable.graph.name_scope(f"{variable.op.name}/"):
                self._slots[variable, name] = Variable(
                    lambda: zeros(variable.shape, variable.dtype), False, name=self._name
                )
        return self._slots[variable, name]


@contextmanager
def beside(variable: Variable) -> Iterator[None]:
    """Build on the variable's device, whatever device the caller is building on."""
    with variable.graph._within(request=None, colocated_with=(variable.op,)):
        yield


def setting(value: Any, variable: Variable) -> Tensor:
    """A number, a tensor or a function that gives one, as a scalar of the variable's type."""
    return Identity(())(cast(value() if callable(value) else value, variable.dtype))


def _fitted(grad: Any, variable: Variable) -> Gradient:
    if isinstance(grad, IndexedSlices):
        return IndexedSlices(grad.values, grad.indices, convert_to_tensor(variable.shape))
    try:
        return Identity(variable._type.shape)(convert_to_tensor(grad, variable.dtype))
    except (BadValueError, BadTypeError) as error:
        raise type(error)(f"The gradient does not fit {variable.op._origin}. {error}") from None
