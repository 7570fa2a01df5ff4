"""Splits each step's packed tokens and rows into chunks for each reader, by spans alone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scheduling.batch import StepResult
from scheduling.delivery.chunks import FILTERED, ChunkBatch, Details
from scheduling.delivery.reader import Reader, RowFormat
from scheduling.delivery.reader_table import Claims
from scheduling.plan import Spans
from scheduling.request import GateRows, RequestState, RequestTable
from scheduling.table import as_lists, indices_of, starts_of

OVERFLOW = 'a state overflows float16, whose largest value is 65504: ask for "bfloat16" or "float32"'
_NAN = "the program gave NaN at position {}, in a captured site or in an edit before it"


class StepOutput(NamedTuple):
    chunks: ChunkBatch
    readers: list[Reader]  # of each chunk
    errors: list[tuple[Reader, Exception]]  # the streams that must fail, after their chunks


class _News:
    """What a step brought each span's request, whoever reads it."""

    def __init__(self, requests: np.ndarray, spans: Spans, result: StepResult) -> None:
        self.requests: list[RequestState] = requests.tolist()
        self.num_tokens, self.ends = spans.outcome(result)
        self.sampled = np.asarray(result.token_ids, np.int64)
        if len(self.sampled) != (expected := sum(self.num_tokens.tolist())):
            raise ValueError(f"{expected} spans sample or are accepted, but the result has {len(self.sampled)} tokens")
        self.token_ids = as_lists(self.sampled, starts_of(self.num_tokens), self.num_tokens)
        self.texts = [""] * len(requests)
        self.details: dict[int, Details] = {}
        self.errors: dict[int, str] = {}


