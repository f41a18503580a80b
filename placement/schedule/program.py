"""What one device does in one run. Programs are flat, frozen data; they are sent to the workers.

    receives, launches, host calls, sends ... | Commit | launches that compute and store new values

Everything that can fail comes before `Commit`, and changes no variable without an `Undo`. Where
several devices take part in a run that writes variables, they agree first, through edges that carry
no tensor: each tells one leader that it is ready, and the leader answers with its decision. Among
many, both go by a `Tree`, in which a device votes once its children have. Workers that a run can do
without (see `Quorum`) have no vote: `ReceiveFirst` hears from enough of them.

The steps between a `Repeat` or a `When` and its `End` are a block, which the worker runs as often
as it must. An edge in a loop has one slot like any other, so each iteration begins with a signal
from its receivers that the slot is free.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dataflow.core.shapes import TensorType
from dataflow.ir.control import Block, Region
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Piece, Slab
from dataflow.primitives.sources import Constant
from dataflow.support.symbolic.arithmetic import total
from placement.fusion.kernel import Kernel

# Edges' slots lie one after another, each beginning at a multiple of this.
SLOT_ALIGNMENT = 128


class Role(enum.Enum):
    TEMPORARY = enum.auto()  # holds one value after another, and nothing between runs
    CONSTANT = enum.auto()  # filled once, when the program is loaded
    VARIABLE = enum.auto()  # outlives the plan, and is shared with the Session's other plans
    EDGE = enum.auto()  # holds one slot's values alone, so it may be the transport's own memory
    KEPT = enum.auto()  # a worker adds it, for what it derives from weights once for many runs


@dataclass(frozen=True)
class Buffer:
    role: Role
    nbytes: int
    variable: str | None = None
    constant: Constant | None = None
    edge: int | None = None
    region: Piece | None = None  # of the variable, if it is not the whole


@dataclass(frozen=True)
class Value:
    """A row-major tensor at the start of one of the program's buffers."""

    buffer: int
    type: TensorType


@dataclass(frozen=True)
class Edge:
    """One message a run, or an iteration, sent once and received once by each destination.

    The source, or a destination, may be DRIVER: the edge is then a feed or a fetch.
    """

    index: int
    source: int
    destinations: tuple[int, ...]
    type: TensorType | None  # None for a vote or a decision
    op: str = ""  # the user's op whose value it carries
    # For a feed or a fetch: which one, and which region of it, if not the whole.
    argument: int | None = None
    region: Slab | None = None
    # An earlier edge whose slot it takes: one the other way, whose value was overwritten with
    # this one's where it lay, or one the same way that is done with.
    reuses: int | None = None
    repeats: int = 1  # how often it is expected to be sent
    # Its type is only the room that a transport keeps, since its size differs from run to run.
    may_be_shorter: bool = False

    @property
    def slot(self) -> int:
        """The edge that its memory in the transport is named after."""
        return self.index if self.reuses is None else self.reuses

    @property
    def nbytes(self) -> int:
        return 0 if self.type is None else self.type.nbytes


@dataclass(frozen=True)
class Division:
    """Every device has this launch. Where they share its variables, each does one part of it."""

    parts: int
    items: int  # the work-items of a part


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    ops: tuple[str, ...]  # the user's ops that it computes
    scratch: Value | None = None
    division: Division | None = None
    # For those who explain it: the op of each of the kernel's instructions, where that is known.
    makers: tuple[str, ...] = ()
    microbatch: int | None = None


@dataclass(frozen=True)
class HostCall:
    """Runs `primitive.evaluate` in the worker's process. An error is prefixed with `described`."""

    primitive: Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]  # none for a check
    ops: tuple[str, ...]
    described: str


@dataclass(frozen=True)
class Send:
    """Never waits for a receiver."""

    edge: int
    value: Value | None


@dataclass(frozen=True)
class Recv:
    edge: int
    value: Value | None
    # It waits for the leader's decision. Having voted, a device may not give up by itself: only
    # the word of the one that took its vote, or a death, ends this wait, never a cancellation.
    decision: bool = False


@dataclass(frozen=True)
class ReceiveFirst:
    """Waits for any `count` of these signals, and tells the senders of the others to give up.

    `value` gets a bool for each edge: whether it was among the first. From then on, here and
    wherever that value is sent, a receive from a worker that was not leaves its buffer as it is.
    """

    edges: tuple[int, ...]
    count: int
    value: Value


@dataclass(frozen=True)
class Undo:
    """Is skipped, unless the run fails. Then it reverses the last launch that wrote its variable.

    It stands just before `Commit`, which is as long as its operands must last.
    """

    launch: Launch


@dataclass(frozen=True)
class Commit:
    """From here on the run cannot fail or be cancelled."""


@dataclass(frozen=True)
class Repeat:
    """Begins a loop of `limit` iterations. It ends sooner if a `Select` of its number takes arm 0.

    Costs assume `trips`, which is a guess unless `is_exact`.
    """

    number: int
    limit: Value
    trips: int
    is_exact: bool
    ops: tuple[str, ...]
    blank: tuple[Value, ...] = ()  # the stacks that it fills, which need no first value


@dataclass(frozen=True)
class Select:
    """Reads which of `count` arms the choice of this number takes."""

    number: int
    selector: Value
    count: int
    ops: tuple[str, ...]


@dataclass(frozen=True)
class When:
    """Begins steps that are skipped unless this arm was selected. An arm may have many blocks."""

    block: Block


@dataclass(frozen=True)
class End:
    block: Block


ControlStep = Repeat | Select | When | End
Step = Launch | HostCall | Send | Recv | ReceiveFirst | Undo | Commit | ControlStep


@dataclass(frozen=True)
class Program:
    device: int
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]

    @cached_property
    def nbytes(self) -> int:
        """The device memory that it needs, its variables included."""
        return total(buffer.nbytes for buffer in self.buffers)


def values_read(step: Step) -> tuple[Value, ...]:
    if isinstance(step, Launch | HostCall):
        return step.inputs
    if isinstance(step, Undo):
        return step.launch.inputs
    if isinstance(step, Repeat | Select):
        return (step.limit if isinstance(step, Repeat) else step.selector,)
    return (step.value,) if isinstance(step, Send) and step.value else ()


def values_written(step: Step) -> tuple[Value, ...]:
    if isinstance(step, Launch) and step.scratch:
        return (*step.outputs, step.scratch)
    if isinstance(step, Launch | HostCall):
        return step.outputs
    if isinstance(step, Repeat):
        return step.blank
    if isinstance(step, Undo):
        return (step.launch.scratch,) if step.launch.scratch else ()
    return (step.value,) if isinstance(step, Recv | ReceiveFirst) and step.value else ()


def regions_of_steps(steps: Sequence[Step]) -> list[Region]:
    """The blocks around each step. An `End` is inside its block."""
    regions: list[Region] = []
    region: Region = ()
    for step in steps:
        regions.append(region)
        if isinstance(step, Repeat | When):
            region += (step.block if isinstance(step, When) else Block(step.number),)
        elif isinstance(step, End):
            region = region[:-1]
    return regions


def repeats_of_steps(steps: Sequence[Step]) -> list[tuple[int, bool]]:
    """How often each step is expected to run if every arm is taken, and whether that is certain."""
    repeats, around = [], [(1, True)]
    for step in steps:
        repeats.append(around[-1])
        count, is_exact = around[-1]
        if isinstance(step, Repeat):
            around.append((count * step.trips, is_exact and step.is_exact))
        elif isinstance(step, When):
            around.append((count, False))
        elif isinstance(step, End):
            around.pop()
    return repeats
