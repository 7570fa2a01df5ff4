"""A session's settings, under OpenAI's names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from omni.errors import RequestError, reraising
from omni.http.core.generation import Generation
from omni.http.core.service import Service, stages_with
from omni.http.core.turn import Chat, Turn
from omni.http.openai.speech import VoiceId, voice_options
from omni.media.voice_activity import TurnRules
from omni.options import tools
from omni.tokenizer.chat_template import ReasoningEffort
from omni.transport.info import Info

_MERGED = ("audio", "input", "output")  # an update replaces any other object whole
_SILENCE_MS = {"high": 300, "medium": 500, "auto": 500, "low": 1500}  # by eagerness


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class AudioFormat(Strict, kw_only=True):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[24000] | None = None

    def __post_init__(self) -> None:
        if self.rate and self.type != "audio/pcm":
            raise ValueError(f"{self.type} is always at 8000 Hz: leave `rate` out")

    @property
    def name(self) -> str:
        return self.type.removeprefix("audio/")


class ServerVad(TurnRules, tag="server_vad", kw_only=True):
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: None = None


class SemanticVad(Strict, tag="semantic_vad", kw_only=True):
    """The default of many clients. Turns are still ended by silence, and the session says so."""

    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool | None = None
    interrupt_response: bool | None = None

    @property
    def rules(self) -> ServerVad:
        return ServerVad(
            silence_duration_ms=_SILENCE_MS[self.eagerness or "auto"],
            create_response=self.create_response is not False,
            interrupt_response=self.interrupt_response is not False,
        )


class Transcription(Strict, kw_only=True):
    model: str | None = None  # the pipeline has one, whatever it is called
    language: str | None = None
    prompt: str | None = None


class AudioInput(Strict, kw_only=True):
    format: AudioFormat = msgspec.field(default_factory=AudioFormat)
    noise_reduction: None = None
    transcription: Transcription | None = None
    turn_detection: ServerVad | SemanticVad | None = None

    @property
    def rules(self) -> ServerVad | None:
        return self.turn_detection.rules if isinstance(self.turn_detection, SemanticVad) else self.turn_detection


class AudioOutput(Strict, kw_only=True):
    format: AudioFormat = msgspec.field(default_factory=AudioFormat)
    voice: str | VoiceId | None = None
    speed: Annotated[float, msgspec.Meta(ge=0.25, le=4)] = 1.0


class Audio(Strict, kw_only=True):
    input: AudioInput = msgspec.field(default_factory=AudioInput)
    output: AudioOutput = msgspec.field(default_factory=AudioOutput)


class Function(Strict, kw_only=True):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def for_chat(self) -> tools.Tool:
        return tools.FunctionTool(tools.Function(self.name, self.description, self.parameters))


class Reasoning(Strict, kw_only=True):
    effort: ReasoningEffort | None = None


class RetentionRatio(Strict, kw_only=True):
    type: Literal["retention_ratio"]
    retention_ratio: Annotated[float, msgspec.Meta(ge=0, le=1)]


class SessionFields(Generation, kw_only=True):
    """A session also takes the chat route's own fields, such as `capture`."""

    switched_off = {"include": []}

    type: Literal["realtime"] = "realtime"
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = []
    audio: Audio = msgspec.field(default_factory=Audio)
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | Literal["inf"] = "inf"
    tools: list[Function] = []
    tool_choice: Literal["auto", "none", "required"] | Function = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    # A client may send back what it was told, and tracing is a hint.
    id: str = ""
    object: str = ""
    tracing: Any = None


