"""Sums of products over any axes, made of transposes and matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.linalg.matrices import as_matrices, diag_part
from dataflow.ops.arrays import transpose
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_together
from dataflow.ops.linalg import matmul
from dataflow.ops.reductions import reduce_sum
from dataflow.ops.sizes import as_axes, as_int
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.shaping import ExpandDims, Identity, Squeeze, provided_equal

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
# Axes that an equation does not name take labels from here on, where there is no Latin letter.
_UNNAMED = 0x100
# An unknown size is most often a batch. It only guides the order of products.
_ASSUMED_SIZE = 64


@dataclass(frozen=True)
class _Term:
    """A tensor with one label for each axis."""

    tensor: Tensor
    labels: str

    def sizes(self, labels: str) -> tuple[Size, ...]:
        sizes = sizes_of(self.tensor)
        return tuple(sizes[self.labels.index(label)] for label in labels)

    def ordered(self, labels: str) -> Tensor:
        order = [self.labels.index(label) for label in labels]
        return self.tensor if labels == self.labels else transpose(self.tensor, order)

    def without_repeats(self) -> _Term:
        """Its diagonal along each label that it has twice."""
        term = self
        while repeated := [label for label, uses in Counter(term.labels).items() if uses > 1]:
            pair = [axis for axis, label in enumerate(term.labels) if label == repeated[0]][:2]
            rest = [axis for axis in range(len(term.labels)) if axis not in pair]
            labels = "".join(term.labels[axis] for axis in rest) + repeated[0]
            term = _Term(diag_part(transpose(term.tensor, rest + pair)), labels)
        return term

    def summed_to(self, kept: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = "".join(label for label in self.labels if label in kept)
        return _Term(reduce_sum(self.tensor, axes), labels) if axes else self

    def matrices(self, batch: str, rows: str, columns: str) -> tuple[Tensor, bool]:
        """[*batch, rows, columns], or its transpose and True where that moves less."""
        order = "".join(label for label in self.labels if label not in batch)
        is_flipped = order != rows + columns and order.endswith(rows)
        first, second = (columns, rows) if is_flipped else (rows, columns)
        sizes = (*self.sizes(batch), math.prod(self.sizes(first)), math.prod(self.sizes(second)))
        return Reshape(sizes)(self.ordered(batch + first + second)), is_flipped


def _product(a: _Term, b: _Term, kept: Collection[str]) -> _Term:
    """Multiply two terms, and sum over the labels that are not `kept`."""
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    batch = "".join(label for label in a.labels if label in b.labels and label in kept)
    inner = "".join(label for label in a.labels if label not in kept)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)
    if not inner:
        left = Reshape((*a.sizes(batch + rows), *[1] * len(columns)))(a.ordered(batch + rows))
        spaced = (*b.sizes(batch), *[1] * len(rows), *b.sizes(columns))
        return _Term(left * Reshape(spaced)(b.ordered(batch + columns)), batch + rows + columns)
    left, flip_left = a.matrices(batch, rows, inner)
    right, flip_right = b.matrices(batch, inner, columns)
    product = MatMul(flip_left, flip_right)(left, right)
    sizes = (*sizes_of(product)[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(Reshape(sizes)(product), batch + rows + columns)


def _agreeing(terms: Sequence[_Term], free: Collection[str] = ()) -> list[_Term]:
    """The terms, after a check that each label has one size. Those that are `free` broadcast."""
    first: dict[str, Size] = {}
    checked = []
    for term in terms:
        x = term.tensor
        for label, size in zip(term.labels, sizes_of(x), strict=True):
            if label in first and label not in free:
                noun = f"The axes labelled {label!r}" if label.isascii() else "Two summed axes"
                x = provided_equal(x, first[label], size, f"{noun} have the sizes {{}} and {{}}.")
            first.setdefault(label, size)
        checked.append(_Term(x, term.labels))
    return checked


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], str, str]:
    """The terms, the result's labels, and the labels that the dots stand for."""
    sides = "".join(str(equation).split()).split("->")
    texts = sides[0].split(",")
    if len(sides) > 2 or not all(_TERM.fullmatch(text) for text in texts + sides[1:]):
        raise BadValueError(f"{equation!r} is not an equation such as 'ij,...jk->...ik'.")
    if len(texts) != len(operands):
        raise BadValueError(f"{equation!r} takes {len(texts)} operands, not {len(operands)}.")
    terms, dots = [], ""
    for text, x in zip(texts, operands, strict=True):
        if x._type.shape is None and "..." not in text:
            x = Identity((None,) * len(text))(x)
        spare = x._type.rank - len(text.replace("...", ""))
        if spare < 0 or (spare and "..." not in text):
            raise BadValueError(f"{text!r} does not fit the {x._type.rank} axes of its operand.")
        own = "".join(chr(_UNNAMED + back) for back in reversed(range(spare)))
        terms.append(_Term(x, text.replace("...", own)))
        dots = max(dots, own, key=len)
    uses = Counter(sides[0].replace(".", "").replace(",", ""))
    lone = "..." + "".join(sorted(label for label in uses if uses[label] == 1))
    result = (sides[1] if len(sides) == 2 else lone).replace("...", dots)
    if len(set(result)) < len(result) or not set(dots) <= set(result) <= {*uses, *dots}:
        raise BadValueError(
            f"The result of {equation!r} must name each label at most once, only labels of the "
            "operands, and the dots if they stand for any axis."
        )
    return terms, result, dots


