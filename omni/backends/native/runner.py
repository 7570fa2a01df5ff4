"""Runs a plan on a model, on any device. Only `collect` waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from omni.backends.native.adapters import load_adapter
from omni.backends.native.costs import row_costs
from omni.backends.native.drafts import Drafter
from omni.backends.native.encoder_cache import EncoderCache
from omni.backends.native.features import DeviceFeatures
from omni.backends.native.forward import ForwardPass
from omni.backends.native.guesses import SampledRows
from omni.backends.native.logprobs import Scores, rows_per_head_pass
from omni.backends.native.sampler import Sampler, needs_only_argmax
from omni.backends.native.site_rows import SiteRows
from omni.backends.native.slab import Slab
from omni.backends.native.static_decode import Padding
from omni.backends.native.transfers import Download, Transfers
from omni.backends.native.versions import WeightVersions
from omni.guided.masks import apply_bitmask
from omni.kernels.interface import AcceleratorKernels
from omni.models.adapters import DeviceAdapter
from omni.models.interface import Model
from omni.options.features import Features
from omni.options.lora import Lora
from omni.transport.messages import Options
from scheduling.batch import Logprobs, Span, StepResult
from scheduling.plan import Plan
from scheduling.request import InputRows, RequestState
from scheduling.running import SchedulerConfig
from scheduling.snapshots import RecurrentCopy


@dataclass
class PendingResult:
    """A step's result while the device works on it: the tensors to bring back, and where each group of them goes."""

    sampled: SampledRows | None = None
    logits: Tensor | None = None
    tensors: list[Tensor] = field(default_factory=list)
    receivers: list[tuple[int, Callable[[list[np.ndarray]], object]]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    num_accepted: list[int] = field(default_factory=list)
    tapped: list[np.ndarray] = field(default_factory=list)
    logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[str, list[Logprobs]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def bring_back(self, tensors: Sequence[Tensor], receive: Callable[[list[np.ndarray]], object]) -> None:
        self.tensors += tensors
        self.receivers.append((len(tensors), receive))


class ModelRunner:
    def __init__(
        self,
        model: Model,
        device: torch.device,
        dtype: torch.dtype,
        config: SchedulerConfig,
        encoder: EncoderCache | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        """`allocate_cache` sizes the KV cache and the recurrent states, once the free memory is known."""
        self.has_head = model.has_head
        self._refusals = model.refusals
        self._model = decoder = model.decoder
        self._encoder = encoder
        self._drafter = drafter
        self._weights = model.weights
        self._max_rows = config.max_num_batched_tokens
        self._max_run_rows = config.max_run_rows
        self._transfers = Transfers(device)
        kernels = model.weights.kernels
        mask = kernels.mask_logits if isinstance(kernels, AcceleratorKernels) else apply_bitmask
        self._sampler = Sampler(config.max_num_seqs if model.has_head else 0, decoder.vocab_size, self._transfers, mask)
        self._slab = Slab(
            decoder,
            self._max_rows + self._max_run_rows,
            config.num_state_blocks * config.block_size,
            dtype,
            self._transfers,
        )
        self.forward = ForwardPass(model, self._slab, self._transfers, drafter)
        self.versions = WeightVersions(model.weights, self.forward.forget_replays)
        self._last_token_ids = torch.empty(0, device=device)

    def check(self, options: Options) -> None:
        if not self.has_head and options.capture is not None and options.capture.lens is not None:
            raise ValueError("lens needs an LM head, and this model has none: capture its states instead")
        for name, value in ("prompt_embeds", options.prompt_embeds), ("lens", options.capture and options.capture.lens):
            if value is not None and name in self._refusals:
                raise ValueError(f"{name} can't be used, since {self._refusals[name]}")

    def encode_media(self, input_rows: Sequence[InputRows], is_wanted: Callable[[], bool]) -> Sequence[InputRows]:
        if (
            longest := max((len(run) for rows in input_rows for run in rows.bidirectional), default=0)
        ) > self._max_run_rows:
            raise ValueError(
                f"an image's {longest} positions see one another, so they must share a step, which has room for "
                f"{self._max_run_rows}: shrink it with media_options, or raise --max-num-batched-tokens"
            )
        return input_rows if self._encoder is None else self._encoder.encode(input_rows, is_wanted)

    def load(self, thing: Features | Lora) -> DeviceFeatures | DeviceAdapter:
        try:
            return (
                load_adapter(thing, self._weights)
                if isinstance(thing, Lora)
                else DeviceFeatures(thing, self._transfers.device)
            )
        except torch.OutOfMemoryError:
            raise ValueError("the device has no room for it: lower --gpu-memory-utilization") from None

    def row_costs(self, request: RequestState) -> tuple[float, float]:
        return row_costs(request, self._model, self._max_rows)

    def allocate_cache(self, config: SchedulerConfig) -> None:
        self._model.allocate_cache(config.num_blocks + 1)
        if self._model.recurrent is not None:
            self._model.recurrent.allocate(config.num_recurrent_states + self._model.graph_safe)
            if self._model.graph_safe:
                self._model.recurrent.copy(None, config.num_recurrent_states)
        if self._drafter is not None:
            self._drafter.allocate_cache(config.num_blocks)
        self.forward.padding = Padding(config.num_blocks, config.num_recurrent_states)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> PendingResult:
        pending = PendingResult()
        site_rows = SiteRows(plan, self._model.hidden_size, self._transfers)
        self.versions.hold(plan.weights_version)
        self._copy_states(plan.copies_before)
        if plan.num_rows:  # else it only replays rows from the state cache
            token_ids, final = self.forward.run(plan, self._last_token_ids, site_rows)
            self._copy_states(plan.copies_after)
            if len(plan.sampling.options):
                pending.sampled, rows = SampledRows.of(plan, token_ids, self._transfers.upload)
                pending.logits = self._logits(plan, rows, final)
            for request, span in plan.scored:
                self._score_prompt(pending, final, request, span)
        pending.bring_back([self._slab.read(tap, site_rows) for tap in plan.taps], pending.tapped.extend)
        self._slab.write_to_cache(plan.cache_writes, site_rows)
        return pending

    @torch.inference_mode()
    def sample(self, pending: PendingResult) -> tuple[PendingResult, Download]:
        if pending.logits is not None and pending.sampled is not None:
            self._last_token_ids = self._sample(pending, pending.sampled, pending.logits)
        download = self._transfers.download(pending.tensors)
        pending.logits, pending.tensors = None, []
        return pending, download

    def collect(self, sampled: tuple[PendingResult, Download]) -> StepResult:
        pending, download = sampled
        arrays, start = download(), 0
        while pending.receivers:
            count, receive = pending.receivers.pop(0)
            receive(arrays[start : start + count])
            start += count
        return StepResult(
            pending.token_ids,
            {},
            pending.logprobs,
            pending.prompt_logprobs,
            pending.tapped,
            pending.errors,
            pending.num_accepted,
        )

    @torch.inference_mode()
    def offer_guesses(self, plan: Plan, ends: np.ndarray) -> np.ndarray:
        assert self._drafter is not None
        return self._drafter.observe(plan, ends, self._slab, self._transfers)

    def _copy_states(self, copies: Sequence[RecurrentCopy]) -> None:
        for source, target in copies:
            assert self._model.recurrent is not None
            self._model.recurrent.copy(source, target)

    def _logits(self, plan: Plan, rows: np.ndarray, final: Tensor) -> Tensor:
        logits = self._model.greedy_logits if needs_only_argmax(plan.sampling.options) else self._model.logits
        if len(rows) == plan.num_rows:
            return logits(final if len(final) == len(rows) else final[: len(rows)])
        return logits(final[self._transfers.upload(rows)])

    def _sample(self, pending: PendingResult, sampled: SampledRows, logits: Tensor) -> Tensor:
        def take_tokens(arrays: list[np.ndarray]) -> None:
            if sampled.token_ids is not None:
                stands, num_accepted = sampled.verified(*arrays)
                arrays, pending.num_accepted = [arrays[0][stands]], num_accepted.tolist()
            pending.token_ids = arrays[0].tolist()

        def take_logprobs(arrays: list[np.ndarray]) -> None:  # the splitter drops those of rejected guesses
            for request, entry in zip(requests, scores.entries(*arrays), strict=True):
                pending.logprobs.setdefault(request.request_id, []).append(entry)

        if len(rows := sampled.requests.options["wants_logprobs"].nonzero()[0]):
            index, requests = self._transfers.upload(rows), sampled.requests.requests[rows]
            options = [request.sampling for request in requests]
            scores = Scores(logits[index], [o.logprobs or 0 for o in options], [o.logprob_token_ids for o in options])
        token_ids = self._sampler.sample(logits, sampled, pending.errors)
        pending.bring_back([each for each in (token_ids, sampled.token_ids) if each is not None], take_tokens)
        if len(rows):
            pending.bring_back(scores.select(token_ids[index], self._transfers), take_logprobs)
        return token_ids

    def _score_prompt(self, pending: PendingResult, final: Tensor, request: RequestState, span: Span) -> None:
        options, entries = request.sampling, pending.prompt_logprobs.setdefault(request.request_id, [])

        def score(rows: Tensor, next_tokens: Tensor) -> None:
            top_counts, listed_ids = [options.prompt_logprobs or 0] * len(rows), [options.logprob_token_ids] * len(rows)
            scores = Scores(self._model.logits(rows), top_counts, listed_ids)
            tensors = scores.select(next_tokens, self._transfers)
            pending.bring_back(tensors, lambda arrays: entries.extend(scores.entries(*arrays)))

        size = rows_per_head_pass(self._model.vocab_size, final.device)
        next_tokens = self._transfers.indices(request.token_ids[span.first_position + 1 : span.end_position + 1])
        for start in range(0, span.num_rows, size):
            stop = min(start + size, span.num_rows)
            score(final[span.offset + start : span.offset + stop], next_tokens[start:stop])
