"""Batches from Ray Data, whose rows go from Ray's object store straight to the devices.

    driver    sees only how long each block is, and feeds a ticket, (block, row), for each row
    strategy  splits the tickets as it would any batch
    worker    asks the registry for the blocks that its own tickets name, and reads those

A reference to a block may only travel in a Ray call, which is why the registry is an actor.
"""

from __future__ import annotations

import itertools
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import ray

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.data.pipe import Element, Pass, Pipe
from dataflow.dtypes import kind_of
from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError, UnavailableError
from dataflow.primitives.base import Primitive, Sharding
from workers.cluster import connection, reservation
from workers.cluster.remote import unless_ray_fails

_NAMESPACE = "dataflow"
# The blocks that a worker keeps, converted to arrays.
_BLOCKS_KEPT = 4


class _BlockRegistry:
    def __init__(self) -> None:
        self._blocks: dict[int, list[Any]] = {}

    def update(self, number: int, reference: list[Any], unwanted: list[int]) -> None:
        self._blocks[number] = reference
        for other in unwanted:
            del self._blocks[other]

    def fetch(self, number: int) -> list[Any]:
        return self._blocks[number]


@lru_cache(_BLOCKS_KEPT)
def _block(registry: str, number: int) -> dict[str, np.ndarray]:
    from ray.data.block import BlockAccessor

    def fetch() -> Any:
        held: Any = ray.get(ray.get_actor(registry, _NAMESPACE).fetch.remote(number))
        return ray.get(held[0])

    try:
        return dict(BlockAccessor.for_block(unless_ray_fails(fetch)).to_numpy())
    except (ray.exceptions.RayError, ValueError) as error:
        raise UnavailableError(f"A block of the Ray dataset could not be read: {error}") from None


@dataclass(frozen=True)
class ReadRows(Primitive):
    """(tickets) -> those rows of one column."""

    registry: str
    column: str
    row: TensorType

    host_only = True

    def infer(self, *operands: TensorType) -> TensorType:
        return self.row.with_shape((operands[0].shape[0], *self.row.shape))

    def evaluate(self, *operands: np.ndarray) -> Any:
        blocks, rows = operands[0].T
        result = np.empty((len(rows), *self.row.shape), self.row.dtype.dtype)
        for number in dict.fromkeys(blocks.tolist()):
            own = _block(self.registry, number)[self.column][rows[blocks == number]]
            own = _stacked(own, self.column)
            if own.shape[1:] != self.row.shape:
                raise InvalidArgumentError(
                    f"The column {self.column!r} began with rows of {self.row}, and now has rows "
                    f"of shape {list(own.shape[1:])}. Pad or resize them in Ray Data."
                )
            result[blocks == number] = dtypes.to_array(own, self.row.dtype)
        return result

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0,), 0)


def _stacked(rows: np.ndarray, column: str) -> np.ndarray:
    """Arrow gives a column of lists as an array of objects."""
    try:
        stacked = np.array(rows.tolist()) if rows.dtype == object else rows
    except ValueError:
        raise BadValueError(f"The rows of the column {column!r} differ in shape.") from None
    if kind_of(stacked.dtype) not in "biuf":
        raise BadTypeError(
            f"The column {column!r} holds {rows[0]!r:.60}, and only numbers can go to a device. "
            "Encode it, or drop it with select_columns, in Ray Data."
        )
    return stacked


class _Lease:
    """While it lives, the registry keeps one block."""


class _Tickets(list[np.ndarray]):
    """An element that keeps its blocks."""

    leases: list[_Lease]


class _Rows:
    """A `Remote`, and the recipe of its tickets."""

    def __init__(self, dataset: Any, batch_size: int, only_full: bool) -> None:
        self._dataset, self._batch_size, self._only_full = dataset, batch_size, only_full
        self._name = f"rows-{uuid.uuid4().hex}"
        options = {"name": self._name, "namespace": _NAMESPACE, "num_cpus": 0}
        self._registry: Any = ray.remote(_BlockRegistry).options(**options).remote()
        self._numbers = itertools.count()
        self._unwanted: deque[int] = deque()
        _warn_if_starved()
        try:
            first = unless_ray_fails(partial(dataset.take_batch, 1))
        except ValueError:
            raise BadValueError("The Ray dataset is empty.") from None
        arrays = {name: _stacked(rows, name) for name, rows in first.items()}
        self._reads = {
            name: ReadRows(self._name, name, TensorType(dtypes.as_dtype(x.dtype), x.shape[1:]))
            for name, x in arrays.items()
        }
        self.tickets = TensorType(dtypes.int64, (None, 2))
        self.types = {name: read.infer(self.tickets) for name, read in self._reads.items()}

    def tensors(self, tickets: Tensor) -> dict[str, Tensor]:
        return {name: read(tickets) for name, read in self._reads.items()}

    def arrays(self, tickets: np.ndarray) -> dict[str, np.ndarray]:
        return {name: read.evaluate(tickets) for name, read in self._reads.items()}

    def elements(self, _: Pass, start: int) -> Iterator[Element]:
        parts: list[np.ndarray] = []
        leases: list[_Lease] = []
        wanted, skipped = self._batch_size, start * self._batch_size
        for reference, length in self._blocks():
            row, skipped = min(skipped, length), max(skipped - length, 0)
            number, lease = self._register(reference) if row < length else (0, _Lease())
            while row < length:
                rows = np.arange(row, min(row + wanted, length))
                parts.append(np.stack([np.full_like(rows, number), rows], axis=1))
                leases.append(lease)
                row, wanted = row + len(rows), wanted - len(rows)
                if not wanted:
                    yield _element(parts, leases)
                    parts, leases, wanted = [], [], self._batch_size
        if parts and not self._only_full:
            yield _element(parts, leases)

    def _blocks(self) -> Iterator[tuple[Any, int]]:
        _warn_if_starved()
        # A position means nothing unless each pass gives its blocks in the same order.
        self._dataset.context.execution_options.preserve_order = True
        bundles = unless_ray_fails(self._dataset.iter_internal_ref_bundles)
        while (bundle := unless_ray_fails(partial(next, bundles, None))) is not None:
            for reference, facts in zip(bundle.block_refs, bundle.metadata, strict=True):
                yield reference, facts.num_rows

    def _register(self, reference: Any) -> tuple[int, _Lease]:
        number, lease = next(self._numbers), _Lease()
        unwanted = [self._unwanted.popleft() for _ in range(len(self._unwanted))]
        update = self._registry.update.remote
        unless_ray_fails(lambda: ray.get(update(number, [reference], unwanted)))
        # The garbage collector may run inside Ray, so it only leaves a note.
        weakref.finalize(lease, self._unwanted.append, number)
        return number, lease


def _warn_if_starved() -> None:
    if reservation.holds_every_core():
        warnings.warn(
            "The Session holds all of the cluster's CPUs, so Ray Data's tasks will wait until a "
            "host joins. Leave it some, with LogicalDevice('CPU', cores=...).",
            stacklevel=2,
        )


def _element(parts: list[np.ndarray], leases: list[_Lease]) -> Element:
    element = _Tickets([np.concatenate(parts)])
    element.leases = leases
    return element


def pipe(dataset: Any, batch_size: int, only_full: bool) -> Pipe:
    if not hasattr(dataset, "iter_internal_ref_bundles"):
        raise BadTypeError(f"Expected a ray.data.Dataset, but got {dataset!r:.80}.")
    connection.join(None)
    rows = _Rows(dataset, batch_size, only_full)
    return Pipe(rows.tickets, rows.elements, remote=rows)
