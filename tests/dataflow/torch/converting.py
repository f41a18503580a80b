"""Traces a function with `make_fx`, converts it, and compares it with PyTorch."""

from dataclasses import dataclass

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import dataflow as df
from dataflow.torch.convert import convert, decompositions
from dataflow.torch.symbols import fixed
from dataflow.torch.types import dtype_of
from tests.dataflow.oracle import Oracle


@dataclass
class Converted:
    traced: torch.fx.Graph
    inputs: list
    seed: df.Tensor
    outputs: list

    def feeds(self, *arguments, seed=0):
        arrays = [x.numpy(force=True) if torch.is_tensor(x) else x for x in arguments]
        return {self.seed: seed, **dict(zip(self.inputs, arrays, strict=True))}

    def __call__(self, *arguments, seed=0, session=None):
        """The results as PyTorch's tensors, from a Session or else from the NumPy evaluator."""
        fetches = [x for x in self.outputs if isinstance(x, df.Tensor)]
        values = iter((session or Oracle()).run(fetches, self.feeds(*arguments, seed=seed)))
        return [torch.tensor(next(values)) if isinstance(x, df.Tensor) else x for x in self.outputs]

    def nodes(self, *arguments):
        """What it lowers to."""
        return Oracle().nodes(self.outputs, self.feeds(*arguments))


def converted(function, *arguments, symbolic=False):
    """`function` takes tensors, and changes none. With `symbolic`, sizes above 1 may vary."""
    mode = "symbolic" if symbolic else "fake"

    def trace(f):
        return make_fx(lambda *x: f(*x), decompositions(), mode, _allow_non_fake_inputs=True)(
            *arguments
        )

    module = trace(function)
    if any(
        hasattr(x.target, "_schema") and x.target._schema.is_mutable for x in module.graph.nodes
    ):
        module = trace(torch.func.functionalize(module))
    traced = module.graph
    examples = [node.meta["val"] for node in traced.find_nodes(op="placeholder")]
    inputs = [df.placeholder(dtype_of(x.dtype), list(map(fixed, x.shape))) for x in examples]
    seed = df.placeholder(df.int64, [])
    return Converted(traced, inputs, seed, convert(traced, inputs, seed))


def with_gradients(function):
    """A function that also gives the gradients for its float arguments, of a sum with weights."""

    def both(*arguments):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
        results = [x for x in tree_leaves(function(*leaves)) if x is not None]
        learnt = [x for x in results if x.requires_grad]
        weights = [(torch.arange(x.numel()) + 1).cos().view(x.shape).to(x.dtype) for x in learnt]
        wanted = [x for x in leaves if x.requires_grad]
        return results, torch.autograd.grad(learnt, wanted, weights, materialize_grads=True)

    return both


def check(function, *arguments, also=(), gradients=False, session=None, **tolerances):
    """Compare with PyTorch. `also` lists arguments of other sizes, which one trace must serve."""
    function = with_gradients(function) if gradients else function
    ours = converted(function, *arguments, symbolic=bool(also))
    for given in (arguments, *also):
        expected = tree_leaves(function(*given))
        for found, wanted in zip(ours(*given, session=session), expected, strict=True):
            found = (
                found.item()
                if isinstance(wanted, int | float) and torch.is_tensor(found)
                else found
            )
            torch.testing.assert_close(found, wanted, equal_nan=True, **tolerances)
    return ours
