"""The requests whose captures have gradients, from their last token until their last row has gone out.

Such a request first runs as any other, but is sent no rows, and its `finish_reason` is held back. Once there is memory,
a request of the queue's own reads the whole sequence's rows, from the caches where it can. Then the backward pass runs
in slices between steps, and the states go out with their gradients.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from omni.config import MB
from omni.options.sampling import Sampling
from omni.program.computation import Computation
from omni.program.gradient import GradientQuery, before
from omni.program.gradient_rows import GradientRows
from omni.program.readout import Readout, deepest_layer
from scheduling.capture import ENDLESS
from scheduling.delivery.chunks import ChunkBatch, Details
from scheduling.delivery.outbox import Channel, Outbox
from scheduling.delivery.reader import Reader
from scheduling.fair_queue import FairQueue
from scheduling.request import RequestState
from scheduling.splitter import OVERFLOW, StepOutput

logger = logging.getLogger(__name__)

_SENT_AT_ONCE = 8 * MB  # between two steps
_NO_LIMIT = 2**60


class Loop(Protocol):
    """What the queue needs of the step loop."""

    def start(self, request: RequestState, computation: Computation) -> None: ...

    def stop(self, request: RequestState, reason: str) -> None: ...

    def go_back(self, requests: Sequence[GradientRows], weights_version: int) -> Iterator[float]:
        """Yields the cost of each slice of the work, in rows, before it does that slice."""


@dataclass(eq=False)
class _Job:
    request: RequestState
    computation: Computation
    query: GradientQuery
    extra_keys: Sequence[tuple[int, bytes]]  # of its request, without its computation's
    finish_reason: str = ""
    num_sent: int = 0  # of its rows
    # The rest lasts only while it holds memory.
    num_bytes: int = 0
    rows: GradientRows | None = None
    forward: RequestState | None = None
    reading: dict[Reader, Readout] = field(default_factory=dict)

    @property
    def channel(self) -> Channel:
        return self.request.readers[0].channel

    @property
    def num_positions(self) -> int:
        """As many as its request computed for its own reader."""
        request = self.request
        return max(request.num_prompt_tokens, len(request.token_ids) - (not request.readers[0].include_last))

    @property
    def captured(self) -> Sequence[int]:
        positions, keeps = before(self.query.positions, self.num_positions), self.query.keeps
        return positions if keeps is None else list(filter(keeps, positions))


class GradientQueue:
    def __init__(
        self,
        loop: Loop,
        outbox: Outbox,
        publish: Callable[[StepOutput], None],
        *,
        max_bytes: int,
        max_rows: int,
        num_layers: int,
    ) -> None:
        """`max_rows` is a step's budget. Short requests go back together, up to that many rows."""
        self.num_bytes = 0
        self._loop, self._outbox, self._publish = loop, outbox, publish
        self._max_bytes, self._max_rows, self._num_layers = max_bytes, max_rows, num_layers
        unlimited = Outbox(_NO_LIMIT, _NO_LIMIT, credit=outbox.credit)
        self._channel = Channel(unlimited, unlimited.new_share())  # of its own readers
        self._jobs: dict[Reader, _Job] = {}  # by each one's request's own reader, in order of arrival
        self._by_own_reader: dict[Reader, _Job] = {}
        # A job passes through these in turn.
        self._waiting: set[_Job] = set()
        self._turns: FairQueue[_Job] = FairQueue()  # of those, and of some that have ended since
        self._ready: list[_Job] = []
        self._going_back: list[_Job] = []
        self._sending: list[_Job] = []
        self._slices: Iterator[float] = iter(())
        self._next_cost = 0.0

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_past_forward(self) -> int:
        return len(self._ready) + len(self._going_back) + len(self._sending)

    @property
    def oldest_version(self) -> int:
        return next((job.request.weights_version for job in self._jobs.values()), ENDLESS)

    def add(self, request: RequestState, computation: Computation, query: GradientQuery) -> None:
        self._jobs[request.readers[0]] = job = _Job(request, computation, query, request.extra_keys)
        if not (request.max_tokens or request.scores_prompt or request.readers[1:]):  # no one needs it to run
            self._loop.start(request, computation)
            self._loop.stop(request, "length")
            return
        # No one takes these rows now. But they then lie in the state cache, and the prompt is computed only once.
        reading = self._readers(job, request.num_prompt_tokens) if request.max_tokens else {}
        request.readers = [*request.readers, *reading]
        readouts = {**computation.readouts, **{each.format.key: each for each in reading.values()}}
        self._loop.start(request, replace(computation, readouts=readouts))

    def end(self, request: RequestState, reason: str, error: str | None = None) -> None:
        """Wherever it is. Harmless for a request that isn't here."""
        if job := self._jobs.get(request.readers[0]):
            self._forget(job)
            if error is not None:
                self._fail(job, RuntimeError(error))
            elif not job.channel.ended:
                self._put(job, [], job.query.format.no_rows, {"finish_reason": reason})

    def intercept(self, output: StepOutput) -> StepOutput:
        """What is left of a step's output for the clients."""
        if not self._jobs:
            return output
        chunks, sent = output.chunks, []
        for index, reader in enumerate(output.readers):
            details = chunks.details.get(index, Details())
            if reader.channel is not self._channel:
                sent.append(index)
                self._note_end(reader, details)
            elif job := self._by_own_reader.get(reader):
                self._keep(job, reader, chunks.positions[index], chunks.rows(index), "finish_reason" in details)
        errors = [(reader, error) for reader, error in output.errors if reader.channel is not self._channel]
        errors += [(job.request.readers[0], e) for own, e in output.errors if (job := self._by_own_reader.get(own))]
        if len(sent) == len(chunks):
            return output._replace(errors=errors)
        return StepOutput(chunks.take(sent), [output.readers[index] for index in sent], errors)

    def advance(self, *, has_turn: bool) -> tuple[bool, float]:
        """In its turn, it runs the slices that fit a step, or one. Gives whether it is busy, and their cost."""
        spent, has_admitted = 0.0, self._admit()
        # No more than these requests' own prompts would take of a step.
        budget = min(self._max_rows, sum(job.num_positions for job in (*self._going_back, *self._ready)))
        while has_turn and (self._going_back or self._begin_going_back()):
            if spent and spent + self._next_cost > budget:
                break
            spent += self._next_cost
            self._run_slice()
        has_sent = self._send()
        return bool(has_admitted or has_sent or self._ready or self._going_back), spent

    def _note_end(self, reader: Reader, details: Details) -> None:
        if (job := self._jobs.get(reader)) and "finish_reason" in details:
            if details["finish_reason"] in ("stop", "length"):
                job.finish_reason = details.pop("finish_reason")
                self._wait(job)
            else:
                self._forget(job)

    def _readers(self, job: _Job, num_positions: int) -> dict[Reader, Readout]:
        query, captured = job.query, before(job.query.positions, num_positions)
        readers = {each.reader(self._channel, range(num_positions)): each for each in query.saved}
        return readers | {query.readout.reader(self._channel, captured, job.query.keeps): query.readout}

    def _admit(self) -> bool:
        """A step's worth at a time, and only while the backward pass would soon have nothing to do."""
        num_rows, has_admitted = sum(job.num_positions for job in self._ready), False
        while self._waiting and num_rows < self._max_rows:
            if (job := self._turns.first()) not in self._waiting:
                self._turns.pop()
                continue
            captured = job.captured
            if not self._make_room(num_bytes := job.query.memory(job.num_positions, len(captured))):
                break
            self._waiting.remove(self._turns.pop())
            self.num_bytes, job.num_bytes = self.num_bytes + num_bytes, num_bytes
            self._start_forward(job, captured)
            num_rows, has_admitted = num_rows + job.num_positions, True
        while self._turns and not self._waiting:
            self._turns.pop()
        return has_admitted

    def _make_room(self, num_bytes: int) -> bool:
        """A stalled reader's rows are computed again once it reads on, so that no stream waits for another's reader."""
        now = self._outbox.clock()
        for job in [each for each in self._sending if each.channel.is_stalled(now)]:
            if self.num_bytes + num_bytes > self._max_bytes:
                self._release(job)
                job.channel.when_credited(lambda job=job: self._wait(job))  # type: ignore[misc]
        return self.num_bytes + num_bytes <= self._max_bytes

    def _wait(self, job: _Job) -> None:
        if (request := job.request).readers[0] in self._jobs:
            self._waiting.add(job)
            self._turns.put(job, request.tenant, request.priority, job.num_positions)

    def _start_forward(self, job: _Job, captured: Sequence[int]) -> None:
        request, token_ids = job.request, job.request.token_ids[: job.num_positions]
        job.reading = self._readers(job, len(token_ids))
        self._by_own_reader |= dict.fromkeys(job.reading, job)
        computation = Computation(
            request.request_id,
            token_ids,
            Sampling(),
            input_rows=job.computation.input_rows,
            second_text=job.computation.second_text,
            edits=job.computation.edits,
            readouts={each.format.key: each for each in job.reading.values()},
            adapter=job.computation.adapter,
            last_layer=None if request.max_tokens else deepest_layer(job.reading.values(), self._num_layers),
        )
        job.rows = GradientRows(job.query, computation, captured)
        same = {"runs": request.runs, "extra_keys": job.extra_keys, "weights_version": request.weights_version}
        same |= {"tenant": request.tenant, "priority": request.priority, "on_admitted": request.on_admitted}
        job.forward = RequestState(request.request_id, token_ids, 0, list(job.reading), **same)  # type: ignore[arg-type]
        self._loop.start(job.forward, computation)

    def _keep(self, job: _Job, reader: Reader, positions: list[int], rows: np.ndarray | None, is_last: bool) -> None:
        if positions and job.rows is not None and rows is not None:
            job.rows.keep(job.reading[reader], positions, rows)
        if is_last:
            del job.reading[reader], self._by_own_reader[reader]
            self._ready += [] if job.reading else [job]

    def _begin_going_back(self) -> bool:
        """With the request that has been ready longest, and its like."""
        room, first = self._max_rows, next(iter(self._ready), None)
        for job in list(self._ready):
            if job is first or (
                job.query.reruns.is_packed and job.num_positions <= room and _kind(job) == _kind(first)
            ):
                self._ready.remove(job)
                self._going_back.append(job)
                room -= job.num_positions
        if first is not None:
            rows = [job.rows for job in self._going_back if job.rows is not None]
            self._slices, self._next_cost = self._loop.go_back(rows, first.request.weights_version), 0.0
        return first is not None

    def _run_slice(self) -> None:
        try:
            if (cost := next(self._slices, None)) is not None:
                self._next_cost = cost
                return
        except Exception as fault:
            logger.exception("a backward pass failed")
            for job in list(self._going_back):
                self._fail(job, RuntimeError(f"the backward pass failed: {type(fault).__name__}: {fault}"))
        for job in self._going_back:
            assert job.rows is not None
            job.rows.saved.clear()
            self.num_bytes, job.num_bytes = self.num_bytes - job.num_bytes + job.rows.owed.nbytes, job.rows.owed.nbytes
        self._sending += self._going_back
        self._going_back = []

    def _send(self) -> bool:
        allowance = _SENT_AT_ONCE
        for job in list(self._sending):
            if job.rows is None or allowance <= 0:
                continue
            row_bytes, first = job.query.format.row_bytes, job.num_sent
            (credit,) = self._outbox.credit.affordable_rows(np.array([job.channel.slot]), np.array([row_bytes]))
            if not credit:
                job.channel.note_blocked()
                continue
            job.num_sent = min(len(job.rows.positions), first + min(credit, max(1, allowance // row_bytes)))
            allowance -= max(1, job.num_sent - first) * row_bytes
            self._send_rows(job, job.rows.positions[first : job.num_sent], job.rows.owed[:, first : job.num_sent])
        return allowance < _SENT_AT_ONCE

    def _send_rows(self, job: _Job, positions: np.ndarray, rows: np.ndarray) -> None:
        assert job.rows is not None and job.query.format.no_rows is not None
        with np.errstate(over="ignore"):
            sent = rows.astype(job.query.format.no_rows.dtype, order="C")
        if len(spoiled := positions[np.isnan(rows).any(axis=(0, 2))]):
            self._fail(job, RuntimeError(f"a state or its gradient is NaN at position {spoiled[0]}"))
        elif sent.dtype != rows.dtype and np.isinf(sent).any():
            self._fail(job, OverflowError(OVERFLOW))
        elif job.num_sent < len(job.rows.positions):
            self._put(job, positions.tolist(), sent, {})
        else:
            self._forget(job)
            self._put(job, positions.tolist(), sent, {"finish_reason": job.finish_reason})

    def _put(self, job: _Job, positions: list[int], rows: np.ndarray | None, details: Details) -> None:
        chunk = ChunkBatch([[]], [""], [positions], [0], [0], [rows], {0: details} if details else {})
        self._publish(StepOutput(chunk, [job.request.readers[0]], []))

    def _fail(self, job: _Job, error: Exception) -> None:
        self._forget(job)
        self._publish(StepOutput(ChunkBatch(), [], [(job.request.readers[0], error)]))

    def _forget(self, job: _Job) -> None:
        self._release(job)  # first, since the end of its forward pass must be intercepted
        self._jobs.pop(job.request.readers[0], None)

    def _release(self, job: _Job) -> None:
        for jobs in self._waiting, self._ready, self._going_back, self._sending:
            if job in jobs:
                jobs.remove(job)
        for reader in job.reading:
            del self._by_own_reader[reader]
        if job.forward is not None:
            self._loop.stop(job.forward, "abort")
        if not self._going_back:
            self._slices = iter(())
        self.num_bytes -= job.num_bytes
        job.num_bytes, job.rows, job.forward, job.reading = 0, None, None, {}


def _kind(job: _Job | None) -> object:
    return job and (job.request.weights_version, job.query.segments)
