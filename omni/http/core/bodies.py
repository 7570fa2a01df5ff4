"""Reads JSON from outside: at a bounded cost, into structs, and with its arrays and prompts."""

import math
import reprlib
from collections.abc import AsyncIterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from omni.errors import RequestError, reraising
from omni.http.core.errors import HttpError
from omni.program.device import DTYPES

Fields = dict[str, Any]
Value = TypeVar("Value", bound=msgspec.Struct)

MAX_VALUES = 4_000_000
MAX_STRUCTURES = 400_000  # strings, lists and objects, which cost several times what a number does
_FLOAT_TYPES = ("float32", "float16", "bfloat16", "float64")


class Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An object inside a body."""


async def decode_object(pieces: AsyncIterable[bytes], what: str) -> Fields:
    text, counter = bytearray(), ValueCounter()
    async for piece in pieces:
        counter.feed(piece)
        text += piece
    with reraising((ValueError, RecursionError), RequestError, f"{what} must be a JSON object"):
        return msgspec.json.decode(text, type=Fields)


def read_struct(fields: Mapping[str, Any], kind: type[Value]) -> Value:
    """The struct, from those of the fields that it has. Null means the default."""
    given = {name: fields[name] for name in kind.__struct_fields__ if fields.get(name) is not None}
    with reraising((ValueError, OverflowError), RequestError, "bad request"):
        return msgspec.convert(given, kind, dec_hook=_array_from_json, str_keys=True)


def prompts_in(value: str | list[Any], name: str) -> list[str | list[int]]:
    """OpenAI's four forms: a text, texts, token ids, or lists of token ids."""
    if not value:
        raise RequestError(f"{name} is empty: it needs at least one token")
    if isinstance(value, str) or _is_token_ids(value):
        return [value]
    for index, prompt in enumerate(value):
        if not (isinstance(prompt, str) or _is_token_ids(prompt)):
            raise RequestError(f"{name}[{index}] is {reprlib.repr(prompt)}: it must be text or a list of token ids")
        if not prompt:
            raise RequestError(f"{name}[{index}] is empty: it needs at least one token")
    return value


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


class ValueCounter:
    """Bounds what a body will cost to decode. Decoding can't pause, and a small value grows 20 times as an object.

    It counts punctuation outside strings, in a body that comes in pieces. Whether that is JSON is for the decoder.
    """

    def __init__(self) -> None:
        self.num_values = 1  # an empty list or object counts twice
        self.num_structures = 0
        self._num_quotes = 0
        self._open_escape = b""

    def feed(self, piece: bytes) -> None:
        text = self._open_escape + piece
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        between_quotes = text.split(b'"')
        outside = between_quotes[self._num_quotes % 2 :: 2]
        strings_before = self._num_quotes // 2
        self._num_quotes += len(between_quotes) - 1
        punctuation = b"".join(outside)
        num_containers = punctuation.count(b"[") + punctuation.count(b"{")
        self.num_values += num_containers + punctuation.count(b",")
        self.num_structures += num_containers + self._num_quotes // 2 - strings_before
        if self.num_structures > MAX_STRUCTURES:
            limit = f"{MAX_STRUCTURES} strings, lists and objects"
            raise HttpError(413, f"the body has more than {limit}: split the request")
        if self.num_values > MAX_VALUES:
            advice = "send arrays as base64, or split the request"
            raise HttpError(413, f"the body has more than {MAX_VALUES} values: {advice}")


class _Array(msgspec.Struct, forbid_unknown_fields=True):
    """`data` is base64 of the little-endian values, in row order."""

    dtype: str
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=8)]
    data: bytes


ARRAY_FORMS = (_Array, list[float], list[list[float]])


def _array_from_json(_: type, value: Any) -> np.ndarray:
    """Takes an array object, a list of numbers, or a list of such rows."""
    if not isinstance(value, dict):
        rows = value if isinstance(value, list) and value and isinstance(value[0], list) else [value]
        # msgspec's check would make a second copy of every number.
        if not all(isinstance(row, list) and set(map(type, row)) <= {int, float} for row in rows):
            raise ValueError("Expected an array object, a list of numbers, or a list of such rows")
        with np.errstate(over="ignore"):  # the server refuses infinity by name
            return np.array(value, np.float32)
    array = msgspec.convert(value, _Array)
    if array.dtype not in _FLOAT_TYPES:
        raise ValueError(f"dtype {array.dtype!r} is unknown: use one of {_FLOAT_TYPES}")
    size = math.prod(array.shape) * DTYPES[array.dtype].itemsize
    if size != len(array.data):
        raise ValueError(f"{array.dtype} of shape {array.shape} takes {size} bytes, but data has {len(array.data)}")
    return np.frombuffer(array.data, DTYPES[array.dtype]).reshape(array.shape)