class Settings:
    """Never changed, so that a response keeps those that it began with."""

    def __init__(self, info: Info, given: Mapping[str, Any]) -> None:
        self.given = given
        self.fields = fields = SessionFields.parse(given)
        self.speaks = "audio" in fields.output_modalities
        self._info = info
        if not fields.output_modalities:
            raise RequestError('output_modalities must be ["audio"] or ["text"]')
        if self.speaks and not stages_with("speak", info):
            raise RequestError('output_modalities has "audio", and no stage speaks: serve configs/voice.yaml')
        if fields.stages is not None:
            raise RequestError("a session chooses its own `stages`: leave it out")
        if fields.logprob_token_ids:
            raise RequestError("logprob_token_ids is not supported: no event carries log-probabilities")
        if fields.capture is not None:
            with reraising(ValueError, RequestError):
                info.with_program(fields.program).sites_of(fields.capture)

    @classmethod
    def initial(cls, info: Info, **given: Any) -> "Settings":
        pcm = {"type": "audio/pcm", "rate": 24000}
        ears = stages_with("transcribe", info)
        heard = {"transcription": {"model": ears[0]} if ears else None, "turn_detection": {"type": "server_vad"}}
        usual = SessionFields()
        defaults = {name: getattr(usual, name) for name in ("type", "instructions", "max_output_tokens", "tool_choice")}
        defaults |= {
            "object": "realtime.session",
            "model": info.model,
            "output_modalities": ["audio" if stages_with("speak", info) else "text"],
            "tools": [],
            "audio": {"input": {"format": pcm, **heard}, "output": {"format": pcm, "voice": "alloy", "speed": 1.0}},
        }
        return cls(info, defaults | given)

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        if changes.get("model") and (adapter := self.fields.lora) and adapter == self.given.get("model"):
            changes = {"lora": None, **changes}  # the old `model` named it
        return Settings(self._info, _merged(self.given, changes)) if changes else self

    def described(self) -> dict[str, Any]:
        rules = msgspec.to_builtins(self.fields.audio.input.rules)
        return _merged(self.given, {"type": "realtime", "audio": {"input": {"turn_detection": rules}}})

    @property
    def retention_ratio(self) -> float | None:
        """The share of a conversation to keep once it outgrows the context."""
        truncation = self.fields.truncation
        if isinstance(truncation, RetentionRatio):
            return truncation.retention_ratio
        return None if truncation == "disabled" else 0.5

    def turn(self, messages: list[dict[str, Any]]) -> Turn:
        fields = self.fields
        chat = Chat(
            [{"role": "system", "content": fields.instructions}, *messages] if fields.instructions else messages,
            [tool.for_chat() for tool in fields.tools],
            fields.tool_choice.for_chat() if isinstance(fields.tool_choice, Function) else fields.tool_choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            reasoning_effort=fields.reasoning.effort,
            chat_template_kwargs=fields.chat_template_kwargs,
        )
        return Turn(chat, fields, None if fields.max_output_tokens == "inf" else fields.max_output_tokens)

    def stage_options(self, service: Service, *, speaks: bool) -> dict[str, Any]:
        """The client options that choose a turn's stages, and set them."""
        output, voices = self.fields.audio.output, stages_with("speak", self._info)
        others = voices + stages_with("transcribe", self._info)
        own = {name: each for name, each in (self.fields.stage_options or {}).items() if name not in others}
        if not speaks:
            return {"stage_options": own or None}
        speed = {} if output.speed == 1 else {"speed": output.speed}
        own |= {stage: self._for_stage(stage) | (speed if stage == voices[-1] else {}) for stage in voices}
        return {"modalities": ["text", "audio"], **voice_options(service, output.voice), "stage_options": own}

    def transcription_options(self) -> dict[str, Any]:
        stage, asked = stages_with("transcribe", self._info)[0], self.fields.audio.input.transcription
        own = {name: value for name in ("language", "prompt") if (value := getattr(asked, name, None))}
        return {"stages": [stage], "stage_options": {stage: self._for_stage(stage) | own}}

    def _for_stage(self, stage: str) -> dict[str, Any]:
        return (self.fields.stage_options or {}).get(stage, {})


def _merged(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(old)
    for name, value in changes.items():
        is_merged = name in _MERGED and isinstance(value, dict) and isinstance(old.get(name), dict)
        merged[name] = _merged(old[name], value) if is_merged else value
    return merged
