"""Answers the calls that start no request: about tokens, and those that change the server."""

import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from omni.backends.interface import Backend
from omni.config import ServerConfig
from omni.errors import RequestError, reraising
from omni.loadables.lora import Lora
from omni.options.sampling import check_token_ids
from omni.server.loaded import Loaded, Thing
from omni.server.updates import Updates
from omni.transport.messages import (
    Detokenize,
    GetWeight,
    ListAdapters,
    Load,
    ResetPrefixCache,
    TokenBytes,
    Unload,
    UpdateWeights,
)

Loading = Load | Unload | UpdateWeights | GetWeight | ResetPrefixCache  # which need --allow-load
Answerable = Detokenize | TokenBytes | ListAdapters | Loading

_CHANGES_THE_SERVER = "loading, unloading, updating, pausing and resetting change the server for everyone"


class Calls:
    def __init__(self, config: ServerConfig, backend: Backend, things: Mapping[str, Thing] = {}) -> None:
        self.loaded = Loaded(backend, things)
        self.updates = Updates(backend)
        self.reset_salt: str | None = None  # new at each reset, so that what was cached before is never found
        self._backend, self._allows_load = backend, config.allow_load
        self._denied = config.denied(generates=backend.info.generates)

    def check_may_load(self, reason: str = _CHANGES_THE_SERVER) -> None:
        if not self._allows_load:
            raise RequestError(f"{reason}: launch it with --allow-load")

    def answer(self, call: Answerable) -> Any:
        if isinstance(call, ListAdapters):
            return self.loaded.seen_by(call.caller).names(Lora)
        if isinstance(call, Loading):
            return self._answer_loading(call)
        tokenizer = self._backend.tokenizer
        check_token_ids("ids", call.token_ids, self._backend.info.vocab_size)
        if isinstance(call, TokenBytes):
            return [tokenizer.token_bytes(token_id) for token_id in call.token_ids]
        return tokenizer.decode(call.token_ids, call.skip_special_tokens)

    def _answer_loading(self, call: Loading) -> Callable[[], Any] | None:
        """Gives what must still be done between steps."""
        self.check_may_load("weights gives the model away" if isinstance(call, GetWeight) else _CHANGES_THE_SERVER)
        if isinstance(call, GetWeight):
            return partial(reraising(ValueError, RequestError)(self._backend.read_weight), call.name)
        if isinstance(call, UpdateWeights):
            if reason := self._denied.get("update_weights"):
                raise ValueError(f"update_weights is denied on this server: {reason}")
            return self.updates.take(call)
        if isinstance(call, ResetPrefixCache):
            self.reset_salt = secrets.token_hex(16)
        elif isinstance(call, Unload):
            self.loaded.unload(call.name)
        elif len(things := [each for each in (call.features, call.lora, call.program) if each is not None]) != 1:
            raise ValueError("load takes either features or lora, or a program")
        else:
            self.loaded.load(call.name, things[0])
        return None
