"""The promise, for gradients: each position once and in order, under credit and a budget of memory, or an error."""

import itertools
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

from omni import Capture, RequestError, ServerError, StateOverflowError
from omni.backends.step_loop import StepLoop
from omni.client.chunks import join_chunks
from omni.runner.runner import ModelRunner
from scheduling.delivery import outbox
from tests.gradients.support import asking, assert_like_autograd, expected_for
from tests.servers import serve_in_thread, wait_until, wait_until_idle

LONG = [3 + index * 7 % 200 for index in range(200)]
EVERY_LAYER = asking([0, 1, 2, 3, 4]) | {"max_tokens": 0}
WINDOW_MB, BUDGET_MB = 0.05, 3  # a request for LONG takes 2.6 MB, and 0.5 of that is its result


@pytest.fixture(scope="module")
def client(tiny_llama):
    limits = {"stream_window_mb": WINDOW_MB, "gradient_memory_mb": BUDGET_MB, "max_num_batched_tokens": 64}
    with serve_in_thread(model=str(tiny_llama), device="cpu", allow_load=True, allow_watch=True, **limits) as client:
        yield client


@pytest.fixture(autouse=True)
def leaves_nothing_behind(client):
    yield
    wait_until_idle(client)


@pytest.fixture
def held_back(monkeypatch):
    """Until it is set, backward passes go round in place, which sets its `is_holding`."""
    gate, go_back = threading.Event(), ModelRunner.go_back
    gate.is_holding = threading.Event()

    def holding(runner, requests, version):
        slices = go_back(runner, requests, version)
        yield from itertools.islice(slices, 4)
        while not gate.wait(0.001):
            gate.is_holding.set()
            yield 1e6
        yield from slices

    monkeypatch.setattr(ModelRunner, "go_back", holding)
    yield gate
    gate.set()


def test_tokens_stream_first_and_then_each_position_comes_once_within_the_window(client, tiny_reference):
    stream, chunks = client.stream(LONG, **EVERY_LAYER | {"max_tokens": 5, "ignore_eos": True}), []
    for chunk in stream:
        assert client.stats().buffered_bytes <= WINDOW_MB * 2**20 + 4096
        assert all(chunk.gradients[layer].shape == chunk.hidden[layer].shape for layer in range(5))
        assert not (len(chunk.positions) and chunk.token_ids)
        chunks.append(chunk)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"] and len(chunks) > 12
    result = join_chunks(chunks)
    assert result.positions.tolist() == list(range(204))
    assert_like_autograd(result, expected_for(tiny_reference.model, result))


def test_a_prompt_is_computed_once_whether_or_not_it_has_a_reply(client):
    for max_tokens, again in (0, 0), (1, 200 % 16):
        before = client.stats().computed_tokens
        client.generate(LONG, **EVERY_LAYER | {"max_tokens": max_tokens, "cache_salt": f"once {max_tokens}"})
        assert client.stats().computed_tokens - before == 200 + again


def test_requests_wait_for_memory_and_one_that_could_never_fit_is_refused(client, held_back):
    streams = [client.stream(LONG, **EVERY_LAYER) for _ in range(3)]
    wait_until(lambda: held_back.is_holding.is_set() and client.stats().waiting == 2)
    assert 2.5 < client.stats().gradient_bytes / 2**20 <= BUDGET_MB
    assert len(client.generate([1, 2], max_tokens=3, ignore_eos=True).token_ids) == 3
    with pytest.raises(RequestError, match=r"over 599 positions take .* MB, and the limit is 3 \(--gradient-memory-mb"):
        client.generate(LONG, **EVERY_LAYER | {"max_tokens": 400})
    held_back.set()
    assert [len(join_chunks(stream).positions) for stream in streams] == [200] * 3


def test_no_stream_waits_for_another_that_is_not_read(client, tiny_reference, monkeypatch):
    monkeypatch.setattr(outbox, "STALL_SECONDS", 0.05)
    streams = [client.stream(LONG[index:] + LONG[:index], **EVERY_LAYER) for index in range(3)]
    for stream in reversed(streams):
        result = join_chunks(stream)
        assert result.positions.tolist() == list(range(200))
        assert_like_autograd(result, expected_for(tiny_reference.model, result))


def test_an_abort_ends_a_request_wherever_it_is(client, held_back):
    going_back, waiting = (client.stream(LONG, **EVERY_LAYER) for _ in range(2))
    generating = client.stream([1], **asking([1], positions=[0]), max_tokens=200, ignore_eos=True)
    generating.abort()
    wait_until(lambda: held_back.is_holding.is_set() and client.stats().waiting)
    for stream in waiting, going_back, generating:
        stream.abort()
        result = join_chunks(stream)
        assert (result.finish_reason, len(result.positions)) == ("abort", 0)
    held_back.set()
    sending = client.stream(LONG, **EVERY_LAYER)
    first = next(chunk for chunk in sending if len(chunk.positions))
    sending.abort()
    result = join_chunks([first, *sending])
    assert result.finish_reason == "abort" and result.positions.tolist() == list(range(len(result.positions)))


