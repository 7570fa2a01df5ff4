"""Hands admitted requests to SGLang, and what it computes to the splitter."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import msgspec
import numpy as np
import torch

from omni.backends.interface import BackendContext, PromptShape
from omni.backends.sglang.admission import Admission, check_size
from omni.backends.sglang.options import check_options, check_step_memory, order_for
from omni.backends.sglang.progress import Joined, Progress, merged
from omni.backends.sglang.relay_client import Held, RelayClient
from omni.backends.sglang.relay_messages import Adapter, Cancel, Limits, Matrix, StepRows, Updates
from omni.backends.sglang.updates import WeightUpdates
from omni.loadables.lora import Lora
from omni.media.prompter import Prompter
from omni.program.computation import Computation, InputRows
from omni.program.operations import Constant
from omni.program.readout import Readout
from omni.runner.adapters import adapter_digest
from omni.tokenizer import Tokenizer
from omni.transport.info import Info
from omni.transport.messages import Options, Stats
from scheduling.batch import Batch
from scheduling.delivery.chunks import ChunkBatch
from scheduling.delivery.reader_table import Claims
from scheduling.output_processor import PackedSplitter
from scheduling.request import RequestState, RequestTable
from scheduling.splitter import StepOutput


class SGLangBackend:
    prompter: Prompter | None = None

    def __init__(
        self,
        context: BackendContext,
        info: Info,
        tokenizer: Tokenizer,
        relay: RelayClient,
        limits: Limits,
        updates: WeightUpdates,
    ) -> None:
        self.info, self.tokenizer = info, tokenizer
        self.table = RequestTable(context.outbox.credit)
        self.num_weights = updates.num_weights
        self._publish, self._share_bytes = context.publish, context.outbox.share_bytes
        self._most_bytes = context.outbox.total.limit
        self._relay, self._limits, self._updates = relay, limits, updates
        self._splitter = PackedSplitter(self.table)
        self._admission = Admission(context.outbox, self.table, info.max_num_seqs)
        self._computations: dict[str, Computation] = {}
        self._awaiting_weights: dict[RequestState, None] = {}
        self._admitted: dict[str, Progress] = {}
        # Finished here, and not yet in SGLang, whose ranks must keep their matrices, adapters and weights till then.
        self._ending: dict[str, Computation] = {}
        self._counts: Counter[str] = Counter()  # by the names of `Stats`

    def check(self, options: Options, readout: Readout, prompt: PromptShape | None) -> None:
        if prompt is not None:
            check_options(options, prompt, self._limits)
            check_size(options, readout.format, prompt.num_tokens, self._share_bytes)
        longest = self._limits.max_prompt_tokens if prompt is None else prompt.num_tokens
        check_step_memory(options, readout, longest, self._limits, self._most_bytes)

    def encode_media(self, input_rows: Sequence[InputRows], is_wanted: Callable[[], bool]) -> Sequence[InputRows]:
        return input_rows  # SGLang encodes it

    def load_adapter(self, adapter: Lora) -> Held:
        if not self.info.takes_adapters:
            raise ValueError(
                "SGLang takes adapters only if it is launched with --lora or --sglang-arg enable_lora=true"
            )
        if whole := {*adapter.weights, *adapter.base_weights}:
            raise ValueError(
                f"the adapter holds all of {min(whole):.200}, and SGLang takes only low-rank factors: "
                "merge it into the model, or use --backend native"
            )
        factors = {name: (down, adapter.up[name]) for name, down in adapter.down.items()}
        tensors = {f"{name}.weight": (torch.tensor(down), torch.tensor(up)) for name, (down, up) in factors.items()}
        return self._relay.hold(Adapter(factors), adapter_digest(tensors, {}))

    def hold(self, matrices: Sequence[Constant]) -> None:
        for matrix in matrices:
            matrix.on_device = matrix.on_device or self._relay.hold(Matrix(matrix.values), matrix.digest())

    def read_weight(self, name: str) -> NoReturn:
        raise ValueError("weights is not supported on the SGLang backend, which fuses and splits them over its ranks")

    def stage_weights(self, arrays: Mapping[str, np.ndarray]) -> Callable[[], int]:
        add_version = self._updates.stage(arrays)

        def commit() -> int:
            version = add_version()
            self.info = msgspec.structs.replace(
                self.info, weights_version=version, weights_id=self._updates.digests.weights_id
            )
            return version

        return commit

    def add(self, request: RequestState, computation: Computation) -> None:
        self._splitter.add(request)
        self._computations[request.request_id] = computation
        self._enqueue(request)

    def finish(self, request: RequestState, reason: str, error: str | None = None) -> None:
        if not request.finished:
            output = self._splitter.end(request, reason, error)
            self._forget(request)
            self._publish(output)

    def step(self) -> bool:
        news: dict[Progress, None] = {}
        for event in self._relay.take():
            news |= dict.fromkeys(self._note_step(event) if isinstance(event, StepRows) else self._note_updates(event))
        self._advance(list(news))
        for request in self._admission.unread() if self._awaiting_weights else ():
            self.finish(request, "error", "it waited unread, while others waited for an update of the weights")
        while self._updates.advance(self._is_in_use):
            waiting, self._awaiting_weights = self._awaiting_weights, {}
            for request in waiting:
                if not request.finished:
                    self._enqueue(request)
        for request, is_owed_a_slot in self._admission.admit([each.request for each in self._admitted.values()]):
            computation = self._computations[request.request_id]
            order, readers = order_for(request, computation, self.table, self._limits)
            self._admitted[request.request_id] = Progress(request, computation.sampling, readers)
            order.goes_first = is_owed_a_slot
            self._relay.send(order)
        if (probes := self._admission.probes()).readers:
            self._publish(probes)
        return False  # each event wakes the server

    @property
    def num_waiting(self) -> int:
        return len(self._admission) + len(self._awaiting_weights)

    def stats(self) -> Stats:
        lengths = [progress.num_computed for progress in self._admitted.values() if progress.num_computed]
        return Stats(
            **self._counts,
            running=len(lengths),
            waiting=len(self._splitter.requests) - len(lengths),
            parked=self._admission.num_parked,
            kv_tokens_used=sum(lengths),
            generated_tokens=self._splitter.num_generated_tokens,
        )

    def close(self) -> None:
        self._relay.close()

    def _enqueue(self, request: RequestState) -> None:
        if request.weights_version > self._updates.version:
            self._awaiting_weights[request] = None
        elif failures := self._admission.add(request, self._computations[request.request_id].sampling):
            self._publish(StepOutput(ChunkBatch(), [], failures))

    def _is_in_use(self, version: int) -> bool:
        return bool(self._ending) or any(each.weights_version == version for each in self._splitter.requests.values())

    def _note_step(self, step: StepRows) -> list[Progress]:
        """SGLang runs a finished request a little longer, so some of a step may concern no one."""
        news, counts, num_rows = [], self._counts, []
        counts["state_cache_bytes"] = step.state_cache_bytes
        peaks = iter(() if step.peak_logits is None else step.peak_logits.tolist())
        for piece in step.pieces:
            peak = 0.0 if piece.is_recalled else next(peaks, 0.0)
            counts["cached_tokens" if piece.is_recalled else "computed_tokens"] += piece.stop - piece.start
            if progress := self._admitted.get(piece.request_id):
                counts["preemptions"] += piece.num_retractions - progress.num_retractions
                progress.error = progress.error or step.errors.get(piece.request_id)
                progress.add_piece(piece, step.tapped)
                if not math.isfinite(peak):
                    progress.add_bad_logits(piece.stop - 1)
                if not piece.is_recalled and (ranks := step.ranks.get(piece.request_id)) is not None:
                    progress.add_ranks(piece.stop - len(ranks), ranks.tolist())
                news.append(progress)
                num_rows.append(0 if piece.is_recalled else piece.stop - piece.start)
        self.table.tenants.charge(np.array([each.request.tenant_slot for each in news], np.int64), np.array(num_rows))
        return news

    def _note_updates(self, event: Updates) -> list[Progress]:
        news = []
        for update in event.updates:
            if progress := self._admitted.get(update.request_id):
                progress.add_update(update)
                news.append(progress)
            elif update.ended:
                self._ending.pop(update.request_id, None)
        return news

    def _advance(self, news: list[Progress]) -> None:
        """Publish what has come whole, as steps of one span a request."""
        while joined := {each: part for each in news if (part := self._join(each))}:
            parts = list(joined.values())
            batch, result = Batch([part.span for part in parts]), merged([part.result for part in parts])
            output = self._splitter.split_packed(batch, result, partial(self._read, parts))
            self._admission.spend(output)
            for progress in (news := list(joined)):
                if progress.request.finished:
                    self._forget(progress.request)
            self._publish(output)

    def _join(self, progress: Progress) -> Joined | None:
        request = progress.request
        try:
            return None if request.finished else progress.join(int(self.table.max_length[request.slot]))
        except ValueError as error:
            self.finish(request, "error", str(error))
            return None

    def _read(self, parts: list[Joined], claims: Claims) -> list[np.ndarray]:
        """The ranks read each reader's rows apart, before it was known how many a lossy one would lose."""
        taps: list[list[np.ndarray]] = [[] for _ in claims.taps]
        readers = self.table.readers.member[claims.reader_slots]
        columns = claims.span_indices.tolist(), claims.num_dropped.tolist(), claims.counts.tolist()
        for reader, tap_index, span_index, first, stop in zip(readers, claims.array_indices, *columns, strict=True):
            if first < stop:
                taps[tap_index].append(parts[span_index].rows[reader][:, first:stop])
        return [np.concatenate(pieces, axis=1) for pieces in taps if pieces]

    def _forget(self, request: RequestState) -> None:
        computation = self._computations.pop(request.request_id)
        self._awaiting_weights.pop(request, None)
        self._admission.remove(request)
        if (progress := self._admitted.pop(request.request_id, None)) and not progress.has_ended:
            self._ending[request.request_id] = computation
            self._relay.send(Cancel(request.request_id))
