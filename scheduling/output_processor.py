"""Splits steps that no scheduler of ours planned, and whose rows are already on the host."""

import sys
from collections.abc import Callable, Collection, Sequence
from itertools import count

import msgspec
import numpy as np

from scheduling.batch import Batch, Logprobs, Span, StepResult
from scheduling.capture import Capture, Layer
from scheduling.delivery.outbox import Channel, Outbox
from scheduling.delivery.reader import Reader, RowFormat
from scheduling.delivery.reader_table import Claims
from scheduling.plan import Tap
from scheduling.request import RequestState, RequestTable
from scheduling.splitter import OutputSplitter, StepOutput


class PackedSplitter(OutputSplitter):
    """It checks each span, and claims its rows after the fact."""

    def __init__(self, table: RequestTable) -> None:
        super().__init__(table)
        self.requests: dict[str, RequestState] = {}  # the unfinished ones

    def add(self, request: RequestState) -> None:
        if request.request_id in self.requests:
            raise ValueError(f"request {request.request_id!r} was already added")
        self.requests[request.request_id] = request
        self.table.add(request)

    def end(self, request: RequestState, reason: str, error: str | None = None) -> StepOutput:
        del self.requests[request.request_id]
        return super().end(request, reason, error)

    def check_span(self, span: Span) -> bool:
        """Gives whether any of its rows are owed."""
        request = self.requests.get(span.request_id)
        if request is None:
            raise ValueError(f"request {span.request_id!r} was never added, or has finished")
        known = len(request.token_ids)
        if span.end_position > known or (span.samples and span.end_position < known):
            raise ValueError(f"{span} doesn't fit a request that has {known} tokens: only the last one samples")
        firsts = [owed[0] for reader in request.readers if (owed := self.table.owed(reader, 0, span.end_position))]
        if firsts and min(firsts) < span.first_position:
            raise ValueError(f"{span} skips position {min(firsts)}, whose row is still owed")
        return bool(firsts)

    def split_packed(self, batch: Batch, result: StepResult, read: Callable[[Claims], list[np.ndarray]]) -> StepOutput:
        """Each span must have passed `check_span`. `read` gives the rows of the claims' taps."""
        table = self.table
        columns = [
            (self.requests[span.request_id].slot, span.first_position, span.end_position, span.offset)
            for span in batch.spans
        ]
        spans = table.spans(*np.array(columns, np.int64).reshape(-1, 4).T)
        samples = np.array([span.samples for span in batch.spans], bool)
        # The row of a reply's last token may be asked for, but a token sampled from it is void.
        is_kept = spans.samples | (table.num_tokens[spans.slots] == table.num_prompt_tokens[spans.slots])
        requests, claims = table.member[spans.slots], table.claim(spans._replace(samples=samples & is_kept))
        token_ids = np.asarray(result.token_ids, np.int64)[is_kept[samples]]
        output = self.split(requests, claims, msgspec.structs.replace(result, token_ids=token_ids, tapped=read(claims)))
        for request in requests[table.serial[spans.slots] == 0]:
            del self.requests[request.request_id]
        return output


class Output(msgspec.Struct, gc=False):
    """What one step produced for one request: its new tokens, and its new rows with their positions."""

    request_id: str
    token_ids: Sequence[int] = ()
    text: str = ""
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs | None] = ()
    finish_reason: str | None = None
    error: str | None = None
    positions: Sequence[int] = ()
    rows: np.ndarray | None = None  # [layers, positions, width], sharing memory with nothing
    layers: Sequence[Layer] = ()

    @property
    def hidden(self) -> dict[Layer, np.ndarray]:
        """Each layer's `[rows, width]`; empty if this output has no rows."""
        return {} if self.rows is None else dict(zip(self.layers, self.rows, strict=True))


