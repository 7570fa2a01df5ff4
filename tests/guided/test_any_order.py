"""A schema that is not strict takes its properties in any order, and still holds what it says of them."""

import json
from itertools import permutations

import jsonschema
import pytest
from xgrammar import Grammar

from omni.guided.any_order import with_any_order, with_marked_objects
from omni.guided.schema import enforceable

NULL = {"type": "null"}
INNER = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "boolean"}}}
PROPERTIES = {"a": {"type": "null"}, 'é "b",': {"enum": ["p", "q"]}, "c": {"type": "array", "items": INNER}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["c"], "x-strict": False}
VALUES = {"a": None, 'é "b",': "q", "c": [{"y": True, "x": 1}, {}]}


def written(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def tagged(schema):
    return {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": schema}}


@pytest.mark.parametrize(
    ("guide", "layout"),
    [
        ({"json": SCHEMA}, {}),
        ({"json": SCHEMA, "whitespace_pattern": ""}, {"separators": (",", ":")}),
        ({"json": SCHEMA, "whitespace_pattern": r"[\n ]*"}, {"indent": 1}),
        ({"structural_tag": tagged(SCHEMA)}, {"indent": 1}),
    ],
)
def test_every_order_is_admitted_and_nothing_that_breaks_the_schema(language, guide, layout):
    allowed = language(**guide)
    for count in range(4):
        for names in permutations(VALUES, count):
            assert (written({name: VALUES[name] for name in names}, **layout) in allowed) == ("c" in names), names
    assert written({"c": [], "a": 1}, **layout) not in allowed
    assert written({"c": [], "d": None}, **layout) not in allowed
    for text in allowed.samples(20):
        jsonschema.validate(json.loads(text), SCHEMA)
        assert text.count('"c"') == 1


def test_a_strict_schema_keeps_its_order(language):
    allowed = language(json=SCHEMA | {"x-strict": True})
    assert '{"a": null, "c": []}' in allowed and '{"c": [], "a": null}' not in allowed


def test_order_is_free_behind_references_and_alternatives(language):
    node = {"properties": {"value": INNER, "next": {"anyOf": [{"$ref": "#/$defs/node"}, INNER]}}}
    allowed = language(json={"$ref": "#/$defs/node", "$defs": {"node": node}, "x-strict": False})
    assert written({"next": {"next": {"y": True, "x": 1}, "value": {}}, "value": {"y": False, "x": 2}}) in allowed


def test_other_properties_may_come_first_where_the_schema_allows_them(language):
    schema = {"properties": {"a": {"type": "null"}}, "required": ["a"], "x-strict": False}
    for more in ({"additionalProperties": {"type": "integer"}}, {"patternProperties": {"^z+$": {"type": "integer"}}}):
        allowed = language(json=schema | more)
        assert '{"z": 1, "a": null, "zz": 2}' in allowed
        assert '{"z": 1}' not in allowed and '{"z": "", "a": null}' not in allowed


def test_a_large_object_holds_its_required_properties_wherever_they_are_listed(language):
    names = [f"p{index}" for index in range(40)]
    properties = {name: {"type": "null"} for name in names}
    allowed = language(json={"properties": properties, "required": names[-3:], "x-strict": False})
    assert written(dict.fromkeys(reversed(names))) in allowed
    assert written(dict.fromkeys(names[:-1])) not in allowed


def nulls(names):
    return written(dict.fromkeys(names))


def test_every_one_of_many_required_properties_must_come(language):
    names = [f"p{index}" for index in range(12)]
    allowed = language(json={"properties": dict.fromkeys(names, NULL), "required": names[2:], "x-strict": False})
    assert nulls([*names[2:7], "p1", *names[7:], "p0"]) in allowed
    for missing in names[2:]:
        assert nulls(name for name in names if name != missing) not in allowed


@pytest.mark.parametrize(
    "bounds", [{"minProperties": 2}, {"maxProperties": 2}, {"minProperties": 3, "maxProperties": 3}]
)
@pytest.mark.parametrize("required", [[], ["d"]])
def test_the_number_of_properties_is_held(language, bounds, required):
    schema = {"properties": dict.fromkeys("abcd", NULL), "required": required, "x-strict": False} | bounds
    allowed, validator = language(json=schema), jsonschema.Draft202012Validator(schema)
    for names in (each for count in range(5) for each in permutations("abcd", count)):
        assert (nulls(names) in allowed) == validator.is_valid(dict.fromkeys(names)), names
    assert all(validator.is_valid(json.loads(text)) for text in allowed.samples(20))


def test_a_large_object_keeps_its_order_to_be_counted(language):
    allowed = language(json={"properties": dict.fromkeys("abcdefgh", NULL), "maxProperties": 2, "x-strict": False})
    assert nulls("ah") in allowed and nulls("agh") not in allowed


def test_a_named_property_cannot_pass_for_another(language):
    names = ["ab", "abc", "Stück", "^]", "😀", 'a"']
    schema = {"properties": dict.fromkeys(names, NULL), "additionalProperties": {"type": "integer"}, "x-strict": False}
    for allowed in language(json=schema), language(structural_tag=tagged(schema)):
        for name in names:
            assert written({name: None}) in allowed and written({name: 1}) not in allowed, name
        for name in ["", "a", "abd", "abcd", "Stü", "Stöck", "^", "😁", "z"]:
            assert written({name: 1, "ab": None}) in allowed, name
        assert not any(f'{{"{key}": 1}}' in allowed for key in ['"', "\n", "a\t", "\\"])


def test_a_grammar_in_an_unknown_form_is_an_error():
    marked = with_marked_objects(enforceable(SCHEMA))
    ebnf = str(Grammar.from_json_schema(json.dumps(marked), any_whitespace=False))
    assert with_any_order(ebnf) != ebnf
    with pytest.raises(RuntimeError, match="xgrammar"):
        with_any_order(ebnf.replace("((", "( ("))
