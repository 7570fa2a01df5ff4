"""What the blocking and the asyncio client share: everything but the waiting."""

import os
import threading
import uuid
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from omni.client.chunks import Result
from omni.client.connection import Connection
from omni.client.exchange import Awaited, Queued
from omni.client.live import Live
from omni.client.media import with_media_bytes
from omni.client.replicas import Replicas
from omni.client.weights import NewWeights, update_messages
from omni.config import DEFAULT_ADDRESS
from omni.errors import RequestError
from omni.options.features import Features
from omni.options.lora import Lora
from omni.options.steer import Clamp, Steer
from omni.transport import framing
from omni.transport.messages import Options, Stats
from scheduling.capture import Capture, as_floats, as_plain

Prompt = str | Sequence[int] | np.ndarray | Sequence[Mapping[str, Any]] | None

Kind = TypeVar("Kind", bound=Awaited | Queued)

_OPTION_NAMES = {"request_id", *Options.__struct_fields__}


class Pending:
    """A call or a request whose answer will come whole."""

    def __init__(self, exchange: Awaited) -> None:
        self.future: Future[Any] = exchange.future
        self._exchange = exchange

    def result(self) -> Result:
        self.future.result()
        return self._exchange.result.build(self._exchange.request_id, self._exchange.capture)

    def abandon(self) -> None:
        """Abort it, unless it is over."""
        if not self._exchange.complete:
            self._exchange.abort(discard=True)


class BaseClient:
    # Whether a media part may name a local file. Whoever passes on other people's prompts must turn it off.
    reads_files = True

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        timeout: float = 30.0,
        keys: str | os.PathLike[str] | None = None,
        *,
        reconnect_s: float = 7.0,
    ) -> None:
        """The arguments are those of `Client`."""
        addresses = [address] if isinstance(address, str) else list(address)
        self._replicas = Replicas(
            addresses, timeout=timeout, reconnect_s=reconnect_s, keys=None if keys is None else Path(keys)
        )
        self._close_connections = weakref.finalize(self, self._replicas.close)
        # A server gathers few updates at once, and replicas must get them in the same order.
        self._updating = threading.Lock()

    def _open_stream(self, prompt: Prompt, options: Mapping[str, Any]) -> Queued:
        return self._request(Queued, prompt, options)

    def _open_live(self, prompt: Prompt, options: Mapping[str, Any]) -> Live:
        return self._request(Live, prompt, options, is_live=True)

    def _submit(self, prompt: Prompt, options: Mapping[str, Any], *, retries: bool = False) -> Pending:
        return Pending(self._request(Awaited, prompt, options, retries=retries))

    def _request(
        self, kind: type[Kind], prompt: Prompt, options: Mapping[str, Any], *, retries: bool = False, **fields: Any
    ) -> Kind:
        prompt = with_media_bytes(prompt, self.reads_files)
        exchange = kind(*_submission(prompt, options, fields))
        exchange.named_by_caller = exchange.request_id == options.get("request_id")
        exchange.retries = retries
        self._start(exchange, prompt)
        return exchange

    def _open_watch(self, capture: Capture | None, lossless: bool, topic: str | None) -> Queued:
        if len(self._replicas.connections) > 1:
            raise RequestError("watch follows one server: make a client for each replica")
        exchange = Queued(*_message("watch", capture=capture, lossless=lossless, topic=topic), capture)
        self._start(exchange)
        return exchange

    def _call(self, kind: str, **fields: Any) -> Future[Any]:
        exchange = Awaited(*_message(kind, **fields))
        self._start(exchange)
        return exchange.future

    def _tokenize(self, prompt: Prompt, options: Mapping[str, Any]) -> Future[list[int]]:
        return self._call("tokenize", prompt=_one_prompt(with_media_bytes(prompt, self.reads_files)), options=options)

    def _detokenize(self, token_ids: Sequence[int] | np.ndarray, skip_special_tokens: bool) -> Future[str]:
        return self._call("detokenize", token_ids=as_plain(token_ids), skip_special_tokens=skip_special_tokens)

    def _token_bytes(self, token_ids: Sequence[int] | np.ndarray) -> Future[list[bytes]]:
        return self._call("tokenbytes", token_ids=as_plain(token_ids))

    def _ask_stats(self) -> list[Future[dict[str, int]]]:
        return self._call_each(self._replicas.usable() or self._replicas.connections, "getstats")

    def _load(self, name: str, thing: Features | Lora) -> list[Future[None]]:
        if not isinstance(thing, Features | Lora):
            raise RequestError(f"load takes Features or a Lora, not a {type(thing).__name__}")
        field = "lora" if isinstance(thing, Lora) else "features"
        return self._call_each(self._replicas.connections, "load", name=name, **{field: thing})

    def _update_weights(self, weights: NewWeights) -> int:
        """It waits for each part's answer, so that neither end holds more than one in its queues."""
        connections = self._replicas.connections
        self._replicas.connected.result()
        limit = min(each.max_message_bytes for each in connections)
        with self._updating:
            for fields in update_messages(weights, limit):
                versions = [reply.result() for reply in self._call_each(connections, "updateweights", **fields)]
        return int(max(versions))

    def _unload(self, name: str) -> list[Future[None]]:
        return self._call_each(self._replicas.connections, "unload", name=name)

    def _call_each(self, connections: Sequence[Connection], kind: str, **fields: Any) -> list[Future[Any]]:
        futures, (request_id, frames) = [], _message(kind, **fields)
        for connection in connections:
            exchange = Awaited(request_id, frames)
            exchange.owner = self
            connection.start(exchange)
            futures.append(exchange.future)
        return futures

    def _start(self, exchange: Awaited | Queued, prompt: Prompt = "") -> None:
        exchange.owner = self
        self._replicas.start(exchange, lambda: _affinity(prompt))


