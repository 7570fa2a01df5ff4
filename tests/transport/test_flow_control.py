import ctypes
import random
import subprocess
import sys
import time

import psutil
import pytest

from omni import Capture, Client, Engine, RequestError, ServerError
from tests.servers import wait_until, wait_until_idle
from tests.transport.results import ALL, assert_same

WINDOW_BYTES = 0.02 * 2**20


@pytest.mark.slow
def test_a_reader_that_stops_for_20_seconds_loses_nothing_and_delays_no_one(server):
    expected = server.generate("a slow reader", max_tokens=500, capture=ALL)
    with Client(server.address, timeout=3) as slow:
        stream = slow.stream("a slow reader", max_tokens=500, capture=ALL)
        first = next(stream)
        wait_until(lambda: server.stats().parked == 1)
        for result in server.map(["a slow reader"] * 20, max_tokens=500, capture=ALL):
            assert_same([result], expected)
        # The client's own code holds the GIL for longer than its lease and its timeout, and then merely sleeps.
        ctypes.PyDLL(None).sleep(5)
        time.sleep(15)
        assert 0 < server.stats().buffered_bytes < 1.1 * WINDOW_BYTES
        assert_same([first, *stream], expected)
    wait_until_idle(server)


def test_an_abort_gets_through_a_full_window(server):
    stream = server.stream("full", max_tokens=4000, capture=ALL)
    wait_until(lambda: server.stats().parked == 1)
    stream.abort()
    wait_until(lambda: server.stats().running == 0)
    assert list(stream)[-1].finish_reason == "abort"
    wait_until_idle(server)


def test_generate_works_inside_a_stream_loop(server):
    expected = server.generate("a" * 100, max_tokens=3, capture=ALL)
    chunks = []
    for chunk in server.stream("a" * 100, max_tokens=3, capture=ALL):
        assert_same([server.generate("a" * 100, max_tokens=3, capture=ALL)], expected)
        chunks.append(chunk)
    assert_same(chunks, expected)


def test_everything_comes_back_after_1000_aborts_at_random_moments(server):
    rng, streams = random.Random(0), []
    for index in range(1000):
        streams.append(server.stream(f"request {index % 7} " * 4, max_tokens=200, capture=ALL))
        while len(streams) > rng.randrange(12):
            stream = streams.pop(rng.randrange(len(streams)))
            for _ in range(rng.randrange(3)):
                next(stream)
            if rng.random() < 0.5:
                stream.abort()
                assert list(stream)[-1].finish_reason == "abort"
            del stream  # dropping a stream aborts it too
    streams.clear()
    wait_until_idle(server)


def test_a_killed_clients_lease_frees_everything(server):
    code = (
        "import omni, sys; client = omni.Client(sys.argv[1]); watch = client.watch(None, lossless=False)\n"
        "streams = [client.stream('x', max_tokens=999, capture=omni.Capture('all')) for _ in range(20)]; input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, server.address], stdin=subprocess.PIPE) as victim:
        try:
            wait_until(lambda: server.stats().parked == 20)
        finally:
            victim.kill()
    wait_until_idle(server)
    assert (server.stats().clients, server.stats().watchers) == (1, 0)


@pytest.mark.slow
def test_memory_is_flat_over_10000_requests():
    with Engine(backend="fake", kv_cache_tokens=4096, state_cache_mb=0.5) as engine:

        def memory_after(count):
            prompts = (f"{random.random()} and some more text" for _ in range(count))
            assert sum(len(each.token_ids) for each in engine.map(prompts, max_tokens=1, capture=Capture([1]))) == count
            return psutil.Process(engine.pid).memory_info().rss

        warm = memory_after(3000)
        assert memory_after(10_000) - warm < 4 * 2**20


def test_a_full_queue_refuses_with_a_retryable_error_that_map_handles():
    with Engine(backend="fake", max_num_seqs=2, max_waiting_requests=1) as engine:
        crowd = [engine.stream("x", max_tokens=4000) for _ in range(8)]
        with pytest.raises(RequestError, match="--max-waiting-requests") as refusal:
            for stream in crowd:
                next(stream)
        assert refusal.value.retryable
        for stream in crowd:
            stream.close()
        prompts = [str(number) for number in range(12)]
        assert [bytes(each.prompt_token_ids).decode() for each in engine.map(prompts, max_tokens=50)] == prompts


def test_when_stalled_streams_fill_the_total_the_longest_stalled_fails():
    with Engine(backend="fake", max_buffered_mb=0.1, stream_window_mb=1) as engine, Client(engine.address) as other:
        oldest = other.stream("x", max_tokens=500, capture=ALL)
        wait_until(lambda: engine.stats().parked == 1)
        newer = engine.stream("x", max_tokens=500, capture=ALL)
        wait_until(lambda: engine.stats().parked == 2)
        with pytest.raises(RequestError, match="--max-buffered-mb") as refusal:
            engine.generate("x")
        assert refusal.value.retryable
        wait_until(lambda: engine.stats().running == 1)
        with pytest.raises(ServerError, match="stalled longest"):
            list(oldest)
        assert_same(newer, engine.generate("x", max_tokens=500, capture=ALL))


def test_an_oversized_request_is_refused_and_the_connection_lives(server):
    with pytest.raises(RequestError, match="--max-message-mb"):
        server.generate("x" * 2**20)
    assert len(server.generate("x", max_tokens=2).token_ids) == 2
