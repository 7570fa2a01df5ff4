"""A request as the scheduler and the splitter know it. What changes on every step is in the `RequestTable`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, NamedTuple, Protocol

import numpy as np

from scheduling.capture import ENDLESS
from scheduling.delivery.chunks import Details
from scheduling.delivery.credit import CreditTable
from scheduling.delivery.reader import Reader
from scheduling.delivery.reader_table import Claims, ReaderTable
from scheduling.plan import Spans
from scheduling.table import Flags, Floats, Ints, Table
from scheduling.tenants import Tenant, TenantTable

_NO_READER = -1


class TextStream(Protocol):
    """Turns a request's tokens into text, holding back whatever may yet become a stop string."""

    stopped: bool

    def push(self, token_id: int) -> str: ...

    def finish(self, reason: str) -> str:
        """The text still held back."""


class TextReader(Protocol):
    def read(self, text: str, finish_reason: str | None) -> tuple[str, Details]:
        """The part of the new text that goes out as text, and what the rest of it means."""


class GateRows(NamedTuple):
    reader: Reader
    positions: list[int]
    rows: np.ndarray  # [layers, positions, width]


class Gate(Protocol):
    """Holds a request's output back until the rows that it is fed have cleared it, and may end the request."""

    closed_at: int | None  # the first position that must not go out
    texts: list[str]  # of each token that is held

    def inspect(self, fed: Sequence[GateRows]) -> None:
        """Take all that one step has for it."""

    def release(self, token_ids: list[int], details: Details, inspected_end: int) -> tuple[list[int], str]:
        """Hold a step's tokens and logprobs. Gives the cleared tokens and text, with their logprobs in `details`."""


