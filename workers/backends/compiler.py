"""Turns kernels' source into programs for one device."""

from __future__ import annotations

import pyopencl as cl

from workers.kernels.source import Definition, Target, program_source


class Compiler:
    def __init__(self, context: cl.Context, target: Target) -> None:
        self._context, self._target = context, target
        self._loaded: dict[str, cl.Program] = {}

    def programs(self, definitions: list[Definition]) -> dict[str, cl.Program]:
        missing = [each for each in definitions if each.name not in self._loaded]
        if missing:
            source = program_source(missing, self._target)
            program = cl.Program(self._context, source).build(["-w"], cache_dir=False)
            self._loaded.update((each.name, program) for each in missing)
        return {each.name: self._loaded[each.name] for each in definitions}
