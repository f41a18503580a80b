"""Random graphs of primitives, and a runner for their fused kernels that needs no plan."""

import math

import numpy as np

from dataflow import dtypes
from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType
from dataflow.ir.evaluator import evaluate
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import Feed, Fetch
from dataflow.primitives.indexing import Gather
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from dataflow.primitives.pooling import Pool, PoolWinner, Unpool
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.sources import Constant, Iota
from dataflow.primitives.window import Window
from placement.fusion.fuse import fuse
from placement.fusion.producers import storage_of
from placement.targets.scratch import scratch_bytes
from workers.backends.base import Call


class Builder:
    """Calling it adds a node."""

    def __init__(self):
        self.nodes, self.feeds, self.fetched = [], [], []
        self.device = 0

    def __call__(self, primitive, *inputs):
        type = primitive.infer(*(x.type for x in inputs))
        self.nodes.append(Node(primitive, inputs, type, Origin(primitive.kind), self.device))
        return self.nodes[-1]

    def feed(self, array):
        self.feeds.append(array)
        return self(Feed(len(self.feeds) - 1, Constant(array).infer()))

    def ones(self, *shape):
        return self.feed(np.ones(shape, np.float32))

    def scalar(self, value):
        return self(Constant(np.array(value, np.float32)))

    def fetch(self, *values):
        for value in values:
            self(Fetch(len(self.fetched)), value)
            self.fetched.append(value.type)

    def computation(self):
        return Computation((), fetch_types=tuple(self.fetched)).with_nodes(self.nodes)

    def groups(self):
        return fuse(self.computation())


def random_graph(seed, steps=14, devices=1):
    """Its values are small whole numbers, so that every order of adding gives the same sum."""
    rng, add = np.random.default_rng(seed), Builder()

    def pick(options):
        return options[rng.integers(len(options))]

    def fresh(shape):
        return add.feed(rng.integers(-3, 4, shape).astype(np.float32))

    def like(x):
        fitting = [value for value in values if value.type.shape == x.type.shape]
        thinner = [size if rng.random() < 0.5 else 1 for size in x.type.shape]
        return pick(fitting) if rng.random() < 0.6 else fresh(thinner[rng.integers(2) :])

    def spans(shape):
        starts = [int(rng.integers((size + 1) // 2)) for size in shape]
        return tuple(
            pick([(None, None, 1), (s, None, 1), (s, None, 2), (None, None, -1)]) for s in starts
        )

    def reshaped(x, rank):
        shape, rest = [], x.type.size
        for _ in range(rank - 1):
            shape.append(pick([n for n in range(1, rest + 1) if rest % n == 0 and n < 13]))
            rest //= shape[-1]
        return add(Reshape((*shape, rest)), x)

    def floats(x):
        return add(each.Cast(dtypes.float32), x)

    def step(x):
        shape, axis = x.type.shape, int(rng.integers(x.type.rank))
        match rng.integers(20):
            case 0 | 1:
                return reshaped(x, rng.integers(1, 5))
            case 2 | 3:
                return add(Transpose(tuple(rng.permutation(len(shape)).tolist())), x)
            case 4:
                return add(Slice(spans(shape)), x)
            case 5:
                chosen = spans(shape)
                return add(Pad(chosen, shape), add(Slice(chosen), x))
            case 6 if x.type.size < 2000:
                return add(Concat(axis), x, add(each.negative, x), x)
            case 7 if x.type.size < 2000:
                return add(Broadcast((3, *shape)), x)
            case 8 | 9:
                axes = tuple(a for a, size in enumerate(shape) if size > 1 and rng.random() < 0.5)
                total = add(Reduce(pick([each.add, each.maximum]), axes), x) if axes else x
                return pick([total, add(each.subtract, x, total)])
            case 10:
                return floats(add(ArgReduce(True, axis), x))
            case 11:
                return add(Gather(axis), x, add.feed(rng.integers(shape[axis], size=9)))
            case 12 if shape[-1] < 100:
                matrix = add(Reshape((math.prod(shape[:-1]), shape[-1])), x)
                return add(MatMul(), matrix, fresh((shape[-1], 12)))
            case 13:
                images, geometry = reshaped(x, 4), (Window((2, 1), "SAME"), (2, 2))
                pooled = add(Pool(*geometry, each.maximum), images)
                winners = add(PoolWinner(*geometry), images)
                return pick(
                    [pooled, add(Unpool(*geometry, images.type.shape[1:3]), pooled, winners)]
                )
            case 14:
                counts = add(Iota(dtypes.int32, shape, tuple(range(len(shape)))))
                return add(each.add, x, floats(counts))
            case 15:
                return add(each.Select(), add(each.less, x, like(x)), like(x), add.scalar(2))
        return add(pick([each.add, each.subtract, each.minimum]), x, like(x))

    values = [fresh(pick([(6, 4, 10), (12, 18), (2, 3, 4, 8), (5, 19)]))]
    for _ in range(steps):
        if rng.random() < 0.3:
            add.device = int(rng.integers(devices))
        values.append(step(pick(values[-3:])))
    add.fetch(values[-1], values[-2], pick(values))
    return add


def check_fused(backend, builders):
    """Run each graph's kernels in order, in place wherever that is allowed, against the oracle."""
    calls, results = [], []
    for builder in builders:
        computation, groups = builder.computation(), builder.groups()
        storage, memory = storage_of(computation.nodes), {}
        fetches = [node for node in computation.nodes if isinstance(node.primitive, Fetch)]
        last = {storage[x]: reader for reader in (*groups, *fetches) for x in reader.inputs}
        for node in computation.nodes:
            if isinstance(primitive := node.primitive, Feed | Constant):
                is_fed = isinstance(primitive, Feed)
                memory[node] = backend.allocate(node.type.nbytes)
                backend.write(
                    memory[node], builder.feeds[primitive.index] if is_fed else primitive.value
                )
        for group in groups:
            assert {node.device for node in group.nodes} == {group.device}
            inputs = tuple(memory[storage[x]] for x in group.inputs)
            spare = [x for x in group.inputs if x in group.overwritable and last[x] is group]
            for node in group.outputs:
                assert node not in memory
                donor = next((x for x in spare if _flat(x.type) == _flat(node.type)), None)
                spare = [x for x in spare if x is not donor]
                memory[node] = memory[donor] if donor else backend.allocate(node.type.nbytes)
            kernel, outputs = group.kernel(), tuple(memory[node] for node in group.outputs)
            calls.append(Call(kernel, inputs, outputs, backend.allocate(scratch_bytes(kernel))))
        expected = evaluate(computation, builder.feeds, None).fetches
        results += zip([memory[storage[node.inputs[0]]] for node in fetches], expected, strict=True)
    for launch in backend.prepare(calls):
        launch()
    for number, (memory, expected) in enumerate(results):
        actual = np.empty_like(expected)
        backend.read(memory, actual)
        np.testing.assert_allclose(actual, expected, 1e-5, err_msg=f"fetch {number}")


def _flat(type):
    return TensorType(type.dtype, (type.size,))
