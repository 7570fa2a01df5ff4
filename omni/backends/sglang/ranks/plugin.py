"""Runs the executor inside each of SGLang's steps. The first rank sends the server what readers are owed."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from omni.backends.sglang.listed import listed_sites
from omni.backends.sglang.ranks.graphs import GraphSites
from omni.backends.sglang.ranks.holdings import Holdings
from omni.backends.sglang.ranks.parts import Decoder, apply_norm, window_of
from omni.backends.sglang.ranks.points import Visits, argument_named, given_as
from omni.backends.sglang.ranks.row_cache import RowCache, block_hashes
from omni.backends.sglang.ranks.sampling import apply_bans, process
from omni.backends.sglang.ranks.sender import Sender
from omni.backends.sglang.ranks.site_check import TRIAL_ROWS, check_sites
from omni.backends.sglang.ranks.step import Running, Span, Step
from omni.backends.sglang.relay_messages import Launch, Ready, Refusal, StepRows, from_text
from omni.backends.sglang.work import Work
from omni.errors import LaunchError
from omni.kernels.interface import BLOCK_SIZE
from omni.options.sampling import Sampling
from omni.program.computation import Computation
from omni.program.executor import Executor
from omni.program.sites import LOGITS, Site, SiteTable, visited_as
from omni.program.store import StateCache
from omni.runner.devices import state_cache_bytes
from omni.runner.torch_device import TorchDevice

logger = logging.getLogger(__name__)


class _Head:
    """SGLang's own, whose logits take every rank. The start-up check fills it in."""

    norm: Any
    processor: Any
    weights: Any

    def final_norm(self, rows: Tensor) -> Tensor:
        if self.norm is None:
            raise RuntimeError("the lens needs the model's final norm, which could not be verified in SGLang's model")
        return apply_norm(self.norm, rows)

    def logits(self, final: Tensor) -> Tensor:
        metadata = LogitsMetadata(forward_mode=ForwardMode.DECODE)
        logits: Tensor = self.processor._get_logits(final.contiguous(), self.weights, metadata, use_logits_buffer=False)
        return logits


