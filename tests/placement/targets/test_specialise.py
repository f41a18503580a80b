"""What each target makes of a computation."""

import numpy as np
import pytest

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.lowering.request import Request
from dataflow.primitives.matmul import MatMul
from placement.pipeline import Options, make_plan
from placement.schedule.program import HostCall, Launch
from placement.targets.specialise import legalise, specialise
from placement.topology import Device, Topology
from tests.dataflow.oracle import Oracle
from tests.dataflow.passes.test_products import fed
from tests.placement.made_up import cpus
from workers.codegen.generate import generate
from workers.codegen.source import Target


def arranged(fetches, feeds):
    """A CPU's primitives, once the results are known to be the same."""
    nodes = []

    def rewrite(computation):
        computation = specialise(legalise(computation).on_devices(lambda _: 0), cpus(1))
        nodes.extend(computation.nodes)
        return computation

    np.testing.assert_equal(
        Oracle(rewrite=rewrite).run(fetches, feeds), Oracle().run(fetches, feeds)
    )
    return [node.primitive for node in nodes]


def kernels(fetches, feeds, topology, strategy=None):
    """Those of each device."""
    computation = Request(df.get_default_graph(), fetches, feeds).lower()
    programs = make_plan(computation, topology, Options(strategy))._schedule.programs
    return [[x.kernel for x in each.steps if isinstance(x, Launch)] for each in programs]


def zeros(*shapes, dtype=df.float32):
    return {df.placeholder(dtype, shape): np.zeros(shape) for shape in shapes}


@pytest.mark.parametrize(("size", "padding"), [(6, "VALID"), (7, "VALID"), (7, "SAME")])
def test_a_convolutions_gradients_read_the_pools(graph, monkeypatch, size, padding):
    x, filters, bias = feeds = fed((2, size, 5, 3), (3, 2, 3, 8), (8,))
    y = df.nn.max_pool(df.nn.relu(df.nn.conv2d(x, filters, 1, "SAME") + bias), 2, 2, padding)
    gradients = df.gradients(y * y, [x, filters, bias])
    kinds = {primitive.kind for primitive in arranged(gradients[:2], feeds)}
    assert {"pooledinputgrad", "pooledfiltergrad"} <= kinds and "unpool" not in kinds
    monkeypatch.setenv("DATAFLOW_DISABLE", "pooled_convolutions")
    assert "unpool" in {primitive.kind for primitive in arranged(gradients, feeds)}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_gpu_s_tiles_are_given_the_unpooled_gradient(
    graph, local_session, simulated_gpus, precision
):
    simulated_gpus(1)
    rng = np.random.default_rng(0)
    x, filters = (df.placeholder("float32", shape) for shape in ((2, 7, 6, 3), (3, 3, 3, 8)))
    feeds = {each: rng.integers(-2, 3, each.shape.as_list()) for each in (x, filters)}
    y = df.nn.max_pool(df.nn.conv2d(x, filters, 1, "SAME"), 2, 2, "SAME")
    gradients = df.gradients(y * y, [x, filters])
    sess = local_session(devices=["GPU:0"], precision=precision)
    (program,) = sess.plan(gradients, feeds)._schedule.programs
    kernels = [step.kernel for step in program.steps if isinstance(step, Launch)]
    kinds = [step.primitive.kind for kernel in kernels for step in kernel.body]
    assert kinds.count("unpool") == 1 and {"convinputgrad", "convfiltergrad"} <= set(kinds)
    on_numpy = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    np.testing.assert_equal(sess.run(gradients, feeds), on_numpy.run(gradients, feeds))


def test_a_relu_after_a_residual_sum_does_not_count_as_sparse(graph):
    x, first, second, third = feeds = fed((4, 5), (5, 5), (5, 5), (5, 7))
    hidden = df.nn.relu(x @ first)
    y = df.nn.relu(hidden @ second + hidden) @ third
    products = [p for p in arranged(y, feeds) if isinstance(p, MatMul)]
    assert [hasattr(p, "sparse") for p in products] == [False, True, False]


def test_only_a_relu_and_its_gradient_count_as_sparse(graph, monkeypatch):
    x, first, second = feeds = fed((4, 5), (5, 6), (6, 7))
    y = df.nn.relu(x @ first) @ second

    def hints():
        primitives = arranged([y, *df.gradients(y * y, [x, first, second])], feeds)
        return {
            (p.transpose_a, p.transpose_b, getattr(p, "sparse", None))
            for p in primitives
            if isinstance(p, MatMul)
        }

    dense = {(False, False, None), (False, True, None)}
    assert hints() == dense | {
        (False, False, 0),
        (False, True, 0),
        (True, False, 0),
        (True, False, 1),
    }
    monkeypatch.setenv("DATAFLOW_DISABLE", "skip_zeros")
    assert hints() == dense | {(True, False, None)}


