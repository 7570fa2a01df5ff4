"""Whatever prefix the plugin lets SGLang skip, each row that is owed is read once, and is the right one."""

import random

import numpy as np
import pytest

from omni.backends.sglang.ranks.row_cache import RowCache, block_hashes
from omni.backends.sglang.ranks.step import Running, Span, Step
from omni.options.sampling import Sampling
from omni.program.compile import compile_capture
from omni.program.computation import Computation
from omni.program.device import HOST
from omni.program.model_sites import ModelSites
from omni.program.store import StateCache
from scheduling.capture import Capture

MODEL = ModelSites(backend="sglang", dtype="float32", num_layers=2, hidden_size=1, vocab_size=9)


def rows_of(tokens, layer):
    """Each depends on all the tokens up to its own."""
    return np.float32([hash((layer, *tokens[: end + 1])) % 9973 for end in range(len(tokens))])


class Request:
    def __init__(self, rng, name, prefixes, cache):
        self.tokens = rng.choice(prefixes) + rng.choices(range(2), k=rng.randint(1, 20))
        length, self.layers = len(self.tokens), [rng.sample(range(3), rng.randint(1, 2)) for _ in range(2)]
        choices = range(length), range(rng.randrange(length), length), sorted(rng.sample(range(length), 3))
        reads = [(compile_capture(MODEL, Capture(each)), rng.choice(choices)) for each in self.layers]
        self.running, self.received = (
            Running(Computation(name, [], Sampling()), reads, block_hashes(self.tokens, None)),
            [[], []],
        )
        self.position = self.running.longest_prefix(cache, rng.randrange(length))


@pytest.mark.parametrize("seed", range(60))
def test_rows_come_once_and_right_from_a_small_cache(seed, monkeypatch):
    monkeypatch.setattr("omni.backends.sglang.ranks.step._RECALLED_AT_ONCE", 24)
    rng, num_recalled = random.Random(seed), 0
    cache = RowCache(num_blocks := rng.choice([3, 12, 60]))
    states, running = StateCache(HOST, 16 * num_blocks, 1, np.float32), {}
    prefixes = [rng.choices(range(2), k=count) for count in (20, 35, 70)]
    for number in range(150):
        if len(running) < 4:
            running[str(number)] = Request(rng, str(number), prefixes, cache)
        stops = {name: rng.randint(each.position + 1, len(each.tokens)) for name, each in running.items()}
        step = Step([Span(each.running, each.position, stops[name], 0) for name, each in running.items()], cache)
        store = states.store_for(step, step.readouts)
        for layer in range(3):
            rows = [rows_of(each.tokens, layer)[each.position : stops[name]] for name, each in running.items()]
            store.write(f"layer.{layer}", np.concatenate(rows)[:, None])
        tapped = [states.read(store, *each) for each in zip(step.taps, step.readouts, strict=True)]
        states.write(store, step.cache_writes)
        assert not step.errors
        for piece in step.pieces:
            for read in piece.reads:
                own = tapped[read.tap_index][:, read.start : read.start + read.count, 0]
                running[piece.request_id].received[read.reader_index].append(own)
                num_recalled += piece.is_recalled
        for name, each in list(running.items()):
            each.position = stops[name]
            if each.position == len(each.tokens):
                for layers, (_, owed), pieces in zip(each.layers, each.running.reads, each.received, strict=True):
                    expected = [rows_of(each.tokens, layer)[list(owed)] for layer in layers]
                    np.testing.assert_array_equal(np.concatenate(pieces, axis=1), expected)
                del running[name]
            elif rng.random() < 0.1:  # a retraction
                each.position = each.running.longest_prefix(cache, rng.randrange(len(each.tokens)))
    assert num_recalled or num_blocks == 3
