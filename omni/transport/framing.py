"""A message is a msgpack header, `[version, body]`, then one frame of raw bytes if the body holds arrays."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np

from omni.program.device import DTYPE_NAMES, DTYPES

VERSION = 1

_ARRAY_CODE = 1
_ENVELOPE = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])


@cache
def _name_of(dtype: np.dtype) -> str:
    if dtype.name not in DTYPE_NAMES or not dtype.isnative:
        raise TypeError(f"arrays of {dtype} can't be sent: use one of {DTYPE_NAMES}")
    return dtype.name


class FrameError(ValueError):
    """The frames are no message of this protocol."""

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class VersionError(FrameError):
    def __init__(self, version: int) -> None:
        super().__init__(f"protocol version {version} is not spoken here: this end speaks version {VERSION}")
        self.version = version


class _Named(msgspec.Struct):
    request_id: str


def encode(message: msgspec.Struct | Mapping[str, Any], *, share: bool = False) -> list[bytes]:
    """With `share`, a lone array is its own frame, uncopied, and so must not change afterwards."""
    arrays: list[Any] = []
    size = 0

    def plain(value: Any) -> Any:
        nonlocal size
        if isinstance(value, np.ndarray):
            reference = _name_of(value.dtype), value.shape, size
            if value.size:
                arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            size += value.nbytes
            return reference
        return _as_builtin(value)

    header = msgspec.msgpack.encode((VERSION, message), enc_hook=plain)
    return [header, *arrays] if len(arrays) <= share else [header, b"".join(arrays)]


def decode(frames: Sequence[bytes | memoryview], expected: Any, *, share: bool = False) -> Any:
    """Read a message of the type `expected`. Its arrays own their bytes, or with `share` are views of the frame."""
    if not 1 <= len(frames) <= 2:
        raise FrameError(f"a message has 1 or 2 frames, not {len(frames)}")
    data = frames[1] if len(frames) == 2 else b""
    unread = len(data)

    def array(kind: type, reference: Any) -> Any:
        nonlocal unread
        if kind is object:  # msgspec asks about these too
            return reference
        try:
            name, shape, offset = reference
            dtype, count = DTYPES[name], math.prod(map(int.__index__, shape))
            unread -= count * dtype.itemsize  # or many references to the same bytes could multiply them
            if count < 0 or unread < 0:
                raise ValueError
            view = np.frombuffer(data, dtype, count, offset).reshape(shape)
            return view if share else view.copy()
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ValueError("Expected an array: [dtype, shape, offset] within the data frame") from None

    try:
        version, body = _ENVELOPE.decode(frames[0])
    except (ValueError, RecursionError) as error:
        raise FrameError(f"the header is not msgpack [version, body]: {error}") from None
    if version != VERSION:
        raise VersionError(version)
    try:
        return msgspec.msgpack.decode(body, type=expected, dec_hook=array)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise FrameError(str(error), _request_id_in(body)) from None


def pack_arrays(value: Any) -> Any:
    """For a field of no declared type, where a reference would read as a list. Each array becomes an extension."""

    def packed(each: Any) -> Any:
        if not isinstance(each, np.ndarray):
            return _as_builtin(each)
        return msgspec.msgpack.Ext(
            _ARRAY_CODE, msgspec.msgpack.encode((_name_of(each.dtype), each.shape, each.tobytes()))
        )

    return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=packed))


def unpack_arrays(value: Any) -> Any:
    def array(code: int, data: memoryview) -> np.ndarray:
        name, shape, values = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray])
        if code != _ARRAY_CODE or name not in DTYPES:
            raise ValueError(f"Expected an array: extension {_ARRAY_CODE}, of [dtype, shape, bytes]")
        return np.frombuffer(values, DTYPES[name]).reshape(shape)

    return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=_as_builtin), ext_hook=array)


def _as_builtin(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"a {type(value).__name__} can't be sent")


def _request_id_in(body: msgspec.Raw) -> str | None:
    try:
        return msgspec.msgpack.decode(body, type=_Named).request_id
    except (ValueError, RecursionError):
        return None
