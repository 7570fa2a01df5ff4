"""A guide to one EBNF grammar for the whole output, and that grammar to token masks."""

import json
import re
from functools import cached_property

import msgspec
from xgrammar import Grammar, GrammarCompiler, TokenizerInfo

from omni.config import MB
from omni.guide import Guide
from omni.guided.patterns import parse_whitespace
from omni.guided.schema import enforceable
from omni.guided.tags import enforceable_format, format_of
from omni.guided.thoughts import MAX_GAP, Thought

_RULE_CACHE_BYTES = 64 * MB
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")
_TERMINAL = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]')  # a string or a class, in EBNF
# Two classes, as xgrammar prints them. The second, for strings of bounded length, admits what JSON forbids.
_WHITESPACE = r"[ \n\r\t]"
_LOOSE_CHARACTER = r"[^\"\\\r\n]"
_JSON_CHARACTER = r"[^\"\\\0-\x1f]"  # negated: over a positive class, a bounded repeat compiles far slower


class Job(msgspec.Struct, frozen=True):
    guide: Guide  # checked
    thought: Thought | None = None


class Built(msgspec.Struct, frozen=True):
    ebnf: str
    serialized: str  # an `xgrammar.CompiledGrammar`


class Compiler:
    def __init__(self, tokens: TokenizerInfo) -> None:
        self._tokens = tokens
        self._compiler = GrammarCompiler(tokens, max_threads=1, cache_limit_bytes=_RULE_CACHE_BYTES)

    def build(self, job: Job) -> Built:
        """Raises `ValueError`. It may take any time, or crash: a server calls it in a worker process."""
        try:
            grammar = self._answer(job.guide)
            if job.thought is not None:
                grammar = Grammar.concat(_thought(job.thought), grammar)
            has_json = job.guide.json is not None or job.guide.structural_tag is not None
            ebnf = _with_class(grammar, _LOOSE_CHARACTER, _JSON_CHARACTER) if has_json else str(grammar)
            return Built(ebnf, self._compiler.compile_grammar(ebnf).serialize_json())
        except RuntimeError as error:
            reason = " ".join(_LOG_PREFIX.sub("", str(error)).split())
            raise ValueError(f"the guide doesn't compile: {reason:.500}") from None

    def _answer(self, guide: Guide) -> Grammar:
        if guide.json is not None:
            return _json(json.dumps(enforceable(guide.json)), guide.whitespace_pattern)
        if guide.regex is not None:
            return Grammar.from_regex(guide.regex)
        if guide.choice is not None:
            strings = [{"type": "const_string", "value": each} for each in guide.choice]
            return _from_format({"type": "or", "elements": strings})
        if guide.grammar is None:
            return _from_format(enforceable_format(format_of(guide.structural_tag), self._token_id))
        if "::=" in guide.grammar:
            return Grammar.from_ebnf(guide.grammar)
        return Grammar.from_lark(guide.grammar, tokenizer_info=self._tokens)

    def _token_id(self, token: str) -> int:
        if token.encode() not in self._token_ids:
            raise ValueError(f"structural_tag names the token {token!r}, which this model doesn't have")
        return self._token_ids[token.encode()]

    @cached_property
    def _token_ids(self) -> dict[bytes, int]:
        return {token: token_id for token_id, token in enumerate(self._tokens.decoded_vocab)}


def _json(schema: str, whitespace_pattern: str | None) -> Grammar:
    if whitespace_pattern is None:
        return Grammar.from_json_schema(schema, any_whitespace=False)
    characters, max_count = parse_whitespace(whitespace_pattern)
    if not max_count:
        return Grammar.from_json_schema(schema, any_whitespace=False, separators=(",", ":"))
    grammar = Grammar.from_json_schema(schema, max_whitespace_cnt=max_count)
    return Grammar.from_ebnf(_with_class(grammar, _WHITESPACE, f"[{json.dumps(characters)[1:-1]}]"))


def _with_class(grammar: Grammar, old: str, new: str) -> str:
    """The grammar as EBNF, with one class of characters in place of another."""
    return _TERMINAL.sub(lambda terminal: new if terminal[0] == old else terminal[0], str(grammar))


def _thought(thought: Thought) -> Grammar:
    text = {"type": "tag", "begin": thought.start, "content": {"type": "any_text"}, "end": thought.end}
    whole = {"type": "sequence", "elements": [text, {"type": "regex", "pattern": rf"\n{{0,{MAX_GAP}}}"}]}
    return _from_format({"type": "optional", "content": whole} if thought.start else whole)


def _from_format(layout: object) -> Grammar:
    return Grammar.from_structural_tag({"type": "structural_tag", "format": layout})