def test_a_request_goes_back_with_its_like_and_outlives_their_abort(client, tiny_reference, held_back):
    blocker = client.stream(LONG[:40], **EVERY_LAYER)
    assert held_back.is_holding.wait(30)
    dropped, kept = (client.stream(LONG[index : index + 20], **EVERY_LAYER) for index in range(2))
    wait_until(lambda: client.stats().running == 3 and not client.stats().kv_tokens_used)
    blocker.close()
    wait_until(lambda: client.stats().running == 2)
    dropped.close()
    wait_until(lambda: client.stats().running == 1)
    held_back.set()
    assert_like_autograd(result := join_chunks(kept), expected_for(tiny_reference.model, result))


def test_a_backward_pass_keeps_the_weights_that_its_request_began_with(client, tiny_llama, tiny_reference, held_back):
    stream = client.stream(LONG[:30], **EVERY_LAYER)
    assert held_back.is_holding.wait(30)
    client.update_weights({name: weight * 1.5 for name, weight in tiny_reference.model.named_parameters()})
    newer = client.stream([1], max_tokens=1000, ignore_eos=True)
    next(newer)
    held_back.set()
    result = join_chunks(stream)
    newer.close()
    client.update_weights(tiny_llama)
    assert_like_autograd(result, expected_for(tiny_reference.model, result))


def test_slices_and_a_steps_rows_share_its_budget(client, monkeypatch):
    loads, step = [], StepLoop.step

    def noting(loop):
        before, is_busy = loop.scheduler.num_computed_tokens, step(loop)
        loads.append((loop._spent, loop.scheduler.num_computed_tokens - before))
        return is_busy

    monkeypatch.setattr(StepLoop, "step", noting)
    with client.stream([1], max_tokens=2000, ignore_eos=True) as neighbour:
        next(neighbour)
        list(client.map([LONG[index : index + 40] for index in range(8)], **EVERY_LAYER))
    beside_slices = [(spent, rows) for spent, rows in loads if spent]
    assert len(beside_slices) > 16 and all(rows >= 1 for _, rows in beside_slices)
    assert max(spent + rows for spent, rows in loads) <= 64 + 3  # a running request's one row is never taken


def test_a_watcher_and_prompt_logprobs_get_theirs_once(client):
    with client.watch(Capture([2]), lossless=True) as watch:
        result = client.generate(LONG[:20], prompt_logprobs=0, **EVERY_LAYER)
        client.generate([1], max_tokens=0)
        chunks = list(itertools.takewhile(lambda chunk: chunk.request_id == result.request_id, watch))
    assert len(result.prompt_logprobs) == 20 and np.array_equal(join_chunks(chunks).hidden[2], result.hidden[2])


def test_a_gradient_that_is_nan_or_overflows_fails_only_its_own_request(client):
    def root_of_a_negative(sites):
        sites["metric"] = np.sqrt(-abs(sites[2][:, 0]))

    def huge(sites):
        sites["metric"] = sites[2][:, 0] * 1e9

    requests = [
        asking([1], function=root_of_a_negative),
        asking([1], function=huge, dtype="float16"),
        asking([1], function=huge),
    ]
    nan, overflow, fine = client.map([{"prompt": LONG[:5]} | each for each in requests], True, max_tokens=0)
    assert isinstance(nan, ServerError) and "gradient is NaN at position 0" in str(nan)
    assert isinstance(overflow, StateOverflowError) and np.isfinite(fine.gradients[1]).all()


@pytest.mark.parametrize("phase", ["launch", "go_back"])
def test_a_fault_in_either_direction_fails_the_request_explicitly(client, monkeypatch, phase):
    def broken_slices(*_):
        yield 1.0
        raise MemoryError("planted")

    monkeypatch.setattr(ModelRunner, phase, broken_slices if phase == "go_back" else lambda *_: list(broken_slices()))
    with pytest.raises(ServerError, match="failed: MemoryError: planted"):
        client.generate(LONG[:5], **EVERY_LAYER)


def test_a_request_that_a_monitor_stops_gets_no_rows(tiny_llama, tmp_path):
    save_file({"weight": np.zeros(64, "f"), "bias": np.array(9, "f")}, tmp_path / "probe")
    monitor = {"name": "always", "layer": 1, "probe": str(tmp_path / "probe"), "positions": [6]}
    with serve_in_thread(model=str(tiny_llama), device="cpu", monitors=[monitor], allow=["capture"]) as client:
        stopped, passed = (client.generate(LONG[:length], **EVERY_LAYER) for length in (9, 5))
        assert (stopped.finish_reason, len(stopped.positions)) == ("content_filter", 0)
        assert (passed.finish_reason, len(passed.gradients[1])) == ("length", 5)
        wait_until_idle(client)
