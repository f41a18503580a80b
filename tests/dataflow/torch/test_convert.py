"""What `convert` does for every operator: names, symbolic numbers, checks and refusals."""

import importlib

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dataflow as df
from dataflow.core.origin import Phase
from dataflow.primitives.movement import SizeOf
from dataflow.torch import registry
from dataflow.torch.convert import _overloads, convert, decompositions
from dataflow.torch.source import Source
from tests.dataflow.torch.converting import check, converted


def calls(graph):
    return [node for node in graph.nodes if node.op == "call_function"]


def test_ops_take_their_names_lines_and_phases_from_the_source():
    traced = make_fx(lambda x: (x.sign(), x.sign() * 2), tracing_mode="fake")(torch.ones(2)).graph
    first, second, third = calls(traced)
    first.meta["source"] = second.meta["source"] = Source("encoder.layer.0", "/a/model.py", 7)
    third.meta["source"] = Source("head", "/a/train.py", 9, Phase.BACKWARD, first.name)
    forward, backward = (x.op._origin for x in convert(traced, [df.placeholder(df.float32, [2])]))
    assert str(forward) == "sign 'encoder/layer/0/sign' (model.py:7)"
    assert str(backward) == "mul 'head/mul' (train.py:9)"
    assert (backward.phase, backward.gradient_of) == (Phase.BACKWARD, forward.name)
    inner = [op for op in df.get_default_graph().get_operations() if "/sign_1/" in op.name]
    assert {op._origin.source for op in inner} == {"model.py:7"}


def test_one_error_lists_all_that_is_lacking_with_its_lines():
    def function(x):
        low = x.to(torch.float8_e5m2).float()
        return torch.histogram(low, 3)[0], torch.histogram(x, 3)[0], torch.complex(x, x).sin()

    traced = make_fx(function, decompositions(), "fake")(torch.ones(4)).graph
    for line, node in enumerate(calls(traced), 1):
        node.meta["source"] = Source("", "model.py", line)
    with pytest.raises(df.errors.UnimplementedError) as caught:
        convert(traced, [df.placeholder(df.float32, [4])])
    _, narrow, missing, sine, _ = str(caught.value).splitlines()
    assert "torch.float8_e5m2. Use float32" in narrow
    assert "model.py:1, model.py:2" in narrow
    assert "aten.histogram" in missing
    assert missing.count("model.py") == 2
    assert "aten.sin.default: It takes no complex numbers" in sine


def test_what_nothing_reads_need_not_be_supported():
    check(lambda x: (torch.histogram(x, 3), x + 1)[1], torch.ones(4))


def test_a_write_in_the_graph_is_refused_though_nothing_reads_its_result():
    traced = make_fx(lambda x: (x.add_(1), None)[1], tracing_mode="fake")(torch.ones(2)).graph
    with pytest.raises(df.errors.UnimplementedError, match="add_"):
        convert(traced, [df.placeholder(df.float32, [2])])


def test_a_generator_is_refused():
    with pytest.raises(df.errors.UnimplementedError, match="manual_seed"):
        converted(lambda x: x.bernoulli(generator=torch.Generator()), torch.rand(2))


def test_an_assertion_fails_the_run_that_breaks_it():
    ours = converted(lambda x: (torch._assert_async(x.min() > 0, "too {low}"), x)[1], torch.ones(2))
    assert ours(torch.ones(2))[0].tolist() == [1, 1]
    with pytest.raises(df.errors.InvalidArgumentError, match=r"too \{low\}"):
        ours(torch.zeros(2))


def test_each_size_is_worked_out_once(graph):
    def function(x):
        for _ in range(5):
            x = x.reshape(x.shape[0] * x.shape[1], 1).exp().reshape(x.shape)
        return x

    check(function, -torch.rand(2, 3) * 9, also=[(-torch.rand(5, 4) * 9,)], rtol=1e-3, atol=0)
    assert sum(isinstance(op._primitive, SizeOf) for op in graph.get_operations()) == 2


def test_pythons_arithmetic_on_sizes():
    def function(x):
        rows, columns = x.shape
        whole = (rows - 2 * columns) // 3, -rows % 4, torch.sym_max(rows, columns), rows**2
        return *whole, rows / columns, torch.sym_int(rows * -0.7), x * torch.sym_sqrt(rows)

    check(function, torch.ones(3, 7), also=[(torch.ones(11, 2),)])


def test_every_declared_operator_exists():
    # These define some of them.
    for module in ("torch._inductor.inductor_prims", "transformers.integrations.moe"):
        importlib.import_module(module)

    tables = registry.CONVERTERS, registry.ON_COMPLEX, registry.DECOMPOSITIONS
    names = {name for table in tables for name in table if isinstance(name, str)}
    assert sorted(name for name in names if not _overloads(name)) == []
