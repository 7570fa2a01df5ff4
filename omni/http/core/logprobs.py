"""Log-probabilities in each API's shape."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

from omni.http.core.errors import HttpError
from omni.http.core.pacing import pause
from omni.http.core.replies import JsonText, json_list
from omni.http.core.service import Service
from scheduling.batch import Logprobs

_LOWEST = -9999.0  # stands for minus infinity, which JSON lacks


class LogprobWriter:
    """For one choice. An entry holds the token, the top tokens of every option that asked, and `listed_ids`."""

    def __init__(self, service: Service, *, by_id: bool = False, listed_ids: Sequence[int] | None = None) -> None:
        self._service = service
        self._by_id = by_id
        self._listed_ids = listed_ids or ()
        self._text_offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    async def for_completion(
        self, token_ids: Sequence[int], entries: Sequence[Logprobs | None], top_count: int
    ) -> dict[str, JsonText]:
        spelling = await self._spell(token_ids, entries)

        def top(token_id: int, entry: Logprobs | None) -> dict[str, float] | None:
            named: dict[str, float] = {}
            for each, logprob in self._ranked(entry or {}, top_count, token_id):
                named.setdefault(self._name(each, spelling), logprob)
            return named or None

        def own(token_id: int, entry: Logprobs | None) -> float | None:
            return max(entry[token_id], _LOWEST) if entry else None

        def offset(token_id: int) -> int:
            start = self._text_offset
            self._text_offset += len(self._characters.decode(spelling[token_id]))
            return start

        return {
            "tokens": await json_list(self._name(token_id, spelling) for token_id in token_ids),
            "token_logprobs": await json_list(map(own, token_ids, entries)),
            "top_logprobs": await json_list(map(top, token_ids, entries)),
            "text_offset": await json_list(map(offset, token_ids)),
        }

    async def for_chat(
        self, token_ids: Sequence[int], entries: Sequence[Logprobs], top_count: int, *, with_ids: bool = False
    ) -> JsonText:
        """llama.cpp's shape is this one, `with_ids`."""
        spelling = await self._spell(token_ids, entries)

        def item(token_id: int, logprob: float) -> dict[str, Any]:
            fields = {"token": self._name(token_id, spelling), "bytes": list(spelling[token_id]), "logprob": logprob}
            return {"id": token_id, **fields} if with_ids else fields

        return await json_list(
            item(token_id, max(entry[token_id], _LOWEST))
            | {"top_logprobs": [item(*each) for each in self._ranked(entry, top_count)]}
            for token_id, entry in zip(token_ids, entries, strict=True)
        )

    async def for_tokens(self, token_ids: Sequence[int], entries: Sequence[Logprobs], top_count: int) -> JsonText:
        """vLLM's shape with no text. The sampled token leads the top ones, and has a rank only if it is among them."""
        _check_counts(token_ids, entries)

        def item(token_id: int, entry: Logprobs) -> dict[str, Any]:
            described = {
                each: {"token_id": each, "logprob": logprob, "rank": rank if rank <= top_count else None}
                for rank, (each, logprob) in enumerate(self._ranked(entry, top_count, token_id), 1)
            }
            own = described.pop(token_id)
            return own | {"top_logprobs": [own, *described.values()]}

        return await json_list(map(item, token_ids, entries))

    async def for_prompt(
        self, token_ids: Sequence[int], entries: Sequence[Logprobs | None], ranks: Sequence[int | None], top_count: int
    ) -> JsonText:
        """vLLM's shape. `ranks` are those of `token_ids`. A listed token outside the top has none."""
        spelling = await self._spell(token_ids, entries)
        if len(ranks) != len(entries):
            raise HttpError(503, f"a stage passed on {len(entries)} prompt_logprobs, but {len(ranks)} prompt_ranks")

        def items(token_id: int, entry: Logprobs, own_rank: int | None) -> dict[int, Any]:
            described = {
                each: {
                    "logprob": logprob,
                    "rank": rank if rank <= top_count else own_rank if each == token_id else None,
                    "decoded_token": self._name(each, spelling),
                }
                for rank, (each, logprob) in enumerate(self._ranked(entry, top_count, token_id), 1)
            }
            return {token_id: described[token_id]} | described  # vLLM's clients take the first as the prompt's own

        return await json_list(
            items(token_id, entry, rank) if entry else None
            for token_id, entry, rank in zip(token_ids, entries, ranks, strict=True)
        )

    async def _spell(self, token_ids: Sequence[int], entries: Sequence[Logprobs | None]) -> Mapping[int, bytes]:
        _check_counts(token_ids, entries)
        named = set(token_ids)
        for entry in filter(None, entries):
            named.update(entry)
            await pause()
        return await self._service.spell(named)

    def _ranked(self, entry: Logprobs, top_count: int, *kept_ids: int) -> list[tuple[int, float]]:
        kept = {*kept_ids, *self._listed_ids}
        ranked = enumerate(sorted(entry, key=entry.__getitem__, reverse=True))
        return [(each, max(entry[each], _LOWEST)) for rank, each in ranked if rank < top_count or each in kept]

    def _name(self, token_id: int, spelling: Mapping[int, bytes]) -> str:
        if self._by_id:
            return f"token_id:{token_id}"
        try:
            return spelling[token_id].decode()
        except UnicodeDecodeError:  # part of a character; OpenAI's form keeps such tokens apart
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling[token_id])


def _check_counts(token_ids: Sequence[int], entries: Sequence[Logprobs | None]) -> None:
    if len(token_ids) != len(entries):
        raise HttpError(503, f"a stage passed on {len(token_ids)} tokens, but {len(entries)} log-probabilities")