class OutputSplitter:
    def __init__(self, table: RequestTable) -> None:
        self.num_generated_tokens = 0
        self.table = table
        self._readers = table.readers

    def split(self, requests: np.ndarray, claims: Claims, result: StepResult) -> StepOutput:
        """Advance the requests, and finish those that are done. If the result doesn't fit, nothing changes."""
        table, spans, slots = self.table, claims.spans, claims.spans.slots
        news, arrays = _News(requests, spans, result), _arrays_for(claims, result)
        is_live = table.serial[slots] == spans.serials
        self._take_tokens(news, slots, is_live, result)

        has_all_tokens = table.num_tokens[slots] >= table.max_length[slots]
        is_done = is_live & has_all_tokens & (news.ends >= table.end_position[slots])
        for index, closed_at in self._feed_gates(news, claims, arrays).items():
            news.ends[index], is_done[index] = closed_at, True
            news.errors.pop(index, None)  # the request ended before its fault
        has_details = is_done | table.has_details[slots]
        if named := {*result.logprobs, *result.prompt_logprobs, *result.data}:
            has_details |= [request.request_id in named for request in news.requests]
        for index in indices_of(has_details & is_live):
            try:
                if index not in news.errors:
                    _add_details(news, index, result, bool(is_done[index]))
            except Exception as fault:  # from this request's own text stream, so the others go on
                news.errors[index] = str(fault)
        for index in news.errors:
            news.token_ids[index], news.texts[index], news.ends[index], is_done[index] = [], "", 0, True
            news.details[index] = {"finish_reason": "error"}

        output = self._chunks_for(news, claims, arrays)
        for request in requests[is_done]:
            table.remove(request)
        return output

    def end(self, request: RequestState, reason: str, error: str | None = None) -> StepOutput:
        """End a request early. Whatever steps in flight bring for it is ignored."""
        output = StepOutput(ChunkBatch(), [], [])
        details, text = Details(finish_reason=reason), ""
        if request.text_reader is not None:
            text, found = request.text_reader.read("", reason)
            details |= found
        for reader in request.readers:
            if reader.closed or reader.feeds_gate:
                continue
            if error is not None and reader.watched_id is None:
                output.errors.append((reader, RuntimeError(error)))
                continue
            chunk = ChunkBatch([[]], [text], [[]], [0], [0], [reader.format.no_rows])
            reader.complete(chunk, 0, details.copy())
            output.chunks.extend(chunk)
            output.readers.append(reader)
        self.table.remove(request)
        return output

    def _take_tokens(self, news: _News, slots: np.ndarray, is_live: np.ndarray, result: StepResult) -> None:
        """The one loop over a step's tokens: each has to pass through its request's text and stops."""
        table, num_tokens = self.table, news.num_tokens
        last_indices = num_tokens.cumsum() - 1
        if result.errors:
            failed = ((index, result.errors.get(news.requests[index].request_id)) for index in indices_of(is_live))
            news.errors = {index: error for index, error in failed if error is not None}
        # What was sampled for a request that has ended or failed is void.
        is_void = ~is_live | (table.num_tokens[slots] >= table.max_length[slots])
        for index in (*indices_of(is_void), *news.errors):
            news.token_ids[index], num_tokens[index] = [], 0
        for index, (request, token_ids) in enumerate(zip(news.requests, news.token_ids, strict=True)):
            try:
                news.texts[index] = request.append(token_ids)
            except Exception as fault:
                news.errors[index] = str(fault)
            if request.stopped and token_ids:
                last_indices[index] -= num_tokens[index] - len(token_ids)
                num_tokens[index] = len(token_ids)
                table.limit_length(request, len(request.token_ids))
        grew = num_tokens.nonzero()[0]
        slots = slots[grew]
        table.num_tokens[slots] = lengths = table.num_tokens[slots] + num_tokens[grew]
        table.num_known_tokens[slots] = np.maximum(table.num_known_tokens[slots], lengths)
        table.last_token_id[slots] = news.sampled[last_indices[grew]]
        self.num_generated_tokens += sum(num_tokens.tolist())

    def _feed_gates(self, news: _News, claims: Claims, arrays: Sequence[np.ndarray | None]) -> dict[int, int]:
        """Gives, by span, the position at which each gate has closed."""
        fed: dict[int, list[GateRows]] = defaultdict(list)
        for index in indices_of(self._readers.feeds_gate[claims.reader_slots]):
            slot, span_index = claims.reader_slots[index], int(claims.span_indices[index])
            tap_index, start = claims.array_indices[index], claims.row_starts[index]
            if self._readers.serial[slot] == claims.serials[index] and (array := arrays[tap_index]) is not None:
                positions = claims.taps[tap_index].positions[start : start + claims.counts[index]]
                # Neither a rejected guess counts, nor a token that follows a stop.
                count = positions.searchsorted(min(news.ends[span_index], len(news.requests[span_index].token_ids)))
                reader, own, rows = self._readers.member[slot], positions[:count].tolist(), array[:, start:][:, :count]
                if count:
                    fed[span_index].append(
                        GateRows(reader, *(reader.refine(own, rows) if reader.refine else (own, rows)))
                    )
        closed = {}
        for span_index, rows_of_readers in fed.items():
            if (gate := news.requests[span_index].gate) is not None:
                gate.inspect(rows_of_readers)
                if gate.closed_at is not None:
                    closed[span_index] = gate.closed_at
        return closed

    def _chunks_for(self, news: _News, claims: Claims, arrays: list[np.ndarray | None]) -> StepOutput:
        is_open, counts = self._readers.receive(claims, news.ends)
        num_dropped, span_indices = np.minimum(claims.num_dropped, counts), claims.span_indices.tolist()
        chunks = ChunkBatch(
            token_ids=list(map(news.token_ids.__getitem__, span_indices)),
            texts=list(map(news.texts.__getitem__, span_indices)),
            positions=as_lists(claims.positions, starts_of(claims.counts) + num_dropped, counts - num_dropped),
            array_indices=claims.array_indices,
            row_starts=claims.row_starts,
            arrays=arrays,
        )
        readers: list[Reader] = self._readers.member[claims.reader_slots].tolist()
        has_details = np.zeros(len(news.ends), bool)
        has_details[list(news.details)] = True
        is_plain = self._readers.is_plain[claims.reader_slots] & ~has_details[claims.span_indices]
        is_sent = is_open & ((counts > 0) | (news.num_tokens[claims.span_indices] > 0))
        failures: dict[int, Exception] = {}

        formats = list(claims.formats)  # of each array
        for index in indices_of(is_open & ~is_plain):
            reader, span_index = readers[index], span_indices[index]
            if reader.feeds_gate:
                is_sent[index] = False
                continue
            details = news.details.get(span_index, {}).copy()
            if num_dropped[index]:
                details["dropped"] = int(num_dropped[index])
            if span_index in news.errors and reader.watched_id is None:
                failures[index] = RuntimeError(news.errors[span_index])
            num_sums = counts[index] if claims.spans.num_guesses[span_index] else min(counts[index], 1)
            if reader.refine is not None:
                positions, rows = chunks.positions[index], chunks.rows(index)
                refined = (
                    reader.refine(positions, rows) if positions and rows is not None else ([], reader.format.no_rows)
                )
                chunks.set_rows(index, *refined)
                formats.append(reader.format)
                num_sums = len(chunks.positions[index])
            if reader.format.pools:
                reason = details.get("finish_reason")  # once a gate has closed, the sums hold rows past it
                reader.pool(chunks, index, num_sums * (reason != FILTERED), is_last=reason in ("stop", "length"))
                formats.append(reader.format)
            is_sent[index] = reader.complete(chunks, index, details)
            self._readers.is_plain[reader.slot] = reader.is_plain
        faults = {index: OverflowError(OVERFLOW) for index in _convert(chunks, formats)} | _find_nan(chunks, formats)
        failures = {index: fault for index, fault in faults.items() if is_open[index]} | failures

        errors = [(readers[index], error) for index, error in failures.items()]
        is_sent[list(failures)] = False
        if not np.count_nonzero(~is_sent | (counts != claims.counts)) and len(formats) == len(claims.formats):
            return StepOutput(chunks, readers, errors)
        sent = indices_of(is_sent)  # and `take` leaves out every row that is in no chunk, such as a rejected guess's
        return StepOutput(chunks.take(sent), [readers[index] for index in sent], errors)


