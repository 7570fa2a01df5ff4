"""The contract between the server and a backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from omni.config import ServerConfig
from omni.loadables.lora import Lora
from omni.media.prompter import Prompter
from omni.program.computation import Computation, InputRows
from omni.program.operations import Constant
from omni.program.readout import Readout
from omni.tokenizer import Tokenizer
from omni.transport.info import Info
from omni.transport.messages import Options, Stats
from scheduling.delivery.outbox import Outbox
from scheduling.request import RequestState, RequestTable
from scheduling.splitter import StepOutput


class PromptShape(NamedTuple):
    num_tokens: int
    has_media: bool = False


@dataclass(frozen=True)
class BackendContext:
    """What the server gives a backend."""

    config: ServerConfig
    outbox: Outbox
    publish: Callable[[StepOutput], None]  # for the server's thread
    wake: Callable[[], None]  # from any thread: have `step` called soon


class Backend(Protocol):
    """Called on the server's thread, except where a method says otherwise."""

    info: Info
    tokenizer: Tokenizer
    prompter: Prompter | None  # of a model that reads its prompts in a way of its own
    table: RequestTable

    def check(self, options: Options, readout: Readout, prompt: PromptShape | None) -> None:
        """Raise a `ValueError` that names whatever can't be honoured. A watch has no `prompt`. From any thread."""

    def encode_media(self, input_rows: Sequence[InputRows], is_wanted: Callable[[], bool]) -> Sequence[InputRows]:
        """On an intake thread: turn each piece of media into its rows, or stop early once no one wants them."""

    def load_adapter(self, adapter: Lora) -> Any:
        """From any thread: put it on the device, or raise a `ValueError`."""

    def hold(self, matrices: Sequence[Constant]) -> None:
        """From any thread: keep those of something loaded on the device, or raise a `ValueError`."""

    def read_weight(self, name: str) -> np.ndarray:
        """Between steps: one of the latest weights, in float32."""

    def num_weights(self) -> int:
        """The most that an update can hold. Raises a `ValueError` if this backend takes none."""

    def stage_weights(self, arrays: Mapping[str, np.ndarray]) -> Callable[[], int]:
        """From any thread: check an update. The result, called between steps, commits it and gives its version."""

    def add(self, request: RequestState, computation: Computation) -> None:
        """`request` is what to deliver, and `computation` is what to run."""

    def finish(self, request: RequestState, reason: str, error: str | None = None) -> None:
        """End a request now, and publish its last outputs. Harmless if it has ended."""

    def step(self) -> bool:
        """Do some work. False means that there is none until a message comes or `wake` is called.

        A `ServerError` ends the server.
        """

    @property
    def num_waiting(self) -> int: ...

    def stats(self) -> Stats:
        """The fields that concern scheduling and tokens."""

    def close(self) -> None: ...
