"""Moving averages of variables and other tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dataflow import dtypes
from dataflow.core.graph import GraphKeys, get_default_graph
from dataflow.core.tensor import Operation, Tensor
from dataflow.core.variables import Variable, global_variables, trainable_variables
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.composite import graph_of
from dataflow.ops.control import group
from dataflow.ops.creation import zeros
from dataflow.ops.math import minimum
from dataflow.ops.precision import as_type, widened, working_type
from dataflow.train import wide_state
from dataflow.train.optimizer import beside, setting


class ExponentialMovingAverage:
    """Keeps, for each of some tensors, an average that moves `1 - decay` of the way in an update.

    Given `num_updates`, the decay is at most `(1 + num_updates) / (10 + num_updates)`. A variable's
    average starts at its value. Another tensor's starts at zero, and `zero_debias` corrects for it.
    """

    def __init__(
        self,
        decay: Any,
        num_updates: Any = None,
        zero_debias: bool = False,
        name: str = "ExponentialMovingAverage",
    ) -> None:
        self.name = name
        self._decay, self._num_updates, self._zero_debias = decay, num_updates, zero_debias
        self._averages: dict[Tensor, Variable] = {}
        # For each debiased average, the plain one and its count of updates.
        self._biased: dict[Tensor, tuple[Variable, Variable]] = {}
        # For each float16 average, what rounding took from it. Most updates are smaller than that.
        self._remainders: dict[Variable, Variable] = {}

    def apply(self, var_list: Iterable[Tensor] | None = None) -> Operation:
        """An op that updates the averages of these, by default the trainable variables.

        To average the weights that a step has written, build it under that step as a control
        dependency.
        """
        tensors = trainable_variables() if var_list is None else list(dict.fromkeys(var_list))
        for x in tensors:
            if not isinstance(x, Tensor) or not x.dtype.is_floating:
                raise BadTypeError(f"Only a tensor of floats can be averaged, not {x!r:.80}.")
            if not x._type.is_fixed:
                raise BadValueError(f"An average needs a fixed shape, but '{x.name}' is {x._type}.")
        graph = graph_of(tensors)
        with graph.as_default():
            with graph.name_scope(f"{self.name}_update"):
                updates = [self._update(x) for x in tensors]
            return group(updates, name=self.name)

    def average(self, var: Tensor) -> Variable | None:
        """The variable that holds a tensor's average, once `apply` has been given that tensor."""
        return self._averages.get(var)

    def average_name(self, var: Tensor) -> str:
        """The name of that variable, which is also its name in a checkpoint."""
        known = self._averages.get(var)
        return f"{var.op.name}/{self.name}" if known is None else known.op.name

    def variables_to_restore(
        self, moving_avg_variables: Iterable[Variable] | None = None
    ) -> dict[str, Variable]:
        """A `var_list` for a Saver that restores these variables from their averages.

        By default they are the trainable ones and those that were averaged. The other global
        variables are restored from themselves.
        """
        if moving_avg_variables is None:
            moving_avg_variables = [*trainable_variables(), *moving_average_variables()]
        averaged = {self.average_name(x): x for x in moving_avg_variables}
        replaced = set(averaged.values())
        return {x.op.name: x for x in global_variables() if x not in replaced} | averaged

    def _update(self, x: Tensor) -> Tensor:
        if x not in self._averages:
            self._create(x)
        average = self._averages[x]
        with beside(average):
            decay = setting(self._decay, x)
            if self._num_updates is not None:
                count = setting(self._num_updates, x)
                decay = minimum(decay, (1 + count) / (10 + count))
            plain, updates = self._biased.get(x, (average, None))
            if plain in self._remainders:
                return _move_finely(plain, self._remainders[plain], x, 1 - decay)
            moved = plain.assign_sub((plain._running_value() - widened(x)) * (1 - decay))
            if updates is None:
                return moved
            debiased = moved / (1 - decay ** setting(updates.assign_add(1), x))
            return average.assign(as_type(debiased, x.dtype))

    def _create(self, x: Tensor) -> None:
        graph, working = x.graph, working_type(x.dtype)

        def zeroed(suffix: str, dtype: dtypes.DType) -> Variable:
            return Variable(lambda: zeros(x.shape, dtype), False, name=self.name + suffix)

        with graph.name_scope(f"{x.op.name}/"):
            if isinstance(x, Variable):
                with beside(x):
                    self._averages[x] = Variable(x, False, name=self.name)
                graph.add_to_collection(GraphKeys.MOVING_AVERAGE_VARIABLES, x)
            else:
                self._averages[x] = zeroed("", x.dtype)
            if self._zero_debias and not isinstance(x, Variable):
                self._biased[x] = (
                    zeroed("/biased", working),
                    Variable(0, False, name=f"{self.name}/local_step", dtype=dtypes.int64),
                )
                if working is not x.dtype:
                    wide_state.mark(self._biased[x][0])
            elif working is not x.dtype:
                with beside(self._averages[x]):
                    remainder = self._remainders[self._averages[x]] = zeroed("/remainder", working)
                wide_state.mark(remainder, is_remainder=True)


def _move_finely(average: Variable, remainder: Variable, x: Tensor, share: Tensor) -> Tensor:
    before = widened(average._running_value()) + remainder._running_value()
    after = before - (before - widened(x)) * share
    return remainder.assign(after - widened(average.assign(as_type(after, average.dtype))))


def moving_average_variables(scope: str | None = None) -> list[Variable]:
    """The variables of which an ExponentialMovingAverage keeps an average."""
    return get_default_graph().get_collection(GraphKeys.MOVING_AVERAGE_VARIABLES, scope)
