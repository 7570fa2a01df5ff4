"""Every message of the protocol, and errors as they cross the wire."""

from typing import Annotated, Any, Literal, Required

import msgspec
import numpy as np

from omni.errors import (
    ForbiddenError,
    OmniError,
    PromptTooLongError,
    RequestError,
    ServerError,
    StateOverflowError,
    UnavailableError,
)
from omni.loadables.features import Features
from omni.loadables.lora import Lora
from omni.options.guide import Guide
from omni.options.sampling import Sampling
from omni.options.tools import Tool, ToolChoice
from omni.program.program import Program
from omni.program.steer import Steer
from omni.transport.caller import ANYONE, Caller, Priority
from omni.transport.info import Info
from scheduling.capture import Capture, Layer
from scheduling.delivery.chunks import ChunkBatch, Details

Prompt = str | list[int | dict[str, Any]]  # text, token ids or chat messages
RequestId = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]

INPUT_WINDOW_BYTES = 1 << 20  # of a live request's unacknowledged input. A larger chunk goes alone


class Options(Sampling, kw_only=True):
    fit_max_tokens: Annotated[bool, "Lowers max_tokens to the room that the prompt leaves."] = False
    add_special_tokens: Annotated[bool | None, "Default: true for text, and false for most chats."] = None
    add_generation_prompt: Annotated[bool | None, "Default: true, unless the assistant spoke last."] = None
    continue_final_message: Annotated[bool | None, "Leaves the last message open, to go on with."] = None
    chat_template_kwargs: Annotated[dict[str, Any], "Variables for the chat template."] = {}
    tools: Annotated[list[Tool], "As in OpenAI's chat API."] = []
    tool_choice: Annotated[ToolChoice, "As in OpenAI's chat API."] = "auto"
    parallel_tool_calls: Annotated[bool, "Allows several calls in a reply."] = True
    tool_call_parser: Annotated[str | None, "In place of the format that the template shows."] = None
    truncate_prompt_tokens: Annotated[
        int | None, "Keeps n tokens, or with -1 all that fit: the last, or with no LM head the first."
    ] = None
    cache_salt: Annotated[str | None, "Only requests with the same salt share cached prefixes."] = None
    priority: Annotated[Priority, "Among one tenant's requests, the lowest goes first."] = 0
    topic: Annotated[str | None, "A label that watchers can choose."] = None
    metadata: Annotated[dict[str, str], "Labels for watchers and stages."] = {}
    skip_special_tokens: Annotated[bool, "Leaves them out of the text."] = True
    capture: Annotated[Capture | None, "Which hidden states to return."] = None
    steer: Annotated[list[Steer] | None, "Steers and clamps, applied in order."] = None
    program: Annotated[Program | str | None, "A Program, or a loaded one's name."] = None
    guide: Annotated[Guide | None, "A constraint on the reply."] = None
    lora: Annotated[str | None, "A loaded adapter's name."] = None
    decoder_prompt: Annotated[str | list[int] | None, "What follows an encoder-decoder's start token."] = None
    text_pair: Annotated[str | None, "The second text, for a cross-encoder."] = None
    prompt_name: Annotated[str | None, "Names an embedding model's instruction."] = None
    prompt_embeds: Annotated[np.ndarray | None, "Input rows in place of a prompt. Their ids are -1."] = None
    media_options: Annotated[dict[str, Any], "How media are scaled and sampled."] = {}
    speaker: Annotated[str | None, "One of a speaking model's voices."] = None
    ref_audio: Annotated[Any, "A recording of a voice to clone."] = None
    ref_text: Annotated[str | None, "The words of that recording."] = None
    modalities: Annotated[list[str] | None, "Without audio in it, speaking stages are skipped."] = None
    stages: Annotated[list[str] | None, "Runs only these stages of a pipeline."] = None
    stage_options: Annotated[dict[str, dict[str, Any]], "Options for each stage, by its name."] = {}

    @property
    def edited_sites(self) -> list[Layer]:
        """Those of its program, once intake has put a loaded one in the place of its name."""
        return self.program.edited if isinstance(self.program, Program) else []


CHAT_OPTIONS = (
    *("add_generation_prompt", "continue_final_message", "chat_template_kwargs", "media_options"),
    *("tools", "tool_choice", "parallel_tool_calls", "tool_call_parser"),
)
VOICE_OPTIONS = ("speaker", "ref_audio", "ref_text")
PIPELINE_OPTIONS = ("stages", "stage_options")


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """A server's load now, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    parked: int = 0  # of those two, the ones whose reader is out of credit
    kv_tokens_used: int = 0
    state_cache_bytes: int = 0
    snapshot_bytes: int = 0
    gradient_bytes: int = 0
    buffered_bytes: int = 0
    clients: int = 0
    watchers: int = 0
    paused: int = 0  # 1 between `pause` and `resume`
    # Totals since the start.
    preemptions: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    streamed_bytes: int = 0


class Message(msgspec.Struct, tag=str.lower, omit_defaults=True):
    pass


class Addressed(Message):
    """About one stream or call, which the client names."""

    request_id: RequestId


class Asked(Addressed, kw_only=True):
    """Opens a stream, or makes a call."""

    caller: Caller = ANYONE  # as the sender says. Before anything reads it, the server puts in what it believes


class Hello(Message):
    session: Annotated[bytes, msgspec.Meta(min_length=16, max_length=64)]  # a secret: whoever has it is this client
    attempt: int = 0  # rises with each connection, so that a delayed hello can't take the session back
    received: dict[str, int] = {}  # for each open stream, how many chunks have come
    reads_batches: bool = False  # send `Delivery`, in place of `Chunks`
    api_key: str = ""


class Route(msgspec.Struct, frozen=True):
    """A stage's place in one request."""

    request_id: str  # the client's name for the request
    sources: dict[str, str]  # the stages to read from, and their addresses
    readers: list[str]  # the stages that read this one; if none do, the client does
    skipped: list[str]  # the stages after this one that sit the request out


