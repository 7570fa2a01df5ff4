"""Finds the media in a chat, and gets each one's bytes. A request can never name a file of the server's."""

import base64
import reprlib
import time
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from omni.config import MB, ServerConfig
from omni.errors import reraising
from omni.media.pcm import wav_from_pcm16

Kind = Literal["image", "audio", "video"]

# By a part's type, which is also the key of its payload.
_KINDS: dict[str, Kind] = {
    "image": "image",
    "image_url": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "video": "video",
    "video_url": "video",
}
FRAME_LIST = b"data:video/jpeg;base64,"  # vLLM's form of a video: its frames follow, with commas between them
_DETAILS = ("auto", "low", "high", "original")  # OpenAI's hint. An image's size is set by `media_options`.

FETCH_SECONDS = 20.0


class Media(NamedTuple):
    kind: Kind
    data: bytes  # a whole file, or a URL that begins with FRAME_LIST


def kind_of(part: object) -> Kind | None:
    return _KINDS.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def media_parts(prompt: object) -> list[Mapping[str, Any]]:
    """In order. A prompt that is not a chat has none."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping)):
        return []
    contents = [message.get("content") for message in prompt if isinstance(message, Mapping)]
    return [part for content in contents if isinstance(content, list) for part in content if kind_of(part)]


def read_media(prompt: object, config: ServerConfig) -> list[Media]:
    """May wait for the network."""
    parts = media_parts(prompt)
    if len(parts) > config.max_media_items:
        raise ValueError(
            f"the prompt has {len(parts)} images, sounds and videos: "
            f"the limit is {config.max_media_items} (--max-media-items)"
        )
    return [Media(_KINDS[part["type"]], _file(part, config)) for part in parts]


def _file(part: Mapping[str, Any], config: ServerConfig) -> bytes:
    data, source = _read(part, config), part.get(part["type"])
    return wav_from_pcm16(data) if isinstance(source, Mapping) and source.get("format") == "pcm16" else data


def _read(part: Mapping[str, Any], config: ServerConfig) -> bytes:
    name = part["type"]
    source, field = part.get(name), "data" if name == "input_audio" else "url"
    if isinstance(source, Mapping):
        if source.get("detail") not in (None, *_DETAILS):
            raise ValueError(f"detail {reprlib.repr(source['detail'])} is unknown: use one of {_DETAILS}")
        source = source.get(field)
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise ValueError(f'a part of type {name!r} needs "{name}": {{"{field}": ...}}')
    if source.startswith("data:"):
        header, _, payload = source.partition(",")
        if _KINDS[name] == "video" and f"{header.lower()},".encode() == FRAME_LIST:
            return FRAME_LIST + payload.encode()
        return from_base64(name, payload) if header.endswith(";base64") else unquote_to_bytes(payload)
    return from_base64(name, source) if field == "data" else fetch(source, config)


def from_base64(name: str, text: str | bytes) -> bytes:
    with reraising(ValueError, ValueError, f"the {name} part is not valid base64"):
        return base64.b64decode(text)


def fetch(url: str, config: ServerConfig, timeout_s: float = FETCH_SECONDS) -> bytes:
    """Only from the hosts that the server allows. It may be as large as a message that carried the same bytes."""
    _check_url(url, config.allowed_media_hosts)
    deadline, body = time.monotonic() + timeout_s, bytearray()
    with (
        reraising((OSError, HTTPException), ValueError, f"can't fetch {url[:200]}"),
        build_opener(_CheckedRedirects(config.allowed_media_hosts)).open(url, timeout=timeout_s) as response,
    ):
        while piece := response.read1(MB):
            body += piece
            if len(body) > config.max_message_mb * MB:
                raise ValueError(f"{url[:200]} is larger than {config.max_message_mb:g} MB (--max-message-mb)")
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {timeout_s:g} s")
        if response.length:
            raise ConnectionError(f"it ended {response.length} bytes short")
    return bytes(body)


def _check_url(url: str, allowed_hosts: list[str]) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"{url[:80]!r} is not a data:, http: or https: URL, and the server reads no local file")
    if "@" in parts.netloc:
        raise ValueError("a media URL can't hold a user name or a password: send the file as a data: URL")
    if not {parts.hostname, parts.netloc.lower()} & {host.lower() for host in allowed_hosts}:
        raise ValueError(
            f"media is not fetched from {parts.netloc!r}: send a data: URL, or list the host in --allowed-media-hosts"
        )


class _CheckedRedirects(HTTPRedirectHandler):
    def __init__(self, allowed_hosts: list[str]) -> None:
        self._allowed_hosts = allowed_hosts

    def redirect_request(self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Request | None:
        fp.close()  # or urllib would read this reply's body, however long
        _check_url(newurl, self._allowed_hosts)
        return super().redirect_request(req, fp, code, msg, headers, newurl)
