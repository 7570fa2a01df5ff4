import asyncio

import msgspec
import psutil
import pytest

from omni import AsyncClient, Client, Engine, ServerError
from omni.client.replicas import _identity
from tests.servers import wait_until
from tests.transport.results import ALL, assert_same


@pytest.fixture
def replicas():
    options = {"backend": "fake", "stream_window_mb": 0.02}
    with Engine(**options) as first, Engine(**options) as second:
        yield first, second


def unawaited(servers, count):
    """Requests that are made before the client has met any replica."""

    async def ask():
        client = AsyncClient([each.address for each in servers])
        try:
            return await asyncio.gather(*(client.generate(str(n), max_tokens=4) for n in range(count)))
        finally:
            await client.close()

    return asyncio.run(ask())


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

    before = [each.stats().generated_tokens for each in replicas]
    assert [len(result.token_ids) for result in unawaited(replicas, 40)] == [4] * 40
    assert all(each.stats().generated_tokens > count for each, count in zip(replicas, before, strict=True))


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


def test_a_replica_of_another_model_gets_no_request(tmp_path):
    late = f"ipc://{tmp_path}/late"
    with Engine("a", backend="fake") as a, Client([late, a.address], reconnect_s=0.2) as client:
        with Engine("b", backend="fake", zmq=late) as b:
            with pytest.raises(ServerError, match="different models"):
                Client([a.address, b.address])
            with pytest.raises(ServerError, match="different models"):
                unawaited([b, a], 1)
            wait_until(lambda: b.stats().clients == 2)
            client.generate("x")
            psutil.Process(a.pid).kill()
            for _ in range(2):  # the first may not know of the loss yet
                with pytest.raises(ServerError):
                    client.generate("x")
            assert b.stats().computed_tokens == 0
        info = client.info()
    others = [msgspec.structs.replace(info, revision="abc"), msgspec.structs.replace(info, dtype="float16")]
    assert len(set(map(_identity, [info, *others]))) == 3
