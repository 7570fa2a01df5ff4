"""Guides give the text that they were given, in any script."""

import json
import random

import pytest

from omni.guided.preamble import Preamble

# Hex digits are common, since one after a character is what an escape can swallow.
ALPHABET = "0123456789abcdefABCDEF" + "x u-]^" + "éçüßÿÃ¼\x7f\x80\xa0\x01" + "Āωжשع日本한\u2028\uffff😀𝒜\U0010ffff"  # noqa: RUF001
WORDS = ["décembre", "façade", "Stück", r"\xe9a", "\\éa"]


def words(count):
    rng = random.Random(0)
    return WORDS + ["".join(rng.choices(ALPHABET, k=rng.randint(1, 8))) for _ in range(count)]


def dump(value):
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def pattern_of(word):
    return "".join(f"\\{each}" if each in "\\]^" else each for each in word)


def tag(layout):
    return {"structural_tag": {"format": layout}}


# For a word: a guide, and the only text that fits it.
GUIDES = {
    "choice": lambda word: ({"choice": [word]}, word),
    "regex": lambda word: ({"regex": pattern_of(word)}, word),
    "classes": lambda word: ({"regex": "".join(f"[{pattern_of(each)}]" for each in word)}, word),
    "ebnf": lambda word: ({"grammar": f"root ::= {dump(word)}"}, word),
    "lark": lambda word: ({"grammar": f"start: {dump(word)}"}, word),
    "schema": lambda word: (
        {"json": {"properties": {word: {"const": word}}, "required": [word]}, "whitespace_pattern": ""},
        f"{{{dump(word)}:{dump(word)}}}",
    ),
    "tag": lambda word: (
        tag({"type": "tag", "begin": word, "content": {"type": "const_string", "value": word}, "end": word}),
        word * 3,
    ),
}


@pytest.mark.parametrize("make", GUIDES.values(), ids=GUIDES)
def test_a_guide_gives_exactly_its_text(language, make):
    for word in words(40):
        fields, text = make(word)
        assert set(language(**fields).samples(2)) == {text}, fields


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": r"fa\xe7ade"},
        {"grammar": r'root ::= "fa\xe7ade"'},
        tag({"type": "regex", "pattern": r"fa\xe7ade"}),
        tag({"type": "grammar", "grammar": r'root ::= "fa\xe7ade"'}),
        {"json": {"type": "string", "pattern": r"^fa\xe7ade$"}},
    ],
)
def test_a_hex_escape_has_two_digits(language, fields):
    assert {text.strip('"') for text in language(**fields).samples(2)} == {"façade"}


@pytest.mark.parametrize(
    ("characters", "expected"),
    [(r"\^", "^"), (r"\^é", "^é"), (r"a\^", "^a"), (r"\^-a", "^_`a"), (r"\^-", "^-"), (r"a\-é\]", "a-é]")],
)
def test_a_class_that_begins_with_a_caret_is_not_negated(language, characters, expected):
    for fields in ({"regex": f"[{characters}]"}, {"grammar": f"root ::= [{characters}]"}):
        assert set(language(**fields).samples(60)) == set(expected)
    schema = {"type": "string", "pattern": f"^[{characters}]$"}
    assert set(language(json=schema, whitespace_pattern=" ?").samples(60)) == set(map(dump, expected))


def test_text_after_a_thought_is_kept_too(language):
    assert "hm</think>décembre" in language(Preamble("", "</think>"), choice=["décembre"])


@pytest.mark.parametrize("whitespace", [None, " ?"])
def test_a_named_key_cannot_pass_for_another_key(language, whitespace):
    names = [word for word in words(12) if dump(word)[1:-1] == word] + ["日本", "日曜", "ü", "ö"]
    schema = {"properties": {name: {"const": 1} for name in names}, "additionalProperties": {"const": 2}}
    admitted = language(json=schema, whitespace_pattern=whitespace)
    for name in names:
        assert dump({name: 1}) in admitted and dump({name: 2}) not in admitted, name
        assert dump({name + "é": 2}) in admitted and dump({name[:-1] + "界": 2}) in admitted, name
    assert dump({"Ã¼": 2}) in admitted


def test_a_choice_with_nul_is_refused_rather_than_cut(language):
    with pytest.raises(ValueError, match="NUL"):
        language(choice=["a\0b"])