class Submit(Asked):
    prompt: Prompt | None
    options: Options = msgspec.field(default_factory=Options)
    given: list[str] = []  # the options that the caller set: even at its default, one overrides a stage's own
    route: Route | None = None  # from a pipeline to its stages
    is_live: bool = False  # `Input` follows
    trace: dict[str, str] = {}  # W3C's `traceparent` and `tracestate`


class Content(Details, total=False):
    """What one chunk holds, but for captured rows."""

    token_ids: list[int]
    text: str
    positions: list[int]


class Input(Addressed):
    """A live request's next chunk. The last has a `finish_reason`."""

    seq: int
    chunk: Content


class InputAck(Addressed):
    consumed: int  # how many of the request's `Input`s the server is done with


class Watch(Asked):
    capture: Capture | None
    lossless: bool
    topic: str | None = None
    program: Program | str | None = None


class Abort(Addressed):
    pass


class Ack(Message):
    consumed: dict[str, int]  # for each stream, how many chunks the client is done with


class Tokenize(Asked):
    prompt: Prompt
    options: Options = msgspec.field(default_factory=Options)


class Detokenize(Asked):
    token_ids: list[int]
    skip_special_tokens: bool = False


class TokenBytes(Asked):
    token_ids: list[int]


class Load(Asked):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    features: Features | None = None  # one of these three
    lora: Lora | None = None
    program: Program | None = None


class Unload(Asked):
    name: str


class ListAdapters(Asked):
    pass


class GetWeight(Asked):
    name: str


class WeightPiece(msgspec.Struct):
    """The next values of one tensor, in row-major order."""

    name: str
    shape: list[Annotated[int, msgspec.Meta(ge=0)]]
    values: np.ndarray


class UpdateWeights(Asked):
    """An update is a run of these, each sent once the one before it is answered."""

    update_id: RequestId
    index: int
    pieces: list[WeightPiece] = []
    is_last: bool = False


PauseMode = Literal["abort", "wait", "keep"]


class Pause(Asked):
    mode: PauseMode


class Resume(Asked):
    pass


class ResetPrefixCache(Asked):
    pass


class GetStats(Asked):
    pass


class GetTotals(Asked):
    pass


class Goodbye(Message):
    """From either end: the session is over."""

    reason: str = ""


class Welcome(Message):
    info: Info
    max_message_bytes: int
    resumed: bool
    streams: list[str]  # those of the hello's streams that go on


class Delivery(Message):
    """One step's chunks for one client. Each list has an element for each chunk."""

    request_ids: list[str]
    seqs: list[int]
    ack_soon: list[bool]  # the stream's credit is running low
    chunks: ChunkBatch


class SingleChunk(Content, total=False):
    request_id: Required[str]
    seq: Required[int]
    ack_soon: bool
    hidden: np.ndarray  # [layers, positions, width]


class Chunks(Message):
    """A `Delivery` as a map for each chunk, for a client whose `Hello` lacks `reads_batches`."""

    chunks: list[SingleChunk]


class Reply(Addressed):
    value: Any
    array: np.ndarray | None = None  # in place of a value


FailureKind = Literal["invalid", "too_long", "overloaded", "unavailable", "failed"]


class Failure(Message):
    """Ends a stream or a call. With no `request_id`, it answers a message that couldn't be read."""

    kind: FailureKind
    message: str
    request_id: str | None = None
    code: str | None = None  # says more than `kind`, whose values are fixed
    retry_after_s: float | None = None


class Heartbeat(Message):
    load: int = 0  # open streams, of all clients. Only an admin is told
    info: Info | None = None  # if the weights or the adapters have just changed


Control = Pause | Resume | ResetPrefixCache
Privileged = Load | Unload | GetWeight | UpdateWeights | Control
Call = Tokenize | Detokenize | TokenBytes | ListAdapters | GetStats | Privileged
ClientMessage = Hello | Submit | Input | Watch | Abort | Ack | Call | GetTotals | Goodbye
ServerMessage = Welcome | Delivery | InputAck | Reply | Failure | Heartbeat | Goodbye  # to one that `reads_batches`


def failure_from(error: BaseException, request_id: str) -> Failure:
    if isinstance(error, PromptTooLongError):
        return Failure("too_long", str(error), request_id)
    if isinstance(error, StateOverflowError):
        return Failure("failed", str(error), request_id, "overflow")
    if isinstance(error, ForbiddenError):
        return Failure("invalid", str(error), request_id, "forbidden")
    if isinstance(error, RequestError):
        kind: FailureKind = "overloaded" if error.retryable else "invalid"
        return Failure(kind, str(error), request_id, retry_after_s=error.retry_after_s)
    message = str(error) if isinstance(error, OmniError) else f"{type(error).__name__}: {error}"
    return Failure("failed", message, request_id)


def error_from(failure: Failure) -> OmniError:
    if failure.code == "overflow":
        return StateOverflowError(failure.message)
    if failure.code == "forbidden":
        return ForbiddenError(failure.message)
    if failure.kind == "too_long":
        return PromptTooLongError(failure.message)
    if failure.kind in ("invalid", "overloaded"):
        return RequestError(
            failure.message, retryable=failure.kind == "overloaded", retry_after_s=failure.retry_after_s
        )
    if failure.kind == "unavailable":
        return UnavailableError(failure.message)
    return ServerError(failure.message)
