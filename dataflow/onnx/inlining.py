"""Inlines a model's local functions with ONNX's own inliner, and makes up for what that leaves out.

It ignores the defaults of a function's attributes, passes over a function that imports another
opset than the model does, and has no bound on what a few nested functions grow to.
"""

from __future__ import annotations

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import onnx
import onnx.inliner

from dataflow.onnx.protos import DamageError, opset_of, within
from dataflow.support import limits

# A function's domain and name. Its overloads share them.
Key = tuple[str, str]
# A message holds less than 2 GiB.
_MOST_BYTES = 1 << 31


def levels_of(model: onnx.ModelProto) -> list[list[Key]]:
    """Its functions, each in an earlier level than all that it calls."""
    if not model.functions:
        return []
    overloads = defaultdict(list)
    for function in model.functions:
        overloads[function.domain, function.name].append(function)
    bodies = {key: _calls(*functions) for key, functions in overloads.items()}
    try:
        order = [key for key in TopologicalSorter(bodies).static_order() if key in bodies]
    except CycleError as error:
        raise DamageError(f"Its function {error.args[1][0][1]!r} calls itself.") from None
    levels = defaultdict(list)
    depths, nodes, sizes = dict[Key, int](), dict[Key, int](), dict[Key, int]()
    for key in order:
        depths[key] = 1 + max((depths.get(x, 0) for x in bodies[key]), default=0)
        limits.CONTROL_FLOW.check(depths[key], "The nesting of the model's functions")
        levels[depths[key]].append(key)
        each = [(x.ByteSize(), _calls(x)) for x in overloads[key]]
        nodes[key] = max(sum(nodes.get(x, 1) for x in calls) for _, calls in each)
        sizes[key] = max(own + sum(sizes.get(x, 0) for x in calls) for own, calls in each)
    calls = _calls(model.graph)
    limits.OPS.check(sum(nodes.get(x, 1) for x in calls), "The model, with its functions inlined,")
    if sum(sizes.get(x, 0) for x in calls) >= _MOST_BYTES:
        raise DamageError("With its functions inlined, it would pass ONNX's limit of 2 GB.")
    return [levels[depth] for depth in sorted(levels, reverse=True)]


def inlined(model: onnx.ModelProto, levels: list[list[Key]]) -> onnx.ModelProto:
    """Level by level, since only then is it known which attributes each call leaves out."""
    opset = opset_of(model)
    for function in model.functions:
        own, nodes = opset_of(function), within(function, onnx.NodeProto)
        if all(x.domain or _since(x.op_type, own) == _since(x.op_type, opset) for x in nodes):
            del function.opset_import[:]
            function.opset_import.extend(model.opset_import)
    for level in levels:
        defaults = {(x.domain, x.name, x.overload): x.attribute_proto for x in model.functions}
        for node in within(model.graph, onnx.NodeProto):
            given = {x.name for x in node.attribute}
            key = node.domain, node.op_type, node.overload
            node.attribute.extend(x for x in defaults.get(key, ()) if x.name not in given)
        try:
            model = onnx.inliner.inline_selected_functions(model, level)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise DamageError(error) from None
    return model


def _calls(*holders: onnx.FunctionProto | onnx.GraphProto) -> list[Key]:
    return [(x.domain, x.op_type) for holder in holders for x in within(holder, onnx.NodeProto)]


def _since(operator: str, opset: int) -> int | None:
    is_defined = onnx.defs.has(operator, opset)
    return onnx.defs.get_schema(operator, opset).since_version if is_defined else None
