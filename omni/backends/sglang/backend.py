"""Hands admitted requests to SGLang, and what it computes to the splitter."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from omni.backends.interface import BackendContext
from omni.backends.sglang.admission import Admission, check_size
from omni.backends.sglang.options import check_layers, check_options, order_for
from omni.backends.sglang.progress import Progress, packed
from omni.backends.sglang.relay_client import RelayClient
from omni.backends.sglang.relay_messages import Cancel, Limits, StepRows, Updates
from omni.program.computation import Computation, InputRows
from omni.program.device import HOST
from omni.program.readout import Readout
from omni.program.sites import residual_sites
from omni.tokenizer import Tokenizer
from omni.transport.info import Info
from omni.transport.messages import Options, Stats
from scheduling.batch import Span, StepResult
from scheduling.delivery.chunks import ChunkBatch
from scheduling.output_processor import PackedSplitter
from scheduling.plan import Tap
from scheduling.request import RequestState, RequestTable
from scheduling.splitter import StepOutput

# SGLang gets a queue as long as its batch: enough to refill it, without reserving bytes for a long wait.
_ADMITTED_PER_SLOT = 2
# Programs run on the server's thread. This many multiplications take a core some tens of milliseconds.
_PRODUCTS_A_TURN = 2**31


class SGLangBackend:
    def __init__(
        self,
        context: BackendContext,
        relay: RelayClient,
        limits: Limits,
        layers: Sequence[int],
        tokenizer: Tokenizer,
        revision: str | None,
    ) -> None:
        config = context.config
        self.info = Info(
            model=config.served_model_name or config.model,
            backend=config.backend,
            num_layers=limits.num_layers,
            hidden_size=limits.hidden_size,
            vocab_size=limits.vocab_size,
            max_model_len=limits.context_length,
            max_num_seqs=config.max_num_seqs,
            kv_cache_tokens=limits.kv_cache_tokens,
            dtype=limits.dtype,
            device=limits.device,
            revision=revision,
            sites=residual_sites(limits.num_layers, limits.hidden_size, layers),
        )
        self.tokenizer = tokenizer
        self.table = RequestTable(context.outbox.credit)
        self._publish = context.publish
        self._share_bytes = context.outbox.share_bytes
        self._relay = relay
        self._limits = limits
        self._layers = layers
        self._splitter = PackedSplitter(self.table)
        self._admission = Admission(context.outbox, self.table)
        self._computations: dict[str, Computation] = {}
        self._admitted: dict[str, Progress] = {}
        self._behind: dict[Progress, None] = {}  # those whose turn ended before their rows did
        self._num_preemptions = 0
        self._num_computed_tokens = 0
        self._num_cached_tokens = 0

    def check(self, options: Options, readout: Readout, num_prompt_tokens: int) -> None:
        check_options(options, readout, num_prompt_tokens, self._limits)
        check_layers(readout, self._layers, self.info.num_layers)
        check_size(options, readout.format, num_prompt_tokens, self._share_bytes)

    def encode_media(self, input_rows: Sequence[InputRows], is_wanted: Callable[[], bool]) -> Sequence[InputRows]:
        raise ValueError("the SGLang backend reads only text")

    def load_adapter(self, adapter: object) -> NoReturn:
        raise ValueError("adapters are not supported on the SGLang backend: use --backend native")

    def hold(self, matrices: object) -> None:
        """Its readouts run on the host."""

    def read_weight(self, name: str) -> NoReturn:
        raise ValueError("weights are not supported on the SGLang backend: use --backend native")

    def num_weights(self) -> NoReturn:
        raise ValueError("update_weights is not supported on the SGLang backend: use --backend native")

    def stage_weights(self, arrays: object) -> NoReturn:
        self.num_weights()

    def add(self, request: RequestState, computation: Computation) -> None:
        self._splitter.add(request)
        self._computations[request.request_id] = computation
        if failures := self._admission.add(request, computation.sampling):
            self._publish(StepOutput(ChunkBatch(), [], failures))

    def finish(self, request: RequestState, reason: str, error: str | None = None) -> None:
        output = self._splitter.end(request, reason, error)
        self._forget(request)
        self._publish(output)

    def step(self) -> bool:
        news, self._behind = self._behind, {}
        # Rows that wait for a turn are in no one's budget, so past a client's share of them SGLang waits too.
        has_room = sum(progress.held_bytes for progress in news) <= self._share_bytes
        for event in self._relay.take() if has_room else ():
            news |= dict.fromkeys(self._note_step(event) if isinstance(event, StepRows) else self._note_updates(event))
        self._advance(list(news))
        for request in self._admission.admit(_ADMITTED_PER_SLOT * self.info.max_num_seqs - len(self._admitted)):
            order = order_for(request, self._computations[request.request_id], self.table, self._limits)
            self._admitted[request.request_id] = Progress(request, order)
            self._relay.send(order)
        if (probes := self._admission.probes()).readers:
            self._publish(probes)
        return bool(self._behind) or not has_room  # otherwise each event wakes the server

    @property
    def num_waiting(self) -> int:
        return len(self._admission)

    def stats(self) -> Stats:
        lengths = [progress.num_computed for progress in self._admitted.values() if progress.num_computed]
        return Stats(
            running=len(lengths),
            waiting=len(self._splitter.requests) - len(lengths),
            parked=self._admission.num_parked,
            kv_tokens_used=sum(lengths),
            preemptions=self._num_preemptions,
            computed_tokens=self._num_computed_tokens,
            cached_tokens=self._num_cached_tokens,
            generated_tokens=self._splitter.num_generated_tokens,
        )

    def close(self) -> None:
        self._relay.close()

    def _note_step(self, step: StepRows) -> list[Progress]:
        """SGLang runs a finished request a little longer, so some of a step may concern no one."""
        news = []
        for index, span in enumerate(step.computed):
            self._num_computed_tokens += span.stop - span.start
            if progress := self._admitted.get(span.request_id):
                self._num_preemptions += span.num_retractions - progress.num_retractions
                self._num_cached_tokens += 0 if progress.num_computed else span.start
                progress.add_span(span)
                if step.peak_logits is not None and not math.isfinite(step.peak_logits[index]):
                    progress.add_bad_logits(span.stop - 1)
                if (ranks := step.ranks.get(span.request_id)) is not None:
                    progress.add_ranks(span.stop - len(ranks), ranks.tolist())
                news.append(progress)
        for group in step.groups:
            offset = 0
            for request_id, first_position, num_rows in group.runs:
                if progress := self._admitted.get(request_id):
                    progress.add_rows(first_position, group.rows[:, offset : offset + num_rows])
                offset += num_rows
        return news

    def _note_updates(self, event: Updates) -> list[Progress]:
        news = []
        for update in event.updates:
            if progress := self._admitted.get(update.request_id):
                progress.add_update(update)
                news.append(progress)
        return news

    def _advance(self, news: list[Progress]) -> None:
        """Publish what has come whole, as steps of one span a request, up to the end of each one's turn."""
        ends = {each: each.num_joined + self._positions_a_turn(each.request) for each in news}
        while parts := {each: part for each in news if (part := self._next_span(each, ends[each]))}:
            batch, result = packed(list(parts.values()))
            output = self._splitter.split_packed(batch, result, partial(self._read, result))
            self._admission.spend(output)
            for progress in (news := list(parts)):
                if progress.request.finished:
                    self._forget(progress.request)
                elif progress.num_joined == ends[progress]:
                    self._behind[progress] = None
            self._publish(output)

    def _next_span(self, progress: Progress, end: int) -> tuple[Span, StepResult] | None:
        request = progress.request
        try:
            if not request.finished and (part := progress.next_span(int(self.table.max_length[request.slot]), end)):
                if self._splitter.check_span(part[0]) and not part[1].hidden:
                    raise ValueError(f"SGLang sent no rows from position {part[0].first_position} on")
                return part
        except ValueError as error:
            self.finish(request, "error", str(error))
        return None

    def _positions_a_turn(self, request: RequestState) -> int:
        """How far a request may advance before the others have their turn."""
        cost = self._computations[request.request_id].readouts[request.readers[0].format.key].cost
        return max(1, _PRODUCTS_A_TURN // cost) if cost else sys.maxsize

    def _read(self, result: StepResult, request_id: str, tap: Tap) -> np.ndarray:
        readout = self._computations[request_id].readouts[tap.format_key]
        planes = np.stack([result.hidden[site.depth][tap.rows] for site in readout.sites])
        return readout.run(HOST, planes, tap.sum_indices)

    def _forget(self, request: RequestState) -> None:
        del self._computations[request.request_id]
        self._admission.remove(request)
        if progress := self._admitted.pop(request.request_id, None):
            self._behind.pop(progress, None)
            if not progress.has_ended:
                self._relay.send(Cancel(request.request_id))
