"""The sums that an epoch's results follow from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.models.session import Session
from dataflow.ops.arrays import stack
from dataflow.ops.creation import zeros

# For each result, the sums that it follows from.
Sums = dict[str, Any]

# Collecting waits for every step in progress. Until then the sums are float32.
_STEPS_BETWEEN_COLLECTIONS = 256


def add_to(totals: Sums, sums: Sums) -> None:
    for name, parts in sums.items():
        if name in totals:
            totals[name] += parts
        else:
            totals[name] = np.array(parts, np.float64)


class Accumulators:
    """Sums that steps add up themselves, since an asynchronous run fetches an earlier step's."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self._steps = 0

    def adding(self, sums: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
        """Ops that add a step's sums, and give all that has not been collected."""
        stacked = {name: stack(list(parts)) for name, parts in sums.items()}
        for name, x in stacked.items():
            if name not in self.variables:
                self.variables[name] = Variable(lambda x=x: zeros(x.shape), False, [], name="sums")
        return {name: self.variables[name].assign_add(x) for name, x in stacked.items()}

    def after_step(self, session: Session, totals: Sums, fetched: Sums) -> Sums:
        """The totals, as far as they are known."""
        self._steps += 1
        if self._steps < _STEPS_BETWEEN_COLLECTIONS:
            return {name: totals.get(name, 0) + np.float64(x) for name, x in fetched.items()}
        self.collect(session, totals)
        return totals

    def collect(self, session: Session, totals: Sums) -> None:
        if self._steps:
            add_to(totals, session.run(self.variables))
            self.clear(session)

    def clear(self, session: Session) -> None:
        self._steps = 0
        if self.variables:
            blank = {
                x.op.name: np.zeros(x._type.shape, np.float32) for x in self.variables.values()
            }
            session._assign_variables(blank)
