"""A request's progress, from its prompt to its last token."""

import secrets
import sys
from array import array
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import msgspec

from scheduling.outbox import Channel
from scheduling.reader import Reader
from scheduling.sampling import Sampling

NO_TOKEN = -1  # the id at a position that was given as a row


class Insert(msgspec.Struct, frozen=True):
    """Input rows that stand in place of the tokens' embeddings."""

    positions: Sequence[int]  # ascending
    digest: bytes  # of everything that decides the rows
    content: Any  # the rows as a float32 array, or media for the runner to encode


class TextStream(Protocol):
    """Turns a request's tokens into text, holding back whatever may yet become a stop string."""

    stopped: bool

    def push(self, token_id: int) -> str: ...

    def finish(self, reason: str) -> str:
        """The text still held back."""


class Request:
    def __init__(
        self,
        request_id: str,
        prompt_token_ids: Sequence[int],
        sampling: Sampling,
        readers: Sequence[Reader],
        *,
        stop_token_ids: Collection[int] = (),
        text: TextStream | None = None,
        inserts: Sequence[Insert] = (),
        steers: Sequence[Any] = (),
        constraint: Any = None,
        depth: int | None = None,
        marks: Sequence[tuple[int, bytes]] = (),
        open_ended: bool = False,
    ) -> None:
        self.request_id = request_id
        self.token_ids = list(prompt_token_ids)  # the prompt, then each token as its step is collected
        self.num_prompt_tokens = len(prompt_token_ids)
        self.sampling = sampling
        self.readers = readers  # the first is the request's own
        self.stop_token_ids = stop_token_ids
        self.text = text
        self.seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self.inserts = inserts
        self.steers = steers  # these two are the runner's business
        self.constraint = constraint
        self.depth = depth  # the last layer that is needed, if the rest can be skipped
        # Whatever besides tokens shapes the rows, each from some position on. The prefix cache must tell them apart.
        self.marks = [*marks, *((insert.positions[0], insert.digest) for insert in inserts)]
        if depth is not None:
            self.marks.append((0, b"depth %d" % depth))

        self.open_ended = open_ended  # it samples nothing, and its input grows through `Scheduler.extend`
        self.max_length = self.num_prompt_tokens + (0 if open_ended else sampling.max_tokens)
        self.end_position = self.num_prompt_tokens  # the number of positions to compute in all
        if open_ended:
            self.end_position = sys.maxsize
        elif sampling.max_tokens:
            self.end_position = self._end_for(self.max_length)
        self.stop_reason: str | None = None  # set by the last token, whose own row may still be owed
        self.finished = False

        # Advanced at launch. Under overlap they run ahead of `token_ids`.
        self.num_computed_tokens = 0
        self.num_known_tokens = self.num_prompt_tokens
        self.num_scored_tokens = 1 if sampling.prompt_logprobs is not None else self.num_prompt_tokens
        # Advanced at collect.
        self.num_collected_positions = 0

        self.block_ids = array("i")  # so that a runner can pack block tables without touching each id
        self.arrival = 0
        self.last_step = -1

    def append(self, token_id: int) -> str:
        """Take a sampled token, check every stop, and return the text that is safe to publish."""
        self.token_ids.append(token_id)
        text = ""
        if token_id in self.stop_token_ids:
            self.stop_reason = "stop"
        elif self.text is not None:
            text = self.text.push(token_id)
            if self.text.stopped:
                self.stop_reason = "stop"
        if self.stop_reason is None and len(self.token_ids) >= self.max_length:
            self.stop_reason = "length"
        if self.stop_reason is not None:
            self.max_length = len(self.token_ids)
            self.end_position = self._end_for(self.max_length)
        return text

    @property
    def is_starved(self) -> bool:
        return self.open_ended and self.num_computed_tokens == self.num_known_tokens

    def blocker(self) -> Channel | None:
        """A channel whose lack of credit keeps this request from running."""
        return next((reader.channel for reader in self.readers if reader.is_blocked()), None)

    def _end_for(self, length: int) -> int:
        # The last token is fed back only to get its row.
        return length if self.readers[0].include_last else length - 1
