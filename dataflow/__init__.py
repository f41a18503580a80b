"""Write the model once, for one device. It runs on whatever devices there are.

`dir` shows the whole public interface, here and in each namespace that it names. Each name loads
when it is first used, from where `__init__.pyi` says.
"""

from dataflow.api.namespaces import publish_stub

__version__ = "0.1.0"

publish_stub(
    __name__,
    # It would take the place of the script's own `import torch`.
    unstarred=["torch"],
    ConfigProto="workers.config",
    GPUOptions="workers.config",
    InteractiveSession="workers.session",
    LogicalDevice="workers.devices.selection",
    Session="workers.session",
    Summary="tensorboardX.proto.summary_pb2",
    distribute="placement",
    list_devices="workers.cluster.discovery",
)
