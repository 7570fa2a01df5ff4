"""Every route, with the structs that it reads its body into. A test holds this list to what the routes do."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from omni.http.audio import SpeechRequest, TranscriptionRequest
from omni.http.chat import ChatRequest
from omni.http.completions import CompletionRequest
from omni.http.embeddings import EmbeddingRequest
from omni.http.guides import guide_types
from omni.http.lens import AttentionBody, LensBody
from omni.http.llama import LlamaRequest
from omni.http.responses.request import ResponsesRequest
from omni.http.shapes import Input, Messages
from omni.http.tokens import DetokenizeRequest, TokenizeChat, TokenizeContent, TokenizeText
from omni.http.tools import TOOL_STRUCTS

# The struct that `parse` is given, then those that describe a field more exactly or that are read elsewhere.
Form = Sequence[type[msgspec.Struct]]


@dataclass(frozen=True)
class Route:
    summary: str
    forms: Sequence[Form] = ()  # the body is one of these
    is_upload: bool = False
    is_socket: bool = False


class _Model(msgspec.Struct):
    model: str | None = None


_GUIDES = msgspec.defstruct("Guides", [(name, kind | None, None) for name, kind in guide_types().items()])

ROUTES = {
    "POST /v1/chat/completions": Route(
        "OpenAI's chat. Add `capture` for hidden states, and `steer` to change them.",
        [(ChatRequest, Messages, _Model, *TOOL_STRUCTS, _GUIDES)],
    ),
    "POST /v1/completions": Route(
        "OpenAI's completions, with `capture` and `steer`. If `max_tokens` is left out, it is 16.",
        [(CompletionRequest, _Model, _GUIDES)],
    ),
    "POST /v1/responses": Route(
        "OpenAI's Responses API, with `capture` and `steer`.", [(ResponsesRequest, Input, _Model)]
    ),
    "GET /v1/responses/{response_id}": Route("A stored response."),
    "DELETE /v1/responses/{response_id}": Route("Forgets a stored response."),
    "POST /v1/embeddings": Route("A vector for each input, from any layer.", [(EmbeddingRequest, _Model)]),
    "POST /v1/audio/transcriptions": Route(
        "Speech to text. Needs a pipeline that transcribes.", [(TranscriptionRequest,)], is_upload=True
    ),
    "POST /v1/audio/speech": Route("Text to speech. Needs a pipeline that speaks.", [(SpeechRequest,)]),
    "GET /v1/realtime": Route("A WebSocket that speaks OpenAI's Realtime protocol.", is_socket=True),
    "GET /v1/models": Route("The model and its adapters, with their layers and sites."),
    "GET /v1/models/{name}": Route("One model or adapter."),
    "POST /completion": Route("llama.cpp's completions.", [(LlamaRequest, _Model, _GUIDES)]),
    "POST /tokenize": Route(
        "The token ids of a `prompt`, of `messages`, or of llama.cpp's `content`.",
        [(TokenizeText,), (TokenizeChat, Messages, *TOOL_STRUCTS), (TokenizeContent,)],
    ),
    "POST /detokenize": Route("The text of token ids.", [(DetokenizeRequest,)]),
    "POST /lens/stream": Route("What each layer predicts at each token, as server-sent events.", [(LensBody,)]),
    "POST /lens/attention": Route("The attention weights of one head, or the mean of a block's.", [(AttentionBody,)]),
    "GET /health": Route("Answers 200 while the model's server does."),
    "GET /metrics": Route("Metrics, in Prometheus's format."),
    "GET /": Route("A page that leads to the other pages."),
    "GET /lens": Route("A page that shows what each layer would predict."),
    "GET /talk": Route("A page for talking to a voice pipeline."),
    "GET /docs": Route("The routes, as a page."),
    "GET /openapi.json": Route("The routes, as OpenAPI 3.1."),
}
