"""Downloads media, from the hosts that the server allows and no others."""

import time
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from omni.config import MB, ServerConfig

FETCH_SECONDS = 20.0


def fetch(url: str, config: ServerConfig, timeout_s: float = FETCH_SECONDS) -> bytes:
    """A download may be as large as a message that carried the same bytes."""
    _check(url, config.allowed_media_hosts)
    deadline, body = time.monotonic() + timeout_s, bytearray()
    try:
        with build_opener(_CheckedRedirects(config.allowed_media_hosts)).open(url, timeout=timeout_s) as response:
            while piece := response.read1(MB):
                body += piece
                if len(body) > config.max_message_mb * MB:
                    raise ValueError(f"{url[:200]} is larger than {config.max_message_mb:g} MB (--max-message-mb)")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {timeout_s:g} s")
            if response.length:
                raise ConnectionError(f"it ended {response.length} bytes short")
    except (OSError, HTTPException) as error:
        raise ValueError(f"can't fetch {url[:200]}: {error}") from None
    return bytes(body)


def _check(url: str, allowed_hosts: list[str]) -> None:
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
        _check(newurl, self._allowed_hosts)
        return super().redirect_request(req, fp, code, msg, headers, newurl)
