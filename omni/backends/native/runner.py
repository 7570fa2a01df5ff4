"""Runs a plan on a model, on any device. Only `collect` waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from omni.backends.native.embedder import Embedder
from omni.backends.native.encoder_cache import EncoderCache
from omni.backends.native.inputs import pack_inputs
from omni.backends.native.logprobs import Scores
from omni.backends.native.sampler import Sampler, needs_only_argmax
from omni.backends.native.static_decode import Recorder, StaticDecode
from omni.backends.native.steering import edits_for
from omni.backends.native.taps import Slab
from omni.backends.native.transfers import Download, Transfers
from omni.backends.native.visitor import StepVisitor
from omni.models.interface import Decoder, MediaBatch
from omni.transport.messages import Options
from scheduling.batch import Logprobs, Span, StepResult
from scheduling.plan import Plan
from scheduling.request import Request

_SCORED_ROWS = 256  # prompt rows that go through the LM head at once


@dataclass
class Step:
    """A step on its way: the tensors to bring back, and how each group of them enters the result."""

    sampling: list[Request]
    logits: Tensor | None = None
    tensors: list[Tensor] = field(default_factory=list)
    readers: list[tuple[int, Callable[[Sequence[np.ndarray]], object]]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    tapped: list[np.ndarray] = field(default_factory=list)
    logprobs: dict[str, Logprobs] = field(default_factory=dict)
    prompt_logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def bring_back(self, tensors: Sequence[Tensor], read: Callable[[Sequence[np.ndarray]], object]) -> None:
        self.tensors += tensors
        self.readers.append((len(tensors), read))


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        device: torch.device,
        dtype: torch.dtype,
        max_rows: int,
        encoder: EncoderCache | None = None,
        *,
        predicts: bool = True,
    ) -> None:
        self.predicts = predicts
        self._model = model
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._transfers = Transfers(device)
        self._embedder = Embedder(model, self._transfers, encoder)
        self._sampler = Sampler(self._transfers)
        self._slab = Slab(model, max_rows, dtype, self._transfers)
        self._static: StaticDecode | None = None
        self._padding_block = 0
        self._last_token_ids = self._like
        self._last_sampled: dict[Request, int] = {}

    def check(self, options: Options) -> None:
        if not self.predicts and options.capture is not None and options.capture.lens is not None:
            raise ValueError("lens needs an LM head, and this model is an encoder: capture its states instead")

    def allocate_cache(self, num_blocks: int) -> None:
        self._model.allocate_cache(num_blocks + 1)
        self._padding_block = num_blocks

    @torch.inference_mode()
    def prepare_static_decode(self, max_rows: int, max_model_len: int, record: Recorder) -> None:
        """After the last `allocate_cache`: a graph keeps the cache's address."""
        self._static = StaticDecode(
            self._model, self._slab, max_rows, max_model_len, self._padding_block, self._like, record
        )

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Step:
        sampling = [(span, work.request) for span, work in plan.computed if span.samples]
        step = Step([request for _, request in sampling])
        final = self._forward(plan, step.errors)
        logits = self._model.greedy_logits if all(map(needs_only_argmax, step.sampling)) else self._model.logits
        if len(sampling) == plan.num_rows:
            step.logits = logits(final[: plan.num_rows])
        elif sampling:
            last_rows = self._transfers.indices([span.offset + span.num_rows - 1 for span, _ in sampling])
            step.logits = logits(final[last_rows])
        tensors, unpack = self._slab.read(plan.taps)
        step.bring_back(tensors, lambda arrays: step.tapped.extend(unpack(arrays)))
        for span, work in plan.computed:
            if work.scored is not None:
                for start in range(0, len(work.scored), _SCORED_ROWS):
                    self._score_prompt(step, final, span, work.request, work.scored[start : start + _SCORED_ROWS])
        return step

    @torch.inference_mode()
    def sample(self, step: Step) -> tuple[Step, Download]:
        self._last_sampled = {request: row for row, request in enumerate(step.sampling)}
        if step.logits is not None:
            self._last_token_ids = self._sample(step, step.logits)
        download = self._transfers.download(step.tensors)
        step.logits, step.tensors = None, []
        return step, download

    def collect(self, sampled: tuple[Step, Download]) -> StepResult:
        step, download = sampled
        arrays, start = download(), 0
        while step.readers:
            count, read = step.readers.pop(0)
            read(arrays[start : start + count])
            start += count
        return StepResult(step.token_ids, {}, step.logprobs, step.prompt_logprobs, step.tapped, step.errors)

    def _forward(self, plan: Plan, errors: dict[str, str]) -> Tensor:
        padded = None
        if self._static is not None and plan.num_rows == len(plan.computed):
            padded = self._static.padded_size(plan.num_rows)
        inputs = pack_inputs(plan, self._last_sampled, (padded or plan.num_rows) - plan.num_rows, self._padding_block)
        token_ids, batch = inputs.on_device(self._transfers.upload(inputs.buffer))
        if inputs.pending_rows:
            rows, sources = self._transfers.upload(np.array([inputs.pending_rows, inputs.pending_sources], np.int64))
            token_ids.index_copy_(0, rows, self._last_token_ids[sources].to(token_ids.dtype))
        embedded, batch = self._embedder.embed(plan, token_ids, batch, errors)
        edits = edits_for(plan, len(embedded), self._model.hidden_size, self._transfers)
        fits_static = padded is not None and not isinstance(batch, MediaBatch)
        if self._static is not None and fits_static and self._static.can_apply(edits):
            return self._static.forward(embedded, batch, edits)
        tapped = {layer for layers in {tap.layers for tap in plan.taps} for layer in layers}
        depths = {work.request.depth for _, work in plan.computed}
        last_layer = None if None in depths else max(depth or 0 for depth in depths)
        return StepVisitor(self._slab, tapped, edits, last_layer).run(self._model, embedded, batch)

    def _sample(self, step: Step, logits: Tensor) -> Tensor:
        rows = [row for row, request in enumerate(step.sampling) if request.sampling.wants_logprobs]
        if rows:
            index, options = self._transfers.indices(rows), [step.sampling[row].sampling for row in rows]
            scores = Scores(logits[index], [o.logprobs or 0 for o in options], [o.logprob_token_ids for o in options])
        token_ids = self._sampler.sample(logits, step.sampling, step.errors)
        step.bring_back([token_ids], lambda arrays: step.token_ids.extend(arrays[0].tolist()))
        if rows:
            names = [step.sampling[row].request_id for row in rows]
            step.bring_back(
                scores.select(token_ids[index], self._transfers),
                lambda arrays: step.logprobs.update(zip(names, scores.entries(*arrays), strict=True)),
            )
        return token_ids

    def _score_prompt(self, step: Step, final: Tensor, span: Span, request: Request, positions: range) -> None:
        first_row, count, options = (
            positions.start - span.first_position + span.offset,
            len(positions),
            request.sampling,
        )
        logits = self._model.logits(final[first_row : first_row + count])
        scores = Scores(logits, [options.prompt_logprobs or 0] * count, [options.logprob_token_ids] * count)
        next_tokens = self._transfers.indices(request.token_ids[positions.start + 1 : positions.stop + 1])
        entries = step.prompt_logprobs.setdefault(request.request_id, [])
        step.bring_back(
            scores.select(next_tokens, self._transfers), lambda arrays: entries.extend(scores.entries(*arrays))
        )
