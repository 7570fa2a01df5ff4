"""A constraint on what a request may generate."""

from typing import Any

import msgspec


class Guide(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: str | None = None
