"""llama.cpp's `/completion`."""

from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager, aclosing
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from omni.client.chunks import Chunk
from omni.errors import PromptTooLongError, RequestError, reraising
from omni.http.core.bodies import Fields, prompts_in
from omni.http.core.choices import Choices
from omni.http.core.errors import new_id
from omni.http.core.generation import Generation, TopCount
from omni.http.core.guides import GuideFields, guide_from
from omni.http.core.logprobs import LogprobWriter
from omni.http.core.memory import joined
from omni.http.core.replies import Json, event_stream, hidden_states, json_list
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service

router = Router()

_RANDOM_SEEDS = (-1, 2**32 - 1)


class LlamaRequest(Generation, kw_only=True):
    parts = (GuideFields,)
    switched_off = {
        **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "n_indent", "min_keep"), 0),
        **dict.fromkeys(("typical_p", "n_cmpl"), 1),
        **dict.fromkeys(("post_sampling_probs", "timings_per_token", "return_progress"), False),
        "top_n_sigma": -1,
        "repeat_last_n": -1,  # the penalty covers the whole context
        "n_keep": 0,
    }

    prompt: str | list[Any]
    n_predict: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    max_tokens: int | None = None
    n_probs: TopCount = 0
    repeat_penalty: float | None = None
    logit_bias: dict[int, float] | list[tuple[int, float | bool]] | None = None  # type: ignore[assignment]
    stream: bool = False
    return_tokens: bool = False

    @classmethod
    async def read_fields(cls, service: Service, request: Request) -> Fields:
        fields = await Body.read_fields(service, request)
        # llama.cpp's clients say none with an empty grammar, and an empty list of adapters.
        return await service.with_adapter(fields | {name: fields.get(name) or None for name in ("lora", "grammar")})

    def __post_init__(self) -> None:
        """Turns llama.cpp's spellings into the common ones."""
        if self.n_predict is not None:
            self.max_tokens = None if self.n_predict == -1 else self.n_predict
        if self.repeat_penalty is not None:
            self.repetition_penalty = self.repeat_penalty
        if self.seed in _RANDOM_SEEDS:
            self.seed = None
        if self.temperature is not None:
            self.temperature = max(self.temperature, 0)
        if isinstance(self.logit_bias, list):
            self.logit_bias = {each: float("-inf") if bias is False else bias for each, bias in self.logit_bias}


@router.route("POST", "/completion")
async def complete(service: Service, body: LlamaRequest, fields: Fields) -> Response:
    """llama.cpp's completions."""
    if body.logprob_token_ids and not body.n_probs:
        raise RequestError("logprob_token_ids adds to the tokens that n_probs lists: set n_probs too")
    options = body.options(service.info, body.max_tokens) | {
        "logprobs": body.n_probs or None,
        "guide": guide_from(fields),
    }
    choices = Choices(service, new_id("cmpl"), prompts_in(body.prompt, "prompt"), options)
    writers = [_Writer(service, body, index) for index in range(choices.count)]

    async def events() -> AsyncGenerator[dict[str, Any], None]:
        with _in_llama_words():
            async with aclosing(choices.chunks()) as chunks:
                async for index, chunk in chunks:
                    event = await writers[index].write(chunk)
                    if chunk.token_ids or chunk.text or chunk.reasoning or chunk.positions.size:
                        yield event
                    if chunk.finish_reason is not None:
                        yield await writers[index].end(chunk.finish_reason)

    if body.stream:
        return event_stream(events(), done=False)
    with _in_llama_words():
        results = [await joined(parts) for parts in await choices.collect()]
    replies = []
    for writer, result in zip(writers, results, strict=True):
        written = await writer.write(result)
        replies.append(await writer.end(result.finish_reason) | written | {"stop": True})
    return Json(await json_list(replies) if len(replies) > 1 else replies[0])


def _in_llama_words() -> AbstractContextManager[None]:
    return reraising(PromptTooLongError, PromptTooLongError, "the request exceeds the available context size")


class _Writer:
    def __init__(self, service: Service, body: LlamaRequest, index: int) -> None:
        self._service = service
        self._body = body
        self._index = index
        self._logprobs = LogprobWriter(service, listed_ids=body.logprob_token_ids)
        self._num_prompt_tokens = 0
        self._token_ids: list[int] = []
        self._weights_id: str | None = None

    async def write(self, chunk: Chunk) -> dict[str, Any]:
        self._num_prompt_tokens += chunk.num_prompt_tokens
        self._token_ids += chunk.token_ids
        self._weights_id = self._weights_id or chunk.weights_id
        body = self._body
        event = self._event(chunk.text, chunk.token_ids if body.stream or body.return_tokens else [], stop=False)
        if chunk.reasoning:
            event["reasoning_content"] = chunk.reasoning
        if body.n_probs:
            event["completion_probabilities"] = await self._logprobs.for_chat(
                chunk.token_ids, chunk.logprobs, body.n_probs, with_ids=True
            )
        return event | hidden_states(chunk)

    async def end(self, finish_reason: str | None) -> dict[str, Any]:
        word = await self._stopping_word() if finish_reason == "stop" else ""
        stop_types: dict[str | None, str] = {"length": "limit", "stop": "word" if word else "eos"}
        return self._event("", [], stop=True) | {
            "model": self._service.info.model,
            "system_fingerprint": self._weights_id,
            "stop_type": stop_types.get(finish_reason, finish_reason),
            "stopping_word": word,
            "truncated": False,
        }

    def _event(self, content: str, token_ids: list[int], *, stop: bool) -> dict[str, Any]:
        return {
            "index": self._index,
            "content": content,
            "tokens": token_ids,
            "stop": stop,
            "tokens_predicted": len(self._token_ids),
            "tokens_evaluated": self._num_prompt_tokens,
        }

    async def _stopping_word(self) -> str:
        stop = self._body.stop
        if not stop:
            return ""
        text = await self._service.client.detokenize(self._token_ids, self._body.skip_special_tokens is not False)
        found = [word for word in ([stop] if isinstance(stop, str) else stop) if word in text]
        return min(found, key=text.index, default="")
