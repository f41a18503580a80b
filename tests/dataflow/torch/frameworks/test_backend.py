"""`torch.compile(backend="dataflow")` against eager PyTorch."""

import copy
import gc
import importlib.metadata
import logging
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close

import dataflow as df
from dataflow.torch.backend import compile_graph
from dataflow.torch.state.store import Store, store_for
from workers.session import Session

pytestmark = pytest.mark.usefixtures("small_heap")
NUMPY = {"devices": [df.LogicalDevice("CPU", driver="numpy")]}


@pytest.fixture(autouse=True)
def fresh_dynamo(monkeypatch):
    # pytest listens to each logger that does not propagate, and Dynamo then writes out all it does.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    torch.compiler.reset()
    counters.clear()
    yield
    torch.compiler.reset()


@pytest.fixture
def uploads(monkeypatch):
    """The names of the Variables that were given a value from the host."""
    names, send = [], Store.send

    def noting(store, read, *others):
        for cell in read:
            cell.check_seal()
        names.extend(cell.variable.op.name for cell in read if cell.differs())
        send(store, read, *others)

    monkeypatch.setattr(Store, "send", noting)
    return names


@pytest.fixture
def traffic(monkeypatch):
    """For each run, the bytes that it was fed and those that it fetched."""
    runs, run = [], Session.run

    def noting(session, fetches, feeds):
        results = run(session, fetches, feeds)
        values = feeds.values(), [x for x in results.values() if x is not None]
        runs.append(tuple(sum(np.asarray(x).nbytes for x in each) for each in values))
        return results

    monkeypatch.setattr(Session, "run", noting)
    return runs


def compiled(function, options=NUMPY, **settings):
    return torch.compile(function, backend=compile_graph, options=options, **settings)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))


def decoder():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = transformers.LlamaConfig(**sizes, **heads, eos_token_id=None, pad_token_id=0)
    return transformers.LlamaForCausalLM(config).eval()


def test_it_is_found_by_its_name():
    (entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="dataflow")
    assert entry.load() is compile_graph
    x = torch.randn(3)
    assert_close(torch.compile(torch.sin, backend="dataflow", options=NUMPY)(x), x.sin())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [None, True])
def test_inference_on_changing_sizes(mode, dynamic):
    model = network().eval()
    fast = compiled(model, dynamic=dynamic)
    with mode():
        for rows in (5, 7, 9, 2):
            x = torch.randn(rows, 4)
            assert_close(fast(x), model(x))
    assert counters["stats"]["unique_graphs"] <= 2
    assert len(store_for(NUMPY).programs) <= 2


