"""The GPU schedule under Oclgrind, which checks every access for races and overruns."""

from dataclasses import replace

import numpy as np

from dataflow.primitives import elementwise as each
from dataflow.primitives.reduction import Reduce
from tests.workers.codegen import cases
from tests.workers.codegen.graphs import check_fused, random_graph
from tests.workers.codegen.harness import backend, case, check, given, node, oclgrind_report, run
from workers.backends import opencl


def every_kernel():
    check(backend("gpu"), cases.everything(), fenced=False)
    check_fused(backend("gpu"), [random_graph(seed) for seed in range(5)])


def planted_faults():
    generate = opencl.generate

    def broken(kernel, target):
        (stage,) = generate(kernel, target)
        body = stage.body.replace("element < elements", "element <= elements")
        return (replace(stage, body=body.replace("barrier(CLK_LOCAL_MEM_FENCE);", "")),)

    opencl.generate = broken
    x = given(np.ones(50, np.float32))
    run(backend("gpu"), [case(node(each.exp, x)), case(node(Reduce(each.add, (0,)), x))], False)


def test_oclgrind_finds_nothing():
    assert oclgrind_report("tests.workers.codegen.test_races", "every_kernel") == ""


def test_oclgrind_finds_a_planted_overrun_and_race():
    report = oclgrind_report("tests.workers.codegen.test_races", "planted_faults")
    assert "Invalid write" in report
    assert "data race" in report
