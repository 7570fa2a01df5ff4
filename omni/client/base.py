"""What the blocking and the asyncio client share: everything but the waiting."""

import os
import threading
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from omni.client.connection import Connection, LinkSettings
from omni.client.exchange import Awaited, Queued
from omni.client.media import with_media_bytes, with_reference_bytes
from omni.client.replicas import Part, Pins, Replicas
from omni.client.weights import NewWeights, update_messages
from omni.config import DEFAULT_ADDRESS, api_key_or_default
from omni.errors import RequestError, reraising
from omni.loadables.features import Features
from omni.loadables.lora import Lora
from omni.program.program import Program
from omni.program.steer import Clamp, Steer
from omni.transport import framing, security
from omni.transport.caller import ANYONE, current_caller
from omni.transport.messages import Options, Stats
from omni.transport.telemetry import trace_headers
from scheduling.capture import Capture, as_floats, as_plain

Prompt = str | Sequence[int] | np.ndarray | Sequence[Mapping[str, Any]] | None

Kind = TypeVar("Kind", bound=Awaited | Queued)

_UNSENDABLE = TypeError, ValueError, OverflowError, RecursionError
_LOADABLE = {Features: "features", Lora: "lora", Program: "program"}
_OPTION_NAMES = {"request_id", *Options.__struct_fields__}

_connecting = threading.Lock()
os.register_at_fork(before=_connecting.acquire, after_in_parent=_connecting.release, after_in_child=_connecting.release)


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
        api_key: str | None = None,
    ) -> None:
        """The arguments are those of `Client`."""
        addresses = [address] if isinstance(address, str) else list(address)
        curve = {} if keys is None else security.client_options(Path(keys))
        link = LinkSettings(timeout, min(reconnect_s, timeout), api_key_or_default(api_key) or "", curve)
        self._connect = partial(Replicas, addresses, Pins(has_replicas=len(addresses) > 1), link)
        self._open_connections()
        self._await_connection()

    def _await_connection(self) -> None:
        """Only the blocking client may wait in its constructor."""

    def accept_weights(self) -> None:
        """Go on with the weights and adapters that the servers have now, although they aren't those that it expected.

        A client refuses to use a server that has lost what this client pushed, as one does when it restarts.
        """
        self._replicas.accept_weights()

    @property
    def _replicas(self) -> Replicas:
        """A forked process has neither the parent's sockets nor its threads, so it connects for itself."""
        if self._pid != os.getpid() and self._close_connections.alive:
            with _connecting:
                if self._pid != os.getpid():
                    close_parents = self._close_connections
                    self._open_connections()
                    close_parents.detach()
        return self._own_replicas

    def _open_connections(self) -> None:
        self._own_replicas = self._connect()
        self._close_connections = weakref.finalize(self, self._own_replicas.close)
        # A server gathers few updates at once, and replicas must get them in the same order.
        self._updating = threading.Lock()
        self._pid = os.getpid()

    def _request(
        self, kind: type[Kind], prompt: Prompt, options: Mapping[str, Any], *, retries: bool = False, **fields: Any
    ) -> Kind:
        prompt, options = with_media_bytes(prompt, self.reads_files), with_reference_bytes(options, self.reads_files)
        exchange = kind(*_submission(prompt, options, fields))
        exchange.named_by_caller = exchange.request_id == options.get("request_id")
        exchange.retries = retries
        exchange.parts = (
            None,
            *(name for option in ("lora", "program") if isinstance(name := options.get(option), str)),
        )
        return self._start(exchange, prompt)

    def _open_watch(
        self, capture: Capture | None, lossless: bool, topic: str | None, program: Program | str | None
    ) -> Queued:
        if len(self._replicas.connections) > 1:
            raise RequestError("watch follows one server: make a client for each replica")
        capture = as_capture(capture)
        message = _message("watch", capture=capture, lossless=lossless, topic=topic, program=program)
        return self._start(Queued(*message, capture))

    def _call(self, kind: str, **fields: Any) -> Future[Any]:
        return self._start(Awaited(*_message(kind, **fields))).future

    def _tokenize(self, prompt: Prompt, options: Mapping[str, Any]) -> Future[list[int]]:
        return self._call("tokenize", prompt=_one_prompt(with_media_bytes(prompt, self.reads_files)), options=options)

    def _detokenize(self, token_ids: Sequence[int] | np.ndarray, skip_special_tokens: bool) -> Future[str]:
        return self._call("detokenize", token_ids=as_plain(token_ids), skip_special_tokens=skip_special_tokens)

    def _token_bytes(self, token_ids: Sequence[int] | np.ndarray) -> Future[list[bytes]]:
        return self._call("tokenbytes", token_ids=as_plain(token_ids))

    def _ask_stats(self) -> list[Future[dict[str, int]]]:
        return self._call_each(self._replicas.usable() or self._replicas.connections, "getstats")

    def _load(self, name: str, thing: Features | Lora | Program) -> None:
        field = next((field for kind, field in _LOADABLE.items() if isinstance(thing, kind)), None)
        if field is None:
            raise RequestError(f"load takes Features or a Lora or a Program, not a {type(thing).__name__}")
        self._push(name, "load", [{"name": name, field: thing}])

    def _weights(self, name: str) -> Future[np.ndarray]:
        exchange = Awaited(*_message("getweight", name=name), parts=(None,))
        return self._start(exchange).future

    def _update_weights(self, weights: NewWeights) -> int:
        self._replicas.connected.result()
        limit = min(each.max_message_bytes for each in self._replicas.connections)
        return int(max(self._push(None, "updateweights", update_messages(weights, limit))))

    def _push(self, part: Part, kind: str, messages: Iterable[Mapping[str, Any]]) -> list[Any]:
        """Send a change to every replica, and give their last replies. If one refuses, the rest still get it.

        It waits for each message's answer, so that neither end holds more than one in its queues.
        """
        replicas = self._replicas
        replicas.connected.result()
        refusals: dict[Connection, BaseException] = {}
        with self._updating:
            takers = replicas.in_use_first(part)
            for fields in messages:
                replies = self._call_each(takers, kind, **fields)
                for taker, reply in zip(takers, replies, strict=True):
                    if error := reply.exception():
                        refusals[taker] = error
                takers = [each for each in takers if each not in refusals]
                if not takers:
                    break
            if takers:
                replicas.note_push(part, takers[0])
        if not refusals:
            return [reply.result() for reply in replies]
        refuser, error = next(iter(refusals.items()))
        if takers:
            error.args = (f"{refuser.address} refused what other replicas took: {error}",)
        raise error

    def _tell_all(self, kind: str, **fields: Any) -> list[Future[None]]:
        return self._call_each(self._replicas.connections, kind, **fields)

    def _call_each(self, connections: Sequence[Connection], kind: str, **fields: Any) -> list[Future[Any]]:
        request_id, frames = _message(kind, **fields)
        exchanges = [Awaited(request_id, frames, owner=self) for _ in connections]
        for connection, exchange in zip(connections, exchanges, strict=True):
            connection.start(exchange)
        return [exchange.future for exchange in exchanges]

    def _start(self, exchange: Kind, prompt: Prompt = "") -> Kind:
        exchange.owner = self
        self._replicas.start(exchange, lambda: _affinity(prompt))
        return exchange


