"""What the stages that read text aloud share."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace

from omni.client.chunks import Chunk, join_chunks
from omni.errors import RequestError
from omni.pipeline.clauses import Clauses
from omni.pipeline.stage import Request, overall_end

Say = Callable[[str], AsyncGenerator[Chunk, None]]  # each chunk has `data["audio"]`, and the last a `finish_reason`

_SPLIT_CHARS = 4096  # a long text is cut into clauses as it is spoken, since the cutting holds the event loop


async def read_aloud(request: Request, chunks: AsyncIterator[Chunk], say: Say) -> AsyncGenerator[Chunk, None]:
    """The sources' text, clause by clause as it comes. With no source, it is the live input, or the prompt."""
    if request.is_live and not request.sources and request.prompt is not None:
        raise RequestError("this stage speaks what is sent to it, so the request can't have a prompt too")
    carried: list[Chunk] = []  # tokens and states go on with the next audio

    async def texts() -> AsyncGenerator[tuple[str, str | None], None]:
        clauses, finish_reason = Clauses(), None
        async for chunk in chunks if request.sources or request.is_live else _prompt_of(request):
            carried.append(chunk)
            finish_reason = chunk.finish_reason
            for start in range(0, len(chunk.text), _SPLIT_CHARS):
                for clause in clauses.push(chunk.text[start : start + _SPLIT_CHARS]):
                    yield clause, None
        yield clauses.rest, finish_reason or "stop"

    reasons = set[str]()
    async for text, finish_reason in texts():
        async with aclosing(say(text)) as sounds:
            async for sound in sounds:
                reasons.update(filter(None, [sound.finish_reason, finish_reason]))
                is_last = sound.finish_reason and finish_reason
                yield replace(_with(sound, carried), text=text, finish_reason=overall_end(reasons) if is_last else None)
                carried.clear()
                text = ""


def _with(sound: Chunk, carried: list[Chunk]) -> Chunk:
    chunk = join_chunks(carried or [Chunk()]).with_data(**sound.data)
    if chunk.hidden and sound.hidden:
        raise RequestError("a chunk has one set of positions, so capture the speaking stage or another, and not both")
    states = {"hidden": sound.hidden, "positions": sound.positions} if sound.hidden else {}
    opening = {"prompt_token_ids": chunk.prompt_token_ids or None, "metadata": chunk.metadata or None}
    return replace(chunk, sample_rate=sound.sample_rate, **opening, **states)  # type: ignore[arg-type]


async def _prompt_of(request: Request) -> AsyncIterator[Chunk]:
    if not isinstance(request.prompt, str) or not request.prompt.strip():
        raise RequestError("with no stage above it, this stage speaks the prompt, which must be text and not empty")
    yield Chunk(text=request.prompt, finish_reason="stop")
