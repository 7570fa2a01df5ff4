"""A program as users make it, send it and store it."""

import base64
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from omni.errors import ProgramError, reraising
from omni.program.operations import AnyOperation, Write
from omni.program.sites import is_new_name
from omni.program.tape import MAX_OPERATIONS
from omni.program.tracing import Sites, trace
from scheduling.capture import Layer, as_plain, check_positions

FILE_FORMAT, FILE_VERSION = "omni-program", "1"

if TYPE_CHECKING:
    _Function = Callable[[Sites], object] | None
else:  # a message can hold no function
    _Function = None


class Program(msgspec.Struct, eq=False, dict=True, omit_defaults=True, forbid_unknown_fields=True):
    """A few lines of numpy that the server runs inside the forward pass. Pass it as the option `program`.

    `function` gets the model's sites, as a dict of `[rows, width]` arrays. To assign to one edits the model, and to
    assign to a new name makes a site that a `Capture` can read. The function is traced here, once, and only its
    operations and arrays travel. `positions` says where its edits apply, and where a gradient's metric is summed.
    """

    function: _Function = None
    positions: Sequence[int] | str = "all"
    operations: Annotated[list[AnyOperation], msgspec.Meta(max_length=MAX_OPERATIONS)] = []
    lines: Annotated[list[int], msgspec.Meta(max_length=MAX_OPERATIONS)] = []  # of each operation, for errors

    def __post_init__(self) -> None:
        self.positions = as_plain(self.positions)
        if self.function is not None:
            with reraising(ValueError, ProgramError):
                check_positions(self.positions)
            (self.operations, self.lines), self.function = trace(self.function), None

    @cached_property
    def edited(self) -> list[Layer]:
        """The model's own sites that it assigns to."""
        names = (each.site for each in self.operations if isinstance(each, Write) and not is_new_name(each.site))
        return list(dict.fromkeys(names))

    @cached_property
    def digest(self) -> str:
        """The same for the same operations, arrays and positions."""
        parts = [self.positions, *(each.digest() for each in self.operations)]
        return blake2b(msgspec.msgpack.encode(parts), digest_size=16, person=b"program").hexdigest()

    def to_json(self) -> dict[str, Any]:
        """The value of the field `program` in an HTTP request."""

        def encoded(array: np.ndarray) -> dict[str, Any]:
            return {"dtype": "float32", "shape": array.shape, "data": base64.b64encode(array.tobytes()).decode()}

        fields: dict[str, Any] = msgspec.to_builtins(self, enc_hook=encoded)
        return fields

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as one safetensors file."""
        arrays: dict[str, np.ndarray] = {}

        def stored(array: np.ndarray) -> str:
            arrays[name := str(len(arrays))] = array
            return name

        graph = msgspec.json.encode(self, enc_hook=stored).decode()
        Path(path).expanduser().write_bytes(
            save(arrays, {"format": FILE_FORMAT, "version": FILE_VERSION, "graph": graph})
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote. Raises `ProgramError` for any other."""
        faults = OSError, SafetensorError, ValueError, TypeError, RecursionError
        with reraising(faults, ProgramError, f"can't read the program {path}"):
            with safe_open(Path(path).expanduser(), framework="numpy") as file:
                about, unread = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if about.get("format") != FILE_FORMAT:
                raise ValueError("it holds tensors, and no program: write one with Program.save")
            if about.get("version") != FILE_VERSION:
                raise ValueError(
                    f"its version is {about.get('version')!r:.20}, and this release reads {FILE_VERSION!r}"
                )

            def array(_: type, name: Any) -> np.ndarray:
                if not isinstance(name, str) or name not in unread:
                    raise ValueError(f"it lacks the tensor {name!r:.50}")
                return unread.pop(name)

            program = msgspec.json.decode(about.get("graph", ""), type=cls, dec_hook=array)
            if unread:
                raise ValueError(f"no operation uses its tensor {min(unread)!r:.50}")
            return program

    def __repr__(self) -> str:
        return f"<a Program of {len(self.operations)} operations that edits {self.edited or 'nothing'}>"
