"""The arguments of one `run`: fetches flattened, and feeds checked and converted."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.graph import Graph, GraphKeys
from dataflow.core.sparse import IndexedSlices, IndexedSlicesValue
from dataflow.core.tensor import Operation, Tensor
from dataflow.dtypes import to_array
from dataflow.errors import BadTypeError, BadValueError, UnimplementedError
from dataflow.ir.nodes import Computation
from dataflow.lowering.foresight import ForeseeingFeeds
from dataflow.lowering.segment import BoundaryPolicy
from dataflow.lowering.segment_cache import Run, SegmentCache
from dataflow.primitives.state import Assign, NoOp
from dataflow.summary.ops import Summary
from dataflow.support import limits, nest

Fetch = Tensor | Operation | Summary


class Request:
    def __init__(self, graph: Graph, fetches: Any, feed_dict: Mapping[Any, Any] | None) -> None:
        self._graph = graph
        self._structure = fetches
        self._tensors: dict[Tensor, int] = {}
        self._targets: dict[Operation, None] = {}
        # The summaries among the fetches. `pack` fills in their values.
        self.summaries: dict[Summary, bytes] = {}
        self._step: Tensor | None = None
        self._map(fetches, self._note)
        if self.summaries and (steps := graph.get_collection(GraphKeys.GLOBAL_STEP)):
            self._step = steps[0]
            self._note(steps[0])
        if feed_dict is not None and not isinstance(feed_dict, Mapping):
            raise BadTypeError(f"feed_dict maps tensors to values; got {feed_dict!r:.80}.")
        self.fed: dict[Tensor, np.ndarray] = {}
        self.feed(feed_dict or {})
        self.forecasts = [feed_dict.forecast] if isinstance(feed_dict, ForeseeingFeeds) else []

    @property
    def roots(self) -> tuple[Operation, ...]:
        return (*(tensor.op for tensor in self._tensors), *self._targets)

    def feed(self, values: Mapping[Any, Any]) -> None:
        """Add to the feeds."""
        pairs = [*self.fed.items(), *self._converted(values)]
        self.fed = dict(sorted(pairs, key=lambda pair: pair[0].op._index))
        self.feeds: list[np.ndarray] = list(self.fed.values())
        # Requests with one key share a plan, unless a value decides a shape or a branch.
        self.key: Hashable = (
            tuple(self._tensors),
            tuple(self._targets),
            tuple((tensor, array.shape) for tensor, array in self.fed.items()),
        )

    def start(self, segment_cache: SegmentCache) -> Run:
        return segment_cache.start(list(self._tensors), list(self._targets), self.fed)

    def lower(self, *, simplified: bool = True) -> Computation:
        """The run as one computation on its feeds, if that is all there is to it."""
        segment = self.start(SegmentCache(self._graph, BoundaryPolicy(on_workers=True))).segment
        if segment.end is not None or segment.after or len(segment.feeds) > len(self.feeds):
            raise UnimplementedError(f"The run of {self.label()} needs the driver's help.")
        return segment.computation if simplified else segment.lowered

    def pack(self, arrays: Sequence[np.ndarray]) -> Any:
        """The fetched values, nested as the fetches were. A scalar is a NumPy scalar."""

        def value(item: Fetch) -> Any:
            if isinstance(item, Operation):
                return None
            if isinstance(item, Summary):
                self.summaries[item] = item._encode([value(x) for x in item._tensors()])
                return self.summaries[item]
            array = arrays[self._tensors[item]]
            return array if array.ndim else array[()]

        return self._map(self._structure, value)

    def global_step(self, arrays: Sequence[np.ndarray]) -> int | None:
        """The graph's global step, which is fetched along with any summary."""
        return None if self._step is None else int(arrays[self._tensors[self._step]])

    def label(self) -> str:
        """What is fetched and the largest feed's shape, to tell this run's plan from others."""
        names = [x.name for x in self._targets] + [x.op.name for x in self._tensors]
        # A traced function, or a Model's step, is known by its scope.
        names = [x.removesuffix("/effects") for x in names if x.endswith("/effects")][:1] or names
        label = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
        if self.feeds:
            label += f" on {list(max(self.feeds, key=np.size).shape)}"
        return label.encode(errors="replace").decode() or "nothing"

    @cached_property
    def initializes(self) -> tuple[str, ...]:
        """The variables to initialise, in building order, if the run does nothing else."""
        if self._tensors or self.summaries:
            return ()
        names: dict[int, str] = {}
        seen, pending = set(self._targets), list(self._targets)
        while pending:
            op = pending.pop()
            primitive = op._primitive
            if isinstance(primitive, NoOp):
                pending += set(op.control_inputs) - seen
                seen.update(op.control_inputs)
            elif (
                isinstance(primitive, Assign)
                and self._graph._variables[primitive.variable].initializer is op
            ):
                names[op._index] = primitive.variable
            else:
                return ()
        return tuple(names[index] for index in sorted(names))

    def _note(self, item: Fetch) -> None:
        if isinstance(item, Tensor):
            self._tensors.setdefault(item, len(self._tensors))
        elif isinstance(item, Summary):
            if item.graph is not self._graph:
                raise BadValueError(f"The summary {item.name!r} belongs to another graph.")
            self.summaries[item] = b""
            for tensor in item._tensors():
                self._note(tensor)
        else:
            self._targets[item] = None

    def _map(self, fetch: Any, visit: Callable[[Fetch], Any], depth: int = 0) -> Any:
        if isinstance(fetch, Tensor | Operation):
            self._graph._operation(fetch)
            return visit(fetch)
        if isinstance(fetch, list | tuple):
            depth = nest.deeper(depth)
            items = [self._map(item, visit, depth) for item in fetch]
            return type(fetch)(*items) if hasattr(fetch, "_fields") else type(fetch)(items)
        if isinstance(fetch, Mapping):
            depth = nest.deeper(depth)
            return {key: self._map(item, visit, depth) for key, item in fetch.items()}
        if isinstance(fetch, IndexedSlices):
            parts = fetch.values, fetch.indices, fetch.dense_shape
            return IndexedSlicesValue(*(x if x is None else self._map(x, visit) for x in parts))
        if isinstance(fetch, Summary):
            return visit(fetch)
        if isinstance(fetch, str):
            graph = self._graph
            find = graph.get_tensor_by_name if ":" in fetch else graph.get_operation_by_name
            return visit(find(fetch))
        raise BadTypeError(
            f"Cannot fetch {fetch!r:.80}. Fetch tensors, ops or their names, alone or in lists, "
            "tuples and dicts."
        )

    def _converted(self, feed_dict: Mapping[Any, Any]) -> Iterator[tuple[Tensor, np.ndarray]]:
        for key, value in feed_dict.items():
            if isinstance(key, tuple):
                if not hasattr(value, "__len__") or len(value) != len(key):
                    raise BadValueError(f"{len(key)} tensors cannot be fed {value!r:.80}.")
                yield from self._converted(dict(zip(key, value, strict=True)))
                continue
            tensor = self._graph.get_tensor_by_name(key) if isinstance(key, str) else key
            if not isinstance(tensor, Tensor):
                raise BadTypeError(f"Cannot feed {key!r:.80}: a key is a tensor or its name.")
            self._graph._operation(tensor)
            try:
                if tensor.op._was_folded:
                    raise BadValueError(
                        "Its value was relied on while building. Use placeholder_with_default."
                    )
                array = to_array(value, tensor.dtype)
                shapes.merge(tensor._type.shape, array.shape)
                limits.RANK.check(array.ndim, "Its value")
            except (BadValueError, BadTypeError) as error:
                problem = f"Cannot feed {tensor.op._origin}, which is {tensor._type}. {error}"
                raise type(error)(problem) from None
            yield tensor, array
