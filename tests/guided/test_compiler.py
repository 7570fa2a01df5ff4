import hashlib
import json
import re
import threading
import time
from itertools import product

import msgspec
import numpy as np
import pytest
import torch
from xgrammar import GrammarMatcher

from omni import Guide
from omni.guided.compiler import Compiler
from omni.guided.constraint import Vocabulary
from omni.guided.preamble import Preamble
from omni.guided.tags import format_of
from omni.guided.validation import check_json, time_limit
from omni.kernels.masks import apply_bitmask, bitmask_of
from omni.kernels.plain import mask_logits
from tests.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE

PAIR = {"type": "array", "items": {"const": 1}}


def test_choices_are_literal(language):
    choices = ["a.b", "c++", "(x)", "日本", 'q"\\\n', ""]
    assert set(language(choice=choices).samples(200)) == set(choices)


def test_a_regex_is_matched_whole_and_never_by_a_control_token(language):
    pattern = r"[a-c]{2}-\d+\"[^a]{20}"
    assert all(re.fullmatch(pattern.replace("{20}", "+"), text) for text in language(regex=pattern).samples(50))


@pytest.mark.parametrize("grammar", ['root ::= "(" root ")" | one-x\none-x ::= "x"', 'start: "(" start ")" | "x"'])
def test_a_grammar_is_ebnf_or_lark(language, grammar):
    admitted = language(grammar=grammar)
    assert "((x))" in admitted
    assert "((x)" not in admitted


@pytest.mark.parametrize(
    ("pattern", "admitted", "refused"),
    [
        (None, "[1, 1]", "[1,  1]"),
        ("", "[1,1]", "[1, 1]"),
        ("[ ]?", "[ 1,1]", "[\n1]"),
        (r"[\n\t ]{0,2}", "[\n\t1]", "[\n\t 1]"),
        (r"[\n\t ]*", f"[{' ' * 32}1]", "[\r1]"),
        (r"\s*", "[\r\n1]", f"[{' ' * 33}1]"),
    ],
)
def test_whitespace_follows_its_pattern_and_is_always_bounded(language, pattern, admitted, refused):
    texts = language(json=PAIR, whitespace_pattern=pattern)
    assert admitted in texts
    assert refused not in texts


def test_a_structural_tag_in_the_older_form_bounds_whitespace_too(language):
    texts = language(structural_tag={"triggers": ["<f"], "structures": [{"begin": "<f>", "schema": PAIR, "end": "."}]})
    assert "so <f>[ 1]. and <f>[]." in texts
    assert "<f>[2]." not in texts
    assert f"<f>[{' ' * 33}1]." not in texts


def test_a_structural_tag_may_name_a_token(language):
    constraint = language(structural_tag={"format": {"type": "token", "token": "<|im_start|>"}}).compiled.start()
    assert not constraint.accept(ord("<"))
    assert constraint.accept(257)


def test_the_constraint_starts_after_the_thought(language):
    optional = language(Preamble("<think>", "</think>"), choice=["yes"])
    assert all(text in optional for text in ("yes", "<think>no</think>\n\nyes"))
    assert not any(text in optional for text in ("no</think>yes", "<think>yes", "<think></think>no"))
    begun = language(Preamble("", "</think>"), choice=["yes"])
    assert "no</think>yes" in begun
    assert "yes" not in begun


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one .* has none"),
        ({"json": {}, "regex": "a"}, "has json and regex"),
        ({"regex": ""}, "regex is empty"),
        ({"choice": []}, "choice is empty"),
        ({"regex": "(a"}, "doesn't compile"),
        ({"regex": r"(a)\1"}, "Backreference"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"regex": "a", "whitespace_pattern": ""}, "applies to a JSON Schema"),
        ({"json": {}, "whitespace_pattern": " {2}"}, "whitespace_pattern"),
        ({"json": {}, "whitespace_pattern": "[x]*"}, "whitespace_pattern"),
        ({"structural_tag": {"format": {"type": "tag"}}}, "invalid at format.tag.begin"),
        ({"structural_tag": {"structures": [{}]}}, "needs triggers"),
        ({"structural_tag": {"format": {"type": "token", "token": "<none>"}}}, "token '<none>'"),
        ({"structural_tag": {"format": {"type": "json_schema", "json_schema": {"not": {}}}}}, "not at #"),
    ],
)
def test_a_bad_guide_is_refused(language, fields, message):
    with pytest.raises(ValueError, match=message):
        language(**fields)


