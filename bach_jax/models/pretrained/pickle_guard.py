"""Scans a pickle before it is loaded, to check that loading cannot exhaust memory.

A few bytes can request a huge memo, or nest shared references into a structure that takes gigabytes
to hash or copy. The scan represents each object by the number of objects in it.
"""

import dataclasses
import pickletools
from typing import IO

_MAX_OBJECTS = 10_000_000  # a state dict takes about 200 for each tensor
_MAX_OPCODES = 1_000_000
_MUTATING_OPCODES = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD")


@dataclasses.dataclass
class _ObjectSize:
    size: int = 1
    is_nested: bool = False  # inside another object, whose size would miss a later mutation


def check_pickle(file: IO[bytes]) -> None:
    """Raise ValueError for an unsafe pickle. The file position is restored."""
    start, object_count = file.tell(), 0
    frames: list[list[_ObjectSize]] = [[]]  # the stack, divided at each MARK
    memo: dict[object, _ObjectSize] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        name, operand_types = opcode.name, opcode.stack_before
        if name == "MARK":
            frames.append([])
        elif name.endswith("GET"):
            frames[-1].append(memo[argument])
        elif name.endswith("PUT") or name == "MEMOIZE":
            object_count += _MAX_OBJECTS * (int(argument or 0) > _MAX_OPCODES)
            memo[len(memo) if argument is None else argument] = frames[-1][-1]
        else:
            parts: list[_ObjectSize] = []
            pop_count = len(operand_types)
            if pickletools.markobject in operand_types:
                parts, pop_count = frames.pop(), operand_types.index(pickletools.markobject)
            parts = [frames[-1].pop() for _ in range(pop_count)][::-1] + parts
            result = parts.pop(0) if name in _MUTATING_OPCODES else _ObjectSize()
            for part in parts:
                part.is_nested = True
            if result.is_nested or name == "DUP":
                raise ValueError("its pickle has a cyclic or mutated reference")
            result.size += (added := sum(part.size for part in parts))
            object_count += added
            frames[-1] += [result] * len(opcode.stack_after)
        if object_count >= _MAX_OBJECTS or count > _MAX_OPCODES:
            raise ValueError("its pickle has too many objects for a state dict")
    file.seek(start)
