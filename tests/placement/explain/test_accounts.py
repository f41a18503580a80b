"""What a plan says of its tensors, kernels and messages, under each strategy. Nothing runs."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.lowering.request import Request
from placement.dashboard.instructions import instruction_in
from placement.explain.crossings import crossings
from placement.explain.described import parse
from placement.pipeline import Options, make_plan
from placement.topology import Device, Topology
from tests.workers.codegen.contractions import plain, product
from tests.workers.codegen.harness import backend, cpu_device
from workers.backends.opencl import OpenCLBackend

WIDTH, HIDDEN, BATCH = 256, 1024, 64
STRATEGIES = {
    "mirrored": (df.distribute.MirroredStrategy(), 4),
    "pipelined": (df.distribute.PipelineStrategy(), 2),
    "sharded": (df.distribute.ShardedStrategy(), 2),
    "tensor parallel": (df.distribute.ShardedStrategy(tensor_parallel=2), 2),
    "servers": (df.distribute.ParameterServerStrategy(), 3),
    "one GPU": (None, 1),
}


@cache
def planned(name):
    """Two residual blocks, each a wide layer and a narrow one."""
    strategy, count = STRATEGIES[name]
    with df.Graph().as_default() as graph:
        x = y = df.placeholder(df.float32, [None, WIDTH], name="x")
        for block in range(2):
            with df.name_scope(f"block{block}"):
                up = df.Variable(df.zeros([WIDTH, HIDDEN]), name="up")
                down = df.Variable(df.zeros([HIDDEN, WIDTH]), name="down")
                first, second = (df.Variable(df.zeros([n]), name="bias") for n in (HIDDEN, WIDTH))
                hidden = df.tanh(df.matmul(y, up, name="widen") + first)
                y += df.matmul(hidden, down, name="narrow") + second
        step = df.train.MomentumOptimizer(0.1, 0.9).minimize(df.reduce_sum(y * y))
    computation = Request(graph, step, {x: np.zeros((BATCH, WIDTH))}).lower()
    kind = "CPU" if strategy else "GPU"
    topology = Topology(tuple(Device(DeviceName(0, kind, index)) for index in range(count)))
    precision = "bfloat16" if name == "sharded" else "float32"
    return make_plan(computation, topology, Options(strategy, precision=precision))


def described(name):
    fields = json.loads(planned(name).to_json())
    return fields, {op["name"]: op for op in fields["ops"]}


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_byte_and_every_kernel_is_accounted_for_once(name):
    fields, ops = described(name)
    sent = sum(transfer.bytes for transfer in planned(name).transfers)
    assert sum(x.bytes for x in crossings(parse(json.dumps(fields)))) == sent
    for program in fields["programs"]:
        for at, step in enumerate(program["steps"]):
            alive = [x for x in program["tensors"] if x["first"] <= at <= x["last"]]
            assert sum(x["bytes"] for x in alive) == step["live_bytes"]
            if step["kind"] == "launch":
                assert sum(x["share"] for x in step["credit"]) == pytest.approx(1, abs=1e-4)
                assert not step["flops"] or ops[step["credit"][0]["op"]]["precision"]
    flops = sum(step.get("flops", 0) for x in fields["programs"] for step in x["steps"])
    # Three products for each layer, but the first layer's input needs no gradient.
    assert flops == 11 * 2 * BATCH * WIDTH * HIDDEN


def test_a_batch_of_updates_shares_its_time_by_their_sizes():
    (program,) = described("one GPU")[0]["programs"]
    credits = (step.get("credit") for step in program["steps"])
    (biases,) = (each for each in credits if each and "update_block0/bias" in each[0]["op"])
    assert [x["share"] for x in biases] == pytest.approx([0.4, 0.4, 0.1, 0.1])


def test_shardings_precisions_and_collectives():
    def kinds(fields):
        return {(x["kind"], m["op"]) for x in fields["collectives"] for m in x["members"]}

    def cut(op):
        return op["sharding"]["kind"], *op["sharding"]["shapes"]

    fields, ops = described("mirrored")
    gradient = "gradients/block1/narrow_grad/matmul_1"
    assert cut(ops["block0/up"]) == ("replicated", [WIDTH, HIDDEN])
    assert cut(ops["block0/widen"]) == ("split", [BATCH // 4, HIDDEN])
    assert cut(ops[gradient]) == ("partial", [HIDDEN, WIDTH])
    assert ("all_reduce", gradient) in kinds(fields) and len(kinds(fields)) == 8
    fields, ops = described("sharded")
    assert cut(ops["block0/up"])[0] == "split" and ops["block0/widen"]["precision"] == "bfloat16"
    assert {("all_gather", "block0/up"), ("reduce_scatter", gradient)} <= kinds(fields)
    fields, ops = described("tensor parallel")
    assert cut(ops["block0/widen"]) == ("split", [BATCH, HIDDEN // 2])
    assert cut(ops["block0/narrow"]) == ("partial", [BATCH, WIDTH])
    assert ("all_reduce", "block0/narrow") in kinds(fields)
    fields, _ = described("servers")
    assert ("reduce", gradient) in kinds(fields)


def test_each_gradient_and_update_names_its_weight():
    fields, ops = described("sharded")
    assert ops["gradients/block1/narrow_grad/matmul_1"]["weight"] == "block1/down"
    assert ops["gradients/block1/narrow_grad/matmul"]["weight"] is None
    updates = [op for op in ops.values() if op["update"] and op["weight"] and op["colocated_with"]]
    assert all(op["weight"] == op["colocated_with"][0] for op in updates)
    assert len({op["weight"] for op in updates}) == 8
    kinds = {x["kind"] for x in fields["programs"][0]["tensors"] if x["op"] == "block0/up"}
    assert kinds == {"variable", "gathered"}


def test_explain_with_no_argument_summarises_the_plan():
    lines = [" ".join(x.split()) for x in planned("pipelined").explain().splitlines()]
    assert "on CPU:0 and CPU:1 under PipelineStrategy. A step is predicted to take" in lines[0]
    assert [x.split()[:2] for x in lines if x.startswith(("block0 ", "block1 "))] == [
        ["block0", "CPU:0"],
        ["block1", "CPU:1"],
    ]
    assert "8 gradients (4.2 MB) are summed across CPU:0, CPU:1, CPU:2 and CPU:3 by all-reduce" in (
        planned("mirrored").explain()
    )


@pytest.mark.parametrize(
    ("schedule", "vendor", "feature", "found"),
    [
        ("gpu", "nvidia", "nvidia_mma", "mma.sync"),
        ("gpu", "amd", "amd_mfma", "mfma"),
        ("gpu", "amd", "amd_wmma", "wmma"),
        ("gpu", "intel", "intel_dpas16", "matrix_mad"),
        ("gpu", "", "amd_mfma", "amd_mfma, emulated"),
        ("cpu", "", "vdpbf16ps", "vdpbf16ps"),
    ],
)
def test_a_kernels_matrix_instruction_is_found_in_its_source(schedule, vendor, feature, found):
    target = replace(backend(schedule).target, vendor=vendor, features=(feature,))
    for dtype, expected in ((df.bfloat16.dtype, found), (np.float32, None)):
        kernel = plain(product(np.random.default_rng(0), 64, 64, 64, dtype=dtype)).kernel
        source = OpenCLBackend(cpu_device(), target=target).source(kernel)
        assert instruction_in(source) == expected