def _arrays_for(claims: Claims, result: StepResult) -> list[np.ndarray | None]:
    """One for each tap, also for those that had no rows to read."""
    expected = [(each.depth, tap.num_result_rows) for tap, each in claims.to_read()]
    if (shapes := [rows.shape[:2] for rows in result.tapped]) != expected:
        raise ValueError(f"the step's taps read {expected} layers and rows, but its result has {shapes}")
    tapped, pairs = iter(result.tapped), zip(claims.taps, claims.formats, strict=True)
    return [next(tapped) if len(tap.positions) else row_format.no_rows for tap, row_format in pairs]


def _add_details(news: _News, index: int, result: StepResult, is_done: bool) -> None:
    request, details = news.requests[index], Details()
    if request.request_id in result.data:
        details = Details(data=result.data[request.request_id], sample_rate=result.sample_rate)
    if (logprobs := result.logprobs.get(request.request_id)) is not None and news.token_ids[index]:
        details["logprobs"] = logprobs[: len(news.token_ids[index])]
    if request.scores_prompt and request.request_id in result.prompt_logprobs:
        unscored = [] if request.has_prompt_logprobs else [None]  # nothing predicts the first token
        details["prompt_logprobs"] = [*unscored, *result.prompt_logprobs[request.request_id]]
        if request.request_id in result.prompt_ranks:
            details["prompt_ranks"] = [*unscored, *result.prompt_ranks[request.request_id]]
        request.has_prompt_logprobs = True
    if (gate := request.gate) is not None:
        news.token_ids[index], news.texts[index] = gate.release(news.token_ids[index], details, int(news.ends[index]))
    if gate is not None and gate.closed_at is not None:
        details["finish_reason"] = FILTERED
    elif is_done:
        details["finish_reason"] = "stop" if request.stopped else "length"
        news.texts[index] += "" if request.text is None else request.text.finish(details["finish_reason"])
    if request.text_reader is not None:
        news.texts[index], found = request.text_reader.read(news.texts[index], details.get("finish_reason"))
        details |= found
    news.details[index] = details


def _find_nan(chunks: ChunkBatch, formats: Sequence[RowFormat]) -> dict[int, Exception]:
    """By chunk, of those whose format refuses it."""
    pairs = enumerate(zip(chunks.arrays, formats, strict=True))
    spoiled = {
        index for index, (array, each) in pairs if each.refuses_nan and array is not None and np.isnan(array).any()
    }
    faults: dict[int, Exception] = {}
    for index, array_index in enumerate(chunks.array_indices) if spoiled else ():
        if array_index in spoiled and (bad := indices_of(np.isnan(np.asarray(chunks.rows(index))).any(axis=(0, 2)))):
            faults[index] = RuntimeError(_NAN.format(chunks.positions[index][bad[0]]))
    return faults


def _convert(chunks: ChunkBatch, formats: Sequence[RowFormat]) -> list[int]:
    """Bring each array to the dtype that its readers asked for. Gives the chunks in which a value overflowed."""
    overflowed = set()
    for index, (array, row_format) in enumerate(zip(chunks.arrays, formats, strict=True)):
        if array is not None and row_format.no_rows is not None and array.dtype != row_format.no_rows.dtype:
            with np.errstate(over="ignore"):
                chunks.arrays[index] = array = array.astype(np.float32, copy=False).astype(row_format.no_rows.dtype)
            if np.isinf(array).any():
                overflowed.add(index)
    suspects = (index for index, array_index in enumerate(chunks.array_indices) if array_index in overflowed)
    return [index for index in suspects if np.isinf(np.asarray(chunks.rows(index))).any()] if overflowed else []
