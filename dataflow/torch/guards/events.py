"""Reports each site that watched code reaches in this thread, beside any debugger or coverage."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from dataflow.errors import UnimplementedError
from dataflow.torch.guards.bytecode import Site, sites
from dataflow.torch.guards.code import Role, role, works_for_the_step


class Listener(Protocol):
    def enter(self, frame: FrameType) -> bool:
        """A frame that is not machinery starts or resumes. False if it is not part of the step."""

    def reach(self, frame: FrameType, site: Site) -> None:
        """The site is about to run. An error raised here is raised there."""

    def unmute(self, result: Any) -> None:
        """The muted frame has returned."""


class Events:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread = threading.get_ident()
        self._paused = False
        # The outermost running frame under which nothing is watched.
        self.muted: FrameType | None = None
        # Whether that frame fills a cache or handles a signal, so that not even its logging counts.
        self.is_apart = False
        # False if a debugger took over, so that some sites went unseen.
        self.complete = True

    @property
    def listening(self) -> bool:
        return not self._paused and threading.get_ident() == self._thread

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _admits(self, frame: FrameType) -> bool:
        if self.muted is not None:
            return False
        self.is_apart = not self._listener.enter(frame)
        if self.is_apart or role(frame) is Role.MUTED:
            self.muted = frame
            return False
        return works_for_the_step(frame)

    def _leave(self, frame: FrameType, result: Any) -> None:
        if frame is self.muted:
            self.muted = None
            self._listener.unmute(result)


_Tracer = Callable[[FrameType, str, Any], Any]


class _Traced(Events):
    """Python 3.11 has one trace function, so ours passes events on to the one that it replaces."""

    def start(self) -> None:
        self._theirs: Any = sys.gettrace()
        self._ours = self._call
        sys.settrace(self._ours)

    def stop(self) -> None:
        current = sys.gettrace()
        self.complete &= current is self._ours
        if current is self._ours or current is None:
            sys.settrace(self._theirs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        # Tracing slows all Python, and nearly all of a trace's time is spent under this.
        ours = sys.gettrace() is self._ours
        with super().paused():
            if ours:
                sys.settrace(self._theirs)
            try:
                yield
            finally:
                if ours:
                    sys.settrace(self._ours)

    def _call(self, frame: FrameType, event: str, argument: Any) -> _Tracer | None:
        theirs = self._theirs and self._pass_on(self._theirs, frame, event, argument)
        watched = role(frame) is not Role.SKIPPED and self._admits(frame)
        if not watched and frame is not self.muted and not theirs:
            frame.f_trace = None
            return None
        found = sites(frame.f_code) if watched else {}
        frame.f_trace_opcodes, frame.f_trace_lines = watched, bool(theirs)
        reach = self._listener.reach

        def trace(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal theirs
            if event == "opcode":
                if site := found.get(frame.f_lasti):
                    reach(frame, site)
                return
            if theirs:
                ours = frame.f_trace
                theirs = self._pass_on(theirs, frame, event, argument) or theirs
                frame.f_trace = ours
            if event == "return":
                self._leave(frame, argument)

        return trace

    def _pass_on(self, tracer: _Tracer, frame: FrameType, event: str, argument: Any) -> Any:
        """Calls their tracer, which may install itself, another, or none."""
        before = sys.gettrace()
        local = tracer(frame, event, argument)
        if before is self._ours and sys.gettrace() is not before:
            self._theirs = sys.gettrace()
            sys.settrace(before)
        return local


class _Monitored(Events):
    """From Python 3.12 on, each tool has events of its own, and unwanted ones cost nothing."""

    # The ids that Python reserves for no other kind of tool.
    _TOOLS = (4, 3)
    _ALL_TOOLS = 6

    def start(self) -> None:
        self._api = api = sys.monitoring  # type: ignore[attr-defined]
        free = [tool for tool in self._TOOLS if api.get_tool(tool) is None]
        if not free:
            raise UnimplementedError(
                "df.torch.function needs one of sys.monitoring's tools 3 and 4 while it traces, "
                f"and they are taken by {' and '.join(map(api.get_tool, self._TOOLS))}."
            )
        self._tool = free[0]
        self._instrumented: dict[int, CodeType] = {}
        kinds = api.events
        self._callbacks = {
            kinds.PY_START: self._begin,
            kinds.PY_RESUME: self._begin,
            kinds.INSTRUCTION: self._instruction,
            kinds.PY_RETURN: self._end,
            kinds.PY_YIELD: self._end,
            kinds.PY_UNWIND: self._end,
            kinds.LINE: lambda code, line: None,
        }
        self._local_events = kinds.INSTRUCTION | kinds.PY_RETURN | kinds.PY_YIELD
        # When the last tool that wants a line's event turns it off, as coverage does, CPython
        # drops the event of that line's first instruction.
        if any(map(api.get_tool, range(self._ALL_TOOLS))):
            self._local_events |= kinds.LINE
        api.use_tool_id(self._tool, "dataflow")
        for kind, callback in self._callbacks.items():
            api.register_callback(self._tool, kind, callback)
        api.set_events(self._tool, kinds.PY_START | kinds.PY_RESUME | kinds.PY_UNWIND)

    def stop(self) -> None:
        self._api.set_events(self._tool, 0)
        for code in self._instrumented.values():
            self._api.set_local_events(self._tool, code, 0)
        for kind in self._callbacks:
            self._api.register_callback(self._tool, kind, None)
        self._api.free_tool_id(self._tool)

    def _begin(self, code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if role(frame) is Role.SKIPPED:
            return self._api.DISABLE
        wanted = self.listening and (self._admits(frame) or frame is self.muted)
        if wanted and id(code) not in self._instrumented:
            self._instrumented[id(code)] = code
            self._api.set_local_events(self._tool, code, self._local_events)
        return None

    def _instruction(self, code: CodeType, offset: int) -> Any:
        if self.muted is None and self.listening:
            if (site := sites(code).get(offset)) is None:
                return self._api.DISABLE
            if works_for_the_step(frame := sys._getframe(1)):
                self._listener.reach(frame, site)
        return None

    def _end(self, code: CodeType, offset: int, result: Any) -> None:
        if self.muted is not None:
            self._leave(sys._getframe(1), result)


def events_for(listener: Listener) -> Events:
    return _Monitored(listener) if hasattr(sys, "monitoring") else _Traced(listener)