@pytest.mark.parametrize("apply", [apply_bitmask, mask_logits])
def test_a_bitmask_keeps_exactly_its_tokens(apply):
    rows = [range(70), [], [0, 31, 32, 63, 69], range(32, 64)]
    logits = torch.randn(len(rows), 70)
    expected = [
        [value if i in kept else -np.inf for i, value in enumerate(row)]
        for row, kept in zip(logits.tolist(), rows, strict=True)
    ]
    apply(logits, torch.from_numpy(np.stack([bitmask_of(row, 70) for row in rows])))
    assert logits.tolist() == expected


def test_json_between_tags_is_validated():
    content = {"type": "json_schema", "json_schema": {"minProperties": 2}}
    layout = {"type": "triggered_tags", "tags": [{"begin": "<f>", "content": content}]}
    check_json('a <f>{"a": "<f>", "b": 1} b', layout)
    with pytest.raises(ValueError, match="enough properties"):
        check_json('<f>{"a": 1, "b": 1} <f>{"a": 1, "a": 1}', layout)


def test_validation_gives_up_on_a_pattern_that_backtracks():
    with pytest.raises(TimeoutError, match=r"over 0\.1 s: simplify"):
        check_json(f'"{"a" * 64}c"', {"type": "json_schema", "json_schema": {"pattern": "^((a*)*b|a*c)$"}})


def test_other_threads_do_not_use_up_the_time_for_validation():
    def work():
        while time.thread_time() < 0.3:
            hashlib.sha256(bytes(1 << 20))

    started = time.process_time()
    with time_limit(0.1):
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
    assert time.process_time() - started > 0.1


@pytest.mark.parametrize("kind", ["tag", "tags_with_separator", "triggered_tags"])
def test_json_is_validated_whichever_branch_it_took(kind):
    content = {"type": "json_schema", "json_schema": {"minProperties": 2}}
    tag = {"type": "tag", "begin": "<f>", "content": content, "end": "."}
    tags = {"type": kind, "tags": [tag], "at_least_one": True, "separator": ",", "triggers": ["<f"]}
    layout = format_of({"format": {"type": "or", "elements": [tag if kind == "tag" else tags, content]}})
    for form in ("%s", "<f>%s."):
        check_json(form % '{"a": 1, "b": 1}', layout)
        with pytest.raises(ValueError, match="enough properties"):
            check_json(form % '{"a": 1, "a": 1}', layout)


@pytest.mark.parametrize("token_ids", [[257], [0xC0], [0xE0, 0x80], [0xED, 0xA0]])
def test_a_token_that_only_our_masks_ban_is_not_accepted_from_another_backend(language, token_ids):
    constraint = language(regex="[^z]+").compiled.start()
    assert list(map(constraint.accept, token_ids)) == [True] * (len(token_ids) - 1) + [False]


def test_a_large_grammar_is_compiled_again_and_not_sent_in_its_quadratic_form(byte_tokenizer):
    vocabulary = Vocabulary(byte_tokenizer.auto, VOCAB_SIZE, [EOS_TOKEN_ID])
    properties = {f"field_{number}": {"enum": ["a", f"b{number}"]} for number in range(200)}
    guide = Guide(json={"type": "object", "properties": properties, "required": list(properties)}).checked()
    built = Compiler(vocabulary.tokens).build(guide)
    assert len(msgspec.msgpack.encode(built)) < 100_000
    matcher = GrammarMatcher(built.load(vocabulary.tokens))
    assert matcher.accept_string(json.dumps(dict.fromkeys(properties, "a"))[:-3])
    assert not matcher.accept_string("c")


@pytest.mark.parametrize("pattern", ["^(b.*)?$", "^(ab+)?c$", "^(a*b)??$", r"^(?:a\)?b*)?$", "^[)?]a?$"])
def test_an_optional_group_comes_whole_or_not_at_all(language, pattern):
    allowed = language(json={"type": "string", "pattern": pattern})
    for text in ("".join(each) for length in range(4) for each in product("abc)", repeat=length)):
        assert (f'"{text}"' in allowed) == bool(re.fullmatch(pattern, text)), text
