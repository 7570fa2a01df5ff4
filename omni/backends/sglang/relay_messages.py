"""What the server, the relay and the plugin tell each other, over sockets in a private folder."""

import os
from typing import Any

import msgspec
import numpy as np

from omni.backends.sglang.architectures import Architecture
from omni.config import ServerConfig
from omni.transport.messages import Message
from scheduling.batch import Logprobs

LAUNCH_VARIABLE = "OMNI_SGLANG_LAUNCH"


class Launch(msgspec.Struct, frozen=True):
    """The relay's settings. The plugin finds them in `LAUNCH_VARIABLE`."""

    config: ServerConfig
    model_folder: str
    architecture: Architecture
    has_tokenizer: bool
    layers: list[int]  # those that can be captured, ascending
    socket_folder: str

    @classmethod
    def from_environment(cls) -> "Launch":
        return msgspec.json.decode(os.environ[LAUNCH_VARIABLE], type=cls)

    @property
    def commands_address(self) -> str:
        return f"ipc://{self.socket_folder}/commands"

    @property
    def events_address(self) -> str:
        return f"ipc://{self.socket_folder}/events"


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """What SGLang settled on."""

    num_layers: int
    hidden_size: int
    vocab_size: int
    context_length: int
    kv_cache_tokens: int  # the most that one request can use
    max_prompt_tokens: int
    stop_token_ids: list[int]  # at which SGLang ends a request, unless told to ignore them all
    dtype: str
    device: str


class Wanted(msgspec.Struct, frozen=True):
    """The rows that the plugin sends for one request."""

    layers: tuple[int, ...]
    start: int
    stop: int


class StartRequest(Message):
    request_id: str
    token_ids: list[int]
    sampling_params: dict[str, Any]
    cache_salt: str | None = None
    wanted: Wanted | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] = []


class Cancel(Message):
    request_id: str


class Update(msgspec.Struct, omit_defaults=True):
    """News of one request from SGLang's own stream."""

    request_id: str
    token_ids: list[int] = []
    logprobs: list[Logprobs] = []
    prompt_logprobs: list[Logprobs] | None = None  # once, from the second token on
    ended: bool = False
    error: str | None = None


class Updates(Message):
    updates: list[Update]


class Computed(msgspec.Struct, frozen=True, array_like=True):
    """The positions of one request that a step computed."""

    request_id: str
    start: int
    stop: int
    num_retractions: int


class RowGroup(msgspec.Struct, frozen=True):
    """A step's rows for the requests that want the same layers, back to back."""

    runs: list[tuple[str, int, int]]  # request, first position, number of rows
    rows: np.ndarray  # [layers, rows, width]


class StepRows(Message):
    computed: list[Computed]
    groups: list[RowGroup]
    peak_logits: np.ndarray | None = None  # if the step sampled: the largest logit of each span's last row
    ranks: dict[str, np.ndarray] = {}  # by request: of the token that follows each of its span's last rows


class Refusal(Message):
    """Why the plugin can't read this model."""

    reason: str


Command = StartRequest | Cancel
Event = Updates | StepRows | Refusal
