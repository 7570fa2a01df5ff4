"""The real sglang-router in front of two servers."""

import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from omni.testing import FakeServer
from tests.http.support import CHAT, Http, array_in
from tests.servers import wait_until

ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/embeddings")


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def test_sglang_router_balances_two_servers(fake_server, fake_zmq):
    port, metrics_port = free_ports(2)
    http = Http(f"http://127.0.0.1:{port}")
    with FakeServer() as second, ExitStack() as cleanup:
        command = [sys.executable, "-m", "sglang_router.launch_router", "--policy", "round_robin"]
        command += ["--worker-urls", fake_server.url, second.url, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
        router = cleanup.enter_context(subprocess.Popen(command))
        cleanup.callback(router.kill)

        def has_both_workers():
            assert router.poll() is None
            with suppress(ConnectionError):
                return http.send("/workers")[1].count('"is_healthy":true') == 2

        wait_until(has_both_workers)
        before = fake_server.calls
        expected = fake_zmq.generate("abc", max_tokens=4, capture={"layers": [1]})
        request = {"model": "fake", "max_tokens": 4, "temperature": 0}
        for _ in range(4):
            reply = http.openai.completions.create(prompt="abc", **request, extra_body={"capture": {"layers": [1]}})
            assert reply.choices[0].text == expected.text
            assert (array_in(reply.choices[0].hidden_states["layers"]["1"]) == expected.hidden[1]).all()
        for _ in range(4):
            parts = http.openai.chat.completions.create(messages=CHAT, stream=True, **request)
            assert (
                "".join(part.choices[0].delta.content for part in parts) == fake_zmq.generate(CHAT, max_tokens=4).text
            )
        for _ in range(4):
            assert (
                http.openai.embeddings.create(model="fake", input="abc").data[0].embedding
                == fake_zmq.embed(["abc"])[0].tolist()
            )
        for calls in (fake_server.calls - before, second.calls):
            assert [calls[route] for route in ROUTES] == [2, 2, 2]
