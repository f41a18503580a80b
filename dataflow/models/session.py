"""What Models and functions need of a Session, which a layer above this package provides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from dataflow.api import upper_layers
from dataflow.core.graph import Graph
from dataflow.lowering.streams import Streams
from dataflow.models.sharing import VariableOwner, VariableSync
from dataflow.train.saver import HoldsVariables


class Session(HoldsVariables, VariableOwner, Protocol):
    _streams: Streams
    _sync: VariableSync
    _before_closing: Callable[[], None] | None
    # A run may fetch an earlier step's values, as under asynchronous parameter servers.
    _is_asynchronous: bool

    @property
    def _is_open(self) -> bool: ...

    @property
    def _recorder(self) -> object | None:
        """What writes its run log, if it has a `logdir`."""

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any: ...

    def plan(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any: ...

    def close(self) -> None: ...


def open_session(graph: Graph, **options: Any) -> Session:
    return upper_layers.load("workers.session:Session")(graph=graph, **options)
