"""The backend made of our own scheduler and any runner."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from omni.backends.interface import Host
from omni.tokenizer import Tokenizer
from omni.transport.messages import Info, Options, Stats
from scheduling.batch import StepResult
from scheduling.output_processor import OutputProcessor
from scheduling.plan import Plan
from scheduling.request import Request
from scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)


class Runner(Protocol):
    """Each phase gets what the one before it returned."""

    def check(self, options: Options) -> None:
        """Raise a `ValueError` that names whatever can't be honoured."""

    def launch(self, plan: Plan) -> Any:
        """Start the forward pass. A request's last token may still be in the previous step, uncollected."""

    def sample(self, launched: Any) -> Any:
        """Start sampling. Every earlier token is in its request by now."""

    def collect(self, sampled: Any) -> StepResult:
        """Wait for the step's tokens and taps."""


@dataclass(slots=True)
class _Step:
    plan: Plan
    state: Any
    fault: str | None = None

    def advance(self, phase: Callable[[Any], Any]) -> None:
        """A fault skips the remaining phases, and fails this step's requests when its turn comes."""
        if self.fault is None:
            try:
                self.state = phase(self.state)
            except Exception as error:
                logger.exception("a step failed")
                self.state, self.fault = None, f"the step failed: {type(error).__name__}: {error}"


class StepLoop:
    def __init__(
        self,
        host: Host,
        info: Info,
        tokenizer: Tokenizer,
        scheduler: Scheduler,
        runner: Runner,
        *,
        overlap: bool,
        check_device: Callable[[], object] = lambda: None,
    ) -> None:
        """`check_device` raises if a fault has left the device unusable."""
        self.info = info
        self.tokenizer = tokenizer
        self._publish = host.publish
        self._scheduler = scheduler
        self._runner = runner
        self._overlap = overlap
        self._check_device = check_device
        self._outputs = OutputProcessor()
        self._previous: _Step | None = None

    def step(self) -> bool:
        plan = self._scheduler.next_plan()
        if not plan.work:
            return self._publish_previous_step()
        step = _Step(plan, plan if plan.computed else StepResult())
        self._run(step, self._runner.launch)
        self._publish_previous_step()  # on the host, while the device runs this one
        self._run(step, self._runner.sample)
        self._previous = step
        if step.fault or not self._overlap:  # the next step must not be planned on tokens that will never come
            self._publish_previous_step()
        return True

    def check(self, options: Options, layers: Sequence[int], num_prompt_tokens: int) -> None:
        self._runner.check(options)

    def add(self, request: Request) -> None:
        self._outputs.track(request)
        self._scheduler.add(request)

    def finish(self, request: Request, reason: str, error: str | None = None) -> None:
        outputs = self._outputs.finish(request.request_id, reason, error)
        self._scheduler.remove(request)
        self._publish(outputs)

    @property
    def num_waiting(self) -> int:
        return len(self._scheduler.waiting)

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            parked=scheduler.num_parked,
            kv_tokens_used=(scheduler.blocks.num_blocks - scheduler.blocks.num_free) * scheduler.budgets.block_size,
            state_cache_bytes=scheduler.states.used_bytes,
            preemptions=scheduler.num_preemptions,
            computed_tokens=scheduler.num_computed_tokens,
            cached_tokens=scheduler.num_cached_tokens,
        )

    def close(self) -> None:
        """It holds nothing but memory."""

    def _run(self, step: _Step, phase: Callable[[Any], Any]) -> None:
        if step.plan.computed:  # else it only replays cached rows
            step.advance(phase)

    def _publish_previous_step(self) -> bool:
        step, self._previous = self._previous, None
        if step is None:
            return False
        self._run(step, self._runner.collect)
        result = step.state
        step.advance(lambda collected: self._outputs.collect(step.plan, collected))
        self._scheduler.complete(step.plan, None if step.fault else result)
        if step.fault is None:
            self._publish(step.state)
        else:
            for work in step.plan.work:
                if not work.request.finished:
                    self.finish(work.request, "error", step.fault)
            self._check_device()
        return True
