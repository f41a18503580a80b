"""Gradient descent, momentum and Adam, with TensorFlow's formulas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.autodiff import Gradient
from dataflow.dtypes import DType
from dataflow.graph import Graph
from dataflow.ops.creation import convert_to_tensor, ones_like
from dataflow.ops.math import cast, sqrt, where
from dataflow.primitives.indexing import ScatterAdd
from dataflow.sparse import IndexedSlices
from dataflow.tensor import Tensor
from dataflow.train.optimizer import Optimizer, beside, setting
from dataflow.variables import Variable


class GradientDescentOptimizer(Optimizer):
    def __init__(self, learning_rate: Any, *, name: str = "GradientDescent") -> None:
        super().__init__(name=name)
        self._learning_rate = learning_rate

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        return variable.assign_sub(setting(self._learning_rate, variable) * grad)


class MomentumOptimizer(Optimizer):
    """With a sparse gradient, only the rows touched move, and only their momentum decays."""

    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        *,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(name=name)
        self._learning_rate = learning_rate
        self._momentum = momentum
        self._use_nesterov = use_nesterov

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        slot, momentum = self._slot(variable, "momentum"), setting(self._momentum, variable)
        dense, before = convert_to_tensor(grad), slot._running_value()
        velocity = before * momentum + dense
        direction = dense + momentum * velocity if self._use_nesterov else velocity
        if isinstance(grad, IndexedSlices):
            count = ScatterAdd(0, variable._type.shape[0])
            touched = count(ones_like(grad.indices, dtypes.int32), grad.indices) > 0
            velocity, direction = where(touched, velocity, before), where(touched, direction, 0)
        with variable.graph.control_dependencies([slot.assign(velocity)]):
            return variable.assign_sub(setting(self._learning_rate, variable) * direction)


class AdamOptimizer(Optimizer):
    """With a sparse gradient every row's moments decay, as with a dense one."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        *,
        name: str = "Adam",
    ) -> None:
        super().__init__(name=name)
        self._learning_rate = learning_rate
        self._betas = (beta1, beta2)
        self._epsilon = epsilon
        self._steps: dict[Graph, Variable] = {}
        self._rates: dict[DType, Tensor] = {}

    def variables(self) -> list[Variable]:
        return [*self._steps.values(), *super().variables()]

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        g = convert_to_tensor(grad)
        m, v = self._slot(variable, "m"), self._slot(variable, "v")
        beta1, beta2 = (setting(beta, variable) for beta in self._betas)
        mean = m.assign_add((g - m._running_value()) * (1 - beta1))
        square = v.assign_add((g * g - v._running_value()) * (1 - beta2))
        scale = sqrt(square) + setting(self._epsilon, variable)
        return variable.assign_sub(self._rate(variable) * mean / scale)

    def _rate(self, variable: Variable) -> Tensor:
        """The step size with both moments' bias corrected. A step's updates all share it."""
        graph = variable.graph
        if variable.dtype not in self._rates:
            with graph._within(request=None, colocated_with=(), prefix=f"{self._name}/"):
                if graph not in self._steps:
                    self._steps[graph] = Variable(0, False, name="steps", dtype=dtypes.int64)
                step = cast(self._steps[graph]._running_value() + 1, variable.dtype)
                first, second = (1 - setting(beta, variable) ** step for beta in self._betas)
                rate = setting(self._learning_rate, variable) * sqrt(second) / first
            self._rates[variable.dtype] = rate
        return self._rates[variable.dtype]

    def _finish(self, updated: Sequence[Variable]) -> list[Tensor]:
        self._rates.clear()
        steps = self._steps[updated[0].graph]
        with beside(steps):
            return [steps.assign_add(1)]
