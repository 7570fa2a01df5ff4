"""A request can't be parked inside SGLang, so it waits here until its whole output fits the byte budget."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np

from omni.config import MB
from omni.options.sampling import Sampling
from omni.transport.messages import Options
from scheduling.delivery.chunks import LOGPROB_BYTES, ChunkBatch, count_logprobs
from scheduling.delivery.credit import ByteLimit
from scheduling.delivery.outbox import Channel, Outbox
from scheduling.delivery.reader import Reader, RowFormat
from scheduling.request import RequestState, RequestTable
from scheduling.splitter import StepOutput

# A waiting request has no chunk whose acknowledgement would show a reader, so it is sent empty ones. One is too few:
# a consumer that merges streams takes a chunk from each before it finds that it can't pass the chunk on.
NUM_PROBES = 2
# SGLang gets a queue as long as its batch: enough to refill it, without reserving bytes for a long wait.
_ADMITTED_PER_SLOT = 2


def is_awaited(channel: Channel) -> bool:
    """Whether the reader of a request that has not started took its probes, and so is waiting for more.

    One tenant may have both streams that no one reads and streams that someone waits for.
    """
    return channel.next_seq >= NUM_PROBES and not channel.unacknowledged


def stalled_bytes(outbox: Outbox) -> Counter[ByteLimit]:
    """What stalled streams hold, by share. They are those that the outbox fails if the server runs out of room."""
    now = outbox.clock()
    held: Counter[ByteLimit] = Counter()
    for channel in outbox.channels:
        if channel.is_stalled(now):
            held[channel.share] += channel.window.used
    return held


def check_size(options: Options, row_format: RowFormat, num_prompt_tokens: int, share_bytes: int) -> None:
    """Refuse a request that could never be admitted."""
    size = _logprob_bytes(options, num_prompt_tokens)
    if (capture := options.capture) is not None:
        end = num_prompt_tokens + max(0, options.max_tokens - (not capture.include_last))
        size += bisect_left(capture.select(num_prompt_tokens), end) * row_format.row_bytes
    if size > share_bytes:
        raise ValueError(
            f"this request can return {size / MB:.4g} MB, which the SGLang backend must reserve at once, but a client "
            f"may hold {share_bytes / MB:.4g} MB (half of --max-buffered-mb): capture less, or lower max_tokens"
        )


def _logprob_bytes(options: Sampling, num_prompt_tokens: int) -> int:
    fixed = 1 + len(options.logprob_token_ids)
    number = options.max_tokens * (fixed + (options.logprobs or 0)) if options.wants_logprobs else 0
    if options.prompt_logprobs is not None:
        number += (num_prompt_tokens - 1) * (fixed + options.prompt_logprobs)
    return number * LOGPROB_BYTES


class _Reservation:
    """The bytes that a request must reserve. A lossy watcher reserves none: it loses what it has no credit for."""

    def __init__(self, request: RequestState, sampling: Sampling, table: RequestTable) -> None:
        self.request = request
        self.place = request.priority, request.serial
        logprob_bytes = _logprob_bytes(sampling, request.num_prompt_tokens)
        self._sizes = {
            reader: len(table.owed(reader)) * reader.format.row_bytes + logprob_bytes
            for reader in request.readers
            if reader.lossless
        }
        self.channel = request.readers[0].channel
        self.own_bytes = self._sizes[request.readers[0]]

    def sizes(self) -> dict[Reader, int]:
        """The request's own reader comes first."""
        return {reader: size for reader, size in self._sizes.items() if not reader.closed}

    def oversized_watchers(self) -> Iterator[tuple[Reader, str]]:
        """Those with whom it would not fit even an empty buffer, and why."""
        total = self.channel.total
        needed = Counter({self.channel.share: self.own_bytes, total: self.own_bytes})
        for reader, size in list(self.sizes().items())[1:]:
            share = reader.channel.share
            room = min(each.limit - needed[each] for each in (share, total))
            if size <= room:
                needed.update({share: size, total: size})
                continue
            yield (
                reader,
                f"this lossless watch needs {size / MB:.4g} MB for one request, which the SGLang backend must reserve "
                f"at once, but --max-buffered-mb leaves it {room / MB:.4g} MB: capture less, or use lossless=False",
            )

    def fits_watchers(self) -> bool:
        needed = Counter({self.channel.share: self.own_bytes})
        for reader, size in list(self.sizes().items())[1:]:
            channel = reader.channel
            needed[channel.share] += size
            if channel.share.used + needed[channel.share] > channel.share.limit:
                channel.note_blocked()  # a watcher that keeps requests waiting is failed in time
                return False
        return True