def _order(terms: Sequence[_Term], result: str) -> list[tuple[int, ...]]:
    """The terms to take out and multiply at each step. Their product then goes last."""
    if len(terms) < 3:
        return [tuple(range(len(terms)))]
    import opt_einsum

    equation = f"{','.join(term.labels for term in terms)}->{result}"
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor._type.shape, strict=True):
            if size is not None:
                sizes[label] = max(size, sizes.get(label, 1))
    assumed = [tuple(sizes.get(label, _ASSUMED_SIZE) for label in term.labels) for term in terms]
    return list(opt_einsum.contract_path(equation, *assumed, shapes=True)[0])


@composite("einsum", optimize=None)
def einsum(equation: str, *inputs: Any, name: str | None = None) -> Tensor:
    """A sum of products in Einstein's notation, such as "bij,bjk->bik", in a cheap order.

    A label twice in one operand takes a diagonal, and "..." stands for axes that broadcast.
    """
    terms, result, dots = _parsed(equation, convert_together(*inputs) if inputs else [])
    terms = [term.without_repeats() for term in _agreeing(terms, dots)]
    for step in _order(terms, result):
        first, *chosen = [terms[position] for position in sorted(step)]
        terms = [term for position, term in enumerate(terms) if position not in step]
        while chosen:
            second = chosen.pop()
            first = _product(first, second, result + "".join(t.labels for t in terms + chosen))
        terms.append(first)
    return terms[0].summed_to(result).ordered(result)


@composite("Tensordot")
def tensordot(a: Any, b: Any, axes: Any, name: str | None = None) -> Tensor:
    """Sum products over `a`'s last and `b`'s first `axes` axes, or over two lists of axes."""
    x, y = convert_together(a, b)
    ranks = x._type.rank, y._type.rank
    if isinstance(axes, list | tuple) or len(getattr(axes, "shape", ())):
        listed = [as_axes(side) or () for side in axes]
    else:
        if (count := as_int(axes)) < 0:
            raise BadValueError(f"`axes` cannot be negative, but it is {count}.")
        listed = [tuple(range(-count, 0)), tuple(range(count))]
    if len(listed) != 2 or len(listed[0]) != len(listed[1]):
        raise BadValueError(f"`axes` is a number or two lists of one length, not {axes!r}.")
    left, right = ([shapes.normal_axis(a, ranks[i]) for a in listed[i]] for i in (0, 1))
    if len({*left}) + len({*right}) < 2 * len(left):
        raise BadValueError(f"{axes!r} names one axis twice.")
    partner = dict(zip(right, left, strict=True))
    first = "".join(chr(_UNNAMED + axis) for axis in range(ranks[0]))
    second = "".join(chr(_UNNAMED + partner.get(a, ranks[0] + a)) for a in range(ranks[1]))
    p, q = _agreeing([_Term(x, first), _Term(y, second)])
    return _product(p, q, set(first) ^ set(second)).tensor


@composite("MatVec", adjoint_a="transpose_a", a_is_sparse=None, b_is_sparse=None)
def matvec(a: Any, b: Any, transpose_a: bool = False, *, name: str | None = None) -> Tensor:
    """Matrices times the vectors on `b`'s last axis. Any leading axes broadcast."""
    matrices, vectors = convert_together(a, b)
    # As rows, a batch of vectors meets one matrix in a single product.
    rows = matmul(ExpandDims(-2)(vectors), as_matrices(matrices), transpose_b=not transpose_a)
    return Squeeze((-2,))(rows)
