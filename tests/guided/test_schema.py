import json

import jsonschema
import msgspec
import pydantic
import pytest

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def variant(kind, **properties):
    return {"type": "object", "properties": {"kind": {"const": kind}, **properties}, "required": ["kind", *properties]}


# A schema, and values that must stay reachable.
ENFORCED = {
    "anything": ({}, [None, 1.5, "a", [1, {"b": True}]]),
    "any object": ({"type": "object"}, [{}, {"a": [1]}]),
    "any array": ({"type": "array", "minItems": 1}, [[1, "a"]]),
    "bounded string": ({"type": "string", "minLength": 2, "maxLength": 6}, ["日本", "abcdef"]),
    "bounded string in an array": ({"items": {"maxLength": 3}, "maxItems": 2}, [["abc", ""]]),
    "no type": ({"minimum": 3, "maximum": 4}, [3, 3.5]),
    "several types": ({"type": ["string", "null", "integer"], "maxLength": 1, "minimum": 5}, ["a", None, 7]),
    "required but undeclared": ({"required": ["a"], "additionalProperties": DIGIT, "maxProperties": 1}, [{"a": 1}]),
    "forbidden property": ({"properties": {"a": False, "b": DIGIT}}, [{"b": 1}]),
    "properties named as keywords": ({"properties": {"not": DIGIT, "$ref": DIGIT}}, [{"not": 1, "$ref": 2}]),
    "enum beside a type": ({"type": "string", "enum": ["a", 1, "long", 'q"\n'], "maxLength": 3}, ["a", 'q"\n']),
    "keyword beside $ref": ({"$ref": "#/$defs/a~1b", "minimum": 8, "$defs": {"a/b": DIGIT}}, [8, 9]),
    "keyword beside anyOf": (
        {"properties": {"a": DIGIT, "b": DIGIT}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 2}],
    ),
    "allOf": (
        {"allOf": [{"properties": {"a": DIGIT}, "required": ["a"]}, {"properties": {"a": {"minimum": 7}, "b": DIGIT}}]},
        [{"a": 7, "b": 0}],
    ),
    "tagged oneOf": ({"oneOf": [variant("x", a=DIGIT), variant("y"), {"type": "null"}]}, [{"kind": "y"}, None]),
    "recursion": ({"properties": {"next": {"$ref": "#"}}}, [{"next": {"next": {}}}]),
    "tuple": ({"prefixItems": [DIGIT, {"type": "null"}], "minItems": 2}, [[1, None]]),
    "draft 4": (
        {"$schema": DRAFT_4, "items": [DIGIT | {"exclusiveMaximum": True, "minimum": 8}], "additionalItems": False},
        [[8]],
    ),
    "multiple": ({"type": "integer", "multipleOf": 7}, [-14, 700]),
    "prefix pattern": ({"type": "string", "pattern": "^ab"}, ["ab", "abc"]),
    "negated class": ({"type": "string", "pattern": "^[^a]{2}$"}, ["bc"]),
    "pattern over a property": (
        {
            "properties": {"x": {"minimum": 8}},
            "patternProperties": {"^x$": DIGIT},
            "required": ["x"],
            "maxProperties": 1,
        },
        [{"x": 8}],
    ),
    "property names": ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": DIGIT}, [{"b": 1}]),
    "annotations": (DIGIT | {"format": "int32", "x-unit": {"not": 1}, "default": "?"}, [3]),
}


@pytest.mark.parametrize(("schema", "values"), ENFORCED.values(), ids=ENFORCED)
def test_masks_admit_only_valid_json_and_keep_valid_values_reachable(language, schema, values):
    admitted = language(json=schema)
    validator = jsonschema.validators.validator_for(schema)(schema)
    for text in admitted.samples(25):
        validator.validate(json.loads(text))
    for value in values:
        assert json.dumps(value, ensure_ascii=False) in admitted


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems at #/properties/a"),
        ({"items": {"not": {"const": 1}}}, "not at #/items"),
        ({"if": {}, "then": {}}, "if at #"),
        ({"contains": DIGIT}, "contains"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"$ref": "#/other/a", "other": {"a": {"not": {}}}}, "not at #/other/a"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        (DIGIT | {"multipleOf": 2}, "multipleOf"),
        ({"pattern": "^a+$", "maxLength": 3}, "maxLength .*beside pattern"),
        ({"format": "email", "minLength": 30}, "minLength .*beside format"),
        ({"pattern": "^(?!a).$"}, "lookaround"),
        ({"pattern": '^"$'}, "escape"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf .* both branch"),
        ({"oneOf": [variant("x"), variant("x", a=DIGIT)]}, "oneOf .* both branch"),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "allOf .* differ in pattern"),
        ({"allOf": [{"additionalProperties": False}, variant("x")]}, "allOf .* additionalProperties"),
        ({"$ref": "other.json"}, "must point into this schema"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"$ref": "#"}, "back to itself"),
        ({"type": "text"}, "invalid at #/type"),
        ({"type": "string", "enum": [1]}, "no value of the enum"),
        ({"minLength": 3, "maxLength": 2}, "minLength 3 is greater"),
        ("", "json is empty"),
        ("{", "not valid JSON"),
        ("[1]", "must be a JSON object"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(language, schema, message):
    with pytest.raises(ValueError, match=message):
        language(json=schema)


def test_a_bounded_string_holds_no_raw_control_character(language):
    schema = {"type": "string", "maxLength": 3}
    in_tag = {"format": {"type": "json_schema", "json_schema": schema}}
    for admitted in (
        language(json=schema),
        language(json=schema, whitespace_pattern=" ?"),
        language(structural_tag=in_tag),
    ):
        assert '"a b"' in admitted
        assert not any(text in admitted for text in ('"a\tb"', '"\x01"', '"ab\\"', '"abcd"'))


class Pet(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=0, le=4)


class PetStruct(msgspec.Struct):
    legs: bool


def test_a_schema_may_be_a_class_or_json_text(language):
    for schema in (Pet, json.dumps(Pet.model_json_schema())):
        assert all(Pet.model_validate_json(text) for text in language(json=schema).samples(5))
    assert all(msgspec.json.decode(text, type=PetStruct) for text in language(json=PetStruct).samples(5))
