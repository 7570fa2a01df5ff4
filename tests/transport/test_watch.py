from collections import defaultdict

import numpy as np
import pytest

from omni import Capture, Client, Engine, RequestError, ServerError
from tests.servers import wait_until, wait_until_idle
from tests.transport.results import ALL, assert_same


@pytest.fixture
def watcher(server):
    with Client(server.address) as client:
        yield client
    wait_until_idle(server)


def read_requests(watch, count):
    chunks = defaultdict(list)
    while count:
        chunk = next(watch)
        chunks[chunk.request_id].append(chunk)
        count -= chunk.finish_reason is not None
    return chunks


def test_a_watcher_gets_its_own_capture_of_later_requests_even_from_a_warm_cache(server, watcher):
    prompt = "a prompt that is long enough to be cached"
    expected = server.generate(prompt, max_tokens=60, capture=Capture([2, "final"]))
    earlier = server.stream("earlier", max_tokens=100, capture=ALL)
    next(earlier)
    with watcher.watch(Capture([2, "final"]), lossless=True) as watch:
        own = [None, Capture([0], "generated", include_last=True, project=np.ones((32, 1)))]
        streams = [server.stream(prompt, max_tokens=60, capture=each, metadata={"user": "7"}) for each in own]
        watched = read_requests(watch, 2)
        assert set(watched) == {stream.request_id for stream in streams}
        for chunks in watched.values():
            assert_same(chunks, expected)
            assert (chunks[0].prompt_token_ids, chunks[0].metadata) == (expected.prompt_token_ids, {"user": "7"})
    assert [sum(len(chunk.positions) for chunk in stream) for stream in streams] == [0, 60]
    earlier.close()


def test_a_topic_selects_requests_and_each_ends_with_a_reason(server, watcher):
    watch = watcher.watch(Capture([1], pool="mean"), lossless=True, topic="red")
    server.generate("x", max_tokens=2, topic="blue")
    server.generate("x", max_tokens=2)
    server.generate("x", max_tokens=2, topic="red", request_id="done")
    with server.stream("x", max_tokens=999, capture=ALL, topic="red", request_id="aborted") as stream:
        next(stream)
    with pytest.raises(ServerError):
        overflowing = Capture([1], project=np.full((32, 1), 1e30), dtype="float16")
        server.generate("x", topic="red", request_id="failed", capture=overflowing)
    reasons = {name: chunks[-1].finish_reason for name, chunks in read_requests(watch, 3).items()}
    assert reasons == {"done": "length", "aborted": "abort", "failed": "error"}


def test_a_stalled_lossless_watch_holds_requests_back_and_then_fails(server, watcher):
    watch = watcher.watch(ALL, lossless=True)
    stream = server.stream("x", max_tokens=60)
    wait_until(lambda: server.stats().parked == 1)
    assert sum(len(chunk.token_ids) for chunk in stream) == 60
    positions = []
    with pytest.raises(ServerError, match="--watch-stall-s"):
        for chunk in watch:
            positions += chunk.positions.tolist()
    assert 0 < len(positions) < 60 and positions == list(range(len(positions)))


def test_a_lossy_watcher_holds_nothing_back_and_counts_what_it_missed(server, watcher):
    watch = watcher.watch(ALL, lossless=False)
    results = list(server.map(["y" * 50] * 3, max_tokens=200, capture=ALL))
    watched = read_requests(watch, 3)
    for result in results:
        chunks, next_position = watched[result.request_id], 0
        for chunk in chunks:
            next_position += chunk.dropped
            assert chunk.positions.tolist() == list(range(next_position, next_position + len(chunk.positions)))
            assert np.array_equal(chunk.hidden[2], result.hidden[2][chunk.positions])
            next_position += len(chunk.positions)
        assert next_position == 249
        assert sum(chunk.dropped for chunk in chunks) > 200
        assert "".join(chunk.text for chunk in chunks) == result.text


def test_a_lossy_watch_that_is_never_read_fails_before_it_crowds_others_out():
    with Engine(backend="fake", allow_watch=True, max_buffered_mb=2) as engine, Client(engine.address) as idle:
        watch = idle.watch(None, lossless=False)
        for index in range(120):
            engine.generate(str(index) + "x" * 3000, max_tokens=1)
        with pytest.raises(ServerError, match="lossy watch fell so far behind"):
            list(watch)


def test_watchers_only_observe_and_need_permission(watcher):
    with pytest.raises(RequestError, match="watchers only observe"):
        watcher.watch(Capture([1], include_last=True), lossless=True)
    with pytest.raises(RequestError, match="layer 9"):
        watcher.watch(Capture([9]), lossless=True)
    with Engine(backend="fake") as closed, pytest.raises(RequestError, match="--allow-watch"):
        closed.watch(ALL, lossless=False)
