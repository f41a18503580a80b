"""Arrays as text, for `df.print` and the messages of assertions."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

# Text, with None wherever the next operand goes.
Template = tuple[str | None, ...]


def shown(array: np.ndarray, edge: int) -> str:
    """An array as text, with `edge` elements from each end of a long axis; all, if negative."""
    if not array.ndim:
        return _element(array[()])
    formatter: Any = {"all": _element}
    limits: Any = {"threshold": sys.maxsize} if edge < 0 else {"threshold": 0, "edgeitems": edge}
    return np.array2string(array, sys.maxsize, formatter=formatter, **limits)


def _element(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def filled(template: Template, operands: Sequence[np.ndarray], edge: int) -> str:
    texts = (shown(np.asarray(x), edge) for x in operands)
    return "".join(next(texts, "") if piece is None else piece for piece in template)
