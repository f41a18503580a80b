"""The sizes that a plan with symbolic ones serves, and when one of them earns a plan of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import starmap

from dataflow.core.shapes import Size
from dataflow.support.symbolic.arithmetic import total
from dataflow.support.symbolic.example import Condition, Example, estimating
from dataflow.support.symbolic.formulas import REMEMBERED_SIZES, compiled
from dataflow.support.symbolic.size import estimate, varies
from placement.plan import Plan
from placement.schedule.program import Launch
from placement.topology import Rates

# Choices that weigh costs or save memory are kept until the work has changed by this factor.
_REACH = 4
# Work is counted in these, so that it is a polynomial with integer coefficients.
_TICKS_A_SECOND = 1e15
# Fixed sizes gain a few percent at most, and planning and compiling take some milliseconds for each
# launch. So a size must have run for this long, and this much longer for each launch.
STEADY_SECONDS, STEADY_SECONDS_A_LAUNCH = 5.0, 0.1


class SizeRange:
    def __init__(
        self, plan: Plan, sizes: Sequence[int], conditions: Iterable[Condition], is_searched: bool
    ) -> None:
        """The plan was made for `sizes`, and its planning took these guards."""
        self.conditions = conditions = list(conditions)
        programs = plan._schedule.programs
        devices = plan._topology.devices
        launches = [
            (x, devices[p.device].rates) for p in programs for x in p.steps if isinstance(x, Launch)
        ]
        with Example(sizes), estimating():
            work = 1 + total(starmap(_work, launches))
            example, seconds, room = estimate(work), plan.predicted_seconds, list[Size]()
            for program in programs:
                device = devices[program.device]
                room += (int(device.largest_allocation) - x.nbytes for x in program.buffers)
                room.append(int(device.memory) - program.nbytes)
                if is_searched or 2 * program.nbytes > device.memory:
                    room.append(work * _REACH - example)
            room += [example * _REACH - work] * is_searched
        bounds = (Condition(size, ">=") for size in room if varies(size))
        self._work_at = lru_cache(REMEMBERED_SIZES)(compiled([work], [*conditions, *bounds]))
        # A run's part in earning a plan, for each tick of its work.
        steady = STEADY_SECONDS + STEADY_SECONDS_A_LAUNCH * len(launches)
        self._worth = seconds / example / steady
        self._latest = sizes, example
        self._leader, self._lead = sizes, 0.0

    def holds(self, sizes: Sequence[int]) -> bool:
        if sizes != self._latest[0]:
            if (found := self._work_at(sizes)) is None:
                return False
            self._latest = sizes, found[0]
        return True

    def is_steady(self) -> bool:
        """Count a run of the sizes last held. A majority vote tells if they have earned a plan."""
        sizes, work = self._latest
        worth = work * self._worth
        if sizes == self._leader:
            self._lead += worth
        elif self._lead > worth:
            self._lead -= worth
        else:
            self._leader, self._lead = sizes, worth
        return self._lead >= 1 and self._lead > 2 * worth and sizes == self._leader


def _work(launch: Launch, rates: Rates) -> Size:
    """Roughly how long it takes."""
    kernel = launch.kernel
    flops = (x.primitive.flops(x.type, *map(kernel.type_of, x.operands)) for x in kernel.body)
    nbytes = sum(value.type.nbytes for value in (*launch.inputs, *launch.outputs))
    seconds = rates.launch_seconds, 1 / rates.bytes_per_second, 1 / rates.flops
    each_launch, each_byte, each_flop = (round(x * _TICKS_A_SECOND) for x in seconds)
    return each_launch + each_byte * nbytes + each_flop * sum(flops)
