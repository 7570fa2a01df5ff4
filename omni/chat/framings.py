"""How each family of models marks a reply's thought. A new one is an entry of `FRAMINGS`."""

import re
from dataclasses import dataclass

from omni.errors import LaunchError
from omni.guided.preamble import GAP


@dataclass(frozen=True)
class Framing:
    sign: str  # what only this family's chat templates hold
    start: str
    end: str
    # If these are set, a reply is several messages, each closed by `end`: the thought, the answer, and each call.
    next_message: str = ""
    answer_starts: tuple[str, ...] = ()  # the first is the usual one
    other_header: str = ""  # a pattern, for a message that is neither a thought nor a call

    def thought_field(self) -> dict[str, str]:
        """Of a response template. Where marks can be plain text, only those that open the reply count."""
        start, end = re.escape(self.start.strip("\n")), re.escape(self.end)
        if self.next_message:
            return {"open_pattern": start, "close_pattern": end}
        return {"open_pattern": rf"\A{GAP}{start}\n?", "close_pattern": rf"\n?{end}{GAP}"}

    def may_begin(self, text: str) -> bool:
        """Whether a reply that is `text` so far may be writing the mark that opens a thought."""
        return any((gap + self.start.strip("\n") + "\n").startswith(text) for gap in ("", "\n", "\n\n"))

    def headers(self) -> list[str]:
        """Patterns for what stands between messages."""
        marks = (self.end, self.next_message, *self.answer_starts) if self.next_message else ()
        return list(filter(None, [*map(re.escape, marks), self.other_header]))

    @property
    def marks(self) -> tuple[str, ...]:
        return self.start, self.end, self.next_message, *self.answer_starts, self.other_header.replace("\\", "")


_THINK = Framing("think>", "<think>", "</think>")
FRAMINGS = {
    "harmony": Framing(
        "<|channel|>",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
        r"<\|channel\|>\w+ ?(?:<\|constrain\|>\w*)?<\|message\|>",
    ),
    "muse": Framing(
        "to=self",
        " to=self<|message|>",
        "<|eom|>",
        "<|start|>assistant",
        (" to=user<|message|>", " to=commentary<|message|>", "<|message|>"),
    ),
    "inkling": Framing(
        "<|content_thinking|>", "<|content_thinking|>", "<|end_message|>", "<|message_model|>", ("<|content_text|>",)
    ),
    "gemma4": Framing("<|channel>", "<|channel>thought\n", "<channel|>"),
    "mistral": Framing("[THINK]", "[THINK]", "[/THINK]"),
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
}


def framing_named(name: str) -> Framing:
    if name not in FRAMINGS:
        raise LaunchError(f"--reasoning-parser {name!r} is unknown: choose from {', '.join(FRAMINGS)}")
    return FRAMINGS[name]
