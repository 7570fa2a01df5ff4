"""The backend made of our own scheduler and any runner."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import msgspec
import numpy as np

from omni.backends.gradient_queue import GradientQueue
from omni.backends.interface import BackendContext, PromptShape
from omni.config import MB
from omni.errors import RequestError
from omni.loadables.lora import Lora
from omni.media.prompter import Prompter
from omni.program.computation import Computation, ComputationTable, InputRows
from omni.program.gradient_rows import GradientRows
from omni.program.operations import Constant
from omni.program.readout import Readout
from omni.tokenizer import Tokenizer
from omni.transport.info import Info
from omni.transport.messages import Options, Stats
from scheduling.batch import StepResult
from scheduling.core.planner import Step
from scheduling.core.running import SchedulerConfig
from scheduling.core.scheduler import Scheduler
from scheduling.plan import Plan
from scheduling.request import RequestState
from scheduling.splitter import OutputSplitter, StepOutput

if TYPE_CHECKING:
    from omni.runner.versions import WeightVersions

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

MAX_OLD_VERSIONS = 4  # of the weights, each of which may take as much memory as the model


def check_old_versions(oldest: int, latest: int) -> None:
    """Before one more is added."""
    if latest - oldest >= MAX_OLD_VERSIONS:
        reason = f"a request still runs on version {oldest} of the weights"
        raise RequestError(f"{reason}, and only {MAX_OLD_VERSIONS} old ones are kept: try again", retryable=True)


class Runner(Protocol):
    """Knows a request only by its slot and its `Computation`, and a step only by its `Plan`."""

    computations: ComputationTable  # a request is removed once no later plan has it, though a step in flight may
    versions: "WeightVersions | None" = None  # if it takes updates

    def check(self, options: Options, readout: Readout) -> None:
        """Raise a `ValueError` that names whatever can't be honoured."""

    def encode_media(self, input_rows: Sequence[InputRows], is_wanted: Callable[[], bool]) -> Sequence[InputRows]:
        return input_rows

    def load_adapter(self, adapter: Lora) -> Any: ...

    def hold(self, matrices: Sequence[Constant]) -> None:
        return

    def row_costs(self, request: RequestState, computation: Computation) -> tuple[float, float]:
        """What one of its rows costs, against a plain row's 1; and how much more while its prompt is scored."""
        return 1.0, 0.0

    def launch(self, plan: Plan) -> Any:
        """Start the forward pass, perhaps before the previous step is collected. The methods below get its result."""

    def sample(self, launched: Any) -> None:
        """Start sampling. Every earlier step has been collected by now."""

    def collect(self, launched: Any) -> StepResult:
        """Wait for the step's tokens and taps."""

    def go_back(self, requests: Sequence[GradientRows], weights_version: int) -> Iterator[float]:
        """The backward pass, if its `Info` has `reruns`. It yields each slice's cost, in rows, before it does it."""
        raise ValueError("this backend has no backward pass")

    def offer_guesses(self, launched: Any, result: StepResult) -> np.ndarray | None:
        """How many guesses each span of the batch may have next, if that changes."""
        return None

    def use_idle_time(self) -> None:
        """There is no request, so it may hold up the loop."""
        return

    def check_device(self) -> None:
        """Raise if a fault has left the device unusable."""
        return


@dataclass(slots=True)
class _StepInFlight:
    step: Step
    launched: Any = None
    fault: str | None = None

    def attempt(self, phase: Callable[..., Value], *arguments: object) -> Value | None:
        """A fault skips the remaining phases, and fails this step's requests when it comes to be published."""
        if self.fault is None:
            try:
                return phase(*arguments)
            except Exception as error:
                logger.exception("a step failed")
                self.launched, self.fault = None, f"the step failed: {type(error).__name__}: {error}"
        return None


