"""The gateway's life beside `omni serve`."""

import signal
import socket
import subprocess
import sys

import psutil
import pytest

from omni import Client, LaunchError
from omni.config import ServerConfig
from omni.http.gateway import Gateway
from tests.http.support import events_in, http_of
from tests.servers import ANY_PORT, ROOT, launch, wait_until

COMPLETIONS = "/v1/completions"
FAKE = ("--backend", "fake", "--stream-window-mb", 0.05)
# Far more bytes than the sockets between the server and the reader hold.
HEAVY = {"prompt": ["x" * 4000] * 8, "max_tokens": 10, "logprobs": 1, "capture": {"layers": "all"}, "stream": True}


def is_closed(http):
    try:
        return not http.send("/health")
    except ConnectionError:
        return True


def assert_exits(process, status):
    assert process.wait(15) == status
    log = process.stderr.read()
    assert "Traceback" not in log
    assert not any(child.is_running() for child in process.children)
    return log


def test_a_taken_port_fails_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, ROOT / "launch.py", "--model", "./none", "--zmq", ANY_PORT, "--port", str(port)]
        process = subprocess.run(command, capture_output=True, text=True)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1
    assert f"127.0.0.1:{port}: Address already in use" in line


def test_leaving_loopback_needs_a_key_or_consent(monkeypatch):
    monkeypatch.delenv("OMNI_API_KEY", raising=False)
    with pytest.raises(LaunchError, match="--api-keys or --insecure"):
        Gateway(ServerConfig(host="0.0.0.0", port=0))


def test_an_unknown_tool_call_parser_is_named_at_once():
    with pytest.raises(LaunchError, match="'xml' is unknown"):
        Gateway(ServerConfig(port=0, tool_call_parser="xml"))


def test_sigterm_closes_the_port_and_lets_streams_finish():
    with launch(*FAKE, "--log-interval-s", 0.05) as process, Client(process.address) as client:
        http = http_of(process)
        with http.begin(COMPLETIONS, HEAVY) as connection:
            response = connection.getresponse()
            wait_until(lambda: client.stats().parked == 8)
            assert "tokens/s" in process.stderr.readline()
            process.terminate()
            wait_until(lambda: is_closed(http))
            *events, done = events_in(response.read().decode())
        assert [event["choices"][0]["finish_reason"] for event in events].count("length") == 8
        assert done == "[DONE]"
        assert_exits(process, 0)


def test_ctrl_c_does_not_wait_for_a_stalled_reader():
    with launch(*FAKE, "--drain-s", 300) as process, http_of(process).begin(COMPLETIONS, HEAVY) as connection:
        assert connection.getresponse().status == 200
        process.send_signal(signal.SIGINT)
        assert_exits(process, 0)


def test_the_server_fails_when_its_gateway_dies():
    with launch(*FAKE) as process:
        process.children[0].kill()
        assert "HTTP gateway" in assert_exits(process, 1)


def test_the_gateway_does_not_outlive_a_killed_server():
    with launch(*FAKE) as process:
        (gateway,) = process.children
        process.kill()
        wait_until(lambda: not gateway.is_running() or gateway.status() == psutil.STATUS_ZOMBIE)
