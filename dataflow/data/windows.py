"""What `Dataset.window` gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from dataflow.data.functions import applied
from dataflow.support import nest

if TYPE_CHECKING:
    from dataflow.data.dataset import Dataset


class Windows:
    """A dataset of datasets. Each is held as one stacked element until a function is given it."""

    def __init__(self, stacked: Dataset) -> None:
        self._stacked = stacked

    def flat_map(self, map_func: Callable[..., Dataset]) -> Dataset:
        """As `Dataset.flat_map`."""
        return self.interleave(map_func, cycle_length=1)

    def interleave(self, map_func: Callable[..., Dataset], *args: Any, **kwargs: Any) -> Dataset:
        """As `Dataset.interleave`."""
        is_spread = type(self._stacked._pipe.types) is tuple

        def of_rows(*parts: Any) -> Dataset:
            window = parts if is_spread else parts[0]
            return applied(map_func, nest.map_leaves(self._stacked.from_tensor_slices, window))

        return self._stacked.interleave(of_rows, *args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"Windows have no `{name}`. First join them, as with "
            "`flat_map(lambda window: window.batch(size))`."
        )
