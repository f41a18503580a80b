"""Users' Python functions, as a worker keeps and calls them for one Session."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from dataflow.errors import NotFoundError


class Functions:
    def __init__(self) -> None:
        self._known: dict[str, Callable[..., Any]] = {}

    def call(self, name: str, shipped: Any, operands: Sequence[np.ndarray]) -> Any:
        """Call an op's function. It is `shipped` once, and keeps its state from then on."""
        if name not in self._known:
            self._known[name] = _loaded(name, shipped) if type(shipped) is bytes else shipped
        return self._known[name](*operands)


def _loaded(name: str, shipped: bytes) -> Any:
    try:
        return cloudpickle.loads(shipped)
    except (ImportError, AttributeError) as error:
        raise NotFoundError(
            f"The worker cannot load the function of {name!r}: {error}. A module's functions "
            "travel by name. Install the module on each host, or pass it to "
            "cloudpickle.register_pickle_by_value."
        ) from None
