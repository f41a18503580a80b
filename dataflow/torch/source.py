"""Where in the user's program a node of a traced graph came from."""

from __future__ import annotations

from dataclasses import dataclass

from dataflow.core.origin import Phase


@dataclass(frozen=True)
class Source:
    """A node's `meta["source"]`."""

    # Such as "encoder.layer.0". Dots and slashes both nest the names of its ops.
    module_path: str = ""
    file: str = ""
    line: int = 0
    phase: Phase = Phase.FORWARD
    # For a backward node, the name of the node that it differentiates, if that is known.
    gradient_of: str | None = None
    # It was called under `torch.autocast` to bfloat16.
    is_autocast: bool = False
    # It is part of an operator whose products `precision=` leaves alone, or of its gradient.
    is_exact: bool = False
