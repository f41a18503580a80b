"""Shows how far an epoch is, and a Model's summary."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from dataflow.core.shapes import describe
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.layers.base import Layer
from dataflow.support import nest

Logs = Mapping[str, float]
_REFRESHES_PER_SECOND = 5


class Display:
    """`verbose` is 0 for nothing, 2 for a line at the end, or 1 for a bar too on a terminal.

    "auto" is 1 on a terminal or in a notebook, and otherwise 0.
    """

    def __init__(self, verbose: int | str) -> None:
        if verbose not in ("auto", 0, 1, 2):
            raise BadValueError(f"`verbose` is 'auto', 0, 1 or 2, not {verbose!r}.")
        self._console = console = Console(markup=False, highlight=False, emoji=False)
        is_watched = console.is_terminal or console.is_jupyter
        self._shows_lines = is_watched if verbose == "auto" else bool(verbose)
        self.shows_bar = console.is_terminal and verbose in ("auto", 1)
        self._has_shown_bar = False

    @contextmanager
    def bar(
        self, title: str, total: int | None, start: int = 0
    ) -> Iterator[Callable[[int, Logs], None]]:
        """Gives a function to call with the batches done and the results so far."""
        self._began = time.monotonic()
        if not self.shows_bar:
            yield lambda done, logs: None
            return
        columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(
            TextColumn("{task.description}", markup=False),
            *columns,
            TextColumn("{task.fields[logs]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=_REFRESHES_PER_SECOND,
        ) as progress:
            waiting = "" if self._has_shown_bar else "planning and compiling"
            self._has_shown_bar = True
            task = progress.add_task(title, total=total, completed=start, logs=waiting)
            yield lambda done, logs: progress.update(task, completed=done, logs=_listed(logs))

    def finish(self, title: str, logs: Logs) -> None:
        self.say(f"{title}  {time.monotonic() - self._began:.1f} s  {_listed(logs)}")

    def acknowledge_interrupt(self) -> None:
        """A signal's handler calls it, perhaps in the middle of a buffered write."""
        if self._shows_lines:
            with suppress(OSError):
                os.write(2, b"\nSaving after this step. Another Ctrl-C stops at once.\n")

    def say(self, text: str) -> None:
        if self._shows_lines:
            self._console.print(text, soft_wrap=True)


def summarise(model: Layer, layers: list[Layer], print_fn: Callable[[str], Any] | None) -> None:
    table = Table("Layer", "Output", "Parameters", title=model.name, title_justify="left")
    table.columns[2].justify = "right"
    for layer in layers:
        call = layer._layer_state.first_call
        tensors = [x for x in nest.flatten(call and call.outputs) if isinstance(x, Tensor)]
        shapes = ", ".join(describe(x._type.shape) for x in tensors)
        table.add_row(f"{layer.name} ({type(layer).__name__})", shapes, f"{layer.count_params():,}")
    trainable = sum(variable._type.size for variable in model.trainable_variables)
    console = Console(
        markup=False, highlight=False, emoji=False, color_system=None, force_jupyter=False
    )
    with console.capture() as captured:
        console.print(table, f"{model.count_params():,} parameters, {trainable:,} trainable")
    (print_fn or print)(captured.get().rstrip())


def _listed(logs: Logs) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in logs.items())
