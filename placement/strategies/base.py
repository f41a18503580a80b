"""What the pipeline needs from a strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dataflow.ir import Computation
from placement.constraints import Colocation
from placement.topology import Topology


@dataclass(frozen=True)
class Distributed:
    computation: Computation  # with every node on a device, in the order to run them
    rows: tuple[int, ...] = ()  # each device's rows of the batch, if one was split


class Strategy(ABC):
    """The base of the strategies in `df.distribute`."""

    def _among(self, kept: Sequence[int]) -> Strategy:
        """The same strategy, when only these of its devices are left."""
        return self

    def _require(self, count: int) -> None:  # noqa: B027
        """Raises BadValueError if it cannot work on this many devices."""

    @abstractmethod
    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed: ...
