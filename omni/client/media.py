"""Puts the files and images that a chat's parts name into the message itself."""

import os
import struct
from collections.abc import Callable, Iterable, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

from omni.errors import RequestError, reraising

_KINDS = ("image", "audio", "video")
_URL_STARTS = ("data:", "http://", "https://")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_TIFF_MODES = ("I", "F")


def with_media_bytes(prompt: Any, read_files: bool) -> Any:
    """Whatever is malformed stays as it is, for the server to refuse."""
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return prompt
    return map_parts(prompt, lambda part: _loaded(part, read_files))


def with_reference_bytes(options: Mapping[str, Any], read_files: bool) -> Mapping[str, Any]:
    if options.get("ref_audio") is None:
        return options
    return {**options, "ref_audio": _loaded({"type": "audio", "audio": options["ref_audio"]}, read_files)["audio"]}


def map_parts(chat: Iterable[Any], change: Callable[[Any], Any]) -> list[Any]:
    """The chat, with each part of each message's content changed."""
    return [
        {**message, "content": list(map(change, message["content"]))}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        else message
        for message in chat
    ]


def _loaded(part: Any, read_files: bool) -> Any:
    if not isinstance(part, Mapping) or (kind := part.get("type")) not in _KINDS:
        return part
    source = part.get(kind)
    if kind == "image" and hasattr(source, "getexif"):
        return {**part, kind: _image_file(source)}
    is_url = isinstance(source, str) and source.startswith(_URL_STARTS)
    if read_files and isinstance(source, str | os.PathLike) and not is_url:
        with reraising((OSError, ValueError), RequestError, f"can't read the {kind}"):
            return {**part, kind: Path(source).expanduser().read_bytes()}
    return part


def _image_file(image: Any) -> bytes:
    """Lossless. PNG keeps transparency, but lacks the modes that have none, such as CMYK and float."""
    file = BytesIO()
    with reraising((OSError, ValueError), RequestError, "can't read the image"):
        image.load()
        exif = _exif_of(image)
        if image.mode not in (*_PNG_MODES, *_TIFF_MODES):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.save(file, "TIFF" if image.mode in _TIFF_MODES else "PNG", compress_level=1, exif=exif)
    return file.getvalue()


def _exif_of(image: Any) -> bytes:
    """Only its orientation, since Pillow can't write back a tag that has the wrong type."""
    from PIL import ExifTags, Image  # the light client doesn't need Pillow, but whoever made `image` has it

    exif, tag = Image.Exif(), ExifTags.Base.Orientation
    try:
        exif[tag] = image.getexif().get(tag, 1)
        return exif.tobytes()
    except (SyntaxError, ValueError, TypeError, struct.error):
        return b""
