"""Calls a function on stand-ins for its arguments, and leaves the user's objects as they were."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import torch

from dataflow.errors import DataflowError
from dataflow.torch import internals
from dataflow.torch.capture import autocast, optimisers, shadowing
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.arithmetic import symbolic_arithmetic, symbolic_momentum
from dataflow.torch.capture.decisions import Decisions
from dataflow.torch.capture.finishing import Finisher
from dataflow.torch.capture.patches import patched
from dataflow.torch.capture.real import RealTensors
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.capture.stand_ins import Freedom, StandIns, Symbolic, is_stand_in
from dataflow.torch.capture.trace import Trace
from dataflow.torch.guards import PythonState, Retrace, unread
from dataflow.torch.ops.composites import keep_whole
from dataflow.torch.refusals import refusal
from dataflow.torch.state import cells, watched

_thread = threading.local()
_GRAD_SCALER = (
    "A GradScaler decides in Python whether to step. Give it `enabled=False`, and autocast "
    "`dtype=torch.bfloat16`, which needs no scaling."
)
_CUDA = "It uses CUDA. Remove `.cuda()` or `device=`: the option `devices` says where to run."
_DATA_DEPENDENT = (
    "Python needs a tensor's value here, and the step has not run yet. Use torch.where in place of "
    "a branch, or return the tensor and decide outside the function."
)


class CannotFeed(Exception):
    """The trace reads the memory around the arguments of these indexes, so they are state."""

    def __init__(self, indexes: set[int]) -> None:
        self.indexes = indexes


def traced(
    python: PythonState, call: Arguments, freedom: Freedom, raising: Collection[str] = ()
) -> Trace:
    """It raises Retrace if it has learnt something that makes another attempt worthwhile."""
    recorder = Recorder()
    recorder.is_explaining = bool(raising)
    real = RealTensors(recorder)
    stepping = optimisers.Optimisers(recorder, real, freedom.symbolic > Symbolic.NOTHING)
    is_symbolic, stand_ins = freedom.symbolic is Symbolic.ALL, None
    decisions = Decisions(recorder, call.tensors, real.constants, raising, is_symbolic)
    shadows = freedom.shadows + freedom.optional_shadows * is_symbolic
    try:
        with watched.suspended(), ExitStack() as undo:
            undo.callback(real.undo)
            undo.enter_context(patched(_thread, "is_tracing", True))
            # Autocast keeps its casts of the weights until its block ends.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            with _own_generator(recorder, call), internals.quiet_shape_rules():
                stand_ins = StandIns(recorder, real, call, freedom)
                decisions.feeds = stand_ins.feeds
                with ExitStack() as modes:
                    for mode in (
                        internals.compiling(True),
                        internals.enable_python_dispatcher(),
                        keep_whole(),
                        symbolic_arithmetic(recorder),
                        shadowing.shadowed(shadows),
                        internals.plain_convolutions(),
                        decisions.intercepted(),
                        stepping.intercepted(),
                        real.intercepted(),
                        symbolic_momentum(),
                        autocast.followed(recorder.sources),
                        recorder.generators.intercepted(),
                        recorder,
                    ):
                        modes.enter_context(mode)
                    args, kwargs = stand_ins.arguments
                    with python.watch(
                        stand_ins.extra, is_stand_in, call.named_objects().values()
                    ) as watch:
                        stepping.watch, decisions.paused = watch, watch.paused
                        result = watch.call(*args, **kwargs)
                    if stand_ins.read_texts():
                        raise unread.Read
                    if failure := recorder.refused or decisions.failure:
                        raise failure
                finisher = Finisher(recorder, real, call, stand_ins, list(stepping.seen))
                trace = finisher.trace(result, watch.outputs)
        trace.record, trace.created_state = watch.record(), stepping.created
        trace.checks = decisions.checks
        finisher.guard_geometries(trace.record.tensors)
        # A gradient that something else holds cannot be given out again.
        trace.record.tensors.clear()
        return trace
    except BaseException as error:
        optimisers.forget(stepping.created)
        if isinstance(error, shadowing.Shadow):
            (freedom.shadows if error.is_needed else freedom.optional_shadows).extend(error.places)
            raise Retrace from None
        if read := stand_ins and (stand_ins.read_texts() or _suspected_texts(call, error)):
            call.reveal(read)
            raise Retrace from None
        strided = stand_ins.strided() if stand_ins and isinstance(error, Exception) else ()
        if parts := {x for x in strided if not cells.is_whole(call.tensors[x])}:
            raise CannotFeed(parts) from None
        if isinstance(error, internals.DataDependent):
            raise _explained(error) from None
        if recorder.refused and isinstance(error, Exception) and error is not recorder.refused:
            raise recorder.refused from None
        if isinstance(error, AssertionError | RuntimeError) and _is_cudas(error):
            raise refusal(_CUDA, _unwound(error)) from None
        raise
    finally:
        recorder.sources.finish()


def is_tracing() -> bool:
    return getattr(_thread, "is_tracing", False)


def _suspected_texts(call: Arguments, error: BaseException) -> range:
    """Native code raises an error of its own when it is given a stand-in for a string."""
    is_ours = isinstance(error, Retrace | DataflowError | internals.DataDependent)
    return range(len(call.hidden) if isinstance(error, Exception) and not is_ours else 0)


@contextmanager
def _own_generator(recorder: Recorder, call: Arguments) -> Iterator[None]:
    """A trace numbers its random operators alike whenever it is taken, and uses up no draws."""
    generator = torch.default_generator
    state, has_drawn = generator.get_state(), "seed" in vars(call)
    recorder.scalars.seed = call.seed
    if not has_drawn:
        del call.seed
    try:
        generator.manual_seed(recorder.scalars.trace_seed)
        yield
        if generator.initial_seed() != recorder.scalars.trace_seed:
            recorder.refuse("It seeds the generator. Call torch.manual_seed outside the function.")
    finally:
        generator.set_state(state)


def _explained(error: BaseException) -> Exception:
    frames = _unwound(error)
    is_scaler = any(x.f_globals["__name__"] == torch.amp.GradScaler.__module__ for x, _ in frames)
    return refusal(_GRAD_SCALER if is_scaler else _DATA_DEPENDENT, frames)


def _unwound(error: BaseException) -> list[tuple[FrameType, int]]:
    """From the innermost."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def _is_cudas(error: BaseException) -> bool:
    return _unwound(error)[0][0].f_globals is vars(torch.cuda)
