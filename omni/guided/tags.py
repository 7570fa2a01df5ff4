"""xgrammar's structural tags: their older form, and the schemas and token names inside them."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from xgrammar import StructuralTag

from omni.guided.any_order import with_marked_objects
from omni.guided.patterns import MAX_WHITESPACE, with_safe_escapes
from omni.guided.schema import enforceable
from omni.guided.validation import is_json, is_strict

Format = dict[str, Any]

_SOURCE_FIELDS = {"regex": "pattern", "grammar": "grammar"}
_TOKEN_FIELDS = ("exclude_tokens", "trigger_tokens")


def format_of(tag: dict[str, Any]) -> Format:
    """The tag's format, checked, with every default filled in."""
    try:
        if "structures" in tag:
            tags = list(map(_tag_of, tag["structures"]))
            tag = {"format": {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}}
        return StructuralTag.model_validate(tag).format.model_dump(exclude_none=True)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"structural_tag is invalid at {place}: {first['msg']}") from None
    except (KeyError, TypeError):
        raise ValueError("structural_tag needs triggers, and in each of its structures begin, schema and end") from None


def _tag_of(structure: dict[str, Any]) -> Format:
    content = {"type": "json_schema", "json_schema": structure["schema"]}
    return {"begin": structure["begin"], "content": content, "end": structure["end"]}


def enforceable_format(part: Any, token_id_of: Callable[[str], int]) -> Any:
    """The same format, with its schemas rewritten, its whitespace bounded and its tokens given by id."""

    def resolve(token: int | str) -> int:
        return token_id_of(token) if isinstance(token, str) else token

    if isinstance(part, list | tuple):
        return [enforceable_format(each, token_id_of) for each in part]
    if not isinstance(part, dict):
        return part
    if "json_schema" in part:
        bound = {"max_whitespace_cnt": MAX_WHITESPACE} if part["type"] == "json_schema" else {}
        schema = enforceable(part["json_schema"])
        is_ordered = is_strict(part["json_schema"]) or not is_json(part)
        return bound | part | {"json_schema": schema if is_ordered else with_marked_objects(schema)}
    part = {key: enforceable_format(value, token_id_of) for key, value in part.items()}
    if key := _SOURCE_FIELDS.get(part["type"]):
        part[key] = with_safe_escapes(part[key])
    if part["type"] == "token":
        part["token"] = resolve(part["token"])
    if part["type"] == "token_dispatch":
        part["rules"] = [[resolve(token), content] for token, content in part["rules"]]
    return part | {key: list(map(resolve, part[key])) for key in _TOKEN_FIELDS if key in part}
