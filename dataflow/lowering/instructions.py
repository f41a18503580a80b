"""The instructions that a run is laid out as, and which registers are live between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from dataflow.core.tensor import Operation
from dataflow.primitives.base import Primitive

# An op's value, or one of a variable's.
Register: TypeAlias = Operation | str
# Registers, and for each whether its value matters or only its shape.
Uses: TypeAlias = dict[Register, bool]

_MARK_EVERY = 128


class Instruction:
    def reads(self) -> Uses:
        return {}

    def writes(self) -> Iterable[Register]:
        return ()

    def jumps(self, position: int) -> Sequence[int] | None:
        """Where it may go on, unless that is simply the next instruction."""
        return None


@dataclass(eq=False, slots=True)
class Compute(Instruction):
    op: Operation
    primitive: Primitive
    operands: tuple[Register, ...]
    is_fed: bool = False

    def sizes(self) -> list[Register]:
        return [tensor.op for tensor in self.primitive.size_tensors()]

    def values(self) -> Sequence[Register]:
        """The operands whose values it reads."""
        if not (unread := self.primitive.shape_operands):
            return self.operands
        return [x for at, x in enumerate(self.operands) if at not in unread]

    def reads(self) -> Uses:
        return dict.fromkeys(self.operands, False) | dict.fromkeys(
            (*self.values(), *self.sizes()), True
        )

    def writes(self) -> Iterable[Register]:
        return (self.op,)


@dataclass(eq=False)
class LoadVariable(Instruction):
    """Start a variable's running value."""

    variable: str
    target: Register

    def writes(self) -> Iterable[Register]:
        return (self.target,)


@dataclass(eq=False)
class Move(Instruction):
    """All at once."""

    targets: tuple[Register, ...]
    sources: tuple[Register, ...]

    def reads(self) -> Uses:
        return dict.fromkeys(self.sources, True)

    def writes(self) -> Iterable[Register]:
        return self.targets


@dataclass(eq=False)
class Clear(Instruction):
    """Make the target an empty list, or else absent."""

    target: Operation
    is_list: bool

    def writes(self) -> Iterable[Register]:
        return (self.target,)


@dataclass(eq=False)
class Save(Instruction):
    """Save a value in the target or, given a `position`, in the list that the target holds."""

    target: Operation
    source: Register
    shape_only: bool
    position: Register | None = None

    def reads(self) -> Uses:
        listed: Uses = {self.target: True, self.position: True} if self.position else {}
        return {self.source: not self.shape_only} | listed

    def writes(self) -> Iterable[Register]:
        return (self.target,)


@dataclass(eq=False)
class CallHost(Instruction):
    """A host call. A segment always ends here."""

    op: Operation
    operands: tuple[Register, ...]
    results: Mapping[Operation, int]

    def reads(self) -> Uses:
        return dict.fromkeys(self.operands, True)

    def writes(self) -> Iterable[Register]:
        return self.results


@dataclass(eq=False)
class Sync(Instruction):
    """Bring these values to the driver."""

    registers: tuple[Register, ...]

    def reads(self) -> Uses:
        return dict.fromkeys(self.registers, True)


@dataclass(eq=False)
class Jump(Instruction):
    target: int = -1

    def jumps(self, position: int) -> Sequence[int]:
        return (self.target,)


@dataclass(eq=False)
class Branch(Instruction):
    op: Operation
    selector: Register
    branches: list[int] = field(default_factory=list)
    end: int = -1

    def reads(self) -> Uses:
        return {self.selector: True}

    def jumps(self, position: int) -> Sequence[int]:
        return self.branches


@dataclass(eq=False)
class LoopTest(Instruction):
    """Go on into an iteration, or leave the loop for `end`."""

    op: Operation
    counter: Register
    limit: Register
    condition: Register | None
    carried: tuple[Register, ...] = ()
    inside: Sequence[Instruction] = ()
    # The positions of the loop's first instruction, of this one, and of the first after the loop.
    top: int = -1
    position: int = -1
    end: int = -1

    def reads(self) -> Uses:
        return {x: True for x in (self.counter, self.limit, self.condition) if x}

    def jumps(self, position: int) -> Sequence[int]:
        return position + 1, self.end

    @cached_property
    def invariants(self) -> list[Register]:
        """The values from outside that every iteration may read."""
        written = {x for step in self.inside for x in step.writes()}
        read = (x for step in self.inside for x, by_value in step.reads().items() if by_value)
        return [x for x in dict.fromkeys(read) if x not in written]

    @cached_property
    def is_straight(self) -> bool:
        """Whether every iteration runs the same instructions, with no call among them."""
        forks = (x for x in self.inside if isinstance(x, Branch | CallHost | LoopTest))
        return self.condition is None and list(forks) == [self]

    @cached_property
    def may_unroll(self) -> bool:
        return not any(
            isinstance(x, CallHost) or (isinstance(x, LoopTest) and x.condition)
            for x in self.inside
        )


@dataclass(eq=False)
class EnterLoop(Instruction):
    test: LoopTest
    is_regular: bool

    def reads(self) -> Uses:
        return {self.test.limit: True}


@dataclass(eq=False)
class Return(Instruction):
    fetches: tuple[Register, ...]
    variables: Mapping[str, Register]

    def reads(self) -> Uses:
        return dict.fromkeys((*self.fetches, *self.variables.values()), True)


class Code:
    """A run's instructions. A run that is one segment never asks what is live."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions = instructions
        self._live: dict[int, Uses] = {}

    @property
    def has_forks(self) -> bool:
        return any(isinstance(step, Branch | LoopTest) for step in self.instructions)

    def live(self, position: int) -> Uses:
        """The registers that may be read from this instruction on, before they are written."""
        if position in self._at_marks:
            return self._at_marks[position]
        if position not in self._live:
            mark = min(position - position % _MARK_EVERY + _MARK_EVERY, len(self.instructions))
            self._live[position] = self._sweep(mark, position, self._at_marks)
        return self._live[position]

    @cached_property
    def _at_marks(self) -> dict[int, Uses]:
        """What is live at each jump's target, and at regular places that keep a sweep short."""
        count = len(self.instructions)
        targets = (to for at, step in enumerate(self.instructions) for to in step.jumps(at) or ())
        known: dict[int, Uses] = {x: {} for x in (*targets, *range(0, count, _MARK_EVERY), count)}
        before = None
        while known != before:
            before = dict(known)
            self._sweep(count, 0, known)
        return known

    def _sweep(self, mark: int, until: int, at_marks: dict[int, Uses]) -> Uses:
        live = dict(at_marks[mark])
        for position in range(mark - 1, until - 1, -1):
            step = self.instructions[position]
            if (targets := step.jumps(position)) is not None:
                live = dict(at_marks[targets[0]])
                for target in targets[1:]:
                    _include(live, dict(at_marks[target].items() - live.items()))
            for register in step.writes():
                live.pop(register, None)
            _include(live, step.reads())
            if position in at_marks:
                at_marks[position] = dict(live)
        return live


def _include(live: Uses, uses: Uses) -> None:
    for register, by_value in uses.items():
        live[register] = by_value or live.get(register, False)
