"""The tile IR: the statements of one work-group, on whole tiles.

    Matrix (global memory) --Load--> Fragments (registers) --Write--> LocalTile
    Matrix ---------------------------Copy--------------------------> LocalTile
    LocalTile --Read--> Fragments --MultiplyAdd--> Fragments

No statement names a vendor. `render.py` writes each for the program's instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

from dataflow.dtypes import DType
from workers.codegen.gpu.instructions import Instruction
from workers.codegen.gpu.layouts import Layout, LocalTile, Point
from workers.codegen.gpu.scalars import Scalar, Value
from workers.codegen.launch import ceil_div

ITEM, GROUP = Scalar("item"), Scalar("group_number")
# Local tiles start at multiples of this, so that a swizzle knows each element's bank.
_ALIGNMENT = 128


class Namer(Protocol):
    """Gives an index a name, so that it is worked out once."""

    def __call__(self, name: str, value: Value, /) -> Value: ...


@dataclass(frozen=True)
class Matrix:
    """A matrix in a buffer. It is zero wherever `locate` says that an element does not exist."""

    buffer: str
    dtype: DType
    # Gives an element's offset, and whether it exists. A run exists whole or not at all.
    locate: Callable[[Namer, Value, Value], tuple[Value, Value]]


@dataclass(frozen=True)
class Fragments:
    name: str
    dtype: DType
    layout: Layout


@dataclass(frozen=True)
class Let:
    name: str
    value: Value


@dataclass(frozen=True)
class Table:
    name: str
    values: tuple[int, ...]


@dataclass(frozen=True)
class Declare:
    fragments: Fragments


@dataclass(frozen=True)
class Zero:
    fragments: Fragments


@dataclass(frozen=True)
class Loop:
    counter: Scalar
    start: Value
    stop: Value
    step: int
    unroll: int  # how many copies of the body a GPU should get
    body: list[Statement]


@dataclass(frozen=True)
class When:
    condition: Value
    body: list[Statement]


@dataclass(frozen=True)
class Barrier:
    pass


@dataclass(frozen=True)
class Load:
    into: Fragments
    source: Matrix
    origin: Point


@dataclass(frozen=True)
class Copy:
    """Starts to fill a tile, in runs of 16 bytes. Only a `staged` instruction has it."""

    into: LocalTile
    source: Matrix
    origin: Point
    layout: Layout


@dataclass(frozen=True)
class Commit:
    """Makes a batch of the copies that this item has started since the last."""


@dataclass(frozen=True)
class Await:
    """Waits for all but this many of the item's latest batches."""

    pending: int


@dataclass(frozen=True)
class Write:
    """Converts the elements to the tile's type."""

    into: LocalTile
    source: Fragments


@dataclass(frozen=True)
class Read:
    """The origin is a multiple of the fragments' extent."""

    into: Fragments
    source: LocalTile
    origin: Point = (0, 0)


@dataclass(frozen=True)
class MultiplyAdd:
    """c[i * len(b) + j] += a[i] @ b[j]"""

    c: Fragments
    a: Fragments
    b: Fragments


@dataclass(frozen=True)
class Text:
    """Elementwise work, in C."""

    text: str


Statement: TypeAlias = (
    Let | Table | Declare | Zero | Loop | When | Barrier | Text
    | Load | Copy | Commit | Await | Write | Read | MultiplyAdd
)  # fmt: skip


@dataclass
class Program:
    """Collects the statements of a kernel."""

    instruction: Instruction
    items: int
    body: list[Statement] = field(default_factory=list)
    # Each local tile, and its first byte.
    tiles: dict[str, tuple[DType, int]] = field(default_factory=dict)
    local_bytes: int = 0
    # The functions that its `Text` calls.
    helpers: dict[str, None] = field(default_factory=dict)
    _taken_bytes: int = 0
    _names: dict[str, int] = field(default_factory=dict)

    def add(self, *statements: Statement) -> None:
        self.body += statements

    def text(self, *lines: str) -> None:
        self.add(*map(Text, lines))

    def number(self, name: str, value: str) -> str:
        """Names a float."""
        self.text(f"const float {(name := self.fresh(name))} = {value};")
        return name

    def fresh(self, name: str) -> str:
        count = self._names[name] = self._names.get(name, 0) + 1
        return name if count == 1 else f"{name}_{count}"

    def let(self, name: str, value: Value) -> Value:
        if isinstance(value, int) or value.text.isidentifier():
            return value
        self.add(Let(name := self.fresh(name), value))
        return Scalar(name)

    def unsigned(self, name: str, argument: str) -> Scalar:
        self.add(Let(name := self.fresh(name), Scalar(argument)))
        return Scalar(name)

    def lookup(self, name: str, values: Sequence[int], number: Value) -> Value:
        if len(set(values)) == 1:
            return values[0]
        self.add(Table(table := self.fresh(f"{name}_table"), tuple(values)))
        return self.let(name, Scalar(f"{table}[{number}]"))

    def fragments(self, name: str, dtype: DType, layout: Layout) -> Fragments:
        self.add(Declare(made := Fragments(self.fresh(name), dtype, layout)))
        return made

    def zeros(self, name: str, dtype: DType, layout: Layout) -> Fragments:
        self.add(Zero(made := self.fragments(name, dtype, layout)))
        return made

    def allocate(self, tile: LocalTile, slots: int = 1) -> LocalTile:
        tile = replace(tile, name=self.fresh(tile.name))
        self.tiles[tile.name] = tile.dtype, self._taken_bytes
        self._taken_bytes += reserved_bytes(tile, slots)
        self.local_bytes = max(self.local_bytes, self._taken_bytes)
        return tile

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Later tiles take the memory of those allocated within it, so need a barrier first."""
        taken = self._taken_bytes
        yield
        self._taken_bytes = taken

    @property
    def spare_bytes(self) -> int:
        return self.local_bytes - self._taken_bytes

    @contextmanager
    def loop(
        self, name: str, start: Value, stop: Value, step: int = 1, unroll: int = 1
    ) -> Iterator[Scalar]:
        loop = Loop(Scalar(self.fresh(name)), start, stop, step, unroll, [])
        with self._within(loop):
            yield loop.counter

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._within(When(condition, [])):
            yield

    @contextmanager
    def _within(self, block: Loop | When) -> Iterator[None]:
        self.add(block)
        outer, self.body = self.body, block.body
        yield
        self.body = outer


def reserved_bytes(tile: LocalTile, slots: int = 1) -> int:
    return ceil_div(slots * tile.nbytes, _ALIGNMENT) * _ALIGNMENT