class OutputProcessor:
    """Splits the packed token ids and hidden states of your own forward pass by request.

    Call `add` once for each request, and `process` after each step.
    """

    def __init__(self) -> None:
        outbox = Outbox(sys.maxsize, sys.maxsize)
        self._channel = Channel(outbox, outbox.new_share())
        self._splitter = PackedSplitter(RequestTable(outbox.credit))
        self._captures: dict[str, Capture] = {}
        self._format_keys = count(1)
        self.requests = self._splitter.requests

    def add(
        self,
        request_id: str,
        prompt_token_ids: Sequence[int],
        capture: Capture | None = None,
        *,
        max_tokens: int = 128,
        stop_token_ids: Collection[int] = (),
    ) -> None:
        """Register a request before its first step. Its capture's layers must be keys of `StepResult.hidden`."""
        reader = Reader(self._channel)
        if capture is not None:
            capture.check_without_model(len(prompt_token_ids))
            row_format = RowFormat(next(self._format_keys), depth=len(capture.layer_names()), pools=bool(capture.pool))
            positions = capture.select(len(prompt_token_ids))
            reader = Reader(self._channel, row_format, positions, include_last=capture.include_last)
        request = RequestState(request_id, list(prompt_token_ids), max_tokens, [reader], stop_token_ids=stop_token_ids)
        self._splitter.add(request)
        if capture is not None:
            self._captures[request_id] = capture

    def process(self, batch: Batch, result: StepResult) -> list[Output]:
        """Return an `Output` for each request that has something new in this step.

        If `result` doesn't fit `batch`, this raises `ValueError` and changes nothing.
        """

        def read(tap: Tap) -> np.ndarray:
            capture = self._captures[batch.spans[tap.span_indices[0]].request_id]
            rows = np.stack([result.hidden[layer][tap.rows] for layer in capture.layer_names()])
            if capture.pool:
                rows = rows.sum(axis=1, keepdims=True, dtype=np.float32)
            return rows if capture.project is None else rows.astype(np.float32, copy=False) @ capture.project

        batch.check()
        if len(result.token_ids) != (num_sampling := sum(span.samples for span in batch.spans)):
            raise ValueError(f"{num_sampling} spans sample, but the result has {len(result.token_ids)} tokens")
        for span in batch.spans:
            if self._splitter.check_span(span):
                _check_layers(self._captures[span.request_id], batch.num_rows, result)
        requests = [self.requests[span.request_id] for span in batch.spans]
        output = self._splitter.split_packed(batch, result, lambda claims: [read(tap) for tap, _ in claims.to_read()])
        return self._outputs_of(requests, output)

    def finish(self, request_id: str, reason: str = "abort", error: str | None = None) -> list[Output]:
        """End a request early, and return a list with its last `Output`."""
        request = self.requests[request_id]
        (output,) = self._outputs_of([request], self._splitter.end(request, reason))
        output.error = error
        return [output]

    def _outputs_of(self, requests: Sequence[RequestState], step: StepOutput) -> list[Output]:
        chunks, errors, outputs = step.chunks, dict(step.errors), []
        indices = {reader: index for index, reader in enumerate(step.readers)}
        for request in requests:
            name, reader = request.request_id, request.readers[0]
            capture = self._captures.pop(name, None) if request.finished else self._captures.get(name)
            if reader in errors:
                outputs.append(Output(name, finish_reason="error", error=str(errors[reader])))
            elif (index := indices.get(reader)) is not None:
                rows, details = chunks.rows(index), chunks.details.get(index, {})
                output = Output(name, chunks.token_ids[index] or (), chunks.texts[index], details.get("logprobs", ()))
                output.finish_reason, output.positions = details.get("finish_reason"), chunks.positions[index]
                if capture is not None and rows is not None and rows.size:
                    output.rows, output.layers = rows.copy(), capture.layer_names()
                outputs.append(output)
        return outputs


def _check_layers(capture: Capture, num_rows: int, result: StepResult) -> None:
    layers = capture.layer_names()
    for layer in layers:
        if layer not in result.hidden:
            raise ValueError(f"layer {layer!r} is missing from the result, which has {list(result.hidden)}")
        shape = result.hidden[layer].shape
        if len(shape) != 2 or shape[0] < num_rows or shape[1] != result.hidden[layers[0]].shape[1]:
            raise ValueError(f"layer {layer!r} has shape {shape}, but the batch needs {num_rows} equal rows")
        capture.check(shape[1])
