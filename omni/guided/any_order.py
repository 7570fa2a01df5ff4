"""Lets the properties of a JSON object come in any order.

xgrammar either holds them to the schema's order, which loses an optional one that the model meant to write later, or
stops holding `required`. So an object goes to xgrammar as a marked array of its keys and values, and the rule that
comes back is replaced by one rule for each set of properties that may have been written.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from omni.guided.schema import Schema

_MAX_TRACKED = 6  # properties whose order is free and that come at most once: each doubles an object's rules
_MARK = "omni-properties-in-any-order"
_MARK_RULE = re.compile(rf'^(\w+) ::= \(\("\\"{_MARK}((?: \d+){{4}})\\""\)\)', re.MULTILINE)
_ARRAY_RULE = re.compile(r'^(\w+) ::= \(\("\[" (.*) "\]"\)\)$', re.MULTILINE)
_COMMA = re.compile(r' (", ?") ')
_TERM = re.compile(r"\w+(?:\{[^}]*\})?")  # a rule's name, and how often it repeats


class _Shape(NamedTuple):
    """An object's pairs are its required properties, its other named ones, and then those of any other name."""

    num_required: int
    num_tracked: int  # the first pairs. A state of the grammar is the set of those that were written, as bits
    least: int
    most: int

    def next_states(self, written: int, num_pairs: int) -> Iterator[tuple[int, int]]:
        """Each pair that may come next, and the state after it."""
        for index in range(self.num_tracked):
            bit = 1 << index
            is_due = self.num_tracked <= _MAX_TRACKED or written == bit - 1  # required ones, which no order can lose
            # What is required must still fit.
            if is_due and not written & bit and (written | bit | self._required).bit_count() <= self.most:
                yield index, written | bit
        yield from ((index, written) for index in range(self.num_tracked, num_pairs))

    def may_end(self, written: int) -> bool:
        return written & self._required == self._required and written.bit_count() >= self.least

    @property
    def _required(self) -> int:
        return (1 << self.num_required) - 1


def with_marked_objects(schema: Any) -> Any:
    """Of a schema that `enforceable` wrote. Its grammar must then go through `with_any_order`."""
    if isinstance(schema, list):
        return list(map(with_marked_objects, schema))
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key in node.keys() & {"anyOf", "items", "prefixItems", "additionalProperties"}:
        node[key] = with_marked_objects(node[key])
    for key in node.keys() & {"$defs", "properties", "patternProperties"}:
        node[key] = {name: with_marked_objects(each) for name, each in node[key].items()}
    return _marked(node) if node.get("properties") else node


def _marked(node: Schema) -> Schema:
    properties, required = node["properties"], set(node["required"])
    names = sorted(properties, key=lambda name: name not in required)
    pairs = [({"const": name}, properties[name]) for name in names]
    pairs += [({"type": "string", "pattern": key}, each) for key, each in node.get("patternProperties", {}).items()]
    if node["additionalProperties"] is not False:
        pairs.append((node.get("propertyNames") or _other_than(names), node["additionalProperties"]))
    num_tracked = max(len(required), min(len(names), _MAX_TRACKED))
    shape = _Shape(len(required), num_tracked, node.get("minProperties", 0), node.get("maxProperties", len(pairs)))
    is_counted = shape.least > len(required) or "maxProperties" in node
    if len(pairs) == 1 or (is_counted and len(pairs) > num_tracked):  # only in order can the untracked be counted
        return node
    items = [{"const": " ".join(map(str, (_MARK, *shape)))}, *(each for pair in pairs for each in pair)]
    definitions = {"$defs": node["$defs"]} if "$defs" in node else {}
    return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items), **definitions}


def _other_than(names: Iterable[str]) -> Schema:
    """A string that is none of these: it stops short of each, or parts from them, or goes on past one."""
    spelled = {tuple(rf"\u{{{ord(character):x}}}" for character in name) for name in names}
    following: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for name in spelled:
        for length in range(len(name) + 1):
            following[name[:length]].update(name[length : length + 1])
    ways = ["".join(start) for start in following if start not in spelled]
    for start, characters in following.items():
        ways.append("".join(start) + (f"[^{''.join(sorted(characters))}].*" if characters else ".+"))
    return {"type": "string", "pattern": f"^({'|'.join(sorted(ways))})$"}


def with_any_order(ebnf: str) -> str:
    shapes = {mark[1]: _Shape(*map(int, mark[2].split())) for mark in _MARK_RULE.finditer(ebnf)}

    def replaced(array: re.Match[str]) -> str:
        parts = _COMMA.split(array[2])
        # Each item is a rule. If the model chooses its whitespace, a rule for that stands on either side.
        first, *others = map(_TERM.findall, parts[::2])
        if not first or (mark := first[len(first) // 2]) not in shapes:
            return array[0]
        gap = first[0] if len(first) > 1 else ""
        items = [terms[len(terms) // 2] for terms in others]
        comma, colon = (f"{gap} {parts[1].replace(',', sign)} {gap}" for sign in ",:")
        pairs = [f"{key} {colon} {value}" for key, value in zip(items[::2], items[1::2], strict=True)]
        return "\n".join(_object_rules(array[1], pairs, comma, gap, shapes[mark]))

    rewritten = _ARRAY_RULE.sub(replaced, ebnf) if shapes else ebnf
    if _MARK in ebnf and rewritten == ebnf:  # or the model would have to write a marked array
        raise RuntimeError("this release of xgrammar prints its rules in a form that isn't known here")
    return rewritten


def _object_rules(name: str, pairs: list[str], comma: str, gap: str, shape: _Shape) -> Iterator[str]:
    def next_pairs(written: int) -> list[str]:
        return [f"{name}_pair{index} {name}_after{after}" for index, after in shape.next_states(written, len(pairs))]

    empty = ['"}"'] if shape.may_end(0) else []
    yield f'{name} ::= "{{" {gap} ({" | ".join(next_pairs(0) + empty)})'
    yield f"{name}_comma ::= {comma}"
    yield f'{name}_close ::= {gap} "}}"'
    yield from (f"{name}_pair{index} ::= {pair}" for index, pair in enumerate(pairs))
    states = [0]
    for written in states:  # it grows
        states += sorted({after for _, after in shape.next_states(written, len(pairs))} - set(states))
        more = [f"{name}_comma ({' | '.join(following)})"] if (following := next_pairs(written)) else []
        close = [f"{name}_close"] if shape.may_end(written) else []
        yield f"{name}_after{written} ::= {' | '.join(more + close)}"
