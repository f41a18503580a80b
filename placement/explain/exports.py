"""A plan in the formats of other tools: DOT, GraphML, and the Chrome trace that Perfetto opens."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from placement.explain.crossings import edges
from placement.explain.described import Described, Op
from placement.explain.trace import Trace
from placement.explain.words import size

# Okabe and Ito's colours, which stay apart under each common kind of colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def dot(plan: Described) -> str:
    """A cluster for each device, or set of devices. Edges that cross between them give bytes."""
    numbers = {op.name: number for number, op in enumerate(plan.ops)}
    lines = ["digraph plan {", '  node [shape=box, style="rounded,filled", fillcolor=white];']
    clusters: dict[tuple[int, ...], list[Op]] = {}
    for op in plan.ops:
        clusters.setdefault(tuple(op.devices), []).append(op)
    for number, (devices, ops) in enumerate(clusters.items()):
        colour = COLOURS[devices[0] % len(COLOURS) if len(devices) == 1 else -1]
        lines.append(f"  subgraph cluster_{number} {{")
        lines.append(f'    label={_quoted(plan.where(ops[0]) or "no device")}; color="{colour}";')
        for op in ops:
            label = _quoted(op.name, str(op.type or op.kind))
            attributes = f'label={label}, tooltip={_quoted(op.reason.text)}, color="{colour}"'
            lines.append(f"    n{numbers[op.name]} [{attributes}];")
        lines.append("  }")
    for source, reader, crossing in edges(plan):
        marked = f" [label={_quoted(size(crossing))}, penwidth=2]" if crossing else ""
        lines.append(f"  n{numbers[source.name]} -> n{numbers[reader.name]}{marked};")
    return "\n".join([*lines, "}", ""])


def graphml(plan: Described) -> str:
    root = ElementTree.Element("graphml", xmlns="http://graphml.graphdrawing.org/xmlns")
    texts = "name", "kind", "type", "device", "reason", "explanation"
    for key, owner, kind in [*((x, "node", "string") for x in texts), ("bytes", "edge", "long")]:
        fields = {"id": key, "for": owner, "attr.name": key, "attr.type": kind}
        ElementTree.SubElement(root, "key", fields)
    graph = ElementTree.SubElement(root, "graph", edgedefault="directed")
    ids = {op.name: f"n{number}" for number, op in enumerate(plan.ops)}
    for op in plan.ops:
        node = ElementTree.SubElement(graph, "node", id=ids[op.name])
        values = (
            op.name,
            op.kind,
            str(op.type or ""),
            plan.where(op),
            op.reason.kind,
            op.reason.text,
        )
        for key, value in zip(texts, values, strict=True):
            ElementTree.SubElement(node, "data", key=key).text = _NOT_IN_XML.sub("\ufffd", value)
    for source, reader, crossing in edges(plan):
        edge = ElementTree.SubElement(
            graph, "edge", source=ids[source.name], target=ids[reader.name]
        )
        ElementTree.SubElement(edge, "data", key="bytes").text = str(crossing)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def chrome_trace(plan: Described, traces: Mapping[str, Trace]) -> str:
    """A process for each trace, a thread for each device, and an arrow for each message."""
    events: list[dict[str, Any]] = []
    for pid, (title, trace) in enumerate(traces.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        critical, starts = set(trace.critical_path), {}
        for program in plan.programs:
            device = program.device
            thread = {"pid": pid, "tid": device + 1}
            events.append(
                {"ph": "M", "name": "thread_name", **thread, "args": {"name": plan.place(device)}}
            )
            for index, step in enumerate(program.steps):
                (start, end), op = trace.steps[device][index], plan.titles[device][index]
                name = op if op and not step.moves_data else f"{step.kind} {op or ''}".strip()
                at = starts[step.kind, step.edge, device] = {**thread, "ts": start * 1e6}
                details = {"ops": step.ops, "critical": (device, index) in critical}
                event = {"ph": "X", "name": name, "cat": step.kind, "dur": (end - start) * 1e6}
                events.append({**event, **at, "args": details})
        for transfer in plan.transfers:
            sent = starts.get(("send", transfer.edge, transfer.source or 0))
            received = starts.get(("receive", transfer.edge, transfer.destination or 0))
            if sent and received and None not in (transfer.source, transfer.destination):
                flow = {"name": transfer.op or "signal", "cat": "message", "id": len(events)}
                events += [{"ph": "s", **flow, **sent}, {"ph": "f", "bp": "e", **flow, **received}]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities in a quoted string."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\r": " "})
    return '"' + "\\n".join(_NOT_IN_XML.sub("\ufffd", x).translate(escapes) for x in lines) + '"'
