import psutil
import pytest

from omni import Client, Engine, ServerError
from tests.servers import wait_until
from tests.transport.results import ALL, assert_same


@pytest.fixture
def replicas():
    options = {"backend": "fake", "stream_window_mb": 0.02}
    with Engine(**options) as first, Engine(**options) as second:
        yield first, second


def test_requests_spread_by_load_and_shared_prefixes_stay_together(replicas):
    with Client([each.address for each in replicas]) as client:
        streams = [client.stream(f"{letter * 320} {n}", capture=ALL) for letter in "ab" for n in range(4)]
        wait_until(lambda: client.stats().parked == 8)
        assert [each.stats().parked for each in replicas] == [4, 4]
        assert all(len([chunk for chunk in stream if chunk.token_ids]) == 128 for stream in streams)
        before = client.stats().cached_tokens
        for letter in "aabb":
            client.generate(letter * 320 + "?", max_tokens=1)
        assert client.stats().cached_tokens - before == 4 * 320

        streams = [client.stream(f"{'a' * 320} {n}", capture=ALL) for n in range(40)]
        wait_until(lambda: client.stats().parked == len(streams))
        assert min(each.stats().parked for each in replicas) >= 14


def test_when_a_replica_dies_untouched_requests_move_and_the_rest_fail(replicas):
    doomed, survivor = replicas
    expected = survivor.generate("x", capture=ALL)
    with Client([doomed.address, survivor.address], reconnect_s=0.5) as client:
        started = [client.stream("x", capture=ALL) for _ in range(2)]
        wait_until(lambda: doomed.stats().parked == survivor.stats().parked == 1)
        psutil.Process(doomed.pid).suspend()
        untouched = [client.stream("x", capture=ALL) for _ in range(6)]
        wait_until(lambda: survivor.stats().parked == 4)
        psutil.Process(doomed.pid).kill()
        with pytest.raises(ServerError, match=doomed.address):
            list(started[0])
        for stream in (started[1], *untouched, client.stream("x", capture=ALL)):
            assert_same(stream, expected)
    with Client([doomed.address, survivor.address]) as late:
        assert_same(late.stream("x", capture=ALL), expected)


def test_replicas_of_different_models_are_refused():
    with (
        Engine("a", backend="fake") as a,
        Engine("b", backend="fake") as b,
        pytest.raises(ServerError, match="different models"),
    ):
        Client([a.address, b.address])
