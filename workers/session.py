"""The Session: a graph, its devices, and the values of its variables."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Self, cast

import numpy as np

from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.origin import Precision
from dataflow.errors import BadTypeError, BadValueError
from dataflow.lowering.fills.fill import HostValue
from dataflow.lowering.request import Request
from dataflow.lowering.streams import Streams
from dataflow.models.sharing import VariableSync
from dataflow.support.file_arrays import Array
from placement.plan import Plan
from placement.strategies.base import Strategy
from workers.config import ClientOptions, ConfigProto
from workers.devices.selection import DeviceInfo, DevicesArgument
from workers.driver import recovery
from workers.driver.device_set import ElasticDeviceSet
from workers.driver.dispatch import Dispatcher
from workers.driver.hosting import Hosting, OnThreads
from workers.driver.initialiser import Initialiser


class Session:
    """Runs parts of a graph on a set of devices, and holds the values of its variables.

    `devices` is a count, or a list of names and LogicalDevices; None takes every GPU, or else one
    CPU device. `strategy` is one from `df.distribute`; None places one copy of the graph.
    `address` names a Ray cluster, and `logdir` a folder for the dashboard. `transport="ray"` sends
    tensors through Ray's object store. A run may take `timeout` seconds, planning and building
    aside. A `deterministic` Session plans without the clock or measured times. With
    `precision="bfloat16"`, products, convolutions and attention round their float32 operands to
    bfloat16, and add in float32.

    It sees the values that the graph's Models and functions have written.

    Runs from several threads take turns. A forked process cannot use its parent's Session.
    """

    _hosting: type[Hosting] = Hosting

    def __init__(
        self,
        *,
        devices: DevicesArgument = None,
        strategy: Strategy | None = None,
        address: str | None = None,
        graph: Graph | None = None,
        logdir: str | os.PathLike[str] | None = None,
        allow_soft_placement: bool = False,
        log_device_placement: bool = False,
        config: ConfigProto | None = None,
        transport: str = "auto",
        timeout: float | None = None,
        deterministic: bool = False,
        precision: Precision = "float32",
    ) -> None:
        if graph is not None and not isinstance(graph, Graph):
            raise BadTypeError(f"graph is a df.Graph, not {graph!r}.")
        options = ClientOptions(
            devices=devices,
            strategy=strategy,
            address=address,
            logdir=logdir,
            allow_soft_placement=allow_soft_placement,
            log_device_placement=log_device_placement,
            config=config,
            transport=transport,
            timeout=timeout,
            deterministic=deterministic,
            precision=precision,
        )
        self._graph = graph or get_default_graph()
        self._graph._has_had_session = True
        self._streams, self._initialiser = Streams(), Initialiser(self._graph)
        self._scopes: list[ExitStack] = []
        self._client = client = options.open(self._hosting, self._initialiser.first)
        self._lock, self._runner, self._recorder = client.lock, client.runner, client.recorder
        self._device_set = cast(ElasticDeviceSet, client.device_set)
        self._dispatcher = Dispatcher(self._graph, strategy, client, self._initialiser)
        self._is_asynchronous = not getattr(strategy, "_synchronous", True)
        self._sync = VariableSync(self._graph, self)
        # The Session that Models and functions share hands its values back as it closes.
        self._before_closing: Callable[[], None] | None = None

    @property
    def graph(self) -> Graph:
        """The graph that it runs."""
        return self._graph

    @property
    def devices(self) -> list[DeviceInfo]:
        """The devices that it has now. It waits for workers that are still starting."""
        if self._is_open and not (self._runner.is_connected or self._lock.is_forked):
            self._lock.take(self._runner.connect)
        return list(self._device_set.devices)

    def list_devices(self) -> list[DeviceInfo]:
        """`devices`, under TensorFlow's name."""
        return self.devices

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """The values of `fetches`, nested as they are. The arrays are the caller's to keep.

        A run that raises an error has changed no variable. After a timeout, Ctrl-C or a
        stopped worker it has changed either none, or all that it would have.
        """
        try:
            request = Request(self._graph, fetches, feed_dict)
            if not self._sync.is_following:
                return self._lock.take(self._run, request)
            written = self._sync.before(request)
            try:
                return self._lock.take(self._run, request)
            finally:
                self._sync.wrote(written)
        except MemoryError as error:
            raise recovery.out_of_memory(error) from error

    def plan(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Plan:
        """The Plan that `run` would use. It changes no variable."""
        return self._lock.take(self._plan, Request(self._graph, fetches, feed_dict))

    def update_devices(self, devices: DevicesArgument = None) -> None:
        """Choose the devices again, from the hosts that the cluster has now.

        `devices` is as for a new Session, but None repeats this Session's last request. Variables
        keep their values. If the request cannot be met, nothing changes.
        """
        self._client.between_steps(partial(self._device_set.move, devices), overwrites=True)

    def close(self) -> None:
        """Free the devices' memory. A run in another thread ends with an error."""
        self._client.close(self._before_closing, self._leave)

    def as_default(self) -> AbstractContextManager[Any]:
        """A context in which `Tensor.eval` and `Operation.run` use this Session."""
        return self._graph._sessions.holding(self)

    def __enter__(self) -> Self:
        scope = ExitStack()
        scope.enter_context(self._graph.as_default())
        scope.enter_context(self.as_default())
        self._scopes.append(scope)
        return self

    def __exit__(self, *_: object) -> None:
        with self._scopes.pop():
            self.close()

    @property
    def _is_open(self) -> bool:
        return self._client.is_open

    def _run(self, request: Request) -> Any:
        if self._graph._has_streams:
            return self._streams.run(request, self._dispatcher)
        return self._dispatcher.run(request)

    def _plan(self, request: Request) -> Plan:
        if self._graph._has_streams:
            self._streams.supply(request, consume=False)
        return self._dispatcher.plan(request)

    def _held_variables(self) -> list[str]:
        """The variables that have been given a value so far, though it may have been lost."""
        return [name for name in self._graph._variables if self._runner.variables.knows(name)]

    def _read_variables(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """The arrays may be the Session's own, so a caller must not change them."""
        self._sync.catch_up(names)
        return self._client.read(names)

    def _define_variables(self, names: Collection[str]) -> None:
        self._sync.catch_up(names)
        self._client.between_steps(partial(self._runner.variables.define, names))

    def _assign_variables(self, values: Mapping[str, HostValue]) -> None:
        """The arrays become the Session's own."""
        self._assign_own(values)
        if self._sync.is_following:
            self._sync.wrote(values)

    def _copy_from_variables(self, arrays: Mapping[str, Array]) -> None:
        """Fill the caller's own arrays, of any strides, with no other copy."""
        self._require_types(arrays)
        self._sync.catch_up(arrays)
        self._client.between_steps(partial(self._runner.variables.read_into, arrays))

    def _copy_to_variables(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Set variables from the caller's own arrays, of any strides, with no other copy.

        One that is on the devices is written there now. But the Session may go on referring to an
        array, so a caller that changes it must write that variable again before its next use.
        """
        self._require_types(arrays)
        overwrite = partial(self._initialiser.overwrite, arrays, self._runner.variables)
        self._client.between_steps(overwrite, overwrites=True)
        if self._sync.is_following:
            self._sync.wrote(arrays)

    def _drop_variables(self, names: Collection[str]) -> None:
        """Free their memory. The next use of one takes its initial value."""
        self._client.drop(names)

    def _require_types(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            type = self._graph._variables[name]._type
            if array.shape != type.shape or array.dtype != type.dtype.dtype:
                given = f"{array.dtype}{list(array.shape)}"
                raise BadValueError(f"The variable {name!r} is {type}, and its array {given}.")

    def _own_values(self, names: Collection[str]) -> dict[str, HostValue]:
        """As of now. Large ones are in a temporary file."""
        return self._client.between_steps(partial(self._runner.variables.host_values, names))

    def _assign_own(self, values: Mapping[str, HostValue]) -> None:
        assign = partial(self._initialiser.assign, values, self._runner.variables)
        self._client.between_steps(assign, overwrites=True)

    def _leave(self, closing: ExitStack) -> None:
        self._sync.leave(self)
        closing.callback(self._streams.close)


class InteractiveSession(Session):
    """A Session that is the default one until it is closed. It takes Session's arguments."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._defaults = self._graph._sessions.items
        self._defaults.append(self)

    def close(self) -> None:
        if self in self._defaults:
            self._defaults.remove(self)
        super().close()


class LocalSession(Session):
    """A Session whose workers are threads of this process, so that tests need no Ray."""

    _hosting = OnThreads
