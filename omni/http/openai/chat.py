"""`/v1/chat/completions`."""

from typing import Any, Literal

from starlette.responses import Response

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.core.bodies import Fields
from omni.http.core.errors import new_id
from omni.http.core.generation import OpenAiGeneration, TopCount
from omni.http.core.guides import GuideFields, guide_from
from omni.http.core.routing import Router
from omni.http.core.service import Service
from omni.http.core.turn import Turn
from omni.http.core.turn_events import Grew, Item, Opened, Reply
from omni.http.openai.chat_input import ChatFields, chat_from
from omni.http.openai.speech import ChatAudio, SpokenReply, voice_options
from omni.http.openai.writer import ChoiceWriter, respond
from omni.options.tools import FunctionTool
from scheduling.delivery.chunks import ToolCall

router = Router()


class ChatRequest(OpenAiGeneration, kw_only=True):
    parts = (ChatFields, GuideFields)
    switched_off = OpenAiGeneration.switched_off | {"echo": False}
    switched_off |= dict.fromkeys(("separate_reasoning", "stream_reasoning", "include_reasoning"), True)

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    modalities: list[str] | None = None
    audio: ChatAudio | None = None
    # Hints that the protocol lets a server pass over.
    verbosity: Literal["low", "medium", "high"] | None = None
    prompt_cache_options: dict[str, Any] | None = None

    @property
    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(f"top_logprobs is {self.top_logprobs}, which needs logprobs set to true")
        return self.top_logprobs if self.logprobs or self.logprob_token_ids else None

    @property
    def speaks(self) -> bool:
        return "audio" in (self.modalities or ())

    def audio_options(self, service: Service, messages: list[Fields]) -> Fields:
        """The client options that `modalities` and `audio` mean."""
        if any(message.get("audio") and not message.get("content") for message in messages):
            advice = "send its transcript as content"
            raise RequestError(f"spoken replies are not stored, so `audio.id` recalls none: {advice}")
        if not self.speaks:
            if self.audio is not None:
                raise RequestError('audio needs modalities ["text", "audio"]')
            return {"modalities": self.modalities or ["text"]}
        audio = self.audio or ChatAudio()
        if self.stream and audio.format not in (None, "pcm16"):
            raise RequestError(f'audio.format is {audio.format!r}, and a streamed reply can only be "pcm16"')
        return {"modalities": self.modalities, **voice_options(service, audio.voice)}


@router.route("POST", "/v1/chat/completions")
async def create_chat_completion(service: Service, body: ChatRequest, fields: Fields) -> Response:
    """OpenAI's chat. Add `capture` for hidden states, and `steer` to change them."""
    chat = chat_from(service, fields)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options = body.audio_options(service, chat.messages)
    options |= {"logprobs": body.top_count, "prompt_logprobs": body.prompt_logprobs}
    choices = Turn(chat, body, max_tokens, guide_from(fields)).choices(service, new_id("chatcmpl"), body.n, **options)
    return await respond(service, body, choices, [_Writer(service, body, chat) for _ in range(choices.count)])


class _Writer(ChoiceWriter):
    whole_object = "chat.completion"
    streamed_object = "chat.completion.chunk"
    reply_fields = ("prompt_token_ids", "prompt_logprobs", "input_transcripts")

    def __init__(self, service: Service, body: ChatRequest, chat: ChatFields) -> None:
        super().__init__(service, body)
        self._streams = body.stream
        self._top_count = body.top_count
        self._reply = Reply()
        self._chat = chat
        self._speech = SpokenReply(body.audio, stream=body.stream) if body.speaks else None
        self._opening: dict[str, Any] = {"role": "assistant", "content": ""}

    async def _content(self, chunk: Chunk, scored_ids: list[int]) -> dict[str, Any]:
        message, self._opening = self._opening, {}
        if calls := self._calls_in(chunk):
            message |= {"function_call": calls[0]["function"]} if self._chat.is_older else {"tool_calls": calls}
            if not self._streams:
                message["content"] = None
        if self._speech is not None:
            message |= {"content": None, "audio": await self._speech.write(chunk)}
        elif chunk.text:
            message["content"] = chunk.text
        if chunk.reasoning:
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning
        logprobs = None
        if self._top_count is not None:
            logprobs = {"content": await self._logprobs.for_chat(chunk.token_ids, chunk.logprobs, self._top_count)}
        return {
            "delta" if self._streams else "message": message,
            "logprobs": logprobs,
            "finish_reason": self._finish_reason(),
        }

    def _calls_in(self, chunk: Chunk) -> list[Fields]:
        """Whole, or as deltas."""
        calls: dict[Item, Fields] = {}
        for event in self._reply.push(chunk):
            match event:
                case Opened(item) if item.kind == "call":
                    calls[item] = ToolCall(item.call_id, item.name, "").for_chat()
                case Grew(item, delta) if item.kind == "call":
                    calls.setdefault(item, {"function": {"arguments": ""}})["function"]["arguments"] += delta
        index = self._reply.calls.index
        return [{"index": index(item), **call} if self._streams else call for item, call in calls.items()]

    def _finish_reason(self) -> str | None:
        """As at OpenAI, it tells of calls only if the model chose what to call."""
        reason = self._reply.finish_reason
        if reason != "stop" or not self._reply.calls or isinstance(self._chat.tool_choice, FunctionTool):
            return reason
        return "function_call" if self._chat.is_older else "tool_calls"
