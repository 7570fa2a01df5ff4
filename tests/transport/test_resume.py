import errno
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import zmq

from omni import Client, Engine, ServerError
from tests.servers import ANY_PORT, wait_until, wait_until_idle
from tests.transport.proxy import CuttingProxy
from tests.transport.results import ALL, assert_same


def test_streams_watches_and_calls_survive_a_link_that_keeps_breaking(server):
    rng, options = random.Random(0), {"max_tokens": 300, "capture": ALL}
    expected = server.generate("cut", **options)
    with closing(CuttingProxy(server.address, lambda: rng.randrange(20, 16_000))) as proxy:
        with Client(proxy.address) as client:
            assert_same(client.stream("cut", **options), expected)
            assert proxy.num_cuts >= 20
            watch = client.watch(None, lossless=False)
            for result in client.map(["cut"] * 3, **options):
                assert_same([result], expected)
                assert client.tokenize("cut") == list(b"cut")
            texts = {}
            while sum(map(len, texts.values())) < 3 * len(expected.text):
                chunk = next(watch)
                texts[chunk.request_id] = texts.get(chunk.request_id, "") + chunk.text
            assert list(texts.values()) == [expected.text] * 3
        wait_until_idle(server)


def test_a_reused_id_never_gets_the_stream_whose_last_ack_was_lost(server):
    with closing(CuttingProxy(server.address)) as proxy, Client(proxy.address) as client:
        watch = client.watch(None, lossless=False)
        first = client.stream("first", max_tokens=1, request_id="same")
        assert next(watch).finish_reason == "length"
        proxy.swallowing = True
        assert len(list(first)) == 1
        second = client.stream("second", max_tokens=3, request_id="same")
        proxy.refusing = True
        time.sleep(0.2)
        proxy.refusing = proxy.swallowing = False
        assert_same(second, expected := server.generate("second", max_tokens=3))
        assert next(watch).prompt_token_ids == expected.prompt_token_ids
    wait_until_idle(server)


def test_a_break_that_outlasts_the_lease_fails_explicitly_and_the_client_goes_on(server):
    with closing(CuttingProxy(server.address)) as proxy, Client(proxy.address, reconnect_s=30) as client:
        stream = client.stream("x", max_tokens=500, capture=ALL)
        next(stream)
        proxy.refusing = True
        wait_until_idle(server)
        proxy.refusing = False
        with pytest.raises(ServerError, match="lease"):
            list(stream)
        assert len(client.generate("x", max_tokens=3).token_ids) == 3


def test_a_client_that_can_open_no_socket_after_a_break_fails_its_requests(server, monkeypatch):
    def no_socket(*_):
        raise zmq.ZMQError(errno.EMFILE)

    with closing(CuttingProxy(server.address)) as proxy, Client(proxy.address) as client:
        stream = client.stream("x", max_tokens=500, capture=ALL)
        next(stream)
        monkeypatch.setattr(zmq.Context, "socket", no_socket)
        proxy.refusing = True
        with ThreadPoolExecutor(1) as pool, stream, pytest.raises(ServerError, match="Too many open files"):
            pool.submit(list, stream).result(10)
    wait_until_idle(server)


def test_after_a_kill_every_waiting_client_raises_within_10_seconds():
    with Engine(backend="fake", zmq=ANY_PORT, stream_window_mb=0.01, allow_watch=True) as engine:
        clients = [Client(engine.address, timeout=120) for _ in range(3)]
        waiting = [clients[0].stream("x", max_tokens=999, capture=ALL), clients[1].watch(None, lossless=False)]
        wait_until(lambda: engine.stats().parked == 1)
        psutil.Process(engine.pid).kill()
        with ThreadPoolExecutor(3) as pool:
            futures = [*(pool.submit(list, each) for each in waiting), pool.submit(clients[2].generate, "x")]
            deadline = time.monotonic() + 10
            for future in futures:
                with pytest.raises(ServerError, match=engine.address):
                    future.result(deadline - time.monotonic())


def test_a_frozen_server_is_given_up_after_the_timeout(server):
    with Client(server.address, timeout=1.5) as client:
        process = psutil.Process(server.pid)
        process.suspend()
        try:
            with pytest.raises(ServerError, match=r"no answer .* 1\.5 s"):
                client.generate("x")
        finally:
            process.resume()
        assert len(client.generate("x", max_tokens=3).token_ids) == 3
    wait_until_idle(server)


def test_with_no_server_connecting_fails_and_names_the_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ServerError, match=f"{address} in 0.5 s"):
            Client(address, timeout=0.5)
    with pytest.raises(ServerError, match="is no address"):
        Client("127.0.0.1:1")
