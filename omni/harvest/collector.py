"""Rows to their hidden states, in order, each either whole or a failure with its reason."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from msgspec.structs import replace

from omni.client.chunks import Result
from omni.client.client import Client
from omni.errors import OmniError, PromptTooLongError, RequestError, ServerError, UnavailableError
from omni.harvest.corpus import Row
from omni.harvest.errors import HarvestError
from omni.harvest.formats.interface import Sample
from omni.harvest.manifest import Recipe, RowFailure
from omni.program.program import Program
from omni.tokenizer.assistant_tokens import AssistantTurns, Chat
from scheduling.capture import Capture
from scheduling.delivery.chunks import FILTERED

_TOKENIZING_THREADS = 32  # each only waits for the server


class Collector:
    def __init__(self, client: Client, recipe: Recipe, capture: Capture, program: Program | str | None = None) -> None:
        self._client = client
        self._recipe = recipe
        self._capture = capture
        self._program = program
        self._assistant_turns = AssistantTurns(self._tokenize)

    def samples(self, rows: Iterable[Row | RowFailure]) -> Iterator[Sample | RowFailure]:
        """Raises if the server drains or goes away: that is no fault of a row, and the next run tries it again."""
        waiting: deque[Row | RowFailure] = deque()

        def requests() -> Iterator[dict[str, Any]]:
            for row in self._prepared(rows):
                waiting.append(row)
                # `map` refuses an empty item in its place, so a row that has already failed keeps its turn.
                yield self._request(row) if isinstance(row, Row) else {}

        for outcome in self._client.map(requests(), return_exceptions=True):
            row = waiting.popleft()
            yield self._settle(row, outcome) if isinstance(row, Row) else row

    def mean_num_states(self, rows: list[Row | RowFailure]) -> float:
        """Positions captured for a row, if every reply runs to `max_tokens`."""
        with ThreadPoolExecutor(_TOKENIZING_THREADS) as pool:
            return sum(pool.map(self._num_states, rows)) / len(rows)

    def _tokenize(self, prompt: Any) -> list[int]:
        return prompt if isinstance(prompt[0], int) else self._client.tokenize(prompt, **self._media_options(prompt))

    def _media_options(self, prompt: Any) -> dict[str, Any]:
        has_media = isinstance(prompt[0], dict) and _has_media(prompt)
        return {"media_options": self._recipe.media_options} if has_media else {}

    def _num_states(self, row: Row | RowFailure) -> int:
        if isinstance(row, RowFailure):
            return 0
        try:
            length = len(self._tokenize(row.prompt)[: self._recipe.max_length])
        except RequestError:
            return 0
        if length + self._recipe.max_tokens > self._client.info().max_model_len:
            return 0
        end = length + max(self._recipe.max_tokens - (not self._capture.include_last), 0)
        media = range(length if self._media_options(row.prompt) else 0)  # most of such a prompt
        count = sum(position < end for position in self._capture.select(length, media)[:end])
        if self._recipe.positions == "assistant" and isinstance(prepared := self._prepare(row), Row):
            count += sum(prepared.loss_mask or ())
        return min(count, 1) if self._capture.pool else count

    def _prepared(self, rows: Iterable[Row | RowFailure]) -> Iterator[Row | RowFailure]:
        with ThreadPoolExecutor(_TOKENIZING_THREADS) as pool:
            ahead: deque[Future[Row | RowFailure]] = deque()
            for row in rows:
                ahead.append(pool.submit(self._prepare, row))
                while ahead and (ahead[0].done() or len(ahead) > 2 * _TOKENIZING_THREADS):
                    yield ahead.popleft().result()
            yield from (each.result() for each in ahead)

    def _prepare(self, row: Row | RowFailure) -> Row | RowFailure:
        """Give a chat its loss mask, and cut a long prompt."""
        limit = self._recipe.max_length
        if isinstance(row, RowFailure) or not (row.is_chat or limit):
            return row
        try:
            token_ids = self._tokenize(row.prompt)
            mask = self._assistant_turns.mask(row.prompt, token_ids) if row.is_chat else row.loss_mask
        except RequestError as error:
            if error.retryable:
                raise
            return RowFailure(row.number, str(error))
        if not (row.is_chat and _has_media(row.prompt)):
            return Row(row.number, token_ids[:limit], mask and mask[:limit])
        if limit and len(token_ids) > limit:
            return RowFailure(row.number, f"a chat with media can't be cut from {len(token_ids)} tokens to {limit}")
        return Row(row.number, row.prompt, mask)

    def _request(self, row: Row) -> dict[str, Any]:
        recipe = self._recipe
        request = {"prompt": row.prompt, "capture": self._capture, "max_tokens": recipe.max_tokens}
        request |= {"program": self._program, **self._media_options(row.prompt)}
        for name, option in ("capture", self._capture), ("program", self._program):
            wants_turns = isinstance(option, Capture | Program) and option.positions == "assistant"
            if wants_turns and row.loss_mask is not None:  # the server gets a chat as its token ids
                length, feeds_last = len(row.loss_mask), self._capture.include_last
                reply = range(length, length + recipe.max_tokens - (not feeds_last))
                request[name] = replace(request[name], positions=[*np.flatnonzero(row.loss_mask).tolist(), *reply])
        if recipe.temperature:  # a seed for each row, so that a resumed run draws the same replies
            request |= {"temperature": recipe.temperature, "seed": recipe.seed + row.number}
        return request

    def _settle(self, row: Row, outcome: Result | OmniError) -> Sample | RowFailure:
        if isinstance(outcome, ServerError):
            # A failed step fails all its requests, and perhaps only one was to blame.
            self._client.stats()
            (outcome,) = self._client.map([self._request(row)], return_exceptions=True)
        if isinstance(outcome, UnavailableError):
            raise outcome
        if isinstance(outcome, ServerError):
            self._client.stats()  # raises unless the server is still there
        if self._client.info().digest_of(self._program) != self._recipe.program_digest:
            raise HarvestError(f"the program {self._program!r} was replaced before row {row.number}: load it again")
        if isinstance(outcome, OmniError):
            hint = " (--max-length keeps a row's first tokens)" if isinstance(outcome, PromptTooLongError) else ""
            return RowFailure(row.number, f"{outcome}{hint}")
        if outcome.finish_reason == "abort":
            raise ServerError(f"the server aborted row {row.number}")
        if outcome.finish_reason == FILTERED:
            return RowFailure(row.number, f"a monitor stopped it ({FILTERED})")
        if outcome.weights_id != self._recipe.weights_id:
            raise HarvestError(
                f"the server's weights were updated before row {row.number}: a harvest has one model's states"
            )
        for subject, arrays in ("layer", outcome.hidden), ("the gradient of layer", outcome.gradients):
            for layer, rows in arrays.items():
                if not np.isfinite(rows).all():
                    return RowFailure(row.number, f"{subject} {layer} holds NaN or infinity in {rows.dtype}")
        return Sample(row.number, outcome, _whole_mask(row, outcome))


def _whole_mask(row: Row, result: Result) -> np.ndarray:
    """A reply always counts. A prompt with no mask of its own counts unless it only led to a reply."""
    prompt_mask = row.loss_mask or [not result.token_ids] * len(result.prompt_token_ids or ())
    return np.array(prompt_mask + [True] * len(result.token_ids), bool)


def _has_media(chat: Chat) -> bool:
    contents = (message.get("content") for message in chat)
    return any(part.get("type") != "text" for content in contents if isinstance(content, list) for part in content)