class Plugin:
    """Its methods are in the order in which SGLang calls them."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._visits, self._head = launch, Visits(), _Head()
        self._sender: Sender | None = None  # on the first rank alone
        self._sites: list[Site] = []
        self._table = SiteTable()
        self._graphs: GraphSites | None = None
        self._step: Step | None = None

    def take_memory(self, runner: Any) -> None:
        """Before SGLang gives what is free to its KV cache."""
        config, location = self._launch.config, torch.device(runner.device)
        if location.type == "cuda":
            location = torch.device("cuda", runner.gpu_id)
        self._runner, self._width = runner, runner.model_config.hidden_size
        self._device = TorchDevice(location, self._head, runner.dtype)
        self.holdings = Holdings(runner, self._device)
        self._block_bytes = BLOCK_SIZE * self._width * runner.dtype.itemsize
        num_bytes = state_cache_bytes(config, location) if config.capture_layers else 0
        # The ranks must agree on which rows are cached, whatever memory each has free.
        num_blocks = min(get_parallel().tp_group.all_gather_object(num_bytes)) // self._block_bytes
        self.row_cache = RowCache(num_blocks)
        self._state_cache = StateCache(self._device, num_blocks * BLOCK_SIZE, self._width, runner.dtype)
        if get_parallel().tp_rank == 0:
            self._sender = Sender(self._launch.events_address)

    @torch.no_grad()
    def find_sites(self, run_trial: Callable[[int], object]) -> None:
        """Hooks the listed ones, and readies them for the graphs that SGLang is about to record."""
        if type(self._runner.model).__module__ == "sglang.srt.models.transformers":  # its fallback, whatever it is told
            self._refuse(
                "SGLang has no model of its own for this architecture, or can't import it: use --backend native"
            )
        if not (names := self._launch.config.capture_layers):
            return
        runner, num_layers = self._runner, self._runner.model_config.num_hidden_layers
        try:
            decoder = Decoder(runner.model, runner.model_config.hf_text_config, num_layers)
            decoder.processor.register_forward_pre_hook(self._note_head, with_kwargs=True)
            check = check_sites(decoder, runner.dtype, partial(run_trial, TRIAL_ROWS))
            kinds = tuple(f"{kind}." for kind in self._launch.withheld_kinds)
            widths = {name: check.widths[name] for name in check.points if not name.startswith(kinds)}
            self._sites = listed_sites(names, num_layers, widths)
        except ValueError as error:
            self._refuse(f"--capture-layers: {error}")
        self._table, self._head.norm = check.table({site.name for site in self._sites}), check.final_norm
        for site in self._sites:
            self._visits.attach(site.name, check.points[site.name])
        decoder.processor.register_forward_hook(self._check_recording)
        self._graphs = GraphSites(self._device, self._sites, runner.max_running_requests, self._width, runner.dtype)
        self._visits.begin(self._graphs.executor, 0, runner.max_running_requests)

    def report_ready(self) -> None:
        self._visits.begin(None)
        layers = [site.depth for site in self._sites if site.layer is not None]
        if self._sender is not None:
            self._sender.send(partial(Ready, layers, self._table, window_of(self._runner.model)))

    def open(self, request_id: str, text: str | None, prompt: Sequence[int], salt: str | None) -> Running:
        if text is None:
            return Running(Computation(request_id, [], Sampling(), seed=0), [], [])
        work, matrices = from_text(text, Work), self.holdings.matrices
        reads = work.reads(matrices, self._width)
        reads_prompt = any(positions[0] < len(prompt) - 1 for _, positions in reads)
        return Running(
            work.computation(request_id, matrices), reads, block_hashes(prompt, salt) if reads_prompt else []
        )

    def begin_step(self, spans: list[Span]) -> None:
        self._step = step = Step(spans, self.row_cache)
        self._store = self._state_cache.store_for(step, step.readouts)
        self._visits.begin(Executor(self._store, step.edits.editors(self._device)), step.num_rows, step.num_rows)
        self._is_replayed = False
        self._peak_logits: list[Tensor] = []
        self._is_finite: Tensor | None = None  # of each span, if the step has a prompt's rows
        self._ranks: Sequence[Tensor] = ()  # of each span, if the step scores any prompt

    def prepare_replay(self) -> bool:
        """False makes the step eager."""
        if self._step is None or self._graphs is None:
            return True
        self._is_replayed = self._graphs.load(set(self._store.sites), self._step.edits)
        self._store = self._graphs.store if self._is_replayed else self._store
        return self._is_replayed

    def edit_logits(self, logits: Tensor, batch_rows: np.ndarray) -> None:
        """A row that an edit has left with no token to predict becomes all NaN, as after an overflow."""
        if self._step is not None and self._step.edits.edits_logits and not self._unedited():
            self._step.edits.edit(self._device, LOGITS, logits, batch_rows)
            logits.masked_fill_(~logits.amax(dim=1, keepdim=True).isfinite(), torch.nan)

    def after_scoring(self, ranks: Sequence[Tensor]) -> None:
        self._ranks = ranks

    def after_prefill(self, logits: Tensor) -> None:
        """A masked NaN still spoils the earlier rows of its span, which other prompts may begin with."""
        self._is_finite = logits.amax(dim=1).isfinite()

    def before_sampling(self, logits: Tensor) -> None:
        if self._step is None:
            return
        if not self._ranks:  # or they were edited as they were scored
            self.edit_logits(logits, self._step.batch.offsets + self._step.batch.num_rows - 1)
        if self._sender is not None:
            self._peak_logits = [logits.amax(dim=1).float()]

    def before_drawing(self, logits: Tensor, reported: Tensor | None) -> None:
        """SGLang has applied penalties, biases and guides to `logits` by now."""
        if self._step is not None:
            apply_bans(logits, self._step.spans, self._device)
            if reported is not None:
                process(logits, reported, self._step.spans, self._device)

    @torch.no_grad()
    def end_step(self) -> list[int]:
        """Gives the spans that overflowed or lost their edits, whose keys and values no other request may use."""
        step, unedited, reached = self._step, self._unedited(), self._visits.reached
        assert step is not None
        self._step = None
        self._visits.begin(None)
        spoiled = [index for index, span in enumerate(step.spans) if unedited and span.request.computation.edits]
        for index in spoiled:
            step.errors[step.spans[index].request.request_id] = (
                f"SGLang's step never reached the site {min(unedited)!r}"
            )
        overflowed = [] if self._is_finite is None else np.flatnonzero(~self._is_finite.cpu().numpy()).tolist()
        tapped = [self._read(step, index) for index in range(len(step.taps))]
        # Only by what every rank knows, or their caches would differ. A readout may fail on one alone.
        written = {visited_as(write.plane[0]) for write in step.cache_writes}
        if unedited or overflowed or not (self._is_replayed or written.issubset(reached)):
            self.row_cache.forget(step.cache_writes)
        else:
            self._state_cache.write(self._store, step.cache_writes)
        if self._sender is not None:
            self._send(self._sender, step, tapped)
        return spoiled + overflowed

    def _unedited(self) -> set[str]:
        """A kernel that SGLang keeps for some sizes of batch may pass a site by."""
        assert self._step is not None
        return set() if self._is_replayed else set(map(visited_as, self._step.edits.stages)) - set(self._visits.reached)

    def _read(self, step: Step, index: int) -> Tensor:
        readout = step.readouts[index]
        try:
            if self._sender is not None or readout.uses_head:
                rows: Tensor = self._state_cache.read(self._store, step.taps[index], readout)
                return rows
        except RuntimeError as fault:  # such as a lack of memory, which need not end the other requests
            logger.exception("a readout failed")
            step.errors |= dict.fromkeys(step.gatherings[index].request_ids, f"the step failed: {fault}")
        return self._device.empty((0,), torch.float32)

    def _send(self, sender: Sender, step: Step, tapped: list[Tensor]) -> None:
        pairs = zip(step.spans, self._ranks, strict=False)
        ranks = {span.request.request_id: own for span, own in pairs if len(own)}
        download = self._device.download([*tapped, *ranks.values(), *self._peak_logits])
        pieces, errors, num_taps, ranked_ids = step.pieces, step.errors, len(tapped), list(ranks)
        cached_bytes = self.row_cache.blocks.num_filled * self._block_bytes

        def message() -> StepRows:
            arrays = iter(download())
            rows = [next(arrays) for _ in range(num_taps)]
            ranks_by_id = {request_id: next(arrays) for request_id in ranked_ids}
            return StepRows(pieces, rows, next(arrays, None), ranks_by_id, errors, cached_bytes)

        sender.send(message)

    def _note_head(self, processor: Any, args: Any, kwargs: Any) -> None:
        self._head.processor = processor
        self._head.weights = given_as(args, kwargs, argument_named(processor, "lm_head", 2))

    def _check_recording(self, *_: object) -> None:
        """At the end of each forward pass that a graph may be made of."""
        if self._graphs is not None and self._visits.visitor is self._graphs.executor:
            if missed := [site.label for site in self._sites if site.name not in self._visits.reached]:
                self._refuse(f"--capture-layers: one of SGLang's graphs fuses {missed[0]!r} away, so leave it out")
            self._visits.reached.clear()

    def _refuse(self, reason: str) -> NoReturn:
        """The fault ends SGLang, whose own account of that is only a log."""
        if self._sender is not None:
            self._sender.send(partial(Refusal, reason))
            self._sender.flush()
        raise LaunchError(reason)
