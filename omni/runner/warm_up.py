"""What a runner does before its first request: it runs its most demanding step, and records its graphs."""

import logging
import sys

import msgspec
import torch

from omni.config import ServerConfig
from omni.errors import LaunchError, reraising
from omni.kernels.interface import BLOCK_SIZE
from omni.models.interface import Model
from omni.options.sampling import Sampling
from omni.program.compile import compile_capture
from omni.program.computation import Computation
from omni.program.model_sites import ModelSites
from omni.program.sites import KINDS, LOGITS, split_site
from omni.program.source import EncoderInfo, Source
from omni.runner import devices
from omni.runner.graph_check import GraphCheck
from omni.runner.graph_tables import AdapterTable
from omni.runner.graphs import MAX_GRAPH_ROWS, Graphs, sizes_up_to
from omni.runner.inputs import Padding
from omni.runner.replays import Replays
from omni.runner.runner import ModelRunner, going_without_graphs
from scheduling.cache.snapshots import RecurrentConfig
from scheduling.capture import FINAL, Capture, Layer
from scheduling.core.running import SchedulerConfig
from scheduling.core.scheduler import Scheduler
from scheduling.delivery.outbox import Channel, Outbox
from scheduling.delivery.reader import Reader
from scheduling.request import RequestState

logger = logging.getLogger(__name__)


