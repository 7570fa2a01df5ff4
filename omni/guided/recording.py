"""The file that `omni replay` reads."""

from typing import Annotated, Any

import msgspec


class RecordedGrammar(msgspec.Struct):
    format: Any  # a structural tag's
    coverage: str  # "from_token_zero" if it covers the whole generation

    @property
    def covers_all(self) -> bool:
        return self.coverage == "from_token_zero"


class Case(msgspec.Struct):
    grammar: RecordedGrammar
    completion: str
    generation_token_ids: list[int]  # the completion's, then the stop token


class Recording(msgspec.Struct):
    model_id: str
    vocab_size: Annotated[int, msgspec.Meta(ge=1)]
    all_stop_token_ids: list[int]
    cases: dict[str, Case]
