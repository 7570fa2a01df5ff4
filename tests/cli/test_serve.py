import signal
import socket
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from omni import Client, ServerError
from omni.cli import app
from omni.config import ServerConfig, read_config_file
from omni.errors import LaunchError
from omni.runtime.process import Child
from tests.servers import ANY_PORT, ROOT, launch, wait_until
from tests.transport.results import ALL, assert_same


def failed_launch(*flags):
    address = [] if "--zmq" in flags else ["--zmq", ANY_PORT]
    command = [sys.executable, ROOT / "launch.py", *address, "--port", "0", *map(str, flags)]
    process = subprocess.run(command, capture_output=True, text=True)
    (line,) = (process.stdout + process.stderr).splitlines()
    assert process.returncode == 1
    return line


def assert_left_nothing(process, folder):
    assert process.wait(15) == 0
    assert "Traceback" not in process.stderr.read()
    assert not [child for child in process.children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    assert not list(folder.iterdir())


@pytest.fixture
def sockets(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def test_flags_win_over_a_config_file_as_windows_saves_it(tmp_path):
    config = tmp_path / "server.yaml"
    config.write_text("backend: fake\nserved_model_name: café\nmax_model_len: 50\n", "utf-8-sig", newline="\r\n")
    with launch("--config", config, "--max-model-len", 70) as process, Client(process.address) as client:
        assert (client.info().model, client.info().max_model_len) == ("café", 70)


def settings_from(monkeypatch, *arguments):
    """What `omni serve` would start a server with."""
    settings = []

    def refuse(config):
        settings.append(config)
        raise KeyboardInterrupt

    monkeypatch.setattr("omni.cli.serve.Gateway", refuse)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    result = CliRunner().invoke(app, ["serve", *arguments])
    assert settings, result.output
    return settings[0]


def test_model_may_be_the_first_argument(monkeypatch):
    assert settings_from(monkeypatch, "a/b", "--config", str(ROOT / "configs/smollm2.yaml")).model == "a/b"
    twice = subprocess.run([sys.executable, ROOT / "launch.py", "a/b", "--model", "c/d"], capture_output=True)
    assert b"given twice, as 'a/b'" in twice.stderr


def test_lists_take_commas_and_repeats(monkeypatch):
    settings = settings_from(
        monkeypatch,
        *("--allowed-origins", "https://a.example, https://b.example", "--allowed-origins", "https://c.example"),
        *("--allowed-hosts", "box,42", "--allowed-media-hosts", "a.example,7", "--states-layers", "2,final"),
        *("--backend", "sglang", "--sglang-arg", "cuda_graph_bs=[1,2]"),
    )
    assert settings.allowed_origins == ["https://a.example", "https://b.example", "https://c.example"]
    assert (settings.allowed_hosts, settings.allowed_media_hosts) == (["box", "42"], ["a.example", "7"])
    assert (settings.states_layers, settings.sglang_arg) == ([2, "final"], ["cuda_graph_bs=[1,2]"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_model_length: 5", "unknown setting 'max_model_length': did you mean 'max_model_len'?"),
        ("max_num_seqs: many", "max_num_seqs"),
        ("model: [", "can't read"),
        ("- model", "must hold `key: value` lines"),
        ("model: ./no/such/folder", "./no/such/folder"),
        ("model: HuggingFaceTB/no-such-model", "HuggingFaceTB/no-such-model"),
    ],
)
def test_a_bad_config_ends_the_launch_with_one_line(tmp_path, text, words):
    (tmp_path / "bad.yaml").write_text(text)
    assert words in failed_launch("--config", tmp_path / "bad.yaml")


def test_a_taken_port_ends_the_launch_with_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        assert f"{address}: Address already in use" in failed_launch("--zmq", address)


def test_an_unsupported_architecture_ends_the_launch_with_one_line(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "speech_to_text", "architectures": ["Speech2TextModel"]}')
    assert "Speech2TextModel" in failed_launch("--model", tmp_path)


def test_sigterm_lets_running_requests_finish_and_takes_no_more(sockets):
    flags = ("--backend", "fake", "--stream-window-mb", 0.02, "--zmq", f"ipc://{sockets}/omni")
    with launch(*flags) as process, Client(process.address) as client:
        expected = client.generate("x", capture=ALL)
        stream = client.stream("x", capture=ALL)
        wait_until(lambda: client.stats().parked == 1)
        process.terminate()
        wait_until(lambda: "shutting down" in str(next(client.map(["x"], return_exceptions=True))))
        assert_same(stream, expected)
        assert_left_nothing(process, sockets)


@pytest.mark.parametrize(("sent", "drain_s"), [(signal.SIGTERM, 0.3), (signal.SIGINT, 300)])
def test_the_drain_deadline_and_ctrl_c_fail_what_is_left(sockets, sent, drain_s):
    flags = ("--backend", "fake", "--stream-window-mb", 0.02, "--drain-s", drain_s, "--zmq", f"ipc://{sockets}/omni")
    with launch(*flags) as process, Client(process.address) as client:
        stream = client.stream("x", capture=ALL)
        next(stream)
        process.send_signal(sent)
        assert_left_nothing(process, sockets)
        with pytest.raises(ServerError, match="shut down"):
            list(stream)


def test_the_shipped_server_configs_are_valid():
    files = [read_config_file(path) for path in (ROOT / "configs").glob("*.yaml")]
    assert len([ServerConfig.from_options(each) for each in files if "stages" not in each]) >= 2


def test_a_child_that_dies_before_it_reads_its_settings_is_a_launch_error():
    with pytest.raises(LaunchError, match="no_such_module exited with status 1 while starting"):
        Child("no_such_module", {}).wait_ready()
