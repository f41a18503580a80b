"""The operands that are read from a frame are the real ones, on this version of Python."""

import argparse
import ast
import asyncio.base_events
import difflib
import inspect
import pprint
import types

import pytest

from dataflow.torch.guards.bytecode import local_names, sites
from tests.dataflow.torch.guards.tracing import Traced


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


@pytest.mark.parametrize("module", [argparse, asyncio.base_events])
def test_every_operand_lies_within_its_frames_stack(module):
    count = 0
    for code in code_objects(compile(inspect.getsource(module), "", "exec")):
        bottom = len(local_names(code))
        for site in sites(code).values():
            count += 1
            if not site.action.endswith("_cell"):
                assert bottom <= site.first <= site.end <= bottom + code.co_stacksize
    assert count > 1000


def test_varied_code_gives_the_same_result_while_it_is_watched():
    source = inspect.getsource(code_objects)

    async def add(x):
        return x + 1

    async def doubles():
        for x in range(3):
            yield 2 * await add(x)

    async def total():
        try:
            raise ExceptionGroup("", [KeyError(len(source))])
        except* KeyError as group:
            start = group.exceptions[0].args[0]
        return start + sum([x async for x in doubles()])

    def step():
        text = ast.unparse(ast.parse(source))
        changes = list(difflib.unified_diff(source.split(), text.upper().split()))
        try:
            total().send(None)
        except StopIteration as stop:
            return pprint.pformat({"changes": changes, "total": stop.value}, width=30)

    assert Traced(step)() == step()