@pytest.mark.parametrize(
    ("switch", "labels"),
    [
        ("skip_zeros", {"cpu_sparse_product"}),
        ("winograd", {"cpu_winograd_convolution", "cpu_winograd_filter_gradient"}),
    ],
)
def test_an_algorithm_goes_to_cpus_alone_unless_switched_off(graph, monkeypatch, switch, labels):
    feeds = zeros((250, 1000), (1000, 999), (8, 14, 14, 32), (3, 3, 32, 64))
    x, weights, images, filters = feeds
    fetches = []
    for device in "/CPU:0", "/GPU:0":
        with df.device(device):
            y = df.nn.conv2d(images, filters, 1, "SAME")
            fetches += [df.nn.relu(x) @ weights, *df.gradients(y * y, filters)]
    topology = Topology(tuple(Device(DeviceName(0, kind, 0)) for kind in ("CPU", "GPU")))

    def used():
        return [
            labels & {stage.label for x in each for stage in generate(x, Target("cpu"))}
            for each in kernels(fetches, feeds, topology)
        ]

    assert used() == [labels, set()]
    monkeypatch.setenv("DATAFLOW_DISABLE", switch)
    assert used() == [set(), set()]


@pytest.mark.parametrize(
    "strategy", [df.distribute.MirroredStrategy(), df.distribute.PipelineStrategy()]
)
def test_float16_is_added_in_float32_across_devices_and_micro_batches(graph, strategy):
    x, weights = df.placeholder(df.float16, [None, 64]), df.Variable(np.ones((64, 64), "f2"))
    gradient = df.gradients(x @ weights @ weights, weights, x)[0]
    found = kernels(gradient, {x: np.zeros((256, 64))}, cpus(2), strategy)
    steps = [step for each in found for kernel in each for step in kernel.body]
    assert {step.type.dtype for step in steps if step.primitive.kind == "matmul"} == {df.float32}
    # The graph's own sum, of the two uses of the weights, is the only one in float16.
    sums = [step.type.dtype for step in steps if step.primitive.kind == "add"]
    assert df.float32 in sums and sums.count(df.float16) <= len(found)


def test_a_float16_gradient_is_scaled_before_it_is_summed(graph):
    x, bias = df.placeholder(df.float16, [4096, 2]), df.placeholder(df.float16, [2])
    (gradient,) = df.gradients((x + bias) * np.float16(2**-10), bias, x)
    feeds = {x: np.full((4096, 2), 64), bias: [0, 0]}
    np.testing.assert_array_equal(Oracle(rewrite=legalise).run(gradient, feeds), [256, 256])


@pytest.mark.parametrize("dtype", [df.float32, df.bfloat16, df.int32])
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_a_gpu_reduces_a_matrix_times_a_vector(graph, flips, dtype):
    gpu = Topology((Device(DeviceName(0, "GPU", 0), driver="opencl", uses_host_memory=False),))
    feeds, products, nodes = {}, [], []
    for *batch, rows, inner, columns in [
        (1, 5, 7),
        (6, 5, 1),
        (1, 4, 1),
        (3, 1, 5, 2),
        (2, 2, 1, 1),
    ]:
        shapes = [(rows, inner), (inner, columns)]
        own = zeros(
            *((*batch, *x[:: -1 if y else 1]) for x, y in zip(shapes, flips, strict=True)),
            dtype=dtype,
        )
        feeds |= {x: np.arange(y.size).reshape(y.shape) % 7 - 2 for x, y in own.items()}
        products.append(df.matmul(*own, *flips))

    def rewrite(computation):
        computation = specialise(legalise(computation).on_devices(lambda _: 0), gpu)
        nodes.extend(computation.nodes)
        return computation

    np.testing.assert_equal(
        Oracle(rewrite=rewrite).run(products, feeds), Oracle().run(products, feeds)
    )
    assert not any(isinstance(node.primitive, MatMul) for node in nodes)


@pytest.mark.parametrize("bad", [-1, 10])
def test_a_gpu_downloads_one_of_many_computed_indices(graph, monkeypatch, bad):
    monkeypatch.setenv("DATAFLOW_SIMULATED_GPUS", "1")
    monkeypatch.setenv("DATAFLOW_DISABLE", "ray")
    fed, values = df.placeholder(df.int32, (3, 1, 7000)), np.arange(21000).reshape(3, 1, -1) % 10
    total = df.reduce_sum(df.gather(np.arange(10), fed - 1))
    with df.Session(devices=["/gpu:0"]) as session:
        assert session.run(total, {fed: values + 1}) == values.sum()
        (program,) = session.plan(total, {fed: values})._schedule.programs
        assert [x.inputs[0].type.size for x in program.steps if isinstance(x, HostCall)] == [1]
        values[2, 0, 77] = bad
        with pytest.raises(df.errors.InvalidArgumentError, match=f"Index {bad} is outside"):
            session.run(total, {fed: values + 1})