@dataclass(eq=False)
class RequestState:
    request_id: str
    token_ids: list[int]  # the prompt, then each token as its step is collected
    max_tokens: int
    readers: Sequence[Reader] = ()  # the first is the request's own
    _: KW_ONLY
    tenant: Tenant = Tenant()  # noqa: RUF009
    priority: int = 0  # among its tenant's requests, the lowest goes first
    on_admitted: Callable[[], object] = lambda: None  # each time that it leaves the queue
    stop_token_ids: Collection[int] = ()
    check_token: Callable[[int, Sequence[int]], None] | None = None  # raises if it can't follow those before it
    text: TextStream | None = None
    text_reader: TextReader | None = None
    gate: Gate | None = None
    scores_prompt: bool = False
    runs: Sequence[range] = ()  # of positions that see one another, so that no span may end inside one
    origin: int = 0  # the positions before it are a run that an encoder reads, and its blocks are of use only together
    # Whatever besides tokens shapes the rows, each from some position on. Block hashes cover them.
    extra_keys: Sequence[tuple[int, bytes]] = ()
    weights_version: int = 0  # it keeps the one that it began on
    num_fed: int = ENDLESS  # the positions that have their input at first. `Scheduler.feed` raises it
    row_cost: float = 1.0  # what a row takes of a step's token budget
    scoring_cost: float = 0.0  # and how much more while the prompt is scored

    def __post_init__(self) -> None:
        self.token_ids = list(self.token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.slot = self.serial = self.tenant_slot = -1
        self.num_scored_tokens = self.origin if self.scores_prompt else self.num_prompt_tokens
        self.has_prompt_logprobs = False  # whether any have gone out
        self.stopped = False  # by a stop token or string. The last token's own row may still be owed
        self.finished = False

    def run_around(self, position: int) -> range:
        """The positions that must be computed together with this one."""
        return next((run for run in self.runs if position in run), range(position, position + 1))

    def append(self, token_ids: list[int]) -> str:
        """Take sampled tokens, and delete from the list any that follow a stop. Gives the text that is safe to send."""
        text, first = "", len(self.token_ids)
        for token_id in token_ids:
            if self.check_token is not None:
                self.check_token(token_id, self.token_ids)
            self.token_ids.append(token_id)
            piece = ""
            if token_id in self.stop_token_ids:
                self.stopped = True
            elif self.text is not None:
                piece = self.text.push(token_id)
                self.stopped = self.text.stopped
            if self.gate is None:
                text += piece
            else:
                self.gate.texts.append(piece)
            if self.stopped:
                del token_ids[len(self.token_ids) - first :]
                break
        return text


class RequestTable(Table):
    """Every unfinished request's counts and limits. The scheduler and the splitter share one table."""

    tenant_slot: Ints
    priority: Ints
    num_prompt_tokens: Ints
    max_length: Ints  # of the prompt and the reply
    end_position: Ints  # the number of positions to compute in all
    num_fed: Ints  # and how many of them have their input
    weights_version: Ints
    has_runs: Flags  # of positions that see one another
    has_details: Flags  # on every step, since its text is read for details or held by a gate
    reader_slots: Annotated[np.ndarray, (np.int64, (1,))]  # widened for the request with the most readers
    # Advanced when a step is collected.
    num_tokens: Ints
    last_token_id: Ints
    # The scheduler's own, advanced when a step is planned. Under overlap they run ahead of the two above.
    num_known_tokens: Ints
    num_computed_tokens: Ints
    num_cached_tokens: Ints  # below this, positions are recalled from the state cache
    next_snapshot: Ints  # a span must end here, for its recurrent state to be copied
    num_offered: Ints  # the most guesses that its next span may carry
    sample_index: Ints  # its place among the samples of its last step
    last_step: Ints
    row_cost: Floats
    running_index: Ints  # its row in the block tables
    has_overtaken: Flags  # it was admitted past another tenant's request, which didn't fit
    is_parked: Flags  # running, but out of credit or of input

    def __init__(self, credit: CreditTable) -> None:
        super().__init__()
        self.readers = ReaderTable(credit)
        self.tenants = TenantTable()

    def add(self, request: RequestState) -> None:
        request.tenant_slot = self.tenants.join(request.tenant)
        request.slot = self.insert(
            request,
            tenant_slot=request.tenant_slot,
            priority=request.priority,
            num_prompt_tokens=request.num_prompt_tokens,
            num_tokens=len(request.token_ids),
            num_known_tokens=len(request.token_ids),
            last_token_id=request.token_ids[-1] if request.token_ids else 0,
            num_fed=request.num_fed,
            weights_version=request.weights_version,
            has_runs=bool(request.runs),
            has_details=request.text_reader is not None or request.gate is not None,
            reader_slots=_NO_READER,
            last_step=-1,
            row_cost=request.row_cost + request.scoring_cost,
        )
        request.serial = int(self.serial[request.slot])
        if (missing := len(request.readers) - self.reader_slots.shape[1]) > 0:
            self.reader_slots = np.pad(self.reader_slots, ((0, 0), (0, missing)), constant_values=_NO_READER)
        for index, reader in enumerate(request.readers):
            self.readers.add(reader)
            self.reader_slots[request.slot, index] = reader.slot
        self.limit_length(request, min(request.num_prompt_tokens + request.max_tokens, ENDLESS - 1))

    def limit_length(self, request: RequestState, length: int) -> None:
        """The last token is fed back only to get its row, and only for a reader that asks for that."""
        self.max_length[request.slot] = length
        end = max(length - 1, request.num_prompt_tokens)
        self.end_position[request.slot] = length if any(each.include_last for each in request.readers) else end
        for reader in request.readers:
            if not reader.closed:
                stop = length if reader.include_last else end
                self.readers.stop_position[reader.slot] = min(self.readers.stop_position[reader.slot], stop)

    def remove(self, request: RequestState) -> None:
        """Whatever steps in flight bring for it is then ignored. Harmless if it has finished."""
        if not request.finished:
            request.finished = True
            for reader in request.readers:
                self.close_reader(request, reader)
            self.tenants.leave(request.tenant_slot)
            self.delete(request.slot)

    def close_reader(self, request: RequestState, reader: Reader) -> None:
        if not reader.closed:
            self.readers.remove(reader)
            self.reader_slots[request.slot, request.readers.index(reader)] = _NO_READER

    def owed(self, reader: Reader, start: int = 0, stop: int = ENDLESS) -> Sequence[int]:
        """The reader's unclaimed positions in `start..stop`."""
        unclaimed = self.readers.owed(reader)
        return reader.positions_in(max(start, unclaimed.start), min(stop, unclaimed.stop))

    def readers_of(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slot of each open reader of these requests, and its request's index among them."""
        reader_slots = self.reader_slots.take(slots, axis=0)
        is_open = reader_slots != _NO_READER
        return reader_slots[is_open], is_open.nonzero()[0]

    def spans(self, slots: np.ndarray, first_positions: np.ndarray, ends: np.ndarray, offsets: np.ndarray) -> Spans:
        """A span samples if it reaches the request's last token, and any rows past that are guesses."""
        known = self.num_known_tokens[slots]
        samples, num_guesses = (ends >= known) & (known < self.max_length[slots]), np.maximum(ends - known, 0)
        return Spans(self.serial[slots], slots, first_positions, ends, offsets, samples, num_guesses)

    def claim(self, spans: Spans) -> Claims:
        return self.readers.claim(*self.readers_of(spans.slots), spans)
