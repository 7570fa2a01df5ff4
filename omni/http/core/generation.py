"""The fields that every generating route takes, and the client options that they become."""

from typing import Annotated, Any

import msgspec

from omni.errors import RequestError
from omni.http.core.routing import ModelBody
from omni.options.sampling import MAX_LOGPROBS, LogprobsMode
from omni.program.program import Program
from omni.program.steer import Steer
from omni.transport.info import Info
from scheduling.capture import Capture

TopCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)]


class Generation(ModelBody, kw_only=True):
    """Each field is the client option of the same name. The server judges the values."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logprob_token_ids: list[int] | None = None
    logprobs_mode: LogprobsMode | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    decoder_prompt: str | list[int] | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    lora: str | None = None
    topic: str | None = None
    metadata: dict[str, str] | None = None
    capture: Capture | None = None
    steer: list[Steer] | None = None
    program: Program | str | None = None
    stages: list[str] | None = None
    stage_options: dict[str, dict[str, Any]] | None = None

    def options(self, info: Info, max_tokens: int | None) -> dict[str, Any]:
        """OpenAI's defaults are temperature 1 and a reply that may fill the context. A pipeline keeps its own."""
        if info.speech is not None:
            raise RequestError(f"{info.model} writes sound, and no text: use /v1/audio/speech")
        defaults: dict[str, Any] = {"modalities": ["text"]} if info.stages else {}
        if not info.stages and "temperature" not in info.sampling_defaults:  # --generation-config comes first
            defaults["temperature"] = 1.0
        if max_tokens is None and not info.stages:
            defaults |= {"max_tokens": info.max_model_len, "fit_max_tokens": True}
        given = {name: getattr(self, name) for name in _OPTION_FIELDS} | {"max_tokens": max_tokens}
        return defaults | {name: value for name, value in given.items() if value is not None}


_OPTION_FIELDS = [name for name in Generation.__struct_fields__ if name != "model"]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding that a client discards


class OpenAiGeneration(Generation, kw_only=True):
    # Features of vLLM and SGLang that their clients and routers spell out even when off.
    switched_off = {
        "use_beam_search": False,
        "length_penalty": 1,
        "include_stop_str_in_output": False,
        "no_stop_trim": False,
        "return_hidden_states": False,
        "spaces_between_special_tokens": True,
    }

    n: Annotated[int, msgspec.Meta(ge=1)] = 1
    best_of: int | None = None
    max_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_routed_experts: bool | None = None  # by default, --enable-return-routed-experts
    routed_experts_prompt_start: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.best_of not in (None, self.n):
            raise RequestError(f"best_of {self.best_of} is not supported: leave it out, or make it equal n")

    @property
    def names_tokens_by_id(self) -> bool:
        return self.return_tokens_as_token_ids or bool(self.logprob_token_ids)
