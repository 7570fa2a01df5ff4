"""The contract between the engine and a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from omni.config import ServerConfig
from omni.tokenizer import Tokenizer
from omni.transport.messages import Info, Options, Stats
from scheduling.output import Output
from scheduling.request import Request


@dataclass(frozen=True)
class Host:
    """What the engine gives a backend."""

    config: ServerConfig
    publish: Callable[[Sequence[Output]], None]  # for the engine's thread
    wake: Callable[[], None]  # from any thread: have `step` called soon
    share_bytes: int  # the most that one client may have buffered


class Backend(Protocol):
    """Called on the engine's thread, except where a method says otherwise."""

    info: Info
    tokenizer: Tokenizer

    def check(self, options: Options, layers: Sequence[int], num_prompt_tokens: int) -> None:
        """Raise a `ValueError` that names whatever can't be honoured. Called from intake threads too."""

    def add(self, request: Request) -> None:
        """Its readers name layers by number, "final" being `num_layers + 1`."""

    def finish(self, request: Request, reason: str, error: str | None = None) -> None:
        """End an unfinished request now, and publish its last outputs."""

    def step(self) -> bool:
        """Do some work. False means that there is none until a message comes or `wake` is called.

        A `ServerError` ends the server.
        """

    @property
    def num_waiting(self) -> int: ...

    def stats(self) -> Stats:
        """The fields that concern scheduling."""

    def close(self) -> None: ...
