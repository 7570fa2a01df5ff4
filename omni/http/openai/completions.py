"""`/v1/completions`."""

from typing import Any

import numpy as np
from starlette.responses import Response

from omni.client.base import Prompt
from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.core.bodies import Fields, prompts_in
from omni.http.core.choices import Choices
from omni.http.core.errors import new_id
from omni.http.core.generation import OpenAiGeneration, TopCount
from omni.http.core.guides import GuideFields, guide_from
from omni.http.core.routing import Router
from omni.http.core.service import Service
from omni.http.openai.writer import ChoiceWriter, respond

router = Router()


class CompletionRequest(OpenAiGeneration, kw_only=True):
    parts = (GuideFields,)
    switched_off = OpenAiGeneration.switched_off | {"suffix": ""}

    prompt: str | list[Any] = ""
    max_tokens: int | None = 16
    prompt_embeds: np.ndarray | None = None
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def top_count(self) -> int | None:
        return 0 if self.logprobs is None and self.logprob_token_ids else self.logprobs

    def prompts(self) -> list[Prompt]:
        if self.prompt_embeds is None:
            return list(prompts_in(self.prompt, "prompt"))
        if self.prompt or self.echo:
            raise RequestError("prompt_embeds stands in place of a prompt, so it goes with neither prompt nor echo")
        return [None]


@router.route("POST", "/v1/completions")
async def create_completion(service: Service, body: CompletionRequest, fields: Fields) -> Response:
    """OpenAI's completions, with `capture` and `steer`."""
    if body.echo and service.info.encoder is not None:
        raise RequestError("echo would join an encoder-decoder's halves: use decoder_prompt with prompt_logprobs")
    max_tokens = fields.get("max_tokens", body.max_tokens)  # here null is no limit, and not the default
    wanted = (body.prompt_logprobs, body.top_count if body.echo else None)
    options = body.options(service.info, max_tokens) | {
        "logprobs": body.top_count,
        "prompt_logprobs": max((count for count in wanted if count is not None), default=None),
        "prompt_embeds": body.prompt_embeds,
        "guide": guide_from(fields),
    }
    choices = Choices(service, new_id("cmpl"), body.prompts(), options, body.n)
    writers = [_Writer(service, body, choices.prompt_of(index)) for index in range(choices.count)]
    return await respond(service, body, choices, writers)


class _Writer(ChoiceWriter):
    whole_object = streamed_object = "text_completion"
    _body: CompletionRequest

    def __init__(self, service: Service, body: CompletionRequest, prompt: Prompt) -> None:
        super().__init__(service, body)
        self._client = service.client
        self._prompt = prompt

    async def _content(self, chunk: Chunk, scored_ids: list[int]) -> dict[str, Any]:
        body = self._body
        choice: dict[str, Any] = {"text": chunk.text, "logprobs": None, "finish_reason": chunk.finish_reason}
        if body.echo and chunk.prompt_token_ids:
            choice["text"] = await self._prompt_text(chunk.prompt_token_ids) + chunk.text
        if chunk.reasoning:
            choice["reasoning"] = choice["reasoning_content"] = chunk.reasoning
        if body.top_count is not None:
            echoed_ids, echoed = (scored_ids, chunk.prompt_logprobs) if body.echo else ([], [])
            token_ids, entries = echoed_ids + chunk.token_ids, [*echoed, *chunk.logprobs]
            choice["logprobs"] = await self._logprobs.for_completion(token_ids, entries, body.top_count)
        return choice

    async def _prompt_text(self, token_ids: list[int]) -> str:
        if isinstance(self._prompt, str) and self._body.truncate_prompt_tokens is None:
            return self._prompt
        return await self._client.detokenize(token_ids)
