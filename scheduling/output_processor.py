"""The public face of the splitter, for a forward pass of your own."""

import sys
from collections.abc import Collection, Sequence

from scheduling.batch import Batch, StepResult
from scheduling.capture import Capture
from scheduling.outbox import Channel, Outbox
from scheduling.output import Output
from scheduling.packed_splitter import PackedSplitter
from scheduling.plan import Plan
from scheduling.reader import Reader
from scheduling.request import RequestState
from scheduling.request_table import RequestTable
from scheduling.row_format import RowFormat
from scheduling.sampling import Sampling
from scheduling.splitter import StepOutput


class OutputProcessor:
    """Splits the packed token ids and hidden states of your own forward pass by request.

    Call `add` once for each request, and `process` after each step.
    """

    def __init__(self) -> None:
        outbox = Outbox(sys.maxsize, sys.maxsize)
        self._channel = Channel(outbox, outbox.new_share())
        self._splitter = PackedSplitter(RequestTable(outbox.credit))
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
            capture.check()
            if capture.dtype is not None or capture.lens is not None:
                raise ValueError("dtype and lens are a server's work: here, rows come as the result holds them")
            row_format, positions = RowFormat(capture, capture.layer_names()), capture.select(len(prompt_token_ids))
            reader = Reader(self._channel, row_format, positions, include_last=capture.include_last)
        sampling = Sampling(max_tokens=max_tokens)
        self.track(RequestState(request_id, prompt_token_ids, sampling, [reader], stop_token_ids=stop_token_ids))

    def track(self, request: RequestState) -> None:
        self._splitter.track(request)

    def process(self, batch: Batch, result: StepResult) -> list[Output]:
        """Return an `Output` for each request that has something new in this step.

        If `result` doesn't fit `batch`, this raises `ValueError` and changes nothing.
        """
        batch.check()
        if len(result.token_ids) != (num_sampling := sum(span.samples for span in batch.spans)):
            raise ValueError(f"{num_sampling} spans sample, but the result has {len(result.token_ids)} tokens")
        for span in batch.spans:
            self._splitter.check_span(span, result, batch.num_rows)
        requests = [self.requests[span.request_id] for span in batch.spans]
        return _outputs_of(requests, self._splitter.split_packed(batch, result))

    def collect(self, plan: Plan, result: StepResult) -> list[Output]:
        """As `process`, for a step whose rows were claimed when it was planned."""
        return _outputs_of(plan.spans.requests.tolist(), self._splitter.split(plan.spans, plan.claims, result))

    def finish(self, request_id: str, reason: str = "abort", error: str | None = None) -> list[Output]:
        """End a request early, and return a list with its last `Output`."""
        request = self.requests[request_id]
        (output,) = _outputs_of([request], self._splitter.end(request, reason))
        output.error = error
        return [output]


def _outputs_of(requests: Sequence[RequestState], step: StepOutput) -> list[Output]:
    chunks, names = step.chunks, {reader: request.request_id for request in requests for reader in request.readers}
    outputs = {
        reader: Output(names[reader], reader, finish_reason="error", error=str(why)) for reader, why in step.errors
    }
    for index, reader in enumerate(step.readers):
        rows, details = chunks.rows(index), chunks.details.get(index, {})
        outputs[reader] = Output(
            names[reader],
            reader,
            chunks.token_ids[index] or (),
            chunks.texts[index],
            details.get("logprobs", ()),
            finish_reason=details.get("finish_reason"),
            positions=chunks.positions[index],
            rows=rows.copy() if rows is not None and rows.size else None,
        )
    return [outputs[reader] for reader in names if reader in outputs]
