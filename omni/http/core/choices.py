"""The ZMQ requests behind one HTTP request: `n` for each prompt."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any

from omni.client.base import Prompt
from omni.client.chunks import Chunk
from omni.config import MB
from omni.errors import RequestError, UnavailableError, reraising
from omni.http.core.errors import current_request
from omni.http.core.memory import HeldChunks, least_bytes, num_at_once, num_bytes
from omni.http.core.pacing import Merged, pause
from omni.http.core.service import Service
from omni.transport.caller import current_caller
from omni.transport.messages import CHAT_OPTIONS

_MAX_CHOICES = 2048
_MAX_HELD_BYTES = 1 << 30
# The options that decide how many tokens a prompt has.
_PROMPT_OPTIONS = (
    *CHAT_OPTIONS,
    *("add_special_tokens", "prompt_embeds", "truncate_prompt_tokens", "max_tokens", "fit_max_tokens", "cache_salt"),
)


class Choices:
    """Nothing is submitted until it is read, and whatever is unfinished when the reader leaves is aborted."""

    def __init__(
        self, service: Service, reply_id: str, prompts: Sequence[Prompt], options: Mapping[str, Any], n: int = 1
    ) -> None:
        self.count = len(prompts) * n
        if self.count > _MAX_CHOICES:
            raise RequestError(f"{len(prompts)} prompts with n {n} make {self.count} choices: at most {_MAX_CHOICES}")
        self.num_prompt_tokens = self.num_generated_tokens = 0
        self.weights_id: str | None = None  # known with the first chunk
        self.options = dict(options)
        self.scores_prompt_once = False  # if so, only a prompt's first choice gets `prompt_logprobs`
        self._service = service
        self._prompts = prompts
        self._n = n
        self._most_at_once = min(self.count, current_caller.get().max_running or self.count)
        self._prompt_token_ids: dict[int, list[int]] = {}
        self.reply_id = current_request.get().request_id = reply_id

    def prompt_of(self, index: int) -> Prompt:
        return self._prompts[index // self._n]

    def usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_generated_tokens,
            "total_tokens": self.num_prompt_tokens + self.num_generated_tokens,
        }

    async def chunks(self) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Each choice's index and its next chunk. The first waits for every choice to start, or be refused."""
        metrics = self._service.metrics
        asks = (self.options, *self.options.get("stage_options", {}).values())
        captures = any(each.get("capture") is not None for each in asks)
        num_unfinished, unfinished_as = self.count, "abort"
        source = self._run([0]) if self.count == 1 else self._run_together()
        try:
            async with aclosing(source), aclosing(_once_started(source, self._most_at_once)) as arrivals:
                async for index, chunk in arrivals:
                    self.weights_id = same_weights(self.weights_id, chunk)
                    if chunk.prompt_token_ids and index % self._n == 0:
                        self.num_prompt_tokens += chunk.num_prompt_tokens
                    self.num_generated_tokens += len(chunk.token_ids)
                    if not captures:  # then a pipeline captured any states for its own stages
                        chunk.hidden, chunk.gradients = {}, {}
                    if chunk.finish_reason is not None:
                        num_unfinished -= 1
                        metrics.finished_choices.labels(chunk.finish_reason).inc()
                    yield index, chunk
                    await pause()
        except Exception:
            unfinished_as = "error"
            raise
        finally:
            if num_unfinished:
                metrics.finished_choices.labels(unfinished_as).inc(num_unfinished)

    async def collect(self) -> list[list[Chunk]]:
        """Each choice's whole reply, in parts."""
        await self._check_least_size()
        collected = [HeldChunks() for _ in range(self.count)]
        held = 0
        async with aclosing(self.chunks()) as chunks:
            async for index, chunk in chunks:
                collected[index].append(chunk)
                held += num_bytes(chunk)
                _check_size(held)
        return [each.parts for each in collected]

    async def _check_least_size(self) -> None:
        info, options = self._service.info, self.options
        if info.stages:  # they may change the prompt and the options, so only the reply itself tells its size
            return
        later_options = options | {"prompt_logprobs": None} if self.scores_prompt_once else options

        def least(length: int) -> int:
            return least_bytes(info, options, length) + (self._n - 1) * least_bytes(info, later_options, length)

        with reraising(ValueError, RequestError):
            if "program" in options and "capture" in options:
                info = (await self._service.client.info()).seen_by(current_caller.get())
                info = await asyncio.to_thread(info.with_program, options["program"])
            # Most replies are too small to be worth tokenizing for, however long their prompts.
            if len(self._prompts) * (least(1) + least(info.max_model_len)) <= _MAX_HELD_BYTES:
                return
        prompt_options = {name: options[name] for name in _PROMPT_OPTIONS if name in options}
        total = 0
        for prompt in self._prompts:
            length = len(await self._service.client.tokenize(prompt, **prompt_options))
            total += least(length) if length <= info.max_model_len else 0  # the server refuses a longer one itself
            _check_size(total)

    async def _run_together(self) -> AsyncGenerator[tuple[int, Chunk], None]:
        """A large request's choices run a few at a time."""
        unopened = iter(range(self.count))
        at_once = await num_at_once(self._prompts, self.options, self._service.info.max_model_len)
        with closing(Merged[tuple[int, Chunk]](self.count)) as arrivals:
            for _ in range(min(at_once, self._most_at_once)):
                arrivals.start(self._run(unopened))
                await asyncio.sleep(0)  # one is submitted in each pass of the event loop
            async for arrival in arrivals:
                yield arrival

    async def _run(self, indices: Iterable[int]) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Runs these choices, one after another."""
        for index in indices:
            options = dict(self.options)
            if options.get("seed") is not None:
                options["seed"] += index % self._n
            if self.scores_prompt_once and index % self._n:
                options["prompt_logprobs"] = None
            options["request_id"] = self.reply_id if self.count == 1 else f"{self.reply_id}-{index}"
            with closing(self._service.client.stream(self.prompt_of(index), **options)) as stream:
                async for chunk in stream:
                    yield index, self._sharing_prompt(index, chunk)

    def _sharing_prompt(self, index: int, chunk: Chunk) -> Chunk:
        """A prompt's `n` choices keep one list of its tokens between them."""
        if chunk.prompt_token_ids:
            first = self._prompt_token_ids.setdefault(index // self._n, chunk.prompt_token_ids)
            if first == chunk.prompt_token_ids:  # a stage may rewrite each choice's prompt differently
                chunk.prompt_token_ids = first
        return chunk


def same_weights(weights_id: str | None, chunk: Chunk) -> str | None:
    """The weights of a reply so far, once `chunk` is part of it. A reply never mixes two."""
    if weights_id and chunk.weights_id not in (None, weights_id):
        raise UnavailableError("the weights were updated while this reply's requests were starting: send it again")
    return weights_id or chunk.weights_id


def _check_size(num_bytes: int) -> None:
    if num_bytes > _MAX_HELD_BYTES:
        raise RequestError(
            f"the captured states and log-probabilities pass {_MAX_HELD_BYTES // MB} MB, "
            "the most in one reply: set stream to true"
        )


async def _once_started(
    arrivals: AsyncIterator[tuple[int, Chunk]], count: int
) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Reads on while it waits: the server may have no room for one choice until another has been read."""
    unstarted, held_bytes = set(range(count)), 0
    held: deque[tuple[int, Chunk]] = deque()
    async for index, chunk in arrivals:
        held.append((index, chunk))
        unstarted.discard(index)
        held_bytes += num_bytes(chunk)
        if not unstarted or held_bytes > _MAX_HELD_BYTES:
            break
    while held:
        yield held.popleft()
    async for arrival in arrivals:
        yield arrival
