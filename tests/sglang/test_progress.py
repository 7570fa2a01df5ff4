"""Rows and tokens come by different sockets, so the join must hold for every interleaving of the two."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from omni.backends.sglang.messages import Computed, Update
from omni.backends.sglang.options import order_for
from omni.backends.sglang.progress import Progress
from omni.transport.messages import Options
from scheduling import OutputProcessor
from scheduling.capture import Capture
from scheduling.reader import Reader
from scheduling.request import Request


def start(capture, prompt_length, max_tokens):
    reader = Reader(capture, (1,), capture.select(prompt_length))
    request = Request("r", [0] * prompt_length, Options(max_tokens=max_tokens), [reader])
    outputs, order = OutputProcessor(), order_for(request, SimpleNamespace(vocab_size=1000, stop_token_ids=[]))
    outputs.track(request)
    return Progress(request, order), outputs, order


def steps_of(rng, prompt_length, num_new):
    """Chunks, retractions that start over, and the step too many that overlap runs."""
    for known in range(prompt_length, prompt_length + num_new + 1):
        first = 0 if known == prompt_length or rng.random() < 0.3 else known - 1
        while first < known:
            stop = rng.randint(first + 1, known)
            yield Computed("r", first, stop, 0)
            first = stop


@pytest.mark.parametrize("seed", range(200))
def test_each_row_and_token_comes_once_in_any_order_of_arrival(seed):
    rng = random.Random(seed)
    length, max_tokens, include_last = rng.randint(1, 9), rng.randint(0, 6), rng.random() < 0.5
    asked = sorted(rng.sample(range(16), rng.randint(1, 16)))
    progress, processor, order = start(Capture([1], asked, include_last), length, max_tokens)
    num_new, wanted = order.sampling_params["max_new_tokens"], order.wanted
    steps = list(steps_of(rng, length, num_new))
    updates = [Update("r", [100 + index], ended=index == num_new - 1) for index in range(num_new)]
    outputs = []
    while not progress.request.finished:
        event = rng.choice([source for source in (steps, updates) if source]).pop(0)
        if isinstance(event, Update):
            progress.add_update(event)
        else:
            progress.add_span(event)
            if wanted and (sent := range(max(event.start, wanted.start), min(event.stop, wanted.stop))):
                progress.add_rows(sent.start, np.array(sent, np.float32).reshape(1, -1, 1))
        while not progress.request.finished and (step := progress.next_step()):
            outputs += processor.process(*step)
    expected = [position for position in asked if position < length + max(0, max_tokens - 1 + include_last)]
    assert [position for output in outputs for position in output.positions] == expected
    assert [row for output in outputs if output.rows is not None for row in output.rows.ravel()] == expected
    assert [token for output in outputs for token in output.token_ids] == list(range(100, 100 + max_tokens))


def test_row_that_sglang_never_computed_is_an_error():
    progress, processor, _ = start(Capture([1]), 4, 0)
    progress.add_span(Computed("r", 3, 4, 0))
    progress.add_rows(3, np.zeros((1, 1, 1)))
    with pytest.raises(ValueError, match="layer 1 is missing"):
        processor.process(*progress.next_step())


def test_reply_that_sglang_cuts_short_is_an_error():
    progress, _, _ = start(Capture([1], "generated"), 4, 3)
    progress.add_span(Computed("r", 0, 4, 0))
    progress.add_update(Update("r", ended=True))
    with pytest.raises(ValueError, match="ended the request early"):
        progress.next_step()
