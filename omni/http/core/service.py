"""What every route works with."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from omni.config import ServerConfig
from omni.errors import LaunchError, RequestError, reraising
from omni.harvest.formats.eagle import StatesFolder
from omni.http.core.access import Access
from omni.http.core.client import GatewayClient
from omni.http.core.errors import HttpError
from omni.http.core.metrics import Metrics
from omni.http.core.store import ResponseStore
from omni.http.core.voices import Voices, VoicesByKey
from omni.program.sites import ROUTED_EXPERTS
from omni.transport.caller import current_caller
from omni.transport.info import Info

VOICE_COMMAND = "`python launch.py --config configs/voice.yaml`"


class Service:
    def __init__(self, config: ServerConfig, client: GatewayClient, info: Info) -> None:
        if config.states_dir and info.stages:
            raise LaunchError("--states-dir saves one model's states, and this config is a pipeline")
        if config.load_dir is not None and not (config.allow_load or info.stages):  # a stage has its own allow_load
            raise LaunchError("--load-dir says where clients may load from: give --allow-load too")
        if config.enable_return_routed_experts:
            with reraising(ValueError, LaunchError, "--enable-return-routed-experts"):
                info.site(ROUTED_EXPERTS)
        self.config = config
        self.client = client
        self._info = info
        self.access = Access(config)
        self.metrics = Metrics()
        self.num_sessions: Counter[str] = Counter()  # of /v1/realtime, by the key's name
        self.responses = ResponseStore(config.max_stored_mb)
        self._voices = VoicesByKey(config.voices_dir)
        self.states = StatesFolder(config.states_dir, info, config.states_layers) if config.states_dir else None
        self._spellings: dict[int, bytes] = {}

    @property
    def info(self) -> Info:
        """As at the launch."""
        return self._info.seen_by(current_caller.get())

    @property
    def voices(self) -> Voices:
        return self._voices.of(current_caller.get().name)

    async def spell(self, token_ids: Iterable[int]) -> Mapping[int, bytes]:
        """A table with the bytes of at least these tokens. The server is asked for each only once."""
        if missing := list(set(token_ids).difference(self._spellings)):
            self._spellings.update(zip(missing, await self.client.token_bytes(missing), strict=True))
        return self._spellings

    async def adapters(self) -> list[str]:
        with contextlib.suppress(RequestError):  # a pipeline may have no language model
            return await self.client.adapters()
        return []

    async def with_adapter(self, fields: dict[str, Any]) -> dict[str, Any]:
        """`model` may name an adapter. Only a server that can never have one takes any name for its model."""
        name = fields.get("model")
        if not name or name == self.info.model or not self.info.takes_adapters:
            return fields
        if name not in (adapters := await self.adapters()):
            known = [self.info.model, *adapters]
            raise HttpError(404, f"there is no model {name!r:.200}: this server has {known}", "model_not_found")
        if fields.get("lora") not in (None, name):
            raise RequestError(f"model names the adapter {name!r}, and lora another: give one")
        return fields | {"lora": name}


def check_hears(info: Info) -> None:
    if not (stages_with("transcribe", info) or "audio" in info.media):
        raise RequestError(f"this server can't hear: serve a model that reads audio, or run {VOICE_COMMAND}")


def stages_with(role: str, info: Info) -> list[str]:
    return [name for name, its_role in info.stages.items() if its_role == role]
