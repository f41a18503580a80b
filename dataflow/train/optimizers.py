"""The optimisers, with TensorFlow's formulas.

Given a sparse gradient, all but Adam and AdamW sum its duplicates, then read and write only the
rows that it touches, of the variable and of their own state.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dataflow import dtypes
from dataflow.autodiff.backpropagation import Gradient
from dataflow.core.graph import Graph
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.dtypes import DType
from dataflow.errors import BadValueError
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.math import cast, maximum, sqrt
from dataflow.ops.precision import as_type, widened, working_type
from dataflow.train.optimizer import Optimizer, Touched, beside, setting


class GradientDescentOptimizer(Optimizer):
    """Subtracts `learning_rate` times the gradient."""

    def __init__(
        self, learning_rate: Any, use_locking: bool = False, name: str = "GradientDescent"
    ) -> None:
        super().__init__(use_locking, name)
        self._learning_rate = learning_rate

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        rate = setting(self._learning_rate, variable)
        if grad.dtype is not variable.dtype:
            part = Touched(variable, grad)
            return part.descend(rate * part.grad)
        if isinstance(grad, IndexedSlices):
            return variable.scatter_sub(IndexedSlices(rate * grad.values, grad.indices))
        return variable.assign_sub(rate * grad)


class MomentumOptimizer(Optimizer):
    """Steps along a decaying sum of the gradients; with `use_nesterov`, along its next value."""

    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(use_locking, name)
        self._learning_rate = learning_rate
        self._momentum = momentum
        self._use_nesterov = use_nesterov

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        part, slot = Touched(variable, grad), self._slot(variable, "momentum")
        momentum = setting(self._momentum, variable)
        velocity = part.write(slot, part.read(slot) * momentum + part.grad)
        direction = part.grad + momentum * velocity if self._use_nesterov else velocity
        return part.descend(setting(self._learning_rate, variable) * direction)


class AdagradOptimizer(Optimizer):
    """Divides each element's gradient by the root of the sum of its squares so far."""

    def __init__(
        self,
        learning_rate: Any,
        initial_accumulator_value: float = 0.1,
        use_locking: bool = False,
        name: str = "Adagrad",
    ) -> None:
        if not initial_accumulator_value > 0:
            raise BadValueError(
                f"`initial_accumulator_value` must be positive, not {initial_accumulator_value}."
            )
        super().__init__(use_locking, name)
        self._learning_rate = learning_rate
        self._first = initial_accumulator_value

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        part, slot = Touched(variable, grad), self._slot(variable, "accumulator", self._first)
        squares = part.write(slot, part.read(slot) + part.grad * part.grad)
        return part.descend(setting(self._learning_rate, variable) * part.grad / sqrt(squares))


