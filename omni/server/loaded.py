"""The autoencoders, adapters and programs that requests may name."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from omni.backends.interface import Backend
from omni.config import ServerConfig
from omni.errors import LaunchError, reraising
from omni.loadables.features import Features
from omni.loadables.lora import Lora
from omni.program.autoencoder import Autoencoder
from omni.program.binding import BoundProgram
from omni.program.program import Program
from omni.transport.caller import Caller
from omni.transport.info import LoadedProgram

Thing = Features | Lora | Program

_FLAGS = {Features: "features", Lora: "lora", Program: "programs"}


def read_things(config: ServerConfig) -> dict[str, Thing]:
    things: dict[str, Thing] = {}
    for flag, read in ("features", Features.from_pretrained), ("lora", Lora.from_peft), ("programs", Program.load):
        with reraising(ValueError, LaunchError, f"--{flag}"):
            things |= {name: read(folder) for name, folder in config.folders(flag).items()}
    return things


class Loaded:
    """Safe in any thread. A request keeps the ones that it began with, whatever is loaded or unloaded meanwhile."""

    def __init__(self, backend: Backend, at_launch: Mapping[str, Thing]) -> None:
        self.at_launch = list(at_launch)
        self._backend = backend
        self._by_name: dict[str, tuple[type, Any]] = {}
        for name, thing in at_launch.items():
            with reraising(ValueError, LaunchError, f"--{_FLAGS[type(thing)]}"):
                self.load(name, thing)

    def seen_by(self, caller: Caller) -> Self:
        """For looking up. What the caller may not use is missing from it, and so from its errors."""
        if caller.admin:
            return self
        seen = copy.copy(self)
        seen._by_name = {name: each for name, each in list(self._by_name.items()) if caller.sees(name, self.at_launch)}
        return seen

    def features(self, name: str | None) -> Autoencoder | None:
        return None if name is None else self._find(Features, name, "features are", "no features named {} are loaded")

    def adapter(self, name: str | None) -> Any:
        return None if name is None else self._find(Lora, name, "lora is", "no adapter named {} is loaded")

    def program(self, given: Program | str | None) -> BoundProgram | None:
        if not isinstance(given, str):
            return None if given is None else BoundProgram(given, self._backend.info)
        _, found = self._by_name.get(given, (None, None))
        if not isinstance(found, BoundProgram):
            raise ValueError(f"no program named {given!r:.100} is loaded: this server has {self.names(Program)}")
        return found

    def programs(self) -> dict[str, LoadedProgram]:
        bound = {name: found for name, (kind, found) in list(self._by_name.items()) if kind is Program}
        return {
            name: LoadedProgram(
                each.program.digest, each.widths, each.program.positions == "all", bool(each.program.edited)
            )
            for name, each in bound.items()
        }

    def names(self, kind: type) -> list[str]:
        return [name for name, (own, _) in list(self._by_name.items()) if own is kind]

    def adapter_ids(self) -> dict[str, str]:
        return {name: found.digest.hex()[:32] for name, (kind, found) in list(self._by_name.items()) if kind is Lora}

    def load(self, name: str, thing: Thing) -> None:
        if isinstance(thing, Lora) and name == self._backend.info.model:
            raise ValueError(f"{name!r} is the model's own name, so HTTP couldn't tell the adapter from it")
        self._by_name[name] = type(thing), self._on_device(thing)

    def unload(self, name: str) -> None:
        if self._by_name.pop(name, None) is None:
            raise ValueError(
                f"no features, adapter or program named {name!r:.100}: this server has {list(self._by_name)}"
            )

    def _on_device(self, thing: Thing) -> Any:
        if isinstance(thing, Program):
            program = BoundProgram(thing, self._backend.info)
            self._backend.hold(program.matrices)
            return program
        thing.check()
        if isinstance(thing, Lora):
            return self._backend.load_adapter(thing)
        autoencoder = Autoencoder(thing)
        self._backend.hold(autoencoder.matrices)
        return autoencoder

    def _find(self, kind: type, name: str, subject: str, missing: str) -> Any:
        own, found = self._by_name.get(name, (None, None))
        if own is kind:
            return found
        if self._backend.info.backend == "fake":
            raise ValueError(f"{subject} not supported on --backend {self._backend.info.backend}: use native")
        raise ValueError(f"{missing.format(f'{name!r:.100}')}: this server has {self.names(kind)}")
