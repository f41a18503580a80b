"""Summaries: tensors that are fetched together, and then encoded in the user's process.

Encoding comes after the run has committed, so it must not fail. All that could be wrong is checked
here, or by an op before the run.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.graph import Graph, GraphKeys, get_default_graph
from dataflow.core.origin import Origin, users_line
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.arrays import reshape
from dataflow.ops.composite import graph_of
from dataflow.ops.creation import convert_to_tensor
from dataflow.support.progress import charged

Keys = Iterable[str] | None


@dataclass(frozen=True)
class Part:
    kind: str
    tag: str
    tensor: Tensor | None = None
    strings: np.ndarray | None = None  # the text of a summary that has no tensor
    max_outputs: int = 1
    sample_rate: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What `df.summary.scalar` and its like give. Fetching it gives TensorBoard's bytes."""

    name: str
    graph: Graph
    _parts: tuple[Part, ...]

    def eval(self, feed_dict: Any = None, session: Any = None) -> bytes:
        """Its bytes in a Session, by default the enclosing one."""
        return (session or self.graph._default_session()).run(self, feed_dict)

    def _tensors(self) -> list[Tensor]:
        return [part.tensor for part in self._parts if part.tensor is not None]

    @charged("recording")
    def _encode(self, arrays: Sequence[Any]) -> bytes:
        # Protocol buffers and Pillow are slow to import.
        from dataflow.summary.encoding import encode

        return encode(self._parts, arrays)

    def __repr__(self) -> str:
        return f"<df summary {self.name!r}>"


def scalar(name: str, tensor: Any, collections: Keys = None, family: str | None = None) -> Summary:
    """One number. The dashboard and TensorBoard draw its curve."""
    value, origin = _begin("scalar", name, tensor, family)
    shape = value._type.shape
    if shape is not None and any(size not in (1, None) for size in shape):
        raise BadValueError(f"{origin}: {value._type}\nIt takes one number. Reduce the tensor.")
    if shape != ():
        with value.graph.name_scope(origin.name + "/"):
            value = reshape(value, [])
    return _finish(value.graph, Part("scalar", origin.name, value), collections)


def histogram(
    name: str, values: Any, collections: Keys = None, family: str | None = None
) -> Summary:
    """The distribution of a tensor's finite values.

    If it has others, the scalar `name/not_finite` counts them.
    """
    value, origin = _begin("histogram", name, values, family)
    return _finish(value.graph, Part("histogram", origin.name, value), collections)


def image(
    name: str,
    tensor: Any,
    max_outputs: int = 3,
    collections: Keys = None,
    family: str | None = None,
) -> Summary:
    """The first images of a `[batch, height, width, channels]` tensor, with 1, 3 or 4 channels.

    Floats are scaled to fill the range, one image at a time. `uint8` is taken as it is.
    """
    value, origin = _begin("image", name, tensor, family)
    shape = value._type.shape
    if shape is None or len(shape) != 4 or shape[3] not in (1, 3, 4):
        raise BadValueError(
            f"{origin}: {value._type}\n"
            "It takes [batch, height, width, channels], with 1, 3 or 4 channels."
        )
    if not (value.dtype.is_floating or value.dtype == dtypes.uint8):
        raise BadTypeError(f"{origin}: {value._type}\nIt takes floats or uint8.")
    part = Part("image", origin.name, _first(value, max_outputs, origin), max_outputs=max_outputs)
    return _finish(value.graph, part, collections)


def audio(
    name: str,
    tensor: Any,
    sample_rate: float,
    max_outputs: int = 3,
    collections: Keys = None,
    family: str | None = None,
) -> Summary:
    """The first clips of a `[batch, frames]` or `[batch, frames, channels]` tensor, in [-1, 1]."""
    value, origin = _begin("audio", name, tensor, family)
    shape = value._type.shape
    if shape is None or len(shape) not in (2, 3) or (*shape, 1)[2] not in range(1, 65):
        raise BadValueError(
            f"{origin}: {value._type}\n"
            "It takes [batch, frames], or [batch, frames, channels] with 1 to 64 channels."
        )
    if not (isinstance(sample_rate, Real) and 1 <= float(sample_rate) <= 2**24):
        raise BadValueError(f"{origin}: sample_rate is a number of hertz, not {sample_rate!r}.")
    clips = _first(value, max_outputs, origin)
    part = Part("audio", origin.name, clips, None, max_outputs, float(sample_rate))
    return _finish(value.graph, part, collections)


def text(name: str, tensor: Any, collections: Keys = None) -> Summary:
    """Markdown: a string, or a list or table of them. A tensor's numbers are written out."""
    if isinstance(tensor, Tensor) or np.asarray(tensor).dtype.kind not in "US":
        value, origin = _begin("text", name, tensor, None)
        return _finish(value.graph, Part("text", origin.name, value), collections)
    graph = get_default_graph()
    part = Part("text", _tag(graph, name, None), strings=np.array(tensor))
    return _finish(graph, part, collections)


def merge(inputs: Iterable[Summary], collections: Keys = None, name: str | None = None) -> Summary:
    """One summary that holds all of `inputs`."""
    listed = [inputs] if isinstance(inputs, Summary | Tensor) else list(inputs)
    if not listed:
        raise BadValueError("There are no summaries to merge.")
    parts: dict[str, Part] = {}
    for each in listed:
        if not isinstance(each, Summary):
            raise BadTypeError(f"Only summaries can be merged, not {each!r:.80}.")
        if each.graph is not listed[0].graph:
            raise BadValueError(f"The summary {each.name!r} belongs to another graph.")
        parts |= {part.tag: part for part in each._parts}
    graph = listed[0].graph
    merged = Summary(graph._unique_name(name or "Merge"), graph, tuple(parts.values()))
    return _collected(merged, collections or ())


def merge_all(
    key: str = GraphKeys.SUMMARIES, scope: str | None = None, name: str | None = None
) -> Summary | None:
    """All the summaries of the default graph as one, or None if it has none."""
    found = get_default_graph().get_collection(key, scope)
    return merge(found, name=name) if found else None


def _begin(kind: str, name: str, value: Any, family: str | None) -> tuple[Tensor, Origin]:
    graph = graph_of([value])
    origin = Origin(_tag(graph, name, family), f"summary.{kind}", *users_line())
    with graph.as_default(), graph.name_scope(origin.name + "/"):
        return convert_to_tensor(value), origin


def _tag(graph: Graph, name: str, family: str | None) -> str:
    if not isinstance(name, str) or not name.strip("/"):
        raise BadValueError(f"A summary's first argument is its name, not {name!r:.80}.")
    # A tensor's name, such as "w:0", is a common choice.
    name = name.replace(":", "_").encode(errors="replace").decode().strip("/")
    if family:
        return f"{family}/{graph._unique_name(f'{family}/{name}')}"
    return graph._unique_name(name)


def _first(value: Tensor, count: int, origin: Origin) -> Tensor:
    if not isinstance(count, Integral) or count < 1:
        raise BadValueError(f"{origin}: max_outputs is a count from 1 up, not {count!r}.")
    with value.graph.name_scope(origin.name + "/"):
        return value[:count]


def _finish(graph: Graph, part: Part, collections: Keys) -> Summary:
    keys = [GraphKeys.SUMMARIES] if collections is None else collections
    return _collected(Summary(part.tag, graph, (part,)), keys)


def _collected(summary: Summary, keys: Iterable[str]) -> Summary:
    for key in [keys] if isinstance(keys, str) else keys:
        summary.graph.add_to_collection(key, summary)
    return summary
