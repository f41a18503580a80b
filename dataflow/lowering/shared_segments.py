"""Finds or makes the segment, with symbolic sizes, that runs of several sizes share.

    the first sizes seen     a segment of their own, all ints
    any others               a shared segment, if they pass its guards
    sizes that stay steady   a segment of their own again, once that will repay its planning

Nothing depends on a size being symbolic. Whatever goes wrong with one, in lowering or in planning,
is tried again with fewer symbols, and at last with none, which reports any real error.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from dataflow.errors import ResourceExhaustedError
from dataflow.lowering.partial_evaluation import PartialEvaluator, run_steps
from dataflow.lowering.segment import Segment
from dataflow.lowering.sizes.signatures import Signature
from dataflow.lowering.sizes.symbols import History, Place, Symbols
from dataflow.support import switches
from dataflow.support.symbolic.example import CoincidenceError, Example, SpecialisationError

# Plans a segment for these sizes, unless it has a plan that serves them. It tells whether they
# have been steady for long enough to earn a segment of their own.
Prepare: TypeAlias = Callable[[Segment, Sequence[int]], bool]
Lower: TypeAlias = Callable[[Symbols], tuple[PartialEvaluator, Segment]]

# Each halving in a U-Net takes one, for the height and for the width.
_MOST_ATTEMPTS = 24


class Found(NamedTuple):
    segment: Segment
    slots: list[Any]
    is_steady: bool


class SharedSegments:
    """Those that start at one position of a run."""

    def __init__(self) -> None:
        # The last is tried first, since it was made for a run that the others did not serve.
        self.signatures: dict[Segment, Signature] = {}
        self._history = History()

    def find(self, registers: object, prepare: Prepare) -> Found | None:
        """The segment that serves a run. It is given that run's sizes."""
        is_passed_over = False
        for segment, signature in reversed(self.signatures.items()):
            slots = [registers]
            if (sizes := signature.match(slots)) is None:
                continue
            with suppress(Exception):
                is_steady = prepare(segment, sizes)
                break
            is_passed_over = True
        else:
            return None
        if is_passed_over:
            self.signatures[segment] = self.signatures.pop(segment)
        segment.sizes = sizes
        if segment.before:
            with Example(sizes):
                run_steps(segment.before, slots)
        return Found(segment, slots, is_steady)

    def lowered(
        self, lower: Lower, undeclared: Mapping[Place, int], will_vary: bool, prepare: Prepare
    ) -> tuple[PartialEvaluator, Segment, Signature | None]:
        """A new segment. It has no signature if all its sizes are ints."""
        symbols, attempts = Symbols(self._history, undeclared, will_vary), 0
        while True:
            example, signature, attempts = Example(symbols.sizes), None, attempts + 1
            try:
                with example:
                    evaluator, segment = lower(symbols)
                    if symbols.read:
                        _ = segment.computation
                        signature = Signature(evaluator.guards, symbols, example.conditions)
                if signature:
                    example.coincidence, segment.sizes = None, symbols.values()
                    prepare(segment, segment.sizes)
            except Exception as error:
                if not symbols.read:
                    raise
                _retreat(symbols, error, example, attempts < _MOST_ATTEMPTS)
            else:
                symbols.record()
                return evaluator, segment, signature


def _retreat(symbols: Symbols, error: Exception, example: Example, may_retry: bool) -> None:
    zero = error.size if isinstance(error, CoincidenceError) else example.coincidence
    if switches.debugging("sizes"):
        cause = f"{zero!r} is zero" if zero is not None else repr(error)
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(x for x in reversed(frames) if "symbolic" not in x.filename)
        where = f"{frame.filename}:{frame.lineno}"
        print(f"Fewer symbols than {example.sizes}: {cause}, at {where}", file=sys.stderr)
    if may_retry and zero is not None:
        symbols.make_zero(zero)
    elif may_retry and isinstance(error, SpecialisationError):
        symbols.fix(error.size.symbols, is_failure=True)
    else:
        symbols.fix_all(is_failure=not isinstance(error, ResourceExhaustedError))
