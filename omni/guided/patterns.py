"""Regular expressions and escapes, mended or refused where xgrammar would get them wrong."""

import re
from collections.abc import Iterator
from itertools import pairwise

JSON_WHITESPACE = " \n\r\t"
MAX_WHITESPACE = 32  # characters in a row: without a bound, a model can emit them for ever

_CLASS = r"\[(?:\\.|[^\]\\])+\]"
_PIECE = re.compile(rf"{_CLASS}|\\.|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_ESCAPED_IN_JSON = ('"', r"\"", r"\\", r"\n", r"\r", r"\t", "\n", "\r", "\t")
_REPEAT = re.compile(rf"({_CLASS}|\\[snrt]|\s)(?:(\?)|\*|\{{0?,(\d*)\}})")

# A hex escape; the start of a class whose first character is a caret; or any other escape, which stays whole.
_ESCAPE = re.compile(r"\\x([0-9A-Fa-f]{2})|(\[)(?=\\\^|\\(?:x|u00)5[eE])|\\.", re.DOTALL)
_CARET_GUARD = r"[\ufdd0"  # a code point that Unicode keeps for a program's own use
_KEY_RULE = re.compile(r"^(\w*addl_key\w*) ::= .*", re.MULTILINE)
_BYTE_BRANCH = re.compile(r' \| \("\\u00([89a-f][0-9a-f])" (\w+)\)')


def parse_whitespace(pattern: str) -> tuple[str, int]:
    """The characters that it allows, and how many in a row."""
    if not pattern:
        return "", 0
    if match := _REPEAT.fullmatch(pattern):
        atom, optional, count = match.groups()
        try:
            characters = "".join(each for each in JSON_WHITESPACE if re.fullmatch(atom, each))
        except re.error:
            characters = ""
        if characters:
            return characters, 1 if optional else min(int(count or MAX_WHITESPACE), MAX_WHITESPACE)
    raise ValueError(
        f"whitespace_pattern {pattern!r} can't be enforced: give an empty one, or one class of whitespace "
        r"followed by ?, * or {0,n}, such as [ \n]{0,4}"
    )


def string_pattern(pattern: str) -> str:
    """A schema's pattern, which may match anywhere in a string, as one that xgrammar matches against all of it."""
    pattern = with_safe_escapes(pattern)
    pieces = _PIECE.findall(pattern)
    for piece in pieces:
        if piece in _LOOKAROUNDS:
            raise ValueError(f"it has the lookaround {piece}")
        if re.fullmatch(r"\\[bBkpP1-9]", piece):
            raise ValueError(f"it has {piece}, which a grammar can't express")
        if piece in _ESCAPED_IN_JSON:
            raise ValueError(f"it has {piece!r}, which JSON writes with an escape")
    if not pieces:
        return ".*"
    # xgrammar lets a loop at either end of an optional group run without the group: `(ab*)?` would admit "b".
    pattern = "".join("{0,1}" if (before, piece) == (")", "?") else piece for before, piece in pairwise(["", *pieces]))
    starts, ends = pieces[0] == "^", pieces[-1] == "$"
    if starts == ends or "^" in pieces[1:] or "$" in pieces[:-1]:
        return pattern
    # "^https://" is meant as a prefix. A pattern with no anchor is mostly meant as the whole string.
    return f"({pattern[1:]}).*" if starts else f".*({pattern[:-1]})"


def with_safe_escapes(text: str) -> str:
    r"""xgrammar prints `é` as `\xe9`, but reads every hex digit after `\x`. After `\u` it reads exactly four.

    It also prints the class `[\^a]` as `[^a]`, so a guard stands before the caret until the last printing.
    """
    return _ESCAPE.sub(lambda it: rf"\u00{it[1]}" if it[1] else _CARET_GUARD if it[2] else it[0], text)


def without_caret_guards(ebnf: str) -> str:
    """A guard is in a class, or in a pattern that xgrammar has kept as a string."""
    return ebnf.replace(f"{_CARET_GUARD}^", r"[\^").replace(_CARET_GUARD.replace("\\", r"\\"), "[")


def with_keys_by_character(ebnf: str) -> str:
    """xgrammar keeps an object's other keys from repeating a named one, by a trie with a rule for each node.

    It labels the branches with bytes of UTF-8 and then reads them as characters, so `Stück` would pass for another key.
    """
    branches = {rule[1]: _BYTE_BRANCH.findall(rule[0]) for rule in _KEY_RULE.finditer(ebnf)}

    def characters(name: str, start: bytes) -> Iterator[tuple[str, str]]:
        for byte, child in branches.get(name, ()):
            spelling = start + bytes.fromhex(byte)
            if character := spelling.decode(errors="ignore"):
                yield rf"\U{ord(character):08x}", child
            else:
                yield from characters(child, spelling)

    def mended(rule: re.Match[str]) -> str:
        if not (found := list(characters(rule[1], b""))):
            return rule[0]
        text = _BYTE_BRANCH.sub("", rule[0])
        for byte, _ in branches[rule[1]]:
            text = text.replace(rf"\u00{byte}", "")
        excluded = "".join(character for character, _ in found)
        added = "".join(f' | ("{character}" {child})' for character, child in found)
        text = text.replace("] basic_string_sub", f"{excluded}] basic_string_sub", 1)
        return text.replace(") | (", f"){added} | (", 1)

    return _KEY_RULE.sub(mended, ebnf)
