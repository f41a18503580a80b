"""Checks a schedule before any worker sees it. A failure here is our fault, not the user's."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from placement.memory import values_read, values_written
from placement.program import Commit, Launch, Program, Recv, Role, Send, Step
from placement.schedule import Schedule
from placement.topology import DRIVER


class BadScheduleError(RuntimeError):
    pass


def verify(schedule: Schedule) -> None:
    """Every receive has its send, no programs can deadlock, and only a commit changes variables."""
    _verify_edges(schedule)
    _verify_progress(schedule)
    for name in schedule.written & schedule.homes.keys():
        if not schedule.homes[name].cover():
            raise BadScheduleError(f"Only a part of {name!r} is written: {schedule.homes[name]}.")
    for program in schedule.programs:
        _verify_buffers(program)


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
    for (action, index, device), count in {**(expected - found), **(found - expected)}.items():
        problem = "lacks" if found[action, index, device] == 0 else f"has {count} too many of"
        raise BadScheduleError(f"Device {device} {problem} the {action} of edge {index}.")
    for program in schedule.programs:
        for step in program.steps:
            if isinstance(step, Send | Recv):
                carried = schedule.edges[step.edge].type
                if carried != (step.value and step.value.type):
                    raise BadScheduleError(f"Edge {step.edge} carries {carried}, unlike {step}.")


def _verify_progress(schedule: Schedule) -> None:
    """Run the programs' sends and receives. Sends never wait, so one order stands for all."""
    sent = {edge.index for edge in schedule.edges if edge.source == DRIVER}
    runnable = [(program.device, iter(program.steps)) for program in schedule.programs]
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


def _verify_buffers(program: Program) -> None:
    def fail(problem: str) -> None:
        raise BadScheduleError(f"On device {program.device}, step {position} {problem}: {step}")

    lasting = (Role.VARIABLE, Role.CONSTANT)
    filled = {number for number, buffer in enumerate(program.buffers) if buffer.role in lasting}
    committed = False
    for position, step in enumerate(program.steps):  # noqa: B007
        if committed and not isinstance(step, Launch):
            fail("comes after the commit")
        committed = committed or isinstance(step, Commit)
        read, written = values_read(step), values_written(step)
        if any(v.type.nbytes > program.buffers[v.buffer].nbytes for v in (*read, *written)):
            fail("overruns a buffer")
        if any(value.buffer not in filled for value in read):
            fail("reads a buffer that nothing has filled")
        roles = {program.buffers[value.buffer].role for value in written}
        if Role.CONSTANT in roles or (Role.VARIABLE in roles and not committed):
            fail("writes a constant, or a variable before the commit")
        filled.update(value.buffer for value in written)
