"""A request for a chat's next reply. Each dialect translates its own requests to this."""

from typing import Any

import msgspec

from omni.errors import RequestError
from omni.http.core.bodies import Fields
from omni.http.core.choices import Choices
from omni.http.core.generation import Generation
from omni.http.core.service import Service
from omni.options.guide import Guide
from omni.options.tools import Tool, ToolChoice
from omni.tokenizer.chat_limits import ChatLimits
from omni.tokenizer.chat_template import SWITCHES, ReasoningEffort


class Chat(msgspec.Struct):
    """All that decides the prompt."""

    messages: list[dict[str, Any]]
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    media_options: dict[str, Any] = {}

    def check_size(self, service: Service, n: int = 1) -> None:
        limits = ChatLimits.for_model(service.info.max_model_len, service.config.max_prompt_chars)
        limits.check(self.messages, self.chat_template_kwargs, msgspec.to_builtins(self.tools), n=n)

    def options(self, service: Service) -> Fields:
        """The client options. As at OpenAI, a new reply follows any last message."""
        if not self.messages:
            raise RequestError("messages is empty: it needs at least one message")
        starts_reply = self.add_generation_prompt is not False and not self.continue_final_message
        options: Fields = {
            "continue_final_message": self.continue_final_message,
            "chat_template_kwargs": self._effort_variables() | self.chat_template_kwargs,
            "media_options": self.media_options,
            "tool_call_parser": service.config.tool_call_parser,
        }
        options = {name: value for name, value in options.items() if value}  # so that a pipeline's own hold
        if self.tools or self.tool_choice not in ("auto", "none"):
            options |= {name: getattr(self, name) for name in ("tools", "tool_choice", "parallel_tool_calls")}
        return options | {"add_generation_prompt": self.add_generation_prompt or starts_reply}

    def _effort_variables(self) -> Fields:
        """Some templates take a level, and others only a switch."""
        if (effort := self.reasoning_effort) is None:
            return {}
        switches = SWITCHES if self.chat_template_kwargs.keys().isdisjoint(SWITCHES) else ()
        return {"reasoning_effort": effort, **dict.fromkeys(switches, effort != "none")}


class Turn(msgspec.Struct):
    chat: Chat
    generation: Generation
    max_tokens: int | None = None
    guide: Guide | None = None

    def options(self, service: Service) -> Fields:
        own = self.generation.options(service.info, self.max_tokens)
        return own | self.chat.options(service) | {"guide": self.guide}

    def choices(self, service: Service, reply_id: str, n: int = 1, **options: Any) -> Choices:
        self.chat.check_size(service, n)
        return Choices(service, reply_id, [self.chat.messages], self.options(service) | options, n)
