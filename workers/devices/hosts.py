"""A host as a Session's choice of devices sees it."""

from __future__ import annotations

from dataclasses import dataclass

from workers.devices.survey import Hardware, Survey


@dataclass(frozen=True)
class Host:
    name: str
    survey: Survey
    cores: tuple[int, ...]
    task: int = 0
    # Ray's id for it, and the address that Ray knows it by. Both are empty outside a cluster.
    node: str = ""
    address: str = ""
    # The cores and GPUs that other jobs have reserved, as `core_unit` and `gpu_unit` name them.
    taken: frozenset[str] = frozenset()
    # Why none of its devices can be used, if that is so.
    fault: str = ""

    @property
    def free_cores(self) -> list[int]:
        return [core for core in self.cores if core_unit(core) not in self.taken]

    def answers_to(self, wanted: str | int | None) -> bool:
        here = ("localhost", "127.0.0.1") if self.task == 0 else ()
        return wanted in (None, self.task, self.name, self.address or None, *here)


def core_unit(core: int) -> str:
    return f"core:{core}"


def gpu_unit(gpu: Hardware) -> str:
    return f"card:{gpu.identity}" + ("" if gpu.simulated is None else f"/{gpu.simulated}")
