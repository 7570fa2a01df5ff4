"""What a stage's author writes, and what a stage is given."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import msgspec

from omni.client.async_client import AsyncClient
from omni.client.chunks import Chunk
from omni.errors import RequestError, reraising
from omni.transport.framing import unpack_arrays
from omni.transport.messages import Options, Prompt, Stats
from scheduling.capture import Layer

Fields = TypeVar("Fields", bound=msgspec.Struct)

# These end one stage's output. A reason of a stage's own ends the whole request.
ORDINARY_ENDS = ("length", "stop", "abort")

_DEFAULTS = Options()


class RequestOptions(dict[str, Any]):
    """The options that the caller set. As attributes it has every option, with the defaults."""

    @classmethod
    def of(cls, options: Options, given: Iterable[str] = ()) -> "RequestOptions":
        values = ((name, value) for name, value in msgspec.structs.asdict(options).items() if value is not None)
        given = set(given)
        return cls(
            (name, value)
            for name, value in values
            if name in given or (default := getattr(_DEFAULTS, name)) is None or value != default
        )

    def __getattr__(self, name: str) -> Any:
        if name not in Options.__struct_fields__:
            raise AttributeError(f"a request has no option {name!r}")
        return self[name] if name in self else getattr(Options(), name)


@dataclass(frozen=True, slots=True)
class Request:
    """One request as a stage sees it: the caller's prompt and options, and the stage's place among the others.

    `stage` is the name of this stage. `sources` are the stages that it reads, `readers` are those that read it, and
    `skipped` are the later stages that this request skips. `is_live` is true if the client sends its input in pieces.
    """

    request_id: str  # the client's name for it, which another client may use too
    prompt: Prompt | None
    options: RequestOptions
    stage: str = ""  # the stage that it is given to
    sources: Sequence[str] = ()  # the stages whose chunks it gets
    readers: Sequence[str] = ()  # the stages that read this one; if none do, the client does
    skipped: Sequence[str] = ()  # the stages after this one that sit the request out
    is_live: bool = False  # the client sends chunks, which the root stages get

    @property
    def stage_options(self) -> dict[str, Any]:
        """What the request's `stage_options` holds for this stage."""
        with reraising(ValueError, RequestError, "bad stage_options"):
            return unpack_arrays(self.options.stage_options.get(self.stage, {}))

    def read_stage_options(self, kind: type[Fields]) -> Fields:
        """Convert `stage_options` to a msgspec struct of this type. Raises `RequestError` if they don't fit it."""
        try:
            return msgspec.convert(self.stage_options, kind)
        except msgspec.ValidationError as error:
            raise RequestError(f"bad stage_options ({', '.join(kind.__struct_fields__)}): {error}") from None

    @property
    def wants_audio(self) -> bool:
        """True unless the request's `modalities` leaves out "audio"."""
        return "audio" in (self.options.modalities or ["audio"])


class Stage:
    """One step of a pipeline. Subclass it, and write `process`.

    A stage is built in its own process, with the `options` of its entry in the config as keyword arguments. Set
    `required` to make it a guard, which requests can't skip. Set `role` to let the HTTP audio routes use it.
    """

    role: ClassVar[str] = "custom"  # HTTP looks for "generate", "transcribe" and "speak"
    required: ClassVar[bool] = False  # if so, a request's `stages` can't leave it out and run a stage that it guards
    reads_text: ClassVar[bool] = True  # if not, a request's `stages` can't run it with no stage above it

    # Set before `start`.
    name: str
    stream_window_mb: float | None = None
    server_defaults: Mapping[str, Any] = {}  # the pipeline's settings for a server that the stage starts, such as keys

    model: AsyncClient | None = None  # a stage that sets this answers the pipeline's `info` and `tokenize`

    @classmethod
    def check(cls, options: Mapping[str, Any]) -> None:
        """Refuse bad `options` with a `ValueError` or `TypeError`, before any stage is built."""
        signature = inspect.signature(cls)
        signature.bind_partial(**options)  # first, so that a misspelt option is named, and not the missing one
        signature.bind(**options)

    @classmethod
    def wants(cls, request: Request) -> bool:
        """Return False to skip this stage for a request. The stages after it then read directly from its sources.

        This runs in the pipeline's process, and not in the stage's.
        """
        return True

    async def start(self) -> None:
        """Called once, before the first request."""

    async def stop(self) -> None:
        """Called once, at shutdown."""

    async def stats(self) -> Stats:
        """This stage's part of the pipeline's `stats`."""
        return Stats() if self.model is None else await self.model.stats()

    def process(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        """Read the earlier stages' `chunks`, and yield this stage's own. Write it as an async generator.

        It is called once for each request. All the calls share one event loop, so slow work belongs on a thread.
        """
        raise NotImplementedError


def ends_request(chunk: Chunk) -> bool:
    return chunk.finish_reason not in (None, *ORDINARY_ENDS)


def only_layers(chunk: Chunk, is_kept: Callable[[Layer], bool]) -> Chunk:
    """A copy of the chunk, with the states and gradients of only some layers."""
    hidden = {layer: rows for layer, rows in chunk.hidden.items() if is_kept(layer)}
    gradients = {layer: rows for layer, rows in chunk.gradients.items() if is_kept(layer)}
    positions = chunk.positions if hidden or gradients else chunk.positions[:0]
    return replace(chunk, hidden=hidden, gradients=gradients, positions=positions)


async def await_prompt(request: Request, chunks: AsyncIterator[Chunk]) -> Chunk:
    """A chunk with the first `prompt` from above, or else the request's.

    If a stage above has ended the request, it is that stage's last chunk, and only then has it a `finish_reason`.
    """
    async for chunk in chunks:
        if ends_request(chunk):
            return chunk
        if chunk.prompt is not None:
            return Chunk(prompt=chunk.prompt)
    return Chunk(prompt=request.prompt)


class Ending(AbstractContextManager["Ending"]):
    """Reads the rest of `chunks` for a stage that has its prompt, since a source may still end the request."""

    def __init__(self, chunks: AsyncIterator[Chunk], on_end: Callable[[], object] = lambda: None) -> None:
        """`on_end` is called if a source ends the request, or fails."""

        def notify(reading: asyncio.Task[Chunk | None]) -> None:
            if not reading.cancelled() and (reading.exception() or reading.result()):
                on_end()

        self._reading = asyncio.create_task(self._read(chunks))
        self._reading.add_done_callback(notify)

    def chunk(self) -> Chunk | None:
        """The chunk that ended the request, if one has. Raises a source's failure."""
        return self._reading.result() if self._reading.done() else None

    def __exit__(self, *_: object) -> None:
        self._reading.cancel()

    async def _read(self, chunks: AsyncIterator[Chunk]) -> Chunk | None:
        async for chunk in chunks:
            if ends_request(chunk):
                return chunk
        return None


def overall_end(reasons: Iterable[str]) -> str:
    """The one that says the most: a stage's own reason, then "length"."""
    return min(reasons, key=lambda each: ORDINARY_ENDS.index(each) if each in ORDINARY_ENDS else -1, default="stop")
