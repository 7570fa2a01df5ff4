"""What a reply may hold before the answer that a guide shapes."""

import re

import msgspec

GAP = r"\n{0,2}"  # between a thought and its answer. It belongs to neither


class Preamble(msgspec.Struct, frozen=True):
    """A thought from `start` to `end`, and then `answer_start`.

    With no `start`, the prompt has begun the thought. With no `end`, there can be none.
    """

    start: str = ""
    end: str = ""
    next_message: str = ""  # follows `end`, in place of a gap
    answer_start: str = ""
    may_be_all: bool = False  # the guide asks for nothing, so a stop string may end the reply in its thought

    @property
    def marks(self) -> str:
        return self.start + self.end + self.next_message + self.answer_start

    def can_end(self, reply: str) -> bool:
        return self.may_be_all and bool(self.end) and reply.startswith(self.start) and self.end not in reply

    def answer_in(self, reply: str) -> str:
        if self.end and reply.startswith(self.start):
            reply = re.sub(rf"\A{re.escape(self.next_message) or GAP}", "", reply.partition(self.end)[2])
        return reply.removeprefix(self.answer_start)
