"""Gives each node a device by search, and checks the answer by real buffers and the simulator.

    tasks -> search -> partition -> fits? -- no: leave less room where it overflowed, and again
                                      '-- yes: keep it, if it clearly beats the best single device

What is relaxed first when nothing fits: speed (a lean schedule), then hints, then room for the
variables of other plans, which the workers put aside while this one runs. Last, activations are
computed twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.repetition import IrregularError
from dataflow.support.symbolic.example import estimating
from placement.cost.simulate import simulate
from placement.placer.capacity import excess, refusal, state_bytes
from placement.placer.constraints import Colocation
from placement.placer.grouping import group
from placement.placer.recompute import recomputations
from placement.placer.residence import Residence, variables_of
from placement.placer.search.problem import InfeasibleError, Problem, Solution
from placement.placer.search.solve import Budget, solve
from placement.placer.search.starts import single_devices
from placement.placer.search.timing import reorder
from placement.placer.tasks import TaskGraph, Terms
from placement.schedule.build import build_schedule
from placement.schedule.schedule import Schedule
from placement.sharding.expansion import with_collectives_expanded
from placement.topology import Topology

# A smaller predicted gain is within the error of the prediction.
CLEAR_GAIN = 0.05
_BEYOND_DOUBT = 0.4
# Whether to count values, whether to glue variables, and how many times to try. See `Terms`.
_ATTEMPTS = ((True, False, 6), (True, True, 6), (False, True, 6), (False, False, 4))
# A move takes some 100 microseconds, so the search takes as long as about ten runs.
_MOVES_PER_SECOND_OF_WORK = 100_000
_MOVES_PER_TASK = 30
_MOST_MOVES = 20_000
_MOST_SECONDS = 1.0
_LAYERS_TIED = 4


@dataclass(frozen=True)
class Choice:
    """What the search was asked, and its answer."""

    tasks: TaskGraph
    problem: Problem
    solution: Solution
    crowded: bool = False  # the run would not have fitted on one device

    def repeated(
        self,
        whole: Computation,
        colocations: Mapping[str, Colocation],
        like_of: Mapping[Node, Node],
    ) -> Choice:
        """The same answer, for a computation that has all of the equal layers, or other sizes."""
        task_of, devices = self.tasks.grouping.task_of, self.solution.devices
        tasks = TaskGraph(group(whole, colocations), self.tasks.topology, self.tasks.residence)
        # Real buffers may fit where the estimates say that a task does not.
        for room in (tuple(self.problem.capacity), None):
            problem = tasks.problem(Terms(room))
            if guess := _guess(tasks, problem, lambda node: devices[task_of[like_of[node]]]):
                break
        return Choice(tasks, problem, reorder(problem, guess), self.crowded)


@dataclass(frozen=True)
class Placed:
    computation: Computation
    schedule: Schedule
    choice: Choice | None = None  # None where no search had a say
    recomputed: frozenset[str] = frozenset()  # the ops whose values are computed twice


@estimating()
def fitted(placed: Computation, topology: Topology) -> Placed:
    """Schedule a computation whose devices are settled. Raises ResourceExhaustedError."""
    room = [device.memory for device in topology.devices]
    closest, over = _leanest([placed], topology, room)
    return _recomputing(closest, over, topology) if over else closest


def _recomputing(placed: Placed, over: float, topology: Topology) -> Placed:
    """Fit a run that is `over` by computing activations twice. Raises ResourceExhaustedError."""
    room = [device.memory for device in topology.devices]
    programs = placed.schedule.programs
    full = {x.device: x.nbytes - room[x.device] for x in programs if x.nbytes > room[x.device]}
    misses = [(placed, over)]
    is_futile = any(state_bytes(x) > room[x.device] for x in programs)
    for computation, ops in () if is_futile else recomputations(placed.computation, topology, full):
        lean = _scheduled(computation, topology, lean=True)
        misses.append((Placed(computation, lean), excess(lean, topology, room)))
        if not misses[-1][1]:
            fast = _scheduled(computation, topology, lean=False)
            schedule = lean if excess(fast, topology, room) else fast
            return Placed(computation, schedule, placed.choice, ops)
    if placed.computation.repetition:
        # Only the whole run can recompute what lies outside its layers, or name all its tensors.
        raise IrregularError
    closest, _ = min(misses, key=lambda miss: miss[1])
    raise refusal(placed.computation, closest.schedule, topology)


def _scheduled(placed: Computation, topology: Topology, *, lean: bool) -> Schedule:
    return build_schedule(with_collectives_expanded(placed, topology), topology, lean=lean)


def _leanest(
    variants: Sequence[Computation], topology: Topology, room: Sequence[float]
) -> tuple[Placed, float]:
    """The first way to schedule it that fits, or else the closest, with its excess."""
    misses = []
    for lean, computation in product((False, True), variants):
        schedule = _scheduled(computation, topology, lean=lean)
        misses.append((Placed(computation, schedule), excess(schedule, topology, room)))
        if not misses[-1][1]:
            break
    return min(misses, key=lambda miss: miss[1])


def _far_ahead(tasks: TaskGraph, solution: Solution) -> bool:
    """Whether it so plainly beats any single device that timing one would be a waste."""
    return solution.score < _BEYOND_DOUBT * tasks.least_seconds


def _on_fewer_devices(problem: Problem, solution: Solution) -> Solution | None:
    """All on the best single device but for what cannot run there, if that uses fewer devices."""
    for devices in single_devices(problem, 1):
        if len(set(devices)) < len(set(solution.devices)):
            return reorder(problem, devices)
    return None


def _guess(
    tasks: TaskGraph, problem: Problem, device_of: Callable[[Node], int | None]
) -> list[int]:
    """Each task where its result was, if it may go there. Empty if some task can go nowhere."""
    chosen = []
    for each in problem.groups:
        if not each.devices:
            return []
        device = device_of(tasks.grouping.subgraphs[each.tasks[0]].nodes[-1])
        chosen.append(device if device in each.devices else each.devices[0])
    return [chosen[index] for index in problem.group_of]


@dataclass(frozen=True)
class Placer:
    topology: Topology
    residence: Residence
    deterministic: bool = False
    # An earlier placement for the same fetches. It makes the search short.
    like: Placed | None = None

    @estimating()
    def place(self, computation: Computation, colocations: Mapping[str, Colocation]) -> Placed:
        """Raises ResourceExhaustedError."""
        topology = self.topology
        if len(topology.devices) == 1 or not computation.nodes:
            return fitted(computation.on_devices(lambda _: 0), topology)
        if computation.repetition and not self.residence.is_alike_for(computation.repetition):
            raise IrregularError
        tasks = TaskGraph(group(computation, colocations), topology, self.residence)
        limits = tuple(float(device.memory) for device in topology.devices)
        others = self.residence.bytes_of_others(variables_of(computation), len(limits))
        spare = tuple(max(limit - held, 0) for limit, held in zip(limits, others, strict=True))
        hinted = any(each.preferred != each.allowed for each in colocations.values())
        misses = []
        for room, keep_hints in dict.fromkeys(product((spare, limits), (True, not hinted))):
            for placed, over in self._attempts(tasks, Terms(room, keep_hints)):
                if not over:
                    return self._or_single(placed, room)
                if computation.repetition:
                    # Where memory is short, equal layers must go to different devices.
                    raise IrregularError
                misses.append((placed, excess(placed.schedule, topology, limits)))
        if computation.repetition:
            raise IrregularError
        # The estimates may be wrong, so only real buffers can refuse a run.
        problem = tasks.problem(Terms(None))
        spread = solve(problem, Budget(0))
        # Logits go in blocks only if their work is all on one device.
        for solution in filter(None, (spread, _on_fewer_devices(problem, spread))):
            misses.append(self._build(Choice(tasks, problem, solution), limits))
        closest, over = min(misses, key=lambda miss: miss[1])
        return _recomputing(closest, over, topology) if over else closest

    def _attempts(self, tasks: TaskGraph, terms: Terms) -> Iterator[tuple[Placed, float]]:
        assert terms.room is not None
        for count_values, glue, tries in _ATTEMPTS:
            room = list(terms.room)
            for _ in range(tries):
                tried = Terms(tuple(room), terms.keep_hints, count_values, glue)
                problem = tasks.problem(tried)
                try:
                    solution = self._solve(tasks, tried, problem)
                except InfeasibleError:
                    break
                placed, over = self._build(Choice(tasks, problem, solution), terms.room)
                yield placed, over
                before, loads = room.copy(), [0.0] * len(room)
                for task, device in zip(problem.tasks, solution.devices, strict=True):
                    loads[device] += task.memory
                for program in placed.schedule.programs:
                    if program.nbytes > terms.room[device := program.device]:
                        room[device] = loads[device] * terms.room[device] / program.nbytes
                if room == before:
                    break

    def _solve(self, tasks: TaskGraph, terms: Terms, problem: Problem) -> Solution:
        work = sum(min(each.cost) for each in problem.groups if len(each.devices) > 1)
        moves = min(work * _MOVES_PER_SECOND_OF_WORK, _MOVES_PER_TASK * len(problem.tasks))
        guesses: list[Sequence[int]] = []
        if self.like:
            device_of = {node.origin.name: node.device for node in self.like.computation.nodes}
            if guess := _guess(tasks, problem, lambda node: device_of.get(node.origin.name)):
                guesses.append(guess)
        if guesses or terms.glue_variables or not terms.count_values:
            moves /= 10
        seconds = None if self.deterministic else _MOST_SECONDS
        # A move among equal layers changes each of them, and only the whole graph can time that.
        is_tied = tasks.grouping.computation.repetition is not None
        moves /= _LAYERS_TIED if is_tied else 1
        budget = Budget(int(min(moves, _MOST_MOVES)), seconds, CLEAR_GAIN / 2, is_tied)
        solution = solve(problem, budget, guesses=guesses)
        single = None if _far_ahead(tasks, solution) else _on_fewer_devices(problem, solution)
        return single if single and solution.score > (1 - CLEAR_GAIN) * single.score else solution

    def _build(self, choice: Choice, room: Sequence[float]) -> tuple[Placed, float]:
        solution = choice.solution
        # The search's order is the faster, and the computation's own often needs less memory.
        orders = [solution.order, None] if len(set(solution.devices)) > 1 else [None]
        variants = [choice.tasks.grouping.placed(solution.devices, order) for order in orders]
        placed, over = _leanest(variants, self.topology, room)
        return replace(placed, choice=choice), over

    def _or_single(self, placed: Placed, room: Sequence[float]) -> Placed:
        """Fall back on the best single device, unless the simulator finds it clearly slower."""
        choice = placed.choice
        assert choice is not None
        if len(set(choice.solution.devices)) == 1:
            return placed
        ample = sum(program.nbytes for program in placed.schedule.programs) <= min(room)
        if ample and _far_ahead(choice.tasks, choice.solution):
            return placed
        # Memory is left to the real buffers to judge.
        solution = _on_fewer_devices(choice.tasks.problem(Terms(None)), choice.solution)
        if solution is None:
            return placed
        single, over = self._build(replace(choice, solution=solution), room)
        if over:
            return replace(placed, choice=replace(choice, crowded=True))
        gains = self._seconds(placed) < (1 - CLEAR_GAIN) * self._seconds(single)
        return placed if gains else single

    def _seconds(self, placed: Placed) -> float:
        """The simulator's time, and each run's share of moving variables."""
        moving = self.residence.charge(placed.schedule)
        return simulate(placed.schedule, self.topology).seconds + moving
