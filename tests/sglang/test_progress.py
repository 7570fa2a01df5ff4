"""Rows and tokens come by different sockets, so the join must hold for every interleaving of the two."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from omni.backends.sglang.backend import SGLangBackend
from omni.backends.sglang.ranks.row_cache import RowCache
from omni.backends.sglang.ranks.step import Running, Span, Step
from omni.backends.sglang.relay_messages import StepRows, Update, Updates, from_text
from omni.backends.sglang.updates import WeightUpdates
from omni.backends.sglang.work import Work
from omni.config import ServerConfig
from omni.options.sampling import Sampling
from omni.program.compile import compile_capture
from omni.program.computation import Computation
from omni.transport.messages import Options
from scheduling.capture import Capture
from scheduling.delivery.outbox import Channel
from scheduling.request import RequestState
from tests.servers import context_for
from tests.sglang.limits import INFO, LIMITS


class Joining:
    """The backend with one request, and a relay that the test speaks for. Each row holds its position."""

    def __init__(self, capture, prompt_length, max_tokens):
        self.outputs, self._events, orders = [], [], []
        context = context_for(ServerConfig(), self.outputs.append)
        relay = SimpleNamespace(take=lambda: [self._events.pop()] if self._events else [], send=orders.append)
        self._backend = SGLangBackend(context, INFO, None, relay, LIMITS, WeightUpdates(relay, None, None))
        channel, readout = Channel(context.outbox, context.outbox.new_share()), compile_capture(INFO, capture)
        reader = readout.reader(channel, capture.select(prompt_length), include_last=capture.include_last)
        self.request = RequestState("r", prompt := [0] * prompt_length, max_tokens, [reader])
        options = Options(max_tokens=max_tokens, capture=capture)
        self._backend.add(self.request, Computation("r", prompt, options, readouts={readout.format.key: readout}))
        self._backend.step()
        (self.order,) = orders
        reads = from_text(self.order.work, Work).reads({}, LIMITS.hidden_size) if self.order.work else []
        self._running = Running(Computation("r", [], Sampling()), reads, [])

    def hear(self, event):
        if isinstance(event, range):
            step = Step([Span(self._running, event.start, event.stop, 0)], RowCache(0))
            tapped = [np.float32(event.start + tap.rows)[None, :, None].repeat(8, axis=2) for tap in step.taps]
            self._events.append(StepRows(step.pieces, tapped, errors=step.errors))
        else:
            self._events.append(Updates([event]))
        self._backend.step()

    @property
    def error(self):
        ((_, error),) = self.outputs[-1].errors
        return str(error)


def steps_of(rng, prompt_length, num_new):
    """Chunks, retractions that start over, and the step too many that overlap runs."""
    for known in range(prompt_length, prompt_length + num_new + 1):
        first = 0 if known == prompt_length or rng.random() < 0.3 else known - 1
        while first < known:
            stop = rng.randint(first + 1, known)
            yield range(first, stop)
            first = stop


@pytest.mark.parametrize("seed", range(200))
def test_each_row_and_token_comes_once_in_any_order_of_arrival(seed):
    rng = random.Random(seed)
    length, max_tokens, include_last = rng.randint(1, 9), rng.randint(0, 6), rng.random() < 0.5
    asked = sorted(rng.sample(range(16), rng.randint(1, 16)))
    joining = Joining(Capture([1], asked, include_last), length, max_tokens)
    num_new = joining.order.sampling_params["max_new_tokens"]
    steps = list(steps_of(rng, length, num_new))
    updates = [Update("r", [100 + index], ended=index == num_new - 1) for index in range(num_new)]
    while not joining.request.finished:
        joining.hear(rng.choice([source for source in (steps, updates) if source]).pop(0))
    batches = [output.chunks for output in joining.outputs if output.readers]
    expected = [position for position in asked if position < length + max(0, max_tokens - 1 + include_last)]
    assert [position for each in batches for position in each.positions[0]] == expected
    rows = [row for each in batches if each.positions[0] for row in each.rows(0)[0].tolist()]
    assert rows == [[position] * LIMITS.hidden_size for position in expected]
    assert [token for each in batches for token in each.token_ids[0]] == list(range(100, 100 + max_tokens))


def test_row_that_sglang_never_computed_is_an_error():
    joining = Joining(Capture([1]), 4, 0)
    joining.hear(range(3, 4))
    assert "skipped position 0" in joining.error


def test_reply_that_sglang_cuts_short_after_its_last_step_is_an_error():
    joining = Joining(Capture([1], "generated"), 4, 3)
    joining.hear(range(4))
    joining.hear(Update("r", [7], ended=True))
    assert "ended the request early, after 5 of 7" in joining.error


def test_reply_that_sglang_cuts_short_is_an_error():
    joining = Joining(Capture([1], "generated"), 4, 3)
    joining.hear(range(4))
    joining.hear(Update("r", ended=True))
    assert "ended the request early" in joining.error