class AdadeltaOptimizer(Optimizer):
    """Scales each element's gradient by the size of its recent steps over that of its gradients."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: Any = 0.95,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adadelta",
    ) -> None:
        super().__init__(use_locking, name)
        self._settings = (learning_rate, rho, epsilon)

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        part = Touched(variable, grad)
        rate, rho, epsilon = (setting(value, variable) for value in self._settings)
        of_grads, of_steps = self._slot(variable, "accum"), self._slot(variable, "accum_update")
        g, steps = part.grad, part.read(of_steps)
        squares = part.write(of_grads, part.read(of_grads) * rho + g * g * (1 - rho))
        step = sqrt(steps + epsilon) / sqrt(squares + epsilon) * g
        part.write(of_steps, steps * rho + step * step * (1 - rho))
        return part.descend(rate * step)


class RMSPropOptimizer(Optimizer):
    """Divides each element's gradient by its recent root mean square, as in TensorFlow 1.

    When `centered`, it divides by the recent standard deviation instead. The mean square starts at
    `initial_mean_square`, where Keras's starts at 0.
    """

    def __init__(
        self,
        learning_rate: Any,
        decay: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        name: str = "RMSProp",
        *,
        initial_mean_square: float = 1.0,
    ) -> None:
        super().__init__(use_locking, name)
        self._settings = (learning_rate, decay, momentum, epsilon)
        self._centered, self._first = centered, initial_mean_square

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        part = Touched(variable, grad)
        rate, decay, momentum, epsilon = (setting(value, variable) for value in self._settings)

        def averaged(slot: Variable, value: Tensor) -> Tensor:
            before = part.read(slot)
            return part.write(slot, before + (value - before) * (1 - decay))

        spread = averaged(self._slot(variable, "rms", self._first), part.grad * part.grad)
        if self._centered:
            mean = averaged(self._slot(variable, "mg"), part.grad)
            # Under a steady gradient the two meet, and rounding could take them past each other.
            spread = maximum(spread - mean * mean, 0)
        slot = self._slot(variable, "momentum")
        step = part.read(slot) * momentum + rate * part.grad / sqrt(spread + epsilon)
        return part.descend(part.write(slot, step))


class AdamOptimizer(Optimizer):
    """Steps along the gradient's recent mean, over its recent root mean square.

    With a sparse gradient every row's moments decay, as with a dense one.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adam",
    ) -> None:
        super().__init__(use_locking, name)
        self._learning_rate = learning_rate
        self._betas = (beta1, beta2)
        self._epsilon = epsilon
        self._steps: dict[Graph, Variable] = {}
        self._rates: dict[DType, Tensor] = {}

    def variables(self) -> list[Variable]:
        return [*self._steps.values(), *super().variables()]

    def _state(self, names: Mapping[Variable, str]) -> dict[str, Variable]:
        steps = self._steps.get(next(iter(names)).graph) if names else None
        return super()._state(names) | ({} if steps is None else {"steps": steps})

    def _update(self, variable: Variable, grad: Gradient) -> Tensor:
        step = self._step(variable, convert_to_tensor(grad))
        return variable.assign_sub(as_type(step, variable.dtype))

    def _step(self, variable: Variable, g: Tensor) -> Tensor:
        m, v = self._slot(variable, "m"), self._slot(variable, "v")
        beta1, beta2 = (setting(beta, variable) for beta in self._betas)
        mean = m.assign_add((g - m._running_value()) * (1 - beta1))
        square = v.assign_add((g * g - v._running_value()) * (1 - beta2))
        scale = sqrt(square) + setting(self._epsilon, variable)
        return self._rate(variable) * mean / scale

    def _rate(self, variable: Variable) -> Tensor:
        """The step size with both moments' bias corrected. A step's updates all share it."""
        graph = variable.graph
        if variable.dtype not in self._rates:
            with graph._within(request=None, colocated_with=(), prefix=f"{self._name}/"):
                if graph not in self._steps:
                    self._steps[graph] = Variable(0, False, name="steps", dtype=dtypes.int64)
                step = cast(self._steps[graph]._running_value() + 1, working_type(variable.dtype))
                first, second = (1 - setting(beta, variable) ** step for beta in self._betas)
                rate = setting(self._learning_rate, variable) * sqrt(second) / first
            self._rates[variable.dtype] = rate
        return self._rates[variable.dtype]

    def _begin(self) -> None:
        self._rates.clear()

    def _finish(self, updated: Sequence[Variable]) -> list[Tensor]:
        steps = self._steps[updated[0].graph]
        with beside(steps):
            return [steps.assign_add(1)]


class AdamWOptimizer(AdamOptimizer):
    """Adam, which also shrinks each variable by `learning_rate * weight_decay` of itself.

    The formula and defaults are Keras's. A variable is not shrunk if its name contains a match for
    one of the regular expressions in `exclude_from_weight_decay`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: Any = 0.004,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-7,
        use_locking: bool = False,
        name: str = "AdamW",
        *,
        exclude_from_weight_decay: str | Iterable[str] = (),
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, use_locking, name)
        self._weight_decay = weight_decay
        patterns = exclude_from_weight_decay
        self._excluded = [
            re.compile(x) for x in ([patterns] if isinstance(patterns, str) else patterns)
        ]

    def _step(self, variable: Variable, g: Tensor) -> Tensor:
        step = super()._step(variable, g)
        if any(pattern.search(variable.op.name) for pattern in self._excluded):
            return step
        share = setting(self._learning_rate, variable) * setting(self._weight_decay, variable)
        return step + share * widened(variable._running_value())
