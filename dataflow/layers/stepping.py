"""Scans a recurrent cell over a sequence, with masking, in a loop or unrolled."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.flow.functional import iterate
from dataflow.ops.arrays import stack, transpose
from dataflow.ops.creation import zeros_like
from dataflow.ops.math import where
from dataflow.support import nest

# (one step's inputs, state) -> (output, next state). Each may be nested.
Step = Callable[[Any, Any], tuple[Any, Any]]


def swap_batch_and_time(nested: Any) -> Any:
    return nest.map_leaves(lambda x: transpose(x, [1, 0, *range(2, x._type.rank)]), nested)


def kept_where(is_live: Tensor, new: Any, old: Any) -> Any:
    """For each row, the new values if it is live and otherwise the old, nested as those are."""
    pairs = zip(nest.flatten(new), nest.flatten(old), strict=True)
    return nest.pack_as(old, [where(is_live, a, b) for a, b in pairs])


def run_steps(
    step: Step,
    inputs: Any,
    state: Any,
    live: Tensor | None = None,
    first_output: Any = (),
    *,
    unroll: bool = False,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Every step's output, and the last state. Time is the first axis.

    Where `live`, which is [time, batch], is false, a row keeps its state. Its output is then zeros
    or, given a `first_output` to begin from, the one before. With `reverse` the steps run from the
    last, and each output stays at its own step's position.
    """
    repeats = live is not None and bool(nest.flatten(first_output))

    def advance(carried: tuple[Any, Any], item: Any) -> tuple[Any, Any]:
        before, last = carried
        output, after = step(item[0], before)
        if live is not None:
            idle = last if repeats else nest.map_leaves(zeros_like, output)
            output, after = kept_where(item[1], output, idle), kept_where(item[1], after, before)
        return (nest.pack_as(before, nest.flatten(after)), output if repeats else ()), output

    items, carried = (
        (inputs,) if live is None else (inputs, live),
        (state, first_output if repeats else ()),
    )
    if not unroll:
        carried, outputs = iterate(advance, carried, items, reverse=reverse)
        return outputs, carried[0]
    length, rows = nest.flatten(inputs)[0].shape.as_list()[0], []
    if not length:
        raise BadValueError("To be unrolled, a sequence needs a known length of at least 1.")
    order = slice(None, None, -1 if reverse else 1)
    for time in range(length)[order]:
        carried, output = advance(carried, nest.map_leaves(operator.itemgetter(time), items))
        rows.append(nest.flatten(output))
    return nest.pack_as(output, map(stack, zip(*rows[order], strict=True))), carried[0]
