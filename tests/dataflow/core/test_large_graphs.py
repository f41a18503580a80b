"""A long run takes work in proportion to its length, and its plans take bounded memory."""

import numpy as np

import dataflow as df
from dataflow.lowering import flatten, instructions
from tests.dataflow.oracle import Oracle


def test_a_chain_of_writes_does_not_carry_every_earlier_one():
    x, variables = df.constant(1.0), [df.Variable(0.0) for _ in range(100)]
    for variable in variables:
        with df.control_dependencies([variable.assign_add(x)]):
            x = variable + 1
    with df.control_dependencies([x]):
        total = x + variables[0]
    flattener = flatten._Flattener(flatten.needed([total.op]), [])
    flattener.code([total])
    assert max(map(len, flattener._follows.values())) <= 2
    assert Oracle().run(total) == 102


def test_each_cut_looks_at_only_a_stretch_of_the_run(monkeypatch):
    x = y = df.placeholder(df.float32, [])
    for _ in range(60):
        for _ in range(20):
            y = -y
        y = df.py_func(np.negative, [y], df.float32) + x
    looks, reads = [], instructions.Compute.reads
    monkeypatch.setattr(instructions.Compute, "reads", lambda step: looks.append(1) or reads(step))
    assert Oracle().run(y, {x: 3}) == 3
    assert len(looks) < 8 * len(y.graph.get_operations())