class _Queue:
    """One tenant's waiting requests, by priority. They may have many readers, so those that fit pass those that don't.

    Overtakers together leave room for each request that they passed. So it starts once the requests before it have
    been read, whatever comes after, and a client that reads in order can't deadlock.

    A request whose reader waits for it doesn't count the bytes of stalled streams, nor leave room for unread requests.
    """

    def __init__(self, share: ByteLimit) -> None:
        self.share = share
        self.reservations: dict[RequestState, _Reservation] = {}
        self._overtakers: set[_Reservation] = set()
        self._is_sorted = True

    def add(self, reservation: _Reservation) -> None:
        last = next(reversed(self.reservations), None)
        self._is_sorted &= last is None or last.priority <= reservation.request.priority
        self.reservations[reservation.request] = reservation

    def fitting(self, stalled: int) -> Iterator[_Reservation]:
        if not self._is_sorted:
            self.reservations = dict(sorted(self.reservations.items(), key=lambda each: each[0].priority))
            self._is_sorted = True
        share = self.share
        largest_parked = overtaken = 0
        has_parked_awaited = False  # among themselves they keep their order, or small ones would starve a large one
        for reservation in list(self.reservations.values()):
            size = reservation.own_bytes
            fits = share.used + size <= share.limit
            if largest_parked:
                fits = fits and overtaken + size + largest_parked <= share.limit
            else:
                overtaken = self._bytes_that_passed(reservation)
                fits = fits or share.used == overtaken  # their tokens, which no one reserves, can take its room
            if size and not fits and not has_parked_awaited and is_awaited(reservation.channel):
                fits = share.used - stalled + size <= share.limit
                has_parked_awaited = not fits
            if size and not fits:
                largest_parked = max(largest_parked, size)
                continue
            if not reservation.fits_watchers():
                return
            if largest_parked:
                self._overtakers.add(reservation)
                overtaken += size
            yield reservation

    def _bytes_that_passed(self, first: _Reservation) -> int:
        later = (each for each in self._overtakers if each.place > first.place)
        self._overtakers = {each for each in later if each.channel.window.used or not each.request.finished}
        return sum(each.channel.window.used for each in self._overtakers)


class Admission:
    """Tenants take turns by weight, each with its own queue, so one that has stopped reading holds back only itself."""

    def __init__(self, outbox: Outbox, table: RequestTable, num_slots: int) -> None:
        self._outbox = outbox
        self._table = table
        self._num_slots = num_slots
        self._stalled_bytes: Counter[ByteLimit] = Counter()
        self._queues: dict[int, _Queue] = {}  # by the tenant's slot
        self._waiting: set[RequestState] = set()
        self.num_parked = 0  # requests that waited for bytes when last tried

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: RequestState, sampling: Sampling) -> list[tuple[Reader, Exception]]:
        """Returns an error to publish for each watcher that would keep this request waiting for ever."""
        reservation = _Reservation(request, sampling, self._table)
        self._waiting.add(request)
        self._queues.setdefault(request.tenant_slot, _Queue(reservation.channel.share)).add(reservation)
        self._table.tenants.enqueue(request.tenant_slot)
        return [(reader, RuntimeError(error)) for reader, error in reservation.oversized_watchers()]

    def remove(self, request: RequestState) -> None:
        """Take a request out of its queue. Readers give their reservations back when they close."""
        if request in self._waiting:
            self._waiting.remove(request)
            del self._queues[slot := request.tenant_slot].reservations[request]
            if not self._queues[slot].reservations:
                del self._queues[slot]
                self._table.tenants.is_queued[slot] = False

    def admit(self, admitted: Collection[RequestState]) -> Iterator[tuple[RequestState, bool]]:
        """The requests to add to those that SGLang has, each with its output reserved, and whether it is owed a slot.

        One is owed a slot if its tenant has less than its weight's part of them, and others have some.
        """
        total, tenants = self._outbox.total, self._table.tenants
        self._stalled_bytes = stalled_bytes(self._outbox) if self.num_parked else Counter()
        total.wanted = self.num_parked = 0
        if not self._queues:
            return
        running = [request.tenant_slot for request in admitted]
        fitting: dict[int, Iterator[_Reservation]] = {}
        has_turn, parts = tenants.is_queued.copy(), tenants.parts_of(self._num_slots)
        while True:
            counts = tenants.totals(running_array := np.array(running, np.int64))
            is_owed = (counts + 1 <= parts) & (counts < len(running))
            has_room = len(running) < _ADMITTED_PER_SLOT * self._num_slots
            if (slot := tenants.first_in_line(running_array, has_turn & (is_owed | has_room))) is None:
                return
            queue = self._queues[slot]
            turn = fitting.setdefault(slot, queue.fitting(self._stalled_bytes[queue.share]))
            if (reservation := next(turn, None)) is None:
                self.num_parked, has_turn[slot] = self.num_parked + len(queue.reservations), False
                continue
            sizes = reservation.sizes()
            if total.used + sum(sizes.values()) > total.limit:
                # No one overtakes it, and the outbox fails stalled streams until it fits.
                total.wanted = sum(sizes.values())
                self.num_parked = len(self)
                return
            for reader, size in sizes.items():
                self._table.readers.reserve(reader, size)
            self.remove(reservation.request)
            has_turn[slot] = slot in self._queues
            running.append(slot)
            reservation.request.on_admitted()
            yield reservation.request, bool(is_owed[slot])

    def probes(self) -> StepOutput:
        """Empty chunks to publish, once, for each request that `admit` left waiting beside a stalled stream."""
        output = StepOutput(ChunkBatch(), [], [])
        for queue in self._queues.values() if self._stalled_bytes else ():
            for request, reservation in queue.reservations.items() if self._stalled_bytes[queue.share] else ():
                for _ in range(reservation.channel.next_seq, NUM_PROBES if reservation.own_bytes else 0):
                    output.chunks.extend(request.readers[0].empty_chunk())
                    output.readers.append(request.readers[0])
        return output

    def unread(self) -> list[RequestState]:
        """The waiting requests whose readers have left their probes unread."""
        now = self._outbox.clock()
        return [request for request in self._waiting if request.readers[0].channel.is_stalled(now)]

    def spend(self, output: StepOutput) -> None:
        """Call before publishing, which charges the chunks themselves."""
        chunks, readers = output.chunks, self._table.readers
        for index, reader in enumerate(output.readers):
            size = len(chunks.positions[index]) * reader.format.row_bytes
            size += LOGPROB_BYTES * count_logprobs(chunks.details[index]) if index in chunks.details else 0
            if size and not reader.closed:
                readers.reserve(reader, -min(size, int(readers.reserved_bytes[reader.slot])))
