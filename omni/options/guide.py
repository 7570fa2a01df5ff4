"""A constraint on what a request may generate."""

from typing import Any

import msgspec

# A keyword at a schema's root. False asks only for the keywords that a grammar can hold, and so refuses none.
STRICT = "x-strict"

_KINDS = ("json", "regex", "choice", "grammar", "structural_tag")


class Guide(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A constraint on a reply. Pass it as the option `guide`.

    Set exactly one of `json` (a JSON Schema), `regex`, `choice` (a list of strings), `grammar` (EBNF or Lark) and
    `structural_tag` (xgrammar's format). With `json`, `whitespace_pattern` says what whitespace is allowed.
    """

    json: Any = None  # a JSON Schema: a dict, JSON text, or a pydantic or msgspec class
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # EBNF as llama.cpp writes it, or Lark
    structural_tag: Any = None  # xgrammar's, as a dict or JSON text
    whitespace_pattern: str | None = None  # what may stand between the parts of `json`

    def __post_init__(self) -> None:
        if isinstance(self.json, type):
            from_pydantic = getattr(self.json, "model_json_schema", None)
            self.json = from_pydantic() if from_pydantic else msgspec.json.schema(self.json)

    def checked(self) -> "Guide":
        """A copy that holds plain JSON values only, with JSON text parsed. Raises `ValueError`."""
        given = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"a guide takes exactly one of {', '.join(_KINDS)}: this one has {found}")
        kind = given[0]
        value = getattr(self, kind)
        if value in ("", []):
            raise ValueError(f"the guide's {kind} is empty: give one, or leave the guide out")
        if self.whitespace_pattern is not None and kind != "json":
            raise ValueError(f"whitespace_pattern applies to a JSON Schema, not to {kind}")
        if kind in ("json", "structural_tag"):
            value = _document(kind, value)
        return msgspec.structs.replace(self, **{kind: value})

    def check_size(self, limit_kb: float) -> None:
        size_kb = len(msgspec.json.encode(self)) / 1024
        if size_kb > limit_kb:
            raise ValueError(f"the guide has {size_kb:.0f} KB: the limit is {limit_kb:g} KB (--max-guide-kb)")


def _document(kind: str, value: Any) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(value if isinstance(value, str) else msgspec.json.encode(value))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the guide's {kind} is not valid JSON: {error}") from None
    if document is True and kind == "json":
        return {}
    if not isinstance(document, dict):
        raise ValueError(f"the guide's {kind} must be a JSON object, not {document!r:.40}")
    return document