class StepLoop:
    def __init__(
        self,
        context: BackendContext,
        info: Info,
        tokenizer: Tokenizer,
        config: SchedulerConfig,
        runner: Runner,
        *,
        overlap: bool,
        prompter: Prompter | None = None,
    ) -> None:
        self.info = info
        self.tokenizer, self.prompter = tokenizer, prompter
        self.scheduler = Scheduler(config, context.outbox.credit)
        self.table = self.scheduler.table
        self._splitter = OutputSplitter(self.table)
        self._publish_to_clients = context.publish
        self._runner = runner
        self.encode_media, self.load_adapter, self.hold = runner.encode_media, runner.load_adapter, runner.hold
        self._overlap = overlap
        self._versions = runner.versions
        self._oldest_version = 0
        self._previous: _StepInFlight | None = None
        self._gradients = GradientQueue(
            self,
            context.outbox,
            context.publish,
            max_bytes=int(context.config.gradient_memory_mb * MB),
            max_rows=config.max_num_batched_tokens,
            num_layers=info.num_layers,
        )
        self._spent = 0.0  # of the last step's budget, on backward passes

    def step(self) -> bool:
        if self._oldest_version < self.info.weights_version:
            self._drop_unused_versions()
        # Backward passes have the first claim on every other step's budget, so neither they nor prompts can starve.
        is_busy, self._spent = self._gradients.advance(has_turn=not self._spent) if self._gradients else (False, 0)
        if (step := self.scheduler.next_step(self._spent)) is None:
            if self._previous is None and not (len(self.table) or is_busy):
                self._runner.use_idle_time()
            return self._publish_previous_step() or is_busy or self._spent > 0
        flight = _StepInFlight(step)
        flight.launched = flight.attempt(self._runner.launch, step.plan)
        self._publish_previous_step()  # on the host, while the device runs this one
        flight.attempt(self._runner.sample, flight.launched)
        self._previous = flight
        if flight.fault or not self._overlap:  # the next step must not be planned on tokens that will never come
            self._publish_previous_step()
        return True

    def check(self, options: Options, readout: Readout, prompt: PromptShape | None) -> None:
        self._runner.check(options, readout)

    def num_weights(self) -> int:
        if self.info.speech is not None:
            raise ValueError(f"update_weights is not supported for a model that speaks, such as {self.info.model}")
        if self._versions is None:
            raise ValueError(f"update_weights is not supported on --backend {self.info.backend}: use native")
        return self._versions.num_weights

    def read_weight(self, name: str) -> np.ndarray:
        assert self._versions is not None  # only the native backend takes --allow-load
        return self._versions.read(name)

    def stage_weights(self, arrays: Mapping[str, np.ndarray]) -> Callable[[], int]:
        assert self._versions is not None
        add_version = self._versions.stage(arrays)

        def commit() -> int:
            self._drop_unused_versions()
            check_old_versions(self._oldest_version, self.info.weights_version)
            version = self.info.weights_version + 1
            self.info = msgspec.structs.replace(self.info, weights_version=version, weights_id=add_version())
            return version

        return commit

    def add(self, request: RequestState, computation: Computation) -> None:
        if computation.gradient is None:
            self.start(request, computation)
        else:
            self._gradients.add(request, computation, computation.gradient)

    def finish(self, request: RequestState, reason: str, error: str | None = None) -> None:
        self.stop(request, reason, error)
        self._gradients.end(request, reason, error)

    def start(self, request: RequestState, computation: Computation) -> None:
        request.extra_keys = [*request.extra_keys, *computation.cache_keys()]
        request.row_cost, request.scoring_cost = self._runner.row_costs(request, computation)
        self.scheduler.add(request)
        self._runner.computations.add(request.slot, computation)

    def stop(self, request: RequestState, reason: str, error: str | None = None) -> None:
        if not request.finished:
            output = self._splitter.end(request, reason, error)
            self.scheduler.remove(request)
            self._runner.computations.remove(request.slot)
            self._publish(output)

    def go_back(self, requests: Sequence[GradientRows], weights_version: int) -> Iterator[float]:
        return self._runner.go_back(requests, weights_version)

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting) + self._gradients.num_waiting

    def stats(self) -> Stats:
        running, block_size = self.scheduler.running, self.scheduler.config.block_size
        return Stats(
            running=len(running) + self._gradients.num_past_forward,
            waiting=self.num_waiting,
            parked=self.scheduler.num_parked,
            kv_tokens_used=running.kv_blocks.num_held * block_size,
            state_cache_bytes=running.state_blocks.num_filled * self.scheduler.config.state_block_bytes,
            snapshot_bytes=running.snapshots.used_bytes if running.snapshots else 0,
            gradient_bytes=self._gradients.num_bytes,
            preemptions=running.num_preemptions,
            computed_tokens=self.scheduler.num_computed_tokens,
            drafted_tokens=self.scheduler.num_guesses,
            accepted_tokens=self.scheduler.num_accepted,
            cached_tokens=running.num_cached_tokens,
            generated_tokens=self._splitter.num_generated_tokens,
        )

    def close(self) -> None:
        """There is no process or socket to end."""

    def _drop_unused_versions(self) -> None:
        assert self._versions is not None
        in_use = (request.weights_version for request in self.scheduler.running.prefixes)
        # The oldest comes first, since requests are listed as they arrived.
        oldest = min(next(in_use, self.info.weights_version), self._gradients.oldest_version)
        if oldest > self._oldest_version:
            self._versions.drop_before(oldest)
            self._oldest_version = oldest

    def _publish(self, output: StepOutput) -> None:
        self._publish_to_clients(self._gradients.intercept(output))

    def _publish_previous_step(self) -> bool:
        flight, self._previous = self._previous, None
        if flight is None:
            return False
        step = flight.step
        result = flight.attempt(self._runner.collect, flight.launched)
        output = flight.attempt(self._splitter.split, step.requests, step.claims, result)
        for request in self.scheduler.complete(step, None if flight.fault else result):
            self._runner.computations.remove(request.slot)
        if result is not None and output is not None:
            self._publish(output)
            self._ask_for_guesses(flight, result)
        else:
            for request in step.requests:
                self.stop(request, "error", flight.fault)
            self._runner.check_device()
        return True

    def _ask_for_guesses(self, flight: _StepInFlight, result: StepResult) -> None:
        slots = flight.step.plan.batch.slots
        try:
            if (num_guesses := self._runner.offer_guesses(flight.launched, result)) is not None:
                self.table.num_offered[slots] = num_guesses
        except Exception:  # no request needs its guesses
            logger.exception("the draft failed")
            self.table.num_offered[slots] = 0
            self._runner.check_device()
