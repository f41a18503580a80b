"""Write the model once, for one device. It runs on whatever devices there are."""

import sys as _sys
from typing import TYPE_CHECKING
from typing import Any as _Any

from dataflow import missing as _missing
from dataflow import names as _names
from dataflow.upper_layers import load as _load

# isort: off
from dataflow.names.core import *  # noqa: F403
from dataflow.names.control import *  # noqa: F403
from dataflow.names.hosted import *  # noqa: F403
from dataflow.names.indexing import *  # noqa: F403
from dataflow.names.inputs import *  # noqa: F403
from dataflow.names.library import *  # noqa: F403
from dataflow.names.porting import *  # noqa: F403
from dataflow.names.training import *  # noqa: F403

# isort: on
if TYPE_CHECKING:
    from dataflow import onnx as onnx
    from placement import distribute as distribute
    from workers import callbacks as callbacks
    from workers.config import ConfigProto as ConfigProto
    from workers.config import GPUOptions as GPUOptions
    from workers.devices import LogicalDevice as LogicalDevice
    from workers.devices import list_devices as list_devices
    from workers.function import function as function
    from workers.model import Model as Model
    from workers.model import Sequential as Sequential
    from workers.session import InteractiveSession as InteractiveSession
    from workers.session import Session as Session

# Names from the layers above this one. They load on first use, so that importing this package
# loads neither Ray nor OpenCL, and a worker can import its own modules first.
_LAZY = {
    "ConfigProto": "workers.config:ConfigProto",
    "GPUOptions": "workers.config:GPUOptions",
    "InteractiveSession": "workers.session:InteractiveSession",
    "LogicalDevice": "workers.devices:LogicalDevice",
    "Model": "workers.model:Model",
    "Sequential": "workers.model:Sequential",
    "Session": "workers.session:Session",
    "Summary": "tensorboardX.proto.summary_pb2:Summary",
    "callbacks": "workers.callbacks",
    "distribute": "placement.distribute",
    "function": "workers.function:function",
    "list_devices": "workers.devices:list_devices",
    "onnx": "dataflow.onnx",
}
_AREAS = ("core", "control", "hosted", "indexing", "inputs", "library", "porting", "training")

__all__ = sorted({*_LAZY, *(name for area in _AREAS for name in getattr(_names, area).__all__)})


def __getattr__(name: str) -> _Any:
    if name == "__version__":
        return _load("importlib.metadata:version")("dataflow-cl")
    if name not in _LAZY:
        _missing.refuse(__name__, name)
    return _load(_LAZY[name])


def __dir__() -> list[str]:
    return __all__


_missing.explain_in_namespaces(_sys.modules[__name__])
