"""The instructions of a function that can read or change an object, and where their operands lie.

The depth of the value stack before an instruction is the same each time that it runs, so the
slots of its operands are worked out once. All that differs between Python's versions is here and
in `frames.py`.
"""

import dis
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import CodeType
from typing import Any

NEWEST_PYTHON = (3, 14)
_HAS_PRECALL = sys.version_info < (3, 12)


class Use(Enum):
    """What consumes an instruction's result, where that needs less than the value itself."""

    ANY = auto()
    ARITHMETIC = auto()
    STORE = auto()
    APPEND = auto()


@dataclass(frozen=True, slots=True)
class Site:
    # The name of the observer's method for it.
    action: str
    # The frame's slots from `first` up to `end` hold the operands.
    first: int
    end: int
    # A name, an operator's symbol, or the names of a call's keywords.
    detail: Any
    use: Use
    # The slot that the result goes to.
    result: int


# Each instruction's action, and how many operands it takes from the stack.
_ACTIONS = {
    "LOAD_GLOBAL": ("load_global", 0),
    "LOAD_NAME": ("load_global", 0),
    "STORE_GLOBAL": ("store_global", 0),
    "DELETE_GLOBAL": ("store_global", 0),
    "LOAD_DEREF": ("load_cell", 0),
    "STORE_DEREF": ("store_cell", 0),
    "DELETE_DEREF": ("store_cell", 0),
    "LOAD_ATTR": ("load_attribute", 1),
    "LOAD_METHOD": ("load_attribute", 1),
    "IMPORT_FROM": ("load_attribute", 1),
    "LOAD_SUPER_ATTR": ("load_inherited", 2),
    "STORE_ATTR": ("store_attribute", 1),
    "DELETE_ATTR": ("store_attribute", 1),
    "BINARY_SUBSCR": ("load_item", 2),
    "STORE_SUBSCR": ("store_item", 3),
    "DELETE_SUBSCR": ("delete_item", 2),
    "CONTAINS_OP": ("contains", 2),
    "BINARY_OP": ("operate", 2),
    "COMPARE_OP": ("operate", 2),
    "BINARY_SLICE": ("iterate", 3),
    "STORE_SLICE": ("store_slice", 4),
    "MATCH_KEYS": ("iterate", 2),
    "MATCH_CLASS": ("match_class", 3),
    "FORMAT_SIMPLE": ("format", 1),
    "FORMAT_WITH_SPEC": ("format", 2),
    "CONVERT_VALUE": ("format", 1),
    **dict.fromkeys(
        (
            *("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"),
            *("SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "GET_LEN", "UNARY_NEGATIVE"),
            "UNARY_INVERT",
        ),
        ("iterate", 1),
    ),
    **dict.fromkeys(
        (
            *("TO_BOOL", "UNARY_NOT", "POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"),
            *("POP_JUMP_FORWARD_IF_TRUE", "POP_JUMP_FORWARD_IF_FALSE", "JUMP_IF_TRUE_OR_POP"),
            *("POP_JUMP_BACKWARD_IF_TRUE", "POP_JUMP_BACKWARD_IF_FALSE", "JUMP_IF_FALSE_OR_POP"),
        ),
        ("test", 1),
    ),
}
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NO_FALL_THROUGH = frozenset(
    {
        *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
        *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    }
)
_PUSHES = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
_MADE_OF = ("load_global", "load_cell", "load_attribute", "load_item", "operate")

# Keyed by identity, since hashing a code object reads all of it. An entry keeps its code alive.
_SITES: dict[int, tuple[CodeType, dict[int, Site]]] = {}


def sites(code: CodeType) -> dict[int, Site]:
    """The code's sites, by the offset that a tracing event reports."""
    if id(code) not in _SITES:
        _SITES[id(code)] = code, _analyse(code)
    return _SITES[id(code)][1]


def local_names(code: CodeType) -> tuple[str, ...]:
    """The variables in a frame's slots, in order. The value stack follows them."""
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def _analyse(code: CodeType) -> dict[int, Site]:
    listing = dis.Bytecode(code)
    instructions = list(listing)
    depths = _depths(instructions, listing.exception_entries, len(local_names(code)))  # type: ignore[attr-defined]
    found = {}
    for index, depth in depths.items():
        instruction = instructions[index]
        action, count, detail = _describe(code, instructions, index)
        if not action:
            continue
        first, end, result = depth - count, depth, depth - count
        if action.endswith("_cell"):
            first = instruction.arg or 0
            end = first + 1
        use = _use(instructions, depths, index, result) if action in _MADE_OF else Use.ANY
        # Python 3.11 reports a long instruction at its first prefix.
        while _HAS_PRECALL and instructions[index - 1].opname == "EXTENDED_ARG":
            index -= 1
        found[instructions[index].offset] = Site(action, first, end, detail, use, result)
    return found


def _describe(
    code: CodeType, instructions: Sequence[dis.Instruction], index: int
) -> tuple[str, int, Any]:
    instruction = instructions[index]
    name, argument = instruction.opname, instruction.arg or 0
    if name == ("PRECALL" if _HAS_PRECALL else "CALL"):
        before = instructions[index - 1]
        keywords = code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else ()
        return "call", argument + 2, keywords
    if name == "CALL_KW":
        return "call", argument + 3, None
    if name == "CALL_FUNCTION_EX":
        return "call_unpacked", 1 - _effect(instruction, jump=False), None
    if name == "FORMAT_VALUE":
        return "format", 1 - _effect(instruction, jump=False), None
    if name == "BINARY_OP":
        action = "load_item" if instruction.argrepr == "[]" else "operate"
        return action, 2, instruction.argrepr
    return *_ACTIONS.get(name, ("", 0)), instruction.argval


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    # A generator starts with a value sent to it, which `dis` counts only from Python 3.13 on.
    if instruction.opname == "RETURN_GENERATOR":
        return 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _depths(
    instructions: Sequence[dis.Instruction], handlers: Sequence[Any], bottom: int
) -> dict[int, int]:
    """The first free slot before each reachable instruction, by its index."""
    at = {instruction.offset: index for index, instruction in enumerate(instructions)}
    waiting = [(at[entry.target], bottom + entry.depth + entry.lasti + 1) for entry in handlers]
    waiting.append((0, bottom))
    depths: dict[int, int] = {}
    while waiting:
        index, depth = waiting.pop()
        while index < len(instructions) and index not in depths:
            depths[index] = depth
            instruction = instructions[index]
            if instruction.opcode in _JUMPS and instruction.opname != "END_ASYNC_FOR":
                waiting.append((at[instruction.argval], depth + _effect(instruction, jump=True)))
            if instruction.opname in _NO_FALL_THROUGH:
                break
            depth += _effect(instruction, jump=False)
            index += 1
    return depths


def _use(
    instructions: Sequence[dis.Instruction], depths: dict[int, int], start: int, slot: int
) -> Use:
    """Follows straight-line code from an instruction to the one that consumes its result."""
    if depths.get(start + 1) != slot + 1:
        return Use.ANY
    for index in range(start + 1, len(instructions)):
        instruction, above = instructions[index], depths[index] - slot - 1
        name = instruction.opname
        if name in ("BINARY_OP", "COMPARE_OP") and above <= 1:
            return Use.ANY if instruction.argrepr == "[]" else Use.ARITHMETIC
        if above == 0 and name in ("LOAD_METHOD", "LOAD_ATTR") and instruction.argval == "append":
            return Use.APPEND if depths[index + 1] == slot + 2 else Use.ANY
        if above == 0 and name == "SWAP":
            # An augmented assignment brings its target to the top.
            after = [later.opname for later in instructions[index + 1 : index + 3]]
            stored = after[0] == "STORE_ATTR" or after == ["SWAP", "STORE_SUBSCR"]
            return Use.STORE if stored else Use.ANY
        if (name, above) in _STORES:
            return Use.STORE
        if name == "EXTENDED_ARG":
            continue
        leaves_it = name.startswith(_PUSHES) or (above and depths.get(index + 1, 0) > slot + 1)
        if not leaves_it or instruction.opcode in _JUMPS or name in ("SWAP", "COPY"):
            break
    return Use.ANY


# Each store, with how many slots lie above the value that it stores.
_STORES = {("STORE_GLOBAL", 0), ("STORE_DEREF", 0), ("STORE_ATTR", 1), ("STORE_SUBSCR", 2)}
