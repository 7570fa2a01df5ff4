"""Splits each step's packed tokens and rows into per-request outputs, by spans alone."""

from collections.abc import Collection, Sequence

import numpy as np

from scheduling.batch import Batch, Logprobs, StepResult
from scheduling.capture import Capture
from scheduling.output import Output
from scheduling.plan import Plan, Work
from scheduling.reader import Reader
from scheduling.request import Request
from scheduling.sampling import Sampling


class OutputProcessor:
    """`add` and `process` serve a forward pass of your own. The server's runner reads taps on its device, and so
    goes through `track` and `collect`."""

    def __init__(self) -> None:
        self.requests: dict[str, Request] = {}  # the unfinished ones

    def add(
        self,
        request_id: str,
        prompt_token_ids: Sequence[int],
        capture: Capture | None = None,
        *,
        max_tokens: int = 128,
        stop_token_ids: Collection[int] = (),
    ) -> None:
        """Expect a request. Its capture's layers are keys of `StepResult.hidden`, taken as they are."""
        reader = Reader()
        if capture is not None:
            capture.check()
            if capture.dtype is not None or capture.lens is not None:
                raise ValueError("dtype and lens are a server's work: here, rows come as the result holds them")
            reader = Reader(capture, tuple(capture.layer_names()), capture.select(len(prompt_token_ids)))
        sampling = Sampling(max_tokens=max_tokens)
        self.track(Request(request_id, prompt_token_ids, sampling, [reader], stop_token_ids=stop_token_ids))

    def track(self, request: Request) -> None:
        if request.request_id in self.requests:
            raise ValueError(f"request {request.request_id!r} was already added")
        self.requests[request.request_id] = request

    def process(self, batch: Batch, result: StepResult) -> list[Output]:
        """One output for each consumer that this step has news for. If it raises, nothing has changed."""
        self._check_packed(batch, result)
        plan = Plan()
        for span in batch.spans:
            plan.add_span(self.requests[span.request_id], span)
        return self._split(plan, result, [tap.read(result.hidden) for tap in plan.taps])

    def collect(self, plan: Plan, result: StepResult) -> list[Output]:
        """As `process`, for a step whose rows were claimed when it was scheduled."""
        _check_tokens(plan.num_sampling, result)
        if len(result.tapped) != len(plan.taps):
            raise ValueError(f"the step has {len(plan.taps)} taps, but its result has {len(result.tapped)}")
        for tap, rows in zip(plan.taps, result.tapped, strict=True):
            if len(rows) != len(tap.layers) or rows.shape[1] != (1 if tap.pool else len(tap.positions)):
                raise ValueError(f"rows of shape {rows.shape} don't fit layers {tap.layers} at {tap.positions}")
        return self._split(plan, result, result.tapped)

    def finish(self, request_id: str, reason: str = "abort", error: str | None = None) -> list[Output]:
        """End a request early. Whatever steps in flight bring for it is ignored."""
        request = self.requests[request_id]
        outputs = [
            reader.release(Output(request_id, reader, finish_reason=reason, error=error))
            for reader in request.readers
            if not reader.closed
        ]
        self._retire(request)
        return [output for output in outputs if output is not None]

    def _split(self, plan: Plan, result: StepResult, tapped: Sequence[np.ndarray]) -> list[Output]:
        outputs: list[Output] = []
        token_ids = map(int, result.token_ids)
        for work in plan.work:
            request = work.request
            token_id = next(token_ids) if work.span is not None and work.span.samples else None
            if request.finished:
                continue
            error = result.errors.get(request.request_id) if result.errors else None
            if error is None:
                try:
                    self._advance(work, token_id, result, tapped, outputs)
                except Exception as fault:  # from this request's own text stream, so the others go on
                    error = str(fault)
            if error is not None:
                outputs += self.finish(request.request_id, "error", error)
        return outputs

    def _advance(
        self, work: Work, token_id: int | None, result: StepResult, tapped: Sequence[np.ndarray], outputs: list[Output]
    ) -> None:
        request, span = work.request, work.span
        request_id = request.request_id
        # After the stop only the last token's own row can come, and a token sampled from it is void.
        past_stop = request.stop_reason is not None
        text, finish_reason = "", None
        token_ids: Sequence[int] = ()
        logprobs: Sequence[Logprobs] = ()
        prompt_logprobs: Sequence[Logprobs | None] = ()
        if token_id is not None and not past_stop:
            token_ids, text = [token_id], request.append(token_id)
            if request_id in result.logprobs:
                logprobs = [result.logprobs[request_id]]
        if span is not None:
            if request.sampling.prompt_logprobs is not None:
                unscored = [] if request.num_collected_positions else [None]  # nothing predicts the first token
                prompt_logprobs = [*unscored, *result.prompt_logprobs.get(request_id, ())]
            end = span.first_position + span.num_rows
            if end > request.num_collected_positions:  # else it was computed again, after a preemption
                request.num_collected_positions = end
            if request.num_collected_positions >= request.end_position:
                finish_reason = request.stop_reason or (None if request.sampling.max_tokens else "length")
        if finish_reason and request.text is not None:
            text += request.text.finish(finish_reason)

        for index, reader in enumerate(request.readers):
            tap = work.claims[index]
            if reader.closed:
                continue
            output = Output(request_id, reader, token_ids, text, logprobs, prompt_logprobs, finish_reason)
            if tap is not None and (reader.include_last or not past_stop):
                reader.receive(tap, tap.cached if tap.index is None else tapped[tap.index], output)
            if finish_reason:
                reader.receive_pooled(output)
            if reader.release(output) is not None:
                outputs.append(output)
        if finish_reason:
            self._retire(request)

    def _retire(self, request: Request) -> None:
        request.finished = True
        del self.requests[request.request_id]
        for reader in request.readers:
            reader.close()

    def _check_packed(self, batch: Batch, result: StepResult) -> None:
        batch.check()
        _check_tokens(sum(span.samples for span in batch.spans), result)
        for span in batch.spans:
            request = self.requests.get(span.request_id)
            if request is None:
                raise ValueError(f"request {span.request_id!r} was never added, or has finished")
            known = len(request.token_ids)
            if span.end_position > known or (span.samples and span.end_position < known):
                raise ValueError(f"{span} doesn't fit a request that has {known} tokens: only the last one samples")
            for reader in request.readers:
                if skipped := reader.owed(0, span.first_position):
                    raise ValueError(f"{span} skips position {skipped[0]}, whose row is still owed")
                if reader.owed(span.first_position, span.end_position):
                    _check_layers(reader, batch, result)


def _check_tokens(num_sampling: int, result: StepResult) -> None:
    if len(result.token_ids) != num_sampling:
        raise ValueError(f"{num_sampling} spans sample, but the result has {len(result.token_ids)} tokens")


def _check_layers(reader: Reader, batch: Batch, result: StepResult) -> None:
    for layer in reader.layers:
        if layer not in result.hidden:
            raise ValueError(f"layer {layer!r} is missing from the result, which has {list(result.hidden)}")
        shape = result.hidden[layer].shape
        if len(shape) != 2 or shape[0] < batch.num_rows or shape[1] != result.hidden[reader.layers[0]].shape[1]:
            raise ValueError(f"layer {layer!r} has shape {shape}, but the batch needs {batch.num_rows} equal rows")
