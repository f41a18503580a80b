"""Where older scripts look for `AUTOTUNE`."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.data.arguments import AUTOTUNE

__all__ = ["AUTOTUNE"]

publish(__name__)
