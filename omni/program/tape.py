"""The list that traced operations are written to, and the errors that name the caller's own line."""

import linecache
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from omni.errors import ProgramError
from omni.program.formula import Formula
from omni.program.operations import Constant, Operation

MAX_OPERATIONS = 2048
_LIBRARIES = ("omni", "numpy", "msgspec")


class Tape:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.lines: list[int] = []  # of the code that made each one
        self._constants: dict[bytes, int] = {}

    def add(self, operation: Operation) -> int:
        """Gives the index of its value. A constant is written once, however often it is used."""
        if isinstance(operation, Constant) and operation.digest() in self._constants:
            return self._constants[operation.digest()]
        if (index := len(self.operations)) == MAX_OPERATIONS:
            raise refusal(f"the program has more than {MAX_OPERATIONS} operations, which is the limit")
        if isinstance(operation, Constant):
            self._constants[operation.digest()] = index
        self.operations.append(operation)
        self.lines.append(_callers_frame().f_lineno)
        return index

    def formula(self, result: int) -> Formula:
        return Formula.of(self.operations, result)


class ServerTape(Tape):
    """For the server's own operations, which have no line and no limit, and may go on from a formula's."""

    def __init__(self, operations: Sequence[Operation] = ()) -> None:
        super().__init__()
        self.operations += operations

    def add(self, operation: Operation) -> int:
        self.operations.append(operation)
        return len(self.operations) - 1


def refusal(reason: str) -> ProgramError:
    frame = _callers_frame()
    file, line = frame.f_code.co_filename, frame.f_lineno
    code = linecache.getline(file, line, frame.f_globals).strip()
    return ProgramError(f"{reason} (at {Path(file).name}, line {line}{f': {code}' if code else ''})")


def _callers_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame
