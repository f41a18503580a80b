"""A device as discovery describes it."""

from __future__ import annotations

from dataclasses import dataclass

# A check's outcome is this, or else its fault, which begins with WRONG if a value was wrong.
PASSED, WRONG = "passed", "wrong result: "

NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086
# The variables that hide some of a maker's GPUs.
MASKS = {
    NVIDIA: ("CUDA_VISIBLE_DEVICES",),
    AMD: ("ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "HIP_VISIBLE_DEVICES"),
    INTEL: ("ZE_AFFINITY_MASK",),
}
# By a word of the platform's name. Where two drive one device, the earlier is preferred.
DRIVERS = {
    "nvidia": "nvidia",
    "amd": "amd",
    "apple": "apple",
    "portable": "pocl",
    "intel": "intel",
    "oclgrind": "oclgrind",
}


@dataclass(frozen=True)
class Hardware:
    """A GPU, or the host's CPU, as one driver presents it."""

    kind: str
    driver: str
    model: str
    memory: int
    largest_allocation: int
    float64: bool
    identity: str = "cpu"  # a PCI address or UUID, for a GPU
    library: str = ""
    version: str = ""
    # PoCL's name for its device that runs kernels in the calling thread.
    inline_device: str = ""
    simulated: int | None = None  # which of DATAFLOW_SIMULATED_GPUS it is
    vendor: int = 0  # the PCI id of a GPU's maker
    integrated: bool = False  # a GPU whose memory is the host's

    @property
    def uses_host_memory(self) -> bool:
        return self.identity == "cpu" or self.integrated

    @property
    def rank(self) -> tuple[bool, int, str]:
        """Sorts the preferred devices first."""
        order = [*DRIVERS.values(), self.driver]
        # PoCL can drive GPUs too, but their makers' drivers do it better.
        last = self.driver == "pocl" and self.kind == "GPU"
        return self.integrated, len(order) if last else order.index(self.driver), self.identity

    def __str__(self) -> str:
        address = f" at {self.identity[4:]}" if self.identity.startswith("pci:") else ""
        return f"{self.model}{address} (driver {self.driver} {self.version})"
