"""Where each recorded operator came from: its module, its line and its part of the step."""

from __future__ import annotations

import sys
from dataclasses import replace
from types import FrameType

import torch
from torch.fx import Node

from dataflow.core.origin import Phase
from dataflow.torch import internals
from dataflow.torch.guards.code import users_line
from dataflow.torch.source import Source


class Sources:
    def __init__(self) -> None:
        # The path of each module, parameter and buffer that has been met, by its id.
        self.paths: dict[int, str] = {}
        self.is_updating = self.is_autocast = False
        # Set while the code that runs is not the user's own, but knows where it came from.
        self.given: Source | None = None
        self._roots: list[torch.nn.Module] = []
        self._calls: dict[FrameType, str] = {}
        # The node that each step of the backward pass differentiates, by autograd's numbers.
        self._forward: dict[int, Node] = {}
        self._has_differentiated = False
        # Autograd's numbers for the steps that have run and have freed what they had saved.
        self.spent: set[int] = set()

    def current(self) -> Source:
        if self.given is not None:
            return self.given
        path, (file, line) = self._module_path(), users_line()
        if (step := internals.running_backward_step()) is not None:
            self._has_differentiated = True
            if not internals.backward_keeps_graph():
                self.spent.add(step)
            # A checkpoint's recomputation calls modules of its own.
            forward = None if path else self._forward.get(step)
            if forward is None:
                return Source(path or "", file, line, Phase.BACKWARD)
            known = forward.meta["source"]
            return replace(known, phase=Phase.BACKWARD, gradient_of=forward.name, is_autocast=False)
        if path is None and (
            self.is_updating or (self._has_differentiated and not torch.is_grad_enabled())
        ):
            return Source("update", file, line, Phase.UPDATE)
        return Source(path or "", file, line, is_autocast=self.is_autocast)

    def note_forward(self, node: Node) -> None:
        self._forward.setdefault(internals.latest_backward_step(), node)

    def name(self, module: torch.nn.Module) -> str:
        if id(module) not in self.paths:
            # The paths of a second model, such as a teacher, are set apart by its class.
            prefix = type(module).__name__ if self._roots else ""
            self._roots.append(module)
            for named in (module.named_modules, module.named_parameters, module.named_buffers):
                for path, each in named(prefix=prefix):
                    self.paths.setdefault(id(each), path)
        return self.paths[id(module)]

    def finish(self) -> None:
        self._calls.clear()

    def _module_path(self) -> str | None:
        frame: FrameType | None = sys._getframe(2)
        unknown: list[FrameType] = []
        while frame is not None and frame not in self._calls:
            if frame.f_code is internals.MODULE_CALL:
                unknown.append(frame)
            frame = frame.f_back
        path = None if frame is None else self._calls[frame]
        for frame in reversed(unknown):
            path = self._calls[frame] = self.name(frame.f_locals["self"])
        return path
