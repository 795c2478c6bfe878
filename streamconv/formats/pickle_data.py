"""The plain data in a pickle, without running it.

pickletools decodes the opcodes and states what each does to the stack. Dicts, lists and scalars
are rebuilt. A class or function becomes its `Name`, a call of one a `Call`, and the rest `OPAQUE`.
An Unpickler with inert classes would run nothing either, but a few bad bytes can make it allocate
gigabytes or overflow the C stack.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import Any

MAX_OPCODES = 200_000  # EasyLM's metadata has about 2,000, and PyTorch takes 40 for a tensor.


class _Opaque:
    def __repr__(self) -> str:
        return "<Python object>"


OPAQUE = _Opaque()


@dataclass(frozen=True)
class Name:
    dotted: str


@dataclass(frozen=True, repr=False, eq=False)
class Call(_Opaque):
    function: str
    arguments: list[Any]


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SEQUENCES = {"EMPTY_LIST", "EMPTY_TUPLE", "LIST", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_NAMES_OF_OBJECTS = {"INST", "PERSID", "EXT1", "EXT2", "EXT4"}


def read_pickle(content: bytes) -> Any:
    """Raises ValueError if it is not a whole pickle."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, Any] = {}
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
            if count > MAX_OPCODES:
                raise ValueError(f"it passes the limit of {MAX_OPCODES:,} opcodes")
            if opcode.name == "MARK":
                marks.append(len(stack))
            elif opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif opcode.name.endswith("GET"):
                stack.append(memo[argument])
            elif opcode.name != "STOP":
                operands = _pop_operands(opcode, stack, marks)
                stack += [_result(opcode.name, argument, operands)] * len(opcode.stack_after)
        return stack.pop()
    except (LookupError, OverflowError) as error:
        raise ValueError("its opcodes do not fit together") from error


def _pop_operands(opcode: pickletools.OpcodeInfo, stack: list[Any], marks: list[int]) -> list[Any]:
    if pickletools.markobject in opcode.stack_before:
        first = marks.pop() - opcode.stack_before.index(pickletools.markobject)
    else:
        first = len(stack) - len(opcode.stack_before)
    if first < 0:
        raise IndexError
    operands = stack[first:]
    del stack[first:]
    return operands


def _result(name: str, argument: object, operands: list[Any]) -> Any:
    if name in _CONSTANTS:
        return _CONSTANTS[name]
    if name in _SEQUENCES:
        return operands
    if name in ("EMPTY_DICT", "DICT"):
        name, operands = "SETITEMS", [{}, *operands]
    if name in ("SETITEM", "SETITEMS") and isinstance(operands[0], dict):
        pairs = zip(operands[1::2], operands[2::2], strict=True)
        operands[0].update((key, value) for key, value in pairs if isinstance(key, str))
        return operands[0]
    if name in ("APPEND", "APPENDS") and isinstance(operands[0], list):
        operands[0].extend(operands[1:])
        return operands[0]
    if name in ("DUP", "BINPERSID") or (name == "BUILD" and isinstance(operands[0], dict)):
        return operands[0]
    if name == "GLOBAL":
        return Name(str(argument).replace(" ", "."))
    if name == "STACK_GLOBAL" and all(isinstance(part, str) and len(part) < 200 for part in operands):
        return Name(".".join(operands))
    if name == "REDUCE" and isinstance(operands[0], Name) and isinstance(operands[1], list):
        is_dict = operands[0].dotted == "collections.OrderedDict" and not operands[1]
        return {} if is_dict else Call(operands[0].dotted, operands[1])
    if name == "BUILD" and isinstance(operands[1], dict):
        return operands[1].get("_fields", operands[1])  # An ml_collections ConfigDict keeps its items there.
    if name in _NAMES_OF_OBJECTS or (isinstance(argument, int) and argument.bit_length() > 64):
        return OPAQUE
    return argument if isinstance(argument, (int, float, str)) else OPAQUE
