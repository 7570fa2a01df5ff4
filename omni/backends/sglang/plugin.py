"""Runs inside SGLang's scheduler, and sends each step's spans and wanted rows to the server as raw bytes."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import Queue
from typing import Any

import numpy as np
import torch
import zmq
from torch import Tensor

from omni.backends.sglang import internals
from omni.backends.sglang.relay_messages import LAUNCH_VARIABLE, Launch, Refusal, RowGroup, StepRows
from omni.errors import LaunchError
from omni.program.executor import Executor
from omni.program.sites import Site, layer_site
from omni.program.store import Store
from omni.runner.torch_device import TorchDevice
from omni.transport import framing

# If the server falls this far behind, the scheduler waits for it.
_STEPS_AHEAD = 4


def register() -> None:
    """SGLang's entry point. It does nothing in an SGLang that omni-serve didn't start."""
    if LAUNCH_VARIABLE in os.environ:
        plugin = Plugin(Launch.from_environment())
        internals.register_hooks(plugin.before_graphs, plugin.before_sampling, plugin.after_ranking, plugin.after_step)


class Plugin:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._sender: _Sender | None = None  # on the first rank alone: every rank has the same rows
        self._hooked: set[int] = set()  # each layer, once its hook has run
        # Of the running step.
        self._peak_logits: list[Tensor] = []
        self._ranks: Sequence[Tensor] = ()  # of each span, if it scores any prompt

    def before_graphs(self, runner: Any) -> None:
        launch, (self._num_layers, max_rows, width) = self._launch, internals.step_shape(runner)
        self._device = TorchDevice(torch.device(runner.device))
        self._sites = {layer: Site(layer_site(layer), width, layer) for layer in launch.layers}
        if internals.is_first_rank():
            self._sender = _Sender(launch.events_address)
        hooked = [site for layer, site in self._sites.items() if layer <= self._num_layers]
        # Its memory never moves, so a graph that recorded the visits refills it on every replay.
        memory = self._device.empty((len(hooked) * max_rows, width), runner.dtype)
        self._store = Store.of_whole_sites(self._device, hooked, max_rows, memory)
        executor = Executor(self._store, {})

        def visit(site: Site, rows: Tensor) -> None:
            executor.visit(site.name, rows[:max_rows])  # any excess is a graph's padding
            self._hooked.add(site.depth)

        for site in hooked:
            internals.hook_layer(runner, launch.architecture, site.depth, partial(visit, site))

    def before_sampling(self, logits: Tensor) -> None:
        if self._sender is not None:
            self._peak_logits = [logits.amax(dim=1).float()]

    def after_ranking(self, ranks: Tensor, counts: Sequence[int]) -> None:
        self._ranks = ranks.split(list(counts))

    def after_step(self, batch: Any, output: Any) -> None:
        if self._sender is None:
            return
        computed, num_rows = [], 0
        groups: dict[tuple[int, ...], tuple[list[tuple[str, int, int]], list[int]]] = {}  # by layers: runs, and rows
        for span, wanted in internals.spans_of(batch):
            computed.append(span)
            if wanted is not None and (positions := range(max(span.start, wanted.start), min(span.stop, wanted.stop))):
                runs, rows = groups.setdefault(wanted.layers, ([], []))
                runs.append((span.request_id, positions.start, len(positions)))
                rows += range(num_rows + positions.start - span.start, num_rows + positions.stop - span.start)
            num_rows += span.stop - span.start
        states = self._states(self._sender, output, num_rows) if groups else {}
        gathered = [
            torch.stack([self._device.take(states[layer], np.array(rows)) for layer in layers])
            for layers, (_, rows) in groups.items()
        ]
        ranks = {span.request_id: own for span, own in zip(computed, self._ranks, strict=False) if len(own)}
        download = self._device.download([*gathered, *ranks.values(), *self._peak_logits])
        self._peak_logits, self._ranks = [], ()
        runs_of_groups, ranked_ids = [runs for runs, _ in groups.values()], list(ranks)

        def message() -> StepRows:
            arrays = iter(download())
            row_groups = [RowGroup(runs, next(arrays)) for runs in runs_of_groups]
            ranks_by_id = {request_id: next(arrays) for request_id in ranked_ids}
            return StepRows(computed, row_groups, next(arrays, None), ranks_by_id)

        self._sender.send(message)

    def _states(self, sender: "_Sender", output: Any, num_rows: int) -> dict[int, Tensor]:
        states = {layer: self._store.rows_of(self._sites[layer], num_rows) for layer in self._hooked}
        states[self._num_layers + 1] = internals.final_states(output)
        for layer in self._launch.layers:
            if states.get(layer) is None or len(states[layer]) < num_rows:
                name = '"final"' if layer > self._num_layers else layer
                reason = f"SGLang's model doesn't give layer {name}: leave it out of --capture-layers"
                sender.send(partial(Refusal, reason))  # the fault ends SGLang, whose own account of that is only a log
                sender.flush()
                raise LaunchError(reason)
        return states


class _Sender:
    """Waits for the device on a thread of its own, so that the scheduler can launch the next step meanwhile."""

    def __init__(self, address: str) -> None:
        queue: Queue[Callable[[], StepRows | Refusal]] = Queue(_STEPS_AHEAD)
        self._queue, self.send, self.flush = queue, queue.put, queue.join
        self._socket = zmq.Context().socket(zmq.PUSH)
        self._socket.sndhwm = _STEPS_AHEAD
        self._socket.connect(address)
        threading.Thread(target=self._run, name="omni-rows", daemon=True).start()

    def _run(self) -> None:
        try:
            while True:
                message = self._queue.get()()
                self._socket.send_multipart(framing.encode(message), copy=False)
                self._queue.task_done()
        except Exception:
            logging.getLogger(__name__).exception("the rows can't be sent")
            os._exit(1)  # or clients would wait for them for ever