def warm_up(
    runner: ModelRunner, model: Model, sites: ModelSites, num_rows: int, num_sequences: int, max_model_len: int
) -> None:
    """Compiles the kernels, and shows how much memory a step takes. It leaves the runner a small KV cache."""
    count, most = min(num_sequences, num_rows), max_model_len - 1
    # Each has a row, and the rest of the rows go to the first that have room.
    lengths = [1 + max(0, min(most, num_rows - count - index * most)) for index in range(count)]
    sources = [None] * count if model.encoder is None else _sources(model.encoder, num_rows, count)
    origins = [source.origin if source else 0 for source in sources]

    config = SchedulerConfig(
        max_num_seqs=len(lengths),
        max_num_batched_tokens=num_rows + sum(origins),
        num_blocks=sum(-(-length // BLOCK_SIZE) for length in (*origins, *lengths)),
        block_size=BLOCK_SIZE,
        recurrent=RecurrentConfig(0, 0, 0) if model.decoder.recurrent else None,
    )
    outbox = Outbox(sys.maxsize, sys.maxsize)
    scheduler, channel = Scheduler(config, outbox.credit), Channel(outbox, outbox.new_share())
    heaviest = Sampling(temperature=1, top_p=0.5, top_k=2, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    sampling = heaviest if model.has_head else Sampling(max_tokens=0)
    readout = compile_capture(sites, Capture(_every_layer(sites)))
    for index, (length, source, origin) in enumerate(zip(lengths, sources, origins, strict=True)):
        name, prompt = str(index), [0] * (origin + length)
        reader = Reader(channel, readout.format, range(origin, len(prompt)))
        request = RequestState(name, prompt, sampling.max_tokens, [reader], scores_prompt=model.has_head, origin=origin)
        request.extra_keys = [(0, name.encode())]  # so that none waits for another's blocks
        scheduler.add(request)
        runner.computations.add(
            request.slot, Computation(name, prompt, sampling, source=source, readouts={readout.format.key: readout})
        )
    runner.allocate_cache(config)
    step = scheduler.next_step()
    assert step is not None
    runner.sample(launched := runner.launch(step.plan))
    runner.collect(launched)
    for request in scheduler.running.prefixes:
        runner.computations.remove(request.slot)


def _sources(encoder: EncoderInfo, num_rows: int, count: int) -> list[Source | None]:
    """Sources are encoded one at a time, so only one need be long, and only in a trial of a full step."""
    longest = encoder.max_positions if num_rows > BLOCK_SIZE else 1
    return [encoder.blank_source(1 if index else longest) for index in range(count)]


class GraphSettings:
    """Which steps are replayed."""

    def __init__(self, config: ServerConfig, model: Model, sites: ModelSites) -> None:
        self._config, self._model, self._kernels = config, model, model.weights.kernels
        self.takes_adapters = bool(config.lora or config.allow_load)
        is_wanted = model.has_head if config.static_decode is None else config.static_decode
        self._is_on = is_wanted and model.decoder.graph_safe
        runs_python = f'this "{model.implementation}" model runs Python in every step'
        if config.graph_sites and not self._is_on:
            reason = runs_python if is_wanted else "this server records none"
            raise LaunchError(f"--graph-sites names the sites that graphs keep, and {reason}: leave it out")
        if config.static_decode and not self._is_on:
            logger.warning("--static-decode is passed over: %s", runs_python)
        if LOGITS in config.graph_sites:
            raise LaunchError("--graph-sites: the logits are computed after a graph has run, so leave them out")
        with reraising(ValueError, LaunchError, "--graph-sites"):
            names = [*_every_layer(sites), *(each for name in config.graph_sites for each in _expanded(name, sites))]
            self._sites = list(dict.fromkeys(map(sites.site, names)))

    @property
    def num_bytes(self) -> int:
        """Of the largest buffers that an accelerator's graphs will take."""
        if not (self._is_on and self._kernels.is_accelerator):
            return 0
        width = self._model.decoder.hidden_size
        num_kept = MAX_GRAPH_ROWS * width * sum(len(site.planes(width)) for site in self._sites)
        adapter_bytes = AdapterTable.size_for(self._model.weights) if self.takes_adapters else 0
        return num_kept * self._kernels.dtype.itemsize + adapter_bytes

    @torch.inference_mode()
    def record(self, runner: ModelRunner, scheduling: SchedulerConfig, max_model_len: int) -> list[str]:
        """Once the caches are allocated, since a graph keeps their addresses. Gives the reason for any fallback."""
        if not self._is_on:
            return []
        padding, forward = Padding(0, scheduling.num_blocks, scheduling.num_recurrent_states), runner.forward
        with devices.out_of_memory("capturing CUDA graphs", "lower --gpu-memory-utilization or --max-num-seqs"):
            try:
                if self._kernels.is_accelerator:
                    forward.graphs = self._graphs(runner, scheduling, max_model_len, padding)
                else:
                    forward.replays = self._replays(runner, scheduling, max_model_len, padding)
            except torch.OutOfMemoryError:
                raise
            except Exception as fault:  # a model's code can raise anything
                runner.check_device()
                logger.warning("self-check: %s", reason := going_without_graphs(fault))
                return [reason]
        return []

    def _graphs(self, runner: ModelRunner, scheduling: SchedulerConfig, max_model_len: int, padding: Padding) -> Graphs:
        sizes = sizes_up_to(
            min(scheduling.max_num_batched_tokens, scheduling.max_num_seqs * (1 + scheduling.max_guesses))
        )
        graphs = Graphs(self._model, runner.device, sizes, self._sites, max_model_len, padding, self.takes_adapters)
        GraphCheck(self._model, graphs, runner.device).verify()
        return graphs

    def _replays(
        self, runner: ModelRunner, scheduling: SchedulerConfig, max_model_len: int, padding: Padding
    ) -> Replays:
        max_rows = scheduling.max_num_batched_tokens + scheduling.max_run_rows
        sites = [site.name for site in self._sites]
        if self._model.implementation != "tuned":  # whose code is ours, and tested
            # On a cache of one block, since a block of the real one lies on a huge page for each head of each layer.
            runner.allocate_cache(msgspec.structs.replace(scheduling, num_blocks=0))
            try:
                Replays(self._model, max_rows, max_model_len, padding._replace(block=0), sites).verify()
            finally:
                runner.allocate_cache(scheduling)
        return Replays(self._model, max_rows, max_model_len, padding, sites)


def _every_layer(sites: ModelSites) -> list[Layer]:
    return [*range(sites.num_layers + 1), FINAL]


def _expanded(name: str, sites: ModelSites) -> list[str]:
    """A kind of site, such as "mlp_out", stands for that site in every block that has it."""
    of_kind = [each for each in sites.sites if name in KINDS and (split_site(each) or [None])[0] == name]
    return of_kind or [name]
