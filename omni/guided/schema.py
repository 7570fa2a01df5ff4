"""Rewrites a JSON Schema into the part of the language that xgrammar enforces, or refuses it by keyword.

xgrammar skips what it doesn't know, and what stands beside `$ref`, `enum` or `anyOf`. The rewritten schema may
admit fewer values than the original, but no others. A schema that is not strict loses such a keyword instead.
"""

import json
import re
from itertools import permutations
from typing import Any
from urllib.parse import unquote

from jsonschema.exceptions import SchemaError
from xgrammar import Grammar

from omni.guided.patterns import string_pattern
from omni.guided.validation import is_strict, validator_of

Schema = dict[str, Any]

_KEYWORDS_OF = {
    "object": (
        *("properties", "required", "additionalProperties", "unevaluatedProperties", "patternProperties"),
        *("propertyNames", "minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
    "string": ("pattern", "minLength", "maxLength", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_UNENFORCEABLE = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends"),
)
# Any other keyword is an annotation.
_ASSERTIONS = frozenset(
    ("$ref", "allOf", "anyOf", "oneOf", "type", "enum", "const", *_UNENFORCEABLE, *sum(_KEYWORDS_OF.values(), ()))
)
_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)
_ASCII_FORMATS = {"idn-email": "email", "idn-hostname": "hostname", "iri": "uri", "iri-reference": "uri-reference"}
_MAX_MULTIPLE = 1024


def enforceable(schema: Schema | bool) -> Schema:
    try:
        return _Rewriter(schema).run() if isinstance(schema, bool) or is_strict(schema) else _loosened(schema)
    except RecursionError:
        raise ValueError("the schema nests too deeply, or has a $ref that leads only back to itself") from None


def _loosened(schema: Schema) -> Schema:
    try:
        rewritten = _LooseRewriter(schema).run()
        Grammar.from_json_schema(json.dumps(rewritten))  # xgrammar has refusals of its own
    except (ValueError, RuntimeError):
        return _Rewriter({"type": "object"} if schema.get("type") == "object" else {}).run()
    return rewritten


class _KeywordError(ValueError):
    def __init__(self, keyword: str, path: str, reason: str = "", value: str | None = None) -> None:
        named = keyword if value is None else f"{keyword} {value!r}"
        because = f" ({reason})" if reason else ""
        super().__init__(f"{named} at {path} can't be enforced{because}: remove it, and check for it afterwards")
        self.keyword = keyword


class _Rewriter:
    def __init__(self, root: Schema | bool) -> None:
        self._root = root
        self._validator = validator_of(root)
        self._names: dict[str, str] = {}  # of each $ref that has been met
        self._definitions: dict[str, Schema] = {}
        self._checked: set[str] = set()

    def run(self) -> Schema:
        return self._rewrite(self._target("#", "#"), "#") | {"$defs": self._definitions}

    def _rewrite(self, schema: Schema | bool, path: str) -> Schema:
        node = _assertions(schema, path)
        if node.keys() == {"$ref"}:
            return self._reference(node["$ref"], path)
        node = self._flatten(node, path)
        if (values := _values(node)) is not None:
            validator = self._validator.evolve(schema=node)
            if values := [value for value in values if validator.is_valid(value)]:
                return {"enum": values}
            raise ValueError(f"no value of the enum or const at {path} fits the keywords beside it")
        for keyword in _UNENFORCEABLE:
            if keyword in node:
                raise _KeywordError(keyword, path)
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                return self._alternatives(keyword, node, path)
        return _any_of([self._typed(kind, node, path) for kind in _types(node)] or [{}])

    def _reference(self, reference: str, path: str) -> Schema:
        if reference not in self._names:
            self._flatten({"$ref": reference}, path)  # raises on a loop with no schema in it
            self._names[reference] = name = f"d{len(self._names)}"
            self._definitions[name] = self._rewrite(self._target(reference, path), reference)
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _target(self, reference: str, path: str) -> Schema | bool:
        if reference != "#" and not reference.startswith("#/"):
            raise ValueError(f"$ref {reference!r} at {path} must point into this schema, as '#/$defs/name' does")
        target: Any = self._root
        try:
            for part in unquote(reference).split("/")[1:]:
                target = target[int(part) if isinstance(target, list) else part.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"$ref {reference!r} at {path} points to nothing") from None
        if reference not in self._checked:  # the root's check skips whatever lies under an unknown keyword
            try:
                self._validator.check_schema(target)
            except SchemaError as error:
                place = "/".join([reference, *map(str, error.absolute_path)])
                raise ValueError(f"the schema is invalid at {place}: {error.message:.200}") from None
            self._checked.add(reference)
        return target

    def _flatten(self, schema: Schema | bool, path: str) -> Schema:
        """The same schema, with its `$ref` and `allOf` merged in."""
        node = _assertions(schema, path)
        if "$ref" in node:
            node = _merge(self._flatten(self._target(node.pop("$ref"), path), path), node, "$ref", path)
        for part in node.pop("allOf", ()):
            node = _merge(node, self._flatten(part, path), "allOf", path)
        return node

    def _alternatives(self, keyword: str, node: Schema, path: str) -> Schema:
        branches = node.pop(keyword)
        paths = [f"{path}/{keyword}/{index}" for index in range(len(branches))]
        if node:
            branches = [_merge(node, self._flatten(each, path), keyword, path) for each in branches]
        rewritten = list(map(self._rewrite, branches, paths))
        if keyword == "oneOf":
            for one, other in permutations(range(len(branches)), 2):
                if not self._excludes(branches[one], branches[other], path):
                    raise ValueError(
                        f"oneOf at {path} can't be enforced, since a value may fit both branch {one} and branch "
                        f"{other}: use anyOf, or give each branch a required property with its own const"
                    )
        return _any_of(rewritten)

    def _excludes(self, made: Schema | bool, other: Schema | bool, path: str) -> bool:
        """Whether it is certain that nothing generated for the schema `made` fits `other`."""
        made, other = self._flatten(made, path), self._flatten(other, path)
        if (values := _values(made)) is not None:
            return not any(map(self._validator.evolve(schema=other).is_valid, values))
        if "anyOf" in made or "oneOf" in made:
            return False
        if (values := _values(other)) is not None:
            return not any(map(self._validator.evolve(schema=made).is_valid, values))
        kinds = {kind.replace("integer", "number") for kind in _types(made)}
        if not kinds:
            return False
        if "type" in other:
            kinds &= {kind.replace("integer", "number") for kind in _types(other)}
        if kinds != {"object"}:
            return not kinds
        ours, theirs, required = made.get("properties", {}), other.get("properties", {}), made.get("required", [])
        if _is_closed(made) and set(other.get("required", ())) - {*ours, *required}:
            return True
        takes_no_others = other.get("additionalProperties") is False and "patternProperties" not in other
        if takes_no_others and set(required) - {*theirs}:
            return True
        return any(self._excludes(ours[name], theirs[name], path) for name in required if name in ours.keys() & theirs)

    def _typed(self, kind: str, node: Schema, path: str) -> Schema:
        node = {key: node[key] for key in _KEYWORDS_OF.get(kind.replace("integer", "number"), ()) if key in node}
        match kind:
            case "object":
                node = self._object(node, path)
            case "array":
                node = self._array(node, path)
            case "string":
                node = _string(node, path)
            case "integer" | "number":
                node = _number(kind, node, path)
        return {"type": kind} | node

    def _object(self, node: Schema, path: str) -> Schema:
        others: Any = node.get("additionalProperties", node.get("unevaluatedProperties", True))
        patterns, required = node.get("patternProperties", {}), node.get("required", [])
        declared = node.get("properties", {})
        properties = {}
        for name in dict.fromkeys([*declared, *required]):
            parts = [declared[name]] if name in declared else []
            parts += [each for pattern, each in patterns.items() if re.search(pattern, name)]
            parts = parts or [others]
            if not self._validator.evolve(schema=node.get("propertyNames", True)).is_valid(name):
                parts = [False]
            if False not in parts or name in required:
                whole = parts[0] if len(parts) == 1 else {"allOf": parts}
                properties[name] = self._rewrite(whole, f"{path}/properties/{name}")
        result: Schema = {key: node[key] for key in ("minProperties", "maxProperties") if key in node}
        result |= {"properties": properties, "required": required, "additionalProperties": False}
        if patterns and "propertyNames" in node:
            raise _KeywordError("propertyNames", path, "beside patternProperties")
        if patterns:  # and no other keys, since one of those could match a pattern too
            result["patternProperties"] = {
                _pattern("patternProperties", pattern, path): self._rewrite(each, f"{path}/patternProperties/{pattern}")
                for pattern, each in patterns.items()
                if each is not False
            }
        elif not _is_closed(node):
            result["additionalProperties"] = self._rewrite(others, f"{path}/additionalProperties")
            if "propertyNames" in node:
                names = {"allOf": [{"type": "string"}, node["propertyNames"]]}
                result["propertyNames"] = self._rewrite(names, f"{path}/propertyNames")
        return result

    def _array(self, node: Schema, path: str) -> Schema:
        if node.get("uniqueItems") and node.get("maxItems", 2) > 1:
            raise _KeywordError("uniqueItems", path)
        first, rest = node.get("prefixItems", []), node.get("items", node.get("unevaluatedItems"))
        if isinstance(rest, list):  # as drafts before 2020-12 write it
            first, rest = rest, node.get("additionalItems")
        if rest is None:
            rest = not first or node.get("minItems", 0) > len(first)
        first = first[: node.get("maxItems")]
        return {key: node[key] for key in ("minItems", "maxItems") if key in node} | {
            "prefixItems": [self._rewrite(each, f"{path}/prefixItems/{index}") for index, each in enumerate(first)],
            "items": rest is not False and self._rewrite(rest, f"{path}/items"),
        }


class _LooseRewriter(_Rewriter):
    """Leaves out each keyword that can't be enforced, and holds the rest."""

    def _rewrite(self, schema: Schema | bool, path: str) -> Schema:
        node = _assertions(schema, path)
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        try:
            return super()._rewrite(node, path)
        except _KeywordError as error:
            kept = node.keys() - {error.keyword} if error.keyword in node else node.keys() & {"type"}
        return self._rewrite({key: node[key] for key in node if key in kept}, path)


def _string(node: Schema, path: str) -> Schema:
    name: str = node.pop("format", "")
    if name == "regex":
        raise _KeywordError("format", path, value=name)
    if (name := _ASCII_FORMATS.get(name, name)) in _FORMATS:  # the standard makes any other name an annotation
        node["format"] = name
    if not node.get("minLength"):
        node.pop("minLength", None)
    for shaper in ("pattern", "format"):
        if shaper in node and len(node) > 1:
            raise _KeywordError(next(key for key in node if key != shaper), path, f"beside {shaper}")
    return {"pattern": _pattern("pattern", node["pattern"], path)} if "pattern" in node else node


def _pattern(keyword: str, pattern: str, path: str) -> str:
    try:
        return string_pattern(pattern)
    except ValueError as error:
        raise _KeywordError(keyword, path, str(error), pattern) from None


def _number(kind: str, node: Schema, path: str) -> Schema:
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive):  # as draft 4 writes it
            node[exclusive] = node.pop(bound)
    if kind == "integer" and node.get("multipleOf") == 1:
        del node["multipleOf"]
    step = node.get("multipleOf")
    if step is not None and (kind != "integer" or len(node) > 1 or step % 1 or step > _MAX_MULTIPLE):
        raise _KeywordError("multipleOf", path, f"it works only up to {_MAX_MULTIPLE}, on an integer with no bounds")
    return node


def _merge(one: Schema, other: Schema, keyword: str, path: str) -> Schema:
    """A schema for the values that fit both."""
    for closed, rest in ((one, other), (other, one)):
        is_wider = rest.get("properties", {}).keys() - closed.get("properties", {}) or "patternProperties" in rest
        if is_wider and closed.get("additionalProperties", True) is not True:
            raise _KeywordError(keyword, path, "one part has properties that the other's additionalProperties covers")
        if "items" in closed and "prefixItems" in rest:
            raise _KeywordError(keyword, path, "one part has items, and the other prefixItems")
    merged = dict(one)
    for key, value in other.items():
        ours = merged.setdefault(key, value)
        if ours == value:
            continue
        if key == "properties":
            merged[key] = ours | {
                name: {"allOf": [ours[name], each]} if name in ours else each for name, each in value.items()
            }
        elif key == "required":
            merged[key] = list(dict.fromkeys(ours + value))
        elif key == "items" and isinstance(ours, dict) and isinstance(value, dict):
            merged[key] = {"allOf": [ours, value]}
        elif key == "enum":
            merged[key] = [each for each in ours if each in value]
        elif key == "type" and (shared := _shared_types(_types(one), _types(other))):
            merged[key] = shared
        elif key.startswith(("min", "max")):
            merged[key] = max(ours, value) if key.startswith("min") else min(ours, value)
        else:
            raise _KeywordError(keyword, path, f"its parts differ in {key}")
    return merged


def _assertions(schema: Schema | bool, path: str) -> Schema:
    if schema is False:
        raise ValueError(f"the schema admits no value at {path}")
    return {} if schema is True else {key: value for key, value in schema.items() if key in _ASSERTIONS}


def _values(node: Schema) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _types(node: Schema) -> list[str]:
    """The stated types, else those that the keywords speak of."""
    stated = node.get("type") or [kind for kind, keywords in _KEYWORDS_OF.items() if node.keys() & keywords]
    return [stated] if isinstance(stated, str) else stated


def _shared_types(ours: list[str], theirs: list[str]) -> list[str]:
    def admits(kinds: list[str], kind: str) -> bool:
        return kind in kinds or (kind == "integer" and "number" in kinds)

    return [kind for kind in dict.fromkeys(ours + theirs) if admits(ours, kind) and admits(theirs, kind)]


def _is_closed(node: Schema) -> bool:
    """Whether only named properties are generated. Where some are named, others must be asked for."""
    wants_more = "properties" not in node or node.get("minProperties", 0) > len(node["properties"])
    others = node.get("additionalProperties", node.get("unevaluatedProperties", wants_more))
    return others is False and not node.get("patternProperties")


def _any_of(branches: list[Schema]) -> Schema:
    return branches[0] if len(branches) == 1 else {"anyOf": branches}