@pytest.mark.parametrize(
    "options", [NUMPY, {"devices": 2, "strategy": df.distribute.MirroredStrategy()}]
)
def test_training_follows_eager(options):
    ours = network()
    theirs = copy.deepcopy(ours)
    for model, call in ((ours, compiled(ours, options)), (theirs, theirs)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        torch.manual_seed(1)
        for rows in (6, 8, 5):
            x = torch.randn(rows, 4, requires_grad=True)
            # Both forward passes come before either backward pass.
            (call(x).square().mean() + call(2 * x).abs().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.last = x.grad
    assert_close((ours.state_dict(), ours.last), (theirs.state_dict(), theirs.last))


def test_a_transformer_trains(traffic):
    ours = decoder().train()
    theirs, tokens = copy.deepcopy(ours), torch.randint(50, (2, 6))
    for call in (compiled(ours), theirs):
        call(tokens, labels=tokens, use_cache=False).loss.backward()
    gradients = [[x.grad for x in model.parameters()] for model in (ours, theirs)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert len(traffic) == 2


def test_the_backward_pass_is_fed_no_weights(traffic):
    model = nn.Linear(256, 256)
    compiled(model)(torch.randn(2, 256, requires_grad=True)).sum().backward()
    assert max(fed for fed, _ in traffic) < model.weight.nbytes / 10


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight * 2),
    "through NumPy": lambda layer: layer.weight.detach().numpy().fill(2),
    "through a view": lambda layer: layer.state_dict()["weight"][1].zero_(),
    "loaded": lambda layer: layer.load_state_dict({"weight": torch.ones(3, 8)}, strict=False),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_only_a_weight_that_changed_is_sent_again(write, uploads):
    model, x = network().eval(), torch.randn(5, 4)
    fast = compiled(model)
    fast(x)
    uploads.clear()
    assert_close(fast(x), model(x))
    assert uploads == []
    WRITES[write](model[3])
    assert_close(fast(x), model(x))
    assert uploads == ["3/weight"]


@torch.no_grad()
def test_writes_by_old_aliases_and_new_parameters_are_seen():
    model, other, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(5, 4)
    view, array, fast = model.weight.data[0], model.bias.data.numpy(), compiled(model)
    compiled(other)(x)
    for write in (
        lambda: view.add_(1),
        lambda: array.fill(3),
        lambda: array.fill(4),
        lambda: setattr(model.weight, "data", other.weight.data),
        lambda: setattr(model, "weight", nn.Parameter(torch.eye(4))),
    ):
        fast(x)
        write()
        assert_close(fast(x), model(x))


@torch.no_grad()
def test_weights_mapped_from_a_file_are_not_hashed_at_each_call(tmp_path, monkeypatch):
    model, x = nn.Linear(4, 4), torch.randn(5, 4)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    fast = compiled(model)
    fast(x)
    with monkeypatch.context() as patch:
        patch.delattr("xxhash.xxh3_128_digest")
        assert_close(fast(x), model(x))


def test_it_shares_weights_with_a_whole_step(uploads):
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @df.torch.function(**NUMPY)
    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    fast = compiled(model, fullgraph=True)
    for _ in range(3):
        step()
        step()
        with torch.no_grad():
            assert_close(fast(x), model(x))
    assert counters["stats"]["unique_graphs"] == 1
    assert uploads.count("weight") == 1


def test_a_model_that_is_dropped_is_freed():
    model = nn.Linear(4, 3)
    compiled(model)(torch.randn(5, 4)).sum().backward()
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def test_aliases_writes_and_strides_survive_a_graph_break():
    def function(x, y):
        x.mul_(2)
        row, flipped = x[0], (y + 1).t()
        part = flipped[1:]
        torch._dynamo.graph_break()
        row += 1
        part.zero_()
        with torch.no_grad():
            return x + 1, flipped, flipped.stride(), y.mul_(3).sum().item()

    ours, theirs = ([torch.ones(2, 3), torch.arange(6.0).view(2, 3)] for _ in range(2))
    assert_close((compiled(function)(*ours), ours), (function(*theirs), theirs))


def test_a_view_that_needs_an_inputs_strides():
    x = torch.randn(3, 4, requires_grad=True)
    function = compiled(lambda y: y.t().view(-1).square())
    assert_close(torch.autograd.grad(function(x.t()).sum(), x)[0], 2 * x)


def test_views_of_weights_and_a_cache_under_inference_mode(traffic):
    table = nn.Parameter(torch.randn(8, 3))

    def step(cache, rows):
        cache = torch.cat([cache, rows + table[:1] + table.t().split(4, 1)[1].sum()], dim=1)
        return cache, cache.sum(1)

    fast = compiled(step, dynamic=True)
    with torch.inference_mode():
        cache = torch.randn(2, 4, 3)
        for rows in torch.randn(4, 2, 1, 3):
            expected, (cache, total) = step(cache, rows), fast(cache, rows)
            assert_close((cache, total), expected)
    assert traffic[-1][0] == rows.nbytes


def test_a_buffer_that_is_replaced_at_each_call_is_fed():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("value", torch.zeros(3))

        def forward(self, x):
            self.value = 0.5 * self.value + x
            return self.value + 1

    ours, theirs = compiled(Average()), Average()
    for x in torch.randn(6, 3):
        assert_close(ours(x), theirs(x))
    assert len(store_for(NUMPY).programs) <= 2


def test_dropout_follows_the_seed_and_has_one_mask_for_both_passes():
    x, fast = torch.ones(1000, requires_grad=True), compiled(nn.Dropout(0.5))
    torch.manual_seed(3)
    first, second = fast(x), fast(x)
    first.sum().backward()
    torch.manual_seed(3)
    assert torch.equal(first, fast(x)) and torch.equal(first, x.grad)
    assert not torch.equal(first, second)


def test_custom_functions_and_checkpoints():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return -gradient

    def function(x):
        y = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
        return Reversed.apply(y).sum()

    x = torch.randn(4, requires_grad=True)
    assert_close(torch.autograd.grad(compiled(function)(x), x)[0], -x.cos())


def test_ops_have_module_paths_and_the_users_lines():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(4, 4)])

        def forward(self, x):
            return self.blocks[0](x)

    with torch.no_grad():
        compiled(Model())(torch.randn(2, 4))
    graph = store_for(NUMPY).graph
    origin = graph.get_operation_by_name("blocks/0/addmm")._origin
    assert (origin.file, origin.line) == (__file__, Model.forward.__code__.co_firstlineno + 1)


def test_a_wrong_option_is_named():
    with pytest.raises(Exception, match="There is no option 'device'"):
        compiled(torch.sin, {"device": 1})(torch.ones(2))


@pytest.mark.parametrize("dynamic", [None, True])
def test_generation_keeps_its_cache_on_the_device(dynamic, traffic):
    model, prompt = decoder(), torch.randint(1, 50, (1, 5))
    expected = model.generate(prompt, max_new_tokens=30, do_sample=False)
    model.forward = compiled(model.forward, dynamic=dynamic)
    assert torch.equal(model.generate(prompt, max_new_tokens=30, do_sample=False), expected)
    (fed_before, fetched_before), (fed, fetched) = traffic[10], traffic[-1]
    # Only the attention mask grows.
    assert fetched == fetched_before and fed - fed_before <= 8 * 20
    assert len(traffic) == 31


def test_beams_and_padded_batches():
    model, prompts = decoder(), torch.tensor([[0, 0, 3, 4, 5], [6, 7, 8, 9, 10]])
    settings = {"attention_mask": prompts != 0, "max_new_tokens": 8, "do_sample": False}
    expected = [model.generate(prompts, num_beams=beams, **settings) for beams in (1, 3)]
    model.forward = compiled(model.forward, dynamic=True)
    assert_close([model.generate(prompts, num_beams=x, **settings) for x in (1, 3)], expected)


@pytest.mark.parametrize("disabled", ["", "resident_caches"])
def test_a_cache_may_be_written_branched_and_outgrown(disabled, traffic, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    monkeypatch.setattr("dataflow.torch.backend.caches._FIRST_ROWS", 4)

    def step(cache, rows):
        cache = torch.cat([cache, rows], dim=1)
        return cache, cache.sum(1)

    fast, history = compiled(step, dynamic=True), [torch.randn(2, 4, 3)]
    for turn, count in enumerate([2, 2, 2, 2, 2, 2, 40, 2, 2, 2]):
        cache, rows = history[-3 if turn == 5 else -1], torch.randn(2, count, 3)
        if turn == 3:
            cache.data[0, 0] = 7
        results = fast(cache, rows)
        assert_close(results, step(cache, rows))
        history.append(results[0])
    assert (traffic[-1][0] > cache.nbytes) == bool(disabled)
