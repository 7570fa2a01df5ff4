"""The sparse autoencoders and the adapters that requests may name."""

from collections.abc import Mapping
from typing import Any

from omni.backends.interface import Backend
from omni.config import ServerConfig
from omni.errors import LaunchError
from omni.loadables.features import Features
from omni.loadables.lora import Lora
from omni.program.autoencoder import Autoencoder

_FLAGS = {Features: "features", Lora: "lora"}


def read_things(config: ServerConfig) -> dict[str, Features | Lora]:
    things: dict[str, Features | Lora] = {}
    for flag, read in ("features", Features.from_pretrained), ("lora", Lora.from_peft):
        try:
            things |= {name: read(folder) for name, folder in config.folders(flag).items()}
        except ValueError as error:
            raise LaunchError(f"--{flag}: {error}") from None
    return things


class Loaded:
    """Safe in any thread. A request keeps the ones that it began with, whatever is loaded or unloaded meanwhile."""

    def __init__(self, backend: Backend, at_launch: Mapping[str, Features | Lora]) -> None:
        self._backend = backend
        self._by_name: dict[str, tuple[type, Any]] = {}
        for name, thing in at_launch.items():
            try:
                self.load(name, thing)
            except ValueError as error:
                raise LaunchError(f"--{_FLAGS[type(thing)]}: {error}") from None

    def features(self, name: str | None) -> Autoencoder | None:
        return None if name is None else self._find(Features, name, "features are", "no features named {} are loaded")

    def adapter(self, name: str | None) -> Any:
        return None if name is None else self._find(Lora, name, "lora is", "no adapter named {} is loaded")

    def names(self, kind: type) -> list[str]:
        return [name for name, (own, _) in list(self._by_name.items()) if own is kind]

    def adapter_ids(self) -> dict[str, str]:
        return {name: found.digest.hex()[:32] for name, (kind, found) in list(self._by_name.items()) if kind is Lora}

    def load(self, name: str, thing: Features | Lora) -> None:
        thing.check()
        if isinstance(thing, Lora) and name == self._backend.info.model:
            raise ValueError(f"{name!r} is the model's own name, so HTTP couldn't tell the adapter from it")
        self._by_name[name] = type(thing), self._backend.load(thing)

    def unload(self, name: str) -> None:
        if self._by_name.pop(name, None) is None:
            raise ValueError(f"no features or adapter named {name!r:.100}: this server has {list(self._by_name)}")

    def _find(self, kind: type, name: str, subject: str, missing: str) -> Any:
        own, found = self._by_name.get(name, (None, None))
        if own is kind:
            return found
        if self._backend.info.backend != "native":
            raise ValueError(f"{subject} not supported on --backend {self._backend.info.backend}: use native")
        raise ValueError(f"{missing.format(f'{name!r:.100}')}: this server has {self.names(kind)}")
