"""TensorFlow 1's ways to run a cell along a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.scopes import variable_scope
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.layers.stepping import kept_where, run_steps, swap_batch_and_time
from dataflow.nn.rnn_cell import checked_cell
from dataflow.ops.control import ensure_shape
from dataflow.ops.creation import convert_to_tensor, zeros_like
from dataflow.ops.indexing.positions import counted
from dataflow.ops.math import cast
from dataflow.primitives.movement import sizes_of
from dataflow.support import nest


def static_rnn(
    cell: Any,
    inputs: Sequence[Any],
    initial_state: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> tuple[list[Any], Any]:
    """Apply a cell to each of a list of inputs in turn. It gives their outputs and the last state.

    Past its `sequence_length`, a row keeps its state and its outputs are zeros.
    """
    if not isinstance(inputs, list | tuple) or not inputs:
        raise BadTypeError(f"`inputs` is a list with a tensor for each step, not {inputs!r:.80}.")
    first, outputs = convert_to_tensor(nest.flatten(inputs)[0]), []
    with variable_scope(scope or "rnn", values=[first]) as entered:
        state = _first_state(cell, initial_state, sizes_of(first)[0], dtype or first.dtype)
        lengths = None if sequence_length is None else _lengths(sequence_length)
        for time, x in enumerate(inputs):
            output, after = cell(x, state)
            if lengths is not None:
                is_live = time < lengths
                output = kept_where(is_live, output, nest.map_leaves(zeros_like, output))
                after = kept_where(is_live, after, state)
            outputs.append(output)
            state = after
            entered.reuse_variables()
    return outputs, state


def dynamic_rnn(
    cell: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state: Any = None,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
) -> tuple[Any, Any]:
    """Loop a cell along [batch, time, ...] inputs. It gives every output, and the last state.

    With `time_major` the first two axes of the inputs and outputs are swapped. Past its
    `sequence_length`, a row keeps its state and its outputs are zeros.
    """
    return _looped(cell, inputs, sequence_length, initial_state, dtype, time_major, scope or "rnn")


def bidirectional_dynamic_rnn(
    cell_fw: Any,
    cell_bw: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """`dynamic_rnn` in both directions. It gives both outputs, and then both last states."""
    with variable_scope(scope or "bidirectional_rnn", values=nest.flatten(inputs)):
        ahead = _looped(cell_fw, inputs, sequence_length, initial_state_fw, dtype, time_major, "fw")
        back = _looped(
            cell_bw, inputs, sequence_length, initial_state_bw, dtype, time_major, "bw", True
        )
    return (ahead[0], back[0]), (ahead[1], back[1])


def _looped(
    cell: Any,
    inputs: Any,
    lengths: Any,
    initial_state: Any,
    dtype: Any,
    time_major: bool,
    scope: Any,
    backwards: bool = False,
) -> tuple[Any, Any]:
    with variable_scope(scope, values=nest.flatten(inputs)):
        sequences = _tensors(inputs)
        if any(x._type.rank < 3 for x in nest.flatten(sequences)):
            raise BadValueError(f"The inputs are [batch, time, features], not {inputs!r:.80}.")
        sequences = sequences if time_major else swap_batch_and_time(sequences)
        first = nest.flatten(sequences)[0]
        steps, batch = sizes_of(first)[:2]
        state = _first_state(cell, initial_state, batch, dtype or first.dtype)
        live = None if lengths is None else counted(steps)[:, None] < _lengths(lengths)
        outputs, state = run_steps(cell, sequences, state, live, reverse=backwards)
        return outputs if time_major else swap_batch_and_time(outputs), state


def _first_state(cell: Any, given: Any, batch: Any, dtype: Any) -> Any:
    checked_cell(cell)
    return cell.zero_state(batch, dtype) if given is None else _tensors(given)


def _lengths(lengths: Any) -> Tensor:
    return ensure_shape(cast(lengths, dtypes.int64), [None])


def _tensors(nested: Any) -> Any:
    """A list of numbers is one tensor, and any other nesting is kept."""
    if all(isinstance(x, int | float) for x in nest.flatten(nested)):
        return convert_to_tensor(nested)
    return nest.map_leaves(convert_to_tensor, nested)
