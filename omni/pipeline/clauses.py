"""Cuts text into pieces that can each be spoken alone."""

import re

_MIN_CLAUSE_CHARS = 16  # a shorter one sounds clipped
_MAX_CLAUSE_CHARS = 240  # bounds the wait for text with no punctuation

# Only the space after a mark shows that it is no part of "3.14" or "1,000".
_BREAK = re.compile(r"""(?P<sentence>[.!?\u2026]["')\u201d\u2019*]*\s|[\n\u3002\uff01\uff1f])|[,;:] |[\uff0c\uff1b]""")
_NO_SENTENCE_END = re.compile(r"(\b(Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-Z])|^\s*\d+)\.\s$")


class Clauses:
    """The pieces and `rest`, joined, are the text. Where they break doesn't depend on how it was pushed."""

    def __init__(self) -> None:
        self.rest = ""

    def push(self, text: str) -> list[str]:
        text, start, pieces = self.rest + text, 0, []
        while length := _first_break(text[start : start + _MAX_CLAUSE_CHARS]):
            pieces.append(text[start : start + length])
            start += length
        self.rest = text[start:]
        return pieces


def _first_break(text: str) -> int:
    for mark in _BREAK.finditer(text):
        piece = text[: mark.end()]
        if not mark["sentence"]:
            if len(piece) >= _MIN_CLAUSE_CHARS:
                return mark.end()
        elif any(map(str.isalnum, piece)) and not _NO_SENTENCE_END.search(piece):
            return mark.end()
    return (text.rfind(" ") + 1 or len(text)) if len(text) == _MAX_CLAUSE_CHARS else 0


def first_passage(text: str, max_bytes: int) -> str:
    """As many whole clauses as fit, or else whole words. A byte of UTF-8 takes about as long to say in any script."""
    head = text[:max_bytes].encode()[:max_bytes].decode(errors="ignore")
    if head == text:
        return text
    return "".join(Clauses().push(head)) or head[: head.rfind(" ") + 1] or head
