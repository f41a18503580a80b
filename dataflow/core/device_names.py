"""How users name devices and ask for them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from dataflow.errors import BadValueError

KINDS = ("CPU", "GPU")

_NAME = re.compile(
    r"(?:/job:(?P<job>\w+))?(?:/replica:0)?(?:/task:(?P<task>[0-9]{1,9}))?"
    r"(?:/(?:device:)?(?P<kind>cpu|gpu)(?::(?:(?P<index>[0-9]{1,9})|\*))?)?/?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class DeviceName:
    """A full or partial device name. A part that is None matches anything."""

    task: int | None = None
    kind: str | None = None
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> DeviceName:
        match = isinstance(text, str) and _NAME.fullmatch("/" + text.strip().removeprefix("/"))
        if not match or (match["job"] or "worker").lower() not in ("worker", "localhost"):
            raise BadValueError(
                f"{text!r:.80} is not a device name. Write one like 'GPU:1', '/cpu:0', '/task:1' "
                "or '/job:worker/task:0/device:GPU:1'."
            )
        task, kind, index = match.group("task", "kind", "index")
        return cls(
            int(task) if task else None,
            kind.upper() if kind else None,
            int(index) if index else None,
        )

    def matches(self, device: DeviceName) -> bool:
        return (
            self.task in (None, device.task)
            and self.kind in (None, device.kind)
            and self.index in (None, device.index)
        )

    def within(self, outer: DeviceName) -> DeviceName:
        """This name, with the parts that it leaves open taken from an enclosing scope's."""
        given = {part: x for part, x in vars(self).items() if x is not None}
        return replace(outer, **given)

    def __str__(self) -> str:
        host = "" if self.task is None else f"/job:worker/task:{self.task}"
        index = "*" if self.index is None else self.index
        return host + ("" if self.kind is None else f"/device:{self.kind}:{index}")


@dataclass(frozen=True)
class DeviceRequest:
    """What `df.device` asked for: a pin or, when `soft`, a hint."""

    name: DeviceName
    soft: bool = False
