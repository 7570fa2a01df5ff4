"""Who may call the server: the keys, and the rules that keep other sites' pages away from a server without one."""

import asyncio
import contextlib
import ipaddress
import re
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import msgspec

from omni.config import ServerConfig
from omni.errors import LaunchError
from omni.http.core.errors import HttpError
from omni.transport.caller import ANYONE, Caller
from omni.transport.keys import REVOKED, Keyring
from omni.transport.security import is_loopback
from omni.transport.usage import Usage

_ANY = "*"
# None runs the model, and probes and browsers send no key.
_OPEN_PATHS = re.compile(r"/(|docs|health|lens|openapi\.json|talk|static/[^/]+)")
_PRIVATE_DOMAINS = (".localhost", ".internal")  # reserved, so no site can have one; Docker has host.docker.internal
_KEY_PROTOCOL = "openai-insecure-api-key."
_NAME = r"[a-z0-9_.-]+"
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://({_NAME}|\[[0-9a-f:]+\])(:\d+)?")
_REFRESH_SECONDS = 0.5
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Grant(NamedTuple):
    caller: Caller
    key: bytes | None = None  # None on a route that needs none


class Access:
    """A browser reaches loopback on behalf of any site, so a server there with no key checks who is asking."""

    def __init__(self, config: ServerConfig) -> None:
        self._keys = Keyring(config, logs=False)  # the server reads the same file
        self._leases: dict[asyncio.Timeout, tuple[bytes, Usage]] = {}
        self.origins = [_origin(each) for each in config.allowed_origins]
        self._hosts = {"localhost", socket.gethostname().lower(), *map(_host, config.allowed_hosts)}
        trusts_loopback = is_loopback(config.host) and not self._keys.is_locked
        self._checks_host = (trusts_loopback or bool(config.allowed_hosts)) and _ANY not in self._hosts
        self._checks_origin = (trusts_loopback or bool(self.origins)) and _ANY not in self.origins

    def check(self, method: str, path: str, headers: Mapping[str, str], peer: str) -> Grant:
        if self._checks_host:
            self._check_host(headers.get("host", "localhost"))
        if self._checks_origin:
            self._check_origin(method, headers)
        return Grant(ANYONE) if needs_no_key(path) else self._check_key(headers, peer)

    def check_socket(self, headers: Mapping[str, str], subprotocols: Sequence[str], peer: str) -> Grant:
        """CORS doesn't cover a WebSocket, so without a key its origin always counts. A page can't set its headers."""
        if self._checks_host:
            self._check_host(headers.get("host", "localhost"))
        if self._checks_origin or not (self._keys.is_locked or _ANY in self.origins):
            self._check_origin("CONNECT", headers)
        keys = [each.removeprefix(_KEY_PROTOCOL) for each in subprotocols if each.startswith(_KEY_PROTOCOL)]
        return self._check_key(headers, peer, *map(unquote_to_bytes, keys[:1]))

    @contextlib.asynccontextmanager
    async def lease(self, key: bytes | None, usage: Usage) -> AsyncIterator[None]:
        """Keeps the usage's caller up to date, and cuts its block short with a 401 if the key is revoked."""
        try:
            async with asyncio.timeout(None) as lease:
                self._leases |= {} if key is None else {lease: (key, usage)}
                yield
        except TimeoutError:
            if not lease.expired():
                raise
            raise HttpError(401, REVOKED, "invalid_api_key") from None
        finally:
            self._leases.pop(lease, None)

    async def follow_keys(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            for lease, (key, usage) in list(self._leases.items()) if self._keys.refresh() else ():
                if caller := self._keys.still_admits(key, usage.caller):
                    usage.caller = msgspec.structs.replace(caller, is_logged=True)
                else:
                    del self._leases[lease]
                    lease.reschedule(0)

    def _check_key(self, headers: Mapping[str, str], peer: str, *others: bytes) -> Grant:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        keys = [given.strip().encode("latin-1"), *others] if scheme.lower() == "bearer" else others
        for key in *keys, headers.get("x-api-key", "").encode("latin-1"):  # Anthropic's
            if caller := self._keys.find(key):
                # A client has many connections, so one with no name is known by its address and whatever key it sent.
                client = "" if caller.name else blake2b(peer.encode() + b" " + key, digest_size=8).hexdigest()
                return Grant(msgspec.structs.replace(caller, client=client, is_logged=True), key)
        message = "the API key is missing or wrong: send the header `Authorization: Bearer KEY`"
        raise HttpError(401, message, "invalid_api_key")

    def _check_host(self, host: str) -> None:
        """A site can point its own name at this machine, and then its pages count as this server's own."""
        name = re.sub(r":\d*$", "", host.lower()).removesuffix(".")
        if not (name in self._hosts or name.endswith(_PRIVATE_DOMAINS) or _is_address(name)):
            message = f"this server doesn't answer to the name {_quoted(name)}: list it in --allowed-hosts"
            raise HttpError(403, message, "host_not_allowed")

    def _check_origin(self, method: str, headers: Mapping[str, str]) -> None:
        """No page can set these headers. A program sends neither."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin in self.origins:
            return
        if site is None:
            is_allowed = origin is None or origin.partition("://")[2] == headers.get("host")
        else:
            # The page that a link leads to can't be read by the page that held the link.
            is_link = method == "GET" and headers.get("sec-fetch-mode") == "navigate"
            is_allowed = site in ("same-origin", "none") or is_link
        if not is_allowed:
            page = "another site" if origin is None else _quoted(origin)
            message = f"a web page on {page} may not call this server: list its origin in --allowed-origins"
            raise HttpError(403, message, "origin_not_allowed")


def needs_no_key(path: str) -> bool:
    return _OPEN_PATHS.fullmatch(path) is not None


def _origin(text: str) -> str:
    """As a browser would spell it."""
    origin = text.lower().removesuffix("/")
    if origin != _ANY and not _ORIGIN.fullmatch(origin):
        raise LaunchError(f"--allowed-origins {text!r} is no origin: write https://app.example:3000, or * for all")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _host(text: str) -> str:
    name = text.lower().removesuffix(".")
    if not (name == _ANY or re.fullmatch(_NAME, name) or _is_address(name)):
        raise LaunchError(f"--allowed-hosts {text!r} is no host name: write llm.example, with no port, or * for all")
    return name


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _quoted(header: str) -> str:
    return repr(header[:300])