def total_stats(replies: Sequence[Mapping[str, int]]) -> Stats:
    return Stats(**{name: sum(reply[name] for reply in replies) for name in Stats.__struct_fields__})


def as_capture(capture: Capture | Mapping[str, Any] | None) -> Capture | None:
    if isinstance(capture, Capture | None):
        return capture
    with reraising((TypeError, ValueError), RequestError, "capture must be a Capture, or its arguments as a dict"):
        return Capture(**capture)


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
    if options.get("stage_options"):
        with reraising(_UNSENDABLE, RequestError, "the request can't be sent"):
            options["stage_options"] = framing.pack_arrays(options["stage_options"])
    if callable(options.get("program")):
        raise RequestError("program is a function, and no code travels: trace it with Program(function)")
    if "prompt_embeds" in options:
        options["prompt_embeds"] = as_floats(options["prompt_embeds"])
    if headers := trace_headers():
        fields = {**fields, "trace": headers}
    return *_message("submit", request_id, prompt=_one_prompt(prompt), options=options, given=given, **fields), capture


def _message(kind: str, request_id: str | None = None, **fields: Any) -> tuple[str, list[bytes]]:
    """The server alone judges the fields, so that every client gets the same refusals."""
    if request_id is None:
        request_id = uuid.uuid4().hex
    if not isinstance(request_id, str):
        raise RequestError(f"request_id must be a string, not {request_id!r}")
    if (caller := current_caller.get()) is not ANYONE:
        fields["caller"] = caller
    with reraising(_UNSENDABLE, RequestError, "the request can't be sent"):
        return request_id, framing.encode({"type": kind, "request_id": request_id, **fields})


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
