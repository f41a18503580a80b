"""A worker's part in `workers/transport/feed_ring.py`: it uploads the next run's large feeds."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from dataflow.errors import ResourceExhaustedError
from placement.fusion.kernel import Kernel
from placement.schedule.program import ControlStep, Program, Recv, Step, regions_of_steps
from workers.backends.base import Backend, Call, Memory, OverlappingBackend
from workers.runtime.mailbox import Mailbox
from workers.runtime.memory import Block, DeviceMemory
from workers.transport.feed_ring import FeedRing


class EarlyUploads:
    """One executor's part. With no room for a spare buffer, it uploads as a run needs to."""

    def __init__(
        self, ring: FeedRing, program: Program, backend: Backend, mailbox: Mailbox
    ) -> None:
        self._ring, self._backend, self._mailbox = ring, backend, mailbox
        self._gpu = backend if isinstance(backend, OverlappingBackend) else None
        self._write = self._gpu.start_write if self._gpu else backend.write
        received = (x for x in program.steps if isinstance(x, Recv) and x.edge in ring.slots)
        self._types = {x.edge: x.value.type for x in received if x.value}
        self._spares: dict[int, Memory] = {}
        # The run whose feed each spare buffer holds.
        self._holds: dict[int, int] = {}
        self._steps = program.steps

    def place(self, may_block: Callable[[Step], bool]) -> int:
        """The step before which `upload_next` is due: the host's first wait after the feeds came.

        The host has then queued all that it can, and no small feed waits behind the upload.
        """
        steps = self._steps
        fed = (at for at, x in enumerate(steps) if isinstance(x, Recv) and x.edge in self._types)
        last, places = max(fed, default=-1), enumerate(regions_of_steps(steps))
        sure = (at for at, region in places if at > last and not region)
        return next(
            x for x in sure if may_block(steps[x]) and not isinstance(steps[x], ControlStep)
        )

    def allocate(self, memory: DeviceMemory) -> list[Block]:
        blocks = []
        for edge, type in self._types.items() if self._gpu else ():
            with suppress(ResourceExhaustedError):
                if memory.can_keep(type.nbytes):
                    blocks.append(memory.kept(type.nbytes))
                    self._spares[edge] = blocks[-1].memory
        return blocks

    def pin(self) -> Callable[[], None]:
        slots = (slot for edge in self._types for slot in self._ring.slots[edge])
        return self._gpu.pin(*slots) if self._gpu else lambda: None

    def arrival(self, edge: int, into: Memory, usual_slot: np.ndarray) -> Callable[[], None]:
        """The action that puts this run's feed in its buffer."""
        flags, copy = self._ring.flags[edge], None
        if edge in self._spares:
            call = Call(Kernel.copying(self._types[edge]), (self._spares[edge],), (into,))
            (copy,) = self._backend.prepare([call])

        def arrive() -> None:
            run = self._mailbox.run
            if flags[0] and copy and self._holds.get(edge) == run:
                copy()
            else:
                self._write(into, self._ring.slot(edge, run) if flags[0] else usual_slot)

        return arrive

    def upload_next(self) -> None:
        following = self._mailbox.run + 1
        for edge, spare in self._spares.items():
            if self._gpu and self._ring.flags[edge][1]:
                # Staging may keep the host busy.
                self._gpu.flush()
                self._write(spare, self._ring.slot(edge, following))
                self._holds[edge] = following
