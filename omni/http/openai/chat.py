"""`/v1/chat/completions`."""

from functools import partial
from typing import Any, Literal

from starlette.responses import Response

from omni.client.chunks import Chunk
from omni.errors import RequestError
from omni.http.core.bodies import Fields
from omni.http.core.chats import CHAT_STRUCTS, prepare_chat
from omni.http.core.choices import Choices
from omni.http.core.errors import new_id
from omni.http.core.generation import OpenAiGeneration, TopCount
from omni.http.core.guides import GuideFields, guide_from
from omni.http.core.routing import Router
from omni.http.core.service import Service, stages_with
from omni.http.core.tools import ToolChat
from omni.http.openai.speech import ChatAudio, SpokenReply, as_one_reply, speaker_of
from omni.http.openai.writer import ChoiceWriter, respond

router = Router()


class ChatRequest(OpenAiGeneration, kw_only=True):
    parts = (*CHAT_STRUCTS, GuideFields)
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

    def audio_options(self, messages: list[Fields]) -> Fields:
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
        return {"modalities": self.modalities, "speaker": speaker_of(audio.voice)}


@router.route("POST", "/v1/chat/completions")
async def create_chat_completion(service: Service, body: ChatRequest, fields: Fields) -> Response:
    """OpenAI's chat. Add `capture` for hidden states, and `steer` to change them."""
    chat, choices = await open_chat(service, body, fields, new_id("chatcmpl"))
    writers = [_Writer(service, body, chat) for _ in range(choices.count)]
    return await respond(service, body, choices, writers)


async def open_chat(service: Service, body: ChatRequest, fields: Fields, reply_id: str) -> tuple[ToolChat, Choices]:
    chat, template_options = await prepare_chat(service, fields, guide_from(fields))
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options = (
        body.options(service.info, max_tokens)
        | template_options
        | body.audio_options(chat.messages)
        | {"logprobs": body.top_count, "prompt_logprobs": body.prompt_logprobs, "guide": chat.guide}
    )
    through = None
    if chat.names and body.speaks:
        options, speech = _text_and_speech(options, stages_with("speak", service.info))
        through = partial(as_one_reply, service, chat, speech)
    return chat, Choices(service, reply_id, [chat.messages], options, body.n, through)


def _text_and_speech(options: dict[str, Any], voices: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A spoken reply's options, as those of a request that only writes it and of one that only speaks it."""
    if not voices:
        raise RequestError('modalities has "audio", and no stage speaks: serve configs/voice.yaml')
    if "stages" in options:
        raise RequestError("a spoken reply with tools chooses its own `stages`: leave it out")
    by_stage = options.get("stage_options", {})
    written = {stage: each for stage, each in by_stage.items() if stage not in voices}
    spoken = {stage: each for stage, each in by_stage.items() if stage in voices}
    speech = {"modalities": options["modalities"], "speaker": options["speaker"], "stage_options": spoken}
    return options | {"modalities": ["text"], "speaker": None, "stage_options": written}, speech


class _Writer(ChoiceWriter):
    whole_object = "chat.completion"
    streamed_object = "chat.completion.chunk"
    reply_fields = ("prompt_token_ids", "prompt_logprobs", "input_transcripts")

    def __init__(self, service: Service, body: ChatRequest, chat: ToolChat) -> None:
        super().__init__(service, body)
        self._streams = body.stream
        self._top_count = body.top_count
        self._calls = chat.reader()
        self._chat = chat
        self._speech = SpokenReply(body.audio, stream=body.stream) if body.speaks else None
        self._opening: dict[str, Any] = {"role": "assistant", "content": ""}

    async def _content(self, chunk: Chunk, scored_ids: list[int]) -> dict[str, Any]:
        message, self._opening = self._opening, {}
        content, call_deltas = self._calls.push(chunk.text, last=chunk.finish_reason is not None)
        if call_deltas:
            calls = call_deltas if self._streams else self._calls.calls
            message |= {"function_call": calls[0]["function"]} if self._chat.uses_functions else {"tool_calls": calls}
            if not self._streams:
                message["content"] = None
        if self._speech is not None:
            message |= {"content": None, "audio": await self._speech.write(chunk, content)}
        elif content:
            message["content"] = content
        if chunk.reasoning:
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning
        logprobs = None
        if self._top_count is not None:
            logprobs = {"content": await self._logprobs.for_chat(chunk.token_ids, chunk.logprobs, self._top_count)}
        return {
            "delta" if self._streams else "message": message,
            "logprobs": logprobs,
            "finish_reason": self._chat.finish_reason(chunk.finish_reason, bool(self._calls.calls)),
        }
