"""`df.summary.FileWriter`."""

from __future__ import annotations

import operator
import os
import weakref
from numbers import Real
from typing import Any, Self

from tensorboardX.proto.summary_pb2 import Summary

from dataflow.errors import BadTypeError, BadValueError
from placement.dashboard.events import values_of
from placement.dashboard.writer import LogWriter, checked_folder


class FileWriter:
    """Writes fetched summaries to a folder, at steps of the caller's choosing.

    TensorBoard and the dashboard both open that folder. `graph`, `max_queue` and `flush_secs` are
    accepted for ported scripts: a Session records its own graph, and writes follow within a second.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        graph: Any = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        *,
        filename_suffix: str | None = None,
    ) -> None:
        if filename_suffix and os.sep in filename_suffix:
            raise BadValueError(f"filename_suffix is part of a name, not {filename_suffix!r}.")
        self._log = LogWriter(checked_folder(logdir), filename_suffix or "")
        self._open = weakref.finalize(self, self._log.close)

    def get_logdir(self) -> str:
        """The folder that it writes to."""
        return str(self._log.folder)

    def add_summary(self, summary: Any, global_step: int | None = None) -> None:
        """`summary` is what `run` gave for one, or a `df.Summary`."""
        if not self._open.alive:
            raise BadValueError("The FileWriter is closed.")
        if hasattr(summary, "SerializeToString"):
            summary = summary.SerializeToString()
        if not isinstance(summary, bytes):
            raise BadTypeError(
                f"add_summary takes the bytes that `run` gave for a summary, not {summary!r:.80}."
            )
        try:
            step = 0 if global_step is None else operator.index(global_step)
        except TypeError:
            raise BadTypeError(f"global_step is an integer, not {global_step!r:.80}.") from None
        if not -(2**63) <= step < 2**63:
            raise BadValueError(f"global_step must fit 64 bits, and {step} does not.")
        # Bad bytes must fail here, and not later in the writer's thread.
        values_of(summary)
        self._log.add_summary(summary, step, thin=False)

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        """A point of a curve, from a number or a tensor that has one, as PyTorch's writer takes."""
        if not isinstance(tag, str) or not tag:
            raise BadValueError(f"add_scalar's first argument is a name, not {tag!r:.80}.")
        try:
            number = scalar_value.item() if hasattr(scalar_value, "item") else scalar_value
        except (ValueError, RuntimeError):
            number = None
        if not isinstance(number, Real):
            raise BadTypeError(f"add_scalar takes one real number, not {scalar_value!r:.80}.")
        value = Summary.Value(tag=tag.replace(":", "_"), simple_value=float(number))
        self.add_summary(Summary(value=[value]), global_step)

    def add_graph(self, graph: Any, global_step: int | None = None) -> None:
        """It writes nothing. `Session(logdir=...)` records the graph, with where each op ran."""

    def flush(self) -> None:
        """Wait until all that was added has been written."""
        self._log.flush()

    def close(self) -> None:
        """Write what is left, and take no more. The end of the process does this too."""
        self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
