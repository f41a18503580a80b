"""Checks a schedule before any worker sees it. A failure here is our fault, not the user's."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from dataflow.support.symbolic.example import estimating
from placement.schedule.program import (
    Commit,
    End,
    Launch,
    Program,
    ReceiveFirst,
    Recv,
    Role,
    Send,
    Step,
    Undo,
    When,
    values_read,
    values_written,
)
from placement.schedule.schedule import Quorum, Schedule
from placement.topology import DRIVER


class BadScheduleError(RuntimeError):
    pass


@estimating()
def verify(schedule: Schedule) -> None:
    """Every receive has its send, no programs can deadlock, and only a commit changes variables."""
    _verify_edges(schedule)
    _verify_progress(schedule)
    for name in schedule.written & schedule.homes.keys():
        if not schedule.homes[name].cover():
            raise BadScheduleError(f"Only a part of {name!r} is written: {schedule.homes[name]}.")
    for program in schedule.programs:
        if schedule.quorum:
            _verify_quorum(program, schedule, schedule.quorum)
        _verify_buffers(program)
    for step in schedule.overlap.steps if schedule.overlap else ():
        if step.compute.edges or step.compute.homes:
            raise BadScheduleError(f"Device {step.worker} would not compute its step alone.")
        for part in (step.pull, step.compute, step.push):
            verify(part)


def _verify_quorum(program: Program, schedule: Schedule, quorum: Quorum) -> None:
    """Nothing waits for any one of the workers, and nothing is lost with one."""
    is_worker, knows_arrivals = program.device in quorum.workers, False
    if is_worker and any(buffer.role is Role.VARIABLE for buffer in program.buffers):
        raise BadScheduleError(f"Device {program.device} may be dropped, but holds a variable.")
    for step in program.steps:
        if isinstance(step, ReceiveFirst) or (
            isinstance(step, Recv) and step.edge == quorum.arrivals
        ):
            knows_arrivals = True
        elif isinstance(step, Send | Recv):
            edge = schedule.edges[step.edge]
            is_awaited = DRIVER in edge.destinations or (
                isinstance(step, Recv) and not knows_arrivals
            )
            if edge.source in quorum.workers and is_awaited:
                raise BadScheduleError(
                    f"Device {edge.source} may be dropped, but its edge {edge.index} is waited for."
                )


def _verify_edges(schedule: Schedule) -> None:
    expected: Counter[tuple[str, int, int]] = Counter()
    for edge in schedule.edges:
        ends = [("Send", edge.source), *(("Recv", device) for device in edge.destinations)]
        expected.update((action, edge.index, device) for action, device in ends if device != DRIVER)
    found: Counter[tuple[str, int, int]] = Counter()
    for program in schedule.programs:
        for step in program.steps:
            if isinstance(step, Send | Recv):
                found[type(step).__name__, step.edge, program.device] += 1
            elif isinstance(step, ReceiveFirst):
                found.update(("Recv", edge, program.device) for edge in step.edges)
    for (action, index, device), count in {**(expected - found), **(found - expected)}.items():
        problem = "lacks" if found[action, index, device] == 0 else f"has {count} too many of"
        raise BadScheduleError(f"Device {device} {problem} the {action} of edge {index}.")
    for edge in (edge for edge in schedule.edges if edge.reuses is not None):
        old = schedule.edges[edge.slot]
        is_reply = old.destinations == (edge.source,)
        follows = (old.source, old.destinations) == (edge.source, edge.destinations)
        if not (is_reply or follows) or (old.type, old.reuses) != (edge.type, None):
            raise BadScheduleError(f"Edge {edge.index} cannot take over the slot of {old}.")
    for program in schedule.programs:
        for step in program.steps:
            if isinstance(step, Send | Recv):
                carried = schedule.edges[step.edge].type
                if carried != (step.value and step.value.type):
                    raise BadScheduleError(f"Edge {step.edge} carries {carried}, unlike {step}.")


def _verify_progress(schedule: Schedule) -> None:
    """Run the programs' sends and receives. Sends never wait, so one order stands for all.

    Any worker may be among the first, so `ReceiveFirst` must be able to hear from them all.
    """
    sent = {edge.index for edge in schedule.edges if edge.source == DRIVER}
    runnable = [(program.device, _messages(program)) for program in schedule.programs]
    waiting: dict[int, list[tuple[int, Iterator[Step]]]] = defaultdict(list)
    while runnable:
        device, steps = runnable.pop()
        for step in steps:
            if isinstance(step, Send):
                sent.add(step.edge)
                runnable += waiting.pop(step.edge, [])
            elif isinstance(step, Recv) and step.edge not in sent:
                waiting[step.edge].append((device, steps))
                break
    if waiting:
        waits = (
            f"device {device} waits for edge {edge} from device {schedule.edges[edge].source}"
            for edge, waiters in waiting.items()
            for device, _ in waiters
        )
        raise BadScheduleError(f"The programs deadlock: {'; '.join(waits)}.")


def _messages(program: Program) -> Iterator[Step]:
    for step in program.steps:
        if isinstance(step, ReceiveFirst):
            yield from (Recv(edge, None) for edge in step.edges)
        else:
            yield step


def _verify_buffers(program: Program) -> None:
    def fail(problem: str) -> None:
        raise BadScheduleError(f"On device {program.device}, step {position} {problem}: {step}")

    lasting = (Role.VARIABLE, Role.CONSTANT)
    filled = {number for number, buffer in enumerate(program.buffers) if buffer.role in lasting}
    committed = False
    undone = {x.launch.outputs[0].buffer for x in program.steps if isinstance(x, Undo)}
    for position, step in enumerate(program.steps):  # noqa: B007
        if committed and not isinstance(step, Launch | When | End):
            fail("comes after the commit")
        committed = committed or isinstance(step, Commit)
        read, written = values_read(step), values_written(step)
        if any(v.type.nbytes > program.buffers[v.buffer].nbytes for v in (*read, *written)):
            fail("overruns a buffer")
        if any(value.buffer not in filled for value in read):
            fail("reads a buffer that nothing has filled")
        roles = {
            program.buffers[value.buffer].role for value in written if value.buffer not in undone
        }
        if Role.CONSTANT in roles or (Role.VARIABLE in roles and not committed):
            fail("writes a constant, or a variable before the commit")
        filled.update(value.buffer for value in written)
