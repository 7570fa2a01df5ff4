"""One model's server: take what clients sent, step the backend, and keep the limits."""

import time
from collections.abc import Callable

import msgspec

from omni.backends import load_backend
from omni.backends.interface import BackendContext
from omni.chat.framings import framing_named
from omni.config import ServerConfig
from omni.runtime.tuning import collect_garbage_rarely, hand_over_the_gil_quickly, keep_freed_memory, limit_spinning
from omni.server.dispatch import Dispatcher
from omni.server.intake import Intake
from omni.server.loaded import read_things
from omni.server.monitoring import AuditLog, Probes
from omni.server.sampling_defaults import sampling_defaults
from omni.transport.server import TICK_SECONDS, Lifetime, ProtocolServer


class ModelServer(Lifetime):
    """Create it on the main thread."""

    def __init__(self, config: ServerConfig) -> None:
        if config.reasoning_parser is not None:
            framing_named(config.reasoning_parser)  # an unknown one should fail before the model loads
        things, probes, audit_log = read_things(config), Probes(config), AuditLog(config.audit_log)
        if config.backend != "sglang":  # its ranks would inherit the limit, and sleep between their many small kernels
            limit_spinning()
        super().__init__(config.drain_s)
        with self._starting(), collect_garbage_rarely():
            server = self._listen(ProtocolServer(config, "model"))
            context = BackendContext(
                config,
                server.streams.outbox,
                publish=lambda output: self.dispatcher.publish(output),
                wake=lambda: server.post(lambda: None),
            )
            self._backend = backend = load_backend(context)
            self._resources.callback(backend.close)
            suggested = sampling_defaults(config) if backend.prompter is None else backend.prompter.sampling_defaults
            defaults = {"sampling_defaults": dict(suggested), "logprobs_mode": config.logprobs_mode}
            self.info = backend.info = msgspec.structs.replace(backend.info, **defaults)
            self._intake = intake = Intake(config, backend, things)
            self._resources.callback(intake.close)
            self.dispatcher: Dispatcher = Dispatcher(config, server, backend, intake, probes, audit_log)
            server.handler = self.dispatcher
        keep_freed_memory()
        hand_over_the_gil_quickly()
        self._resources.enter_context(collect_garbage_rarely())

    def drain(self) -> None:
        super().drain()
        self._server.post(self.dispatcher.resume)

    def run(self, on_tick: Callable[[], None] = lambda: None) -> None:
        """Serve until drained."""
        server, is_busy, next_tick = self._server, False, 0.0
        while not self._is_drained(len(server.streams) - len(self.dispatcher.watches)):
            server.handle_messages(wait_s=0 if is_busy else TICK_SECONDS)
            is_busy = self.dispatcher.pause_mode != "keep" and self._backend.step()
            self.dispatcher.answer_pauses()
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + TICK_SECONDS
                server.streams.evict_stalled()
                self.dispatcher.fail_stalled_watches()
                self._intake.calls.updates.forget_stalled()
                on_tick()
