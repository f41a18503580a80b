"""Where older scripts look for `AUTOTUNE`."""

from dataflow.api.namespaces import publish
from dataflow.data.arguments import AUTOTUNE

__all__ = ["AUTOTUNE"]

publish(__name__)
