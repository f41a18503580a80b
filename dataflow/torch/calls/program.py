"""A trace's graph as ops of a Session's graph, on given Variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch.fx import Node
from torch.fx.node import map_arg

from dataflow import dtypes
from dataflow.core.origin import Phase
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.ops.arrays import stack
from dataflow.ops.complex_numbers import Complex, parts
from dataflow.ops.control import group
from dataflow.ops.creation import constant, placeholder
from dataflow.primitives.shaping import Identity
from dataflow.torch.capture.trace import Trace
from dataflow.torch.capture.traced import key_of
from dataflow.torch.convert import convert
from dataflow.torch.source import Source
from dataflow.torch.state.store import Store
from dataflow.torch.symbols import SYMBOLIC, fixed
from dataflow.torch.types import dtype_of


@dataclass(frozen=True)
class Program:
    # The arguments' tensors, the numbers, and then any seed.
    feeds: list[Tensor]
    # By their indexes among the graph's outputs. The op that writes the Variables is under None.
    fetches: dict[int | None, Any]


def program_for(
    trace: Trace, store: Store, name: str, state: Sequence[Variable], made: Sequence[Variable]
) -> Program:
    """Traces that compute the same share one, and so share its plans."""
    position = {node: at for at, node in enumerate(trace.graph.find_nodes(op="placeholder"))}
    pairs = list(zip(trace.state, state, strict=True))
    reads = {x.placeholder: variable for x, variable in pairs if x.placeholder is not None}
    writes = [(x.output, variable) for x, variable in pairs if x.output is not None]
    writes += [(x.output, variable) for x, variable in zip(trace.made, made, strict=True)]
    fetched = {x.output for x in trace.tensors if x.output is not None}
    fetched |= {index for kind, index in trace.numbers if kind == "run"}
    fetched |= {*trace.written_arguments.values(), *trace.argument_gradients.values()}
    fetched |= {output for _, output in trace.overwritten or ()}
    key = (
        _digest(trace),
        frozenset((position[node], variable.op.name) for node, variable in reads.items()),
        frozenset((output, variable.op.name) for output, variable in writes),
        tuple(position[node] for node in (*trace.feeds, *trace.fed_numbers)),
        frozenset(fetched),
    )
    if key not in store.programs:
        with store.graph.as_default():
            store.programs[key] = _built(trace, store, name, reads, writes, sorted(fetched))
    return store.programs[key]


def _built(
    trace: Trace,
    store: Store,
    name: str,
    reads: dict[Node, Variable],
    writes: list[tuple[int, Variable]],
    fetched: list[int],
) -> Program:
    fed: dict[Node, Tensor] = {}
    checked: dict[Node, Tensor] = {}
    for node in trace.feeds:
        example = node.meta["val"]
        shape = list(map(fixed, example.shape))
        is_split = node in trace.batched and shape and (shape[0] or 0) > 1
        given = [None, *shape[1:]] if is_split else shape
        fed[node] = placeholder(dtype_of(example.dtype), given, name="argument")
        if is_split:
            checked[node] = Identity(tuple(shape))(fed[node])
    fed |= {node: placeholder(x, (), name="number") for node, x in trace.fed_numbers.items()}
    seed = [placeholder(dtypes.int64, (), name="seed")] if trace.draws else []
    inputs = (
        fed
        | checked
        | {node: _value(x, node) for node, x in reads.items()}
        | {node: constant(x) for node, x in trace.constants.items()}
    )
    placeholders = trace.graph.find_nodes(op="placeholder")
    outputs = convert(trace.graph, [inputs[node] for node in placeholders], *seed)
    updates = []
    for output, variable in writes:
        with store.graph._within(prefix=f"{variable.op.name}/", phase=Phase.UPDATE):
            updates.append(variable.assign(_real(outputs[output])))
    fetches: dict[int | None, Any] = {x: _tensor(outputs[x]) for x in fetched}
    with store.graph.name_scope(name):
        fetches[None] = group(updates, name="effects")
    return Program([*fed.values(), *seed], fetches)


def _value(variable: Variable, node: Node) -> Tensor:
    return (
        Complex()(variable[..., 0], variable[..., 1]) if node.meta["val"].is_complex() else variable
    )


def _real(value: Tensor) -> Tensor:
    return stack(parts(value), -1) if value.dtype.is_complex else value


def _tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else constant(output, type(output))


def _digest(trace: Trace) -> bytes:
    """Equal for two graphs that compute the same."""
    digest = xxhash.xxh3_128()
    order: dict[Node, Any] = {}
    for node in trace.graph.nodes:
        order[node] = f"%{len(order)}"
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            example = (
                (example.dtype, *map(key_of, example.shape)) if node.op == "placeholder" else 0
            )
        elif not isinstance(example, SYMBOLIC) or node in trace.fed_numbers:
            example = trace.fed_numbers.get(node)
        operands = map_arg((node.args, node.kwargs), order.__getitem__)
        role = node in trace.feeds, node in trace.batched, node.meta.get("draw"), example
        source = node.meta.get("source", Source())
        digest.update(
            f"{node.target}{operands}{role}{source.is_autocast, source.is_exact}".encode()
        )
        if node in trace.constants:
            digest.update(trace.constants[node].tobytes())
    return digest.digest()
