"""Runs a plan on a model, on any device. Only `collect` waits for the device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from omni.errors import ServerError
from omni.kernels.interface import HostKernels
from omni.loadables.lora import Lora
from omni.models.adapters import AdaptedRows, DeviceAdapter
from omni.models.interface import Model
from omni.options.sampling import bad_logits_message
from omni.program.computation import Computation, ComputationTable, InputRows
from omni.program.gradient_rows import GradientRows
from omni.program.operations import Constant
from omni.program.readout import Readout
from omni.program.sites import LOGITS
from omni.program.store import StateCache, Store, readouts_of
from omni.runner.adapters import load_adapter
from omni.runner.backward.backward_pass import go_back
from omni.runner.backward.formulas import AutogradDevice
from omni.runner.costs import row_costs
from omni.runner.cpu_device import CpuDevice
from omni.runner.drafts import Drafter
from omni.runner.encoder_cache import EncoderCache
from omni.runner.forward import Forwarded, ForwardPass
from omni.runner.frames import speak
from omni.runner.logprobs import Scores, ranks_of
from omni.runner.sampler import SampledRows, Sampler, needs_only_argmax
from omni.runner.torch_device import Download, TorchDevice
from omni.runner.versions import WeightVersions
from omni.transport.messages import Options
from scheduling.batch import StepResult
from scheduling.core.running import SchedulerConfig
from scheduling.plan import Plan, RecurrentCopy, ScoredRows, Tap
from scheduling.request import RequestState

logger = logging.getLogger(__name__)


@dataclass
class LaunchedStep:
    """A step while the device works on it: the tensors to bring back, and where each group of them goes."""

    plan: Plan
    computations: np.ndarray  # of its spans
    sampled: SampledRows | None = None
    logits: Tensor | None = None
    spoken: tuple[np.ndarray, Tensor] | None = None  # if its rows yield frames: their places, and their final states
    store: Store | None = None  # if a draft will read it
    tensors: list[Tensor] = field(default_factory=list)
    receivers: list[tuple[int, Callable[[list[np.ndarray]], object]]] = field(default_factory=list)
    download: Download = list
    result: StepResult = field(default_factory=StepResult)

    def bring_back(self, tensors: Sequence[Tensor], receive: Callable[[list[np.ndarray]], object]) -> None:
        self.tensors += tensors
        self.receivers.append((len(tensors), receive))


class ModelRunner:
    def __init__(
        self, model: Model, config: SchedulerConfig, encoder: EncoderCache | None = None, drafter: Drafter | None = None
    ) -> None:
        """`allocate_cache` sizes the KV cache and the recurrent states, once the free memory is known."""
        decoder, kernels = model.decoder, model.weights.kernels
        if kernels.is_accelerator or kernels.device.type != "cpu":
            self.device = device = TorchDevice(kernels.device, decoder, kernels.dtype)
        else:
            self.device = device = CpuDevice(cast(HostKernels, kernels), decoder)
        self._model, self._decoder, self._config = model, decoder, config
        self._encoder, self._drafter = encoder, drafter
        self.computations = ComputationTable()
        self._sampler = Sampler(config.max_num_seqs * model.has_head, decoder.vocab_size, device, kernels.mask_logits)
        num_cache_rows = config.num_state_blocks * config.block_size
        self._state_cache = StateCache(device, num_cache_rows, decoder.hidden_size, kernels.dtype)
        self._last_sampled = torch.empty(0, device=kernels.device)
        self.forward = ForwardPass(model, device, self._state_cache, drafter)
        self.versions: WeightVersions | None = None

    def allocate_cache(self, config: SchedulerConfig) -> None:
        """With one more block and recurrent state, for the padding of graphs."""
        decoder = self._decoder
        decoder.allocate_cache(config.num_blocks + 1)
        if decoder.recurrent is not None:
            decoder.recurrent.allocate(config.num_recurrent_states + decoder.graph_safe)
            if decoder.graph_safe:
                decoder.recurrent.copy(None, config.num_recurrent_states)
        if self._drafter is not None:
            self._drafter.allocate_cache(config.num_blocks)

    def forget_graphs(self) -> None:
        for recorded in self.forward.graphs, self.forward.replays:
            if recorded is not None:
                recorded.forget()

    def check(self, options: Options, readout: Readout) -> None:
        lens = options.capture and options.capture.lens
        if lens is not None and not self._model.has_head:
            raise ValueError("lens needs an LM head, and this model has none: capture its states instead")
        reads_logits = readout.uses_head and self._model.pooled_head is None
        if not self._model.has_head and (reads_logits or LOGITS in options.edited_sites):
            raise ValueError('the site "logits" needs an LM head, and this model has none')
        metric = options.capture and options.capture.gradient_of
        for name, value in ("prompt_embeds", options.prompt_embeds), ("lens", lens), ("gradient_of", metric):
            if value is not None and name in self._model.refusals:
                raise ValueError(f"{name} can't be used, since {self._model.refusals[name]}")

    def encode_media(self, input_rows: Sequence[InputRows], is_wanted: Callable[[], bool]) -> Sequence[InputRows]:
        longest = max((len(run) for rows in input_rows for run in rows.bidirectional), default=0)
        if longest > self._config.max_run_rows:
            raise ValueError(
                f"an image's {longest} positions see one another, so they must share a step, which has room for "
                f"{self._config.max_run_rows}: shrink it with media_options, or raise --max-num-batched-tokens"
            )
        return input_rows if self._encoder is None else self._encoder.encode(input_rows, is_wanted)

    def load_adapter(self, adapter: Lora) -> DeviceAdapter:
        with _needing_room():
            return load_adapter(adapter, self._model.weights)

    def hold(self, matrices: Sequence[Constant]) -> None:
        with _needing_room():
            for matrix in matrices:
                self.device.calculator.hold(matrix)

    def row_costs(self, request: RequestState, computation: Computation) -> tuple[float, float]:
        return row_costs(request, computation, self._decoder, self._config.max_num_batched_tokens)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> LaunchedStep:
        computations = self.computations.members[plan.spans.slots]
        step, readouts = LaunchedStep(plan, computations), readouts_of(plan, computations)
        if self.versions is not None:
            self.versions.hold(plan.weights_version)
        self._copy_states(plan.copies_before)
        if plan.num_rows:
            forwarded = self.forward.run(plan, self.computations, readouts, self._last_sampled)
            self._copy_states(plan.copies_after)
            if np.count_nonzero(plan.batch.samples):
                step.sampled, rows = SampledRows.of_step(plan, self.computations, forwarded.token_ids, self.device)
                step.logits = self._logits(forwarded, rows, step.sampled)
                if computations[0].utterance is not None:
                    step.spoken = rows, self.device.take(forwarded.final, rows)
            for scored in plan.scored:
                self._score_prompt(step, forwarded, scored)
            store = forwarded.store
            step.store = store if self._drafter else None
        else:  # it only recalls rows from the state cache
            store = self._state_cache.store_for(plan, readouts)
        tapped = [self._read(step, store, tap, readout) for tap, readout in zip(plan.taps, readouts, strict=True)]
        step.bring_back(tapped, step.result.tapped.extend)
        self._state_cache.write(store, plan.cache_writes)
        return step

    @torch.inference_mode()
    def sample(self, step: LaunchedStep) -> None:
        if step.logits is not None and step.sampled is not None:
            if self._model.speaker is not None and step.spoken is not None:
                speak(self._model.speaker, self._sampler, step.sampled, *step.spoken, step.logits, step.result)
            else:
                self._last_sampled = self._sample(step, step.sampled, step.logits)
        step.download = self.device.download(step.tensors)
        step.logits, step.tensors = None, []

    def collect(self, step: LaunchedStep) -> StepResult:
        arrays, start = step.download(), 0
        while step.receivers:  # each is let go, since it refers to the step
            count, receive = step.receivers.pop(0)
            receive(arrays[start : start + count])
            start += count
        return step.result

    def go_back(self, requests: Sequence[GradientRows], weights_version: int) -> Iterator[float]:
        kernels = self._model.weights.kernels
        for cost in go_back(self._model, AutogradDevice(kernels.device, self._decoder, kernels.dtype), requests):
            yield cost
            if self.versions is not None:  # a step in between may have run another
                self.versions.hold(weights_version)

    def offer_guesses(self, step: LaunchedStep, result: StepResult) -> np.ndarray | None:
        if self._drafter is None or step.store is None:
            return None
        count = len(step.plan.batch.slots)
        ends = step.plan.spans.outcome(result).end_positions[:count]
        with torch.inference_mode():
            return self._drafter.observe(step.plan, step.computations[:count], ends, step.store)

    @torch.inference_mode()
    def use_idle_time(self) -> None:
        """Graphs go stale only if an update changes how a weight is stored."""
        if (graphs := self.forward.graphs) is not None and graphs.is_stale:
            try:
                graphs.record_all()
            except Exception as fault:  # the eager step still works, so this must not end the server
                self.forward.graphs = None
                logger.warning("after an update of the weights, %s", going_without_graphs(fault))

    def check_device(self) -> None:
        """Some CUDA errors break every later call. Then the server must end, so that clients go elsewhere."""
        if (location := self.device.location).type == "cuda":
            try:
                torch.cuda.synchronize(location)
            except RuntimeError as error:
                raise ServerError(f"{location} can't be used again: {str(error).splitlines()[0]}") from None

    def _copy_states(self, copies: Sequence[RecurrentCopy]) -> None:
        for source, target in copies:
            assert self._decoder.recurrent is not None
            self._decoder.recurrent.copy(source, target)

    def _read(self, step: LaunchedStep, store: Store, tap: Tap, readout: Readout) -> Tensor:
        """One that uses the LM head runs again for each adapter that has its own final norm or head."""
        rows: Tensor = self._state_cache.read(store, tap, readout)
        if not readout.uses_head:
            return rows
        adapters = [step.computations[index].adapter for index in tap.span_indices.tolist()]
        for adapter in {each for each in adapters if each is not None and each.changes_logits}:
            places = np.flatnonzero([each is adapter for each in adapters])
            own = self.device.upload(places if tap.sum_indices is None else np.unique(tap.sum_indices[places]))
            with self._model.weights.adapting(AdaptedRows([adapter], None, self.device.upload)):
                rows.index_copy_(1, own, self._state_cache.read(store, tap, readout)[:, own])
        return rows

    def _logits(self, forwarded: Forwarded, rows: np.ndarray, sampled: SampledRows) -> Tensor:
        final, adapted = forwarded.final, forwarded.adapted
        final = final if len(rows) == len(final) else self.device.take(final, rows)
        if adapted is not None and any(each.changes_logits for each in adapted.adapters):
            with self._model.weights.adapting(adapted.take(rows)):
                return self._edited_logits(forwarded, final, rows)
        if needs_only_argmax(sampled.options) and not (forwarded.edits.edits_logits or self._model.speaker):
            return self._decoder.greedy_logits(final)
        return self._edited_logits(forwarded, final, rows)

    def _edited_logits(self, forwarded: Forwarded, final: Tensor, rows: np.ndarray) -> Tensor:
        """A row that an edit has left with no token to predict becomes all NaN, as after an overflow."""
        logits = self._decoder.logits(final)
        if forwarded.edits.edits_logits:
            forwarded.edits.edit(self.device, LOGITS, logits, rows)
            logits.masked_fill_(~logits.amax(dim=1, keepdim=True).isfinite(), torch.nan)
        return logits

    def _sample(self, step: LaunchedStep, sampled: SampledRows, logits: Tensor) -> Tensor:
        def take_tokens(arrays: list[np.ndarray]) -> None:
            is_nan, token_ids, *read = arrays
            # Only a draft, penalties and bans read a reply's tokens again.
            is_kept = sampled.options["is_adjusted"] | sampled.options["is_masked"] | (self._drafter is not None)
            step.result.token_ids = token_ids.tolist()
            if read:
                stands, num_accepted = sampled.verified(token_ids, *read)
                is_nan, is_kept = is_nan & stands, is_kept & stands
                step.result.token_ids, step.result.num_accepted = token_ids[stands].tolist(), num_accepted.tolist()
            for row in is_nan.nonzero()[0]:
                message = bad_logits_message(int(sampled.lengths[row]) - 1 - sampled.computations[row].origin)
                step.result.errors.setdefault(sampled.computations[row].request_id, message)
            for computation, token_id in zip(sampled.computations[is_kept], token_ids[is_kept].tolist(), strict=True):
                computation.token_ids.append(token_id)

        def scores_of(is_scored: np.ndarray) -> list[tuple[np.ndarray, Scores]]:
            if not len(rows := is_scored.nonzero()[0]):
                return []
            options = [computation.sampling for computation in sampled.computations[rows]]
            counts, listed = [each.logprobs or 0 for each in options], [each.logprob_token_ids for each in options]
            return [(rows, Scores(self.device.take(logits, rows), counts, listed))]

        def take_logprobs(rows: np.ndarray, scores: Scores, arrays: list[np.ndarray]) -> None:
            # The splitter drops those of rejected guesses.
            for computation, entry in zip(sampled.computations[rows], scores.entries(*arrays), strict=True):
                step.result.logprobs.setdefault(computation.request_id, []).append(computation.sampling.shown(entry))

        is_nan = logits[:, 0].isnan()  # a state that overflowed spoils its whole row of logits, so one column tells
        wants_processed = sampled.options["wants_processed"]
        raw = scores_of(sampled.options["wants_logprobs"] & ~wants_processed)
        token_ids = self._sampler.sample(logits, sampled, step.result.errors)
        read = [] if sampled.token_ids is None else [sampled.token_ids]
        step.bring_back([is_nan, token_ids, *read], take_tokens)
        for rows, scores in *raw, *scores_of(wants_processed):
            selected = scores.select(self.device.take(token_ids, rows), self.device)
            step.bring_back(selected, partial(take_logprobs, rows, scores))
        return token_ids

    def _score_prompt(self, step: LaunchedStep, forwarded: Forwarded, scored: ScoredRows) -> None:
        computation, first = step.computations[scored.span_index], scored.first_position
        name, options = computation.request_id, computation.sampling
        entries, ranks = step.result.prompt_logprobs.setdefault(name, []), step.result.prompt_ranks.setdefault(name, [])

        def take_scores(scores: Scores, arrays: list[np.ndarray]) -> None:
            own_ranks, ids, values = arrays
            if len(bad := np.flatnonzero(np.isnan(values[:, 0]))):
                position = first - computation.origin + len(entries) + int(bad[0])
                step.result.errors.setdefault(name, bad_logits_message(position))
            entries.extend(scores.entries(ids, values))
            ranks.extend(own_ranks.tolist())

        def score(rows: slice, next_tokens: Tensor) -> None:
            logits = self._edited_logits(forwarded, forwarded.final[rows], np.arange(rows.start, rows.stop))
            scores = Scores(
                logits, [options.prompt_logprobs or 0] * len(logits), [options.logprob_token_ids] * len(logits)
            )
            tensors = [ranks_of(logits, next_tokens), *scores.select(next_tokens, self.device)]
            step.bring_back(tensors, partial(take_scores, scores))

        size = self.device.rows_at_once(self._decoder.vocab_size)
        next_tokens = self.device.indices(computation.token_ids[first + 1 : first + 1 + scored.num_rows])
        for start in range(0, scored.num_rows, size):
            stop = min(start + size, scored.num_rows)
            rows = slice(scored.offset + start, scored.offset + stop)
            with self._model.weights.adapting(forwarded.adapted and forwarded.adapted.take(rows)):
                score(rows, next_tokens[start:stop])


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ValueError("the device has no room for it: lower --gpu-memory-utilization") from None


def going_without_graphs(fault: Exception) -> str:
    detail = str(fault).strip().partition("\n")[0]
    return f"graphs are off, so decoding is slower: {type(fault).__name__}: {detail:.200}"
