"""What the server, the relay and the plugin tell each other, over sockets in a private folder."""

import base64
import os
from typing import Any

import msgspec
import numpy as np

from omni.config import ServerConfig
from omni.program.sites import SiteTable
from omni.transport import framing
from omni.transport.messages import Message
from scheduling.batch import Logprobs

LEAST_LOGIT = -1e30  # stands for minus infinity, which SGLang's sampler can't take
LAUNCH_VARIABLE = "OMNI_SGLANG_LAUNCH"


class Launch(msgspec.Struct, frozen=True):
    """The relay's settings. The plugin finds them in `LAUNCH_VARIABLE`."""

    config: ServerConfig
    model_folder: str
    has_tokenizer: bool
    withheld_kinds: tuple[str, ...]  # of site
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
    max_step_tokens: int
    stop_token_ids: list[int]  # at which SGLang ends a request, unless told to ignore them all
    dtype: str
    device: str


class StartRequest(Message):
    request_id: str
    token_ids: list[int]
    sampling_params: dict[str, Any]
    cache_salt: str | None = None
    work: str | None = None  # a `Work`, as text
    needs_last_row: bool = False
    images: dict[str, np.ndarray] = {}  # the processor's tensors
    adapter: str | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] = []
    goes_first: bool = False  # of SGLang's queue, and may preempt one that doesn't


class Cancel(Message):
    request_id: str


class Matrix(Message):
    values: np.ndarray


class Adapter(Message):
    factors: dict[str, tuple[np.ndarray, np.ndarray]]  # down and up, by module


class Weights(Message):
    arrays: dict[str, np.ndarray]


class Hold(Message):
    """For every rank, between steps. A `Reply` with the same number follows."""

    number: int
    thing: Matrix | Adapter | Weights


class Release(Message):
    """No request that SGLang still has uses what was held under this number."""

    number: int


class Reply(Message):
    number: int
    error: str | None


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


class Read(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a step's taps have the rows that one reader is owed, or their sum."""

    reader_index: int  # among the reads of its request's `Work`
    tap_index: int
    start: int
    count: int


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """The positions of one request that a step computed, or skipped as a cached prefix."""

    request_id: str
    start: int
    stop: int
    num_retractions: int
    reads: list[Read]  # of those that no earlier piece had
    is_recalled: bool = False


class StepRows(Message):
    pieces: list[Piece]  # the recalled ones first
    tapped: list[np.ndarray]
    peak_logits: np.ndarray | None = None  # if the step sampled: the largest logit of each computed piece's last row
    ranks: dict[str, np.ndarray] = {}  # by request: of the token that follows each of its piece's last rows
    errors: dict[str, str] = {}  # by request
    state_cache_bytes: int = 0


class Ready(Message):
    """What the plugin found of the model."""

    layers: list[int]
    sites: SiteTable
    window: int | None  # that its sliding attention has


class Refusal(Message):
    """Why the plugin can't serve this model."""

    reason: str


Command = StartRequest | Cancel | Hold | Release
Event = Updates | StepRows | Ready | Reply | Refusal


def as_text(message: msgspec.Struct) -> str:
    """SGLang passes only JSON's values on to its ranks."""
    return base64.b64encode(msgspec.msgpack.encode(framing.encode(message, share=True))).decode()


def from_text(text: str, expected: Any) -> Any:
    return framing.decode(msgspec.msgpack.decode(base64.b64decode(text)), expected)
