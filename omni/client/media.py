"""Puts the files and images that a chat's parts name into the message itself."""

import os
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

from omni.errors import RequestError

_KINDS = ("image", "audio", "video")
_URL_STARTS = ("data:", "http://", "https://")


def with_media_bytes(prompt: Any, read_files: bool) -> Any:
    """Whatever is malformed stays as it is, for the server to refuse."""
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return prompt
    return [
        {**message, "content": [_loaded(part, read_files) for part in message["content"]]}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        else message
        for message in prompt
    ]


def _loaded(part: Any, read_files: bool) -> Any:
    if not isinstance(part, Mapping) or (kind := part.get("type")) not in _KINDS:
        return part
    source = part.get(kind)
    if kind == "image" and hasattr(source, "getexif"):
        return {**part, kind: _image_file(source)}
    is_url = isinstance(source, str) and source.startswith(_URL_STARTS)
    if read_files and isinstance(source, str | os.PathLike) and not is_url:
        try:
            return {**part, kind: Path(source).expanduser().read_bytes()}
        except (OSError, ValueError) as error:
            raise RequestError(f"can't read the {kind}: {error}") from None
    return part


def _image_file(image: Any) -> bytes:
    """Lossless. PNG keeps transparency, but lacks the modes that have none, such as CMYK."""
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = BytesIO()
    try:
        image.save(file, "PNG", compress_level=1, exif=image.getexif())
    except (OSError, ValueError) as error:
        raise RequestError(f"can't read the image: {error}") from None
    return file.getvalue()
