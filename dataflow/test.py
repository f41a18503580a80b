"""What ported scripts ask before they train."""

from __future__ import annotations

import dataflow
from dataflow.api.namespaces import publish

__all__ = ["gpu_device_name", "is_gpu_available"]


def gpu_device_name() -> str:
    """The name of this machine's first GPU, or "" if it has none that works."""
    devices = dataflow.list_devices()
    return next((device.name for device in devices if device.kind == "GPU"), "")


def is_gpu_available() -> bool:
    """Whether this machine has a GPU that works."""
    return bool(gpu_device_name())


publish(__name__)
