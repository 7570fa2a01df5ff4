"""`/inference/v1/generate`: token ids in, and token ids out."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.core.bodies import Fields
from omni.http.core.choices import Choices
from omni.http.core.errors import HttpError, new_id
from omni.http.core.generation import OpenAiGeneration, TopCount
from omni.http.core.guides import GuideFields, guide_from
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service
from omni.http.openai.writer import ChoiceWriter, respond
from omni.options.sampling import MAX_LOGPROBS

router = Router()

_MAX_MASKED_TOP_K = MAX_LOGPROBS // 2
_UNSET = ("disable_additional_properties", "_backend", "_backend_was_auto")


class GenerateRequest(OpenAiGeneration, kw_only=True):
    """Any field may be given inside `sampling_params`, where vLLM has those that choose tokens."""

    parts = (GuideFields,)
    switched_off = OpenAiGeneration.switched_off | {"return_prompt_features": False}

    token_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    sampling_params: dict[str, Any] = {}
    request_id: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    output_mode: Literal["tokens", "text"] = "tokens"
    logprobs: TopCount | None = None
    # How vLLM's own parts pass a reply on.
    output_kind: int | None = None
    detokenize: bool | None = None
    skip_clone: bool | None = None
    flat_logprobs: bool | None = None
    output_text_buffer_length: int | None = None
    skip_reading_prefix_cache: bool | None = None  # it sets this for prompt_logprobs, which are always computed here

    @classmethod
    async def read_fields(cls, service: Service, request: Request) -> Fields:
        return await service.with_adapter(_flattened(await Body.read_fields(service, request)))

    @property
    def top_count(self) -> int | None:
        return 0 if self.logprobs is None and self.logprob_token_ids else self.logprobs

    @property
    def num_listed(self) -> int:
        """Of logprobs, for a sampling mask: with room for the tokens that tie with the last."""
        return min(MAX_LOGPROBS, max(2 * (self.top_k or 0) + 32, self.logprobs or 0))


def _flattened(fields: Mapping[str, Any]) -> Fields:
    inner = given if isinstance(given := fields.get("sampling_params"), dict) else {}
    inner = {name: value for name, value in inner.items() if value is not None}
    if isinstance(outputs := inner.get("structured_outputs"), dict):  # vLLM writes its own fields too, while unset
        inner["structured_outputs"] = {name: value for name, value in outputs.items() if value or name not in _UNSET}
    if twice := [name for name in inner if fields.get(name) is not None]:
        raise RequestError(f"{twice[0]!r:.100} is given both in sampling_params and beside it: give it once")
    return {**fields, **inner}


@router.route("POST", "/inference/v1/generate")
async def generate(service: Service, body: GenerateRequest, fields: Fields) -> Response:
    """vLLM's route for rollouts, with `capture` and `steer`."""
    options = body.options(service.info, body.max_tokens) | {
        "logprobs": body.top_count,
        "prompt_logprobs": body.prompt_logprobs,
        "guide": guide_from(fields),
    }
    if service.config.return_sampling_mask:  # a processed entry lists only the tokens that could be sampled
        if not 0 < (body.top_k or 0) <= _MAX_MASKED_TOP_K or body.temperature == 0 or body.logprobs_mode == "raw":
            needs = f"a top_k from 1 to {_MAX_MASKED_TOP_K}, a temperature above 0, and processed logprobs"
            raise RequestError(f"this server has --return-sampling-mask, which needs {needs}")
        options |= {"logprobs": body.num_listed, "logprobs_mode": "processed"}
    choices = Choices(service, new_id("gen"), [body.token_ids], options, body.n)
    head = {"request_id": body.request_id or choices.reply_id, "output_mode": body.output_mode}
    return await respond(service, body, choices, [_Writer(service, body) for _ in range(body.n)], head)


class _Writer(ChoiceWriter):
    whole_object = streamed_object = "generation"
    reply_fields = ("prompt_token_ids", "prompt_logprobs")
    _body: GenerateRequest

    def __init__(self, service: Service, body: GenerateRequest) -> None:
        super().__init__(service, body)
        self._returns_mask = service.config.return_sampling_mask
        self._weights_id: str | None = None
        self._num_tokens = 0

    async def _content(self, chunk: Chunk, scored_ids: list[int]) -> dict[str, Any]:
        body, token_ids = self._body, chunk.token_ids
        choice: dict[str, Any] = {"token_ids": token_ids, "logprobs": None, "finish_reason": chunk.finish_reason}
        if body.output_mode == "text":
            choice["text"] = chunk.text
        if body.top_count is not None:
            write = self._logprobs.for_chat if body.output_mode == "text" else self._logprobs.for_tokens
            choice["logprobs"] = {"content": await write(token_ids, chunk.logprobs, body.top_count)}
        if self._returns_mask:
            choice["sampling_mask"] = [_possible_ids(entry, body.num_listed) for entry in chunk.logprobs]
        self._weights_id, self._num_tokens = self._weights_id or chunk.weights_id, self._num_tokens + len(token_ids)
        if chunk.finish_reason is not None and self._weights_id is not None:
            choice["weight_versions"] = [{"version": self._weights_id, "start": 0, "end": self._num_tokens}]
        return choice


def _possible_ids(entry: Mapping[int, float], num_listed: int) -> list[int]:
    possible = sorted(token_id for token_id, logprob in entry.items() if logprob > float("-inf"))
    if len(possible) >= num_listed:
        raise HttpError(503, f"so many tokens tie at top_k that a sampling mask would pass {num_listed} of them")
    return possible
