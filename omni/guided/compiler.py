"""A guide to one EBNF grammar for the whole output, and that grammar to token masks."""

import json
import math
import re
import time
from functools import cached_property

import msgspec
import numpy as np
from xgrammar import CompiledGrammar, Grammar, GrammarCompiler, GrammarMatcher, TokenizerInfo

from omni.config import MB
from omni.guided.any_order import with_any_order, with_marked_objects
from omni.guided.patterns import parse_whitespace, with_keys_by_character, with_safe_escapes, without_caret_guards
from omni.guided.preamble import GAP, Preamble
from omni.guided.schema import enforceable
from omni.guided.tags import enforceable_format, format_of
from omni.guided.validation import is_strict
from omni.options.guide import Guide

_RULE_CACHE_BYTES = 64 * MB
# Rules times characters. xgrammar writes the whole automaton out once for each rule: 800 MB for 200 properties.
_MAX_SERIALIZED_SIZE = 500_000
_TRIAL_TOKENS = 48
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")
_TERMINAL = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]')  # a string or a class, in EBNF
# Two classes, as xgrammar prints them. The second, for strings of bounded length, admits what JSON forbids.
_WHITESPACE = r"[ \n\r\t]"
_LOOSE_CHARACTER = r"[^\"\\\r\n]"
_JSON_CHARACTER = r"[^\"\\\0-\x1f]"  # negated: over a positive class, a bounded repeat compiles far slower


class Built(msgspec.Struct, frozen=True):
    ebnf: str
    serialized: str | None  # an `xgrammar.CompiledGrammar`, unless it is cheaper to compile again than to send

    def load(self, tokens: TokenizerInfo) -> CompiledGrammar:
        if self.serialized is None:
            return _grammar_compiler(tokens).compile_grammar(self.ebnf)
        return CompiledGrammar.deserialize_json(self.serialized, tokens)


class Compiler:
    def __init__(self, tokens: TokenizerInfo, max_mask_s: float = math.inf) -> None:
        self._tokens = tokens
        self._max_mask_s = max_mask_s
        self._compiler = _grammar_compiler(tokens)

    def build(self, guide: Guide, preamble: Preamble | None = None) -> Built:
        """`guide` is checked. Raises `ValueError`. It may take any time, or crash: a server calls it in a worker."""
        try:
            grammar = self._answer(guide)
            if preamble is not None and preamble.marks:
                grammar = Grammar.concat(_preamble(preamble), grammar)
            ebnf = without_caret_guards(_ebnf(grammar))
            if guide.json is not None or guide.structural_tag is not None:
                ebnf = with_any_order(with_keys_by_character(_with_class(ebnf, _LOOSE_CHARACTER, _JSON_CHARACTER)))
            compiled = self._compiler.compile_grammar(ebnf)
            self._try_masks(compiled)
            is_small = ebnf.count("\n") * len(ebnf) <= _MAX_SERIALIZED_SIZE
            return Built(ebnf, compiled.serialize_json() if is_small else None)
        except RuntimeError as error:
            reason = " ".join(_LOG_PREFIX.sub("", str(error)).split())
            raise ValueError(f"the guide doesn't compile: {reason:.500}") from None

    def _try_masks(self, grammar: CompiledGrammar) -> None:
        """A short random walk finds most grammars with slow masks here, where no other request waits for them."""
        matcher, rng = GrammarMatcher(grammar), np.random.default_rng(0)
        bitmask = np.zeros((1, math.ceil(self._tokens.vocab_size / 32)), np.int32)
        for _ in range(_TRIAL_TOKENS):
            started = time.thread_time()
            matcher.fill_next_token_bitmask(bitmask)
            if (seconds := time.thread_time() - started) > self._max_mask_s:
                raise ValueError(slow_mask_message(seconds, self._max_mask_s))
            bits = np.unpackbits(bitmask.view(np.uint8), count=self._tokens.vocab_size, bitorder="little")
            bits[self._tokens.stop_token_ids] = 0
            if not bits.any() or not matcher.accept_token(int(rng.choice(np.flatnonzero(bits)))):
                return

    def _answer(self, guide: Guide) -> Grammar:
        if guide.json is not None:
            schema = enforceable(guide.json)
            schema = schema if is_strict(guide.json) else with_marked_objects(schema)
            return _json(json.dumps(schema), guide.whitespace_pattern)
        if guide.regex is not None:
            return Grammar.from_regex(with_safe_escapes(guide.regex))
        if guide.choice is not None:
            if any("\0" in each for each in guide.choice):
                raise ValueError("a choice holds the character NUL, which a grammar can't: leave it out")
            strings = [{"type": "const_string", "value": each} for each in guide.choice]
            return _from_format({"type": "or", "elements": strings})
        if guide.grammar is None:
            return _from_format(enforceable_format(format_of(guide.structural_tag), self._token_id))
        if "::=" in guide.grammar:
            return Grammar.from_ebnf(with_safe_escapes(guide.grammar))
        return Grammar.from_lark(with_safe_escapes(guide.grammar), tokenizer_info=self._tokens)

    def _token_id(self, token: str) -> int:
        if token.encode() not in self._token_ids:
            raise ValueError(f"structural_tag names the token {token!r}, which this model doesn't have")
        return self._token_ids[token.encode()]

    @cached_property
    def _token_ids(self) -> dict[bytes, int]:
        return {token: token_id for token_id, token in enumerate(self._tokens.decoded_vocab)}


def slow_mask_message(seconds: float, limit: float) -> str:
    return (
        f"masking one token took {seconds:.2g} s, and the limit is {limit:g} s (--guide-mask-s): "
        "write the guide so that a text can match it in only one way, with no repeat inside a counted repeat"
    )


def _grammar_compiler(tokens: TokenizerInfo) -> GrammarCompiler:
    return GrammarCompiler(tokens, max_threads=1, cache_limit_bytes=_RULE_CACHE_BYTES)


def _json(schema: str, whitespace_pattern: str | None) -> Grammar:
    if whitespace_pattern is None:
        return Grammar.from_json_schema(schema, any_whitespace=False)
    characters, max_count = parse_whitespace(whitespace_pattern)
    if not max_count:
        return Grammar.from_json_schema(schema, any_whitespace=False, separators=(",", ":"))
    grammar = Grammar.from_json_schema(schema, max_whitespace_cnt=max_count)
    return Grammar.from_ebnf(_with_class(_ebnf(grammar), _WHITESPACE, f"[{json.dumps(characters)[1:-1]}]"))


def _ebnf(grammar: Grammar) -> str:
    return with_safe_escapes(str(grammar))


def _with_class(ebnf: str, old: str, new: str) -> str:
    """The grammar, with one class of characters in place of another."""
    return _TERMINAL.sub(lambda terminal: new if terminal[0] == old else terminal[0], ebnf)


def _preamble(preamble: Preamble) -> Grammar:
    elements: list[object] = []
    if preamble.end:
        text = {"type": "tag", "begin": preamble.start, "content": {"type": "any_text"}, "end": preamble.end}
        gap = {"type": "regex", "pattern": re.escape(preamble.next_message) or GAP}
        thought = {"type": "sequence", "elements": [text, gap]}
        elements.append({"type": "optional", "content": thought} if preamble.start else thought)
    if preamble.answer_start:
        elements.append({"type": "const_string", "value": preamble.answer_start})
    return _from_format({"type": "sequence", "elements": elements})


def _from_format(layout: object) -> Grammar:
    return Grammar.from_structural_tag({"type": "structural_tag", "format": layout})