def total_stats(replies: Sequence[Mapping[str, int]]) -> Stats:
    return Stats(**{name: sum(reply.get(name, 0) for reply in replies) for name in Stats.__struct_fields__})


def as_capture(capture: Capture | Mapping[str, Any] | None) -> Capture | None:
    if isinstance(capture, Capture | None):
        return capture
    try:
        return Capture(**capture)
    except (TypeError, ValueError) as error:
        raise RequestError(f"capture must be a Capture, or its arguments as a dict: {error}") from None


def _submission(
    prompt: Prompt, options: Mapping[str, Any], fields: Mapping[str, Any]
) -> tuple[str, list[bytes], Capture | None]:
    # None means the default, so that callers can pass their own optional arguments along.
    options = {name: value for name, value in options.items() if value is not None or name not in _OPTION_NAMES}
    request_id = options.pop("request_id", None)
    given = list(options)
    options["capture"] = capture = as_capture(options.get("capture"))
    if isinstance(options.get("steer"), Steer | Clamp):
        options["steer"] = [options["steer"]]
    if "prompt_embeds" in options:
        options["prompt_embeds"] = as_floats(options["prompt_embeds"])
    return *_message("submit", request_id, prompt=_one_prompt(prompt), options=options, given=given, **fields), capture


def _message(kind: str, request_id: str | None = None, **fields: Any) -> tuple[str, list[bytes]]:
    """The server alone judges the fields, so that every client gets the same refusals."""
    if request_id is None:
        request_id = uuid.uuid4().hex
    if not isinstance(request_id, str):
        raise RequestError(f"request_id must be a string, not {request_id!r}")
    try:
        return request_id, framing.encode({"type": kind, "request_id": request_id, **fields})
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise RequestError(f"the request can't be sent: {error}") from None


def _one_prompt(prompt: Prompt) -> Any:
    plain = as_plain(prompt)
    if isinstance(plain, list | tuple) and plain and isinstance(as_plain(plain[0]), str | list | tuple):
        raise RequestError(
            f"the prompt is a list of {len(plain)} prompts, and this call takes one: pass the list to `map`. "
            'A chat is a list of dicts, such as {"role": "user", "content": "Hello"}'
        )
    return plain


def _affinity(prompt: Prompt) -> bytes:
    """Bytes that two prompts begin with if they share a prefix."""
    return prompt.encode() if isinstance(prompt, str) else repr(as_plain(prompt)).encode()
