"""One step, as plain arrays and ids: all that a runner needs besides what it was told when each request began."""

from typing import NamedTuple, Self

import msgspec
import numpy as np

from scheduling.batch import StepResult

# What the state cache keeps is as wide as a layer. So a plane is the name of a site, and the nth such piece of it.
Plane = tuple[str, int]


class Outcome(NamedTuple):
    """What each span came to, once its guesses were verified."""

    num_tokens: np.ndarray
    end_positions: np.ndarray


class Spans(NamedTuple):
    """One element for each request of a step. Frozen when the step is planned: with overlap, requests move on."""

    serials: np.ndarray  # which tell apart the requests that have had one slot
    slots: np.ndarray  # in the `RequestTable`, and the ids by which a runner knows the requests
    first_positions: np.ndarray
    end_positions: np.ndarray
    offsets: np.ndarray  # of the first row, in the packed batch
    samples: np.ndarray
    num_guesses: np.ndarray  # the last rows, which hold tokens that the runner guesses, and so are provisional

    @property
    def num_rows(self) -> np.ndarray:
        return self.end_positions - self.first_positions

    def bounds(self, index: int) -> tuple[int, int, int]:
        """One span's first position, end position and offset."""
        return int(self.first_positions[index]), int(self.end_positions[index]), int(self.offsets[index])

    def head(self, count: int) -> Self:
        return self if count == len(self.slots) else type(self)(*(column[:count] for column in self))

    def outcome(self, result: StepResult) -> Outcome:
        num_tokens, ends = self.samples.astype(np.int64), self.end_positions - self.num_guesses
        if len(result.num_accepted):
            accepted = np.asarray(result.num_accepted)
            if ((accepted < 0) | (accepted > self.num_guesses[self.samples])).any():
                raise ValueError(f"the result accepts {accepted} guesses, but its spans had {self.num_guesses}")
            num_tokens[self.samples] += accepted
            ends[self.samples] += accepted
        return Outcome(num_tokens, ends)


class Tap(msgspec.Struct):
    """A read of the rows that all readers of one format are owed, as `[layers, rows, width]`."""

    format_key: int
    positions: np.ndarray
    span_indices: np.ndarray
    rows: np.ndarray  # where the first of those positions lie in the packed batch
    cache_rows: np.ndarray | None = None  # [planes, rows]: where the others lie in the state cache
    sum_indices: np.ndarray | None = None  # if pooled: the row of the result that each row is added to

    @property
    def num_result_rows(self) -> int:
        return len(self.positions) if self.sum_indices is None else int(self.sum_indices[-1]) + 1


class CacheWrite(NamedTuple):
    """Rows of the batch to copy into the state cache, after the taps are read."""

    plane: Plane
    row: int
    cache_row: int
    num_rows: int


class ScoredRows(NamedTuple):
    """Rows of one span that each predict a prompt token that is owed its logprobs."""

    span_index: int
    first_position: int
    num_rows: int
    offset: int


class RecurrentCopy(NamedTuple):
    """Between two of a runner's states: first one for each running request, and then one for each snapshot."""

    source: int | None  # None empties the target
    target: int


class Plan(msgspec.Struct, kw_only=True):
    step: int
    weights_version: int  # of all its requests
    spans: Spans  # first those of `batch`, then those that only recall rows from the state cache
    batch: Spans
    # One element for each row of the batch.
    token_ids: np.ndarray
    positions: np.ndarray
    # Rows whose token is still on the device, and its place among the previous step's samples.
    pending_rows: np.ndarray
    pending_sources: np.ndarray
    # One element for each span of the batch.
    block_tables: np.ndarray
    running_indices: np.ndarray  # below `max_num_seqs`, for whatever a runner keeps between a request's steps
    taps: list[Tap]  # in the order of `StepResult.tapped`
    scored: list[ScoredRows] = []
    cache_writes: list[CacheWrite] = []
    # Of recurrent states, around the forward pass.
    copies_before: list[RecurrentCopy] = []
    copies_after: list[RecurrentCopy] = []

    @property
    def num_rows(self) -> int:
        return len(self.positions)
