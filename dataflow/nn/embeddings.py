"""Looking up rows of a table."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.arrays import concat
from dataflow.ops.clipping import clip_by_norm
from dataflow.ops.composite import composite
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.indexing.gathers import gather
from dataflow.ops.math import minimum
from dataflow.ops.precision import as_type
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.movement import sizes_of


@composite("embedding_lookup")
def embedding_lookup(
    params: Any,
    ids: Any,
    partition_strategy: str = "mod",
    name: str | None = None,
    validate_indices: bool = True,
    max_norm: Any = None,
) -> Tensor:
    """The rows `ids` of a table, each clipped to `max_norm`. The table's gradient is sparse.

    A list of tables holds the rows in turn ("mod") or in runs ("div"); their gradients are dense.
    An id out of range is an error, whatever `validate_indices` says.
    """
    if partition_strategy not in ("mod", "div"):
        raise BadValueError(f"`partition_strategy` is 'mod' or 'div', not {partition_strategy!r}.")
    parts = convert_together(*params) if isinstance(params, list | tuple) and params else [params]
    table = convert_to_tensor(parts[0]) if len(parts) == 1 else concat(parts, 0)
    rows = convert_to_tensor(ids)
    if len(parts) > 1 and partition_strategy == "mod":
        total = sizes_of(table)[0]
        rows = as_type(checked(rows, CheckRange("Index", total)), dtypes.int64)
        part, longer = rows % len(parts), total % len(parts)
        rows = part * (total // len(parts)) + minimum(part, longer) + rows // len(parts)
    found = gather(table, rows)
    if max_norm is None:
        return found
    return clip_by_norm(found, max_norm, list(range(1 - table._type.rank, 0)))
